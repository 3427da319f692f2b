"""Uploads and downloads large values in parts, so that neither Redis nor this process stalls copying one whole."""

import io
import math
import secrets

import msgspec

from mcp_task_proxy.store.redis_lanes import Lane
from mcp_task_proxy.store.redis_scripts import PREFIX, UPLOAD_SECONDS

PART_BYTES = 2 * 1024 * 1024 - 1024
"""A part is just under 2 MiB, so that with Redis's header it still fits a 2 MiB block of Redis's memory allocator."""


class Upload(msgspec.Struct):
    name: str
    size: int
    count: int

    @classmethod
    def of(cls, value: bytes) -> "Upload":
        return cls(secrets.token_hex(8), len(value), math.ceil(len(value) / PART_BYTES))

    @property
    def key(self) -> str:
        return f"{PREFIX}upload:{self.name}"


async def upload(lane: Lane, target: Upload, value: bytes) -> None:
    """Send the value's parts, which expire unless a write commits them. Call this inside `lane.turn`."""
    for start in range(0, len(value), PART_BYTES):
        async with lane.redis.pipeline() as transaction:
            transaction.rpush(target.key, memoryview(value)[start : start + PART_BYTES])
            transaction.expire(target.key, UPLOAD_SECONDS)
            transaction.expire(f"{PREFIX}reserve", UPLOAD_SECONDS)
            await lane.send(transaction.execute(), PART_BYTES)


async def download(lane: Lane, key: str, parts: str, size: int) -> bytes | None:
    """The value, or None if it has just been replaced or removed."""
    # Keep one connection for all the parts, so that only a few half-read values are in memory at any time.
    async with lane.turn():
        if not parts:  # Format 1 stored even a large value whole.
            whole = await lane.send(lane.redis.hget(f"{PREFIX}entry:{key}", "value"), size)
            return whole if isinstance(whole, bytes) and len(whole) == size else None
        value = io.BytesIO()
        for index in range(math.ceil(size / PART_BYTES)):
            part = await lane.send(lane.redis.lindex(f"{PREFIX}parts:{parts}", index), PART_BYTES)
            if not isinstance(part, bytes):
                return None
            value.write(part)
        return value.getvalue()
