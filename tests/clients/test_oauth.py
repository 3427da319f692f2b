"""To an OAuth client, the proxy and its upstream are one server."""

import asyncio
import logging
import sys

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.support import MODERN, ROOT, free_port
from tests.support.processes import Process

PUBLIC = "https://gw.example/tools"
RESOURCE = "/.well-known/oauth-protected-resource"
DOCUMENTS = (RESOURCE, "/.well-known/oauth-authorization-server", "/.well-known/openid-configuration")


async def sign_in_and_flash(url, mode):
    """The tool's result, and each URL that the user's browser was led through."""
    visited, visits = [], []

    async def browse(start):
        async with httpx.AsyncClient(follow_redirects=True, trust_env=False, timeout=30) as browser:
            page = await browser.get(start)
        visited.extend(response.url for response in [*page.history, page])

    async def open_url(start):
        visits.append(asyncio.create_task(browse(start)))

    async with (
        asyncio.timeout(60),
        httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), trust_env=False, timeout=30) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        result = await client.call_tool("flash", {"board": "a"})
        await asyncio.gather(*visits)
    return result, visited


def publish(upstream, path, body=b"{}", **headers):
    upstream.routes[path] = lambda request: request.respond(200, body, {"Content-Type": "application/json", **headers})


@pytest.mark.parametrize("prefix", ["", "/lab"])
def test_the_sdk_registers_signs_in_and_runs_a_task(launch, start_proxy, caplog, prefix):
    caplog.set_level(logging.INFO, "mcp_task_proxy")
    port = free_port()
    url = f"http://127.0.0.1:{port}/mcp"
    proxy = start_proxy(upstream_url=url, upstreams={"lab": {"url": url}})
    command = [sys.executable, ROOT / "tests/support/oauth_server.py", port, proxy.origin + prefix]
    launch(Process, command, port=port).wait_until_ready()
    public_url = f"{proxy.origin}{prefix}/mcp"

    for mode in ("legacy", "auto"):
        result, visited = asyncio.run(sign_in_and_flash(public_url, mode))

        assert result.content[0].text == "Flashed a"
        assert [page.params["resource"] for page in visited if page.port == port] == [public_url]
    assert caplog.text.count("task created") == 2


def test_with_a_public_url_the_sdk_signs_in_to_a_server_that_knows_nothing_of_the_proxy(launch, start_proxy):
    port, proxy_port = free_port(), free_port()
    command = [sys.executable, ROOT / "tests/support/oauth_server.py", port, f"http://127.0.0.1:{port}"]
    server = launch(Process, command, port=port).wait_until_ready()
    public = f"http://127.0.0.1:{proxy_port}/tools"
    start_proxy(server, port=proxy_port, public_url=public, upstreams={"lab": {"url": server.url}})

    for url, mode in [(f"{public}/mcp", "legacy"), (f"{public}/lab/mcp", "auto")]:
        result, visited = asyncio.run(sign_in_and_flash(url, mode))

        assert result.content[0].text == "Flashed a"
        assert [page.params["resource"] for page in visited if page.port == port] == [url]


@pytest.mark.parametrize("own_path", [f"{RESOURCE}/mcp", RESOURCE])
def test_metadata_names_the_public_url_wherever_a_client_looks(upstream, start_proxy, own_path):
    publish(upstream, own_path, b'{"resource":"http://inner/mcp","signed_metadata":"a","x":1e400}', ETag='"1"')
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url}}, public_url=PUBLIC)

    for path in (f"{RESOURCE}/tools/lab/mcp", f"/tools{RESOURCE}/lab/mcp", f"{RESOURCE}/lab/mcp", RESOURCE):
        response = proxy.get(path)
        assert response.text == f'{{"resource":"{PUBLIC}/lab/mcp","x":1e400}}', path
        assert "etag" not in response.headers


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ('Bearer scope="a b", resource_metadata="http://inner/x"', 'Bearer scope="a b", resource_metadata=OURS'),
        ("Bearer Resource_Metadata = http://[/x, error=a", "Bearer Resource_Metadata = OURS, error=a"),
        ("Bearer", "Bearer resource_metadata=OURS"),
        ('Bearer realm="resource_metadata=a"', 'Bearer resource_metadata=OURS, realm="resource_metadata=a"'),
        ('Basic realm="a, Bearer b", Bearer, DPoP', 'Basic realm="a, Bearer b", Bearer resource_metadata=OURS, DPoP'),
        ('Basic realm="a"', 'Basic realm="a"'),
    ],
)
def test_a_challenge_leads_to_the_proxys_metadata(upstream, start_proxy, connect, given, expected):
    upstream.tool("flash", lambda request: request.respond(403, b"", {"WWW-Authenticate": given}))
    response = connect(start_proxy(upstream, public_url=PUBLIC), MODERN).call("flash").response

    assert response.headers["www-authenticate"] == expected.replace("OURS", f'"{PUBLIC}{RESOURCE}/mcp"')


