"""Finding out that a server is legacy, and relaying all but its tool calls as they are."""

import asyncio
import time

import httpx
import pytest
from mcp import Client

from tests.support import CONFIRMED, LEGACY_REVISIONS, MODERN, ROOT, text_result, unavailable, wait_until
from tests.support.calls import OWN_META
from tests.support.environment import ENVIRONMENTS
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.processes import Process

ADA = ("greet", {"name": "Ada"})
ERROR_OF_NO_REQUEST = {"jsonrpc": "2.0", "id": "server-error", "error": {"code": -32603, "message": "Internal error"}}


@pytest.fixture(scope="module")
def legacy_servers(tmp_path_factory):
    """Two real servers, by how they answer. ADK 2.7 brings the SDK that they need."""
    environment = ENVIRONMENTS / "adk-2.7"
    if not (environment / ".ready").exists():
        unavailable("The adk-2.7 client is not set up: run `make clients`")
    servers = {framing: Process(tmp_path_factory.mktemp("legacy")) for framing in ("sse", "json")}
    for framing, server in servers.items():
        server.command = [environment / "bin/python", ROOT / "tests/support/legacy_server.py", server.port, framing]
        server.spawn()
    try:
        yield {framing: server.wait_until_ready() for framing, server in servers.items()}
    finally:
        for server in servers.values():
            server.kill()


@pytest.fixture
def legacy(legacy_servers):
    return legacy_servers["sse"]


@pytest.fixture
def scripted_legacy(running):
    return running(LegacyTaskServer())


@pytest.fixture
def relayed_client(scripted_legacy, start_proxy, connect):
    return connect(start_proxy(scripted_legacy))


def swap(gateway, server):
    gateway.backends = [server]
    gateway.drop_connections()


def try_to_initialize(client):
    params = {"protocolVersion": client.revision, "capabilities": {}, "clientInfo": {"name": "raw", "version": "1"}}
    return client.request("initialize", params)


@pytest.mark.parametrize("framing", ["sse", "json"])
@pytest.mark.parametrize("revision", LEGACY_REVISIONS)
def test_a_client_gets_what_it_would_get_directly(legacy_servers, start_proxy, connect, framing, revision):
    server = legacy_servers[framing]
    direct, proxied = connect(server, revision), connect(start_proxy(server), revision)

    assert proxied.initialized == direct.initialized
    assert proxied.request("tools/list").answer() == direct.request("tools/list").answer()
    assert proxied.call(*ADA).answer() == direct.call(*ADA).answer()
    assert proxied.request("no/such").answer() == direct.request("no/such").answer()


def test_the_session_is_the_upstreams_own(legacy, start_proxy, connect):
    client = connect(start_proxy(legacy))

    assert client.call(*ADA, url=legacy.url).text() == "Hello, Ada"
    assert client.delete().status == 200
    assert client.call(*ADA, url=legacy.url).response.status == 404
    assert client.call(*ADA).response.status == 404


def test_a_request_pushed_by_the_server_is_relayed_with_its_answer(legacy, start_proxy, connect):
    client = connect(start_proxy(legacy), capabilities={"elicitation": {}})
    call = client.call("erase")

    assert client.reply(call.wait_for("elicitation/create"), CONFIRMED).status == 202
    assert call.text() == "The answer was accept"


def test_a_session_outlives_a_restart_of_the_proxy(legacy, start_proxy, connect):
    proxy = start_proxy(legacy)
    client = connect(proxy)
    proxy.restart()

    assert client.call(*ADA).text() == "Hello, Ada"


@pytest.mark.parametrize("framing", ["sse", "json"])
def test_a_slow_answer_gains_keepalives(legacy_servers, start_proxy, connect, tmp_path, framing):
    client = connect(start_proxy(legacy_servers[framing], keepalive_seconds=0.05))
    call = client.call("wait_for_file", {"path": str(tmp_path / "go")})
    wait_until(lambda: len(call.response.comments) >= 3, "keepalives")
    (tmp_path / "go").touch()

    assert call.text() == "found"
    assert call.response.headers["x-accel-buffering"] == "no"


def test_a_client_that_accepts_only_json_is_kept_alive_with_whitespace(legacy_servers, start_proxy, connect, tmp_path):
    client = connect(start_proxy(legacy_servers["json"], keepalive_seconds=0.05))
    call = client.call("wait_for_file", {"path": str(tmp_path / "go")}, headers={"Accept": "application/json"})
    wait_until(lambda: call.response.received.startswith(b"   "), "whitespace")
    (tmp_path / "go").touch()

    assert call.text() == "found"


