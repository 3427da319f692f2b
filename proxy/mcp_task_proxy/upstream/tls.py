"""TLS to an upstream: whom the proxy trusts, and the certificate that it shows."""

import re
import ssl
from functools import cache
from pathlib import Path

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.settings import Route

_CERTIFICATE_ALERT = re.compile(r"ALERT_(.*CERTIFICATE|UNKNOWN_CA)")


class TlsContexts:
    """Makes the TLS contexts for upstreams. A new instance is made each time that the settings are read.

    Loading the system's authorities takes tens of milliseconds, so upstreams with the same files share one context.
    """

    def __init__(self) -> None:
        self._load = cache(_load)

    def for_upstream(self, route: Route) -> ssl.SSLContext | None:
        """Returns None for an upstream that is reached by plain HTTP."""
        if not route.url.lower().startswith("https:"):
            return None
        try:
            return self._load(route.ca_bundle, route.client_cert, route.client_key)
        except OSError as error:
            raise StartupError(
                f"upstreams.{route.name}: ca_bundle, client_cert or client_key is not a usable PEM file ({error})"
            ) from error

    def for_forward_proxy(self) -> ssl.SSLContext:
        return self._load(None, None, None)


def _load(ca_bundle: Path | None, client_cert: Path | None, client_key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_bundle)
    # Turn off the strict checks that Python 3.13 turned on. They refuse a certificate authority made by a plain
    # `openssl req -x509`, which curl, Node and earlier Pythons accept. The chain, the dates and the host name are still
    # checked.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if client_cert:
        context.load_cert_chain(client_cert, client_key, password="")
    return context


def refuses_certificate(error: BaseException | None) -> bool:
    """Whether `error` is the server's TLS alert that the proxy's certificate is missing or unacceptable."""
    return isinstance(error, ssl.SSLError) and bool(_CERTIFICATE_ALERT.search(getattr(error, "reason", None) or ""))
