"""Who may talk to the proxy at all: `Host`, `Origin`, CORS, and the refusal to start exposed."""

import asyncio
import subprocess

import httpx
import pytest
from starlette.routing import Mount, Router

from mcp_task_proxy import create_app
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.settings import Settings
from tests.support import MODERN, PROXY_COMMAND, child_environment

APP = "https://app.example.com"
METADATA = "/.well-known/oauth-protected-resource/mcp"
LENDING = {"lab": {"url": "http://127.0.0.1:1/mcp", "headers": {"authorization": "Bearer lent"}}}


@pytest.fixture
def proxy(start_proxy, upstream):
    hosts = ["mcp.example.com", "*.lab.example.com", "pinned.example.com:8443"]
    return start_proxy(upstream, allowed_hosts=hosts, allowed_origins=[APP])


@pytest.fixture
def client(connect, proxy):
    return connect(proxy, MODERN)


def preflight(proxy, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,mcp-param-x"}
    return httpx.options(proxy.url, headers={"Origin": origin, **asked}, trust_env=False)


def test_loopback_and_configured_hosts_are_served(client):
    loopback = ["localhost", "LOCALHOST:8080", "127.0.0.1:1", "[::1]:8080"]
    for host in [*loopback, "mcp.example.com", "MCP.example.com:443", "a.lab.example.com", "pinned.example.com:8443"]:
        assert client.call("echo", headers={"Host": host}).response.status == 200, host


def test_another_host_is_refused_with_the_setting_to_change(client, upstream):
    lookalikes = ["localhost.example.net", "127.0.0.1.example.net", "mcp.example.com.example.net", "xlab.example.com"]
    for host in [*lookalikes, "example.net", "pinned.example.com:80", ""]:
        response = client.call("echo", headers={"Host": host}).response
        assert response.status == 403 and b"allowed_hosts" in response.body, host
    assert upstream.requests == []


def test_loopback_and_configured_origins_are_served_with_cors(client):
    for origin in ["http://localhost:6274", "https://127.0.0.1", "http://[::1]:3000", APP]:
        response = client.call("echo", headers={"Origin": origin}).response
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, origin)
        assert "origin" in response.headers["vary"].lower()
        assert "access-control-allow-credentials" not in response.headers


def test_another_origin_is_refused_with_the_setting_to_change(client, upstream):
    lookalikes = ["http://localhost.example.net", "http://app.example.com", f"{APP}:8443", f"{APP}.example.net"]
    for origin in [*lookalikes, "null", "file://localhost", ""]:
        response = client.call("echo", headers={"Origin": origin}).response
        assert response.status == 403 and b"allowed_origins" in response.body, origin
        assert "access-control-allow-origin" not in response.headers
    assert upstream.requests == []


@pytest.mark.parametrize("foreign", [{"Host": "example.net"}, {"Origin": "https://example.net"}])
def test_the_guards_cover_every_method_and_the_oauth_metadata(proxy, connect, foreign):
    client = connect(proxy)

    assert client.get(headers=foreign).status == 403
    assert client.delete(headers=foreign).status == 403
    assert proxy.get(METADATA, headers=foreign).status_code == 403
    assert client.call("echo").text() == "echo"


@pytest.mark.parametrize(("header", "setting"), [("Host", "allowed_hosts"), ("Origin", "allowed_origins")])
def test_a_refusal_is_logged_but_a_flood_of_them_is_not(proxy, caplog, header, setting):
    for number in range(20):
        assert proxy.get(["/mcp", METADATA][number % 2], headers={header: f"n{number}.example"}).status_code == 403

    assert len(caplog.messages) == 5
    assert f'header={header} value=n0.example remedy="add it to {setting}"' in caplog.messages[0]


@pytest.mark.parametrize("prefix", ["", "/a/tools"], ids=["stripped", "kept"])
def test_the_public_urls_host_and_path_are_served(upstream, start_proxy, connect, prefix):
    public = {"public_url": "https://gw.example:8443/a/tools/", "upstreams": {"lab": {"url": upstream.url}}}
    proxy = start_proxy(upstream, **public)

    for path, host in [("/mcp", "gw.example:8443"), ("/lab/mcp/", "gw.example")]:
        assert connect(proxy.origin + prefix + path, headers={"Host": host}).call("echo").text() == "echo"
    assert proxy.get(f"{prefix}/mcp", headers={"Host": "x.gw.example"}).status_code == 403
    assert (proxy.get(f"{prefix}/readyz").status_code, proxy.get("/a/mcp").status_code) == (200, 404)


def test_a_star_allows_any_host_and_origin(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, allowed_hosts=["*"], allowed_origins=["*"])

    assert connect(proxy, headers={"Host": "example.net", "Origin": APP}).call("echo").text() == "echo"


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics"])
def test_probes_need_no_token_and_no_allowed_host(upstream, start_proxy, path):
    proxy = start_proxy(upstream, auth_tokens=["door-key"])

    assert proxy.get(path, headers={"Host": "pod.example.net"}).status_code == 200


