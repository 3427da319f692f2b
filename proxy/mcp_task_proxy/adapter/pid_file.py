"""Keeps a new adapter from starting its MCP server while the server of a killed adapter still runs.

The old server is left to run, since it may be flashing a board. A second server would compete for its serial port.
"""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import WARNING
from pathlib import Path
from typing import Any, TextIO

from platformdirs import user_state_path

from mcp_task_proxy.adapter.failures import NotStarted
from mcp_task_proxy.logs import log


def path_for(host: str, port: int) -> Path | None:
    """Return the path of the pid file for the adapter that listens at this address.

    An adapter on port 0 has none, since it gets a different free port each time that it starts.
    """
    # The name includes the machine's, because several machines may share one home folder.
    name = f"adapt-{socket.gethostname()}-{host}-{port}.pid"
    try:
        return user_state_path("mcp-task-proxy", appauthor=False) / name if port else None
    except RuntimeError:
        _warn(reason="the user has no home folder")
        return None


@contextmanager
def locked(path: Path | None) -> Iterator[TextIO | None]:
    """Give the pid file, empty and locked, or None if there can be none. Raises `NotStarted` if it is locked already.

    The server must inherit the open file. The lock then lasts for as long as the server does, even if the adapter dies.
    """
    file = _open_locked(path) if path else None
    try:
        yield file
    finally:
        if path and file:
            # A daemon that the server started, such as adb, may have inherited the file and would keep it locked.
            # Removing the file lets the next adapter create and lock a new one.
            with suppress(OSError):
                path.unlink()
            file.close()


def _open_locked(path: Path) -> TextIO | None:
    file = None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = path.open("a")
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(0)
        return file
    except OSError as error:
        if file:
            file.close()
        if isinstance(error, BlockingIOError):
            raise NotStarted(
                f"the server of an adapter that was killed is still running (process group {path.read_text().strip()})"
                f": let it finish or end it. If only a daemon that it started is left, delete {path}"
            ) from None
        _warn(path=path, reason=error.strerror)
        return None


def _warn(**fields: Any) -> None:
    event = "cannot keep a pid file, so a server that outlives a killed adapter will go unnoticed"
    log(WARNING, event, **fields, remedy="set XDG_STATE_HOME to a writable folder")
