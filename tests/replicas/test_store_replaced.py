"""The store is swapped for an empty one under a running proxy, which writes its calls there before it is killed."""

import shutil
import sqlite3
from contextlib import closing, suppress

from tests.support import wait_until
from tests.support.calls import start_flash


def test_a_deleted_sqlite_folder_is_written_again(upstream, spawn_replicas, connect, tmp_path):
    path = tmp_path / "state" / "store.db"
    doomed, survivor = spawn_replicas(2, upstream, store_url=f"sqlite:///{path}")
    client = connect(doomed)
    call, task = start_flash(client, upstream)
    shutil.rmtree(path.parent, ignore_errors=True)  # the proxies may refill it before it is gone

    def written_back():
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            return {key.partition(":")[0] for (key,) in db.execute("SELECT key FROM entries")} >= {"call", "session"}

    wait_until(written_back, "the call and its session to be written back")
    doomed.kill()
    client.url = survivor.restart().url
    task.complete("flashed")
    assert (call.text(), client.call("echo").text(), len(upstream.tasks)) == ("flashed", "echo", 1)


def test_a_redis_failover_is_followed(upstream, redis, start_redis, start_link, spawn_proxy, connect, stored):
    former = start_redis()
    link = start_link(former)
    proxy = spawn_proxy(upstream, store_url=link.url)
    call, task = start_flash(connect(proxy), upstream)
    link.target = redis
    former.demote()

    wait_until(lambda: redis.leases() and stored("state") == ["running"], "the call to reach the new primary")
    proxy.restart()
    task.complete("flashed")
    assert (call.text(), upstream.executions) == ("flashed", 1)
