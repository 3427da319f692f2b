"""The two credential modes, TLS to the upstream, and where a secret must never end up."""

import logging
import ssl

import pytest
import trustme

from mcp_task_proxy.errors import StartupError
from tests.support import CONFIRMED, MODERN, both_eras, elicitation, text_of
from tests.support.calls import OWN_META


@pytest.fixture
def upstream(start_upstream):
    return start_upstream(tokens={"alice-token": "alice", "proxy-token": "proxy"})


@pytest.fixture
def start_lab(start_proxy):
    """The URL of a proxy with one upstream, named `lab`."""

    def start_lab(upstream, auth_tokens=None, **lab):
        return start_proxy(upstreams={"lab": {"url": upstream.url, **lab}}, auth_tokens=auth_tokens).url_of("lab")

    return start_lab


def run_task(client, upstream, **options):
    earlier = len(upstream.tasks)
    call = client.call("flash", **options)
    upstream.wait_for_task(earlier).complete("flashed")
    assert call.text() == "flashed"


def values_of(header, upstream):
    return {request.headers.get(header) for request in upstream.requests}


# The client's credentials


@both_eras
def test_the_clients_headers_go_on_the_call_and_its_polls(upstream, proxy, connect, revision):
    run_task(connect(proxy, revision, token="alice-token", headers={"X-Tenant": "east"}), upstream)

    assert values_of("authorization", upstream) == {"Bearer alice-token"}
    assert values_of("x-tenant", upstream) == {"east"}


def test_hop_by_hop_headers_stop_at_the_proxy(upstream, proxy, connect):
    one_hop = {"Proxy-Authorization": "Basic eDp5", "Connection": "x-hop", "X-Hop": "1"}
    run_task(connect(proxy, token="alice-token", headers=one_hop), upstream)

    assert values_of("proxy-authorization", upstream) == values_of("x-hop", upstream) == {None}


@pytest.mark.parametrize(
    ("revision", "method"),
    [
        ("2025-11-25", "initialize"),
        ("2025-11-25", "tools/list"),
        ("2025-11-25", "tools/call"),
        (MODERN, "server/discover"),
        (MODERN, "tools/call"),
        (MODERN, "subscriptions/listen"),
    ],
)
def test_a_challenge_reaches_the_client(upstream, proxy, connect, revision, method):
    client = connect(proxy, revision, token="alice-token")
    upstream.expire("alice-token")
    response = client.request(method, {"name": "flash"}).response

    assert (response.status, response.headers["www-authenticate"]) == (401, upstream.challenge)


@both_eras
def test_a_demand_for_more_scope_arrives_whole(upstream, proxy, connect, revision):
    challenge = 'Bearer error="insufficient_scope", scope="boards:write"'
    upstream.tool("flash", lambda request: request.respond(403, b"More scope", {"WWW-Authenticate": challenge}))
    response = connect(proxy, revision, token="alice-token").call("flash").response

    assert (response.status, response.headers["www-authenticate"], response.body) == (403, challenge, b"More scope")


def test_a_challenge_that_comes_after_the_stream_began_is_an_error_result(upstream, start_proxy, connect):
    upstream.tool("flash", lambda request: None)
    call = connect(start_proxy(upstream, keepalive_seconds=0.05), token="alice-token").call("flash")
    call.wait_for_event_id()
    upstream.wait_for_call().respond(401)

    assert call.result()["_meta"][OWN_META]["outcome"] == "not_started"
    assert "401" in call.text()


def test_a_redirect_is_not_followed_with_the_credentials(upstream, start_upstream, proxy, connect):
    elsewhere = start_upstream()
    upstream.tool("flash", lambda request: request.respond(307, headers={"Location": elsewhere.url}))

    assert "307" in connect(proxy, token="alice-token").call("flash").text()
    assert elsewhere.requests == []


# The proxy's own credentials


@both_eras
def test_configured_headers_replace_the_clients_credentials(upstream, start_lab, connect, revision):
    url = start_lab(upstream, headers={"Authorization": "Bearer proxy-token"})
    run_task(connect(url, revision, token="alice-token", headers={"X-Api-Key": "mine", "X-Trace": "1"}), upstream)

    assert values_of("authorization", upstream) == {"Bearer proxy-token"}
    assert values_of("x-api-key", upstream) == {None}
    assert values_of("x-trace", upstream) == {"1"}


