"""The HTTP response to one client request that waits on a call. It carries out the steps chosen by `core.response`."""

import asyncio
from collections.abc import Iterable
from math import inf

from msgspec import Raw, Struct

from mcp_task_proxy import limits
from mcp_task_proxy.core import answers, delivery
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import WITH_PAYLOAD, Call, Closing, Question, Ticket
from mcp_task_proxy.core.response import Do, Response, Sleep, Step, next_steps
from mcp_task_proxy.core.shortening import shortened
from mcp_task_proxy.downstream.asgi_state import Receipt
from mcp_task_proxy.downstream.authenticator import HOP_PARAMETER
from mcp_task_proxy.downstream.event_ids import DONE, END, EventId
from mcp_task_proxy.downstream.event_writer import EventWriter
from mcp_task_proxy.downstream.reply import Reply, relayable
from mcp_task_proxy.downstream.stream_loop import StreamLoop
from mcp_task_proxy.errors import Undecided
from mcp_task_proxy.offload import offload
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.service import Attachment, CallService
from mcp_task_proxy.spool import Spool
from mcp_task_proxy.translate.revisions import REVISIONS
from mcp_task_proxy.translate.visible_tools import only_allowed
from mcp_task_proxy.upstream.failures import ClientCredentialRefused
from mcp_task_proxy.wire import headers, jsonrpc, sse
from mcp_task_proxy.wire.values import Object, encode

_MEMORY_CHECK_SECONDS = 0.1


class _Answer(Struct, frozen=True):
    """An encoded JSON-RPC response, and the call's record as it was when the response was made.

    That record is kept because the call may get a newer one from the store before the response is sent.
    """

    data: bytes | Spool
    call: Call


