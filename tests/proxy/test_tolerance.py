"""Answers and set-ups that work on a direct connection, and so must work through the proxy."""

import gzip
import json
import math
import ssl
import subprocess
import time
from contextlib import suppress
from datetime import UTC, datetime

import httpx
import pytest
import trustme

from mcp_task_proxy.cli import main
from mcp_task_proxy.core import endings
from mcp_task_proxy.upstream import transport
from tests.support import MODERN, require, text_of, wait_until
from tests.support.calls import outcome_and_repeat, start_flash, verdict, wait_for_ending
from tests.support.environment import PATIENCE
from tests.support.exchange import ExchangeHandler
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.protocol import CLIENT_CAPABILITIES, CLIENT_INFO, PROTOCOL_VERSION, routing_headers
from tests.support.raw_client import INFO
from tests.support.task_server import TaskServer

JSON = {"Content-Type": "application/json"}
EVENTS = {"Content-Type": "text/event-stream"}
FLASHED = b'{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"flashed"}]}}'


def answering(body, headers=JSON, encode=bytes):
    return lambda request: request.respond(200, encode(body.replace(b"ID", b"%d" % request.id)), headers)


@pytest.fixture
def start_lab(start_proxy):
    """A proxy whose upstream has a lock on `board`. Returns its URL."""

    def start_lab(upstream, **settings):
        return start_proxy(upstreams={"lab": {"url": upstream.url, "lock": ["board"], **settings}}).url_of("lab")

    return start_lab


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return authority