def test_the_standalone_stream_gains_keepalives(legacy, start_proxy, connect):
    stream = connect(start_proxy(legacy, keepalive_seconds=0.05)).get()
    wait_until(lambda: len(stream.comments) >= 3, "keepalives")

    assert (stream.status, stream.ending) == (200, None)


def test_a_modern_client_gets_the_refusal_that_tells_it_to_fall_back(legacy, start_proxy, connect):
    direct = connect(legacy, MODERN).request("server/discover")
    proxied = connect(start_proxy(legacy), MODERN).request("server/discover")

    assert proxied.response.status == direct.response.status == 400
    assert proxied.error() == direct.error()


def test_the_sdk_falls_back_to_initialize(legacy, start_proxy):
    async def greet(url):
        async with Client(url, mode="auto") as client:
            return client.protocol_version, (await client.call_tool(*ADA)).content[0].text

    assert asyncio.run(greet(start_proxy(legacy).url)) == ("2025-11-25", "Hello, Ada")


@pytest.mark.parametrize(
    "refusal",
    [
        pytest.param(lambda request: request.respond(400, b"Bad Request"), id="plain 400"),
        pytest.param(lambda request: request.respond(404), id="empty 404"),
        pytest.param(lambda request: request.respond(405), id="405"),
        pytest.param(lambda request: request.error(-32601, "Method not found"), id="unknown method"),
        pytest.param(
            lambda request: request.error(-32022, "Unsupported", status=400, data={"supported": ["2025-11-25"]}),
            id="only legacy versions",
        ),
    ],
)
def test_a_refusal_of_discovery_that_is_not_modern_means_legacy(upstream, proxy, connect, refusal):
    upstream.intercept("server/discover", refusal)
    upstream.intercept("initialize", lambda request: {"instructions": "The upstream's own answer"})

    assert connect(proxy).initialized["instructions"] == "The upstream's own answer"


def assert_the_next_session_is_bridged(upstream, proxy, connect):
    call = connect(proxy).call("flash")
    upstream.wait_for_task().complete("bridged")
    assert call.text() == "bridged"


NO_VERDICT = [
    pytest.param(lambda request: request.respond(500), id="500"),
    pytest.param(lambda request: request.respond(200), id="empty 200"),
    pytest.param(lambda request: request.respond(401), id="401"),
    pytest.param(lambda request: request.respond(429), id="429"),
    pytest.param(lambda request: request.error(-32603, "Broken"), id="internal error"),
    pytest.param(lambda request: request.drop(), id="dropped"),
]


@pytest.mark.parametrize("trouble", NO_VERDICT)
def test_a_legacy_server_works_whatever_it_makes_of_discovery(scripted_legacy, start_proxy, connect, trouble):
    scripted_legacy.intercept("server/discover", *[trouble] * 9)
    proxy = start_proxy(scripted_legacy)
    client = connect(proxy)
    assert client.call("echo").text() == "echo"
    proxy.restart()
    assert client.call("echo").text() == "echo"


@pytest.mark.parametrize("trouble", NO_VERDICT)
def test_after_a_probe_that_proves_nothing_the_next_session_asks_again(upstream, proxy, connect, trouble):
    upstream.intercept("server/discover", trouble)

    assert "error" in try_to_initialize(connect(proxy, initialize=False)).answer()
    assert_the_next_session_is_bridged(upstream, proxy, connect)


def test_a_session_that_was_relayed_in_doubt_goes_on_once_the_server_is_known_to_be_modern(upstream, proxy, connect):
    def initialize(request):
        request.response_headers["Mcp-Session-Id"] = "upstream-session"
        return {"protocolVersion": "2025-11-25"}

    upstream.intercept("server/discover", lambda request: request.respond(502))
    upstream.intercept("initialize", initialize)
    relayed = connect(proxy)
    assert_the_next_session_is_bridged(upstream, proxy, connect)
    upstream.intercept("ping", lambda request: {"from": "the upstream"})

    assert relayed.request("ping").result()["from"] == "the upstream"


def test_a_server_that_wants_credentials_gets_its_challenge_through(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={})
    response = try_to_initialize(connect(start_proxy(upstream), initialize=False)).response

    assert (response.status, response.headers["www-authenticate"]) == (401, upstream.challenge)


