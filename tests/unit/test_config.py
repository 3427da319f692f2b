"""Settings from a file, the environment and flags, through `load_settings`."""

import os
import re
import sys
import traceback
from pathlib import Path

import pytest
from pydantic import ValidationError

from mcp_task_proxy.config import PREFIX, load_settings
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.settings import CallerSettings, ClientSettings, Policy, Settings, UpstreamSettings

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "config.example.toml"
URL = "http://127.0.0.1:9/mcp"
LAB = f'[upstreams.lab]\nurl = "{URL}"\n'
SECRET = "hunter2"
TEAM = '[callers.a]\ntokens = ["hunter2"]\nallow = ["*"]\n'


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith(PREFIX)})


@pytest.fixture
def load(tmp_path):
    def load(toml=None, flags=None, **variables):
        os.environ.update({PREFIX + name: value for name, value in variables.items()})
        file = tmp_path / "proxy.toml"
        if toml is not None:
            file.write_bytes(toml if isinstance(toml, bytes) else toml.encode())
        return load_settings(None if toml is None else file, **(flags or {}))

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(*args, **variables):
        with pytest.raises(StartupError) as raised:
            load(*args, **variables)
        assert str(raised.value).isprintable()
        assert SECRET not in "".join(traceback.format_exception(raised.value, limit=0))
        return str(raised.value).replace(f"{tmp_path}{os.sep}", "")

    return refusal


# Sources


def test_flags_beat_the_environment_which_beats_the_file(load):
    toml = 'host = "10.0.0.1"\nport = 1\nmax_sessions = 1'
    settings = load(toml, {"port": 0, "host": None}, PORT="2", HOST="10.0.0.2")
    assert (settings.port, settings.host, settings.max_sessions) == (0, "10.0.0.2", 1)


def test_the_model_itself_is_frozen_and_ignores_the_environment():
    os.environ[f"{PREFIX}PORT"] = "1"
    assert Settings().port == 8080
    with pytest.raises(ValidationError):
        Settings().port = 1


def test_the_environment_alone_describes_an_upstream(load, tmp_path):
    secret = tmp_path / "secret"
    secret.write_bytes(b"\xef\xbb\xbfBearer abc\r\n")
    [route] = load(
        UPSTREAMS__LAB__URL=f"{URL}?key=1",
        UPSTREAMS__LAB__HEADERS__X_API_KEY="12345",
        UPSTREAMS__LAB__HEADER_FILES__AUTHORIZATION=str(secret),
        UPSTREAMS__LAB__CA_BUNDLE=str(secret),
        UPSTREAMS__LAB__TOOLS__BOARD_FLASH__ON_CANCEL="keep",
    ).routes()
    assert (route.name, route.path, route.url, route.safe_url) == ("lab", "/lab/mcp", f"{URL}?key=1", URL)
    assert route.headers == {"x-api-key": "12345", "authorization": "Bearer abc"}
    assert route.ca_bundle == secret
    assert route.policy("board.Flash").on_cancel == "keep"
    assert route.policy("reboot").on_cancel == "cancel"


def test_json_spells_names_that_a_variable_cannot(load):
    [route] = load(
        UPSTREAMS=f'{{"lab-east": {{"url": "{URL}", "headers": {{"x_key": "1", "x-other": "2"}}}}}}',
        UPSTREAMS__LAB_EAST__HEADERS__X_OTHER="3",
    ).routes()
    assert (route.path, route.headers) == ("/lab-east/mcp", {"x_key": "1", "x-other": "3"})


