"""Idempotency keys: the digests by which a request joins an earlier call, whether or not that call was delivered.

Rejoining reads signs, such as a stream that was cut, and some losses leave none. A key needs no sign. Three things give
a request a key, and differ only in how long it lasts after the call's result is delivered:

    the client's own key            24 hours
    `replay_seconds`                that long
    a locked call's task handle     not at all, so it joins only while the task runs

The call's record carries its keys, as it does its lock. So a call with a key is always recorded before it is sent.
"""

from collections.abc import Sequence
from enum import Enum, auto

from mcp_task_proxy.core import rejoin
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import Call, Phase, Ticket
from mcp_task_proxy.digests import digest
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.wire.values import Object, fingerprint, is_null, text

HEADER = "idempotency-key"
META_KEY = "mcp-task-proxy/key"
KEY_SECONDS = 24 * 3600
RACE_SECONDS = 2

LOST_RACE = "the same call has just reached another replica, and calling again will join it"


class Race(Enum):
    WON = auto()
    OPEN = auto()
    LOST = auto()


def given_by(caller: Caller, meta: Object) -> list[str]:
    """The keys that the client sent. The header's standard form is in quotes, which most clients leave out."""
    if META_KEY not in meta and HEADER not in caller.headers:
        return []
    in_meta = meta.get(META_KEY)
    words = "" if is_null(in_meta) else text(in_meta)
    in_header = caller.headers.get(HEADER, "").strip('"')
    return list(filter(None, (in_header, fingerprint(in_meta) if words is None else words)))


def of_request(
    given: Sequence[str], asked: Operation, caller: Caller, policy: Policy, ticket: Ticket
) -> dict[str, float]:
    """Each digest by which the same caller's same call finds this one, and for how long after its delivery."""
    lasting: dict[str, float] = dict.fromkeys(given, KEY_SECONDS)
    if policy.replay_seconds or (ticket.takes_tasks and asked.lock and policy.rejoin):
        lasting[""] = policy.replay_seconds
    return {
        tag: seconds
        for key, seconds in lasting.items()
        for tag in rejoin.tags((digest(b"key", each, key) for each in asked.signatures), caller)
    }


def race(rivals: Sequence[Call], call: Call, recorded_at: float, now: float) -> Race:
    """Whether a recorded call may go on, given the other calls with its key that have turned up since it arrived.

    Each call writes its record and then reads the others, so of two at least one sees the other. If both do, the one
    with the higher id gives way, and the other waits a moment for that.
    """
    if not rivals:
        return Race.WON
    may_give_way = all(each.phase is Phase.QUEUED and each.id > call.id for each in rivals)
    return Race.OPEN if may_give_way and now < recorded_at + RACE_SECONDS else Race.LOST
