"""What is particular to the SQLite store."""

import asyncio
import os
import resource
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from mcp_task_proxy.errors import StartupError, StoreUnavailable, UpgradeBlocked
from mcp_task_proxy.store import Changes

from .entries import MIB, all_changes, entry, expiry_of, holds, peers_of, plain, until

pytestmark = pytest.mark.anyio


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def replace_with_foreign(path, journal_mode):
    path.unlink()
    sql(path, f"PRAGMA journal_mode = {journal_mode}; CREATE TABLE recipes (name)")


@contextmanager
def write_lock(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full_disk(at_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (at_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    """Each file's bytes, but for SQLite's shared memory, where readers leave their marks."""
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.name: None if file.name.endswith("-shm") else file.read_bytes() for file in files}


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


async def test_only_the_owner_can_read_its_files(store, path):
    await store.heartbeat(1)
    await store.write([entry("a")])
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parents[1].rglob("*")}
    assert modes == {
        **dict.fromkeys(["state", "store.db-replicas"], 0o700),
        **dict.fromkeys(["store.db", "store.db-wal", "store.db-shm", f"{store.replica}.lock"], 0o600),
        f"{store.replica}.beat3": 0o600,
    }


async def test_an_idle_replica_writes_nothing(store, new_store, path):
    await store.write([entry("a")])
    before = contents(path.parent)
    await (idle := new_store()).open()
    await idle.heartbeat(1)
    joined = contents(path.parent)
    await idle.heartbeat(2)
    await idle.changes()
    await idle.find("t")
    await idle.read(["a"])
    assert contents(path.parent) == joined
    await idle.close()
    assert contents(path.parent) == before


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        pytest.param(lambda path: path.write_text("notes\n" * 999), "corrupt", id="text"),
        pytest.param(lambda path: path.write_text("\n"), "another program", id="one byte"),
        pytest.param(lambda path: os.truncate(path, 10_000), "corrupt", id="truncated"),
        pytest.param(lambda path: overwrite(path, 4 * 4096, b"\xff" * 4096), "corrupt", id="bad page"),
        pytest.param(lambda path: sql(path, "DELETE FROM meta"), "corrupt", id="no secret"),
        pytest.param(lambda path: replace_with_foreign(path, "DELETE"), "another program", id="foreign"),
        pytest.param(lambda path: replace_with_foreign(path, "WAL"), "another program", id="foreign WAL"),
        pytest.param(lambda path: sql(path, "PRAGMA user_version = 4"), "format 4", id="newer"),
    ],
)
async def test_an_unusable_file_is_refused_and_left_untouched(store, new_store, path, spoil, problem):
    await store.close()
    spoil(path)
    before = contents(path.parent)
    with pytest.raises(StartupError, match=problem) as refusal:
        await (refused := new_store()).open()
    assert str(path) in str(refusal.value)
    with pytest.raises(StoreUnavailable, match=problem):
        await refused.heartbeat(1)
    assert contents(path.parent) == before


async def test_the_wal_of_a_crashed_newer_version_is_left_untouched(store, new_store, path):
    await store.close()
    crash = "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute(sys.argv[2]); os._exit(0)"
    subprocess.run([sys.executable, "-c", crash, path, "PRAGMA user_version = 4"], check=True)
    before = contents(path.parent)
    assert before["store.db-wal"]
    with pytest.raises(StartupError, match="format 4"):
        await new_store().open()
    assert contents(path.parent) == before


async def test_a_folder_is_refused(new_store, path):
    path.mkdir(parents=True)
    with pytest.raises(StartupError, match="is a folder"):
        await new_store().open()


async def test_a_write_lock_stops_only_writes(store, new_store, path):
    await store.write([written := entry("a"), entry("to-purge", ttl=0.05)])
    await expiry_of(store, "to-purge")
    with write_lock(path):
        await (other := new_store()).open()
        assert await peers_of(other) == set()
        assert await holds(other, written)
        attempts = [other.write([entry("b", value)]) for value in (b"small", bytes(MIB)) * 100]
        failures = await asyncio.gather(*attempts, return_exceptions=True)
        assert all(isinstance(each, StoreUnavailable) and "locked" in str(each) for each in failures)
    assert await other.write([entry("b")]) == {}


async def test_a_full_disk_commits_nothing_and_recovers(store):
    batch = [entry("small"), entry("large", bytes(8 * MIB))]
    with full_disk(at_bytes=4 * MIB), pytest.raises(StoreUnavailable):
        await store.write(batch)
    assert await store.read(["small"]) == []
    assert Path(f"{store.location}-wal").stat().st_size == 0
    await store.write(batch)
    assert await holds(store, *batch)


