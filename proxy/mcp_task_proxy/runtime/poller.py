"""The second part of a call: following its task to the end."""

import asyncio
from collections.abc import Callable
from random import uniform

from mcp_task_proxy.budget import SMALL_BYTES
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import FORGOTTEN, HUNG_UP, TOOL_CALL, Outcome
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.link import CallLink, answers_by_key
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.upstream.failures import Challenged, Oversized, Rejected, Unanswered, UpstreamFailure
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object, boolean, member, size

VANISH_SECONDS = 5
"""A second worker or a lagging store may deny a task for a moment."""
POLL_SECONDS = 60
"""In all, whatever trickles in meanwhile."""

_DEFAULT_SECONDS = 1.0
_FLOOR_SECONDS = 0.1
_EARLY_SECONDS = 0.05
_JITTER = 1.1  # upwards only: the hint is a minimum
_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 10
_SLOT_SECONDS = 0.5  # slots bound the work under way, and a poll that hangs is none
_CANCEL_MISSES = 5


def complete(live: LiveCall, outcome: Outcome, payload: Object | None) -> None:
    if live.call.outcome:
        return
    live.payload, live.payload_saved = payload, None
    is_error = payload and live.call.method == TOOL_CALL and boolean(member(payload.get("result"), "isError"))
    length = size(payload)
    live.apply(on.Ended(outcome, is_error=bool(is_error), result_bytes=length if length > SMALL_BYTES else 0))


def end_if_over(live: LiveCall, task: Task, *, polled: bool) -> None:
    """At creation, an ending that lacks its details waits for a poll."""
    if task.status == "cancelled" and live.call.taskless:  # only a task can confirm a cancel
        live.apply(on.Ended(Outcome.CANCELLED, HUNG_UP))
    elif task.status == "cancelled":
        complete(live, Outcome.CANCELLED, None)
    elif task.status == "completed" and "result" in task.body:
        complete(live, Outcome.COMPLETED, {"result": task.body["result"]})
    elif task.status == "failed" and (polled or "error" in task.body):
        complete(live, Outcome.FAILED, {"error": task.body["error"]} if "error" in task.body else None)
    elif task.status == "completed" and polled:
        live.apply(on.Ended(Outcome.UNKNOWN, "the upstream says that the task completed, but gave no result"))


