"""Who may use the dashboard, and what a browser may do with its pages.

The token travels in the URL's fragment, which a browser sends to no server and puts in no referrer. The page
returns it in a header. There is no cookie, so a request that another site makes the browser send lacks the token.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, no string can become markup, even through a mistake in the page's own script.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


def problem(status: int, message: str) -> Response:
    return JSONResponse({"message": message}, status)


class BrowserGuard:
    """Refuses the `Host` of a DNS rebinding and the `Origin` of another site, and sets the security headers."""

    def __init__(self, app: ASGIApp, allowed_hosts: Sequence[str]) -> None:
        self._app = app
        self._allowed_hosts = ("localhost", *allowed_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_secured(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(Headers(scope=scope)) or self._app)(scope, receive, send_secured)

    def _refusal(self, headers: Headers) -> Response | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._allows(host):
            return problem(403, f"The Host {host!r} is not allowed. Add it to allowed_hosts.")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return problem(403, f"The Origin {origin!r} is not the dashboard's own.")
        return None

    def _allows(self, host: str) -> bool:
        name = ""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            ip_address(name)
        except ValueError:
            return any(fnmatchcase(name, each) or fnmatchcase(host, each) for each in self._allowed_hosts)
        return True  # DNS rebinding needs a name, so any IP address is safe.


class TokenGuard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._expected = f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not compare_digest(Headers(scope=scope).get("authorization", "").encode(), self._expected):
            app = problem(401, "Open the URL that `mcp-task-proxy dashboard` printed. It is new at each start.")
            app.headers["www-authenticate"] = "Bearer"
        await app(scope, receive, send)
