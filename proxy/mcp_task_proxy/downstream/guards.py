"""Which hosts and browser origins may talk to the proxy at all."""

import re
from fnmatch import fnmatchcase
from logging import WARNING

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.wire import headers as http_headers

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?")
_PORT = re.compile(r":\d+$")


class BrowserGuard:
    """Refuses a foreign `Host` or `Origin`, as a web page's DNS rebinding would send, and adds CORS for the rest."""

    def __init__(self, app: ASGIApp, settings: Settings, log_refusal: ThrottledLog) -> None:
        self._app = app
        self._settings = settings
        self._log_refusal = log_refusal
        public_host = [_PORT.sub("", settings.public_url.split("/")[2])] if settings.public_url else []
        self._hosts = [pattern.replace("[", "[[]") for pattern in (*public_host, *settings.allowed_hosts)]
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=(http_headers.SESSION, http_headers.VERSION, "www-authenticate", "retry-after"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first_values = dict(reversed(list(scope["headers"])))
        await self._pick(first_values)(scope, receive, send)

    def _pick(self, headers: dict[bytes, bytes]) -> ASGIApp:
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if not _LOOPBACK_HOST.fullmatch(host) and not self._allows_host(host):
            return self._refuse("Host", host, "allowed_hosts")
        if b"origin" not in headers:
            return self._app
        origin = headers[b"origin"].decode("latin-1")
        if not self._allows_origin(origin.lower()):
            return self._refuse("Origin", origin, "allowed_origins")
        return self._with_cors

    def _refuse(self, header: str, value: str, setting: str) -> ASGIApp:
        self._log_refusal(WARNING, "request refused", header=header, value=value, remedy=f"add it to {setting}")
        return PlainTextResponse(f"The {header} {value!r} is not allowed. Add it to {setting}.\n", 403)

    def _allows_host(self, host: str) -> bool:
        return any(fnmatchcase(host, each) or fnmatchcase(_PORT.sub("", host), each) for each in self._hosts)

    def _allows_origin(self, origin: str) -> bool:
        scheme, _, host = origin.partition("://")
        is_loopback = scheme in ("http", "https") and _LOOPBACK_HOST.fullmatch(host)
        return bool(is_loopback) or not {origin, "*"}.isdisjoint(self._settings.allowed_origins)
