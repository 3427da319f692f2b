"""Reading a `redis://` or `rediss://` URL. No message here quotes a value, since it may be a password."""

import re
from urllib.parse import parse_qsl, urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from mcp_task_proxy.errors import StartupError

_FORM = "store_url must be redis[s]://[user:password@]host[:port][/database], with the password percent-encoded"
_PLAIN_OPTIONS = re.compile(
    r"db|username|password|client_name|lib_name|lib_version|protocol|health_check_interval|retry_on_timeout|ssl_\w+"
    r"|socket_(timeout|connect_timeout|keepalive|read_size|type)|encoding|encoding_errors|max_connections"
    r"|legacy_responses"
)
"""The redis-py options that `store_url` may have.

The others take Python objects, which a URL cannot express. `decode_responses` is refused separately.
"""


def connection_pool(url: str, connect_seconds: float) -> ConnectionPool:
    """Return a pool of connections that never retry a command. Raises `StartupError` if the URL is not usable."""
    try:
        _check(url)
        pool = ConnectionPool.from_url(
            url,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,  # The caller gives each command a deadline that fits its size.
            socket_connect_timeout=connect_seconds,
        )
        pool.connection_class(**pool.connection_kwargs)  # This rejects bad options without connecting.
    except (ValueError, TypeError, exceptions.RedisError):
        raise StartupError(f"{_FORM}, and only redis-py's connection options after a ?") from None
    # Override two options that the URL may set: scripts must be sent as UTF-8, and `Lane` limits the connections.
    pool.connection_kwargs["encoding"], pool.max_connections = "utf-8", 2**31
    return pool


def location_of(url: str) -> str:
    """The URL without its credentials and options, for logs and messages."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _check(url: str) -> None:
    parts = urlsplit(url)
    # A password with a bare /, ? or # ends the host early, and leaves its @ in a later part of the URL.
    if not parts.hostname or not re.fullmatch(r"/?\d*", parts.path) or "@" in parts.fragment:
        raise ValueError
    options = [name for name, _ in parse_qsl(parts.query)]
    if "decode_responses" in options:
        raise StartupError("store_url must be given without decode_responses, since the proxy stores bytes, not text")
    if not all(map(_PLAIN_OPTIONS.fullmatch, options)):
        raise ValueError
