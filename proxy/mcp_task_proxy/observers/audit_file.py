"""The audit file's descriptor, and the thread that appends to it so that the event loop never waits for a disk."""

import os
import threading
from collections import deque
from logging import ERROR, INFO
from math import inf
from pathlib import Path
from select import PIPE_BUF
from time import monotonic

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.limits import MIB
from mcp_task_proxy.logs import ThrottledLog, log
from mcp_task_proxy.metrics import Metrics

QUEUE_BYTES = 16 * MIB
STALL_SECONDS = 5
CLOSE_SECONDS = 2
_RETRY_SECONDS = 0.5
_GATHER_SECONDS = 0.02  # The writing thread pauses this long after a write, so that it writes a burst of lines at once.


def open_for_append(path: Path) -> int:
    """Open the audit file for appending, and return its descriptor. Raises `StartupError` if that fails.

    It is opened with O_NONBLOCK, since opening a FIFO that nobody reads would otherwise hang.
    """
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
    except OSError as error:
        raise StartupError(f"cannot open audit_file {path}: {error.strerror}") from error
    os.set_blocking(descriptor, True)
    return descriptor


class AuditFile:
    """Appends lines to the audit file from a background thread.

    While writes fail, up to `QUEUE_BYTES` of lines are kept, and written in order later. Each write is of whole lines,
    in append mode, so the lines of several processes do not mix.
    """

    def __init__(self, path: Path, metrics: Metrics) -> None:
        self._path, self._metrics = path, metrics
        self._descriptor = open_for_append(path)
        self._lines: deque[bytes] = deque()
        self._queued = self._written = 0
        """The total bytes queued, and the total written. Each is changed by only one thread, so no lock is needed."""
        self._torn = 0
        """How many bytes of the first waiting line were written before the disk filled."""
        self._writing_since = inf
        self._failing = False
        self._log_error, self._log_stall, self._log_loss = (ThrottledLog(lines=1) for _ in range(3))
        self._has_work, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="audit_file", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return not (self._failing or self._stalled)

    @property
    def _stalled(self) -> bool:
        return monotonic() > self._writing_since + STALL_SECONDS

    def append(self, line: bytes) -> None:
        if self._stalled:
            self._log_stall(ERROR, "cannot write the audit file", path=self._path, reason="a write does not return")
        if self._queued - self._written + len(line) > QUEUE_BYTES:
            self._metrics.audit_lines_lost.inc()
            self._log_loss(ERROR, "losing audit lines", path=self._path, reason="too many wait to be written")
            return
        self._queued += len(line)
        self._lines.append(line)
        if not self._has_work.is_set():
            self._has_work.set()

    def reopen(self, path: Path) -> None:
        """Write to `path` from now on. On `StartupError` the old file stays in use."""
        descriptor = open_for_append(path)
        if not os.path.sameopenfile(descriptor, self._descriptor):
            self._torn = 0
        self._path = path
        os.dup2(descriptor, self._descriptor, inheritable=False)
        os.close(descriptor)

    def close(self) -> None:
        self._closing.set()
        self._has_work.set()
        self._thread.join(CLOSE_SECONDS)
        if self._lines:
            self._metrics.audit_lines_lost.inc(len(self._lines))
            log(ERROR, "closing the audit file with lines unwritten", path=self._path, lines=len(self._lines))

    def _run(self) -> None:
        while not self._closing.is_set():
            self._has_work.wait()
            self._has_work.clear()
            self._flush()
            self._closing.wait(_RETRY_SECONDS if self._failing else _GATHER_SECONDS)
        self._flush()
        os.close(self._descriptor)

    def _flush(self) -> None:
        try:
            while self._lines:
                self._writing_since = monotonic()
                self._write_some()
        except OSError as error:
            self._log_error(ERROR, "cannot write the audit file", path=self._path, reason=error.strerror)
            self._failing = True
            self._has_work.set()
        else:
            if self._failing:
                log(INFO, "audit file is back", path=self._path)
            self._failing = False
        self._writing_since = inf

    def _write_some(self) -> None:
        """Write as many whole lines as fit in `PIPE_BUF` bytes, since a pipe may interleave longer writes."""
        lines, batch, index = self._lines, self._lines[0][self._torn :], 1
        while index < len(lines) and len(batch) + len(lines[index]) <= PIPE_BUF:
            batch, index = batch + lines[index], index + 1
        taken = self._torn + os.write(self._descriptor, batch)
        while lines and taken >= len(lines[0]):
            size = len(lines.popleft())
            taken, self._written = taken - size, self._written + size
        self._torn = taken
