"""`mcp-task-proxy check` says what each upstream is, or what is wrong and what to change."""

import json
import socket
import ssl

import pytest
import trustme

from mcp_task_proxy import limits
from tests.support import MODERN, free_port
from tests.support.forward_proxy import ForwardProxy
from tests.support.legacy_task_server import LegacyTaskServer


def assert_says(report, status, *phrases):
    assert report.status == status, report.text
    for phrase in phrases:
        assert phrase in report.text


def test_a_real_task_server_is_described(check, hardware):
    report = check("--upstream", hardware.url)
    assert_says(
        report, 0, "hardware-lab", "era: modern", MODERN, "(the Tasks extension)", "tools: 5", "created just now"
    )
    assert "note" not in report.text


def test_every_page_of_tools_is_counted_and_none_is_called(check, upstream):
    pages = {None: {"tools": [{"name": "a"}], "nextCursor": "2"}, "2": {"tools": [{"name": "b"}, {"name": "c"}]}}
    upstream.methods["tools/list"] = lambda request: pages[request.params.get("cursor")]
    assert_says(check(upstream_url=upstream.url), 0, "tools: 3")
    assert [request.method for request in upstream.requests] == ["server/discover", "tools/list", "tools/list"]
    assert not upstream.rejections


def test_a_server_without_tasks_passes_with_a_note(check, upstream):
    upstream.discovery["capabilities"] = {"tools": {}}
    assert_says(check(upstream_url=upstream.url), 0, "note", "tasks: not advertised", "needs the Tasks extension")


def test_a_tool_that_legacy_clients_will_not_see_is_named(check, upstream):
    upstream.tool("odd", None, inputSchema={"properties": {"a": {"type": "object", "x-mcp-header": "A"}}})
    assert_says(check(upstream_url=upstream.url), 0, "The tool odd is hidden")


def test_a_name_that_protects_or_shows_nothing_is_pointed_out(check, upstream):
    upstream.tool("erase", None, inputSchema={"properties": {"board": {}}})
    tools = {"erase": {"show_arguments": ["board", "slot"]}, "echo": {"hold": "json"}, "flsh": {}}
    report = check(upstreams={"lab": {"url": upstream.url, "tools": tools}}, lock=["board", "baord"])

    assert_says(report, 1, "FAILED")
    assert [line.strip() for line in report.text.splitlines() if "misspelt" in line] == [
        "lock names baord, which is no argument of any tool that the server lists. Is it misspelt?",
        "upstreams.lab.tools.flsh matches no tool that the server lists. Is it misspelt?",
        "show_arguments names slot, which is no argument of the tool erase. Is it misspelt?",
    ]


def test_a_grant_that_matches_no_tool_is_pointed_out(check, upstream):
    report = check(upstream_url=upstream.url, callers={"qa": {"tokens": ["t"], "allow": ["*/ec*", "*/reboot"]}})
    assert_says(report, 0, "reboot in callers.qa.allow matches no tool")
    assert "ec*" not in report.text


def test_locks_that_do_not_exclude_each_other_are_pointed_out(check, upstream):
    upstream.tool("erase", None, inputSchema={"properties": {"board": {}}})
    upstream.tool("write", None, inputSchema={"properties": {"board": {}, "image": {}}})
    report = check(upstream_url=upstream.url, lock=["board", "image"])
    assert_says(report, 0, "erase locks by board, and write by board and image, so the two can overlap")


@pytest.mark.parametrize("sse", [False, True])
def test_a_legacy_server_is_confirmed_by_sessions_that_are_then_ended(check, running, sse):
    upstream = running(LegacyTaskServer(sse=sse))
    report = check(upstream_url=upstream.url)
    assert_says(report, 0, "old 0.9", "era: legacy", "tools: 4", "(the tasks of 2025-11-25)", "run as tasks: 1")
    assert (len(upstream.deletes), upstream.sessions) == (2, set())
    upstream.capabilities = {"tools": {}}
    assert_says(check(upstream_url=upstream.url), 0, "note", "tasks: not advertised", "slow ones are held")


@pytest.mark.parametrize("status", [200, 401, 500])
def test_a_legacy_server_is_found_when_discovery_proves_nothing(check, running, status):
    upstream = running(LegacyTaskServer())
    upstream.intercept("server/discover", lambda request: request.respond(status))
    assert_says(check(upstream_url=upstream.url), 0, "era: legacy")


