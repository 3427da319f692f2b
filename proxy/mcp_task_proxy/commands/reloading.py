"""SIGHUP: read the settings again, and reopen the audit file."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from logging import ERROR, INFO, WARNING

from mcp_task_proxy import logs
from mcp_task_proxy.app import Proxy
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.logs import log
from mcp_task_proxy.settings import Settings

_SETTLE_SECONDS = 0.5


class Reloader:
    """Catches SIGHUP from its construction on, so that an early signal does not kill the process. `run` acts on it."""

    def __init__(self, proxy: Proxy, read_settings: Callable[[], Settings], on_change: Callable[[], None]) -> None:
        self._proxy, self._read_settings, self._on_change = proxy, read_settings, on_change
        self._asked = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._asked.set)

    async def run(self) -> None:
        while True:
            is_waiting = self._proxy.settle()
            self._on_change()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SETTLE_SECONDS if is_waiting else None):
                    await self._asked.wait()
            if self._asked.is_set():
                self._asked.clear()
                await self._reload()

    async def _reload(self) -> None:
        proxy = self._proxy
        try:
            ignored = await proxy.reload(self._read_settings())
        except Exception as error:
            # Bugs are caught too, since one that escaped would stop the proxy, with all its calls.
            await self._reopen_audit_file()
            is_bug = not isinstance(error, StartupError)
            log(ERROR, "reload failed, so the old settings stay", exc_info=is_bug, reason=error)
            return
        logs.configure(proxy.settings.log_level, proxy.settings.log_format)
        if ignored:
            log(WARNING, "some settings need a restart", settings=", ".join(ignored))
        log(INFO, "settings reloaded")

    async def _reopen_audit_file(self) -> None:
        """Reopen the audit file after a failed reload, because log rotation must work even with broken settings."""
        try:
            await self._proxy.observers.reopen(self._proxy.settings.audit_file)
        except StartupError as error:
            log(ERROR, "the old audit file stays in use", reason=error)
