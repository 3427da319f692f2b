"""The way in: starting a call, or attaching a stream to one that exists."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from secrets import token_hex
from typing import NamedTuple, Protocol

from cachetools import LRUCache
from msgspec.structs import replace

from mcp_task_proxy.budget import Budget
from mcp_task_proxy.core import duties, operation, rejoin
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Access, Caller, fingerprint
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.locks import boards, turns
from mcp_task_proxy.core.locks.wording import NO_STORE, NO_TOOL_LIST
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import TOOL_CALL, Call, Phase, Ticket
from mcp_task_proxy.errors import Forbidden, Refused, StoreUnavailable, Undecided
from mcp_task_proxy.offload import offload
from mcp_task_proxy.runtime.admission import admit
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.lock_keeper import LockKeeper
from mcp_task_proxy.runtime.recording import SlowTools, try_to_record
from mcp_task_proxy.runtime.repeats import Repeats
from mcp_task_proxy.runtime.replicas import ChangeFeed, Listener, Membership
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.runtime.results import Results
from mcp_task_proxy.runtime.supervisor import Supervisor
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.settings import Policy, Settings
from mcp_task_proxy.store import Store
from mcp_task_proxy.store.formats import FORMAT
from mcp_task_proxy.translate.defaults import NO_DEFAULTS, Defaults
from mcp_task_proxy.upstream.driver import Driver, Outgoing
from mcp_task_proxy.upstream.failures import Challenged
from mcp_task_proxy.upstream.modern import ENVELOPE
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import headers
from mcp_task_proxy.wire.headers import QUERY
from mcp_task_proxy.wire.values import detached, text

_POLL_META = (*ENVELOPE, *headers.TRACE_CONTEXT)
_ROOM_FOR_OTHER_REQUESTS = 1000  # past max_held_calls, so that a list still works
_MOST_TOOLS = 10_000
_TAGS_KEPT = 4
_PEERS_SECONDS = 2
_LOOK_SECONDS = 0.05
_DOUBT_SECONDS = 30
_NO_OPERATION = Operation()


class Waiting(Protocol):
    """A request's response, before it has a call."""

    waker: Waker
    gone: bool


class Attachment(NamedTuple):
    """A stream's place at a call. It must end with `CallService.detach`."""

    live: LiveCall
    ticket: Ticket
    stream: int


