"""What is particular to the Redis store."""

import asyncio
import json

import pytest
import redis

from mcp_task_proxy.errors import StartupError, StoreUnavailable, UpgradeBlocked
from mcp_task_proxy.store import Changes

from .entries import MIB, departure_of_peers, entry, expiry_of, holds, peers_of, plain, until

pytestmark = pytest.mark.anyio

PREFIX = "mcp-task-proxy:"
LOST = Changes([], missed=True, lost=True, partial=True)


@pytest.fixture
def url(redis_url):
    return redis_url


@pytest.fixture
def admin(url):
    with redis.Redis.from_url(url, decode_responses=True) as client:
        yield client


async def test_nothing_outlives_its_entries(store, admin):
    await store.heartbeat(1)
    await store.write([entry("brief", ttl=0.1, tags=("own", "shared")), entry("long", bytes(MIB), tags=("shared",))])
    await expiry_of(store, "brief")
    await store.write([entry("next", ttl=60, tags=("shared",))])
    assert admin.zrange(f"{PREFIX}tag:shared", 0, -1) == ["next", "long"]
    await store.write([entry("long", ttl=-1)])
    lives = {key.removeprefix(PREFIX): admin.ttl(key) for key in admin.scan_iter()}
    assert all(key.startswith(PREFIX) for key in admin.scan_iter())
    assert lives.pop("meta") == -1
    assert set(lives) == {"leases", "changes", "reserve", f"last-write:{store.replica}", "entry:next", "tag:shared"}
    assert all(0 <= seconds <= 120 for seconds in lives.values())


async def test_a_restart_with_data_keeps_the_entries(new_store, start_redis):
    server = start_redis(persistent=True)
    await (store := new_store(server.url)).open()
    await store.write([written := entry("a", tags=("t",))])
    server.kill()
    server.start()
    assert await until(lambda: holds(store, written))
    assert await store.find("t") == ["a"]


async def test_a_secret_stored_during_a_gap_is_adopted(store, new_store, admin):
    await store.heartbeat(1)
    admin.flushall()
    await (newcomer := new_store()).open()
    assert newcomer.secret != store.secret
    await store.heartbeat(1)
    assert newcomer.secret == store.secret


async def test_a_failed_open_recovers_by_itself(new_store, redis_server):
    redis_server.kill()
    with pytest.raises(StoreUnavailable, match=redis_server.url):
        await (late := new_store()).open()
    redis_server.start()
    await (first := new_store()).open()
    assert await late.read(["a"]) == []
    assert late.secret == first.secret
    assert await peers_of(late) == set()


async def test_a_frozen_server_fails_a_whole_crowd_and_recovers(store, redis_server):
    with redis_server.paused():
        calls = [store.write([entry("a", b"timed out")]), *(store.read(["a"]) for _ in range(2000))]
        failures = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(each, StoreUnavailable) for each in failures)
    await store.write([later := entry("a")])
    assert await holds(store, later)


async def test_a_newer_format_is_refused_and_left_untouched(new_store, admin):
    admin.hset(f"{PREFIX}meta", mapping={"format": 4, "secret": "theirs"})
    with pytest.raises(StartupError, match="format 4"):
        await (refused := new_store()).open()
    with pytest.raises(StoreUnavailable, match="format 4"):
        await refused.write([entry("a")])
    assert admin.keys() == [f"{PREFIX}meta"]
    assert admin.hgetall(f"{PREFIX}meta") == {"format": "4", "secret": "theirs"}


@pytest.mark.parametrize(
    "rules",
    [
        ">other ~* +@all",
        ">hunter2 ~other:* +@all",
        ">hunter2 ~* +@all -@scripting",
        ">hunter2 ~* +@scripting",
    ],
    ids=["password", "keys", "scripts", "commands"],
)
async def test_a_refused_user_is_a_startup_error_without_the_password(new_store, url, admin, rules):
    admin.execute_command("ACL", "SETUSER", "proxy", "on", *rules.split())
    with pytest.raises(StartupError, match="Check store_url") as refusal:
        await new_store(url.replace("//", "//proxy:hunter2@")).open()
    assert "hunter2" not in str(refusal.value)


