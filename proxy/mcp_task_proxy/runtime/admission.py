"""Decides what becomes of a new request: it shares the result of an earlier call, starts a call, or is refused."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, TypeAlias

from mcp_task_proxy.core import admission, keys, rejoin
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.locks.wording import NO_STORE
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import TOOL_CALL, Call, Phase, Ticket
from mcp_task_proxy.errors import Refused, StoreUnavailable
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.describer import Describer
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.lock_keeper import LockKeeper
from mcp_task_proxy.runtime.recording import SlowTools, try_to_record
from mcp_task_proxy.runtime.repeats import Repeats, TwinCheck
from mcp_task_proxy.runtime.replicas import ChangeFeed
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.runtime.submission import Submission
from mcp_task_proxy.runtime.supervisor import Supervisor
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.store import Store
from mcp_task_proxy.upstream.failures import ClientCredentialRefused

_LOOK_SECONDS = 0.05
_NO_OPERATION = Operation()

BeforeSending: TypeAlias = Callable[[LiveCall], Awaitable[None]]


class PendingReply(Protocol):
    """A client's HTTP response before its request has a call. `gone` says whether the client has hung up."""

    waker: Waker
    gone: bool


class Admission:
    def __init__(
        self,
        store: Store,
        repository: Repository,
        feed: ChangeFeed,
        repeats: Repeats,
        locks: LockKeeper,
        slow_tools: SlowTools,
        supervisor: Supervisor,
        deadlines: Deadlines,
        clock: Clock,
    ) -> None:
        self.describer = Describer(deadlines)
        self._store, self._repository, self._feed, self._repeats, self._locks = store, repository, feed, repeats, locks
        self._slow_tools, self._supervisor, self._deadlines, self._clock = slow_tools, supervisor, deadlines, clock

    async def call_for(self, submission: Submission, ticket: Ticket, reply: PendingReply) -> LiveCall:
        """Return the earlier call that this request retries, or else start a new call for it.

        `ticket` is the record of the request. Attach it to the call before the next `await`, so that a parallel request
        with the same idempotency key finds the call. Raises `Refused` or `ClientCredentialRefused`.
        """
        asked, ticket.takes_tasks = _NO_OPERATION, submission.outgoing.takes_tasks
        try:
            if submission.outgoing.request.method != TOOL_CALL:
                return self._start(self._new_call(submission, asked, ticket), submission, None)
            given_keys = keys.given_by(submission.caller, submission.outgoing.request.meta)
            has_key = bool(given_keys or submission.policy.replay_seconds)
            asked, refusal = await self.describer.describe(submission, has_key=has_key)
            admission.check_allowed(submission.caller, submission.name)
            ticket.keys = keys.of_request(given_keys, asked, submission.caller, submission.policy, ticket)
            ticket.pipeline = keys.pipeline(given_keys, submission.caller)
            return await self._call_for_tool(submission, asked, ticket, reply, refusal)
        except (Refused, ClientCredentialRefused) as why:
            self.report_refusal(submission, str(why), asked)
            raise

    def report_refusal(self, submission: Submission, reason: str, asked: Operation) -> None:
        """Record in the log, the metrics, the audit file and the spans that a request was refused."""
        call = submission.as_call(asked, self._repository.settings, self._store.replica, self._clock.now())
        self._repository.new(call, submission.driver).apply(on.Refused(reason))

    async def _call_for_tool(
        self,
        submission: Submission,
        asked: Operation,
        ticket: Ticket,
        reply: PendingReply,
        unless_joined: Refused | None,
    ) -> LiveCall:
        is_required = admission.must_record(asked, ticket, submission.policy)
        is_current = await (self._catch_up_fully(ticket) if is_required else self._feed.catch_up(ticket.asked_at))
        earlier = await self._earlier_call(submission, asked, ticket)
        if isinstance(earlier, LiveCall):
            admission.check_joining(earlier.call, client_has_left=reply.gone, is_current=is_current)
            ticket.joined = True
            return earlier
        if unless_joined or (is_required and not is_current):
            raise unless_joined or Refused(NO_STORE)
        call, twin_check = self._new_call(submission, asked, ticket), earlier
        if not (is_required or twin_check):
            # A call may be stored before it is sent if its tool is known to be slow. That is looked up only now, after
            # the store has been read, since another replica may just have marked the tool as slow.
            is_known_slow = self._slow_tools.has(submission.driver.upstream.id, submission.name)
            tries = admission.tries_to_record(ticket, submission.policy, is_known_slow=is_known_slow)
            return self._start(call, submission, partial(try_to_record, self._repository) if tries else None)
        call.phase = Phase.QUEUED
        self._locks.admit(call, asked.boards, ticket)
        others_with_key = frozenset(self._repository.keyed(ticket))
        return self._start(call, submission, partial(self._record, ticket, others_with_key, twin_check))

    async def _catch_up_fully(self, ticket: Ticket) -> bool:
        """Read the store's changes up to the request's arrival, and load finished calls with its idempotency keys.

        Returns whether both steps succeeded.
        """
        return await self._feed.sync(ticket.asked_at) and await self._load_keyed(ticket)

    async def _load_keyed(self, ticket: Ticket) -> bool:
        try:
            await self._repository.load_keyed(ticket.keys)
        except StoreUnavailable:
            return False
        return True

    async def _earlier_call(
        self, submission: Submission, asked: Operation, ticket: Ticket
    ) -> LiveCall | TwinCheck | None:
        tags: tuple[str, ...] = ()
        if submission.policy.rejoin and not ticket.takes_tasks:
            tags = ticket.tags = rejoin.tags(asked.signatures, submission.caller)
            if self._repository.has_format_1(submission.name):
                tags += await self.describer.format_1_tags(submission, self._store.secret)
        while True:
            keyed = set(self._repository.keyed(ticket))
            earlier = await self._repeats.earlier_call(tags, ticket, submission.caller, submission.policy)
            if isinstance(earlier, LiveCall):
                if not await self._locks.outlast_orphan(earlier):
                    return earlier
            # A parallel request with the same idempotency key may have started a call during the `await` above. If so,
            # look again.
            elif keyed.issuperset(self._repository.keyed(ticket)):
                return earlier

    def _new_call(self, submission: Submission, asked: Operation, ticket: Ticket) -> Call:
        """Build the record of a new call. Raises `Refused` if the proxy or this caller cannot have another call now."""
        upstream, caller, settings = submission.driver.upstream, submission.caller, self._repository.settings
        conditions = admission.Conditions(
            unfinished=len(self._supervisor.unfinished),
            max_held_calls=settings.max_held_calls,
            callers_unfinished=self._repository.count_unfinished(caller.name),
            draining=self._deadlines.draining,
            has_read_store=upstream.id not in self._feed.unread,
            upstream_is_retired=upstream.retired,
        )
        admission.check_room(submission.outgoing.request.method, caller, conditions)
        return submission.as_call(asked, settings, self._store.replica, ticket.asked_at)

    def _start(self, call: Call, submission: Submission, first: BeforeSending | None) -> LiveCall:
        live = self._repository.new(call, submission.driver)
        self._repository.add(live)
        self._supervisor.start(live, submission.outgoing, first)
        return live

    async def _record(
        self, ticket: Ticket, other_callers: frozenset[LiveCall], twin_check: TwinCheck | None, live: LiveCall
    ) -> None:
        """Store the call, and wait until it may be sent. Raises `Refused` if it must not be.

        The call must win any race with another new call for its idempotency key, prove not to be a retry of an earlier
        call, and lock its boards. `other_callers` are older calls with the same key, which the request has already been
        found not to retry. They do not count as rivals in the race.
        """
        if ticket.keys:
            await self._take_key(live, ticket, {live.call.id, *(each.call.id for each in other_callers)})
        if twin_check:
            await twin_check(live)
        await self._locks.take_turn(live)

    async def _take_key(self, live: LiveCall, ticket: Ticket, no_rivals: set[str]) -> None:
        is_stored, recorded_at = await self._repository.committed(live), self._clock.now()
        while is_stored and await self._feed.sync(self._clock.now()) and await self._load_keyed(ticket):
            rivals = [each.call for each in self._repository.keyed(ticket) if each.call.id not in no_rivals]
            match keys.race(rivals, live.call, recorded_at, self._clock.now()):
                case keys.Race.WON:
                    return
                case keys.Race.LOST:
                    raise Refused(keys.LOST_RACE)
            await asyncio.sleep(_LOOK_SECONDS)
        raise Refused(NO_STORE)
