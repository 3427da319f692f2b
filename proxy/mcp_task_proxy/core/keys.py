"""Idempotency keys: the digests by which a request joins an earlier call, whether or not that call was delivered.

Without a key, a repeat joins an earlier call only if the proxy can see that the client missed the result, for example
because its connection broke. A result can also be lost where the proxy cannot see it. A repeat with the same key joins
in either case.

A request gets a key in one of three ways, which differ in how long the key lasts after the result is delivered:

    the client sends a key                          24 hours
    the tool has the setting `replay_seconds`       that many seconds
    the call locks a board, and asks for a task     no time, so a repeat joins only while the task runs

A key belongs to its caller, since two callers may both choose "1". A long key is unlikely to be chosen twice, so a
request with an earlier call's long key is probably a retry, even if its token is unknown. It is refused, and not run.

Other replicas learn of a key only from the call's stored record, so a call with a key is stored before it is sent.
"""

from collections.abc import Sequence
from enum import Enum, auto

from mcp_task_proxy.core import rejoin
from mcp_task_proxy.core.access import Caller, claimed_user
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import Call, Phase, Ticket
from mcp_task_proxy.digests import digest
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.wire.values import Object, fingerprint, is_null, text

META_KEY = "mcp-task-proxy/key"
KEY_SECONDS = 24 * 3600
RACE_SECONDS = 2
_LONG_KEY_CHARACTERS = 16

LOST_RACE = "the same call has just reached another replica, and calling again will join it"


class Race(Enum):
    WON = auto()
    OPEN = auto()
    LOST = auto()


def given_by(caller: Caller, meta: Object) -> list[str]:
    """Return the idempotency keys that the client sent, in the `Idempotency-Key` header or in `_meta`.

    The standard puts the header's value in quotes, but most clients do not, so quotes are stripped.
    """
    if META_KEY not in meta and not caller.key:
        return []
    in_meta = meta.get(META_KEY)
    words = "" if is_null(in_meta) else text(in_meta)
    in_header = caller.key.strip('"')
    return list(filter(None, (in_header, fingerprint(in_meta) if words is None else words)))


def of_request(
    given: Sequence[str], asked: Operation, caller: Caller, policy: Policy, ticket: Ticket
) -> dict[str, float]:
    """Return the request's idempotency keys, by which a retry gets this call's result and does not run the tool again.

    `given` are the keys that the client sent. The setting `replay_seconds` acts as one more key, the empty one. Each
    key is returned as a digest that also covers the caller, the tool and its arguments, with the seconds for which
    retries still get the result after it was first delivered. A long key gets a further digest without the caller's
    token and session, so that a retry is recognized even after those have changed.
    """
    lasting: dict[str, float] = dict.fromkeys(given, KEY_SECONDS)
    if policy.replay_seconds or (ticket.takes_tasks and asked.lock and policy.rejoin):
        lasting[""] = policy.replay_seconds
    long_keys = {
        rejoin.LONG_KEY_PREFIX + digest(b"long key", each, key, claimed_user(caller)): lasting[key]
        for key in given
        if len(key) >= _LONG_KEY_CHARACTERS
        for each in asked.signatures
    }
    return long_keys | {
        ("" if key else rejoin.REPLAY_PREFIX) + tag: seconds
        for key, seconds in lasting.items()
        for tag in rejoin.tags((digest(b"key", each, key) for each in asked.signatures), caller)
    }


def pipeline(given: Sequence[str], caller: Caller) -> str:
    """Return a digest that all of one caller's requests with the keys `given` share, or "" if it sent no key."""
    return digest(b"pipeline", caller.name or caller.subject or caller.identity, *given) if given else ""


def race(rivals: Sequence[Call], call: Call, recorded_at: float, now: float) -> Race:
    """Decide whether a stored call may be sent, given `rivals`: other new calls with the same idempotency key.

    Each replica stores its call and then reads the others, so of two racing calls at least one sees the other. If both
    do, the one with the higher id loses. The other gets OPEN (undecided) for up to `RACE_SECONDS`, while it waits for
    the loser to withdraw.
    """
    if not rivals:
        return Race.WON
    may_give_way = all(each.phase is Phase.QUEUED and each.id > call.id for each in rivals)
    return Race.OPEN if may_give_way and now < recorded_at + RACE_SECONDS else Race.LOST