def test_a_variable_overrides_what_the_file_spells_differently(load):
    toml = f"""
        [upstreams.Lab-East]
        url = "{URL}"
        headers = {{ X-Api-Key = "file", X-Team = "file" }}
        header_files = {{ Authorization = "only-in-production" }}
        tools.flashBoard = {{ hold = "json", rejoin = true }}
    """
    [route] = load(
        toml,
        UPSTREAMS__LAB_EAST__HEADERS__X_API_KEY="env",
        UPSTREAMS__LAB_EAST__HEADERS__AUTHORIZATION="env",
        UPSTREAMS__LAB_EAST__TOOLS__FLASHBOARD__REJOIN="false",
    ).routes()
    assert route.path == "/Lab-East/mcp"
    assert route.headers == {"x-api-key": "env", "x-team": "file", "authorization": "env"}
    assert route.policy("flashBoard") == Policy(hold="json", rejoin=False)


@pytest.mark.parametrize("text", ["[::1]:80,b.example", " [::1]:80 , B.example\r", '["[::1]:80", "b.example"]'])
def test_lists_are_comma_separated_or_json(load, text):
    assert load('allowed_hosts = ["a"]', ALLOWED_HOSTS=text).allowed_hosts == ("[::1]:80", "b.example")


def test_an_empty_variable_is_unset(load):
    settings = load("port = 1", PORT="", IDENTITY_HEADERS=" ", UPSTREAM_URL="", UPSTREAMS__LAB__HEADERS__X="")
    assert settings == Settings(port=1)


def test_empty_auth_tokens_never_open_the_proxy_by_accident(load, refusal):
    assert "would let anyone in" in refusal(AUTH_TOKENS="")
    assert load('auth_tokens = ["a"]', AUTH_TOKENS="").auth_tokens[0].get_secret_value() == "a"
    assert load(AUTH_TOKENS="", ALLOW_ANONYMOUS="true").auth_tokens == ()


@pytest.mark.parametrize("service", ["", "REDIS_", "A__B_", "UPSTREAM_"])
def test_kubernetes_service_links_are_ignored(load, service):
    links = {
        "SERVICE_HOST": "10.0.0.11",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP": "80",
        "SERVICE_PORT_HTTP_METRICS": "81",
        "PORT": "tcp://10.0.0.11:80",
        "PORT_80_TCP": "tcp://10.0.0.11:80",
        "PORT_80_TCP_PROTO": "tcp",
        "PORT_80_TCP_PORT": "80",
        "PORT_80_TCP_ADDR": "10.0.0.11",
        "PORT_53_UDP_ADDR": "10.0.0.11",
    }
    assert load("port = 1", **{service + name: value for name, value in links.items()}) == Settings(port=1)


def test_a_header_is_not_mistaken_for_a_service_link(load):
    [route] = load(LAB, UPSTREAMS__LAB__HEADERS__X_SERVICE_HOST="a").routes()
    assert route.headers == {"x-service-host": "a"}


@pytest.mark.parametrize(
    "saved",
    [
        b'\xef\xbb\xbfhold = "json"\nlog_level = "debug"\n',
        b'hold = "json"\r\nlog_level = "debug"\r\n',
        b'HOLD = "JSON"\nLog-Level = " Debug "',
    ],
)
def test_files_as_people_save_them(load, saved):
    assert load(saved) == Settings(hold="json", log_level="debug")


def test_paths_in_a_file_start_at_that_file(load, tmp_path):
    (tmp_path / "pem").write_text("text")
    paths = 'ca_bundle = "pem"\nclient_cert = "pem"\nclient_key = "pem"\nheader_files.x = "pem"'
    settings = load(f'store_url = "sqlite:///data/s.db"\n{LAB}{paths}')
    [route] = settings.routes()
    assert route.ca_bundle == route.client_cert == route.client_key == tmp_path / "pem"
    assert route.headers == {"x": "text"}
    assert settings.store == f"sqlite:///{tmp_path}/data/s.db"
    assert load('store_url = "sqlite:////var/s.db"').store == "sqlite:////var/s.db"
    assert load("", STORE_URL="sqlite:///s.db").store == "sqlite:///s.db"
    assert load("", STORE_URL="sqlite:///~/s.db").store == f"sqlite:///{Path.home()}/s.db"


# Refusals


