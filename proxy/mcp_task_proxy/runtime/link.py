"""Connects a call to its driver, the code that talks to one kind of upstream."""

import asyncio

from msgspec import Raw

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core import resending
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import Call, Phase
from mcp_task_proxy.errors import Refused
from mcp_task_proxy.runtime.live import Backlog, LiveCall
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import IDEMPOTENCY_KEY, SESSION, Headers, with_cookies
from mcp_task_proxy.wire.values import Object, detached

_NOBODY = Caller({})


class CallLink:
    """The connection between one call and its driver, which is the code that talks to the call's upstream.

    Through the link, the driver gets the headers to send, and reports that it is sending and what the upstream notifies
    or asks.

    If a `newcomer` is given, the link only tests whether the upstream accepts the credentials of that caller, who wants
    access to the call. Requests then carry those credentials, and cookies in the answers are not kept.
    """

    __slots__ = ("_live", "_newcomer", "sent_at")

    def __init__(self, live: LiveCall, newcomer: Caller | None = None) -> None:
        self._live, self._newcomer = live, newcomer
        self.sent_at: float | None = None
        """When the request last went out, by the event loop's clock."""

    @property
    def call(self) -> Call:
        return self._live.call

    @property
    def caller(self) -> Caller:
        return self._newcomer or self._live.caller or _NOBODY

    @property
    def headers(self) -> Headers:
        """The caller's headers, with the call's own trace context, session and cookies."""
        live = self._live
        headers = self.caller.headers | live.call.trace
        # Send the idempotency key only with the call itself. If polls carried it too, a server that honours it would
        # answer each of them with its cached answer to the call.
        if self.caller.key and live.call.phase is Phase.SENDING and not self._newcomer:
            headers[IDEMPOTENCY_KEY] = self.caller.key
        if live.session_id:
            headers[SESSION] = live.session_id
        return with_cookies(headers, live.cookies) if live.cookies else headers

    @property
    def is_trial(self) -> bool:
        return self._newcomer is not None

    @property
    def lacks_session(self) -> bool:
        return self.call.relayed and bool(self.call.tickets[0].session) and not self._live.session_id

    def keep_cookies(self, cookies: Headers) -> None:
        if cookies and not self._newcomer:
            self._live.cookies = (self._live.cookies or {}) | cookies

    def sending(self, *, wraps_output: bool = False, taskless: bool = False, request_number: int = 0) -> None:
        resending.check_sending(self.call, is_first=self.sent_at is None)
        self.sent_at = asyncio.get_running_loop().time()
        self._live.times_sent += 1
        self._live.apply(on.Sent(wraps_output, taskless, request_number))

    async def notify(self, notification: jsonrpc.Request) -> None:
        live = self._live
        live.backlog = live.backlog or Backlog()
        live.backlog.add(detached(notification.fields))
        live.notify()
        # Yield to the event loop, so that the call's streams can send each notification before a burst overflows the
        # backlog.
        await asyncio.sleep(0)

    async def ask(self, requests: Object) -> Object:
        live = self._live
        live.apply(on.InputRequired(requests))
        while live.call.phase is Phase.ASKING and any(
            each.ref not in live.call.answers for each in live.call.questions
        ):
            await live.runner_waker.sleep()
        if live.call.phase is not Phase.ASKING:
            raise Refused("it ended while the upstream waited for input")
        return answers_by_key(live.call)

    def push(self, key: str, request: Raw) -> None:
        self._live.apply(on.Pushed(key, request))

    def resumable(self, event_id: str) -> None:
        self._live.apply(on.Resumable(event_id))

    def withdraw(self, key: str) -> None:
        self._live.apply(on.AnswersSent(frozenset({key}), accepted=True))

    async def polling_ends(self) -> None:
        while (runner := self._live.runner) and not runner.done():
            await asyncio.wait([runner])


def answers_by_key(call: Call) -> Object:
    return {each.key: call.answers[each.ref] for each in call.questions if each.ref in call.answers}
