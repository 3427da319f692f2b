"""Runs the asyncio tasks and timers that send, poll and expire calls, and takes over the calls of dead replicas."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from math import inf

from mcp_task_proxy.core import duties, endings
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.locks.turns import STOPPED_IN_QUEUE
from mcp_task_proxy.core.record import Phase
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.lock_keeper import LockKeeper
from mcp_task_proxy.runtime.poller import Poller
from mcp_task_proxy.runtime.replicas import ChangeFeed, Membership
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.runtime.results import Results
from mcp_task_proxy.runtime.sender import send
from mcp_task_proxy.runtime.timers import Timers
from mcp_task_proxy.upstream.driver import Outgoing

_SETTLED_SECONDS = 30
"""A call with nothing left to do stays in memory this long, in case another replica stores an outdated copy of it.

This replica then merges its own copy in, which corrects the record.
"""
_REFRESH_SECONDS = 24 * 3600


class Supervisor:
    def __init__(
        self,
        repository: Repository,
        results: Results,
        locks: LockKeeper,
        membership: Membership,
        feed: ChangeFeed,
        clock: Clock,
    ) -> None:
        self.unfinished: set[LiveCall] = set()
        """The unfinished calls that this replica is in charge of, even if it cannot send or poll them just now."""
        self.adopts = True
        self._repository, self._results, self._locks, self._clock = repository, results, locks, clock
        self._membership, self._feed, self._replica = membership, feed, membership.replica
        self._tasks: set[asyncio.Task[None]] = set()
        self._poll_timers = Timers()
        self._suspects: dict[tuple[LiveCall, str], float] = {}
        """When the replica in charge of a call was first found missing, by (call, that replica's name)."""
        self._unsendable: dict[LiveCall, None] = {}
        """The calls that were waiting for a lock at a replica that died. Only that replica had the request to send."""
        # Tasks and timers run in an empty context, so that a call does not keep alive the request that began it.
        self._context = Context()
        self._refreshed_at = clock.now()
        self._stopped = False
        repository.on_change, membership.on_heartbeat = self.review, self._on_heartbeat
        membership.on_clock_jump = self._on_clock_jump

    def start(self, live: LiveCall, outgoing: Outgoing, first: Callable[[LiveCall], Awaitable[None]] | None) -> None:
        self.unfinished.add(live)
        self._run(live, partial(send, live, outgoing, first), sends=True)

    def standing(self, live: LiveCall) -> duties.Standing:
        has_credentials = live.caller is not None and not live.refused
        heard, in_touch_since = self._membership.heard, self._membership.in_touch_since
        return duties.Standing(self._replica, heard, in_touch_since, has_credentials, bool(live.watchers))

    def review(self, live: LiveCall, *, is_new: bool = False) -> None:
        """Start or stop polling the call's task, and set its timer, as its record now requires. Call this any time."""
        call = live.call
        if call.phase is Phase.FINISHED:
            self._halt(live)
            self._results.count(live)
            if not call.held:
                if not live.watchers:
                    self._repository.drop(live)
                return
            self._results.free(live)
            self._results.renew(live, self._repository.settings)
        elif self._stopped or not (call.held or call.edition or call.cancelled_at or call.tickets[-1].left_at):
            return
        else:
            (self.unfinished.add if call.poller == self._replica else self.unfinished.discard)(live)
            if call.poller != self._replica and call.poller not in self._membership.peers:
                self._suspects.setdefault((live, call.poller), self._clock.now())
            if call.phase is Phase.QUEUED and call.sender_lost:
                self._unsendable[live] = None
            if not live.runner and self._polls(live):
                outage = self._repository.settings.upstream_outage_seconds
                poller = Poller(live, self._clock, self._poll_timers, self._replica, outage, is_new=is_new)
                self._run(live, partial(poller.run, self._polls))
        self._set_timer(live)

    def without_task(self) -> list[LiveCall]:
        """The calls that no other process could carry on, since they have neither a task nor a stream to resume."""
        return [
            live for live in self.unfinished if not (live.call.task_id or (live.call.held and live.call.resume_from))
        ]

    async def stop(self) -> None:
        self._stopped, tasks = True, list(self._tasks)
        for live in list(self._repository.calls.values()):
            self._halt(live)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _polls(self, live: LiveCall) -> bool:
        call = live.call
        # This runs before every poll. So the usual case, in which this replica is in charge of the call, skips the cost
        # of `self.standing`.
        if call.poller == self._replica:
            return call.phase is Phase.POLLING
        return duties.polls(call, self.standing(live))

    def _run(self, live: LiveCall, work: Callable[[], Awaitable[None]], *, sends: bool = False) -> None:
        async def run() -> None:
            try:
                await work()
            except Exception:  # A bug must not leave a client waiting for ever.
                live.apply(on.InternalError())
                live.apply(endings.CRASHED)
            if live.runner is task:
                live.runner = None
                self._tasks.discard(task)
                self.review(live, is_new=sends)

        task = live.runner = asyncio.create_task(run(), context=self._context)
        self._tasks.add(task)

    def _halt(self, live: LiveCall) -> None:
        self.unfinished.discard(live)
        if live.timer:
            live.timer.cancel()
        if live.runner:
            self._tasks.discard(live.runner)
            if live.runner is not asyncio.current_task():
                live.runner.cancel()
        live.timer = live.runner = None

    def _set_timer(self, live: LiveCall) -> None:
        now = self._clock.now()
        live.settled_at = (live.settled_at or now) if live.call.settled else 0
        due = min(
            duties.next_event(live.call, self.standing(live))[0],
            duties.expiry(live.call, self._repository.settings.retention_seconds),
            max(live.settled_at + _SETTLED_SECONDS, now + 1) if live.settled_at else inf,
        )
        if live.timer:
            live.timer.cancel()
        live.timer = None
        if due < inf and not self._stopped:
            loop = asyncio.get_running_loop()
            live.timer = loop.call_later(max(due - now, 0.001), self._on_timer, live, context=self._context)

    def _on_timer(self, live: LiveCall) -> None:
        now, repository = self._clock.now(), self._repository
        due, event = duties.next_event(live.call, self.standing(live))
        if now >= duties.expiry(live.call, repository.settings.retention_seconds):
            if (live.call.awaited or not live.call.outcome) and self.speaks_for(live):
                live.apply(on.Expired())
            self._halt(live)
            repository.forget(live)
        elif event and now >= due:
            live.apply(event)
        elif live.settled_at and now >= live.settled_at + _SETTLED_SECONDS and self._is_spare(live):
            repository.drop(live)
        else:
            self._set_timer(live)

    def speaks_for(self, live: LiveCall) -> bool:
        """Whether this replica reports on the call. Every replica has a copy, but only one may count and log it."""
        alive = self._membership.alive
        return self._replica == (live.call.poller if live.call.poller in alive else min(alive))

    def _is_spare(self, live: LiveCall) -> bool:
        """Whether the call may be dropped from this replica's memory.

        It must be stored, and no other replica may be out of touch: that one could later store an outdated copy of the
        call, which this replica's copy would be needed to correct.
        """
        return not live.watchers and self._repository.is_saved(live) and self._membership.in_touch_since < inf

    def _on_clock_jump(self) -> None:
        for live in list(self._repository.calls.values()):
            live.apply(on.ClockJumped())

    def _on_heartbeat(self, changed: bool) -> None:
        if changed:
            for live in list(self._repository.calls.values()):
                self.review(live)
        # This replica takes over a call whose poller (the replica in charge of it) has gone missing. It first waits for
        # one more heartbeat, since the poller may have only just started and not be listed yet. It also waits for one
        # more read of the store, since the poller may have stored more before it died.
        known_until = min(self._membership.asked_at, self._feed.synced_from)
        for (live, poller), since in list(self._suspects.items()):
            if since <= known_until and self.adopts:
                del self._suspects[live, poller]
                is_kept = self._repository.calls.get(live.call.id) is live
                if is_kept and live.call.poller == poller and poller not in self._membership.peers:
                    live.apply(on.Adopted(self._replica))
        self._end_unsendable_calls()
        self._locks.on_heartbeat(self.speaks_for)
        if self._clock.now() > self._refreshed_at + _REFRESH_SECONDS:
            self._refreshed_at = self._clock.now()
            for live in self.unfinished:
                if live.call.held:
                    self._repository.save(live)

    def _end_unsendable_calls(self) -> None:
        """End the queued calls whose sending replica seems dead, once their `sender_lost` flag is in the store.

        The flag must be stored first, since it is what stops a replica that had only paused from sending the call.
        """
        for live in list(self._unsendable):
            if live.call.phase is not Phase.QUEUED:
                del self._unsendable[live]
            elif self._repository.is_saved(live) and self.speaks_for(live):
                live.apply(STOPPED_IN_QUEUE)