@pytest.mark.parametrize(
    ("toml", "setting", "problem"),
    [
        ("prot = 1", "prot", "unknown setting; did you mean port?"),
        ("keepalive = 1", "keepalive", "did you mean keepalive_seconds?"),
        ('headers.x = "hunter2"', "headers", "belongs under upstreams.<name>"),
        (LAB + 'auth_tokens = ["hunter2"]', "upstreams.lab.auth_tokens", "above the first [table]"),
        (LAB + "tools.t.hol = 1", "upstreams.lab.tools.t.hol", "did you mean hold?"),
        ("port = 1\nPort = 2", "port", "given twice"),
        ('"a\\nb" = 1', "a\\nb", "unknown setting"),
        ("port = 65536", "port", "less than or equal to 65535, not 65536"),
        ("port = true", "port", "should be a number"),
        ("max_sessions = 1.5", "max_sessions", "not 1.5"),
        ("max_held_calls = 0", "max_held_calls", "greater than 0"),
        ("keepalive_seconds = 0", "keepalive_seconds", "greater than 0"),
        ("drain_seconds = -1", "drain_seconds", "greater than or equal to 0"),
        ("max_stream_seconds = inf", "max_stream_seconds", "finite"),
        ("retention_seconds = nan", "retention_seconds", "finite"),
        ("max_stream_seconds = true", "max_stream_seconds", "should be a number"),
        ('hold = "stream"', "hold", "should be 'sse', 'json' or 'redirect', not 'stream'"),
        ('host = "0.0.0.0:80"', "host", "no scheme or port"),
        ('upstream_url = "localhost:8000/mcp"', "upstream_url", "should be a URL"),
        ('upstream_url = "http:///mcp"', "upstream_url", "should be a URL"),
        ('upstream_url = "http://a/m\\ncp"', "upstream_url", "control characters"),
        ('upstream_url = "http://me:hunter2@a/mcp"', "upstream_url", "upstreams.<name>.headers"),
        ('store_url = "redis://me:hunter2/x@a"', "store_url", "should be sqlite:///"),
        ('store_url = "postgres://me:hunter2@a"', "store_url", "should be sqlite:///"),
        ('store_url = "sqlite://s.db"', "store_url", "should be sqlite:///"),
        ('store_url = "sqlite:///:memory:"', "store_url", "would not survive"),
        ('auth_tokens = ["hunter2", " "]', "auth_tokens", "item 2: is empty"),
        ('auth_tokens = ["Bearer hunter2"]', "auth_tokens", "bare token"),
        ('allowed_hosts = ["https://a.example"]', "allowed_hosts", "name:port"),
        ('allowed_origins = ["a.example"]', "allowed_origins", "scheme://host"),
        ('allowed_origins = ["https://a.example/app"]', "allowed_origins", "no path"),
        ('upstreams.lab = "http://a?hunter2"', "upstreams.lab", "should be a table"),
        ("[upstreams.lab]", "upstreams.lab.url", "is required"),
        (f'upstreams."a/b".url = "{URL}"', "upstreams.a/b", "URL path"),
        (f'upstreams."..".url = "{URL}"', "upstreams...", "URL path"),
        (f'upstream_url = "{URL}"\nupstreams.default.url = "{URL}"', "upstreams", "taken by upstream_url"),
        (LAB + 'headers.x = "hunter2\\r\\ny: z"', "upstreams.lab.headers.x", "one line"),
        (LAB + 'headers."X-Key: hunter2" = "a"', "upstreams.lab.headers.X-Key:…", "legal header name"),
        (LAB + 'headers.Connection = "a"', "upstreams.lab.headers.Connection", "manages"),
        (LAB + 'headers.mcp-name = "a"', "upstreams.lab.headers.mcp-name", "manages"),
        (LAB + 'header_files.x = "hunter2"', "upstreams.lab.header_files.x", "No such file"),
        (LAB + 'header_files.x = "proxy.toml"', "upstreams.lab.header_files.x", "one line"),
        (LAB + 'ca_bundle = "."', "upstreams.lab.ca_bundle", "regular file"),
        (LAB + 'client_key = "proxy.toml"', "upstreams.lab", "client_key needs client_cert"),
        ('hold = "redirect"', "hold", "needs max_stream_seconds"),
        (LAB + 'tools.t.hold = "redirect"', "upstreams.lab.tools.t.hold", "needs max_stream_seconds"),
        (LAB + 'lock = ["board"]\nrecord_first = "never"', "upstreams.lab.record_first", "beside a lock"),
        ("lock = true", "lock", "should be a list"),
        ('lock = ["board", ""]', "lock", "item 2: is empty"),
        ('lock = ["board, rack"]', "lock", "one argument's whole name"),
        ('lock = ["board\\u200b"]', "lock", "invisible"),
        ('show_arguments = ["*"]', "show_arguments", "no wildcard"),
        ("record_first = true", "record_first", "'auto', 'always' or 'never'"),
        ("max_buffered_mib = 0", "max_buffered_mib", "greater than 0"),
        ('audit_file = ""', "audit_file", "not a folder"),
        ('public_url = "mcp.example"', "public_url", "URL of the proxy's root"),
        ('public_url = "https://me:hunter2@a"', "public_url", "no user name"),
        ('public_url = "https://a/?hunter2"', "public_url", "or query"),
        ('public_url = "https://a/{x}"', "public_url", "its path"),
        ('public_url = "https://a/b/../c"', "public_url", "its path"),
        (f'public_url = "https://a/lab"\nupstream_url = "{URL}"\n{LAB}', "public_url", "/lab/mcp would be both"),
        ('forward_proxy = "socks5://me:hunter2@a:1"', "forward_proxy", "env or off"),
        ('forward_proxy = "http://me:1/hunter2@a:1"', "forward_proxy", "percent-encode"),
        ("clients.a.resumes = true", "clients.a.match", "is required"),
        ("clients.a.match = []", "clients.a.match", "at least one"),
        ('clients.a = {match = "a", deadline = 1}', "clients.a.deadline", "did you mean deadline_seconds?"),
        ('tokens = ["hunter2"]', "tokens", "belongs under callers.<name>"),
        ('callers.a.allow = ["*"]', "callers.a", "needs tokens or token_files"),
        ('callers.a.tokens = ["hunter2"]', "callers.a.allow", '["*"] for everything'),
        ('callers.a = {tokens = "hunter2", allow = "lab/"}', "callers.a.allow", "upstream/tool"),
        ('callers.a = {token_files = ["hunter2"], allow = "*"}', "callers.a.token_files", "No such file"),
        ('callers."a b" = {tokens = "hunter2", allow = "*"}', "callers.a b", "start the name"),
        (TEAM + TEAM.replace(".a]", ".b]"), "callers.b", "shares a token with callers.a"),
        ('auth_tokens = ["hunter2"]\n' + TEAM, "callers.a", "shares a token with auth_tokens"),
    ],
)
def test_a_wrong_file_gets_one_line(refusal, toml, setting, problem):
    line = refusal(toml)
    assert line.startswith(f"{setting} (from proxy.toml): ")
    assert problem in line


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("AUTH_TOKEN", SECRET, "did you mean auth_tokens?"),
        ("AUTH_TOKEN", "", "did you mean auth_tokens?"),
        ("UPSTREAM", URL, "upstream_url"),
        ("UPSTREAMS_LAB_URL", URL, "two underscores"),
        ("UPSTREAMS__LAB__HEADERS_X", SECRET, "two underscores"),
        ("UPSTREAMS__LAB__HEADERS", SECRET, "JSON object"),
        ("UPSTREAMS__LAB__HEADERS", '{"x": hunter2}', "not valid JSON"),
        ("UPSTREAMS__LBA__HEADERS__X", SECRET, "is required"),
        ("UPSTREAMS__LAB__HEADERS__X\udcff", SECRET, "legal header name"),
        ("UPSTREAMS__LAB__CLIENT_KEY", f"-----BEGIN\n{SECRET}", "path of a readable file"),
        ("REDIS_PORT", "6379", "unknown setting"),
        ("PORT", "eighty", "should be a valid integer, not 'eighty'"),
        ("PORT__X", "1", "should be a valid integer"),
        ("KEEPALIVE_SECONDS", "1,5", "not '1,5'"),
        ("REJOIN", "maybe", "not 'maybe'"),
        ("AUTH_TOKENS", "hunter2,", "item 2: is empty"),
        ("AUTH_TOKENS", '"hunter2"', "is in quotes"),
        ("UPSTREAM_URL", f"'{URL}'", "is in quotes"),
        ("UPSTREAMS__LAB__HEADERS__AUTHORIZATION", '"Bearer hunter2"\r', "is in quotes"),
        ("UPSTREAMS", """'{"a": {}}'""", "is in quotes"),
        ("PORT", '""', "is in quotes"),
        ("LOCK", 'board,"rack"', "item 2: should have no quotes"),
        ("LOCK", "[board]", "brackets"),
        ("LOCK", "['board']", "brackets"),
        ("CALLERS", "", "would let anyone in"),
        ("CALLERS__A__TOKENS", "", "would let anyone in"),
        ("CALLERS__A__TOKEN_FILES", " ", "would let anyone in"),
        ("AUTH_TOKENS", "[hunter2]", "bare token"),
        ("AUTH_TOKENS", '["hunter2"', "not valid JSON"),
    ],
)
def test_a_wrong_variable_gets_one_line(refusal, name, value, problem):
    line = refusal(LAB, **{name: value})
    assert f"(from {PREFIX}{ascii(name)[1:-1]}): " in line
    assert problem in line