def server_context(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


# A refusal that comes before the request has been read


class EarlyRefusingHandler(ExchangeHandler):
    def do_POST(self):
        if int(self.headers["content-length"]) < 1_000_000:
            super().do_POST()
            return
        self.server.before_refusing()
        self.wfile.write(b"HTTP/1.1 %d No\r\nWWW-Authenticate: Bearer\r\n\r\nToo much" % self.server.status)
        self.close_connection = True


class EarlyRefuser(TaskServer):
    """Answers a large request as soon as `before_refusing` returns, and closes with most of it unread."""

    status = 413
    before_refusing = staticmethod(lambda: None)

    def serve(self, connection):
        if self._tls:
            connection = self._tls.wrap_socket(connection.dup(), server_side=True)
        with connection:
            EarlyRefusingHandler(connection, connection.getpeername(), self)


@pytest.mark.parametrize(("status", "secure"), [(413, False), (401, False), (413, True)])
def test_a_refusal_of_a_large_request_that_was_not_read_arrives(
    running, start_lab, connect, authority, tmp_path, status, secure
):
    upstream = running(EarlyRefuser(tls=server_context(authority) if secure else None))
    upstream.status, arguments = status, {"board": "a", "image": "x" * 5_000_000}
    assert connect(upstream, MODERN).call("flash", arguments).response.status == status
    client = connect(start_lab(upstream, ca_bundle=tmp_path / "ca.pem"))

    for _ in range(8):  # The proxy's write races with the server's close.
        call = client.call("flash", arguments)
        if status == 401:
            assert (call.response.status, call.response.headers["www-authenticate"]) == (401, "Bearer")
        else:
            assert outcome_and_repeat(call) == ("not_started", "safe")
            assert "HTTP 413" in text_of(call.result())
    assert client.call("echo", {"board": "a"}).text() == "echo"


def test_a_refusal_during_a_slow_upload_is_not_taken_for_one_of_the_result(running, client_of, monkeypatch):
    monkeypatch.setattr(endings, "IMMEDIATE_SECONDS", 0.1)
    upstream = running(EarlyRefuser())
    upstream.before_refusing = lambda: time.sleep(0.3)

    call = client_of(upstream).call("flash", {"image": "x" * 20_000_000})

    assert outcome_and_repeat(call) == ("not_started", "safe")


@pytest.fixture
def client_of(start_proxy, connect):
    return lambda upstream, **settings: connect(start_proxy(upstream, **settings))


# Odd answers. test_differential.py has many more, and the official client as their control.


@pytest.mark.parametrize("kind_of_server", [TaskServer, LegacyTaskServer])
def test_an_answer_that_an_sdk_reads_is_read(running, client_of, kind_of_server):
    spellings = {
        "no coding": answering(FLASHED, JSON | {"Content-Encoding": "none"}),
        "x-gzip": answering(FLASHED, JSON | {"Content-Encoding": "x-gzip"}, gzip.compress),
        "already inflated": answering(FLASHED, JSON | {"Content-Encoding": "gzip"}),
        "repeated length": lambda request: answering(
            FLASHED, JSON | {"content-length": len(FLASHED) - 2 + len(str(request.id))}
        )(request),
        "byte order mark": answering(b"\xef\xbb\xbf" + FLASHED),
        "batch": answering(b"[%b]" % FLASHED),
        "batch in an event": answering(b"data: [%b]\n\n" % FLASHED, EVENTS),
        "no blank line": answering(b"data: " + FLASHED, EVENTS),
        "not UTF-8": answering(FLASHED.replace(b"flashed", b"flashed\xff")),
    }
    upstream = running(kind_of_server())
    for name, handler in spellings.items():
        upstream.tool(name.replace(" ", "_"), handler)
    client = client_of(upstream)

    texts = {name: client.call(name.replace(" ", "_")).text() for name in spellings}

    assert texts == dict.fromkeys(spellings, "flashed") | {"not UTF-8": "flashed\ufffd"}


def test_a_tasks_result_keeps_nan_and_infinity_in_the_store(upstream, proxy, client):
    call, task = start_flash(client, upstream)
    call.wait_for_event_id()
    call.cut()
    task.complete("NaN", structuredContent={"volts": [math.nan, -math.inf], "note": 'a "NaN"'})
    wait_for_ending(proxy)
    task.forget()
    proxy.restart()

    assert json.dumps(call.result()["structuredContent"]) == r'{"volts": [NaN, -Infinity], "note": "a \"NaN\""}'
    assert call.text() == "NaN"


def test_a_list_of_tools_that_is_not_strict_json_is_still_narrowed_for_its_caller(running, start_proxy, connect):
    upstream = running(LegacyTaskServer())
    upstream.tools["flash"]["inputSchema"]["maximum"] = math.inf
    proxy = start_proxy(upstream, callers={"ci": {"tokens": ["ci"], "allow": ["default/echo"]}})

    assert [tool["name"] for tool in connect(proxy, token="ci").request("tools/list").result()["tools"]] == ["echo"]


@pytest.fixture
def show(capsys, monkeypatch):
    """What `calls show` prints about a call that brought no result, once that call is stored."""

    def show(proxy, call):
        def printed():
            main(["calls", "show", verdict(call)["callId"]])
            return capsys.readouterr().out

        monkeypatch.setenv("MCP_TASK_PROXY_STORE_URL", proxy.settings["store_url"])
        return wait_until(printed, "the call to be stored", interval=0.05)

    return show


def broken_off(request):
    request.write(b'data: {"result": "Wrote 512 blocks')
    request.drop()


UNREADABLE = {
    "not JSON": answering(b"Wrote 512 blocks" + b"." * 100_000),
    "a bad event": answering(b"data: {'text': 'Wrote 512 blocks'}\n\ndata: [DONE]\n\n", EVENTS),
    "another id": answering(b'data: {"jsonrpc":"2.0","id":-1,"result":{"text":"Wrote 512 blocks"}}\n\n', EVENTS),
    "broken off": broken_off,
    "too deep": answering(b'{"text": "Wrote 512 blocks", "tree": ' + b"[" * 300 + b"]" * 300 + b"}"),
}


@pytest.mark.parametrize("kind_of_server", [TaskServer, LegacyTaskServer])
def test_the_beginning_of_an_unreadable_answer_is_kept_for_the_operator(
    running, start_proxy, connect, show, caplog, kind_of_server
):
    upstream = running(kind_of_server())
    proxy = start_proxy(upstream)
    client = connect(proxy)

    for fault, handler in UNREADABLE.items():
        upstream.tool("odd", handler)
        call = client.call("odd")
        assert verdict(call)["outcome"] == "unknown", fault
        shown = show(proxy, call)
        assert "Wrote 512 blocks" in shown and len(shown) < 6000, fault
    assert "512 blocks" not in caplog.text


def test_the_beginning_of_an_unreadable_poll_is_kept(upstream, start_proxy, connect, show):
    proxy = start_proxy(upstream, upstream_outage_seconds=0.1)
    upstream.methods["tasks/get"] = UNREADABLE["not JSON"]
    polled = connect(proxy).call("flash")

    assert verdict(polled)["outcome"] == "out_of_contact"
    wait_until(lambda: "Wrote 512 blocks" in show(proxy, polled), "the failed poll to be stored")


def test_an_error_page_is_not_kept_since_it_may_repeat_credentials(upstream, start_proxy, connect, show):
    proxy = start_proxy(upstream, record_first="always")
    upstream.tool("odd", lambda request: request.respond(500, request.headers["authorization"].encode()))
    call = connect(proxy, token="a-secret").call("odd")

    wait_until(lambda: "HTTP 500" in show(proxy, call), "the outcome to be stored")
    assert "a-secret" not in show(proxy, call)


# Redirects and metadata behind a gateway


@pytest.mark.parametrize("forwarded", [{}, {"X-Forwarded-Host": "gw.example"}, {"Forwarded": 'host="gw.example"'}])
def test_a_redirect_that_names_the_gateways_scheme_or_host_is_followed(upstream, start_proxy, connect, forwarded):
    def strip_slash(request):
        scheme = request.headers.get("x-forwarded-proto", "http")
        host = "gw.example" if forwarded.keys() & request.headers.keys() else request.headers["host"]
        request.respond(307, headers={"Location": f"{scheme}://{host}/mcp"})

    forwarded = {name.lower(): value for name, value in forwarded.items()}
    upstream.routes["/mcp/"] = strip_slash
    assert connect(f"{upstream.url}/", MODERN).call("echo").response.headers["location"] == upstream.url
    proxy = start_proxy(upstream_url=f"{upstream.url}/")

    assert connect(proxy, headers={"X-Forwarded-Proto": "https", **forwarded}).call("echo").text() == "echo"


def test_metadata_whose_url_has_a_query_is_found(upstream, start_proxy, connect):
    def metadata(request):
        document = {"resource": upstream.url, "authorization_servers": ["https://login.example"]}
        request.respond(*((200, json.dumps(document).encode()) if request.path.endswith("?api=2&a=b%20c") else (404,)))

    location = f"{upstream.origin}/oauth/metadata?api=2&a=b%20c"
    challenge = {"WWW-Authenticate": f'Bearer resource_metadata="{location}"'}
    upstream.routes |= {"/oauth/metadata": metadata, "/mcp": lambda request: request.respond(401, headers=challenge)}
    direct = httpx.get(location, trust_env=False, verify=False).json()
    proxy = start_proxy(upstream, public_url="https://gw.example")

    given = connect(proxy, MODERN).call("echo").response.headers["www-authenticate"]

    path = given.split('"')[1].removeprefix("https://gw.example")
    assert proxy.get(path).json() == direct | {"resource": "https://gw.example/mcp"}


# TLS


def call_directly(upstream, context):
    """Call `echo` over TLS with no proxy in between, and return its text."""
    params = {"name": "echo", "_meta": {PROTOCOL_VERSION: MODERN, CLIENT_CAPABILITIES: {}, CLIENT_INFO: INFO}}
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": MODERN}
    response = httpx.post(
        upstream.url,
        json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params},
        headers=headers | routing_headers("tools/call", params),
        verify=context,
        trust_env=False,
        timeout=PATIENCE,
    )
    return text_of(response.json()["result"])


