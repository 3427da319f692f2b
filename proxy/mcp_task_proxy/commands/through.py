"""`mcp-task-proxy check --through URL`: measure the gateway in front of a running proxy. No tool is called."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from math import floor
from time import monotonic

import msgspec

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Budget
from mcp_task_proxy.commands.check import read_headers
from mcp_task_proxy.commands.findings import Finding, Verdict, report
from mcp_task_proxy.errors import Malformed, StartupError
from mcp_task_proxy.settings import Route, Settings
from mcp_task_proxy.upstream.failures import UpstreamFailure
from mcp_task_proxy.upstream.http import HttpClient, Incoming
from mcp_task_proxy.upstream.responses import POSTING
from mcp_task_proxy.wire import gateway_probe
from mcp_task_proxy.wire.gateway_probe import TICK_SECONDS, Ending, InUse, Tick
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Object, encode, member, parse

_KIB = 1024
_ANSWER_SECONDS = 30
_LATE_SECONDS = 5
"""How long past a test stream's planned end to wait for its last event, before the stream counts as stalled."""
_BUFFERED_SECONDS = 2
"""An event that arrives this late was held back by the gateway."""
_SAME_LIMIT_SECONDS = 0.5
"""If the idle test stream and the one with events end within this time of each other, one timeout ended both."""
_PROGRESS_SECONDS = 10


@dataclass
class _Stream:
    """What was seen of one probe stream. Times are in seconds since its request."""

    longest_delay: float = 0
    """The most by which an event arrived later than the proxy wrote it."""
    last_tick: Tick | None = None
    cut_at: float | None = None
    """When the stream ended, if it was broken off before the proxy's last event."""
    is_stalled: bool = False
    """The stream stayed open, but its last event never came."""


@dataclass(frozen=True)
class _Limits:
    """A gateway's limits. None means that none was found within the bounds of the measurement."""

    total_seconds: float | None
    idle_seconds: float | None
    drops_idle_streams: bool
    """The test stream with no events went dead without closing, which shows an idle timeout of unknown length."""
    buffers: bool
    largest_request: int | None


def check_through(url: str, header_lines: Sequence[str], bound: float) -> int:
    """Measure the gateway at `url`, print the findings, and return the exit status.

    `url` is the one that clients use. Each test stream is watched for at most `bound` seconds.
    """
    try:
        [route] = Settings(upstream_url=url).routes()
    except ValueError:
        raise StartupError("--through should be a URL like https://host/lab/mcp, with no user name") from None
    if not _BUFFERED_SECONDS < bound <= limits.GATEWAY_PROBE_SECONDS:
        raise StartupError(f"--wait should be over {_BUFFERED_SECONDS} and at most {limits.GATEWAY_PROBE_SECONDS} s")
    finding = asyncio.run(_Probe(route, read_headers(header_lines), bound).run())
    report(f"gateway: {route.safe_url}", finding)
    return int(finding.verdict is Verdict.FAILED)