def test_a_wrong_flag_is_named(refusal):
    assert refusal(flags={"upstream_url": "lab"}).startswith("upstream_url (from --upstream): ")


def test_an_unusable_file_is_named(refusal, tmp_path):
    assert refusal("port = 1".encode("utf-16")) == "config file proxy.toml is not UTF-8 text; save it as UTF-8"
    assert re.match(r"config file proxy.toml is not valid TOML: .*line 2", refusal("\nauth_tokens = hunter2"))
    with pytest.raises(StartupError, match=r"absent\.toml cannot be read: No such file"):
        load_settings(tmp_path / "absent.toml")


def test_one_source_cannot_give_a_header_two_values(refusal, tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    assert "x is in both" in refusal(LAB + 'headers.X = "a"\nheader_files.x = "secret"')


# What the settings mean


def test_upstream_url_is_the_default_route():
    routes = Settings(upstream_url=URL, upstreams={"lab": {"url": URL}}).routes()
    assert [(route.name, route.path) for route in routes] == [("default", "/mcp"), ("lab", "/lab/mcp")]


def test_each_level_of_policy_overrides_only_what_it_sets():
    lab = {"url": URL, "on_cancel": "keep", "tools": {"flash": {"hold": "sse", "rejoin_after_seconds": 0}}}
    default, lab = Settings(hold="json", rejoin=False, upstream_url=URL, upstreams={"lab": lab}).routes()
    assert default.policy("flash") == Policy(hold="json", rejoin=False)
    assert lab.policy("reboot") == Policy(hold="json", rejoin=False, on_cancel="keep")
    assert lab.policy("flash") == Policy(hold="sse", rejoin=False, on_cancel="keep", rejoin_after_seconds=0)


def test_a_merged_policy_knows_what_was_set_at_any_level():
    lab = {"url": URL, "lock": ["boardId"], "tools": {"flash": {"rejoin_after_seconds": 30}, "read": {"lock": []}}}
    [lab] = Settings(record_first="never", upstreams={"lab": lab}).routes()
    assert lab.policy("flash").model_fields_set == {"record_first", "lock", "rejoin_after_seconds"}
    assert lab.policy("other").model_fields_set == {"record_first", "lock"}
    assert (lab.policy("flash").lock, lab.policy("read").lock) == (("boardId",), ())


def test_variables_alone_describe_callers_clients_and_locks(load):
    settings = load(
        CALLERS__A__TOKENS="one, two",
        CALLERS__A__ALLOW="lab/Flash_*, rack",
        CALLERS__A__MAX_HELD_CALLS="3",
        CLIENTS__MINE__MATCH="My Agent*,curl/*",
        CLIENTS__MINE__RESUMES="no",
        LOCK="boardId, rack",
        AUTH_TOKENS="",
    )
    assert settings.callers == {
        "a": CallerSettings(tokens=["one", "two"], allow=["lab/Flash_*", "rack"], max_held_calls=3)
    }
    assert settings.clients == {"mine": ClientSettings(match=["My Agent*", "curl/*"], resumes=False)}
    assert settings.lock == ("boardId", "rack")


def test_token_files_are_read_when_asked(load, refusal, tmp_path):
    toml = 'audit_file = "audit"\ncallers.a = {tokens = ["given"], token_files = ["tokens"], allow = ["*"]}'
    (tmp_path / "tokens").write_bytes(b"\xef\xbb\xbfold\r\n\r\n#revoked\r\n")
    settings = load(toml)
    assert settings.audit_file == tmp_path / "audit"
    assert settings.callers["a"].all_tokens() == ["given", "old"]
    (tmp_path / "tokens").write_text("old\nnew")
    assert settings.callers["a"].all_tokens() == ["given", "old", "new"]
    (tmp_path / "tokens").write_text("\n")
    assert "holds no token" in refusal(toml)


def test_a_token_files_name_is_not_taken_for_a_token(refusal, tmp_path):
    (tmp_path / "qa.token").write_text(SECRET)
    assert "did you mean token_files?" in refusal(LAB + '[callers.QA]\ntokens = ["qa.token"]\nallow = ["*"]\n')


def test_a_caller_is_allowed_exactly_what_is_spelled():
    caller = CallerSettings(tokens=["a"], allow=["rack", "lab/flash_*", "lab/fs/read", "*/status"])
    allowed = ["rack/anything", "lab/flash_board", "lab/fs/read", "other/status"]
    refused = ["rack2/anything", "lab/Flash_board", "lab/flash-board", "lab/fs_read", "lab/erase", "other/status\n"]
    assert [each for each in allowed + refused if caller.allows_tool(*each.split("/", 1))] == allowed
    assert (caller.allows_every_tool("rack"), caller.allows_every_tool("lab")) == (True, False)
    narrow = CallerSettings(tokens=["a"], allow=["lab/flash_*"])
    assert (narrow.allows_upstream("lab"), narrow.allows_upstream("lab2")) == (True, False)


def test_a_grant_must_name_an_upstream():
    settings = Settings(upstream_url=URL, callers={"a": {"tokens": ["a"], "allow": ["default", "flash_*"]}})
    with pytest.raises(StartupError, match=r"callers\.a\.allow: item 2 matches no upstream.* is default"):
        settings.check_servable()


def test_an_upstream_can_change_or_drop_the_forward_proxy():
    upstreams = {"a": {"url": URL, "forward_proxy": "OFF"}, "b": {"url": URL, "forward_proxy": "http://me:Pw@p:1"}}
    routes = Settings(forward_proxy="env", upstream_url=URL, upstreams=upstreams).routes()
    assert [route.forward_proxy for route in routes] == ["env", None, "http://me:Pw@p:1"]
    assert Settings(upstream_url=URL).routes()[0].forward_proxy is None


def test_names_that_requests_are_matched_against_are_normalised():
    settings = Settings(
        identity_headers=["X-User"],
        public_url="HTTPS://MCP.example:443/Tools/",
        allowed_hosts=["MCP.example:8443", "*.Example", "*"],
        allowed_origins=["HTTPS://A.example:443/", "http://b:80", "http://c:443", "http://d:8080", "*"],
    )
    assert settings.public_url == "https://mcp.example/Tools"
    assert settings.identity_headers == ("x-user",)
    assert settings.allowed_hosts == ("mcp.example:8443", "*.example", "*")
    assert settings.allowed_origins == ("https://a.example", "http://b", "http://c:443", "http://d:8080", "*")


@pytest.mark.skipif(sys.platform == "win32", reason="XDG folders are a Unix convention")
def test_the_default_store_is_in_the_state_folder(tmp_path):
    os.environ["XDG_STATE_HOME"] = str(tmp_path)
    assert Settings().store == f"sqlite:///{tmp_path}/mcp-task-proxy/store.db"


def test_no_repr_shows_a_secret():
    settings = Settings(
        upstream_url=f"{URL}?key={SECRET}",
        upstreams={"lab": {"url": f"{URL}?key={SECRET}", "headers": {"x-api-key": SECRET}}},
        store_url=f"rediss://:{SECRET}@redis/0",
        auth_tokens=[SECRET],
        callers={"a": {"tokens": [SECRET * 2], "allow": ["*"]}},
        forward_proxy=f"http://me:{SECRET}@proxy:3128",
    )
    assert SECRET in settings.store
    assert SECRET not in f"{settings} {settings!r} {settings.routes()}"


def test_serving_needs_an_upstream(load):
    settings = load()
    with pytest.raises(StartupError, match="no upstream"):
        settings.check_servable()


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "proxy.example"])
@pytest.mark.parametrize("table", ["headers", "header_files"])
def test_upstream_credentials_are_not_lent_to_the_network(tmp_path, host, table):
    (tmp_path / "secret").write_text(SECRET)
    upstreams = {"lab": {"url": URL, table: {"x-api-key": str(tmp_path / "secret")}}}
    with pytest.raises(StartupError, match=r"upstreams\.lab: set auth_tokens, or allow_anonymous"):
        Settings(host=host, upstreams=upstreams).check_servable()

    Settings(host=host, upstream_url=URL).check_servable()
    Settings(host=host, upstreams=upstreams, auth_tokens=["a"]).check_servable()
    Settings(host=host, upstreams=upstreams, callers={"a": {"tokens": ["a"], "allow": ["*"]}}).check_servable()
    Settings(host=host, upstreams=upstreams, allow_anonymous=True).check_servable()
    for loopback in ("127.0.0.2", "::1", "LocalHost"):
        Settings(host=loopback, upstreams=upstreams).check_servable()


