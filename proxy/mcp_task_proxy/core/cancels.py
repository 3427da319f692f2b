"""What a legacy client's `notifications/cancelled` means: which request it names, and whether it is only a timeout.

An SDK sends the same notification when its user cancels and when its own deadline passes. After a timeout the agent
will call again, so the operation must go on.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from msgspec import Raw

from mcp_task_proxy.core.access import Access, Caller
from mcp_task_proxy.core.record import Call, Closing, Ticket
from mcp_task_proxy.wire.values import Object, canonical, text

_TIMED_OUT = re.compile(r"time[ds]?[ _-]?out|deadline", re.IGNORECASE)


class Cancel(NamedTuple):
    caller: Caller
    request_id: str
    says_timeout: bool
    at: float

    @classmethod
    def read(cls, caller: Caller, params: Object, arrived_at: float) -> Self:
        says_timeout = bool(_TIMED_OUT.search(text(params.get("reason")) or ""))
        return cls(caller, canonical(params.get("requestId")), says_timeout, arrived_at)

    def names(self, session: str, request_id: str) -> bool:
        return session == self.caller.session and canonical(Raw(request_id)) == self.request_id

    def find(self, calls: Iterable[Call]) -> tuple[Call, Ticket] | None:
        """Return the call and ticket of the latest unanswered request that this cancel names, or None.

        If the cancel is a timeout, an answered request can match too, since its result came too late for the client.
        """
        matches = [
            (call, ticket)
            for call in calls
            for ticket in call.tickets
            if (not ticket.closing or (ticket.closing is Closing.DELIVERED and self._is_timeout(ticket)))
            and self.names(ticket.session, ticket.request_id)
        ]
        # A request is in two calls' records if its own call turned out to be a retry (`repeat_of`), and it moved to the
        # earlier call. The earlier call is preferred, because it has the result.
        return max(
            matches, key=lambda each: (each[1].closing is None, each[1].asked_at, not each[0].repeat_of), default=None
        )

    def closing(self, call: Call, ticket: Ticket, access: Access) -> Closing | None:
        """Return how this cancel ends the ticket (the client's request), or None if it has no effect.

        A cancel that only reports the client's timeout does not stop the operation, so it needs less proof of its
        sender: an unconfirmed token of the same user is enough. If such a cancel were ignored, the client would seem to
        be waiting still, so its retry would be taken for a deliberate second call and would run the tool again.
        """
        if self._is_timeout(ticket):
            is_renewed = access is Access.UNSURE and self.caller.user == call.user
            return Closing.TIMED_OUT if access is Access.GRANTED or is_renewed else None
        return Closing.WITHDRAWN if access is Access.GRANTED else None

    def _is_timeout(self, ticket: Ticket) -> bool:
        return self.says_timeout or ticket.client.timed_out(self.at - ticket.asked_at)