def test_a_modern_error_at_discovery_is_passed_on(upstream, proxy, connect):
    upstream.intercept("server/discover", lambda request: request.error(-32020, "Wrong", status=400))

    assert try_to_initialize(connect(proxy, initialize=False)).error() == {"code": -32020, "message": "Wrong"}
    assert not upstream.received("initialize")


def test_discovery_has_no_time_limit_of_its_own(upstream, start_proxy, connect):
    def cold_start(request):
        if request.extensions["timeout"]["read"] is not None:
            raise httpx.ReadTimeout("still starting")
        return httpx.Response(200, json={"jsonrpc": "2.0", "id": 1, "result": upstream.discovery})

    client = connect(start_proxy(upstream, transport=httpx.MockTransport(cold_start)), initialize=False)
    assert try_to_initialize(client).result()["instructions"] == "A scripted server."


@pytest.mark.parametrize("slow", ["server/discover", "initialize"])
def test_a_cold_start_is_waited_for_past_max_stream_seconds(scripted_legacy, start_proxy, connect, slow):
    scripted_legacy.intercept(slow, lambda request: time.sleep(0.3) or scripted_legacy.dispatch(request))

    assert connect(start_proxy(scripted_legacy, max_stream_seconds=0.1)).initialized["serverInfo"]["name"] == "old"


def test_discovery_is_given_up_with_its_client(upstream, proxy, connect):
    upstream.intercept("server/discover", lambda request: None)
    attempt = try_to_initialize(connect(proxy, initialize=False))
    [asked] = wait_until(lambda: upstream.received("server/discover"))
    attempt.cut()

    wait_until(lambda: asked.disconnected, "the proxy to hang up")


def test_an_outage_does_not_make_a_legacy_upstream_modern(legacy, start_gateway, start_proxy, connect):
    gateway = start_gateway(legacy)
    proxy = start_proxy(gateway)
    client = connect(proxy)
    swap(gateway, Process(proxy.folder))  # never started, so the gateway answers 502
    proxy.restart()

    assert client.call(*ADA).result()["isError"]
    swap(gateway, legacy)
    assert client.call(*ADA).text() == "Hello, Ada"


def test_after_an_upgrade_a_new_session_is_bridged(legacy, upstream, start_gateway, start_proxy, connect):
    gateway = start_gateway(legacy)
    proxy = start_proxy(gateway)
    assert connect(proxy).call(*ADA).text() == "Hello, Ada"
    swap(gateway, upstream)

    call = connect(proxy).call("flash")
    upstream.wait_for_task().complete("bridged")
    assert call.text() == "bridged"


def test_after_a_downgrade_a_new_session_is_relayed(legacy, upstream, start_gateway, start_proxy, connect):
    gateway = start_gateway(upstream)
    proxy = start_proxy(gateway)
    assert connect(proxy).call("echo").text() == "echo"
    swap(gateway, legacy)

    assert connect(proxy).call(*ADA).text() == "Hello, Ada"


@pytest.mark.parametrize("change", ["upgrade", "downgrade"])
def test_a_session_of_the_other_era_is_told_to_start_again(
    legacy, upstream, start_gateway, start_proxy, connect, change
):
    before, after = (legacy, upstream) if change == "upgrade" else (upstream, legacy)
    gateway = start_gateway(before)
    client = connect(start_proxy(gateway))
    swap(gateway, after)

    client.call("echo").response.wait_for_end()  # its rejection is the first sign of the change
    assert client.call("echo").response.status == 404
    assert upstream.executions == 0


@pytest.mark.parametrize(("method", "untouched"), [("prompts/get", True), ("tools/call", False)])
def test_bodies_and_headers_pass_unchanged(scripted_legacy, relayed_client, method, untouched):
    scripted_legacy.intercept(method, lambda request: text_result("done"))
    params = b'"params":{"name":"x","arguments":{"n":1e400}}'
    body = b'{"jsonrpc":"2.0",  "id":7,"method":"%b",%b}' % (method.encode(), params)

    assert relayed_client.post(body, headers={"Authorization": "Bearer mine"}).json()["id"] == 7
    [received] = scripted_legacy.received(method)
    assert received.body == body if untouched else params in received.body
    assert received.headers["mcp-session-id"] == relayed_client.session_id
    assert received.headers["mcp-protocol-version"] == "2025-11-25"
    assert received.headers["authorization"] == "Bearer mine"


