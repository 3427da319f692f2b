"""Who may wait on, resume or cancel a call that the proxy has stored.

A client may renew its token while its task runs. So where the call's record cannot tell whether a request is from the
same caller, the proxy asks the upstream for the task with the new token.
"""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from mcp_task_proxy.core.record import Call, Outcome, Phase, Ticket
from mcp_task_proxy.digests import digest
from mcp_task_proxy.wire.headers import QUERY, SESSION, Headers

# Gateways and tracers give most of these headers a new value with each request, so they are ignored when two requests
# are compared to see whether one caller sent both. None is a credential.
_VOLATILE = re.compile(
    r"trace|baggage|request-(id|start)|correlation|\b(b3|via)\b|x-real-ip|x-envoy-|queue-start"
    r"|^forwarded$|forwarded-(for|host|port|proto|scheme|server)|^cf-(?!access-)"
    rf"|^{SESSION}$"
)
_NAMES_A_USER = re.compile(r"user|email|tenant|principal")
_DOUBT_SECONDS = 30
_TRIES = 3
"""How often an access check asks for a task that is not found, since only some upstream workers may know the task."""


class Caller(Struct, frozen=True):
    """Who sent a request. It holds credentials, so it is never stored, and its `repr` shows no fields."""

    headers: Headers
    """The client's headers, as the upstream is to see them."""
    identity: str = ""
    """The caller's credentials: `tenant` joined with the values of its `identity_headers`, such as `Authorization`."""
    tenant: str = ""
    """The caller's name in the setting `callers`, or else the token with which it authenticated to the proxy itself."""
    session: str = ""
    """A digest of the session id."""
    subject: str = ""
    """Like `identity`, but with a JWT's issuer, subject and client in place of the JWT, so it survives a renewal."""
    user: str = ""
    """The subject that the JWT claims. The proxy does not verify it."""
    name: str = ""
    max_held_calls: int | None = None
    allows_upstream: bool = True
    allows_tool: Callable[[str], bool] | None = None
    """None if the caller may use every tool."""

    key: str = ""
    """The request's `Idempotency-Key`. It is not in `headers`, since polls reuse those and must not carry it."""

    def may_call(self, tool: str) -> bool:
        return self.allows_tool is None or self.allows_tool(tool)

    @property
    def credentials(self) -> str:
        """The identity headers and the query: the parts of a request that may change which tools it is shown."""
        return self.identity + self.headers[QUERY] if QUERY in self.headers else self.identity

    def __repr__(self) -> str:
        return "Caller()"


class Access(Enum):
    GRANTED = auto()
    DENIED = auto()
    UNSURE = auto()
    """The request may be from the caller who made the call, but nothing confirms that now."""


class Finding(Enum):
    """What the upstream answered when the proxy tried the credentials of a caller who wants to reach a call."""

    ACCEPTED = auto()
    FORBIDDEN = auto()
    """The upstream refused these credentials, or shows the task only to the credentials that made the call."""
    NO_SUCH_TASK = auto()
    NO_ANSWER = auto()


class Inquiry(NamedTuple):
    """What to ask the upstream, with a caller's credentials, to find out whether that caller may reach a call."""

    about_task: bool
    """Whether to ask for the call's task. If False, it is enough that the upstream accepts the credentials at all."""
    by_headers: Access = Access.UNSURE
    last_try: bool = False
    passes_challenge: bool = True
    """Whether a 401 from the upstream is passed on to the caller, so that it renews its token."""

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
    """Decide whether the caller may resume, answer, cancel or join the call.

    If the call's record cannot tell, the result is an `Inquiry`: a question for the upstream, whose answer settles it.
    On a `last_try`, the answer "no such task" is final.

    `proof` is the ticket (an earlier request on the call) whose secret id the caller showed. `in_use` is the caller
    whose credentials poll the call. `own_headers` are those that the proxy is configured to send to this upstream.
    """
    if (verdict := by_record(call, caller, proof, in_use)) is not Access.UNSURE:
        return verdict
    # A record of store format 1 has a digest of the caller's headers together with the proxy's own. So the proxy's are
    # added here too, to make the digests comparable.
    by_headers = _by_headers(call, caller.headers | own_headers if call.format == 1 else caller.headers)
    is_own = bool(_own_tickets(call, caller, proof))
    # A renewed token is normally checked by asking the upstream for the call's task with it. But there may be no task:
    # the call has not started, waits for a person's answer, or runs without one at a legacy upstream. A caller that has
    # the call's session or secret ticket id then needs only a token that the upstream accepts, and that names no other
    # user.
    has_not_started = call.phase in (Phase.QUEUED, Phase.ASKING) or call.outcome is Outcome.NOT_STARTED
    is_same_user = by_headers is not Access.DENIED and caller.user == call.user
    in_upstreams_session = call.relayed and not call.task_id and bool(caller.session)
    if is_own and is_same_user and (has_not_started or in_upstreams_session):
        return Inquiry(about_task=False, passes_challenge=call.relayed)
    # The proxy would ask a legacy upstream for the task within the session that made the call. Getting the task would
    # therefore prove nothing about a caller from another session.
    is_foreign_session = call.relayed and not is_own and (by_headers is not Access.UNSURE or not caller.subject)
    if not call.task_id or is_foreign_session:
        return Access.UNSURE if is_own else by_headers
    return Inquiry(about_task=True, by_headers=by_headers, last_try=last_try)


