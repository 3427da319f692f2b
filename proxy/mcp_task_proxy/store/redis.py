"""The shared store: Redis or Valkey.

Each replica shows that it is alive by renewing a short *lease*. Redis may restart without its data, and the replicas
then write their entries back. A replica notices the loss because its own lease is gone. It takes a new one, and for the
length of one lease it is *settling*: its peers may not have written back yet, so a missing entry or lease proves
nothing. A missing entry also proves nothing while Redis is too full to take a small write.
"""

import itertools
import secrets
from collections.abc import Sequence
from contextlib import suppress
from logging import WARNING
from typing import Any

import msgspec

from mcp_task_proxy.errors import StartupError, StoreUnavailable
from mcp_task_proxy.logs import log
from mcp_task_proxy.store import redis_scripts as scripts
from mcp_task_proxy.store.base import Changes, Entry, Health, Heartbeat
from mcp_task_proxy.store.formats import (
    FORMAT,
    KEYS_PER_PAGE,
    LARGE_VALUE_BYTES,
    newer_format,
    not_upgraded,
    older_proxy_running,
)
from mcp_task_proxy.store.redis_lanes import Lane, Lanes, Misconfigured, OutOfMemory
from mcp_task_proxy.store.redis_values import PART_BYTES, Upload, download, upload

READ_CONNECTIONS = 16
LONGEST_TTL = 1e12  # Redis refuses an expiry time whose milliseconds overflow 64 bits.

_json = msgspec.json.encode
_decode_rows = msgspec.json.Decoder(list[tuple[str, float, str, str, int, str]]).decode
_decode_health = msgspec.json.Decoder(tuple[dict[str, float], bool, str, float, float]).decode
_decode_tags = msgspec.json.Decoder(tuple[str, ...]).decode


class _Written(msgspec.Struct, omit_defaults=True):
    """An entry as the write script takes it in JSON. The value is sent as a separate argument."""

    key: str
    ttl: float
    tags: str
    version: str
    replaces: str | None = None
    upload: Upload | None = None
    ttl_only: bool = False


