"""Temporary files for large messages, so that clients on slow links do not hold the memory that others wait for.

Nothing depends on them: if no file can be written, the message simply stays in memory.
"""

import asyncio
import errno
import os
from io import BytesIO
from logging import WARNING
from tempfile import TemporaryFile
from typing import IO

from anyio import to_thread

from mcp_task_proxy.budget import Allowance, Share
from mcp_task_proxy.limits import SMALL_BYTES
from mcp_task_proxy.logs import ThrottledLog

_log_failure = ThrottledLog(lines=1)


class Spool:
    """A file with no name, which only this process can read, and which goes when it is closed or the process dies."""

    def __init__(self, disk: Allowance) -> None:
        self._share = disk.share()
        self._file: IO[bytes] | None = None
        self._size = 0

    async def append(self, data: bytes | bytearray) -> bool:
        """Add `data` to the end of the file. Returns False, and leaves the contents as they were, if that fails."""
        try:
            if not self._share.try_cover(self._size + len(data)):
                raise OSError(errno.EDQUOT, "the proxy's limit on temporary files is reached")
            if await to_thread.run_sync(self._write, data) != len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            _log_failure(WARNING, "cannot write a temporary file, so a large message stays in memory", reason=error)
            return False
        self._size += len(data)
        return True

    def _write(self, data: bytes | bytearray) -> int:
        self._file = self._file or TemporaryFile(buffering=0)  # noqa: SIM115
        return self._file.write(data)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        return os.pread(self._file.fileno(), stop - start, start) if self._file else b""

    def close(self) -> None:
        self._share.release()
        # Closing deletes the file, which can keep a busy disk for long enough to stall the event loop.
        if self._file:
            asyncio.get_running_loop().run_in_executor(None, self._file.close)


class ArrivingMessage:
    """Collects a message as a client sends it: in memory, or in a temporary file once memory is short."""

    def __init__(self, share: Share, disk: Allowance) -> None:
        self.size = 0
        self._share, self._spool = share, Spool(disk)
        self._memory = BytesIO()
        self._can_spool = True

    async def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        is_short = self.size > SMALL_BYTES and self._share.allowance.is_short(self.size - self._share.size)
        if self._can_spool and (is_short or len(self._spool)):
            self._memory.write(chunk)
            if await self._spool.append(self._memory.getvalue()):
                self._memory = BytesIO()
                self._share.release()
                return
            self._can_spool, chunk = False, b""
        await self._share.cover(self.size)
        self._memory.write(chunk)

    async def whole(self) -> bytes:
        """Return the whole message, first waiting until the memory budget has room for it."""
        await self._share.cover(self.size)
        start = await to_thread.run_sync(self._spool.__getitem__, slice(None)) if len(self._spool) else b""
        # Usually one of the two parts is empty, and Python then returns the other without copying it.
        return start + self._memory.getvalue()

    def close(self) -> None:
        self._spool.close()