class Poller:
    __slots__ = (
        "_cancel_misses",
        "_clock",
        "_failing_since",
        "_failures",
        "_live",
        "_outage_seconds",
        "_polled_at",
        "_replica",
        "_retry_at",
        "_stirred_at",
        "_throttled",
    )

    def __init__(self, live: LiveCall, clock: Clock, replica: str, outage_seconds: float, *, is_new: bool) -> None:
        self._live, self._clock, self._replica, self._outage_seconds = live, clock, replica, outage_seconds
        self._polled_at = clock.now() if is_new else 0
        self._stirred_at = live.call.since
        """When the task last had reason to change soon. Early polls start from here."""
        self._failures = self._cancel_misses = 0
        self._failing_since = self._retry_at = 0.0
        self._throttled = False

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
        call = self._live.call
        if self._failures:
            return self._retry_at
        has_news = call.answers or (call.owes_cancel and not self._cancel_misses)
        if has_news or (call.status in ("completed", "failed") and not call.missing_since):
            return 0
        interval = self._hint()
        if self._may_be_early():
            # As long again as the task has had: this doubles, and skips steps when polls run late.
            stirred_at = max(self._stirred_at, call.missing_since)
            interval = min(interval, max(self._polled_at - stirred_at, _EARLY_SECONDS))
        return self._polled_at + interval

    def _hint(self) -> float:
        hint = self._live.call.poll_seconds
        return _DEFAULT_SECONDS if hint is None else max(hint, _FLOOR_SECONDS)

    def _may_be_early(self) -> bool:
        return not self._throttled and self._live.upstream.route.policy(self._live.call.name).early_polls

    async def _visit(self) -> None:
        """Pass on the client's word, then poll. Neither is held up by the other's failure."""
        live, caller = self._live, self._live.caller
        failure = None
        steps = (
            (self._cancel, self._answer, self._poll) if live.call.owes_cancel or live.call.answers else (self._poll,)
        )
        for step in steps:
            try:
                async with asyncio.timeout(POLL_SECONDS):
                    await step()
            except UpstreamFailure as error:
                failure = error
            except Malformed as error:
                failure = Unanswered(str(error))
            except TimeoutError:
                failure = Unanswered(f"the upstream did not finish its answer in {POLL_SECONDS} s")
        if isinstance(failure, Oversized):
            live.apply(on.Ended(Outcome.UNKNOWN, str(failure)))
        elif isinstance(failure, Challenged):
            if live.caller is caller:  # else fresh credentials came meanwhile
                self._park()
        elif failure:
            self._back_off(failure)
        else:
            self._failures = 0

    async def _cancel(self) -> None:
        """At least once: it counts as sent only when the server itself has answered."""
        live = self._live
        if not live.call.owes_cancel:
            return
        self._stirred_at = self._clock.now()
        try:
            self._cancel_misses += not (known := await live.driver.cancel(CallLink(live)))
        except UpstreamFailure as failure:
            if isinstance(failure, Rejected) or not failure.answer or failure.answer.status not in (200, 400, 404):
                raise
            known = True
        if live.call.missing_since:  # polls do not find the task either, so this is no refusal of the cancel
            self._cancel_misses = min(self._cancel_misses, 1)
        if known or self._cancel_misses >= _CANCEL_MISSES:
            live.apply(on.CancelSent())

    async def _answer(self) -> None:
        live = self._live
        if answers := answers_by_key(live.call):
            accepted = await live.driver.answer(CallLink(live), answers)
            live.apply(on.AnswersSent(frozenset(answers), accepted))
            self._stirred_at = self._clock.now()

    async def _poll(self) -> None:
        live, slots = self._live, self._live.upstream.poll_slots
        await slots.acquire()
        has_slot = True

        def release() -> None:
            nonlocal has_slot
            if has_slot:
                has_slot = False
                slots.release()

        timer = asyncio.get_running_loop().call_later(_SLOT_SECONDS, release)
        try:
            live.upstream.metrics.polls.inc()
            task = await live.driver.watch(CallLink(live))
        finally:
            timer.cancel()
            release()
        self._polled_at = self._clock.now()
        if task is None:
            self._miss()
            return
        live.apply(on.Reported(task))
        end_if_over(live, task, polled=True)

    def _miss(self) -> None:
        live, call, now = self._live, self._live.call, self._polled_at
        live.missed = True
        if call.sticky and call.poller != self._replica:
            return
        if live.caller is None or (
            CallLink(live).lacks_session and now < (call.refused_at or now) + self._outage_seconds
        ):
            self._park()  # without the client's headers, the task may only look foreign
        elif not call.missing_since:
            live.apply(on.Missed())
        elif now >= call.missing_since + max(VANISH_SECONDS, self._hint()):
            live.apply(on.Ended(Outcome.CANCELLED, FORGOTTEN) if call.cancelled_at else on.Ended(Outcome.VANISHED))

    def _park(self) -> None:
        self._live.refused = True
        self._live.apply(on.Claimed(self._replica))
        self._live.apply(on.CredentialsRefused())

    def _back_off(self, failure: UpstreamFailure) -> None:
        now = self._clock.now()
        if not self._failures:
            self._failing_since = now
            self._live.apply(on.PollFailed(str(failure)))
        self._throttled |= bool(failure.answer and failure.answer.status == 429)
        give_up_at = self._failing_since + self._outage_seconds
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(self._failures, 10), _LONGEST_BACKOFF_SECONDS)
        if not self._may_be_early():
            backoff = max(backoff, self._hint())
        self._failures += 1
        self._retry_at = min(now + max(backoff, failure.retry_after), give_up_at)
        if now >= give_up_at:
            self._live.apply(on.ContactLost(str(failure)))