def test_an_authority_made_by_plain_openssl_is_trusted_as_before_python_3_13(
    running, start_lab, connect, tmp_path, monkeypatch
):
    def openssl(arguments):
        subprocess.run([require("openssl"), *arguments.split()], cwd=tmp_path, check=True, capture_output=True)

    def as_in_python_3_13(*args, usual=ssl.create_default_context, **options):
        context = usual(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    openssl(f"req -x509 {new_key} -keyout ca.key -out ca.pem -subj /CN=lab")
    openssl(f"req {new_key} -keyout server.key -out server.csr -subj /CN=server")
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
    openssl("x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile names -out server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    upstream = running(TaskServer(tls=context))
    before_3_13 = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    before_3_13.verify_flags &= ~ssl.VERIFY_X509_STRICT
    assert call_directly(upstream, before_3_13) == "echo"
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        call_directly(upstream, as_in_python_3_13(cafile=tmp_path / "ca.pem"))
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)

    assert connect(start_lab(upstream, ca_bundle=tmp_path / "ca.pem")).call("echo", {"board": "a"}).text() == "echo"
    untrusted = connect(start_lab(upstream), MODERN).call("echo", {"board": "a"})
    assert verdict(untrusted)["outcome"] == "not_started"


class SilentRefuser(TaskServer):
    """Hangs up on a bad certificate without sending an alert, as Node and uvicorn do."""

    def serve(self, connection):
        received, to_send = ssl.MemoryBIO(), ssl.MemoryBIO()
        session = self._tls.wrap_bio(received, to_send, server_side=True)
        while data := connection.recv(65536):
            received.write(data)
            with suppress(ssl.SSLWantReadError):
                session.do_handshake()
            connection.sendall(to_send.read())


def demanding_certificate(authority):
    context = server_context(authority)
    context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
    authority.configure_trust(context)
    return context


@pytest.mark.parametrize(
    ("kind_of_server", "certificate"),
    [(TaskServer, "expired"), (TaskServer, "foreign"), (TaskServer, None), (SilentRefuser, "expired")],
)
def test_a_refused_client_certificate_is_named_and_nothing_was_started(
    running, start_proxy, connect, authority, tmp_path, monkeypatch, kind_of_server, certificate
):
    monkeypatch.setattr(transport, "_CERTIFICATE_VERDICT_SECONDS", PATIENCE)
    upstream = running(kind_of_server(tls=demanding_certificate(authority)))
    settings = {"url": upstream.url, "ca_bundle": tmp_path / "ca.pem"}
    direct = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    if certificate:
        expired = {"not_before": datetime(2020, 1, 1, tzinfo=UTC), "not_after": datetime(2021, 1, 1, tzinfo=UTC)}
        issued = authority.issue_cert("proxy", **expired) if certificate == "expired" else trustme.CA().issue_cert("a")
        issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
        settings["client_cert"] = tmp_path / "client.pem"
        direct.load_cert_chain(tmp_path / "client.pem")
    # The proxy's verdict is right only if the same certificate gets no request through without it.
    with pytest.raises((httpx.NetworkError, httpx.RemoteProtocolError)):
        call_directly(upstream, direct)

    call = connect(start_proxy(upstreams={"lab": settings}).url_of("lab"), MODERN).call("flash")

    assert outcome_and_repeat(call) == ("not_started", "safe")
    assert "refused the proxy's client certificate" in text_of(call.result())
    assert not upstream.requests


def test_a_hang_up_after_an_accepted_certificate_leaves_the_outcome_unknown(
    running, start_lab, connect, authority, tmp_path
):
    upstream = running(TaskServer(tls=demanding_certificate(authority)))
    upstream.tool("flash", lambda request: request.drop())
    authority.issue_cert("proxy").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    client = connect(start_lab(upstream, ca_bundle=tmp_path / "ca.pem", client_cert=tmp_path / "client.pem"))
    direct = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    direct.load_cert_chain(tmp_path / "client.pem")

    assert client.call("echo", {"board": "a"}).text() == call_directly(upstream, direct) == "echo"
    assert verdict(client.call("flash", {"board": "a"}))["outcome"] == "unknown"
