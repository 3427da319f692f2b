"""Polls a call's task until it ends. The rules are in `core.polling` (when to poll) and `core.endings` (outcomes)."""

import asyncio
from collections.abc import Callable
from functools import partial
from random import uniform

from mcp_task_proxy.core import endings
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.polling import Polling, reached_server
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.link import CallLink, answers_by_key
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.timers import Timers
from mcp_task_proxy.upstream.failures import ClientCredentialRefused, Unanswered, UpstreamFailure

POLL_SECONDS = 60
"""The longest that one poll may take in all, even if its answer keeps trickling in."""

_JITTER = 1.1
"""A wait between polls is multiplied by a random factor from 1 to this.

The factor is never below 1, since the poll interval that the upstream suggests is a minimum.
"""
_SLOT_SECONDS = 0.5
"""How long an unanswered poll counts towards the limit on an upstream's concurrent polls.

After that it gives up its slot, so that polls which hang cannot hold up those of other calls.
"""


class Poller:
    __slots__ = ("_clock", "_live", "_polling", "_timers")

    def __init__(
        self, live: LiveCall, clock: Clock, timers: Timers, replica: str, outage_seconds: float, *, is_new: bool
    ) -> None:
        self._live, self._clock, self._timers = live, clock, timers
        self._polling = Polling(replica, outage_seconds, clock.now() if is_new else 0, stirred_at=live.call.since)

    async def run(self, is_wanted: Callable[[LiveCall], bool]) -> None:
        live = self._live
        while is_wanted(live):
            if live.caller is None and live.call.needs_client:
                live.apply(on.CredentialsRefused())
            elif (wait := self._due() - self._clock.now()) > 0:
                await live.runner_waker.sleep(wait * uniform(1, _JITTER))
            else:
                await self._visit()

    def _due(self) -> float:
        return self._polling.due(self._live.call, early_polls=self._early_polls, has_queue=self._live.has_queue)

    @property
    def _early_polls(self) -> bool:
        return self._live.upstream.route.policy(self._live.call.name).early_polls

    async def _visit(self) -> None:
        """Send the client's pending cancel or answers upstream, if any. Then poll, even if sending them failed."""
        live, caller = self._live, self._live.caller
        failure = None
        has_news = live.call.owes_cancel or live.call.answers
        for step in (self._cancel, self._answer, self._poll) if has_news else (self._poll,):
            try:
                async with asyncio.timeout(None) as timeout:
                    cancel_timer = self._timers.start(POLL_SECONDS, partial(timeout.reschedule, 0))
                    try:
                        await step()
                    finally:
                        cancel_timer()
            except UpstreamFailure as error:
                failure = error
            except Malformed as error:
                failure = Unanswered(str(error))
            except TimeoutError:
                failure = Unanswered(f"the upstream did not finish its answer in {POLL_SECONDS} s")
        has_fresh_credentials = live.caller is not caller
        if failure is None:
            self._apply(self._polling.after_success(live.call))
        elif not (isinstance(failure, ClientCredentialRefused) and has_fresh_credentials):
            now = self._clock.now()
            self._apply(self._polling.after_failure(live.call, failure.facts, now, early_polls=self._early_polls))

    async def _cancel(self) -> None:
        live = self._live
        if not live.call.owes_cancel:
            return
        self._polling.stirred_at = self._clock.now()
        try:
            knew_task = await live.driver.cancel(CallLink(live))
        except UpstreamFailure as failure:
            if not reached_server(failure.facts):
                raise
            knew_task = True
        self._apply(self._polling.after_cancel(live.call, knew_task=knew_task))

    async def _answer(self) -> None:
        live = self._live
        if answers := answers_by_key(live.call):
            accepted = await live.driver.answer(CallLink(live), answers)
            live.apply(on.AnswersSent(frozenset(answers), accepted))
            self._polling.stirred_at = self._clock.now()

    async def _poll(self) -> None:
        live, slots = self._live, self._live.upstream.poll_slots
        await slots.acquire()
        has_slot = True

        def release() -> None:
            nonlocal has_slot
            if has_slot:
                has_slot = False
                slots.release()

        cancel_timer = None
        try:
            # Wait while too many results have yet to be written to the store. The wait comes after taking one of the
            # few poll slots, or else all due polls would pass this check together, before any of them had added its
            # result.
            await live.upstream.budget.results.wait_for_backlog()
            cancel_timer = self._timers.start(_SLOT_SECONDS, release)
            live.upstream.metrics.polls.inc()
            task = await live.driver.watch(link := CallLink(live))
        finally:
            if cancel_timer is not None:
                cancel_timer()
            release()
        self._polling.polled_at = now = self._clock.now()
        if task is None:
            live.missed, has_credentials = True, live.caller is not None
            self._apply(
                self._polling.after_miss(
                    live.call, now, has_credentials=has_credentials, lacks_session=link.lacks_session
                )
            )
            return
        live.apply(on.Reported(task))
        if ending := endings.after_report(live.call, task, polled=True):
            live.end(ending)

    def _apply(self, events: list[on.Event]) -> None:
        self._live.refused |= on.CredentialsRefused() in events
        for event in events:
            self._live.apply(event)
