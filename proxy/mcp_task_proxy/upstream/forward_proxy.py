"""Which forward proxy, if any, leads to an upstream."""

import os
from base64 import b64encode
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib import request as urllib_request

import httpx

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.settings import Route
from mcp_task_proxy.wire.headers import Headers

FROM_ENVIRONMENT = "env"


def forward_proxy(route: Route) -> httpx.URL | None:
    """The forward proxy's URL, or None to connect directly. It may hold a password, so it must not be logged."""
    given = route.forward_proxy
    if given == FROM_ENVIRONMENT:
        name = proxy_variable(route)
        given = name and os.environ[name].strip()
    if not given:
        return None
    with suppress(httpx.InvalidURL):
        url = httpx.URL(given if "://" in given else f"http://{given}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    source = proxy_variable(route) if route.forward_proxy == FROM_ENVIRONMENT else "forward_proxy"
    raise StartupError(f"{source} should be a URL like http://[user:password@]host:port; SOCKS is not supported")


def proxy_variable(route: Route) -> str | None:
    """The environment variable that names a proxy for this upstream, unless `NO_PROXY` exempts it."""
    url, proxies = httpx.URL(route.url), urllib_request.getproxies_environment()
    if url.scheme not in proxies or _is_exempt(url, proxies.get("no", "")):
        return None
    wanted = f"{url.scheme}_proxy"
    return next(name for name, value in os.environ.items() if name.lower() == wanted and value == proxies[url.scheme])


def _is_exempt(url: httpx.URL, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):  # urllib matches names in NO_PROXY, but not networks such as 10.0.0.0/8.
            if ip_address(url.host) in ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib_request.proxy_bypass_environment(url.netloc.decode(), {"no": no_proxy}))  # type: ignore[attr-defined]


def authorization(proxy: httpx.URL) -> Headers:
    if not proxy.userinfo:
        return {}
    return {"proxy-authorization": "Basic " + b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()}
