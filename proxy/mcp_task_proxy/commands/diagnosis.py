"""Explains why an upstream could not be used, and what its operator should do about it."""

import shlex
import socket
import ssl
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from mcp_task_proxy.settings import DEFAULT_ROUTE, Route
from mcp_task_proxy.upstream.failures import HttpAnswer, NotSent, OwnCredentialRefused, UpstreamFailure
from mcp_task_proxy.upstream.forward_proxy import FROM_ENVIRONMENT, proxy_variable
from mcp_task_proxy.upstream.transport import ProxyRefused, ProxyUnreachable

_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes for a certificate made out to another name, or address


class Diagnosis(NamedTuple):
    problem: str
    remedy: str


def setting(route: Route, name: str) -> str:
    """The full name of this upstream's setting `name`, as the operator would write it, for use in advice."""
    if route.path != "/mcp":
        return f"upstreams.{route.name}.{name}"
    return "upstream_url" if name == "url" else f"upstreams.<name>.{name} (a named upstream, in place of upstream_url)"


def command_with_credential(route: Route) -> str:
    name = "" if route.name == DEFAULT_ROUTE else f" {route.name}"
    return f'check{name} --header "Authorization: Bearer $TOKEN"'


def adapt_command(route: Route) -> str:
    return f"mcp-task-proxy adapt --url {shlex.quote(route.safe_url)}"


def diagnose(failure: UpstreamFailure, route: Route) -> Diagnosis:
    if failure.answer is None:
        remedy = _forward_proxy_remedy(failure, route) or _connection_remedy(failure, route)
        if isinstance(failure, NotSent) and not route.forward_proxy and (variable := proxy_variable(route)):
            remedy += f' {variable} is set, but is not used unless you set forward_proxy = "{FROM_ENVIRONMENT}".'
        return Diagnosis(str(failure), remedy)
    if isinstance(failure, OwnCredentialRefused):
        return Diagnosis(
            f"the upstream answered HTTP {failure.answer.status} to the proxy's own credential",
            f"Correct {setting(route, 'headers')} or header_files. A value is the whole header, as in 'Bearer TOKEN'.",
        )
    return _diagnose_answer(failure.answer, route)


def _forward_proxy_remedy(failure: UpstreamFailure, route: Route) -> str | None:
    source = proxy_variable(route) if route.forward_proxy == FROM_ENVIRONMENT else "forward_proxy"
    server = urlsplit(route.safe_url).netloc
    match failure.__cause__:
        case ProxyUnreachable():
            return f"Correct the scheme, host and port in {source}."
        case ProxyRefused(status=407):
            return f"Put a valid user name and password in {source}, as in http://user:password@host:port."
        case ProxyRefused(status=status) if status < 500:
            return f"Have the forward proxy allow CONNECT to {server}."
        case ProxyRefused():
            return f"The forward proxy cannot reach {server}. Start the server, or correct {setting(route, 'url')}."
    return None


def _connection_remedy(failure: UpstreamFailure, route: Route) -> str:
    url, where = setting(route, "url"), urlsplit(route.safe_url)
    cause: BaseException = failure
    while cause.__cause__:
        cause = cause.__cause__
    match cause:
        case socket.gaierror():
            return f"The name {where.hostname} does not resolve from here. Correct the host in {url}."
        case ssl.SSLCertVerificationError() if cause.verify_code in _NAME_MISMATCHES:
            return f"Put a name that the certificate is made out to in {url}."
        case ssl.SSLCertVerificationError():
            return (
                f"If a private authority signed the certificate, give its PEM file as {setting(route, 'ca_bundle')}. "
                "If the certificate has expired, renew it."
            )
        case ssl.SSLError() | ConnectionResetError() if isinstance(failure, NotSent):
            return f"If the server does not speak TLS on this port, use http:// in {url}."
        case _ if isinstance(failure, NotSent):
            return (
                f"Nothing answers at {where.netloc}. Start the server, or correct the host and port in {url}. "
                "Inside a container, localhost is the container itself."
            )
        case TimeoutError():
            return "The server takes connections but does not answer. Look at its log."
        case _ if cause is failure:
            return "Look at the server's log."
        case _ if where.scheme == "https":
            return f"If the server wants a client certificate, set {setting(route, 'client_cert')}."
    return f"If the server speaks TLS on this port, use https:// in {url}. Otherwise look at its log."


def _diagnose_answer(answer: HttpAnswer, route: Route) -> Diagnosis:
    url, where, status = setting(route, "url"), urlsplit(route.safe_url), answer.status
    if 300 <= status < 400:
        problem = f"it redirects (HTTP {status}) to {_destination(answer, route)}"
        followed = "The proxy follows only a few 307s and 308s, within the origin."
        return Diagnosis(problem, f"{followed} If that is the MCP endpoint, put it in {url}.")
    if status == 421:
        problem = f"it does not accept the Host {where.netloc} (HTTP 421)"
        return Diagnosis(problem, f"Add that to the server's allowed hosts, or use a name that it knows in {url}.")
    if status == 429:
        return Diagnosis("it is limiting requests (HTTP 429)", "Try again later.")
    if status >= 500:
        return Diagnosis(f"it answered HTTP {status}", "The server, or a gateway before it, is failing. See its log.")
    remedy = f"Correct the path in {url}."
    if where.path.rstrip("/").endswith("/sse") or status == 405:  # an HTTP+SSE endpoint takes only GET
        remedy += f" If it speaks the old HTTP+SSE transport, run `{adapt_command(route)}` and make that the upstream."
    if where.path != "/mcp":
        remedy += f" Most servers use {where.scheme}://{where.netloc}/mcp"
    return Diagnosis(f"no MCP server answers at the path {where.path or '/'} (HTTP {status})", remedy)


def _destination(answer: HttpAnswer, route: Route) -> str:
    """Where a redirect leads. The query and the user name are left out, because either could hold a credential."""
    with suppress(KeyError, ValueError):
        target = urlsplit(urljoin(route.safe_url, answer.headers["location"]))
        return f"{target.scheme}://{target.netloc.rpartition('@')[2]}{target.path}"
    return "an address that cannot be read"
