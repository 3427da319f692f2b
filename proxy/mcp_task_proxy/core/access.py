"""Who may reach a held call. Tokens get refreshed in mid-task, so in doubt the upstream is the authority."""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from mcp_task_proxy.core.record import Call, Phase, Ticket
from mcp_task_proxy.digests import digest
from mcp_task_proxy.wire.headers import QUERY, SESSION, Headers

# These headers get a new value with each request, mostly from gateways and tracers. None is a credential.
_VOLATILE = re.compile(
    r"trace|baggage|request-(id|start)|correlation|\b(b3|via)\b|x-real-ip|x-envoy-|queue-start"
    r"|^forwarded$|forwarded-(for|host|port|proto|scheme|server)|^cf-(?!access-)|^idempotency-key$"
    rf"|^{SESSION}$"
)
_NAMES_A_USER = re.compile(r"user|email|tenant|principal")
_DOUBT_SECONDS = 30
_TRIES = 3
"""One of the upstream's workers may not know a task, so "no such task" is asked again."""


class Caller(Struct, frozen=True):
    """Who sent a request. It holds credentials, so it is never stored, and prints as nothing."""

    headers: Headers
    """The client's headers, as the upstream is to see them."""
    identity: str = ""
    """The values of the identity headers."""
    tenant: str = ""
    """The caller's name under `callers`, or the proxy's own token that was shown."""
    session: str = ""
    """A digest of the session id."""
    subject: str = ""
    """For a JWT: `identity` with the token's issuer, subject and client in its place, which survives a renewal."""
    user: str = ""
    """The subject that the JWT claims. The proxy does not verify it."""
    name: str = ""
    max_held_calls: int | None = None
    allows_upstream: bool = True
    allows_tool: Callable[[str], bool] | None = None
    """None if the caller may use every tool."""

    def may_call(self, tool: str) -> bool:
        return self.allows_tool is None or self.allows_tool(tool)

    @property
    def credentials(self) -> str:
        """Everything in the request that may make the upstream show this caller other tools than another."""
        return self.identity + self.headers[QUERY] if QUERY in self.headers else self.identity

    def __repr__(self) -> str:
        return "Caller()"


class Access(Enum):
    GRANTED = auto()
    DENIED = auto()
    UNSURE = auto()
    """The request may well be from the same caller, but nothing confirms that now."""


class Finding(Enum):
    """What the upstream said to a request that was made with a newcomer's credentials."""

    ACCEPTED = auto()
    FORBIDDEN = auto()
    """The upstream refused the credentials, or shows the task only to the call's own."""
    NO_SUCH_TASK = auto()
    NO_ANSWER = auto()


class Inquiry(NamedTuple):
    """What to ask the upstream, with a newcomer's credentials, where the record cannot tell who the newcomer is."""

    about_task: bool
    """Whether to ask for the call's task. If not, any request that the upstream accepts will do."""
    by_headers: Access = Access.UNSURE
    last_try: bool = False
    passes_challenge: bool = True
    """Whether the upstream's 401 goes to the newcomer, so that it renews its token."""

    @property
    def tries(self) -> int:
        return 1 if self.by_headers is Access.GRANTED else _TRIES

    def verdict(self, finding: Finding) -> Access:
        if finding is Finding.ACCEPTED:
            return Access.GRANTED
        if not self.about_task:
            return Access.UNSURE
        if finding is Finding.FORBIDDEN:
            return Access.DENIED
        if self.by_headers is Access.GRANTED:
            return Access.GRANTED
        is_final = finding is Finding.NO_SUCH_TASK and (self.last_try or self.by_headers is Access.DENIED)
        return Access.DENIED if is_final else Access.UNSURE


def decide(
    call: Call, caller: Caller, proof: Ticket | None, in_use: Caller | None, own_headers: Headers, *, last_try: bool
) -> Access | Inquiry:
    """Whether the caller may reach the call, or what to ask the upstream. `own_headers` are the proxy's for it."""
    if (verdict := by_record(call, caller, proof, in_use)) is not Access.UNSURE:
        return verdict
    # Store format 1 counted the configured headers among the caller's.
    by_headers = _by_headers(call, caller.headers | own_headers if call.format == 1 else caller.headers)
    is_own = bool(_own_tickets(call, caller, proof))
    # A token may expire in a queue, while a person thinks, or while a legacy upstream works on a call. The
    # session or the ticket's secret is then the credential, unless the headers or the token name another user.
    is_same_user = by_headers is not Access.DENIED and caller.user == call.user
    in_upstreams_session = call.relayed and not call.task_id and bool(caller.session)
    if is_own and is_same_user and (call.phase in (Phase.QUEUED, Phase.ASKING) or in_upstreams_session):
        return Inquiry(about_task=False, passes_challenge=call.relayed)
    # A legacy upstream is asked within the call's session, so its answer says nothing of a caller from another one.
    is_foreign_session = call.relayed and not is_own and (by_headers is not Access.UNSURE or not caller.subject)
    if not call.task_id or is_foreign_session:
        return Access.UNSURE if is_own else by_headers
    return Inquiry(about_task=True, by_headers=by_headers, last_try=last_try)


def is_last_try(call: Call, now: float) -> bool:
    """Whether "no such task" is final. Once the upstream has forgotten an idle call's task, no token will find it."""
    return call.phase in (Phase.PARKED, Phase.FINISHED) and now > call.since + _DOUBT_SECONDS


def may_be_confirmed_later(call: Call) -> bool:
    """Whether a caller whom the upstream cannot confirm now should try again, since there is or will be a task."""
    return not call.outcome or (call.awaited and bool(call.task_id))


def fingerprint(call: Call, secret: str) -> str:
    """Digest a secret with the call's id as the key, so that the records of one caller cannot be linked."""
    return digest(call.id.encode(), secret) if secret else ""


def context(call: Call, headers: Headers) -> str:
    """A digest of the headers that stay the same from one request of a caller to the next."""
    return fingerprint(call, repr([item for item in sorted(headers.items()) if not _VOLATILE.search(item[0])]))


def principal(call: Call, headers: Headers) -> str:
    return fingerprint(call, repr([item for item in sorted(headers.items()) if _NAMES_A_USER.search(item[0])]))


def _own_tickets(call: Call, caller: Caller, proof: Ticket | None) -> list[Ticket]:
    """The tickets of the caller's session. With no session, only `proof` counts: the ticket whose secret it showed."""
    proven = proof.id if proof else None
    return [each for each in call.tickets if each.session == caller.session and (each.session or each.id == proven)]


def by_record(call: Call, caller: Caller, proof: Ticket | None, in_use: Caller | None) -> Access:
    """What the record alone can say. `in_use` has the credentials that the call is being polled with."""
    if fingerprint(call, caller.tenant) != call.tenant:
        return Access.DENIED
    identity, own = fingerprint(call, caller.identity), _own_tickets(call, caller, proof)
    if any(ticket.identity == identity or (in_use and in_use.identity == caller.identity) for ticket in own):
        return Access.GRANTED
    subject = fingerprint(call, caller.subject)
    alike = any(each.identity == identity or (subject and each.subject == subject) for each in call.tickets)
    return Access.UNSURE if own or alike else Access.DENIED


def _by_headers(call: Call, headers: Headers) -> Access:
    """What the headers alone can say. If they are all the same, not even the upstream could tell two callers apart."""
    if context(call, headers) == call.context:
        return Access.GRANTED
    return Access.DENIED if call.principal and principal(call, headers) != call.principal else Access.UNSURE
