"""Who may reach a held call. Tokens get refreshed in mid-task, so in doubt the upstream is the authority."""

import re
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct

from mcp_task_proxy.core.record import Call, Ticket
from mcp_task_proxy.digests import digest
from mcp_task_proxy.wire.headers import QUERY, SESSION, Headers

# Gateways and tracers give these a new value with each request. None is a credential.
_VOLATILE = re.compile(
    r"trace|baggage|request-(id|start)|correlation|\b(b3|via)\b|x-real-ip|x-envoy-|queue-start"
    r"|^forwarded$|forwarded-(for|host|port|proto|scheme|server)|^cf-(?!access-)"
    rf"|^{SESSION}$"
)
_NAMES_A_USER = re.compile(r"user|email|tenant|principal")


class Caller(Struct, frozen=True):
    """Who sent a request. It holds credentials, so it is never stored, and prints as nothing."""

    headers: Headers
    """The client's, as the upstream is to see them."""
    identity: str = ""
    """The values of the identity headers."""
    tenant: str = ""
    """Its name under `callers`, or the proxy's own token that was shown."""
    session: str = ""
    """A digest of the session id."""
    subject: str = ""
    """If it sent a JWT: `identity`, with the issuer, subject and client in the token's place."""
    user: str = ""
    """That subject alone. Nothing has checked it."""
    name: str = ""
    max_held_calls: int | None = None
    allows_upstream: bool = True
    allows_tool: Callable[[str], bool] | None = None
    """None if it may use them all."""

    def may_call(self, tool: str) -> bool:
        return self.allows_tool is None or self.allows_tool(tool)

    @property
    def credentials(self) -> str:
        """All that may make the upstream show it other tools than another caller."""
        return self.identity + self.headers[QUERY] if QUERY in self.headers else self.identity

    def __repr__(self) -> str:
        return "Caller()"


class Access(Enum):
    GRANTED = auto()
    DENIED = auto()
    UNSURE = auto()
    """It may well be the same caller, but nothing says so now."""


def fingerprint(call: Call, secret: str) -> str:
    """A digest under the call's own key, so that no two records show the same one."""
    return digest(call.id.encode(), secret) if secret else ""


def context(call: Call, headers: Headers) -> str:
    return fingerprint(call, repr([item for item in sorted(headers.items()) if not _VOLATILE.search(item[0])]))


def principal(call: Call, headers: Headers) -> str:
    return fingerprint(call, repr([item for item in sorted(headers.items()) if _NAMES_A_USER.search(item[0])]))


def own_tickets(call: Call, caller: Caller, proof: Ticket | None) -> list[Ticket]:
    """`proof` is a ticket whose secret the caller showed. It stands in for a session where there is none."""
    proven = proof.id if proof else None
    return [each for each in call.tickets if each.session == caller.session and (each.session or each.id == proven)]


def by_record(call: Call, caller: Caller, proof: Ticket | None, in_use: Caller | None) -> Access:
    """What the record alone can say. `in_use` has the credentials that the call is being polled with."""
    if fingerprint(call, caller.tenant) != call.tenant:
        return Access.DENIED
    identity, own = fingerprint(call, caller.identity), own_tickets(call, caller, proof)
    if any(ticket.identity == identity or (in_use and in_use.identity == caller.identity) for ticket in own):
        return Access.GRANTED
    subject = fingerprint(call, caller.subject)
    alike = any(each.identity == identity or (subject and each.subject == subject) for each in call.tickets)
    return Access.UNSURE if own or alike else Access.DENIED


def by_headers(call: Call, headers: Headers) -> Access:
    """For when the upstream cannot vouch. Shown the very same headers, it could not tell two callers apart."""
    if context(call, headers) == call.context:
        return Access.GRANTED
    return Access.DENIED if call.principal and principal(call, headers) != call.principal else Access.UNSURE
