"""What the proxy reports about its calls: log lines, metrics, the audit file and spans.

Each is an observer of the events that are applied to a call. None changes a call, waits, or sees a credential. Of a
request they show only the tool's name and the arguments in `show_arguments`, and of a result only its `isError`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from logging import ERROR
from pathlib import Path

from mcp_task_proxy.core import events as on
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers import counts
from mcp_task_proxy.observers.audit import Audit
from mcp_task_proxy.observers.log_lines import LogLines, log_call
from mcp_task_proxy.observers.tracing import start_tracing
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.repository import Observer
from mcp_task_proxy.runtime.service import CallService


class Observers:
    def __init__(self, service: CallService, metrics: Metrics) -> None:
        self._service, self._audit = service, Audit(metrics)
        self._each: list[Observer] = [self._audit.observe, counts.observe, LogLines().observe]
        service.repository.observers.append(self._observe)
        metrics.max_held_calls.set_function(lambda: service.repository.settings.max_held_calls)

    @asynccontextmanager
    async def running(self, audit_file: Path | None) -> AsyncIterator[None]:
        with ExitStack() as stack:
            self._audit.open(audit_file)
            stack.callback(self._audit.open, None)
            if spans := start_tracing(self._service.replica, self._service.repository.settings.max_held_calls):
                self._each.append(spans.observe)
                stack.callback(spans.close)
            yield

    async def reopen(self, audit_file: Path | None) -> None:
        """Open the audit file again, after a rotation or a reload. On `StartupError` the old file stays in use."""
        await asyncio.to_thread(self._audit.open, audit_file)

    def _observe(self, live: LiveCall, event: on.Event) -> None:
        for observer in self._each:
            try:
                observer(live, event)
            except Exception:  # A bug in an observer must not cost the call its result.
                log_call(live, ERROR, "internal error", exc_info=True)