def is_last_try(call: Call, now: float) -> bool:
    """Whether a caller is denied for good if the upstream answers "no such task" to its token.

    That is so once the call has been finished, or parked (not polled, for lack of credentials), for a while. The
    upstream has then probably forgotten the task, and no token will find it.
    """
    return call.phase in (Phase.PARKED, Phase.FINISHED) and now > call.since + _DOUBT_SECONDS


def may_be_confirmed_later(call: Call) -> bool:
    """Whether a caller who cannot be confirmed now as the call's owner should be told to try again.

    A later try can work only if the call has a task to ask the upstream about, or may still get one.
    """
    return not call.outcome or (call.awaited and bool(call.task_id))


def fingerprint(call: Call, secret: str) -> str:
    """Digest a secret with the call's id as the key, so that a reader of the store cannot match one caller's calls."""
    return digest(call.id.encode(), secret) if secret else ""


def context(call: Call, headers: Headers) -> str:
    """A digest of the headers that stay the same from one request of a caller to the next."""
    return fingerprint(call, repr([item for item in sorted(headers.items()) if not _VOLATILE.search(item[0])]))


def principal(call: Call, headers: Headers) -> str:
    return fingerprint(call, repr([item for item in sorted(headers.items()) if _NAMES_A_USER.search(item[0])]))


def claimed_user(caller: Caller) -> str:
    """The caller's stated identity, from only what stays the same when its token, session or `User-Agent` changes."""
    names = [item for item in sorted(caller.headers.items()) if _NAMES_A_USER.search(item[0])]
    return repr((caller.tenant, caller.subject, [item for item in names if item[0] != "user-agent"]))


def _own_tickets(call: Call, caller: Caller, proof: Ticket | None) -> list[Ticket]:
    """The call's tickets (client requests) that came from the caller's session.

    For a caller with no session, only `proof` counts: the ticket whose secret id it showed.
    """
    proven = proof.id if proof else None
    return [each for each in call.tickets if each.session == caller.session and (each.session or each.id == proven)]


def by_record(call: Call, caller: Caller, proof: Ticket | None, in_use: Caller | None) -> Access:
    """Decide the caller's access from the call's record alone, or return UNSURE if that is not enough.

    `proof` is the ticket (an earlier request on the call) whose secret id the caller showed. `in_use` is the caller
    whose credentials poll the call.
    """
    if fingerprint(call, caller.tenant) != call.tenant:
        return Access.DENIED
    identity, own = fingerprint(call, caller.identity), _own_tickets(call, caller, proof)
    if any(ticket.identity == identity or (in_use and in_use.identity == caller.identity) for ticket in own):
        return Access.GRANTED
    subject = fingerprint(call, caller.subject)
    alike = any(each.identity == identity or (subject and each.subject == subject) for each in call.tickets)
    return Access.UNSURE if own or alike else Access.DENIED


def _by_headers(call: Call, headers: Headers) -> Access:
    """Decide access by comparing these headers with those that the call was made with.

    The same headers are granted access, since even the upstream could not tell the two callers apart. Headers that name
    another user are denied it.
    """
    if context(call, headers) == call.context:
        return Access.GRANTED
    return Access.DENIED if call.principal and principal(call, headers) != call.principal else Access.UNSURE
