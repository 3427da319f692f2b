"""Real clients read a slow resource, and get a response in a form that they can take."""

import time

import pytest

from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.real_clients import Driver, Job
from tests.support.task_server import UNCACHED, TaskServer

URI = "lab://capture"


def with_resource(server, handler):
    capabilities = {"resources": {}, "tools": {}}
    server.capabilities = server.discovery["capabilities"] = capabilities
    server.methods["resources/read"] = handler
    return server


def test_ai_sdk_1_gets_an_answer_when_the_stream_must_end_first(running, start_proxy, start_client):
    server = with_resource(running(LegacyTaskServer()), lambda request: request.write(b"id: 1\ndata: \n\n"))
    outcome = start_client("ai-sdk-1", start_proxy(server, max_stream_seconds=2), "", resource=URI, limit=30).outcome()

    assert "the response had to end before the upstream answered" in outcome.error


@pytest.mark.parametrize("client", ["mcp-2", "mcp-2-modern"])
def test_mcp_2_gets_a_resource_too_large_for_an_event_as_it_does_directly(running, start_proxy, launch, client):
    samples = "x" * 2_000_000

    def read(request):
        time.sleep(1)
        return {"contents": [{"uri": URI, "text": samples}], **UNCACHED}

    servers = [with_resource(running(kind()), read) for kind in (LegacyTaskServer, TaskServer)]
    routes = [servers[0], *(start_proxy(server, keepalive_seconds=0.2) for server in servers)]
    driver = launch(Driver, client, [Job(route.url, "", resource=URI) for route in routes])

    sizes = [len(driver.outcome(index).result["contents"][0]["text"]) for index in range(len(routes))]
    assert sizes == [len(samples)] * len(routes)