def test_a_list_of_tools_that_never_ends_is_given_up_by_its_size(check, upstream):
    page = {"tools": [{"name": "a", "description": "x" * (limits.TOOL_LIST_BYTES // 4)}]}
    upstream.methods["tools/list"] = lambda request: page | {"nextCursor": str(request.id)}
    assert_says(check(upstream_url=upstream.url), 1, "does not end within the limit of 16 MiB")
    assert len(upstream.received("tools/list")) == 4


@pytest.mark.parametrize("path", ["", "/api/mcp", "/sse"])
def test_a_wrong_path_is_not_taken_for_a_legacy_server(check, hardware, path):
    report = check(upstream_url=hardware.origin + path)
    assert_says(report, 1, "No MCP server answers at the path", "upstream_url", hardware.url)
    assert "legacy" not in report.text


def rpc_error(**error):
    return json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode()


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        ((200, b"<html>Sign in</html>", {"Content-Type": "text/html"}), "No MCP server answers"),
        ((405,), "No MCP server answers"),
        ((404, rpc_error(code=-32601, message="Not found")), "No MCP server answers"),
        ((200, rpc_error(code=-32601, message="Method not found")), "refused initialize: Method not found"),
        ((400, rpc_error(code=-32022, message="No", data={"supported": ["2099-01-01"]})), "it speaks 2099-01-01"),
        ((301, b"", {"Location": "/v2/mcp?key=hunter2"}), "/v2/mcp."),
        ((307, b"", {"Location": "/mcp?key=hunter2"}), "follows only a few 307s"),
        ((403,), "forbids the request"),
        ((421,), "does not accept the Host"),
        ((429,), "limiting requests"),
        ((502, b"<html>Bad gateway</html>"), "a gateway before it"),
    ],
)
def test_an_answer_that_is_not_mcp_fails_and_is_explained(check, upstream, answer, phrase):
    upstream.routes["/mcp"] = lambda request: request.respond(*answer)
    report = check(upstream_url=f"{upstream.url}?key=hunter2")
    assert_says(report, 1, phrase)
    assert "hunter2" not in report.text


def test_a_failing_tool_list_is_not_reported_as_no_tools(check, upstream):
    upstream.intercept("tools/list", lambda request: request.error(-32603, "The registry is down"))
    assert_says(check(upstream_url=upstream.url), 1, "refused tools/list: The registry is down")


def test_a_name_that_does_not_resolve_is_a_dns_failure(check, monkeypatch):
    def no_such_name(*args, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert_says(check(upstream_url="http://lab.invalid/mcp"), 1, "DNS", "lab.invalid does not resolve")


def test_one_dead_upstream_fails_the_check_and_the_others_are_still_reported(check, upstream):
    upstreams = {"dead": {"url": f"http://127.0.0.1:{free_port()}/mcp"}, "lab": {"url": upstream.url}}
    assert_says(check(upstreams=upstreams), 1, "connection refused", "upstreams.dead.url", "tools: 3")
    assert_says(check("lab", upstreams=upstreams), 0, "tools: 3")
    assert_says(check("lob", upstreams=upstreams), 1, "choose from dead, lab")


def test_a_proxy_variable_leads_to_forward_proxy_when_a_connection_fails(check, monkeypatch):
    url = f"http://127.0.0.1:{free_port()}/mcp"
    assert "forward_proxy" not in check(upstream_url=url).text
    monkeypatch.setenv("HTTP_PROXY", f"http://me:hunter2@127.0.0.1:{free_port()}")
    report = check(upstream_url=url)
    assert_says(report, 1, "HTTP_PROXY is set", 'forward_proxy = "env"')
    assert "hunter2" not in report.text
    assert_says(check(upstream_url=url, forward_proxy="env"), 1, "its forward proxy", "port in HTTP_PROXY")
    monkeypatch.setenv("HTTP_PROXY", "socks5://127.0.0.1:1")
    assert_says(check(upstream_url=url, forward_proxy="env"), 1, "HTTP_PROXY should be a URL", "SOCKS")


def test_a_forward_proxys_refusals_are_told_apart(check, upstream, running):
    forward = running(ForwardProxy(credentials="me:hunter2"))
    assert_says(check(upstream_url=upstream.url, forward_proxy=forward.url("me:hunter2")), 0, "tools: 3")
    report = check(upstream_url=upstream.url, forward_proxy=forward.url("me:hunter3"))
    assert_says(report, 1, "HTTP 407", "valid user name and password")
    assert "hunter" not in report.text
    upstream.stop()
    assert_says(check(upstream_url=upstream.url, forward_proxy=forward.url("me:hunter2")), 1, "cannot reach")


@pytest.fixture
def secure(start_upstream, tmp_path):
    def secure(name):
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(name).configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        return {"url": start_upstream(tls=context).url, "ca_bundle": tmp_path / "ca.pem"}

    return secure


def test_an_unknown_authority_leads_to_ca_bundle_which_cures_it(check, secure):
    lab = secure("127.0.0.1")
    assert_says(check(upstreams={"lab": {"url": lab["url"]}}), 1, "TLS", "upstreams.lab.ca_bundle")
    assert_says(check(upstreams={"lab": lab}), 0, "tools: 3")


def test_a_certificate_for_another_name_is_told_apart(check, secure):
    assert_says(check(upstreams={"lab": secure("lab.example")}), 1, "TLS", "made out to")


def test_the_wrong_scheme_leads_to_the_right_one(check, secure, hardware):
    assert_says(check(upstream_url=secure("127.0.0.1")["url"].replace("https", "http")), 1, "use https://")
    assert_says(check(upstream_url=hardware.url.replace("http", "https")), 1, "use http://")


@pytest.mark.parametrize(
    ("arguments", "headers", "settings", "status", "phrase"),
    [
        ([], {}, {}, 0, 'check lab --header "Authorization: Bearer $TOKEN"'),
        (["--header", "Authorization: Bearer hunter2"], {}, {}, 0, "tools: 3"),
        (["--header", "Authorization: Bearer hunter3"], {}, {}, 1, "refused the credential in --header"),
        ([], {"authorization": "Bearer hunter2"}, {}, 0, "tools: 3"),
        ([], {"authorization": "Bearer hunter3"}, {}, 1, "Correct upstreams.lab.headers"),
        ([], {}, {"auth_tokens": ["hunter4"]}, 1, "with auth_tokens no client's Authorization reaches it"),
        (["--header", "Authorization: Bearer hunter2"], {}, {"auth_tokens": ["hunter4"]}, 1, "is not forwarded"),
        (["--header", "Authorization: Bearer hunter2"], {"x-key": "hunter5"}, {}, 1, "leave out --header"),
        (["--header", "Bearer hunter2"], {}, {}, 1, "should be 'Name: value'"),
    ],
)
def test_a_401_is_judged_by_whose_credential_it_concerns(
    check, start_upstream, arguments, headers, settings, status, phrase
):
    upstream = start_upstream(tokens={"hunter2": "alice"})
    report = check(*arguments, upstreams={"lab": {"url": upstream.url, "headers": headers}}, **settings)
    assert_says(report, status, phrase)
    assert "hunter" not in report.text


def test_a_clients_credential_goes_only_to_the_upstream_named(check, start_upstream):
    lab, other = start_upstream(), start_upstream()
    upstreams = {"lab": {"url": lab.url}, "other": {"url": other.url}}
    assert_says(check("--header", "X-Key: k", upstreams=upstreams), 1, "name one of lab, other")
    assert_says(check("lab", "--header", "X-Key: k", upstreams=upstreams), 0)
    assert {request.headers["x-key"] for request in lab.requests} == {"k"}
    assert not other.requests


def test_a_servers_words_cannot_drive_the_terminal(check, upstream):
    upstream.discovery["supportedVersions"].append("\x1b[2J\nok      forged")
    assert_says(check(upstream_url=upstream.url), 0, r"\x1b[2J\nok      forged")


def test_wrong_settings_fail_before_anything_is_probed(check, upstream):
    assert_says(check(), 1, "no upstream is configured")
    assert_says(check(upstream_url=upstream.url, keepalive=1), 1, "did you mean keepalive_seconds?")
    assert not upstream.requests


def test_the_store_is_reported_with_the_proxies_that_use_it(check, upstream, start_proxy, start_redis):
    redis = start_redis()
    start_proxy(upstream, store_url=redis.url)
    assert_says(check(upstream_url=upstream.url, store_url=redis.url), 0, redis.url, "proxies using it: 1")


def test_an_unusable_store_fails_the_check(check, upstream, tmp_path):
    (tmp_path / "notes.txt").write_text("Not a database, but long enough to be taken for one.")
    assert_says(check(upstream_url=upstream.url, store_url=f"sqlite:///{tmp_path}/notes.txt"), 1, "Move it away")

    report = check(upstream_url=upstream.url, store_url=f"redis://:hunter2@127.0.0.1:{free_port()}")
    assert_says(report, 1, "FAILED  store", "is unavailable", "tools: 3")
    assert "hunter2" not in report.text
