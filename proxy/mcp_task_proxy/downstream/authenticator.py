"""Who a request is from, and what of its headers the upstream sees."""

from base64 import urlsafe_b64decode
from contextlib import suppress
from hmac import compare_digest

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.downstream import sessions
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.settings import Route, Settings
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import members, parse, text

HOP_PARAMETER = "mcp-task-proxy-hop"
"""In a redirect's query: the request that it continues. Among the protocol's headers it has the same name."""

_CLIENT_CLAIMS = ("client_id", "azp", "cid", "appid")
_LONGEST_SUBJECT = 256


class Authenticator:
    def __init__(self, settings: Settings, route: Route) -> None:
        self._tokens = [token.get_secret_value().encode() for token in settings.auth_tokens]
        self._identity_headers = settings.identity_headers
        self._withheld = {"authorization"} if self._tokens else set()
        if route.headers:
            self._withheld |= {"authorization", *settings.identity_headers}

    def identify(self, received: Headers, query: bytes) -> tuple[Caller, Headers] | None:
        """The caller, and apart from it the headers that describe this one exchange. None without a valid token."""
        tenant = ""
        if self._tokens:
            tenant = _bearer(received)
            if not any(compare_digest(tenant.encode("latin-1"), token) for token in self._tokens):
                return None
        forwarded, protocol = {}, {}
        for name, value in http_headers.end_to_end(received).items():
            if name in http_headers.PROTOCOL or name.startswith(http_headers.PARAM_PREFIX):
                protocol[name] = value
            elif name not in self._withheld:
                forwarded[name] = value
        if query:
            _sort_query(query.decode("latin-1"), forwarded, protocol)
        session_id = protocol.get(http_headers.SESSION, "")
        session = sessions.name_of(session_id) if session_id else ""
        identity, subject, user = self._identity(tenant, received), "", ""
        if "authorization" in forwarded and (claims := _claims(_bearer(received))):
            subject, user = self._identity(tenant, received | {"authorization": repr(claims)}), claims[1]
        return Caller(forwarded, identity, tenant, session, subject, user[:_LONGEST_SUBJECT]), protocol

    def _identity(self, tenant: str, received: Headers) -> str:
        return "\n".join([tenant, *(received.get(name, "") for name in self._identity_headers)])


def _bearer(received: Headers) -> str:
    scheme, _, token = received.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _claims(token: str) -> tuple[str, str, str] | None:
    """A JWT's issuer, subject and client. They count for nothing until the upstream has accepted the token."""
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