# The example and the reference


def test_the_example_loads_and_shows_the_defaults():
    assert load_settings(EXAMPLE) == Settings(upstream_url="http://127.0.0.1:8000/mcp")


def test_the_examples_commented_lines_load_too(load, tmp_path):
    toml = re.sub(r"(?m)^# (?=\[|[\w-]+ = (?!\"redis))", "", EXAMPLE.read_text("utf-8"))
    for name in re.findall(r'"((?:tls|secrets)/.+)"', toml):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    _, lab = load(toml).routes()
    assert lab.headers.keys() == {"x-api-key", "authorization"}
    assert lab.policy("flash_firmware").on_cancel == "keep"


def test_the_example_and_the_reference_name_every_setting():
    settings = {
        name for table in (Settings, UpstreamSettings, CallerSettings, ClientSettings) for name in table.model_fields
    }
    keys = re.findall(r"(?m)^(?:# )?(\w+ =|\[.*\])", EXAMPLE.read_text("utf-8"))
    assert settings <= set(re.findall(r"\w+", " ".join(keys)))
    first_column = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/reference/configuration.md").read_text("utf-8"))
    assert settings == set(re.findall(r"`(\w+)`", " ".join(first_column)))


def test_a_non_breaking_space_is_named(load):
    with pytest.raises(StartupError, match=r"line 1.*non-breaking spaces"):
        load("port =\N{NO-BREAK SPACE}8080")
