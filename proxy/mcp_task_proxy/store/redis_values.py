"""Large values travel in parts, outside Lua, so that neither Redis nor this process stalls on one or copies it."""

import io
import math
import secrets

import msgspec

from mcp_task_proxy.store.redis_lanes import Lane
from mcp_task_proxy.store.redis_scripts import PREFIX, UPLOAD_SECONDS

PART_BYTES = 2 * 1024 * 1024 - 1024  # with Redis's own header, just within one of its allocator's sizes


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
    """Send the parts, during a turn of the lane. They expire unless a write commits them."""
    for start in range(0, len(value), PART_BYTES):
        async with lane.redis.pipeline() as transaction:
            transaction.rpush(target.key, memoryview(value)[start : start + PART_BYTES])
            transaction.expire(target.key, UPLOAD_SECONDS)
            transaction.expire(f"{PREFIX}reserve", UPLOAD_SECONDS)
            await lane.send(transaction.execute(), PART_BYTES)


async def download(lane: Lane, key: str, parts: str, size: int) -> bytes | None:
    """The value, or None if it has just been replaced or removed."""
    async with lane.turn():  # for the whole value, so that only a few are half read at any time
        if not parts:  # format 1 kept every value whole
            whole = await lane.send(lane.redis.hget(f"{PREFIX}entry:{key}", "value"), size)
            return whole if isinstance(whole, bytes) and len(whole) == size else None
        value = io.BytesIO()
        for index in range(math.ceil(size / PART_BYTES)):
            part = await lane.send(lane.redis.lindex(f"{PREFIX}parts:{parts}", index), PART_BYTES)
            if not isinstance(part, bytes):
                return None
            value.write(part)
        return value.getvalue()