async def test_a_failed_open_recovers_by_itself(new_store):
    late = new_store()
    with full_disk(at_bytes=0), pytest.raises(StoreUnavailable):
        await late.open()
    await (first := new_store()).open()
    assert await late.write([entry("a")]) == {}
    assert late.secret == first.secret


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
async def test_a_read_only_file_is_unavailable_until_it_is_writable(store, new_store, path):
    await store.close()
    path.chmod(0o400)
    with pytest.raises(StoreUnavailable, match="read-only"):
        await (late := new_store()).open()
    path.chmod(0o600)
    assert await late.write([entry("a")]) == {}


async def test_a_deleted_entry_leaves_no_rows(store, path):
    await store.write([entry("a", tags=("t",))])
    await store.write([entry("a", ttl=-1)])
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT key FROM entries UNION SELECT tag FROM tags").fetchall() == []


async def test_the_space_of_an_expired_entry_is_given_back(store, path):
    await store.write([entry("a", bytes(20 * MIB), ttl=1, tags=("t",))])
    assert path.stat().st_size > 20 * MIB

    async def small():
        await store.heartbeat(1)
        return sum(file.stat().st_size for file in path.parent.iterdir()) < MIB

    await until(small)


async def test_a_killed_replica_is_gone_at_once_with_its_lock_file(store, start_replicas, path):
    [(process, _, _)] = start_replicas(1)
    process.kill()
    process.wait()
    assert await peers_of(store) == set()
    assert [file.stem for file in path.parent.glob("*-replicas/*")] == [store.replica] * 2


async def test_a_removed_lock_file_is_put_back(store, peer, path):
    await store.heartbeat(1)
    next(path.parent.rglob("*.lock")).unlink()
    await store.heartbeat(1)
    assert await peers_of(peer) == {store.replica}


@pytest.mark.parametrize("delete", [Path.unlink, lambda path: shutil.rmtree(path.parent)], ids=["file", "folder"])
async def test_a_deleted_file_is_created_again_and_each_replica_is_told(store, peer, start_replicas, path, delete):
    secret = store.secret
    [(_, holder_of_the_old_file, _)] = start_replicas(1)
    for each in (store, peer, store):
        await each.heartbeat(1)
        await each.changes()
    await store.write([entry("gone", tags=("t",))])
    delete(path)

    assert await peers_of(store) == {peer.replica, holder_of_the_old_file}
    assert await asyncio.gather(store.changes(), peer.changes()) == [Changes([], False, True, True, True)] * 2
    with pytest.raises(StoreUnavailable, match="settling"):
        await store.get("gone")
    await store.write([written := entry("a", tags=("t",))])
    assert plain(await all_changes(peer)) == plain([written])
    assert not (await store.changes()).lost
    assert store.secret == peer.secret == secret
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT key FROM entries UNION ALL SELECT * FROM pragma_integrity_check").fetchall() == [
            ("a",),
            ("ok",),
        ]


async def test_connections_that_find_the_file_deleted_at_the_same_moment_all_go_on(store, peer, path):
    await store.heartbeat(1)
    for _ in range(50):
        await store.write([entry("a", tags=("t",))])
        path.unlink()
        found = await asyncio.gather(store.find("t"), peer.find("t"), store.changes(), peer.changes())
        assert found[:2] == [[], []]


async def test_a_lone_replica_has_nobody_to_wait_for_after_a_deletion(store, path):
    await store.heartbeat(1)
    await store.changes()
    path.unlink()
    assert await store.changes() == Changes([], missed=True, lost=True)
    assert await store.get("a") is None


@pytest.mark.parametrize(("older", "beside_lock"), [(1, []), (2, ["older.beat"])])
async def test_an_older_format_is_only_read_until_its_replicas_have_gone(new_store, path, older, beside_lock):
    (replicas := Path(f"{path}-replicas")).mkdir(parents=True)
    sql(path, (Path(__file__).parents[1] / f"stored/format-{older}.sql").read_text())
    for name in beside_lock:
        (replicas / name).touch()
    store = new_store()
    with FileLock(replicas / "older.lock"):
        await store.open()
        calls = await store.read(await store.find("calls"))
        assert len(calls) == 2
        assert await store.alive() == {"older"}
        for blocked in (store.heartbeat(1), store.write([entry("a")]), store.changes()):
            with pytest.raises(UpgradeBlocked, match="Stop the older proxies"):
                await blocked
        assert {file.name for file in replicas.iterdir()} == {"older.lock", *beside_lock}
    assert await peers_of(store) == set()
    assert await holds(store, *calls)
    assert await store.write([calls[0]._replace(version="new", replaces=calls[0].version)]) == {}
