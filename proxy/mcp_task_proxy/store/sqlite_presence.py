"""Which replicas are alive on one machine. Each holds a lock on its own file, which the kernel frees when it dies."""

import struct
import time
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from mcp_task_proxy.store.formats import FORMAT

LOCK_SECONDS = 1.0
SETTLE_SECONDS = 2.0
_BEAT = struct.Struct(">Qd")
"""A beat file's layout: the replica's heartbeat count, and the Unix time since which that has not risen, or 0."""


class Presence:
    """Holds this replica's lock file, and looks at the other replicas'.

    Beside each lock file is a *beat file* with that replica's heartbeat count. Its name ends in the replica's store
    format, as in `.beat3`.
    """

    def __init__(self, folder: Path, replica: str) -> None:
        self.peers: dict[str, int] = {}
        self._folder = folder
        self._file = folder / f"{replica}.lock"
        self._lock = _lock_on(self._file)
        self._settled_at = float("-inf")
        self._beat: int | None = None
        self._stuck_since = 0.0

    def heartbeat(self, beat: int) -> dict[str, int]:
        # Create and lock our file. This is a loop, because a peer that sees the file before it is locked takes it for a
        # dead replica's, and removes it.
        while not (self._lock.is_locked and self._file.exists() and _beat_file(self._file).exists()):
            # If we hold the lock, someone has deleted our files, and perhaps the other replicas' too. So for a moment a
            # replica whose files are missing is not taken for dead.
            if self._lock.is_locked:
                self._settled_at = time.monotonic() + SETTLE_SECONDS
            self._lock.release()
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            _beat_file(self._file).touch(mode=0o600)
            # Write the file now to claim its disk space, since the disk may be full by the next write.
            self._write_beat(beat)
            self._lock.acquire(timeout=LOCK_SECONDS)
        alive = {file.stem: _read_beat(file)[0] for file in self._held()}
        self.peers = self.peers | alive if time.monotonic() < self._settled_at else alive
        stuck_before = self._stuck_since
        self._beat, self._stuck_since = beat, (stuck_before or time.time()) if beat == self._beat else 0
        # Other replicas need every heartbeat count. A lone replica writes its file only when its count gets stuck or
        # moves again, because the dashboard tells operators of a stuck replica.
        if self.peers or self._stuck_since != stuck_before:
            self._write_beat(beat)
        return dict(self.peers)

    def _write_beat(self, beat: int) -> None:
        # The file is overwritten without truncating it, so that a reader never finds it empty.
        with _beat_file(self._file).open("r+b") as file:
            file.write(_BEAT.pack(beat, self._stuck_since))

    def lags(self) -> dict[str, float]:
        now = time.time()
        return {file.stem: now - (_read_beat(file)[1] or now) for file in self._held()}

    def others(self) -> frozenset[str]:
        return frozenset(file.stem for file in self._held())

    def has_older_replica(self) -> bool:
        return any(not _beat_file(file).exists() for file in self._held())

    def leave(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                self._lock.release()
                _remove_if_free(self._file)

    def _held(self) -> list[Path]:
        return [file for file in self._folder.glob("*.lock") if file != self._file and not _remove_if_free(file)]


def _remove_if_free(file: Path) -> bool:
    try:
        with _lock_on(file).acquire(blocking=False), suppress(OSError):
            # A beat file's name ends in its replica's store format, as in `.beat3`. The dead replica may have been of
            # another release, so match any such ending.
            for beat_file in file.parent.glob(f"{file.stem}.beat*"):
                beat_file.unlink(missing_ok=True)
            file.unlink()
    except Timeout:
        return False
    return True


def _lock_on(file: Path) -> BaseFileLock:
    return FileLock(file, mode=0o600, thread_local=False)


def _beat_file(lock_file: Path) -> Path:
    return lock_file.with_suffix(f".beat{FORMAT}")


def _read_beat(lock_file: Path) -> tuple[int, float]:
    try:
        beat, stuck_since = _BEAT.unpack(_beat_file(lock_file).read_bytes())
    except (FileNotFoundError, struct.error):  # The replica is of an older release, or is joining or leaving.
        return 0, 0
    return beat, stuck_since
