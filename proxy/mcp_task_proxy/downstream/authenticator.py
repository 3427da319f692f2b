"""Who a request is from, and what of its headers the upstream sees."""

from hmac import compare_digest

from mcp_task_proxy.calls.live import Caller
from mcp_task_proxy.downstream import sessions
from mcp_task_proxy.settings import Route, Settings
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire.headers import Headers


class Authenticator:
    def __init__(self, settings: Settings, route: Route) -> None:
        self._tokens = [token.get_secret_value().encode() for token in settings.auth_tokens]
        self._identity_headers = settings.identity_headers
        self._configured = route.headers
        self._withheld = {"authorization"} if self._tokens else set()
        if route.headers:
            self._withheld |= {"authorization", *settings.identity_headers}

    def identify(self, received: Headers) -> tuple[Caller, Headers] | None:
        """The caller, and apart from it the headers that describe this one exchange. None without a valid token."""
        tenant = ""
        if self._tokens:
            scheme, _, tenant = received.get("authorization", "").partition(" ")
            shown = tenant.strip().encode("latin-1")
            if scheme.lower() != "bearer" or not any(compare_digest(shown, token) for token in self._tokens):
                return None
        forwarded, protocol = {}, {}
        for name, value in http_headers.end_to_end(received).items():
            if name in http_headers.PROTOCOL or name.startswith(http_headers.PARAM_PREFIX):
                protocol[name] = value
            elif name not in self._withheld:
                forwarded[name] = value
        identity = "\n".join([tenant.strip(), *(received.get(name, "") for name in self._identity_headers)])
        session_id = protocol.get(http_headers.SESSION, "")
        session = sessions.name_of(session_id) if session_id else ""
        return Caller(forwarded | self._configured, identity, tenant.strip(), session), protocol
