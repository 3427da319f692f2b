"""A reload that changes what a caller may use tells that caller's clients, on whichever stream they listen."""

import pytest

from tests.commands.test_reload import reload
from tests.support import MODERN, wait_until
from tests.support.job_server import JobTools
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.task_server import TaskServer

CHANGED, MARKER = "notifications/tools/list_changed", "notifications/prompts/list_changed"


def callers(firmware_may_use):
    return {
        "firmware": {"tokens": ["firmware-token"], "allow": [firmware_may_use]},
        "other": {"tokens": ["other-token"], "allow": ["*"]},
    }


@pytest.mark.parametrize(
    ("kind", "revision"), [(TaskServer, "2025-11-25"), (TaskServer, MODERN), (LegacyTaskServer, "2025-11-25")]
)
def test_only_the_caller_whose_tools_changed_is_told(running, spawn_proxy, connect, kind, revision):
    server = running(kind())
    server.on_get = lambda request: request.open_stream() or server.listeners.append(request)
    proxy = spawn_proxy(server, callers=callers("default/echo"))
    clients = [connect(proxy, revision, token=token) for token in ("firmware-token", "other-token")]
    wanted = {"notifications": {"toolsListChanged": True}}
    told, untold = (
        client.request("subscriptions/listen", wanted) if revision == MODERN else client.listen() for client in clients
    )
    wait_until(lambda: len(server.listeners) == 2 and told.response.status == 200, "both to listen")

    reload(proxy, callers=callers("default/flash"))
    server.publish(MARKER)

    told.wait_for(CHANGED)
    assert revision == MODERN or clients[0].initialized["capabilities"]["tools"]["listChanged"]
    assert [tool["name"] for tool in clients[0].request("tools/list").result()["tools"]] == ["flash"]
    untold.wait_for(MARKER)
    assert not untold.received(CHANGED)


def test_a_new_job_is_announced_to_every_client(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstreams={"lab": {"url": upstream.url}})
    stream = connect(proxy.url_of("lab")).listen()
    stream.wait_for_event_id()

    reload(proxy, upstreams=JobTools(upstream).upstreams())

    assert stream.wait_for(CHANGED)
