"""The proxy's side of `check --through`: test responses with which that command measures a gateway's timeouts.

No tool is called.
"""

from contextlib import suppress

from mcp_task_proxy import limits
from mcp_task_proxy.downstream.exchange import Exchange, Responder
from mcp_task_proxy.downstream.intake import HttpError
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.translate import handshake
from mcp_task_proxy.upstream.failures import ClientCredentialRefused, UpstreamFailure
from mcp_task_proxy.wire import gateway_probe, jsonrpc
from mcp_task_proxy.wire.gateway_probe import Ending, Tick
from mcp_task_proxy.wire.values import boolean, encode, number

_MOST_STREAMS = 16


class GatewayProbes:
    def __init__(self) -> None:
        self._streams = 0

    async def serve(self, exchange: Exchange, request: jsonrpc.Request) -> Responder:
        """Answer a probe request with a test stream that lasts for its `seconds`, even past `max_stream_seconds`.

        If `seconds` is 0 or absent, answer at once with the proxy's `keepalive_seconds` and `max_stream_seconds`.
        """
        seconds = number(request.params.get("seconds")) or 0
        if not 0 <= seconds <= limits.GATEWAY_PROBE_SECONDS:
            raise Malformed(f'"seconds" must be from 0 to {limits.GATEWAY_PROBE_SECONDS}', request_id=request.id)
        settings = exchange.context.service.repository.settings
        # When the proxy requires no token, only the upstream checks credentials. A probe never reaches the upstream, so
        # test its credentials with `server/discover`, and pass on a refusal.
        if not settings.requires_token:
            with suppress(UpstreamFailure):
                try:
                    await exchange.context.upstream.discover(handshake.envelope({}), exchange.caller.headers)
                except ClientCredentialRefused as refusal:
                    return exchange.reply.pass_on(refusal.answer)
        if not seconds:
            in_use = gateway_probe.InUse(settings.keepalive_seconds, settings.max_stream_seconds)
            return exchange.answer(request.id, {"result": in_use})
        return self._stream(exchange, seconds, is_silent=bool(boolean(request.params.get("silent"))))

    async def _stream(self, exchange: Exchange, seconds: float, *, is_silent: bool) -> None:
        reply, deadlines = exchange.reply, exchange.context.service.deadlines
        if self._streams >= _MOST_STREAMS:
            raise HttpError(429, f"This route already serves its limit of {_MOST_STREAMS} probe streams.")
        self._streams += 1
        try:
            await reply.begin(stream=True)
            await reply.event(encode(Tick(0)))
            end_at = reply.began_at + seconds
            while not (reply.gone or deadlines.draining) and (now := reply.clock.now()) < end_at:
                if not is_silent:
                    await reply.event(encode(Tick(now - reply.began_at)))
                reply.waker.clear()
                await reply.wait(end_at if is_silent else now + gateway_probe.TICK_SECONDS)
            ending = Ending.STOPPING if deadlines.draining else Ending.COMPLETE
            await reply.event(encode(Tick(reply.clock.now() - reply.began_at, ending)), last=True)
        finally:
            self._streams -= 1
