"""TLS to an upstream: whom the proxy trusts, and the certificate that it shows."""

import re
import ssl
from pathlib import Path

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.settings import Route

_CERTIFICATE_ALERT = re.compile(r"ALERT_(.*CERTIFICATE|UNKNOWN_CA)")


def client_context(ca_bundle: Path | None = None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_bundle)
    # Python 3.13 added this flag. It refuses an authority made by a plain `openssl req -x509`, which curl, Node and
    # earlier Pythons accept. The chain, the dates and the host name are checked without it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def upstream_context(route: Route) -> ssl.SSLContext | None:
    """Returns None for an upstream that is reached by plain HTTP."""
    if not route.url.lower().startswith("https:"):
        return None
    try:
        context = client_context(route.ca_bundle)
        if route.client_cert:
            context.load_cert_chain(route.client_cert, route.client_key, password="")
    except OSError as error:
        raise StartupError(
            f"upstreams.{route.name}: ca_bundle, client_cert or client_key is not a usable PEM file ({error})"
        ) from error
    return context


def refuses_certificate(error: BaseException | None) -> bool:
    """Whether `error` is the server's TLS alert that the proxy's certificate is missing or unacceptable."""
    return isinstance(error, ssl.SSLError) and bool(_CERTIFICATE_ALERT.search(getattr(error, "reason", None) or ""))