def test_a_client_cannot_override_or_strip_a_configured_header(upstream, start_lab, connect):
    url = start_lab(upstream, headers={"Authorization": "Bearer proxy-token", "X-Role": "reader"})
    run_task(connect(url, headers={"X-Role": "admin"}), upstream)
    run_task(connect(url, headers={"Connection": "x-role"}), upstream)

    assert values_of("x-role", upstream) == {"reader"}


def test_a_header_can_come_from_a_file(upstream, start_lab, connect, tmp_path):
    (tmp_path / "token").write_text("Bearer proxy-token\n")
    run_task(connect(start_lab(upstream, header_files={"authorization": tmp_path / "token"})), upstream)

    assert values_of("authorization", upstream) == {"Bearer proxy-token"}


def test_one_upstreams_credential_never_goes_to_another(upstream, start_upstream, start_proxy, connect):
    other = start_upstream()
    proxy = start_proxy(
        other, upstreams={"lab": {"url": upstream.url, "headers": {"Authorization": "Bearer proxy-token"}}}
    )
    run_task(connect(proxy.url_of("lab")), upstream)
    run_task(connect(proxy), other)

    assert values_of("authorization", other) == {None}


@pytest.mark.parametrize(
    ("revision", "method"),
    [
        ("2025-11-25", "initialize"),
        ("2025-11-25", "tools/call"),
        (MODERN, "server/discover"),
        (MODERN, "tools/call"),
        (MODERN, "subscriptions/listen"),
    ],
)
def test_a_refusal_of_the_proxys_credential_is_no_challenge(upstream, start_lab, connect, revision, method):
    client = connect(start_lab(upstream, headers={"Authorization": "Bearer proxy-token"}), revision)
    upstream.expire("proxy-token")
    response = client.request(method, {"name": "flash"}).response

    assert response.status not in (401, 403) and "www-authenticate" not in response.headers
    assert b"upstreams.lab.headers" in response.body and b"proxy-token" not in response.body


def test_the_operator_hears_that_the_proxys_credential_is_refused(upstream, start_lab, connect, caplog):
    client = connect(start_lab(upstream, headers={"Authorization": "Bearer stale"}), initialize=False)
    client.request("initialize", {"protocolVersion": "2025-11-25"}).error()

    assert "upstreams.lab.headers" in caplog.text


def test_without_one_of_the_auth_tokens_nothing_is_forwarded(upstream, start_lab, connect):
    url = start_lab(upstream, auth_tokens=["first", "second"], headers={"Authorization": "Bearer proxy-token"})
    for shown in (None, "Bearer", "Bearer firs", "Bearer first2", "Bearer FIRST", "Basic first", b"Bearer \xff"):
        client = connect(url, MODERN, headers={"Authorization": shown})
        for response in (client.call("echo").response, client.get(), client.delete()):
            assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer"), shown
    assert upstream.requests == []


def test_each_auth_token_opens_the_proxy_and_none_is_forwarded(start_upstream, start_lab, connect):
    upstream = start_upstream()
    url = start_lab(upstream, auth_tokens=["first", "second"])
    for shown in ("Bearer first", "bearer second"):
        run_task(connect(url, headers={"Authorization": shown}), upstream)

    assert values_of("authorization", upstream) == {None}


def test_a_session_is_no_use_without_the_token_that_opened_it(start_upstream, start_lab, connect):
    client = connect(start_lab(start_upstream(), auth_tokens=["first", "second"]), token="first")

    assert client.call("echo", headers={"Authorization": None}).response.status == 401
    assert client.call("echo", headers={"Authorization": "Bearer second"}).response.status == 404


# TLS


@pytest.fixture
def authority():
    return trustme.CA()


@pytest.fixture
def pem(tmp_path_factory):
    def pem(blob):
        path = tmp_path_factory.mktemp("tls") / "file.pem"
        blob.write_to_path(path)
        return path

    return pem