class _Probe:
    def __init__(self, route: Route, headers: Headers, bound: float) -> None:
        self._http = HttpClient(route, Budget(Settings().max_buffered_mib))
        self._headers, self._bound = headers | POSTING, bound

    async def run(self) -> Finding:
        try:
            in_use = await self._ask({})
            _show(f"Measuring the gateway. This takes up to {self._bound:g} s (--wait), and calls no tool.")
            largest_request = await self._largest_request()
            _show("Watching a busy stream and a silent one.")
            return _judge(await self._time_limits(largest_request), in_use, self._bound)
        except _Unmeasurable as problem:
            return Finding(Verdict.FAILED, list(problem.args))
        finally:
            await self._http.close()

    @asynccontextmanager
    async def _request(self, params: Object) -> AsyncIterator[Incoming]:
        body = encode({"jsonrpc": "2.0", "id": 1, "method": gateway_probe.METHOD, "params": params})
        incoming = await self._http.open("POST", self._headers, body)
        try:
            yield incoming
        finally:
            await incoming.close()

    async def _ask(self, params: Object) -> InUse:
        """Make a request that the proxy answers at once. Raises `_Unmeasurable` if that answer does not come."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._request(params) as incoming:
                status, body = incoming.status, await incoming.read()
        except (UpstreamFailure, TimeoutError) as failure:
            reason = str(failure).replace("upstream", "gateway") or f"nothing came in {_ANSWER_SECONDS} s"
            raise _Unmeasurable(f"No answer: {reason}.", "Check the URL, and that the gateway is running.") from None
        with suppress(Malformed, msgspec.ValidationError):
            return msgspec.json.decode(encode(member(parse(body), "result")), type=InUse)
        # A 401 or 403 may come from the proxy itself, so the message must not say that something else answered.
        is_refusal = status in (401, 403)
        problem = "refuses the request" if is_refusal else "is not the proxy's"
        raise _Unmeasurable(f"The answer (HTTP {status}) {problem}.", _remedy(status))

    async def _passes(self, size: int) -> bool:
        """Whether a request of just under this size reaches the proxy."""
        with suppress(_Unmeasurable):
            return bool(await self._ask({"padding": "x" * (size - _KIB // 2)}))
        return False

    async def _largest_request(self) -> int | None:
        """The size in bytes of the largest request that the gateway lets through. None if it allows `REQUEST_BYTES`.

        The size is doubled until a request is refused, and then found by bisection to within a sixteenth.
        """
        passed, refused = 0, 4 * _KIB
        while await self._passes(refused):
            if refused >= limits.REQUEST_BYTES:
                return None
            passed, refused = refused, 2 * refused
        while passed and refused - passed > max(passed // 16, _KIB):
            middle = (passed + refused) // 2
            passed, refused = (middle, refused) if await self._passes(middle) else (passed, middle)
        return passed

    async def _time_limits(self, largest_request: int | None) -> _Limits:
        """Measure the gateway's timeouts with two streams at once: one that sends events all along, and a silent one.

        Only a total timeout can end the busy stream. If the silent one ends sooner, there is an idle timeout too.
        """
        busy, silent, began_at = _Stream(), _Stream(), monotonic()
        watching = asyncio.create_task(self._watch(busy, is_silent=False))
        watching_silent = asyncio.create_task(self._watch(silent, is_silent=True))
        try:
            while not (await asyncio.wait([watching], timeout=_PROGRESS_SECONDS))[0]:
                idle = "still open" if silent.cut_at is None else f"cut at {silent.cut_at:.0f} s"
                _show(f"{monotonic() - began_at:4.0f} s: the busy stream is still open, and the silent one is {idle}")
            watching.result()
            # If a total timeout has ended the busy stream, do not wait for the silent one: a longer idle timeout could
            # never take effect.
            if busy.cut_at is None or watching_silent.done():
                await watching_silent
        finally:
            watching_silent.cancel()
        # Check that the proxy still answers. If it or the gateway went down, that ended the streams, and not a timeout.
        await self._ask({})
        return _limits_from(busy, silent, largest_request)

    async def _watch(self, stream: _Stream, *, is_silent: bool) -> None:
        began_at, params = monotonic(), {"seconds": self._bound, "silent": is_silent}
        try:
            async with asyncio.timeout(self._bound + _LATE_SECONDS), self._request(params) as incoming:
                if 400 <= incoming.status < 500 and monotonic() - began_at < _SAME_LIMIT_SECONDS:
                    raise _Unmeasurable(f"A stream was refused with HTTP {incoming.status}.", "Try again later.")
                async with aclosing(incoming.events()) as events:
                    async for event in events:
                        with suppress(msgspec.DecodeError):  # a gateway may add events of its own
                            stream.last_tick = tick = msgspec.json.decode(event.data, type=Tick)
                            stream.longest_delay = max(stream.longest_delay, monotonic() - began_at - tick.age)
        except TimeoutError:
            stream.is_stalled = True
        except UpstreamFailure:
            pass
        ending = stream.last_tick.ending if stream.last_tick else None
        if ending is Ending.STOPPING:
            raise _Unmeasurable("The proxy stopped during the measurement.", "Try again when it is running.")
        if ending is None and not stream.is_stalled:
            stream.cut_at = monotonic() - began_at


class _Unmeasurable(Exception):
    """The gateway cannot be measured. The exception's arguments are the problem and its remedy, in words."""


