"""One contract for both stores."""

import asyncio
import random
import time

import anyio
import pytest

from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.store import Changes, Entry
from mcp_task_proxy.store.formats import CHANGES_KEPT

from .entries import MIB, all_changes, departure_of_peers, entry, expiry_of, holds, peers_of, plain, until

pytestmark = pytest.mark.anyio

ODD = "'\"\\ %s ?;--\n/é\u2028🔥"


async def test_entries_come_back_exactly_and_in_the_order_asked(store, peer):
    first = entry("a", bytes(range(256)), version=ODD, tags=("z", "a", "z"))
    second = entry(ODD, b"", tags=(ODD, "007"))
    assert await store.write([first, second]) == {}
    assert plain(await peer.read([ODD, "missing", "a", "a\0b", "a"])) == plain([second, first, first])
    assert await peer.find(ODD) == await peer.find("007") == [ODD]
    assert await peer.find("7") == []
    assert (await peer.get("a")).ttl == pytest.approx(600, abs=30)
    assert await peer.get("missing") is None


async def test_empty_requests(store):
    assert await store.write([]) == {}
    assert await store.read([]) == []


async def test_the_last_of_a_batch_wins(store):
    await store.write([entry("a", tags=("old",)), last := entry("a", b"last", tags=("new",))])
    assert await holds(store, last)
    assert await store.find("old") == []


async def test_a_ttl_of_zero_deletes(store):
    await store.write([entry("a", tags=("t",))])
    await store.write([entry("a", ttl=0), Entry("never-there", b"", 0)])
    assert await store.read(["a", "never-there"]) == []
    assert await store.find("t") == []


async def test_an_expired_entry_is_absent_and_has_no_version(store):
    await store.write([entry("a", ttl=0.1, version="1", tags=("t",)), entry("b", tags=("t",))])
    await expiry_of(store, "a")
    assert await store.find("t") == ["b"]
    assert await store.write([entry("a", replaces="other")]) == {}
    assert await store.find("t") == ["b"]


async def test_a_rewrite_extends_an_entry_and_its_tags(store):
    await store.write([entry("a", ttl=0.2, tags=("t",)), entry("clock", ttl=0.3)])
    await store.write([longer := entry("a", ttl=1e15, tags=("t",))])
    await expiry_of(store, "clock")
    assert await holds(store, longer)
    assert await store.find("t") == ["a"]


@pytest.mark.parametrize("size", [10, 3 * MIB])
async def test_a_ttl_alone_can_be_changed(store, size):
    kept, shortened = entry("kept", b"k" * size, ttl=8), entry("shortened", b"s" * size)
    await store.write([shortened])
    await store.write([kept])
    await store.write([Entry(key, b"", ttl, ttl_only=True) for key, ttl in [("kept", 600), ("absent", 600)]])
    await store.write([Entry("shortened", b"", (await store.get("kept")).ttl / 75, ttl_only=True)])
    await expiry_of(store, "shortened")
    assert await holds(store, kept)
    assert await store.get("absent") is None


async def test_a_tags_entries_are_counted_and_the_latest_listed(store):
    for number in range(5):
        await store.write([entry(f"key-{number}", ttl=600 + number, tags=("t",))])
    await store.write([entry("expired", ttl=0.1, tags=("t",)), entry("other", tags=("u",))])
    await expiry_of(store, "expired")
    assert await store.latest("t", 2) == ["key-4", "key-3"]
    assert len(await store.latest("t", 9)) == await store.count("t") == 5
    assert (await store.latest("none", 9), await store.count("none")) == ([], 0)


async def test_health_shows_a_replica_whose_beat_has_stopped_rising(store, peer):
    async def lagging():
        await store.heartbeat(1)
        return (await peer.health()).lags.get(store.replica, 0) > 0.5

    assert await peer.health() == ({}, False, 0)
    await until(lagging)
    raised_at = time.time()
    await store.heartbeat(2)
    assert (await peer.health()).lags[store.replica] <= time.time() - raised_at + 0.05


async def test_a_write_over_another_version_is_refused_alone(store, peer):
    await peer.write(theirs := [entry(key, b"theirs", version="2", tags=("theirs",)) for key in "abc"])
    accepted = [entry("c", version="3", replaces="2"), entry("d", version="1", replaces="gone")]
    refused = await store.write([entry("a", version="3", replaces="1"), entry("b", ttl=0, replaces=""), *accepted])
    assert plain([refused.pop("a"), refused.pop("b")]) == plain(theirs[:2])
    assert refused == {}
    assert await holds(store, *theirs[:2], *accepted)
    assert await store.find("theirs") == ["b", "a"]


async def test_a_write_that_replaces_nothing_in_particular_always_wins(store):
    await store.write([entry("a", version="1")])
    assert await store.write([later := entry("a", b"later")]) == {}
    assert await holds(store, later)


async def test_one_of_two_racing_writes_wins(store, peer):
    ours, theirs = await asyncio.gather(
        *(each.write([entry("a", version=each.replica, replaces="")]) for each in (store, peer))
    )
    assert bool(ours) != bool(theirs)
    assert (ours | theirs)["a"].version == (await store.get("a")).version == (peer if ours else store).replica


async def test_find_lists_the_latest_expiry_first(store):
    await store.write([entry(key, ttl=ttl, tags=("t",)) for key, ttl in (("a", 70), ("b", 90), ("c", 80))])
    assert await store.find("t") == ["b", "c", "a"]
    assert await store.find("t", skip=1) == ["c", "a"]
    assert await store.find("t", skip=3) == []


