"""The messages for a caller who must wait for a board, or is refused one. They never name another caller."""

from datetime import UTC, datetime
from math import inf

from mcp_task_proxy.core.locks.claims import Claim, Hold, Kind
from mcp_task_proxy.core.record import Call, Phase

NO_STORE = "it must be recorded first, and the proxy's store is unavailable"
NO_TOOL_LIST = (
    "it leaves out an argument that says what it acts on, and the upstream has not listed its tools, "
    "so the proxy cannot tell what to lock"
)
UNTIL_RELEASED = "Calling again is safe, but will be refused until it is released"


def refused(obstacle: Claim, call: Call, now: float) -> str:
    if obstacle.kind in (Kind.IN_DOUBT, Kind.OUT_OF_SERVICE) and obstacle.until == inf:
        return f"what it acts on is {_state(obstacle)}. {UNTIL_RELEASED}"
    has_waited_in_vain = 0 < call.locking.wait_until <= now
    waited = f". It waited {now - call.started_at:.0f} s for its turn" if has_waited_in_vain else ""
    return f"what it acts on is {_state(obstacle)}{waited}"


def _state(claim: Claim) -> str:
    if isinstance(claim.record, Hold):
        return f"out of service until an operator releases it: {claim.record.reason.rstrip('. ')}"
    holder = f"{claim.call.name}, started at {_moment(claim.since)}"
    match claim.kind:
        case Kind.IN_USE if claim.call.phase is Phase.PARKED:
            return f"locked by {holder}, whose end cannot be seen until its caller returns. An operator can release it"
        case Kind.IN_USE if claim.call.failing_since:
            return f"in use by {holder}, whose state the proxy cannot learn for now"
        case Kind.IN_USE:
            return f"in use by {holder}, which is still running"
        case Kind.IN_DOUBT:
            return f"locked by {holder}, whose outcome is unknown. An operator can release the lock"
        case Kind.ENDED:
            return f"reserved for another caller until {_moment(claim.until)}"
        case _:
            return "due to a call that came earlier and is waiting for it"


def place(number: int) -> str:
    return f"Waiting for what it acts on to be free: number {number} in the queue"


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
