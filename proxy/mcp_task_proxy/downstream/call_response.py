"""One response serving one ticket. It carries out the steps that `core.response` chooses."""

import asyncio
from collections.abc import Iterable

from msgspec import Raw

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Share
from mcp_task_proxy.core import answers
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import TOOL_CALL, WITH_PAYLOAD, Call, Closing, Outcome, Question, Ticket
from mcp_task_proxy.core.response import PROBE_SECONDS, Do, Step, Stream, Wait, can_carry, next_steps
from mcp_task_proxy.downstream.authenticator import HOP_PARAMETER
from mcp_task_proxy.downstream.event_ids import DONE, END, EventId
from mcp_task_proxy.downstream.event_writer import EventWriter
from mcp_task_proxy.downstream.reply import Reply, relayable
from mcp_task_proxy.errors import Undecided
from mcp_task_proxy.offload import offload
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.service import Attachment, CallService
from mcp_task_proxy.translate.revisions import REVISIONS
from mcp_task_proxy.translate.visible_tools import only_allowed
from mcp_task_proxy.wire import headers, jsonrpc
from mcp_task_proxy.wire.values import Object, encode, without

_RETRY_SECONDS = 1


class CallResponse:
    __slots__ = ("_caller", "_events", "_live", "_reply", "_service", "_stream", "_ticket")

    def __init__(
        self, service: CallService, reply: Reply, caller: Caller, attachment: Attachment, resumed: EventId | None = None
    ) -> None:
        self._service, self._reply, self._caller = service, reply, caller
        live, self._ticket, number = attachment
        self._live, policy = live, live.upstream.route.policy(live.call.name)
        self._stream = Stream(reply, service.deadlines, policy, service.replica, number, resumed is not None)
        self._events = EventWriter(reply, live, self._ticket, self._stream, resumed)

    async def run(self) -> None:
        reply, live = self._reply, self._live
        # At once, even while a step waits for the store: the client's repeat must not look like a twin.
        reply.on_gone = lambda: live.apply(self._left())
        try:
            while await self._go_on_to_delivery():
                with self._service.results.pool.share() as share:
                    await self._deliver(share)
        finally:
            reply.on_gone = None
            self._service.detach(live, reply.waker, self._left())

    async def _go_on_to_delivery(self) -> bool:
        """Take steps until the next one is to deliver. Returns False if the response ends first."""
        reply, stream = self._reply, self._stream
        while not (reply.gone or reply.complete):
            reply.waker.clear()
            stream.has_notifications = self._events.has_notifications
            for step in next_steps(self._live.call, self._current_ticket(), stream, reply.clock.now()):
                if step is Do.DELIVER:
                    return True
                await (reply.wait(step.until) if type(step) is Wait else self._take(step))
        return False

    def _left(self) -> on.Detached:
        reply, number = self._reply, self._stream.number
        return on.Detached(self._ticket.id, number, not reply.complete, self._events.progress, reply.survived)

    def _current_ticket(self) -> Ticket:
        """A merge replaces the record, and a record keeps only so many tickets."""
        self._ticket = self._live.call.ticket(self._ticket.id) or self._ticket
        return self._ticket

    async def _take(self, step: Step) -> None:
        reply, events = self._reply, self._events
        match step:
            case Do.HOLD:
                self._service.hold(self._live)
            case Do.COMMIT:
                await self._service.repository.committed(self._live)
            case Do.BEGIN_EVENTS | Do.BEGIN_JSON:
                await reply.begin(stream=step is Do.BEGIN_EVENTS)
                await events.prime()
                self._stream.primed_at = reply.written_at
            case Do.KEEP_ALIVE:
                await reply.keep_alive()
            case Do.PROBE:
                await reply.keep_alive()
                self._stream.probed_at = reply.written_at
            case Do.NOTIFY:
                await events.pass_notification()
            case Do.SHOW_PROGRESS:
                await events.report_progress()
            case Do.ROTATE:
                await reply.event(fields=events.fields(END), last=True)
            case Do.REDIRECT:
                await self._redirect()
            case Do.DISMISS:
                body = answers.closing(self._live.call, self._current_ticket(), findable=self._is_findable())
                await self._answer(encode(jsonrpc.response(Raw(self._ticket.request_id), body)))
            case Do.QUIT:
                await reply.write(last=True)
            case Question():
                await events.ask(step)
            case on.Closed():
                self._live.apply(step)
                if self._live.call.ticket(step.ticket) is None:
                    self._ticket.closing, self._ticket.reason = step.closing, step.reason

    async def _redirect(self) -> None:
        """Only a query, so that it works behind a gateway that strips a prefix."""
        hop = f"{HOP_PARAMETER}={self._live.call.id}.{self._ticket.order}"
        query = "&".join(filter(None, (self._caller.headers.get(headers.QUERY), hop)))
        await self._reply.whole(307, headers={"location": f"?{query}", "cache-control": "no-store"})

    async def _deliver(self, share: Share) -> None:
        live, reply, ticket, call = self._live, self._reply, self._ticket, self._live.call
        http = live.http if reply.takes_status and not ticket.joined else None
        # A modern client tells a server's era by the status of a refusal. A legacy one crashes on one it did not cause.
        keeps_status = bool(http and 400 <= http.status < 500) and (call.relayed or REVISIONS[ticket.revision].modern)
        if http and call.outcome is Outcome.NOT_STARTED:
            if http.status in (401, 403) or (keeps_status and (call.relayed or call.method != TOOL_CALL)):
                await reply.pass_on(http)
                return
            http = None
        chosen_at = reply.clock.now()
        try:
            payload = (live.payload or await self._fetch(share)) if call.outcome in (*WITH_PAYLOAD, None) else None
        except Undecided:
            self._stream.retry_at = reply.clock.now() + _RETRY_SECONDS
            return
        data = await offload(call.result_bytes, self._spell, call, payload)
        # A gateway's limit or the client's deadline may have passed meanwhile. A resumed stream goes ahead, since its
        # client does come back, and streams that are shorter than the fetch would never deliver.
        is_stale = reply.clock.now() > chosen_at + PROBE_SECONDS and not self._stream.resumed
        if is_stale and not await self._go_on_to_delivery():
            return
        if not can_carry(call, ticket, self._stream, len(data), reply.clock.now()):
            self._stream.answer_bytes, self._stream.may_resend = len(data), self._may_resend()
            return
        if reply.ends_with_others:  # whose results may be waiting for this one's room
            share.release()
            self._service.results.stop_counting(live)
        await self._answer(
            data,
            status=http.status if http and keeps_status and call.outcome is Outcome.ERROR else 200,
            passed_on=without(relayable(http.headers), *headers.PROTOCOL) if http else None,
        )
        if reply.complete and live.call.held:
            live.apply(on.Closed(ticket.id, Closing.DELIVERED, interrupted=call.interrupted))

    async def _fetch(self, share: Share) -> Object | None:
        """The store or the upstream may take longer than a gateway's idle limit."""
        reply, keepalive = self._reply, self._stream.deadlines.keepalive
        fetching = asyncio.create_task(self._service.results.load(self._live, share))
        try:
            while reply.started and not fetching.done():
                await asyncio.wait([fetching], timeout=reply.written_at + keepalive - reply.clock.now())
                if not fetching.done():
                    await reply.keep_alive()
            return await fetching
        finally:
            fetching.cancel()

    def _spell(self, call: Call, payload: Object | None) -> bytes:
        body = answers.outcome(call, self._ticket, payload, self._stream.policy)
        data, allows = encode(jsonrpc.response(Raw(self._ticket.request_id), body)), self._caller.allows_tool
        return bytes(only_allowed(data, allows)) if allows and call.method == "tools/list" else data

    async def _answer(self, data: bytes, status: int = 200, passed_on: headers.Headers | None = None) -> None:
        await self._reply.finish_encoded(data, fields=self._events.fields(DONE), status=status, headers=passed_on)
        if len(data) > limits.MIB and self._reply.streaming:
            self._live.apply(on.LargeEventSent(len(data)))

    def _is_findable(self) -> bool:
        """Whether a repeat will find the call, wherever it lands."""
        service = self._service
        return service.buffer.healthy or not (service.membership.peers or service.deadlines.draining)

    def _may_resend(self) -> bool:
        """The client drops its session to send the call again, and does so only once."""
        live, ticket, service = self._live, self._ticket, self._service
        if ticket.client.resend_code is None or not (answers.will_join(live.call, ticket) and self._is_findable()):
            return False
        if any(each.closing is Closing.RESEND for each in live.call.tickets):
            return False
        others: Iterable[LiveCall] = service.repository.of_session(ticket.session)
        if not ticket.session:
            calls = service.repository.calls.values()
            others = (each for each in calls if each.caller and each.caller.identity == self._caller.identity)
        alive, now = service.membership.alive, service.clock.now()
        tickets = (each for other in others if other is not live for each in other.call.tickets)
        alike = (each for each in tickets if (each.session, each.client) == (ticket.session, ticket.client))
        return not any(each.is_waiting(alive, now) for each in alike)