async def test_a_user_confined_to_the_prefix_is_enough(new_store, url, admin):
    admin.execute_command("ACL", "SETUSER", "proxy", "on", ">p@ss/", f"~{PREFIX}*", "+@all", "-@dangerous")
    await (confined := new_store(url.replace("//", "//proxy:p%40ss%2F@"))).open()
    await confined.heartbeat(1)
    await confined.write([large := entry("a", bytes(MIB), tags=("t",))])
    await confined.changes()
    assert await holds(confined, large)
    assert await confined.find("t") == ["a"]


async def test_a_restart_without_data_never_looks_like_absence_or_death(store, peer, redis_server):
    secret = store.secret
    for each in (peer, store):
        await each.heartbeat(1)
        await each.changes()
    redis_server.kill()
    with pytest.raises(StoreUnavailable):
        await store.get("theirs")
    redis_server.start()

    async def check_settling():
        await store.write([mine := entry("mine", tags=("t",))])
        assert plain(await store.read(["mine", "theirs"])) == plain([await store.get("mine")]) == plain([mine])
        with pytest.raises(StoreUnavailable, match="settling"):
            await store.get("theirs")

    await check_settling()
    assert await until(store.changes) == LOST
    assert await peers_of(store) == {peer.replica}
    assert await store.changes() == Changes([], partial=True)
    await check_settling()

    await departure_of_peers(store)
    assert await store.get("theirs") is None
    assert await store.changes() == Changes([])
    assert await until(peer.changes) == LOST
    assert store.secret == peer.secret == secret


async def test_a_lapsed_lease_is_a_gap(store, peer):
    await store.heartbeat(1)
    await store.changes()
    await departure_of_peers(peer)
    with pytest.raises(StoreUnavailable, match="settling"):
        await store.get("a")
    assert await store.changes() == LOST
    assert await peer.get("a") is None


@pytest.mark.parametrize("undone", ["a heartbeat", "a write"])
async def test_an_old_snapshot_is_a_gap(store, admin, undone):
    await store.heartbeat(1)
    await store.changes()
    leases = admin.hgetall(f"{PREFIX}leases")
    await asyncio.sleep(0.002)  # leases are in milliseconds
    await (store.heartbeat(2) if undone == "a heartbeat" else store.write([entry("a")]))
    admin.hset(f"{PREFIX}leases", mapping=leases)
    await store.write([entry("b")])
    assert await store.changes() == LOST


async def test_a_newcomer_waits_with_settling_peers_but_an_onlooker_does_not(store, peer, admin):
    await store.heartbeat(1)
    await peer.changes()
    admin.flushall()
    await store.heartbeat(2)
    assert await peer.get("a") is None
    assert await peer.changes() == Changes([], missed=True, lost=True)
    assert await peers_of(peer) == {store.replica}
    with pytest.raises(StoreUnavailable, match="settling"):
        await peer.get("a")


async def test_a_full_server_keeps_the_lease_and_calls_no_entry_absent(store, redis_server):
    await store.write([written := entry("a")])
    await store.heartbeat(1)
    await store.changes()
    redis_server.limit_memory(1)
    with pytest.raises(StoreUnavailable, match="maxmemory"):
        await store.write([entry("b")])
    assert await peers_of(store) == set()
    assert await store.changes() == Changes([], partial=True)
    assert await holds(store, written)
    with pytest.raises(StoreUnavailable, match="full"):
        await store.get("b")