async def test_find_follows_a_change_of_tags(store):
    await store.write([entry("a", tags=("dropped", "kept"))])
    await store.write([entry("a", tags=("kept", "added"))])
    assert [await store.find(tag) for tag in ("dropped", "kept", "added")] == [[], ["a"], ["a"]]


async def test_changes_are_what_others_did_to_tagged_entries(store, peer):
    await peer.write([entry("deleted", tags=("t",)), entry("untagged and deleted")])
    await store.heartbeat(1)
    assert await store.changes() == Changes([], missed=True)
    await store.write([entry("own", tags=("t",))])
    await peer.write([entry(ODD, b"first", tags=("t",)), entry("untagged")])
    await peer.write([latest := entry(ODD, tags=("t",), version="2"), entry("own", tags=("t",), replaces="refused")])
    await peer.write([deleted := Entry("deleted", b"", 0), Entry("untagged and deleted", b"", 0)])
    assert sorted(plain(await all_changes(store))) == plain([latest, deleted])
    assert await store.changes() == Changes([])


async def test_a_cancelled_call_skips_no_change(store, peer):
    await store.changes()
    await peer.write([written := entry("a", tags=("t",))])
    asking = asyncio.create_task(store.changes())
    await asyncio.sleep(0)
    asking.cancel()
    assert plain(await all_changes(store)) == plain([written])


async def test_a_reader_that_falls_behind_the_log_is_told(store, peer):
    await store.changes()
    for _ in range(CHANGES_KEPT // 5000 + 1):
        await peer.write([entry(str(n), tags=("t",)) for n in range(5000)])
    assert await store.changes() == Changes([], missed=True)
    await peer.write([written := entry("a", tags=("t",))])
    assert plain(await all_changes(store)) == plain([written])


async def test_a_64_mib_value(store):
    large = entry("result", random.Random(1).randbytes(MIB + 1) * 64)
    await store.write([large, small := entry("call")])
    assert await holds(store, large, small)


@pytest.mark.parametrize("size", [100_000, 256 * 1024, 256 * 1024 + 1, 3 * MIB])
async def test_a_value_of_any_size_is_announced_compared_and_replaced(store, peer, size):
    await store.changes()
    await peer.write(batch := [entry(str(n), bytes([n]) * size, version="1", tags=("t",)) for n in range(6)])
    announced = sorted(plain(await all_changes(store))) == plain(batch)
    refused = plain((await store.write([entry("0", bytes(size + 1), replaces="")])).values()) == plain(batch[:1])
    assert announced
    assert refused
    assert await holds(store, *batch)
    await store.write(replaced := [entry("0", replaces="1"), entry("1", b"x" * size)])
    assert await holds(store, *replaced)


async def test_a_small_write_passes_a_queue_of_large_ones(store):
    value = bytes(3 * MIB)
    large = [asyncio.create_task(store.write([entry(str(n), value)])) for n in range(20)]
    await large[0]
    await store.write([entry("small")])
    assert not large[-1].done()
    assert await asyncio.gather(*large) == [{}] * 20


async def test_ten_thousand_entries(store, peer):
    batch = [entry(f"call:{n}", ttl=600 + n, tags=("all", f"own:{n}")) for n in range(10_000)]
    await peer.changes()
    await store.write(batch)
    assert await holds(store, *batch)
    assert await store.find("all") == [each.key for each in reversed(batch)]
    assert sorted(plain(await all_changes(peer))) == sorted(plain(batch))


async def test_a_crowd_of_reads_waits_its_turn(store):
    await store.write([written := entry("a")])
    assert plain(await asyncio.gather(*(store.get("a") for _ in range(1000)))) == plain([written] * 1000)


async def test_a_cancelled_write_is_whole_or_absent_and_undoes_no_later_one(store):
    keys = [str(n) for n in range(2000)]
    writing = asyncio.create_task(store.write([entry(key) for key in keys]))
    await anyio.wait_all_tasks_blocked()
    writing.cancel()
    await store.write([later := entry("0", b"later")])
    assert await holds(store, later)
    assert len(await store.read(keys)) in (1, len(keys))


async def test_entries_and_the_secret_outlive_a_replica(store, new_store):
    await store.write([written := entry("a")])
    await store.close()
    await (successor := new_store()).open()
    assert await holds(successor, written)
    assert successor.secret == store.secret
    assert successor.replica != store.replica


async def test_a_replica_is_a_peer_from_its_heartbeat_until_it_closes(store, peer):
    assert await store.heartbeat(1) == ({}, pytest.approx(time.time(), abs=30))
    assert set((await peer.heartbeat(7)).peers) == await peer.alive() == {store.replica}
    assert (await store.heartbeat(2**60)).peers == {peer.replica: 7}
    assert (await peer.heartbeat(8)).peers == {store.replica: 2**60}
    await peer.close()
    assert await peers_of(store) == set()
    with pytest.raises(StoreUnavailable, match="closed"):
        await peer.heartbeat(9)


async def test_a_killed_replica_drops_out_and_its_commit_stays(store, start_replicas):
    [(process, name, _)] = start_replicas(1)
    assert await peers_of(store) == {name}
    process.kill()
    await departure_of_peers(store)
    assert (await store.get(name)).value == b"committed"


def test_processes_that_start_together_agree_on_the_secret(start_replicas):
    assert len({secret for _, _, secret in start_replicas(4)}) == 1
