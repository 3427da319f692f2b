"""What may be shown of a call."""

from datetime import UTC, datetime
from typing import Literal

import msgspec

from mcp_task_proxy.admin.results import json_text
from mcp_task_proxy.core.record import TOOL_CALL, Call, Phase
from mcp_task_proxy.wire.values import Object, text

_ORPHANED = "orphaned"


class Summary(msgspec.Struct, frozen=True, rename="camel"):
    """A call's record also holds secrets: a ticket's id lets a client in. Only these fields leave it."""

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

    def fields(self) -> Object:
        return {field.encode_name: getattr(self, field.name) for field in _FIELDS}

    @property
    def client(self) -> str:
        if self.delivered:
            return "answered"
        return "attached" if self.attached else "detached"

    @property
    def headline(self) -> str:
        """The one thing to say of it in a table."""
        return "the tool reported an error" if self.is_error else self.reason or self.status_message or self.status

    @property
    def argument_texts(self) -> list[str]:
        """Each as `name=value`, with a number as its sender wrote it."""
        return [f"{name}={text(value) or json_text(value)}" for name, value in self.arguments.items()]

    @property
    def stalled(self) -> bool:
        """Unfinished, and no proxy is hearing from the upstream."""
        return self.state in (_ORPHANED, Phase.PARKED, Phase.UNREACHABLE)

    @property
    def releasable(self) -> bool:
        """While the upstream reports the operation as running, to free its lock could only cause an overlap."""
        return self.lock == "held" and (self.stalled or bool(self.ended_at))


_FIELDS = msgspec.structs.fields(Summary)


def summarize(call: Call, alive: frozenset[str]) -> Summary:
    """A killed proxy leaves its records as they were, so they count only as far as their writer is `alive`."""
    served = call.poller in alive if call.poller else bool(alive)  # a record of format 1 names no poller
    return Summary(
        call_id=call.id,
        task_id=call.task_id,
        tool=call.name if call.method == TOOL_CALL else call.method,
        upstream_url=call.url,
        state=_state(call, served=served),
        started_at=_moment(call.started_at),
        ended_at=_moment(call.since) if call.outcome else None,
        status=call.status,
        status_message=call.message,
        reason=call.detail if call.phase in (Phase.FINISHED, Phase.UNREACHABLE) else "",
        attached=call.is_attached_at(alive),
        delivered=call.delivered,
        cancel_ordered=bool(call.cancelled_at),
        is_error=call.is_error,
        upstream=call.route,
        caller=call.who,
        arguments=call.arguments,
        lock="held" if call.holds_lock else "released" if call.released else "",
    )


def _state(call: Call, *, served: bool) -> str:
    if call.outcome:
        return call.outcome.value
    if not served:
        return _ORPHANED
    if call.phase in (Phase.PARKED, Phase.UNREACHABLE):
        return call.phase.value
    if call.cancelled_at:
        return "cancelling"
    return "asking" if call.open_questions else "running"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)
