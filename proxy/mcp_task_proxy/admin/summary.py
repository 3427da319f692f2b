"""The facts about a call that an operator is shown."""

from datetime import UTC, datetime
from itertools import takewhile
from typing import Literal

import msgspec

from mcp_task_proxy.admin.results import json_text
from mcp_task_proxy.core.record import TOOL_CALL, Call, Outcome, Phase
from mcp_task_proxy.wire.values import Object, text

ORPHANED = "orphaned"
UNDELIVERED = "undelivered"
_STALLED_PHASES = (Phase.PARKED, Phase.UNREACHABLE)
_LONG_ARGUMENT = 24

STATES = (
    *("queued", "running", "asking", "cancelling", "polls_failing", *_STALLED_PHASES, ORPHANED),
    *(*Outcome, "tool_error", "stop_unconfirmed", UNDELIVERED),
)
"""Every word that `Summary.states` can contain."""


class Summary(msgspec.Struct, frozen=True, rename="camel"):
    """The facts about a call that are safe to show. The full record has secrets, such as ids that fetch its result."""

    call_id: str
    task_id: str
    tool: str
    upstream_url: str
    state: str
    started_at: datetime
    ended_at: datetime | None
    status: str
    status_message: str
    reason: str
    attached: bool
    delivered: bool
    cancel_ordered: bool
    is_error: bool
    upstream: str
    caller: str
    arguments: dict[str, msgspec.Raw]
    lock: Literal["", "held", "released"]
    cancelled_by: str
    failing_since: datetime | None
    failure: str
    unread_answer: str
    """The start of an answer from the upstream that the proxy could not make sense of."""
    in_doubt: bool
    """The proxy has ended the call, but the tool may still be running on the hardware."""
    expired: bool
    """The proxies have forgotten the call, and the store keeps it only for operators."""

    # The fields from here on are not part of the JSON that `calls` prints.
    undelivered: bool
    shortened: bool
    """The result could not get through to the client, which was given only its beginning."""
    fills_quota: bool
    """The call's task cannot be polled, so it takes up one of its caller's `max_held_calls` until it is released."""
    is_job: bool
    cancel_given_up: bool
    """A cancel was ordered, and since then the proxy has given up on reaching the upstream."""
    stored_until: float

    def fields(self) -> Object:
        return {field.encode_name: getattr(self, field.name) for field in _PRINTED_FIELDS}

    @property
    def label(self) -> str:
        """The state to show to people. It is more specific than `state` where that would hide a problem.

        For example, a "completed" call whose tool reported an error is labelled "tool_error".
        """
        if self.is_error:
            return "tool_error"
        if self.state == Outcome.CANCELLED and self.in_doubt:
            return "stop_unconfirmed"
        return "polls_failing" if self.failing_since and not self.stalled else self.state

    @property
    def states(self) -> set[str]:
        """The words under which a filter by state finds the call."""
        return {self.state, self.label, *([UNDELIVERED] if self.undelivered else [])}

    @property
    def client(self) -> str:
        if self.undelivered:
            return UNDELIVERED
        if self.delivered:
            return "answered"
        return "attached" if self.attached else "detached"

    @property
    def argument_texts(self) -> list[str]:
        """Each argument as `name=value`. Long ones come last, so that a narrow column still shows the short ones."""
        texts = [f"{name}={value_text(value)}" for name, value in self.arguments.items()]
        return sorted(texts, key=lambda each: len(each) > _LONG_ARGUMENT)

    @property
    def stalled(self) -> bool:
        """Whether the call is unfinished and no proxy is polling it."""
        return self.state in (ORPHANED, *_STALLED_PHASES)

    @property
    def releasable(self) -> bool:
        """Whether an operator may free the call's lock, or stop the call from counting towards its caller's quota.

        A lock cannot be freed while a proxy still tracks the running call, or two calls could use one board at once.
        """
        return self.fills_quota or (self.lock == "held" and (self.stalled or bool(self.ended_at)))

    @property
    def needs_attention(self) -> bool:
        return self._is_unexplained or self.undelivered or self.stalled or bool(self.failing_since)

    @property
    def _is_unexplained(self) -> bool:
        """Whether the operation's fate is uncertain, and an operator has yet to check the hardware.

        Releasing the call's lock counts as having checked.
        """
        return self.releasable or (self.in_doubt and self.lock != "released")

    @property
    def is_open(self) -> bool:
        """Whether the call is unfinished or needs attention, and so is listed ahead of the rest."""
        return not self.ended_at or self.needs_attention

    @property
    def place(self) -> tuple[int, float, str]:
        """The sort key for lists: calls that need attention, then running ones, then the rest, each newest first.

        Expired calls that need attention come after the running ones, which they would otherwise push out of sight.
        """
        groups = (
            self._is_unexplained and not self.expired,
            self.needs_attention and not self.expired,
            not self.ended_at,
            self.needs_attention,
            True,
        )
        return groups.index(True), -self.started_at.timestamp(), self.call_id


