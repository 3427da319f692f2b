"""Finding the earlier call that a request repeats."""

import asyncio
from collections.abc import Sequence

from mcp_task_proxy.core import rejoin
from mcp_task_proxy.core.access import Access, Caller
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.errors import Refused
from mcp_task_proxy.runtime.admission import admit, challenge_if_refused
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.replicas import ChangeFeed, Listener, Membership
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.settings import Policy

_LATE_SECONDS = 1
_LOOK_SECONDS = 0.05
_HANG_UP_SECONDS = 0.01  # a repeat may overtake the hang-up that went before it
_SHORTEST_WAIT_SECONDS = 0.5
_SHORTEST_WAIT_FOR_PEERS_SECONDS = 2


class Repeats:
    def __init__(
        self, repository: Repository, membership: Membership, feed: ChangeFeed, deadlines: Deadlines, clock: Clock
    ) -> None:
        self._repository, self._membership, self._feed = repository, membership, feed
        self._deadlines, self._clock = deadlines, clock

    async def earlier_call(
        self, tags: Sequence[str], caller: Caller, policy: Policy, asked_at: float
    ) -> LiveCall | None:
        """The call to join, if any. Raises `Refused` if neither joining nor running is safe."""
        if not (at_arrival := self._repository.awaiting(tags)):
            return None
        is_set, due_back_after = "rejoin_after_seconds" in policy.model_fields_set, self._deadlines.reconnect
        repeat = rejoin.Repeat(
            caller.session, policy.rejoin_after_seconds, is_set, due_back_after + _LATE_SECONDS, asked_at=asked_at
        )
        listener, clock = Listener(self._membership, self._feed, self._clock), self._clock
        if not self._deadlines.client_deadline:
            retried = (live.call for live in at_arrival if rejoin.is_expected_retry(live.call, repeat, asked_at))
            repeat = repeat._replace(came_before=frozenset(call.newest.id for call in retried))
        wait_until = clock.now() + self._longest_wait()
        await asyncio.sleep(_HANG_UP_SECONDS)
        while True:
            view = (await listener.view())._replace(may_wait=clock.now() < wait_until)
            earlier = {live.call.id: live for live in (*at_arrival, *self._repository.awaiting(tags))}
            match rejoin.decide(repeat, [live.call for live in earlier.values()], view, clock.now()):
                case rejoin.Wait():
                    await asyncio.sleep(_LOOK_SECONDS)
                case rejoin.Refuse(reason):
                    raise Refused(reason)
                case rejoin.Join(calls):
                    return await self._first_own([earlier[call.id] for call in calls], caller, repeat, view)
                case _:
                    return None

    async def _first_own(
        self, candidates: list[LiveCall], caller: Caller, repeat: rejoin.Repeat, view: rejoin.View
    ) -> LiveCall | None:
        unsure, taken = False, None
        for live in candidates:
            chosen = repeat._replace(came_before=frozenset([live.call.newest.id]))
            access = await admit(live, caller)
            if access is Access.GRANTED:
                await challenge_if_refused(live, caller)
                if rejoin.is_joinable(live.call, chosen, view, self._clock.now()):
                    if live.call.awaited and not live.call.is_attached_at(view.heard):  # a parallel repeat may have it
                        return live
                    taken = taken or live
            unsure |= access is Access.UNSURE
        if unsure and not taken:
            raise Refused(
                "an identical earlier call has not been answered yet, and the upstream cannot confirm now "
                "that it is this caller's"
            )
        return taken

    def _longest_wait(self) -> float:
        """The request's own response has not begun, so the wait must fit inside a gateway's limit."""
        shortest = _SHORTEST_WAIT_FOR_PEERS_SECONDS if self._membership.peers else _SHORTEST_WAIT_SECONDS
        return max(min(self._deadlines.keepalive, self._deadlines.stream_life / 2), shortest)
