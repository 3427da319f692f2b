"""Identifies the caller of a request, and decides which of the request's headers go to the upstream."""

from base64 import urlsafe_b64decode
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple, Self

from pydantic import SecretStr

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.downstream import sessions
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.settings import CallerSettings, Route, Settings
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import members, parse, text

HOP_PARAMETER = "mcp-task-proxy-hop"
"""The query parameter that marks a request as the continuation of a running call.

Before a gateway times a request out, the proxy may answer it with a 307 to the same URL plus this parameter. The value
names the call and the original request, so the redirected request waits for that call and does not run the tool again.
"""

_CLIENT_CLAIMS = ("client_id", "azp", "cid", "appid")
_LONGEST_SUBJECT = 256


class _Holder(NamedTuple):
    tenant: str = ""
    name: str = ""


_ANYONE = _Holder()


class Keyring:
    """Finds the holder of a token. Tokens are looked up by digest, so that the time taken reveals nothing of them."""

    def __init__(self, settings: Settings) -> None:
        holders = {token: _Holder(token) for token in map(SecretStr.get_secret_value, settings.auth_tokens)}
        for name, caller in settings.callers.items():
            # `_Holder`'s first field, the tenant, keeps different holders' calls and sessions apart. For `auth_tokens`
            # it is the token itself. A named caller's is "caller NAME", which can equal no token, as it has a space.
            holders |= dict.fromkeys(caller.all_tokens(), _Holder(f"caller {name}", name))
        self._holders = {_key(token): holder for token, holder in holders.items()}

    def holder(self, received: Headers) -> _Holder | None:
        return self._holders.get(_key(_bearer(received))) if self._holders else _ANYONE


class _Grant(NamedTuple):
    """What a caller may do on one route."""

    max_held_calls: int | None = None
    allows_upstream: bool = True
    allows_tool: Callable[[str], bool] | None = None

    @classmethod
    def of(cls, caller: CallerSettings, route: Route) -> Self:
        def allows_tool(tool: str) -> bool:
            # A job is a server's start, status and result tools, shown to clients as one tool under a new name, and
            # permissions use that name. A legacy upstream's tool list still has the start tool's own name when it is
            # filtered, so translate that to the job's name.
            return caller.allows_tool(route.name, route.job_started_by(tool) or tool)

        is_narrowed = not caller.allows_every_tool(route.name)
        return cls(caller.max_held_calls, caller.allows_upstream(route.name), allows_tool if is_narrowed else None)


_NOTHING = _Grant(allows_upstream=False)


class Authenticator:
    def __init__(self, settings: Settings, route: Route, keyring: Keyring) -> None:
        self.configure(settings, route, keyring)

    def configure(self, settings: Settings, route: Route, keyring: Keyring, *, keeps_grants: bool = False) -> None:
        """Apply new settings.

        `keeps_grants` is for an upstream that a reload has removed while it still has calls. The new settings cannot
        allow anyone to use it, so its callers keep what the old ones allowed.
        """
        self._keyring = keyring
        if not keeps_grants:
            self._grants = {"": _Grant()} | {name: _Grant.of(each, route) for name, each in settings.callers.items()}
        self._identity_headers = settings.identity_headers
        self._withheld = {"authorization"} if settings.requires_token else set()
        if route.headers:
            self._withheld |= {"authorization", *settings.identity_headers}

    def identify(self, received: Headers, query: bytes) -> tuple[Caller, Headers] | None:
        """Identify a request's caller, and return it with the request's protocol headers, such as `Accept` and MCP's.

        The other headers that may go upstream are in the `Caller`. Returns None if the proxy requires a token, and the
        request has no valid one.
        """
        if (holder := self._keyring.holder(received)) is None:
            return None
        tenant = holder.tenant
        # A named caller has one identity whichever of its tokens it shows, so its name stands in for the token.
        if holder.name:
            received = received | {"authorization": tenant}
        forwarded, protocol = {}, {}
        one_hop = http_headers.one_hop(received)
        for name, value in received.items():
            if name in one_hop:
                continue
            if name in http_headers.PROTOCOL or name.startswith(http_headers.PARAM_PREFIX):
                protocol[name] = value
            elif name not in self._withheld:
                forwarded[name] = value
        if key := forwarded.pop(http_headers.IDEMPOTENCY_KEY, ""):
            protocol[http_headers.IDEMPOTENCY_KEY] = key
        if query:
            _sort_query(query.decode("latin-1"), forwarded, protocol)
        session_id = protocol.get(http_headers.SESSION, "")
        session = sessions.name_of(session_id) if session_id else ""
        identity, subject, user = self._identity(tenant, received), "", ""
        if "authorization" in forwarded and (claims := _claims(_bearer(received))):
            subject, user = self._identity(tenant, received | {"authorization": repr(claims)}), claims[1]
        quota, allows_upstream, allows_tool = self._grants.get(holder.name, _NOTHING)
        return Caller(
            forwarded,
            identity,
            tenant,
            session,
            subject,
            user[:_LONGEST_SUBJECT],
            name=holder.name,
            max_held_calls=quota,
            allows_upstream=allows_upstream,
            allows_tool=allows_tool,
            key=key,
        ), protocol

    def _identity(self, tenant: str, received: Headers) -> str:
        return "\n".join([tenant] + [received.get(name, "") for name in self._identity_headers])


def _key(token: str) -> bytes:
    return sha256(token.encode("latin-1")).digest()


def _bearer(received: Headers) -> str:
    scheme, _, token = received.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _claims(token: str) -> tuple[str, str, str] | None:
    """A JWT's issuer, subject and client, or None if the token is not a JWT with a subject.

    The signature is not checked, so these claims can be trusted only once the upstream has accepted the token.
    """
    with suppress(ValueError, Malformed):
        _, payload, _ = token.split(".")
        claims = members(parse(urlsafe_b64decode(payload + "==")))
        if subject := text(claims.get("sub")):
            client = next(filter(None, (text(claims.get(name)) for name in _CLIENT_CLAIMS)), "")
            return text(claims.get("iss")) or "", subject, client
    return None


def _sort_query(query: str, forwarded: Headers, protocol: Headers) -> None:
    own = []
    for pair in query.split("&"):
        name, _, value = pair.partition("=")
        if name == HOP_PARAMETER:
            protocol[HOP_PARAMETER] = value
        else:
            own.append(pair)
    if any(own):
        forwarded[http_headers.QUERY] = "&".join(own)