@pytest.fixture
def start_tls_upstream(start_upstream, authority):
    def start_tls_upstream(name="127.0.0.1", *, mutual=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(name).configure_cert(context)
        if mutual:
            authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return start_upstream(tls=context)

    return start_tls_upstream


def test_an_upstream_is_trusted_by_its_ca_bundle(start_tls_upstream, start_lab, connect, authority, pem):
    upstream = start_tls_upstream()

    run_task(connect(start_lab(upstream, ca_bundle=pem(authority.cert_pem))), upstream)


@pytest.mark.parametrize(
    ("fault", "words"), [("no bundle", "issuer"), ("other authority", "issuer"), ("other name", "mismatch")]
)
def test_an_untrusted_upstream_is_sent_nothing(start_tls_upstream, start_lab, connect, authority, pem, fault, words):
    upstream = start_tls_upstream("other.example.com" if fault == "other name" else "127.0.0.1")
    trusted = {"other authority": trustme.CA(), "other name": authority}.get(fault)
    client = connect(start_lab(upstream, ca_bundle=trusted and pem(trusted.cert_pem)), MODERN)
    result = client.call("flash").result()

    assert result["_meta"][OWN_META]["outcome"] == "not_started"
    assert "TLS" in text_of(result) and words in text_of(result)
    assert upstream.requests == []


@pytest.mark.parametrize("files", ["one file", "two files"])
def test_the_proxy_shows_its_client_certificate(start_tls_upstream, start_lab, connect, authority, pem, files):
    upstream, own = start_tls_upstream(mutual=True), authority.issue_cert("proxy.example.com")
    certificate = {
        "one file": {"client_cert": pem(own.private_key_and_cert_chain_pem)},
        "two files": {"client_cert": pem(own.cert_chain_pems[0]), "client_key": pem(own.private_key_pem)},
    }[files]

    run_task(connect(start_lab(upstream, ca_bundle=pem(authority.cert_pem), **certificate)), upstream)


def test_a_missing_client_certificate_gives_an_error_result(start_tls_upstream, start_lab, connect, authority, pem):
    upstream = start_tls_upstream(mutual=True)
    client = connect(start_lab(upstream, ca_bundle=pem(authority.cert_pem)), MODERN)

    assert client.call("flash").result()["isError"]
    assert upstream.requests == []


@pytest.mark.parametrize("setting", ["ca_bundle", "client_cert"])
def test_a_file_that_is_not_pem_stops_the_start(start_tls_upstream, start_lab, tmp_path, setting):
    (tmp_path / "wrong.pem").write_text("not a certificate")

    with pytest.raises(StartupError, match=rf"upstreams\.lab.*{setting}"):
        start_lab(start_tls_upstream(), **{setting: tmp_path / "wrong.pem"})


# What is kept


@pytest.mark.parametrize("mode", ["client's", "proxy's"])
def test_no_secret_reaches_the_log_the_metrics_or_the_store(start_upstream, start_proxy, connect, caplog, mode):
    caplog.set_level(logging.DEBUG, "mcp_task_proxy")
    upstream = start_upstream()

    def flash(request):
        request.response_headers["Set-Cookie"] = "route=SECRET-from-upstream"
        return upstream.create_task(request)

    upstream.tool("flash", flash)
    upstream.routes["/mcp"] = upstream.dispatch  # whatever the query
    lab = {"url": f"{upstream.url}?key=SECRET-query"}
    if mode == "proxy's":
        lab["headers"] = {"x-own": "SECRET-own"}
    proxy = start_proxy(upstreams={"lab": lab}, auth_tokens=["SECRET-token"] if mode == "proxy's" else None)
    headers = {"X-Api-Key": "SECRET-key", "Cookie": "user=SECRET-cookie"}
    client = connect(proxy.url_of("lab"), token="SECRET-token", headers=headers, capabilities={"elicitation": {}})
    call = client.call("flash", {"password": "SECRET-argument"})
    task = upstream.wait_for_task()
    task.ask(pin=elicitation())
    client.reply(call.wait_for("elicitation/create"), CONFIRMED | {"content": {"pin": "SECRET-answer"}})
    call.follow_until(lambda: task.answers)
    call.cut()
    task.complete("flashed")
    assert call.text() == "flashed"
    client.call("echo", headers={"Authorization": "Bearer SECRET-wrong"}).response.wait_for_end()
    upstream.stop()
    failure = client.call("flash").text()
    metrics = proxy.get("/metrics").text
    proxy.stop()
    store = b"".join(path.read_bytes() for path in proxy.folder.rglob("*") if path.is_file()).decode("latin-1")

    assert task.id in store and task.id in caplog.text
    for place, content in {"log": caplog.text, "metrics": metrics, "store": store, "error": failure}.items():
        assert ("SECRET" in content, client.session_id in content) == (False, False), place
