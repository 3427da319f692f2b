"""What `mcp-task-proxy check` says of jobs, locks, and servers that need `adapt`."""

import textwrap
import tomllib

import pytest

from tests.support.calls import start_flash
from tests.support.job_server import FLASH_JOB, JobTools, takes
from tests.support.legacy_task_server import LegacyTaskServer

from .test_check import assert_says

READ_ONLY = {"readOnlyHint": True}


@pytest.fixture
def lab(upstream):
    del upstream.tools["flash"]
    return JobTools(upstream)


def suggested_settings(report):
    return tomllib.loads(textwrap.dedent(report.text.partition("(docs/reference/jobs.md):\n")[2]))


def test_a_job_that_fits_its_server_passes(check, lab):
    report = check(upstreams=lab.upstreams(tools={"flash": {"lock": ["board"]}}))
    assert_says(report, 0, "jobs: flash", "tools that take a lock: flash\n")
    assert ("note" not in report.text, lab.server.executions) == (True, 0)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"start": "start_flsh"}, "upstreams.lab.jobs.flash.start names start_flsh, which the server does not list"),
        ({"cancel": "abort"}, "upstreams.lab.jobs.flash.cancel names abort"),
        ({"id_argument": "job"}, "flash_status has no argument job. Set id_argument to job_id."),
        ({"cancel": "stop_board"}, "by the same name as flash_status. If it cannot, leave cancel out."),
        ({"result": "read_log"}, "read_log also needs offset"),
    ],
)
def test_a_job_that_does_not_fit_fails(check, lab, change, phrase):
    lab.server.tool("read_log", None, inputSchema=takes(job_id="string", offset="integer"))
    lab.server.tool("stop_board", None, inputSchema=takes(board="string"))
    assert_says(check(upstreams=lab.upstreams(jobs={"flash": FLASH_JOB | change})), 1, phrase)


def test_a_result_tool_with_its_own_name_for_the_id_passes_with_a_note(check, lab):
    lab.server.tool("flash_result", None, inputSchema=takes(run_number="string"))
    assert_says(check(upstreams=lab.upstreams()), 0, "flash_result is given the job's id as run_number")


def test_a_draft_says_where_a_result_tool_would_go(check, lab):
    assert "# result" not in check(upstream_url=lab.server.url).text
    del lab.server.tools["flash_result"]
    report = check(upstream_url=lab.server.url)
    assert_says(report, 0, '# result = "TOOL"')
    assert check(**suggested_settings(report)).status == 0


def test_a_triplet_is_pointed_out_with_a_job_that_then_passes(check, lab):
    report = check(upstream_url=lab.server.url, lock=["board"])
    assert_says(report, 0, "note", "must then poll: start_flash.", "A lock on such a tool protects nothing")

    settings = suggested_settings(report)
    roles = ("start", "status", "result", "cancel")
    job = settings["upstreams"]["default"]["jobs"]["flash"]
    assert [job[role] for role in roles] == [FLASH_JOB[role] for role in roles]
    assert "protects nothing" not in check(**settings).text
    assert check(**settings).status == 0


def test_each_triplet_gets_a_draft_under_a_name_of_its_own(check, lab):
    for start in ("start_build", "build_async"):
        lab.server.tool(start, None)
    lab.server.tool("build_status", None, inputSchema=takes(job_id="string"))
    settings = suggested_settings(check(upstream_url=lab.server.url))

    jobs = settings["upstreams"]["default"]["jobs"]
    assert {name: (job["start"], job["status"]) for name, job in jobs.items()} == {
        "flash": ("start_flash", "flash_status"),
        "build": ("start_build", "build_status"),
        "build_async": ("build_async", "build_status"),
    }
    report = check(**settings)
    assert (report.status, "must then poll" in report.text) == (0, False)


@pytest.mark.parametrize(
    ("start", "description", "others", "argument", "expected"),
    [
        ("flash_dfu", "Runs as a background job.", ["flash_logs", "flash_status"], "job", "flash_status"),
        ("flash_start", "", ["build_poll", "flash_poll"], "job_id", "flash_poll"),
        ("start_process", "Start a background process.", ["kill_job", "get_job_output"], "job_id", "get_job_output"),
        ("start_flash", "", ["build_status", "get_status"], "run_id", "get_status"),
        ("flash", "Returns a run_id.", ["get_status"], "run_id", "get_status"),
        ("bootstrap", "Runs as a background\n    job.", ["flash_logs", "flash_status"], "job", "flash_status"),
        ("start_console", "", ["build_status"], "job_id", None),
        ("start_board", "", ["board_status"], "board", None),
        ("start_monitor", "", ["monitor_status"], "device_id", None),
    ],
)
def test_which_tools_look_like_a_triplet(check, upstream, start, description, others, argument, expected):
    upstream.tool(start, None, description=description)
    for name in others:
        upstream.tool(name, None, inputSchema=takes(**{argument: "string"}))
    settings = suggested_settings(check(upstreams={"lab": {"url": upstream.url}}))

    jobs = settings["upstreams"]["lab"]["jobs"].values() if settings else []
    assert [(job["start"], job["status"]) for job in jobs] == ([(start, expected)] if expected else [])