class RedisStore:
    """A `Store` for replicas on any number of machines."""

    def __init__(self, url: str) -> None:
        self._lanes = Lanes(url)
        self.location = self._lanes.location
        self.replica = secrets.token_hex(8)
        self.secret = secrets.token_bytes(32)
        self._lease_lane = self._lanes.add(1)
        self._changes_lane = self._lanes.add(1)
        self._write_lane = self._lanes.add(1)
        self._read_lane = self._lanes.add(READ_CONNECTIONS)
        # There is one connection for uploads. Two at once could fill Redis and both fail, where each alone would fit.
        self._upload_lane = self._lanes.add(1)
        self._download_lane = self._lanes.add(2)
        self._opened = False
        self._write_numbers = itertools.count(1)
        self._committed = 0
        self._beat = 0
        self._lease_ends = self._settled = 0  # These two are Unix times in milliseconds, by Redis's clock.
        self._peers: dict[str, int] = {}
        self._gaps = self._gaps_reported = 0
        self._epoch, self._position = b"", 0
        self._epoch_at_last_health: str | None = None
        self._emptied_at = 0.0

    async def open(self) -> None:
        try:
            async with self._read_lane.turn():
                stored_format, secret = await self._send(self._read_lane, scripts.OPEN)
        except Misconfigured as error:
            raise StartupError(f"{error}. Check store_url, and what its user may do.") from None
        self._adopt(stored_format, secret, StartupError)

    async def close(self) -> None:
        if self._lease_ends:
            with suppress(StoreUnavailable):
                await self._run(self._lease_lane, scripts.LEAVE)
        self._lanes.closed = True
        await self._lanes.disconnect()

    async def exists(self) -> bool:
        async with self._read_lane.turn():
            return bool(await self._send(self._read_lane, scripts.EXISTS))

    async def heartbeat(self, beat: int) -> Heartbeat:
        self._beat = beat
        stored_format, secret, *reply = await self._run(self._lease_lane, scripts.HEARTBEAT, beat)
        if not self._adopt(stored_format, secret):
            raise older_proxy_running(self.location)
        now, lease_ends, settled, peers = reply
        self._gaps += self._lease_ends > 0 and settled != self._settled
        self._lease_ends, self._settled = lease_ends, settled
        alive = {name.decode(): int(their_beat) for name, their_beat in peers}
        self._peers = self._peers | alive if now < settled else alive
        return Heartbeat(dict(self._peers), now / 1000)

    async def alive(self) -> frozenset[str]:
        return frozenset(name.decode() for name in await self._run(self._read_lane, scripts.ALIVE)) - {self.replica}

    async def health(self) -> Health:
        lags, full, epoch, emptied_at, now = _decode_health(await self._run(self._read_lane, scripts.HEALTH))
        # Redis has `emptied_at` only if a proxy was running when Redis lost its data. The epoch is an id that is made
        # anew whenever the store is created, so a change of epoch since our last check also shows such a loss.
        if self._epoch_at_last_health and epoch != self._epoch_at_last_health:
            self._emptied_at = now
        self._epoch_at_last_health = epoch
        return Health(lags, full, emptied_at or self._emptied_at)

    async def data_loss_risk(self) -> str | None:
        try:
            async with self._read_lane.turn():
                policy = (await self._read_lane.send(self._read_lane.redis.info("memory"))).get("maxmemory_policy")
        except Misconfigured:
            policy = None
        if policy is None:
            return (
                "Redis does not show its eviction policy. Make sure that maxmemory-policy is noeviction,"
                " and give the proxy's user +info so that this can be checked"
            )
        if policy != "noeviction":
            return (
                f"Redis has maxmemory-policy {policy}, so when it is full it deletes running calls and their locks."
                " Set maxmemory-policy to noeviction"
            )
        return None

    async def changes(self) -> Changes:
        while not (reply := await self._run(self._changes_lane, scripts.CHANGES, self._epoch, self._position)):
            # An empty reply means that our lease (the record that this replica is alive) is gone from Redis. A
            # heartbeat takes a new one, and counts the loss in `_gaps`.
            await self.heartbeat(self._beat)
        gaps = self._gaps
        epoch, position, head, state, partial, *page = self._if_upgraded(reply)
        entries = await self._entries(*page)
        lost = bool(self._epoch) and (state == b"lost" or gaps != self._gaps_reported)
        may_be_new_server = lost or not self._epoch
        if may_be_new_server and (risk := await self.data_loss_risk()):
            log(WARNING, "the store may lose calls and locks", store=self.location, reason=risk)
        self._epoch, self._position, self._gaps_reported = epoch, position, gaps
        return Changes(entries, position < head, lost or state != b"listed", lost, bool(partial))

    async def write(self, entries: Sequence[Entry]) -> dict[str, Entry]:
        latest = list({entry.key: entry for entry in entries}.values())
        if not latest:
            return {}
        large = {entry.key: entry.value for entry in latest if len(entry.value) > LARGE_VALUE_BYTES and entry.ttl > 0}
        page = await (self._write_large(latest, large) if large else self._write_small(latest))
        return {entry.key: entry for entry in await self._entries(*page)}

    async def get(self, key: str) -> Entry | None:
        _, in_doubt, *page = await self._run(self._read_lane, scripts.READ, _json([key]))
        if in_doubt:
            raise StoreUnavailable(f"The store {self.location} is full, or settling after an interruption")
        return next(iter(await self._entries(*page)), None)

    async def read(self, keys: Sequence[str]) -> list[Entry]:
        found: list[Entry] = []
        start = 0
        while start < len(keys):
            wanted = _json(list(keys[start : start + KEYS_PER_PAGE]))
            done, _, *page = await self._run(self._read_lane, scripts.READ, wanted)
            found += await self._entries(*page)
            start += done
        return found

    async def find(self, tag: str, skip: int = 0) -> list[str]:
        return msgspec.json.decode(await self._run(self._read_lane, scripts.FIND, tag, skip, -1), type=list[str])

    async def latest(self, tag: str, limit: int) -> list[str]:
        return msgspec.json.decode(await self._run(self._read_lane, scripts.FIND, tag, 0, limit), type=list[str])

    async def count(self, tag: str) -> int:
        return int(await self._run(self._read_lane, scripts.COUNT, tag))

    async def _write_small(self, entries: list[Entry]) -> list[Any]:
        try:
            reply = await self._commit(scripts.WRITE, entries, {})
        except OutOfMemory:
            if not (reply := await self._commit(scripts.WRITE_ON_RESERVE, entries, {})):
                raise
        return self._if_upgraded(reply)

    async def _write_large(self, entries: list[Entry], large: dict[str, bytes]) -> list[Any]:
        """Upload the large values in parts, and then commit all the entries.

        First a placeholder key sets some of Redis's memory aside. The commit succeeds only if the parts fit as well, so
        a large value never takes the last of the room that small writes need.
        """
        lane, uploads = self._upload_lane, {key: Upload.of(value) for key, value in large.items()}
        async with lane.turn():
            await self._require_open()
            self._if_upgraded(await self._send(lane, scripts.OPEN))
            try:
                await self._send(lane, scripts.RESERVE)
                for key, value in large.items():
                    await upload(lane, uploads[key], value)
                return self._if_upgraded(await self._commit(scripts.WRITE, entries, uploads))
            except OutOfMemory:
                await lane.send(lane.redis.delete(*(each.key for each in uploads.values())))
                raise

    async def _commit(self, script: str, entries: list[Entry], uploads: dict[str, Upload]) -> Any:
        described = [
            _Written(
                key=each.key,
                ttl=min(each.ttl, LONGEST_TTL),
                tags=_json(each.tags).decode(),
                version=each.version,
                replaces=each.replaces,
                upload=uploads.get(each.key),
                ttl_only=each.ttl_only,
            )
            for each in entries
        ]
        sent = [_json(described), *(b"" if each.key in uploads or each.ttl <= 0 else each.value for each in entries)]
        await self._require_open()
        async with self._write_lane.turn():
            number, size = next(self._write_numbers), sum(map(len, sent))
            reply = await self._send(self._write_lane, script, number, *sent, size=size)
            if reply and reply[2:]:
                self._committed = number
            return reply

    async def _entries(self, rows: bytes, values: bytes) -> list[Entry]:
        entries, start = [], 0
        for key, ttl, tags, version, size, parts in _decode_rows(rows):
            value: bytes | None
            lane = self._download_lane if size > PART_BYTES else self._read_lane
            if size <= LARGE_VALUE_BYTES:
                value, start = values[start : start + size], start + size
            elif (value := await download(lane, key, parts, size)) is None:
                raise self._lanes.unavailable("a large value changed while it was being read")
            entries.append(Entry(key, value, ttl, _decode_tags(tags), version))
        return entries

    def _if_upgraded(self, reply: list[Any]) -> list[Any]:
        """Strip the format and the secret from a script's reply. Raises if the store has another format."""
        if not self._adopt(reply[0], reply[1]):
            raise not_upgraded(self.location)
        return reply[2:]

    def _adopt(
        self, stored_format: bytes | None, secret: bytes | None, refusal: type[Exception] = StoreUnavailable
    ) -> bool:
        """Keep the store's secret, and return whether the store has this release's format.

        Raises `refusal` if the store is corrupt or has a newer format.
        """
        if not (stored_format and stored_format.isdigit() and secret):
            raise refusal(
                f"The store {self.location} is corrupt: {scripts.PREFIX}meta is not as this program writes it."
                " Set store_url to another database."
            )
        if int(stored_format) > FORMAT:
            raise refusal(newer_format(self.location, int(stored_format)))
        self.secret, self._opened = secret, True
        return int(stored_format) == FORMAT

    async def _require_open(self) -> None:
        if not self._opened:
            try:
                await self.open()
            except StartupError as error:  # The program is already running, so this counts as an outage.
                raise StoreUnavailable(str(error)) from None

    async def _run(self, lane: Lane, script: str, *args: bytes | str | int) -> Any:
        # Open the store first if need be, except on the connection that is set aside for heartbeats. Opening shares
        # connections with reads, and a backlog of those must not delay a heartbeat. The heartbeat's script checks the
        # store's format itself.
        if lane is not self._lease_lane:
            await self._require_open()
        async with lane.turn():
            return await self._send(lane, script, *args)

    async def _send(self, lane: Lane, script: str, *args: bytes | str | int, size: int = 0) -> Any:
        process = (self.replica, self.secret, self._lease_ends, self._committed)
        return await lane.send(lane.script(script)(scripts.KEYS, (*process, *args)), size)