async def test_large_values_that_do_not_fit_leave_room_for_small_ones(store, peer, redis_server, admin):
    await store.heartbeat(1)
    redis_server.limit_memory(16 * MIB)
    values = [b"private" * (size // 7) for size in (20 * MIB, 20 * MIB, *[MIB // 2] * 40)]
    large = asyncio.gather(
        *(store.write([entry(str(n), value)]) for n, value in enumerate(values)), return_exceptions=True
    )
    while not large.done():
        await asyncio.gather(store.write([entry("ours")]), peer.write([entry("theirs")]))
    first, second, third, *_, last = large.result()
    assert third == {}
    assert all("maxmemory" in str(each) and "private" not in str(each) for each in (first, second, last))
    assert admin.keys(f"{PREFIX}upload:*") == []
    admin.delete(f"{PREFIX}reserve")  # as if it had expired
    await store.write([entry(f"small:{n}", bytes(1000)) for n in range(200)])
    await store.write([entry("one more")])
    assert not (await store.changes()).partial


async def test_a_large_value_that_lost_a_part_is_not_committed(store, admin):
    writing = asyncio.create_task(store.write([entry("a", bytes(20 * MIB))]))
    while not (uploads := admin.keys(f"{PREFIX}upload:*")):
        await asyncio.sleep(0)
    admin.delete(*uploads)
    with pytest.raises(StoreUnavailable, match="was lost"):
        await writing
    assert await store.get("a") is None


async def test_reads_at_a_distance_do_not_delay_a_heartbeat_or_changes(new_store, start_link, redis_server):
    await (store := new_store(start_link(redis_server, delay=0.05).url)).open()
    await asyncio.gather(store.heartbeat(1), store.changes())
    reads = [asyncio.create_task(store.get("a")) for _ in range(300)]
    await asyncio.sleep(0)
    await asyncio.gather(store.heartbeat(2), store.changes())
    assert sum(read.done() for read in reads) < 150
    assert await asyncio.gather(*reads) == [None] * 300


async def test_a_failover_is_followed(new_store, start_link, start_redis, redis_server):
    link = start_link(redis_server)
    await (store := new_store(link.url)).open()
    await asyncio.gather(store.heartbeat(1), store.changes(), store.write([entry("a")]), store.get("a"))
    link.target = start_redis()
    redis_server.demote()
    with pytest.raises(StoreUnavailable, match=r"(?i)read.?only"):
        await store.heartbeat(2)
    await store.write([written := entry("b")])
    assert await holds(store, written)
    assert await store.changes() == LOST


@pytest.mark.parametrize(("older", "lease"), [(1, {}), (2, {"beat": "7", "wrote": 0})])
async def test_an_older_format_is_only_read_until_its_replicas_have_gone(new_store, admin, older, lease):
    admin.hset(f"{PREFIX}meta", mapping={"format": older, "secret": "theirs"})
    admin.hset(f"{PREFIX}leases", "older", json.dumps({"ends": 1e13, "settled": 0, **lease}))
    old = [entry("call", version="older", tags=("t",)), entry("result", bytes(3 * MIB))]
    for each in old:
        fields = {"value": each.value, "expires_at": 1e10, "owner": each.version, "tags": json.dumps(each.tags)}
        admin.hset(f"{PREFIX}entry:{each.key}", mapping=fields)
    admin.zadd(f"{PREFIX}tag:t", {"call": 1e10})
    writes = admin.info()["rdb_changes_since_last_save"]

    await (store := new_store()).open()
    assert await holds(store, *old)
    assert (await store.find("t"), await store.alive(), store.secret) == (["call"], {"older"}, b"theirs")
    for blocked in (store.heartbeat(1), store.changes(), *(store.write([each]) for each in old)):
        with pytest.raises(UpgradeBlocked, match="Stop the older proxies"):
            await blocked
    assert admin.info()["rdb_changes_since_last_save"] == writes

    admin.hdel(f"{PREFIX}leases", "older")
    assert await peers_of(store) == set()
    assert admin.hget(f"{PREFIX}meta", "format") == "3"
    assert await holds(store, *old)
    assert await store.write([entry("call", version="new", replaces="older")]) == {}
