"""Connections to Redis, grouped in lanes.

A lane is a few connections for one kind of traffic, such as heartbeats or large uploads. A backlog or a timeout in
one lane does not delay another.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import TypeVar

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis

from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.store.redis_url import connection_pool, location_of

T = TypeVar("T")

TIMEOUT_SECONDS = 2.0
SLOWEST_BYTES_PER_SECOND = 1024 * 1024

_CLUSTER_ERRORS = (exceptions.ClusterError, exceptions.ClusterCrossSlotError, exceptions.AskError)
_NO_CLUSTER = "it is a Redis Cluster, which is not supported. Use a single Redis, or a primary that has replicas"


class OutOfMemory(StoreUnavailable):
    """Redis is at its `maxmemory`, and did nothing."""


class Misconfigured(StoreUnavailable):
    """Redis refused for a reason that waiting will not cure."""


class Lanes:
    """All the connections to one server."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._password: str | None = connection_pool(url, TIMEOUT_SECONDS).connection_kwargs.get("password")
        self.location = location_of(url)
        self._pools: list[ConnectionPool] = []
        self.closed = False

    def add(self, connections: int) -> "Lane":
        pool = connection_pool(self._url, TIMEOUT_SECONDS)
        self._pools.append(pool)
        return Lane(self, Redis(connection_pool=pool), connections)

    async def disconnect(self) -> None:
        """Close the idle connections. If the store has been closed, close those in use too."""
        for pool in self._pools:
            with suppress(exceptions.RedisError, OSError):
                await pool.disconnect(inuse_connections=self.closed)

    def unavailable(self, cause: str, kind: type[StoreUnavailable] = StoreUnavailable) -> StoreUnavailable:
        if self._password:  # A server that does not know the AUTH command quotes the password in its error.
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
        """Wait for one of this lane's connections, and hold it for the `with` block.

        If another command timed out during the wait, raise `StoreUnavailable` at once, so that commands do not pile up
        behind a Redis that is not answering.
        """
        queued_at = time.monotonic()
        async with self._free:
            if self._lanes.closed:
                raise StoreUnavailable(f"The store {self._lanes.location} is closed")
            if self._timed_out_at > queued_at:
                raise self._lanes.unavailable("it did not answer in time")
            yield

    async def send(self, command: Awaitable[T], size: int = 0) -> T:
        """Send a command, with no retry. Its deadline allows for `size` bytes. Call this inside `turn`."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS + size / SLOWEST_BYTES_PER_SECOND):
                return await command
        except (TimeoutError, exceptions.TimeoutError):
            self._timed_out_at = time.monotonic()
            raise self._lanes.unavailable("it did not answer in time") from None
        except _CLUSTER_ERRORS:
            raise self._lanes.unavailable(_NO_CLUSTER, Misconfigured) from None
        except (exceptions.RedisError, OSError) as error:
            if isinstance(error, exceptions.ReadOnlyError):
                # The server was demoted in a failover, and new connections will reach the new primary.
                await self._lanes.disconnect()
            # A pipeline's error begins by quoting the command, which may hold a result that must not be logged.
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