def test_the_client_resumes_a_relayed_request_with_the_upstreams_event_ids(scripted_legacy, relayed_client):
    def break_off(request):
        request.write(b"id: stream-1_0\nretry: 10\ndata:\n\n")
        request.end()

    def replay(request):
        assert request.headers["last-event-id"] == "stream-1_0"
        request.event({"jsonrpc": "2.0", "id": 7, "result": text_result("replayed")})
        request.end()

    scripted_legacy.intercept("resources/read", break_off)
    scripted_legacy.on_get = replay

    assert relayed_client.request("resources/read", id=7).text() == "replayed"


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda request: request.drop(), id="dropped"),
        pytest.param(lambda request: request.respond(502, b"<html>"), id="502"),
        pytest.param(lambda request: request.respond(200, b"{"), id="not JSON"),
        pytest.param(lambda request: request.end(), id="empty stream"),
        pytest.param(lambda request: request.send(ERROR_OF_NO_REQUEST, status=500), id="an error of no request"),
    ],
)
def test_a_call_that_gets_no_answer_is_sent_once_and_its_outcome_called_unknown(scripted_legacy, relayed_client, fault):
    scripted_legacy.intercept("tools/call", fault)
    result = relayed_client.call("echo").result()

    assert result["isError"] and result["_meta"][OWN_META]["outcome"] == "unknown"
    assert len(scripted_legacy.received("tools/call")) == 1


def test_a_relayed_request_that_cannot_resume_is_answered_at_max_stream_seconds(scripted_legacy, start_proxy, connect):
    scripted_legacy.intercept("resources/read", lambda request: None)
    call = connect(start_proxy(scripted_legacy, max_stream_seconds=0.3)).request("resources/read")

    assert call.error()["data"][OWN_META]["outcome"] == "unknown"
    assert call.response.wait_for_end() == "clean"


@pytest.mark.parametrize("accept", ["application/json", "application/json, text/event-stream"])
def test_each_request_of_a_batch_that_gets_no_answer_is_told_so(scripted_legacy, start_proxy, connect, accept):
    client = connect(start_proxy(scripted_legacy), "2025-03-26")
    scripted_legacy.routes["/mcp"] = lambda request: request.drop()
    batch = [{"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "flash"}} for id in (1, 2)]
    response = client.post(batch, headers={"Accept": accept})
    response.wait_for_end()

    assert {each["id"]: each["result"]["_meta"][OWN_META]["outcome"] for each in response.messages} == {
        1: "unknown",
        2: "unknown",
    }


def test_one_legacy_looking_refusal_does_not_end_the_sessions_of_a_modern_upstream(upstream, client):
    upstream.intercept("tools/call", lambda request: request.error(-32600, "Bad request", status=400))

    assert client.call("echo").error()["code"] == -32600
    assert client.call("echo").text() == "echo"


def test_an_upstream_that_has_answered_as_modern_since_is_doubted_no_more(upstream, proxy, client, connect):
    upstream.intercept("tools/call", lambda request: request.error(-32600, "Bad request", status=400))
    modern = connect(proxy, MODERN)
    modern.call("echo").error()
    modern.call("echo").result()
    upstream.routes["/mcp"] = lambda request: request.respond(404, b"A gateway's page")

    assert client.request("ping").result() == {}


@pytest.mark.parametrize("answered", [0, 1])
def test_a_batch_that_is_answered_in_part_gets_the_rest_from_the_proxy(scripted_legacy, start_proxy, connect, answered):
    client = connect(start_proxy(scripted_legacy), "2025-03-26")
    given = [{"jsonrpc": "2.0", "id": id, "result": {}} for id in range(answered)]
    scripted_legacy.routes["/mcp"] = lambda request: request.send(given)
    *own, last = client.post([{"jsonrpc": "2.0", "id": id, "method": "ping"} for id in range(answered + 1)]).json()

    assert (own, last["id"], last["error"]["code"]) == (given, answered, -31000)


def test_a_probe_that_hangs_does_not_hold_up_a_call(scripted_legacy, start_proxy, connect):
    proxy = start_proxy(scripted_legacy, max_stream_seconds=10)
    client = connect(proxy)
    proxy.restart()
    scripted_legacy.intercept("server/discover", lambda request: None)
    scripted_legacy.intercept("tools/call", lambda request: text_result("done"))

    assert client.call("flash").text() == "done"