def test_metadata_is_found_where_the_challenge_says_and_a_refused_token_gets_a_hint(
    start_upstream, start_proxy, connect, caplog
):
    upstream = start_upstream(tokens={"good": "alice"})
    challenge = {"WWW-Authenticate": 'Bearer resource_metadata="http://inner/auth/about"'}
    upstream.tool("flash", lambda request: request.respond(401, b"", challenge))
    publish(upstream, "/auth/about", b'{"resource": "http://inner/mcp"}')
    proxy = start_proxy(upstream, public_url=PUBLIC)
    client = connect(proxy, MODERN, token="good")

    assert client.call("flash").response.status == 401
    assert proxy.get(f"{RESOURCE}/mcp").json() == {"resource": f"{PUBLIC}/mcp"}
    assert "audience" not in caplog.text
    assert client.call("flash").response.status == 401
    assert f"audience, have it accept {PUBLIC}/mcp" in caplog.text


def test_a_page_that_is_not_metadata_is_a_502(upstream, start_proxy):
    publish(upstream, f"{RESOURCE}/mcp", b"<html>")
    assert start_proxy(upstream, public_url=PUBLIC).get(f"{RESOURCE}/mcp").status_code == 502


@pytest.mark.parametrize("document", DOCUMENTS)
@pytest.mark.parametrize("suffix", ["", "/mcp"])
def test_metadata_is_relayed_as_it_is(upstream, proxy, document, suffix):
    publish(upstream, document + suffix, b'{"vendor":  1e400}', **{"Cache-Control": "max-age=60", "Set-Cookie": "a=b"})
    response = proxy.get(document + suffix, headers={"Authorization": "Bearer mine"})

    assert (response.content, response.headers["cache-control"]) == (b'{"vendor":  1e400}', "max-age=60")
    assert "set-cookie" not in response.headers
    assert "authorization" not in upstream.requests[0].headers


def test_each_route_has_its_own_upstreams_metadata(start_upstream, start_proxy):
    east, west = start_upstream(), start_upstream()
    publish(east, f"{RESOURCE}/east/mcp", b'"under its public path"')
    publish(west, f"{RESOURCE}/mcp", b'"under its own path"')
    proxy = start_proxy(upstreams={"east": {"url": east.url}, "west": {"url": west.url}})

    assert proxy.get(f"{RESOURCE}/east/mcp").json() == "under its public path"
    assert proxy.get(f"{RESOURCE}/west/mcp").json() == "under its own path"
    assert proxy.get(RESOURCE).status_code == 404


@pytest.mark.parametrize(("own", "tokens"), [({"x-api-key": "own"}, None), ({}, ["door-key"])])
def test_no_metadata_is_offered_where_a_clients_token_would_not_be_forwarded(upstream, start_proxy, own, tokens):
    publish(upstream, f"{RESOURCE}/lab/mcp")
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url, "headers": own}}, auth_tokens=tokens)

    assert proxy.get(f"{RESOURCE}/lab/mcp").status_code == 404
    assert upstream.requests == []


def test_no_other_page_of_the_upstream_is_reachable(upstream, proxy):
    for path in ("/admin", "/.well-known/other", f"{RESOURCE}/admin", f"{RESOURCE}/mcp/%2e%2e/%2e%2e/%2e%2e/admin"):
        assert proxy.get(path).status_code == 404, path
    assert upstream.requests == []


def test_metadata_of_an_upstream_that_is_down_is_a_502(upstream, proxy):
    upstream.stop()
    response = proxy.get(f"{RESOURCE}/mcp")

    assert response.status_code == 502 and "connection refused" in response.text
