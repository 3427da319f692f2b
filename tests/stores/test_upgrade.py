"""A real process of each earlier release leaves its work in a store, and this release takes it over."""

import subprocess
from itertools import product

import pytest

from tests.stores.entries import until
from tests.support import MODERN, PROXY_COMMAND, ROOT, child_environment, wait_until
from tests.support.calls import disconnect, metric, rejoined_text, repeat_flash, start_flash, wait_for_ending
from tests.support.proxies import ProxyProcess

RELEASES = ["2470b66", "d34a78c"]

# Each is an upstream's name, the client's query string, and the client's options.
CALLERS = {
    "anonymous": ("open", "", {}),
    "token": ("guarded", "", {"token": "alice"}),
    "modern": ("guarded", "", {"token": "alice", "revision": MODERN}),
    "query": ("queried", "?team=a", {"headers": {"X-Api-Key": "key"}}),
    "configured": ("configured", "", {}),
}
STATES = ("running", "undelivered", "forgotten upstream")
RETURNS = ("resume", "repeat")


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory):
    """The environment in which the command runs the release's code."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", request.param, "proxy"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"The history does not have {request.param}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return {"PYTHONPATH": folder / "proxy"}


def test_what_the_release_left_is_served(released, url, start_upstream, spawn_proxy, connect):
    plain, guarded = start_upstream(), start_upstream(tokens={"alice": "alice", "own": "proxy"})
    plain.routes["/mcp"] = plain.dispatch  # whatever the query string
    servers = {"open": plain, "queried": plain, "guarded": guarded, "configured": guarded}
    upstreams = {name: {"url": server.url} for name, server in servers.items()}
    upstreams["queried"]["url"] += "?site=east"
    upstreams["configured"]["headers"] = {"Authorization": "Bearer own"}
    proxy = spawn_proxy(env=released, store_url=url, upstreams=upstreams)

    clients = {
        caller: connect(proxy.url_of(name) + query, **options) for caller, (name, query, options) in CALLERS.items()
    }
    delivered, task = start_flash(clients["anonymous"], plain, {"board": "delivered"})
    task.complete("delivered")
    delivered.result()
    left = {}
    for case in product(CALLERS, STATES, RETURNS):
        caller, state, _ = case
        call, task = left[case] = start_flash(clients[caller], servers[CALLERS[caller][0]], {"board": case})
        call.wait_for_event_id()
        disconnect(call, proxy)
        if state != "running":
            ended = metric(proxy, "calls_total")
            task.complete(str(case))
            wait_for_ending(proxy, ended + 1)
            task.forgotten = state == "forgotten upstream"
    # A stream begins only when all that came before it is stored.
    unwanted, unwanted_task = start_flash(clients["anonymous"], plain, {"board": "unwanted"})
    call_id = unwanted.wait_for_event_id().partition(".")[0]
    proxy.kill()
    cancel = [PROXY_COMMAND, "calls", "cancel", call_id, "--wait", "0"]
    subprocess.run(cancel, env=child_environment(released | {"MCP_TASK_PROXY_STORE_URL": url}), check=False)
    executions = plain.executions + guarded.executions

    del proxy.env["PYTHONPATH"]
    proxy.start()
    wait_until(lambda: unwanted_task.cancels, "the operator's cancel")
    for case, (call, task) in left.items():
        caller, _, way = case
        print(case)
        returned = call if way == "resume" else repeat_flash(clients[caller], proxy, {"board": case})
        task.complete(str(case))
        assert (returned.text() if way == "resume" else rejoined_text(returned)) == str(case)
    assert plain.executions + guarded.executions == executions
    start_flash(clients["anonymous"], plain, {"board": "delivered"})


@pytest.mark.anyio
async def test_a_large_result_and_an_unknown_outcome_get_the_new_formats_lifetime(
    released, url, new_store, upstream, spawn_proxy, connect
):
    proxy = spawn_proxy(upstream, env=released, store_url=url)
    client, log = connect(proxy), "erased\n" * 500_000
    for board, ending in (("large", lambda task: task.complete(log)), ("vanished", lambda task: task.forget())):
        call, task = start_flash(client, upstream, {"board": board})
        call.wait_for_event_id()
        disconnect(call, proxy)
        ending(task)
    wait_for_ending(proxy, 2)
    assert proxy.stop() == 0
    upstream.tasks[0].forget()

    del proxy.env["PYTHONPATH"]
    proxy.start()
    wait_until(lambda: metric(proxy, "unknown_outcomes") == 1, "the old call to be counted", interval=0.05)
    store = new_store()
    calls = await store.find("calls")

    async def kept_for_days():
        entries = await store.read([*calls, *(key.replace("call:", "result:") for key in calls)])
        return [entry.ttl > 24 * 3600 for entry in entries] == [True] * 3

    await until(kept_for_days)
    assert (rejoined_text(client.call("flash", {"board": "large"})), upstream.executions) == (log, 2)


def test_a_new_process_waits_for_an_old_one_and_says_why(released, url, upstream, spawn_proxy, launch, connect):
    old = spawn_proxy(upstream, env=released, store_url=url, drain_seconds=0)
    new = launch(ProxyProcess, upstream_url=upstream.url, store_url=url)
    wait_until(lambda: "Stop the older proxies" in new.log, "the new process to say why it waits")
    client = connect(old)
    call, task = start_flash(client, upstream)
    assert old.stop() == 0

    client.url = new.wait_until_ready().url
    task.complete("flashed")
    assert (call.text(), upstream.executions) == ("flashed", 1)
    assert old.spawn().wait() != 0
    assert "has format 3" in old.log
