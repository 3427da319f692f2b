"""Decides whether a request that repeats no earlier call may become a call, and whether it is stored before it is sent.

The checks raise `Refused`. Whose turn it is to use a locked board is decided in `locks`.
"""

from msgspec import Struct

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import TOOL_CALL, Call, Ticket
from mcp_task_proxy.errors import Forbidden, Refused
from mcp_task_proxy.settings import Policy

_ROOM_FOR_OTHER_REQUESTS = 1000
"""Requests other than tool calls may exceed `max_held_calls` by this many, so that a full proxy still lists tools."""


class Conditions(Struct, frozen=True):
    """What a replica knows of itself, and of a request's upstream and caller, when it admits the request."""

    unfinished: int
    max_held_calls: int
    callers_unfinished: int
    draining: bool
    has_read_store: bool
    upstream_is_retired: bool


def check_allowed(caller: Caller, tool: str) -> None:
    if not caller.may_call(tool):
        raise Forbidden(f"callers.{caller.name}.allow forbids this tool")


def must_record(asked: Operation, ticket: Ticket, policy: Policy) -> bool:
    """Whether the call must be stored before it is sent, and is refused if that fails.

    Locks and idempotency keys work only through the store, so a call with either must be stored.
    """
    return bool(asked.lock or ticket.keys) or policy.record_first == "always"


def tries_to_record(ticket: Ticket, policy: Policy, *, is_known_slow: bool) -> bool:
    """Whether to try to store a call before sending it, although it would be sent even if the store failed."""
    return policy.record_first == "auto" and is_known_slow and not ticket.takes_tasks


def check_joining(earlier: Call, *, client_has_left: bool, is_current: bool) -> None:
    """Raise `Refused` if a retry's client has already left, and the result of `earlier` may have been delivered.

    Attaching the retry would mark that result as undelivered again. Another replica may have delivered it unless
    `is_current`, which says that this replica has read all that the others had stored when the retry arrived.
    """
    if client_has_left and earlier.outcome and not is_current:
        raise Refused("the client left before it could join an identical call")


def check_room(method: str, caller: Caller, here: Conditions) -> None:
    is_tool_call = method == TOOL_CALL
    if here.unfinished >= here.max_held_calls + (0 if is_tool_call else _ROOM_FOR_OTHER_REQUESTS):
        raise Refused(f"the proxy already holds its limit of {here.max_held_calls} calls (max_held_calls)")
    if not is_tool_call:
        return
    if here.draining:
        raise Refused("the proxy is shutting down")
    if not here.has_read_store:
        raise Refused("the proxy has not been able to read its store, which may hold an earlier run of this call")
    if here.upstream_is_retired:
        raise Refused("this upstream has been taken out of the proxy's settings")
    if (quota := caller.max_held_calls) and here.callers_unfinished >= quota:
        raise Refused(f"this caller already has its limit of {quota} calls running (callers.*.max_held_calls)")