class CallService:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.clock = clock = Clock()
        self.deadlines = Deadlines(settings)
        self.buffer = buffer = WriteBuffer(store)
        self.membership = membership = Membership(buffer, clock)
        self.feed = feed = ChangeFeed(buffer, membership, clock)
        self.budget = Budget(settings.max_buffered_mib)
        self.results = Results(buffer, membership, self.budget.results, clock)
        self.repository = repository = Repository(settings, buffer, self.results, clock)
        self.locks = LockKeeper(repository, buffer, membership, feed, self.deadlines, clock)
        self.supervisor = Supervisor(repository, self.results, self.locks, membership, feed, clock)
        self.replica = store.replica
        self._repeats = Repeats(repository, membership, feed, self.deadlines, clock)
        self._slow_tools = SlowTools(buffer, clock)
        repository.observers.append(self._slow_tools.observe)
        self._defaults: LRUCache[tuple[str, str], Defaults] = LRUCache(_MOST_TOOLS)
        """Each tool's, as last listed to any caller. They stand in while a caller's own list cannot be had."""
        feed.readers += [repository.take_in, self.locks.take_in, self._slow_tools.take_in]

    # A new request

    async def submit(
        self, driver: Driver, outgoing: Outgoing, caller: Caller, ticket: Ticket, reply: Waiting
    ) -> Attachment:
        """Join the earlier call that this one repeats, or else start it. Raises `Refused` or `Challenged`."""
        request, asked, ticket.takes_tasks = outgoing.request, _NO_OPERATION, outgoing.takes_tasks
        name = text(request.params.get("name")) or ""
        policy, first, is_strict = driver.upstream.route.policy(name), None, False
        try:
            if request.method == TOOL_CALL:
                asked, known = await self._describe(driver, outgoing, caller, name, policy)
                if not caller.may_call(name):
                    raise Forbidden(f"callers.{caller.name}.allow forbids this tool")
                is_strict = bool(asked.lock) or policy.record_first == "always"
                is_current = await (self.feed.sync if is_strict else self.feed.catch_up)(ticket.asked_at)
                if policy.rejoin and not outgoing.takes_tasks:
                    tags = ticket.tags = rejoin.tags(asked.signatures, caller)
                    if self.repository.has_format_1(name):
                        tags += await self._format_1_tags(driver, outgoing, caller, name, known)
                    earlier = await self._repeats.earlier_call(tags, ticket, caller, policy)
                    if earlier and not await self.locks.outlast_orphan(earlier):
                        if reply.gone and earlier.call.outcome and not is_current:  # it could undo a delivery
                            raise Refused("the client left before it could join an identical call")
                        ticket.joined = True
                        return self.attach(earlier, ticket, caller, reply.waker)
                if is_strict and not is_current:
                    raise Refused(NO_STORE)
                first = self.locks.take_turn if is_strict else self._recording(driver, outgoing, name, policy)
            self._check_room(driver.upstream, request.method, caller)
            call = self._new_call(driver, outgoing, caller, name, asked, ticket.asked_at)
            if is_strict:
                call.phase = Phase.QUEUED
                self.locks.admit(call, asked.boards, ticket.tags)
        except (Refused, Challenged) as why:
            self.report_refusal(driver, outgoing, caller, str(why), asked)
            raise
        live = self.repository.new(call, driver)
        self.repository.add(live)
        self.supervisor.start(live, outgoing, first)
        return self.attach(live, ticket, caller, reply.waker)

    def report_refusal(
        self, driver: Driver, outgoing: Outgoing, caller: Caller, reason: str, asked: Operation = _NO_OPERATION
    ) -> None:
        """Tell the observers of a request that will not be sent."""
        name = text(outgoing.request.params.get("name")) or ""
        call = self._new_call(driver, outgoing, caller, name, asked, self.clock.now())
        self.repository.new(call, driver).apply(on.Refused(reason))

    async def _describe(
        self, driver: Driver, outgoing: Outgoing, caller: Caller, name: str, policy: Policy
    ) -> tuple[Operation, Defaults]:
        if outgoing.takes_tasks and not (policy.takes_lock or policy.show_arguments):
            return _NO_OPERATION, NO_DEFAULTS
        upstream, arguments = driver.upstream, outgoing.request.params.get("arguments")
        needs_defaults = bool(policy.lock) and await offload(
            outgoing.request.size, boards.depends_on_defaults, arguments, policy
        )
        unless_listed = NO_TOOL_LIST if needs_defaults else None
        known = await self._defaults_of(driver, outgoing, caller, name, unless_listed=unless_listed)
        query = operation.effective_query(caller.headers[QUERY], upstream.route.url) if QUERY in caller.headers else ""
        return await offload(
            outgoing.request.size, operation.describe, upstream.id, name, query, arguments, known, policy
        ), known

    async def _defaults_of(
        self, driver: Driver, outgoing: Outgoing, caller: Caller, name: str, *, unless_listed: str | None
    ) -> Defaults:
        """The defaults in the tool's schema, or none if the upstream is slow to list its tools.

        With `unless_listed`, they must be known: this waits for the list, and then refuses the call with those words.
        """
        if not caller.may_call(name):
            return NO_DEFAULTS
        key = driver.upstream.id, name
        traits = await driver.traits(name, caller, outgoing)
        if not traits and unless_listed and key not in self._defaults:
            # The response has not begun, so the wait must fit inside a gateway's limits.
            patience = min(self.deadlines.keepalive, self.deadlines.stream_life / 2)
            if not (traits := await driver.traits(name, caller, outgoing, patience=patience)):
                raise Refused(unless_listed)
        if traits and (traits.defaults or unless_listed or key in self._defaults):
            self._defaults[key] = traits.defaults
        return traits.defaults if traits else self._defaults.get(key, NO_DEFAULTS)

    async def _format_1_tags(
        self, driver: Driver, outgoing: Outgoing, caller: Caller, name: str, known: Defaults
    ) -> tuple[str, ...]:
        arguments, secret = outgoing.request.params.get("arguments"), self.buffer.store.secret
        signatures = await offload(
            outgoing.request.size, operation.format_1_signatures, secret, driver.upstream.id, name, arguments, known
        )
        return rejoin.tags(signatures, caller) + rejoin.tags(signatures, replace(caller, subject=""))

    def _recording(
        self, driver: Driver, outgoing: Outgoing, name: str, policy: Policy
    ) -> Callable[[LiveCall], Awaitable[None]] | None:
        is_slow = policy.record_first == "auto" and self._slow_tools.has(driver.upstream.id, name)
        return partial(try_to_record, self.repository) if is_slow and not outgoing.takes_tasks else None

    def _check_room(self, upstream: Upstream, method: str, caller: Caller) -> None:
        limit, is_tool_call = self.repository.settings.max_held_calls, method == TOOL_CALL
        if len(self.supervisor.unfinished) >= limit + (0 if is_tool_call else _ROOM_FOR_OTHER_REQUESTS):
            raise Refused(f"the proxy already holds its limit of {limit} calls (max_held_calls)")
        if not is_tool_call:
            return
        if self.deadlines.draining:
            raise Refused("the proxy is shutting down")
        if upstream.id in self.feed.unread:
            raise Refused("the proxy has not been able to read its store, which may hold an earlier run of this call")
        if upstream.retired:
            raise Refused("this upstream has been taken out of the proxy's settings")
        if (quota := caller.max_held_calls) and self.repository.count_unfinished(caller.name) >= quota:
            raise Refused(f"this caller already has its limit of {quota} calls running (callers.*.max_held_calls)")

    def _new_call(
        self, driver: Driver, outgoing: Outgoing, caller: Caller, name: str, asked: Operation, now: float
    ) -> Call:
        request, route, sent = outgoing.request, driver.upstream.route, caller.headers
        meta, identity_headers = request.params.get("_meta"), self.repository.settings.identity_headers
        meta = meta if type(meta) is dict else request.meta
        call = Call(
            id=token_hex(8),
            upstream=driver.upstream.id,
            url=route.safe_url,
            method=request.method,
            name=name,
            started_at=now,
            format=FORMAT,
            route=route.name,
            driver=driver.name,
            signature=asked.signatures[0] if asked.signatures else "",
            arguments=asked.shown,
            lock=asked.lock,
            caller=caller.name,
            user=caller.user,
            needs_client=any(header in sent for header in (*identity_headers, QUERY, headers.SESSION)),
            envelope=detached({key: meta[key] for key in _POLL_META if key in meta}),
            trace={key: sent[key] for key in headers.TRACE_CONTEXT if key in sent},
            keep_on_cancel=request.method == TOOL_CALL and route.policy(name).on_cancel == "keep",
            poller=self.replica,
        )
        if route.has_lock and request.method == TOOL_CALL and (policy := route.policy(name)).takes_lock:
            call.locking = turns.terms(asked.boards.for_record(), policy, route.lock_group, caller, now)
        call.tenant = fingerprint(call, caller.tenant)
        return call

    # A request that comes back

    async def find(self, upstream: Upstream, call_id: str, arrived_at: float) -> LiveCall | None:
        """Raises `Undecided` if the call may exist where it cannot be seen."""
        await self.feed.catch_up(arrived_at)
        try:
            live = await self.repository.get(call_id) if call_id.isalnum() else None
        except StoreUnavailable as error:
            raise Undecided("the proxy's store is unavailable") from error
        return live if live and live.call.upstream == upstream.id else None

    async def authorize(
        self, upstream: Upstream, call_id: str, ticket_id: str, caller: Caller, arrived_at: float
    ) -> tuple[LiveCall, Ticket] | None:
        """The call and ticket that a secret names. To another caller they look like ones that do not exist."""
        live = await self.find(upstream, call_id, arrived_at)
        ticket = live.call.ticket(ticket_id) if live else None
        if not ticket and self.membership.peers:  # one whose writes were failing has not waited for the store
            await self._hear_from_peers()
            live = await self.find(upstream, call_id, arrived_at)
            ticket = live.call.ticket(ticket_id) if live else None
        if not live or not ticket or not await self._admits(live, caller, ticket):
            return None
        return live, live.call.ticket(ticket_id) or ticket

    async def _hear_from_peers(self) -> None:
        listener, give_up_at = Listener(self.membership, self.feed, self.clock), self.clock.now() + _PEERS_SECONDS
        while (await listener.view()).unheard:
            if self.clock.now() > give_up_at:
                raise Undecided("another replica may know this request")
            await asyncio.sleep(_LOOK_SECONDS)

    async def authorize_hop(
        self, driver: Driver, outgoing: Outgoing, hop: str, caller: Caller, arrived_at: float
    ) -> tuple[LiveCall, Ticket] | None:
        """A redirect's URL may be logged, so it proves nothing: the request itself must be the same."""
        call_id, _, order = hop.partition(".")
        live = await self.find(driver.upstream, call_id, arrived_at)
        if not live or outgoing.request.method != TOOL_CALL:
            return None
        name = text(outgoing.request.params.get("name")) or ""
        asked, _ = await self._describe(driver, outgoing, caller, name, driver.upstream.route.policy(name))
        request = (order, caller.session, bytes(detached(outgoing.request.id)).decode())
        for ticket in live.call.tickets:
            is_same = live.call.signature in (asked.signatures or ("",)) or set(ticket.tags) & set(
                rejoin.tags(asked.signatures, caller)
            )
            if (str(ticket.order), ticket.session, ticket.request_id) == request and is_same:
                return (live, ticket) if await self._admits(live, caller, None) else None
        return None

    async def _admits(self, live: LiveCall, caller: Caller, proof: Ticket | None) -> bool:
        # If the upstream has forgotten the task, no poll and no new token will ever settle the doubt.
        is_idle = live.call.phase in (Phase.PARKED, Phase.FINISHED)
        last_try = is_idle and self.clock.now() > live.call.since + _DOUBT_SECONDS
        verdict = await admit(live, caller, proof, last_try=last_try)
        if verdict is Access.UNSURE and ((live.call.awaited and live.call.task_id) or not live.call.outcome):
            raise Undecided("the upstream cannot confirm these credentials now")
        if verdict is not Access.GRANTED:
            live.apply(on.AccessDenied())
        return verdict is Access.GRANTED

    # Streams

    def attach(self, live: LiveCall, ticket: Ticket, caller: Caller, waker: Waker) -> Attachment:
        """The first stream of a new ticket, whose caller has been admitted."""
        call = live.call
        ticket.session = caller.session
        ticket.identity, ticket.subject = fingerprint(call, caller.identity), fingerprint(call, caller.subject)
        return self._attach(live, on.Attached(ticket, 1, self.replica), caller, waker)

    def reattach(
        self, live: LiveCall, ticket: Ticket, caller: Caller, waker: Waker, stream: int, *, after_cut: bool = False
    ) -> Attachment:
        """A later stream. Its session's credentials may have been renewed."""
        call, identity = live.call, fingerprint(live.call, caller.identity)
        if ticket.session == caller.session and ticket.identity != identity:
            tags = self.renewed_tags(live, ticket, caller)
            ticket = replace(ticket, identity=identity, subject=fingerprint(call, caller.subject), tags=tags)
        by_gateway = after_cut and (not ticket.replica or ticket.replica in self.membership.heard)
        return self._attach(live, on.Attached(ticket, stream, self.replica, by_gateway), caller, waker)

    def renewed_tags(self, live: LiveCall, ticket: Ticket, caller: Caller) -> tuple[str, ...]:
        renewed = rejoin.tags([live.call.signature], caller) if ticket.tags else ()
        return tuple(dict.fromkeys(ticket.tags[:_TAGS_KEPT] + renewed))

    def _attach(self, live: LiveCall, event: on.Attached, caller: Caller, waker: Waker) -> Attachment:
        live.watchers.append(waker)
        live.apply(event)
        self.present(live, caller)
        return Attachment(live, event.ticket, event.stream)

    def present(self, live: LiveCall, caller: Caller) -> None:
        """An admitted caller is here, with credentials to poll by."""
        live.caller, live.refused = caller, False
        if caller.session == live.call.tickets[0].session:
            live.session_id = caller.headers.get(headers.SESSION, "")
        if live.call.task_id:
            if duties.claims(live.call, self.supervisor.standing(live)):
                live.apply(on.Claimed(self.replica))
            self.supervisor.review(live)

    def hold(self, live: LiveCall) -> None:
        """The call has turned out slow."""
        live.apply(on.Held())
        self._slow_tools.remember(live.call)

    def detach(self, live: LiveCall, waker: Waker, event: on.Detached) -> None:
        live.watchers.remove(waker)
        if event.cut or live.call.held:
            live.apply(event)
        self.supervisor.review(live)