def test_a_preflight_needs_no_token_but_an_allowed_origin(upstream, start_proxy):
    proxy = start_proxy(upstream, allowed_origins=[APP], auth_tokens=["door-key"])
    allowed = preflight(proxy, APP)

    assert allowed.is_success and allowed.headers["access-control-allow-origin"] == APP
    assert allowed.headers["access-control-allow-headers"] == "authorization,mcp-param-x"
    assert "DELETE" in allowed.headers["access-control-allow-methods"]
    assert preflight(proxy, "https://example.net").status_code == 403
    assert upstream.requests == []


def test_a_page_can_read_its_session_id_its_stream_and_a_challenge(start_upstream, start_proxy, connect):
    proxy = start_proxy(start_upstream(tokens={"good": "alice"}), allowed_origins=[APP])
    client = connect(proxy, token="good", headers={"Origin": APP})
    stream = client.call("flash").response
    challenge = client.call("echo", headers={"Authorization": None}).response

    assert "mcp-session-id" in client.responses[0].headers["access-control-expose-headers"]
    assert stream.is_stream and stream.headers["access-control-allow-origin"] == APP
    assert challenge.status == 401 and "www-authenticate" in challenge.headers["access-control-expose-headers"]


def test_the_upstream_sees_its_own_host_and_has_no_say_in_cors(client, upstream):
    def permissive(request):
        request.response_headers |= {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Credentials": "true"}
        return "done"

    upstream.tool("open", permissive)
    response = client.call("open", headers={"Host": "mcp.example.com", "Origin": APP}).response

    assert response.headers["access-control-allow-origin"] == APP
    assert "access-control-allow-credentials" not in response.headers
    assert upstream.calls[0].headers["host"] == f"127.0.0.1:{upstream.port}"
    assert "origin" not in upstream.calls[0].headers


@pytest.mark.parametrize("content_type", ["text/plain", "application/x-www-form-urlencoded"])
def test_a_body_that_a_form_could_post_is_refused(client, upstream, content_type):
    assert client.call("echo", headers={"Content-Type": content_type}).response.status == 415
    assert upstream.requests == []


# `create_app` opens no socket, so nothing below listens on the hosts that it names.


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "proxy.example.com"])
@pytest.mark.parametrize("credential", ["headers", "header_files", "client_cert"])
def test_the_proxy_will_not_lend_its_credential_to_a_network(tmp_path, host, credential):
    secret = tmp_path / "secret"
    secret.write_text("lent")
    value = {"headers": {"x-api-key": "lent"}, "header_files": {"x-api-key": secret}, "client_cert": secret}[credential]
    settings = Settings(host=host, upstreams={"lab": {"url": "http://127.0.0.1:1/mcp", credential: value}})

    with pytest.raises(StartupError, match=r"upstreams\.lab.*auth_tokens.*allow_anonymous"):
        create_app(settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"host": "127.0.0.1", "upstreams": LENDING},
        {"host": "::1", "upstreams": LENDING},
        {"host": "localhost", "upstreams": LENDING},
        {"host": "0.0.0.0", "upstreams": LENDING, "auth_tokens": ["door-key"]},
        {"host": "0.0.0.0", "upstreams": LENDING, "allow_anonymous": True},
        {"host": "0.0.0.0", "upstream_url": "http://127.0.0.1:1/mcp"},
    ],
)
def test_it_starts_when_private_or_guarded_or_with_nothing_to_lend(tmp_path, settings):
    assert callable(create_app(Settings(store_url=f"sqlite:///{tmp_path}/store.db", **settings)))


def test_the_command_refuses_to_start_exposed_in_one_line(tmp_path):
    environment = {
        "XDG_STATE_HOME": tmp_path,
        "MCP_TASK_PROXY_UPSTREAMS__LAB__URL": "http://127.0.0.1:1/mcp",
        "MCP_TASK_PROXY_UPSTREAMS__LAB__HEADERS__AUTHORIZATION": "Bearer hunter2",
    }
    command = [PROXY_COMMAND, "serve", "--host", "192.0.2.1"]  # reserved for examples, so it cannot be bound
    run = subprocess.run(command, env=child_environment(environment), capture_output=True, text=True, timeout=60)

    [line] = run.stderr.splitlines()
    assert run.returncode != 0 and "auth_tokens" in line and "hunter2" not in line


@pytest.mark.parametrize(("path", "status"), [("/lab/healthz", 200), ("/lab/lab/healthz", 404), ("/lab/", 404)])
def test_an_application_can_mount_the_proxy_under_a_prefix(tmp_path, path, status):
    app = create_app(Settings(upstream_url="http://127.0.0.1:1/mcp", store_url=f"sqlite:///{tmp_path}/store.db"))

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(Router([Mount("/lab", app)]))) as http:
            return await http.get(f"http://localhost{path}")

    assert asyncio.run(get()).status_code == status