_PRINTED_FIELDS = list(takewhile(lambda field: field.name != "undelivered", msgspec.structs.fields(Summary)))


def value_text(value: msgspec.Raw) -> str:
    """An argument's value for display: a string without its quotes, or anything else as the JSON that was sent."""
    return text(value) or json_text(value)


def summarize(call: Call, alive: frozenset[str], *, expired_at: float | None, stored_until: float) -> Summary:
    """Build the operator's view of a stored call.

    `alive` names the proxy processes that are running. It is needed because a killed one leaves records that still say
    that the call is being polled and that its client is connected.
    """
    ended_at, reason = call.since if call.outcome else expired_at, call.detail
    if expired_at and not call.outcome:
        state, reason = Outcome.UNKNOWN.value, f"it expired while {call.phase}"
    else:
        state = _state(call, alive)
    attached = call.is_attached_at(alive) and not expired_at
    is_failing = bool(call.failing_since) and not ended_at and state != ORPHANED
    return Summary(
        call_id=call.id,
        task_id=call.task_id,
        tool=call.name if call.method == TOOL_CALL else call.method,
        upstream_url=call.url,
        state=state,
        started_at=moment(call.started_at),
        ended_at=moment(ended_at) if ended_at else None,
        status=call.status,
        # Hide a completed task's message: servers often leave a stale progress message there.
        status_message="" if call.outcome is Outcome.COMPLETED else call.message,
        reason=reason if ended_at or call.phase is Phase.UNREACHABLE else "",
        attached=attached,
        delivered=call.delivered,
        cancel_ordered=bool(call.cancelled_at),
        is_error=call.is_error,
        upstream=call.route,
        caller=call.who,
        arguments=call.arguments,
        lock="held" if call.holds_lock else "released" if call.released and call.lock else "",
        cancelled_by=_canceller(call),
        failing_since=moment(call.failing_since) if is_failing else None,
        failure=call.failure if is_failing else "",
        unread_answer=call.unread_answer,
        in_doubt=call.in_doubt or state == Outcome.UNKNOWN,
        expired=bool(expired_at),
        undelivered=call.is_shortened or (call.undelivered and not attached),
        shortened=call.is_shortened,
        fills_quota=bool(call.caller) and call.is_stalled and call.counts_for_quota and not expired_at,
        is_job=call.is_job,
        cancel_given_up=state == Phase.UNREACHABLE and call.cancel_given_up,
        stored_until=stored_until,
    )


def _state(call: Call, alive: frozenset[str]) -> str:
    if call.outcome:
        return call.outcome.value
    # A call that is queued for a lock is never shown as orphaned (left with no live proxy). That state would suggest
    # that its task might be running, and this call has not been sent.
    if call.phase is Phase.QUEUED:
        return call.phase.value
    # `poller` is the proxy that polls the call's task. Records from the oldest release (format 1) do not name one, so
    # such a call counts as served if any proxy is alive.
    is_served = call.poller in alive if call.poller else bool(alive)
    if not is_served:
        return ORPHANED
    if call.phase in _STALLED_PHASES:
        return call.phase.value
    if call.cancelled_at:
        return "cancelling"
    return "asking" if call.open_questions else "running"


def _canceller(call: Call) -> str:
    if call.cancelled_by_operator:
        return call.cancelling_operator or "operator"  # Older releases did not store the operator's name.
    return "client" if call.cancelled_at else ""


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)