def test_tools_that_get_a_draft_of_a_job_are_not_sent_to_adapt(check, running):
    upstream = running(LegacyTaskServer())
    upstream.tools.clear()
    upstream.tool("start_flash", None, inputSchema=takes(board="string"))
    for name in ("get_status", "get_result"):
        upstream.tool(name, None, inputSchema=takes(run_id="string"))
    lab = {"url": upstream.url, "lock": ["board"]}

    report = check(upstreams={"lab": lab})
    job = suggested_settings(report)["upstreams"]["lab"]["jobs"]["flash"]
    assert [job[key] for key in ("start", "status", "result", "id")] == [*upstream.tools, "run_id"]
    assert ("adapt" in report.text, "busy board" in report.text) == (False, False)
    upstream.tool("erase", None, inputSchema=takes(board="string"))
    assert_says(check(upstreams={"lab": lab}), 0, "take a lock but have no task: erase.")


@pytest.mark.parametrize(
    ("groups", "verdicts"),
    [((None, None), ["note"]), (("a", None), ["note"]), (("a", "b"), ["ok"]), (("a", "A"), [])],
)
def test_upstreams_that_do_not_share_their_locks_are_pointed_out(check, upstream, groups, verdicts):
    upstream.tools["flash"]["inputSchema"] = takes(board="string")
    upstreams = {"docs": {"url": upstream.url}}
    for name, group in zip(("east", "west"), groups, strict=True):
        upstreams[name] = {"url": upstream.url, "lock": ["board"]} | ({"lock_group": group} if group else {})

    report = check(upstreams=upstreams)
    assert [line.split()[0] for line in report.text.splitlines() if line[8:] == "locks"] == verdicts
    assert (report.status, "the same board at once" in report.text) == (0, verdicts == ["note"])


def test_a_grant_of_a_start_tool_leads_to_its_job(check, lab):
    report = check(upstreams=lab.upstreams(), callers={"qa": {"tokens": ["t"], "allow": ["lab/start_flash"]}})
    assert_says(report, 0, "Allow the job, flash, instead")


def test_tools_that_take_no_lock_and_read_only_ones_that_do_are_named(check, upstream):
    upstream.tools.clear()
    target = {"properties": {"targets": {"items": {"$ref": "#/$defs/T"}}}, "$defs": {"T": takes(board="string")}}
    upstream.tool("erase", None, inputSchema=target)
    upstream.tool("reboot", None, inputSchema=takes(unit="string"))
    upstream.tool("read_serial", None, inputSchema=takes(board="string"), annotations=READ_ONLY)
    upstream.tool("list_boards", None, annotations=READ_ONLY)
    lab = {"url": upstream.url, "lock": ["board"], "tools": {"erase": {"lock": ["targets.board"]}}}

    assert_says(
        check(upstreams={"lab": lab}),
        0,
        "tools that take a lock: erase, read_serial\n",
        "tools that take no lock: reboot, list_boards\n",
        "can run on a busy board: reboot.",
        "cannot read a busy board: read_serial.",
        'set lock_after_cancel = "hold"',
    )
    lab["tools"] |= {"reboot": {"lock_value": "7"}, "read_serial": {"lock": ["board"]}}
    del upstream.tools["read_serial"]["annotations"]
    report = check(upstreams={"lab": lab}, lock_after_cancel="hold")
    assert "note" not in report.text
    assert "lock_after_cancel" not in report.text
    lab["tools"]["erase"] = {"lock": ["targets.baord"]}
    assert_says(check(upstreams={"lab": lab}), 1, "targets.baord, which is no argument of the tool erase")


def test_a_locked_tool_with_no_task_leads_to_adapt(check, running):
    upstream = running(LegacyTaskServer())
    for name in ("flash", "slow"):
        upstream.tools[name]["inputSchema"] = takes(board="string")
    assert "adapt" not in check(upstream_url=upstream.url).text
    report = check(upstream_url=upstream.url, lock=["board"])
    assert_says(report, 0, "take a lock but have no task: slow.", f"mcp-task-proxy adapt --url {upstream.url}")
    assert_says(report, 0, "only starts the work and returns an id, make it a job")
    report = check(upstream_url=upstream.url, lock=["board"], use_tasks=False)
    assert_says(report, 0, "have no task: flash, slow.", "leave use_tasks on")


def test_an_http_and_sse_url_leads_to_adapt(check, upstream):
    upstream.routes["/sse"] = lambda request: request.respond(405)
    assert_says(check(upstream_url=f"{upstream.origin}/sse?key=hunter2"), 1, f"adapt --url {upstream.origin}/sse`")


@pytest.mark.parametrize(("status", "words"), [(400, "Server already initialized"), (404, "Session not found")])
def test_a_server_with_one_session_in_all_is_recognized(check, running, status, words):
    def refuse(request):
        request.send({"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": words}}, status=status)

    upstream = running(LegacyTaskServer())
    upstream.intercept("initialize", upstream.dispatch, refuse, refuse)

    assert_says(check(upstream_url=upstream.url), 0, "note", "this check has used that up", "Restart the server")
    assert_says(check(upstream_url=upstream.url), 1, "only one session in all, and that has been used", "adapt --url")


def test_what_a_renamed_upstream_leaves_behind_is_reported(check, upstream, start_proxy, connect):
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url}})
    start_flash(connect(proxy.url_of("lab")), upstream)
    proxy.stop()
    store_url = proxy.settings["store_url"]

    assert "would run again" not in check(upstreams={"lab": {"url": upstream.url}}, store_url=store_url).text
    report = check(upstreams={"bench": {"url": upstream.url}}, store_url=store_url)
    assert_says(report, 0, "note    store", "calls (1) of the upstream lab", "would run again")