def _remedy(status: int) -> str:
    if status == 401:
        return 'Send the token of a client, as in --header "Authorization: Bearer $TOKEN".'
    if status == 403:
        return "Add the gateway's host to the proxy's allowed_hosts, and send a token that may use this upstream."
    if status >= 500:
        return "The gateway cannot reach the proxy. Start the proxy, or see the gateway's log."
    return (
        "Give the whole URL that clients use, such as https://host/lab/mcp. The proxy must be of this release or later."
    )


def _limits_from(busy: _Stream, silent: _Stream, largest_request: int | None) -> _Limits:
    buffers = busy.last_tick is None or busy.longest_delay >= _BUFFERED_SECONDS
    total = busy.cut_at
    if busy.last_tick and busy.last_tick.ending is None and not buffers:
        # Work out the gateway's limit on a response's duration from the last event that arrived, and not from when the
        # stream closed. Some gateways close it only at the next write after their timeout, or never.
        total = busy.last_tick.age + TICK_SECONDS
    idle = silent.cut_at
    if idle is not None and total is not None and idle > total - _SAME_LIMIT_SECONDS:
        idle = None
    return _Limits(total and _rounded(total), idle and _rounded(idle), silent.is_stalled, buffers, largest_request)


def _rounded(seconds: float) -> float:
    """Round a measured timeout down to whole seconds, or to half seconds below 10 s.

    A little is added first, since the measurement falls just short of the real timeout.
    """
    return floor(seconds + 0.5) if seconds >= 10 else max(floor(2 * (seconds + TICK_SECONDS)) / 2, 0.5)


def _judge(found: _Limits, in_use: InUse, bound: float) -> Finding:
    total, idle = found.total_seconds, found.idle_seconds
    no_idle = f"under {bound:g} s, with no sign" if found.drops_idle_streams else f"none within {total or bound:g} s"
    facts = [
        f"total timeout: {total:g} s" if total else f"total timeout: none within {bound:g} s",
        f"idle timeout: {idle:g} s" if idle else f"idle timeout: {no_idle}",
        f"buffering: {'yes' if found.buffers else 'no'}",
        f"largest request: {_size(found.largest_request)}",
    ]
    changes, notes = [], []
    if total and not (in_use.max_stream_seconds and in_use.max_stream_seconds <= total):
        changes.append(f"    max_stream_seconds = {total:g}")
    if idle and in_use.keepalive_seconds > idle / 2:
        changes.append(f"    keepalive_seconds = {idle / 2:g}")
    if found.drops_idle_streams:
        notes.append("The gateway drops a silent stream without closing it, so its idle timeout cannot be timed.")
        notes.append("Try a shorter --wait until no idle timeout is found, and keep keepalive_seconds below that.")
    if found.buffers:
        notes.append("Progress and questions reach a client only when a response ends. Turn buffering off if you can.")
    if found.largest_request is not None:
        notes.append("A larger call, such as one with an image in its arguments, does not reach the proxy.")
    advice = ["Set this in the proxy:", *changes] if changes else []
    if not (changes or found.drops_idle_streams):
        advice = ["The proxy's settings fit these timeouts."]
    return Finding(Verdict.NOTE if changes or notes else Verdict.OK, facts + notes + advice)


def _size(size: int | None) -> str:
    if size is None:
        return f"no limit below the proxy's own {limits.REQUEST_BYTES // limits.MIB} MiB"
    return f"about {size / limits.MIB:.3g} MiB" if size >= limits.MIB else f"about {size // _KIB} KiB"


def _show(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
