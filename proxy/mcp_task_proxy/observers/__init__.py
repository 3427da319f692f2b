"""What the proxy tells of its calls: log lines, metrics, the audit file and spans.

Each is an observer of the events that are applied to a call. None changes a call, waits, or sees a credential.
Of what a client sent they show the tool's name and `show_arguments`, and of a result only its `isError`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from logging import ERROR
from pathlib import Path

from mcp_task_proxy.core import events as on
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers import counts
from mcp_task_proxy.observers.audit import Audit
from mcp_task_proxy.observers.log_lines import LogLines, log_call
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.repository import Observer
from mcp_task_proxy.runtime.service import CallService


class Observers:
    def __init__(self, service: CallService, metrics: Metrics) -> None:
        self._audit = Audit(metrics)
        self._each: list[Observer] = [self._audit.observe, counts.observe, LogLines().observe]
        service.repository.observers.append(self._observe)
        metrics.before_render = partial(counts.measure_waiting, service, metrics)

    @asynccontextmanager
    async def running(self, audit_file: Path | None) -> AsyncIterator[None]:
        self._audit.open(audit_file)
        try:
            yield
        finally:
            self._audit.open(None)

    async def reopen(self, audit_file: Path | None) -> None:
        """After a rotation, or with a new setting. Raises `StartupError`, and then the old file stays in use."""
        await asyncio.to_thread(self._audit.open, audit_file)

    def _observe(self, live: LiveCall, event: on.Event) -> None:
        for observer in self._each:
            try:
                observer(live, event)
            except Exception:  # a bug in telling of a call must not cost its result
                log_call(live, ERROR, "internal error", exc_info=True)
