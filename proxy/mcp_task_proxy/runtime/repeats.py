"""Finds the earlier call that a request is a retry of, if any. The rules are in `core.rejoin`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeAlias

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core import rejoin
from mcp_task_proxy.core.access import Access, Caller
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.record import Ticket
from mcp_task_proxy.errors import Forbidden, Refused
from mcp_task_proxy.runtime.access_checks import admit, challenge_if_refused
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.replicas import ChangeFeed, Membership, RollCall
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.settings import Policy

_LOOK_SECONDS = 0.05
_HANG_UP_SECONDS = 0.01
"""How long to wait before deciding whether a request is a retry of an earlier one.

A retry may arrive just before the proxy notices that its client has hung up on the first request.
"""

TwinCheck: TypeAlias = Callable[[LiveCall], Awaitable[None]]
"""Waits to learn whether an unsent call is a twin (identical to an earlier call on purpose) or a retry of that call.

It returns for a twin, which may then be sent. For a retry, it ends the unsent call and raises `Refused`.
"""


class Repeats:
    def __init__(
        self, repository: Repository, membership: Membership, feed: ChangeFeed, deadlines: Deadlines, clock: Clock
    ) -> None:
        self._repository, self._membership, self._feed = repository, membership, feed
        self._deadlines, self._clock = deadlines, clock

    async def earlier_call(
        self, tags: Sequence[str], ticket: Ticket, caller: Caller, policy: Policy
    ) -> LiveCall | TwinCheck | None:
        """Return the earlier call that the request retries, and whose result it will share, or None if it should run.

        If it is too early to tell a retry from a deliberate second call, return a check that the new call must pass
        before it is sent. Raises `Refused` if neither sharing nor running is safe.
        """

        def candidates() -> list[LiveCall]:
            return self._repository.awaiting(tags) + self._repository.keyed(ticket)

        if not (at_arrival := candidates()):
            return None
        arrival = rejoin.Arrival.of(ticket, caller, (live.call for live in at_arrival), policy, self._deadlines)
        roll_call, clock = RollCall(self._membership, self._feed, self._clock), self._clock
        wait_until = clock.now() + rejoin.longest_wait(self._deadlines, has_peers=bool(self._membership.peers))
        await asyncio.sleep(_HANG_UP_SECONDS)
        ruled_out: set[str] = set()
        matches: dict[str, rejoin.Match] = {}
        while True:
            view = (await roll_call.view())._replace(may_wait=clock.now() < wait_until)
            earlier = {live.call.id: live for live in (*at_arrival, *candidates()) if live.call.id not in ruled_out}
            choice: str | rejoin.Decision
            choice = rejoin.decide(arrival, [live.call for live in earlier.values()], view, clock.now())
            if isinstance(choice, rejoin.Join):
                matches = await self._check([earlier[call.id] for call in choice.calls], caller, arrival, view)
                choice = rejoin.choose(matches)
                # Calls with the request's idempotency key are checked first, and alone. If all are other callers', the
                # request may still be a retry of a call without that key, so decide again without them.
                has_checked_keyed = any(live.call.id in matches for live in self._repository.keyed(ticket))
                if isinstance(choice, rejoin.Run) and has_checked_keyed:
                    ruled_out.update(matches)
                    continue
            if not isinstance(choice, rejoin.LookAgain):
                break
            await asyncio.sleep(_LOOK_SECONDS)
        if isinstance(choice, rejoin.Refuse):
            raise (Forbidden if choice.is_final else Refused)(choice.reason)
        if not isinstance(choice, str):
            return None
        if not rejoin.may_be_twin(earlier[choice].call, arrival, clock.now()):
            return earlier[choice]
        # It is too early to tell a retry from a deliberate second call, and the request could be a retry of any call
        # that matches as well as the chosen one. So it runs only once the clients of all those calls have resumed their
        # streams, which shows that none of them gave up and retried.
        alike = (earlier[call_id] for call_id, match in matches.items() if match is matches[choice])
        return partial(self._await_clients, [(each, each.call.newest.id, each.call.newest.stream) for each in alike])

    async def _await_clients(self, streams: list[tuple[LiveCall, str, int]], live: LiveCall) -> None:
        for earlier, ticket_id, stream in streams:
            await self._await_client(earlier, ticket_id, stream, live)

    async def _await_client(self, earlier: LiveCall, ticket_id: str, stream: int, live: LiveCall) -> None:
        while True:
            match rejoin.twin_or_repeat(earlier.call, ticket_id, stream, self._clock.now()):
                case on.Ended() as ended:
                    live.apply(ended)
                    raise Refused(ended.detail)
                case rejoin.Run():
                    return
            await asyncio.sleep(_LOOK_SECONDS)

    async def _check(
        self, candidates: list[LiveCall], caller: Caller, arrival: rejoin.Arrival, view: rejoin.View
    ) -> dict[str, rejoin.Match]:
        """Rate how well each earlier call matches a possible retry, given the caller's access to that call.

        Returns the ratings by call id. It stops at the first exact match.
        """
        matches = {}
        for live in candidates:
            before_check = arrival._replace(came_before=frozenset([live.call.newest.id]))
            if (access := await admit(live, caller)) is Access.GRANTED:
                await challenge_if_refused(live, caller)
            matches[live.call.id] = rejoin.match(live.call, access, before_check, view, self._clock.now())
            if matches[live.call.id] is rejoin.Match.EXACT:
                break
        return matches