class CallResponse(StreamLoop):
    __slots__ = (
        "_answer",
        "_caller",
        "_events",
        "_fetch",
        "_live",
        "_receipt",
        "_service",
        "_share",
        "_ticket",
    )
    _stream: Response

    def __init__(
        self, service: CallService, reply: Reply, caller: Caller, attachment: Attachment, resumed: EventId | None = None
    ) -> None:
        live, ticket, number = attachment
        policy, revision = live.upstream.route.policy(live.call.name), REVISIONS[ticket.revision]
        response = Response(
            reply, service.deadlines, ticket.client, revision, policy, service.replica, number, resumed is not None
        )
        super().__init__(reply, response)
        self._service, self._caller, self._live, self._ticket = service, caller, live, ticket
        self._events = EventWriter(reply, live, ticket, response, resumed)
        self._share = service.budget.results.share()
        self._fetch: asyncio.Task[None] | None = None
        self._answer: _Answer | None = None
        self._receipt: Receipt | None = None

    async def run(self) -> None:
        reply = self._reply
        # Record a hang-up on the call at once, even while this response is waiting for the store. Otherwise the
        # client's repeat could arrive while this request still seemed open. It would then be taken for a deliberate
        # second call, and the tool would run twice.
        reply.on_gone = lambda: self._live.apply(self._detached())
        try:
            await self._keep_open()
            self._drop_answer()
            # A quick call (one that is not `held`) is not in the store, so its result is lost once this response
            # detaches from it, below. Before that, wait to learn whether the client received the answer.
            if self._receipt and not self._live.call.held:
                await self._watch_for_cut(self._receipt, holds_memory=True)
        finally:
            reply.on_gone = None
            self._drop_answer()
            self._service.detach(self._live, reply.waker, self._detached())
        if self._receipt:
            await self._watch_for_cut(self._receipt, holds_memory=False)

    async def _take_turn(self) -> float | None:
        # If the background task that fetches the result has crashed, raise its error here, so that the request fails
        # and the error is logged.
        if self._fetch and self._fetch.done():
            self._fetch.result()
        self._stream.has_notifications = self._events.has_notifications
        self._stream.place = self._service.locks.place(self._live.call)
        steps = next_steps(self._live.call, self._current_ticket(), self._stream, self._reply.clock.now())
        if isinstance(steps, Sleep):
            return steps.until
        for step in steps:
            await self._take(step)
        return None

    async def _keep_alive(self) -> None:
        await self._reply.keep_alive()
        await self._events.report_progress()

    def _detached(self) -> on.Detached:
        reply, number = self._reply, self._stream.number
        progress, retry_seconds = self._events.progress, self._stream.deadlines.reconnect
        return on.Detached(self._ticket.id, number, not reply.complete, progress, reply.survived, retry_seconds)

    def _current_ticket(self) -> Ticket:
        """The latest state of this request's ticket, which is its entry in the call's record.

        A record keeps a limited number of tickets. If it has dropped this one, the copy last seen is returned.
        """
        self._ticket = self._live.call.ticket(self._ticket.id) or self._ticket
        return self._ticket

    async def _take(self, step: Step) -> None:
        service, reply, response, events = self._service, self._reply, self._stream, self._events
        match step:
            case Do.FETCH:
                await self._start_fetch()
            case Do.DELIVER:
                await self._deliver()
            case Do.HOLD_BACK:
                self._drop_answer()
                response.held_back(has_other_requests=self._has_other_requests())
            case Do.HOLD:
                service.hold(self._live)
            case Do.COMMIT:
                stored = await service.repository.committed(self._live)
                response.committed(stored=stored, has_peers=bool(service.membership.peers))
            case Do.MOVE:
                await self._move()
            case Do.BEGIN_EVENTS | Do.BEGIN_JSON:
                as_events = step is Do.BEGIN_EVENTS
                await self._begin(events=as_events, event_id=events.next_id() if as_events else None)
                response.primed_at = reply.written_at
            case Do.PROBE:
                await reply.keep_alive()
                response.probed_at = reply.written_at
            case Do.NOTIFY:
                await events.pass_notification()
            case Do.SHOW_PROGRESS:
                await events.report_progress()
            case Do.ROTATE:
                await reply.event(fields=events.fields(END), last=True)
            case Do.REDIRECT:
                await self._redirect()
            case Do.DISMISS:
                body = answers.closing(self._live.call, self._current_ticket(), findable=response.findable)
                await self._finish(encode(jsonrpc.response(Raw(self._ticket.request_id), body)))
            case Do.QUIT:
                await reply.write(last=True)
            case Question():
                await events.ask(step)
            case on.Closed():
                self._live.apply(step)
                if self._live.call.ticket(step.ticket) is None:
                    self._ticket.closing, self._ticket.reason = step.closing, step.reason

    async def _move(self) -> None:
        service, reply, response, own = self._service, self._reply, self._stream, self._live
        try:
            earlier = await service.find(own.upstream, own.call.repeat_of, reply.clock.now())
            is_admitted = earlier and await service.admits(earlier, self._caller, earlier.call.ticket(self._ticket.id))
        except (Undecided, ClientCredentialRefused):
            earlier = None
        if reply.gone or not (earlier and is_admitted):
            response.cannot_move = True
            return
        ticket = self._current_ticket()
        attachment = service.move(ticket, earlier, self._caller, reply.waker)
        own.apply(on.Closed(ticket.id, Closing.DELIVERED))
        service.detach(own, reply.waker, on.Detached(ticket.id, response.number, cut=False))
        self._live, self._ticket, response.number = attachment
        self._ticket.progress, response.shown = self._events.progress, None
        self._events = EventWriter(reply, self._live, self._ticket, response, None)

    async def _redirect(self) -> None:
        """Redirect the client to the same URL, so that it goes on waiting in a new request, with a new timeout.

        `hop` tells the proxy which call the new request continues. The location is only a query, so that it also works
        behind a gateway that strips a path prefix.
        """
        hop = f"{HOP_PARAMETER}={self._live.call.id}.{self._ticket.order}"
        query = "&".join(filter(None, (self._caller.headers.get(headers.QUERY), hop)))
        await self._reply.whole(307, headers={"location": f"?{query}", "cache-control": "no-store"})

    def _has_other_requests(self) -> bool:
        service, ticket = self._service, self._ticket
        related: Iterable[LiveCall] = service.repository.of_session(ticket.session)
        if not ticket.session:
            calls = service.repository.calls.values()
            related = (each for each in calls if each.caller and each.caller.identity == self._caller.identity)
        others = (each.call for each in related if each is not self._live)
        return delivery.has_other_requests(ticket, others, service.membership.alive, service.clock.now())

    # The answer

    async def _start_fetch(self) -> None:
        """Build the answer. If the result must first be read from the store, do that in a background task.

        This response can then go on sending keepalives while the store is slow.
        """
        live, reply = self._live, self._reply
        self._stream.fetching(reply.clock.now())
        replays_handle = live.call.handle and self._ticket.takes_tasks
        has_result = live.call.outcome in (*WITH_PAYLOAD, None) and not replays_handle
        if has_result and not live.payload:
            self._fetch = asyncio.create_task(self._read_back(live.call))
            self._fetch.add_done_callback(lambda _: reply.waker.wake())
        else:
            await self._prepare(live.call, live.payload if has_result else None)

    async def _read_back(self, call: Call) -> None:
        try:
            payload = await self._service.results.load(self._live, self._share)
        except Undecided:
            self._share.release()
            self._stream.fetch_failed(self._reply.clock.now())
        else:
            await self._prepare(call, payload)

    async def _prepare(self, call: Call, payload: Object | None) -> None:
        data = await offload(call.result_bytes, self._spell, call, payload)
        self._answer = _Answer(data, call)
        if len(data) > limits.SMALL_BYTES and self._service.budget.results.is_short():
            await self._move_to_spool(data, call)
        self._stream.fetched(len(self._answer.data))

    async def _move_to_spool(self, data: bytes, call: Call) -> None:
        """Move a large answer from memory to a temporary file, since its client may take long to read it.

        If the file cannot take the answer, it stays in memory.
        """
        spool = Spool(self._service.budget.spool)
        # Set `_answer` before writing, so that `_drop_answer` closes the file even if this task is cancelled meanwhile.
        self._answer = _Answer(spool, call)
        if await spool.append(sse.one_line(data)):
            # A result may be dropped from memory only once it is in the store, so mark the call as held (to be stored).
            self._live.apply(on.Held())
            self._service.results.spooled(self._live)
            self._share.release()
        else:
            spool.close()
            self._answer = _Answer(data, call)

    def _spell(self, call: Call, payload: Object | None) -> bytes:
        if payload and call.is_shortened:
            payload = shortened(call, self._ticket, payload)
        body = answers.outcome(call, self._ticket, payload, self._stream.policy)
        data, allows = encode(jsonrpc.response(Raw(self._ticket.request_id), body)), self._caller.allows_tool
        return bytes(only_allowed(data, allows)) if allows and call.method == "tools/list" else data

    def _drop_answer(self) -> None:
        if self._fetch:
            self._fetch.cancel()
        if self._answer and isinstance(self._answer.data, Spool):
            self._answer.data.close()
        self._answer = self._fetch = None
        self._share.release()

    async def _deliver(self) -> None:
        assert self._answer
        data, call = self._answer.data, self._answer.call
        live, reply, response = self._live, self._reply, self._stream
        http = live.http if reply.takes_status else None
        head = delivery.head(call, self._ticket, http.status if http else None)
        response.written()
        if http and head.passes_body:
            await reply.pass_on(http)
            return
        # In a batch, this answer cannot be sent until the other requests have theirs, and those may be waiting for the
        # memory that this one uses. So stop counting this result against the memory budget, to avoid a deadlock.
        if reply.ends_with_others:
            self._share.release()
            self._service.results.stop_counting(live)
        is_watched = delivery.is_watched(call, len(data))
        receipt = reply.watch_receipt() if is_watched else None
        passed_on = relayable(http.headers, headers.PROTOCOL) if http and head.passes_headers else None
        await self._finish(data, head.status, passed_on)
        if reply.complete and (live.call.held or receipt):
            self._receipt = receipt
            live.apply(on.Closed(self._ticket.id, Closing.DELIVERED, interrupted=call.interrupted))
        elif is_watched and not reply.complete:
            self._report_cut()

    async def _finish(self, data: bytes | Spool, status: int = 200, passed_on: headers.Headers | None = None) -> None:
        await self._reply.finish_encoded(data, fields=self._events.fields(DONE), status=status, headers=passed_on)
        if len(data) > limits.MIB and self._reply.streaming:
            self._live.apply(on.LargeEventSent(len(data)))

    async def _watch_for_cut(self, receipt: Receipt, *, holds_memory: bool) -> None:
        """After writing a large answer, wait to see if the connection breaks. If so, record the answer as undelivered.

        `holds_memory` says that waiting keeps the result in memory. The wait then ends as soon as other results need
        room.
        """
        reply, self._receipt = self._reply, None
        receipt.add_done_callback(lambda _: reply.waker.wake())
        while not receipt.done():
            now, until = reply.clock.now(), delivery.watch_until(self._stream)
            if now >= until or (holds_memory and self._service.budget.results.is_contended):
                return
            await reply.wait(min(until, now + _MEMORY_CHECK_SECONDS if holds_memory else inf))
        idle_seconds = receipt.result()
        if idle_seconds is not None and delivery.reset_shows_cut(self._stream, idle_seconds, reply.clock.now()):
            self._report_cut()

    def _report_cut(self) -> None:
        # Look the call up again: since its delivery, it may have been dropped from memory and then loaded from the
        # store as a new object.
        live = self._service.repository.calls.get(self._live.call.id, self._live)
        live.apply(self._detached())
        live.apply(delivery.cut(live.call, self._ticket, self._stream, self._stream.number, self._reply.clock.now()))
