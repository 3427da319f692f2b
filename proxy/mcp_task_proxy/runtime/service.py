"""The runtime's entry point: starting a call, or attaching a stream to one that exists."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from mcp_task_proxy.budget import Budget
from mcp_task_proxy.core import access, duties, rejoin
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Access, Caller, fingerprint
from mcp_task_proxy.core.cancels import Cancel
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import TOOL_CALL, Ticket
from mcp_task_proxy.errors import StoreUnavailable, Undecided
from mcp_task_proxy.runtime.access_checks import admit
from mcp_task_proxy.runtime.admission import Admission, PendingReply
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.lock_keeper import LockKeeper
from mcp_task_proxy.runtime.recording import SlowTools
from mcp_task_proxy.runtime.repeats import Repeats
from mcp_task_proxy.runtime.replicas import ChangeFeed, Membership, RollCall
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.runtime.results import Results
from mcp_task_proxy.runtime.submission import Submission
from mcp_task_proxy.runtime.supervisor import Supervisor
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.store import Store
from mcp_task_proxy.upstream.driver import Driver, Outgoing
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import headers
from mcp_task_proxy.wire.values import detached

_TAGS_KEPT = 4
_PEERS_SECONDS = 2
_LOOK_SECONDS = 0.05


class Attachment(NamedTuple):
    """One open response stream for a ticket (a client request that waits on a call).

    `stream` counts the ticket's streams, from 1. The attachment must be ended with `CallService.detach`.
    """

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
        self._admitting: dict[asyncio.Event, tuple[str, str]] = {}
        """The session and JSON-RPC id of each request that has no call yet, so that a cancel can find it.

        Each key is an event that is set once the request has a call or has been refused.
        """
        self._slow_tools = SlowTools(buffer, clock)
        repeats = Repeats(repository, membership, feed, self.deadlines, clock)
        self._admission = Admission(
            store, repository, feed, repeats, self.locks, self._slow_tools, self.supervisor, self.deadlines, clock
        )
        repository.on_task_created.append(lambda live: self._slow_tools.remember(live.call))
        feed.readers += [repository.take_in, self.locks.take_in, self._slow_tools.take_in]

    # These methods handle a new request.

    async def submit(
        self, driver: Driver, outgoing: Outgoing, caller: Caller, ticket: Ticket, reply: PendingReply
    ) -> Attachment:
        """Attach the request to the earlier call that it retries, or else to a new call.

        Raises `Refused` or `ClientCredentialRefused`.
        """
        is_over = asyncio.Event()
        self._admitting[is_over] = caller.session, ticket.request_id
        try:
            live = await self._admission.call_for(Submission.of(driver, outgoing, caller), ticket, reply)
        finally:
            del self._admitting[is_over]
            is_over.set()
        attachment = self.attach(live, ticket, caller, reply.waker)
        if ticket.keys:
            live.apply(on.Held())
        return attachment

    async def outlast_admission(self, cancel: Cancel, seconds: float) -> bool:
        """If the cancelled request has arrived here but has no call yet, wait until it gets one or is refused.

        Returns False if there is no such request, or if `seconds` pass first.
        """
        if is_over := next((event for event, request in self._admitting.items() if cancel.names(*request)), None):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await is_over.wait()
        return False

    def report_refusal(self, driver: Driver, outgoing: Outgoing, caller: Caller, reason: str, asked: Operation) -> None:
        """Record in the log, the metrics, the audit file and the spans that a request was refused."""
        self._admission.report_refusal(Submission.of(driver, outgoing, caller), reason, asked)

    # These methods handle a request that continues an existing call, such as the resume of a stream.

    async def find(self, upstream: Upstream, call_id: str, arrived_at: float) -> LiveCall | None:
        """The upstream's call with this id, if any. Raises `Undecided` if the store cannot say whether it exists."""
        await self.feed.catch_up(arrived_at)
        try:
            live = await self.repository.get(call_id) if call_id.isalnum() else None
        except StoreUnavailable as error:
            raise Undecided("the proxy's store is unavailable") from error
        return live if live and live.call.upstream == upstream.id else None

    async def authorize(
        self, upstream: Upstream, call_id: str, ticket_id: str, caller: Caller, arrived_at: float
    ) -> tuple[LiveCall, Ticket] | None:
        """Return the call and its ticket (one client request), or None if either is unknown or the caller is denied."""
        live = await self.find(upstream, call_id, arrived_at)
        ticket = live.call.ticket(ticket_id) if live else None
        # The client's request (ticket) may be missing only because the replica that gave the client its id has not been
        # able to store it yet. So wait for the other replicas' changes, and look again.
        if not ticket and self.membership.peers:
            await self._hear_from_peers()
            live = await self.find(upstream, call_id, arrived_at)
            ticket = live.call.ticket(ticket_id) if live else None
        if not live or not ticket or not await self.admits(live, caller, ticket):
            return None
        return live, live.call.ticket(ticket_id) or ticket

    async def _hear_from_peers(self) -> None:
        roll_call, give_up_at = RollCall(self.membership, self.feed, self.clock), self.clock.now() + _PEERS_SECONDS
        while (await roll_call.view()).unheard:
            if self.clock.now() > give_up_at:
                raise Undecided("another replica may know this request")
            await asyncio.sleep(_LOOK_SECONDS)

    async def authorize_hop(
        self, driver: Driver, outgoing: Outgoing, hop: str, caller: Caller, arrived_at: float
    ) -> tuple[LiveCall, Ticket] | None:
        """Return the call and ticket (the original request) that a redirected request continues, or else None.

        The proxy may redirect a waiting client back to itself, to outlast a timeout. `hop` names the call and ticket in
        that redirect's URL, which may be logged and so is no secret. The request's session, id, tool and arguments must
        therefore match the original's too.
        """
        call_id, _, order = hop.partition(".")
        live = await self.find(driver.upstream, call_id, arrived_at)
        if not live or outgoing.request.method != TOOL_CALL:
            return None
        asked, _ = await self._admission.describer.describe(Submission.of(driver, outgoing, caller))
        request = (order, caller.session, bytes(detached(outgoing.request.id)).decode())
        tags = set(rejoin.tags(asked.signatures, caller))
        for ticket in live.call.tickets:
            is_same = live.call.signature in (asked.signatures or ("",)) or not tags.isdisjoint(ticket.tags)
            if (str(ticket.order), ticket.session, ticket.request_id) == request and is_same:
                return (live, ticket) if await self.admits(live, caller, None) else None
        return None

    async def admits(self, live: LiveCall, caller: Caller, proof: Ticket | None) -> bool:
        """Whether the caller may access the call.

        Raises `Undecided` if only the upstream can confirm that, and it cannot just now.
        """
        verdict = await admit(live, caller, proof, last_try=access.is_last_try(live.call, self.clock.now()))
        if verdict is Access.UNSURE and access.may_be_confirmed_later(live.call):
            raise Undecided("the upstream cannot confirm these credentials now")
        if verdict is not Access.GRANTED:
            live.apply(on.AccessDenied())
        return verdict is Access.GRANTED

    # These methods attach clients' response streams to calls.

    def attach(self, live: LiveCall, ticket: Ticket, caller: Caller, waker: Waker) -> Attachment:
        """Open the first response stream for a new ticket (a client request), once its caller's access is checked."""
        call = live.call
        ticket.session = caller.session
        ticket.identity, ticket.subject = fingerprint(call, caller.identity), fingerprint(call, caller.subject)
        return self._attach(live, on.Attached(ticket, 1, self.replica), caller, waker)

    def reattach(
        self, live: LiveCall, ticket: Ticket, caller: Caller, waker: Waker, stream: int, *, after_cut: bool = False
    ) -> Attachment:
        """Open a further response stream for a ticket (a client request), as when its client resumes.

        If the same session now has other credentials, the ticket is updated to them.
        """
        call, identity = live.call, fingerprint(live.call, caller.identity)
        if ticket.session == caller.session and ticket.identity != identity:
            tags = self.renewed_tags(live, ticket, caller)
            ticket = replace(ticket, identity=identity, subject=fingerprint(call, caller.subject), tags=tags)
        by_gateway = after_cut and (not ticket.replica or ticket.replica in self.membership.heard)
        return self._attach(live, on.Attached(ticket, stream, self.replica, by_gateway), caller, waker)

    def move(self, ticket: Ticket, earlier: LiveCall, caller: Caller, waker: Waker) -> Attachment:
        """Move a ticket (a client request) that turned out to be a retry of `earlier` to that call, and open a stream.

        This may happen again for the same ticket, if its client resumes with an event id from before the move.
        """
        moved = earlier.call.ticket(ticket.id) or replace(ticket, joined=True, order=0)
        return self.reattach(earlier, moved, caller, waker, max(moved.stream, ticket.stream) + 1)

    def renewed_tags(self, live: LiveCall, ticket: Ticket, caller: Caller) -> tuple[str, ...]:
        """Return the index tags by which a retry finds the call: the original ones, plus those for new credentials."""
        renewed = rejoin.tags([live.call.signature], caller) if ticket.tags else ()
        return tuple(dict.fromkeys(ticket.tags[:_TAGS_KEPT] + renewed))

    def _attach(self, live: LiveCall, event: on.Attached, caller: Caller, waker: Waker) -> Attachment:
        live.watchers.append(waker)
        live.apply(event)
        self.present(live, caller)
        return Attachment(live, event.ticket, event.stream)

    def present(self, live: LiveCall, caller: Caller) -> None:
        """Poll the call from now on with the credentials of this caller, whose access to it has been checked."""
        live.caller, live.refused = caller, False
        if caller.session == live.call.tickets[0].session:
            live.session_id = caller.headers.get(headers.SESSION, "")
        if live.call.task_id:
            if duties.claims(live.call, self.supervisor.standing(live)):
                live.apply(on.Claimed(self.replica))
            self.supervisor.review(live)

    def hold(self, live: LiveCall) -> None:
        """Store a call that has turned out to be slow, and remember its tool as a slow one."""
        live.apply(on.Held())
        self._slow_tools.remember(live.call)

    def detach(self, live: LiveCall, waker: Waker, event: on.Detached) -> None:
        live.watchers.remove(waker)
        if event.cut or live.call.held:
            live.apply(event)
        self.supervisor.review(live)
