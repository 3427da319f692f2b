"""Connections to Redis, in lanes: traffic and timeouts in one lane do not touch another."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import TypeVar
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from mcp_task_proxy.errors import StartupError, StoreUnavailable

T = TypeVar("T")

TIMEOUT_SECONDS = 2.0
SLOWEST_BYTES_PER_SECOND = 1024 * 1024


class OutOfMemory(StoreUnavailable):
    """Redis is at its `maxmemory`, and did nothing."""


class Misconfigured(StoreUnavailable):
    """Redis refused for a reason that waiting will not cure."""


class Lanes:
    """All the connections to one server."""

    def __init__(self, url: str) -> None:
        self._url = url
        pool, self.location = _pool_for(url)
        self._password: str | None = pool.connection_kwargs.get("password")
        self._pools: list[ConnectionPool] = []
        self.closed = False

    def add(self, connections: int) -> "Lane":
        pool, _ = _pool_for(self._url)
        self._pools.append(pool)
        return Lane(self, Redis(connection_pool=pool), connections)

    async def disconnect(self) -> None:
        """Drop the idle connections, or all of them once closed."""
        for pool in self._pools:
            with suppress(exceptions.RedisError, OSError):
                await pool.disconnect(inuse_connections=self.closed)

    def unavailable(self, cause: str, kind: type[StoreUnavailable] = StoreUnavailable) -> StoreUnavailable:
        if self._password:  # a server that does not know AUTH quotes its arguments back
            cause = cause.replace(f"'{self._password}'", "'***'")
        return kind(f"The store {self.location} is unavailable: {cause.rstrip('.')}")


class Lane:
    def __init__(self, lanes: Lanes, redis: Redis, connections: int) -> None:
        self.redis = redis
        self.script = cache(redis.register_script)
        self._lanes = lanes
        self._free = asyncio.Semaphore(connections)
        self._timed_out_at = float("-inf")

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait for a connection. The wait is not timed, but fails when a call ahead times out."""
        queued_at = time.monotonic()
        async with self._free:
            if self._lanes.closed:
                raise StoreUnavailable(f"The store {self._lanes.location} is closed")
            if self._timed_out_at > queued_at:
                raise self._lanes.unavailable("it did not answer in time")
            yield

    async def send(self, command: Awaitable[T], size: int = 0) -> T:
        """Send a command once, during a `turn`, with the time that `size` bytes need."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS + size / SLOWEST_BYTES_PER_SECOND):
                return await command
        except (TimeoutError, exceptions.TimeoutError):
            self._timed_out_at = time.monotonic()
            raise self._lanes.unavailable("it did not answer in time") from None
        except (exceptions.RedisError, OSError) as error:
            if isinstance(error, exceptions.ReadOnlyError):  # a failover: the address now leads to another server
                await self._lanes.disconnect()
            # A pipeline's error begins by quoting the command, which holds a value.
            cause = str(error).rpartition("of pipeline caused error: ")[2]
            raise self._lanes.unavailable(cause, _kind_of(error)) from None


def _kind_of(error: Exception) -> type[StoreUnavailable]:
    if isinstance(error, exceptions.OutOfMemoryError):
        return OutOfMemory
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        return Misconfigured
    if type(error) is exceptions.ResponseError and not str(error).startswith(("BUSY", "MISCONF", "NOREPLICAS")):
        return Misconfigured
    return StoreUnavailable


def _pool_for(url: str) -> tuple[ConnectionPool, str]:
    """Connections that never retry, and where they lead, without the credentials."""
    try:
        parts = urlsplit(url)
        if not parts.hostname or not re.fullmatch(r"/?\d*", parts.path) or "@" in parts.fragment:
            raise ValueError
        pool = ConnectionPool.from_url(
            url,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,  # each call has a deadline that fits its size
            socket_connect_timeout=TIMEOUT_SECONDS,
        )
        pool.connection_class(**pool.connection_kwargs)  # rejects unknown options; connects to nothing
    except (ValueError, TypeError, exceptions.RedisError):
        raise StartupError(
            "store_url must be redis[s]://[user:password@]host[:port][/database], with the password"
            " percent-encoded, and only redis-py's connection options after a ?"
        ) from None
    return pool, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
