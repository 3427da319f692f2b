"""The adapter's life: start the server, serve, and on a signal stop without losing a call."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from logging import INFO, WARNING

import uvicorn

from mcp_task_proxy.adapter.calls import Calls
from mcp_task_proxy.adapter.changes import Changes
from mcp_task_proxy.adapter.endpoint import Endpoint
from mcp_task_proxy.adapter.http import PATH, HttpApp
from mcp_task_proxy.adapter.supervisor import Supervisor
from mcp_task_proxy.downstream.connection import Connection
from mcp_task_proxy.downstream.guards import BrowserGuard
from mcp_task_proxy.downstream.http_server import BACKLOG, report_loop_error, server_config
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.logs import ThrottledLog, log
from mcp_task_proxy.settings import Settings

_DRAIN_CHECK_SECONDS = 0.1


async def run(supervisor: Supervisor, settings: Settings, listener: socket.socket) -> int:
    """Run the adapter until a signal stops it, and return the exit status.

    The status is 1 if a second signal cut off a call, a job or an unfetched result, and otherwise 0.
    """
    asyncio.get_running_loop().set_exception_handler(report_loop_error)
    calls, changes = Calls(supervisor), Changes(supervisor)
    tokens = [token.get_secret_value() for token in settings.auth_tokens]
    app = BrowserGuard(HttpApp(Endpoint(supervisor, calls, changes).handle, tokens), settings, ThrottledLog())
    http = _HttpServer(server_config(app, http=_PatientConnection, backlog=BACKLOG))

    async def serve() -> None:
        await supervisor.connected(seconds=None)
        host, port = listener.getsockname()[:2]
        log(INFO, "serving", url=f"http://{f'[{host}]' if ':' in host else host}:{port}{PATH}")
        await http.serve([listener])

    try:
        async with asyncio.TaskGroup() as group:
            stopping = group.create_task(_wait_to_stop(calls))
            background = [group.create_task(supervisor.run()), group.create_task(changes.run())]
            serving = group.create_task(serve())
            is_clean = await stopping
            changes.stop()
            http.should_exit = True
            for task in background if http.started else (*background, serving):
                task.cancel()
    except* StartupError as errors:
        raise errors.exceptions[0] from None
    log(INFO, "stopped")
    return 0 if is_clean else 1


async def _wait_to_stop(calls: Calls) -> bool:
    """Wait for a stop signal, and then until all work has ended and every result has been fetched.

    Returns False if a second signal cut the wait short.
    """
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, number)
    # SIGHUP stops the adapter too, unless the process was started with it ignored, as under `nohup`.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, signals.put_nowait, signal.SIGHUP)
    await signals.get()
    calls.draining = True
    reported = None
    while calls.running or calls.unfetched or calls.awaits_job_poll:
        left = {"running_calls": calls.running, "unfetched_results": calls.unfetched}
        left |= {"awaiting_job_polls": True} if calls.awaits_job_poll else {}
        # A second signal stops the adapter at once. SIGHUP does not count, since a closing terminal may send several.
        if not signals.empty() and signals.get_nowait() != signal.SIGHUP:
            log(WARNING, "stopping without waiting", exc_info=False, **left)
            return False
        if left != reported:
            log(INFO, "waiting before stopping", exc_info=False, **left, remedy="a second signal stops at once")
            reported = left
        await asyncio.sleep(_DRAIN_CHECK_SECONDS)
    return True


class _PatientConnection(Connection):
    """A connection that stays open when its client stops reading the response.

    The adapter's client is a proxy, which pauses while it has no memory for a result. Unless the call is a task, the
    adapter keeps no copy of the result, so dropping the connection would lose it.
    """

    drops_stalled_reader = False


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keep uvicorn from handling signals. It would stop listening at once, while results are yet to be fetched."""
        yield
