"""The settings of a job, and the reading of its tools' answers."""

import re

import pytest

from mcp_task_proxy.config import load_settings
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.translate.jobs import denies_job, select
from tests.support import text_result
from tests.support.job_server import FLASH_JOB
from tests.support.proxies import to_toml


@pytest.fixture
def load(tmp_path):
    def load(changes=None, **lab):
        job = {name: value for name, value in (FLASH_JOB | (changes or {})).items() if value is not None}
        upstream = {"url": "http://127.0.0.1:8000/mcp", "jobs": {"flash": job}} | lab
        (tmp_path / "proxy.toml").write_text(f"upstreams.lab = {to_toml(upstream)}")
        return load_settings(tmp_path / "proxy.toml").routes()[0].jobs["flash"]

    return load


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"state": None}, "jobs.flash.state (from"),
        ({"failed": []}, "at least one pattern"),
        ({"suceeded": ["done"]}, "did you mean succeeded?"),
        ({"id": "$.job.id"}, "should be a path such as"),
        ({"id": "jobs[0].id"}, "should be a path such as"),
        ({"id": "job."}, "should be a path such as"),
        ({"id": "job\N{NO-BREAK SPACE}id"}, "should be a path such as"),
        ({"state": r"Status: (\w+)"}, "or { pattern ="),
        ({"state": {"pattern": "Status: (.+"}}, "not a regular expression"),
        ({"state": {"pattern": "Status: .+"}}, "one group in parentheses, not 0"),
        ({"state": {"pattern": "\b(done)"}}, "in single quotes"),
        ({"id": {"pattern": "(.+)"}, "id_argument": None}, "needs id_argument"),
        ({"status": "start_flash"}, "start should be a tool of its own"),
        ({"cancel": "flash_status"}, "cancel should be a tool of its own"),
        ({"succeeded": ["*"]}, "the state failed is both"),
        ({"status": "flash"}, "has the name of a tool that a job calls"),
    ],
)
def test_a_wrong_job_is_refused_with_its_cause(load, changes, phrase):
    with pytest.raises(StartupError, match=re.escape(phrase)):
        load(changes)


def test_a_lock_under_the_start_tools_name_is_refused_since_it_would_not_apply(load):
    with pytest.raises(StartupError, match=r"tools\.start_flash .* belong under tools\.flash"):
        load(tools={"start_flash": {"lock": ["board"]}})


def test_a_start_tool_has_one_job(load):
    with pytest.raises(StartupError, match="already starts the job flash"):
        load(jobs={"flash": FLASH_JOB, "reflash": FLASH_JOB})


def test_variables_change_a_job(load, monkeypatch):
    monkeypatch.setenv("MCP_TASK_PROXY_UPSTREAMS__LAB__JOBS__FLASH__STATE__PATTERN", "Status: (.+)")
    monkeypatch.setenv("MCP_TASK_PROXY_UPSTREAMS__LAB__JOBS__FLASH__FAILED", "failed, lost")
    job = load()
    assert (job.state.pattern, job.failed) == ("Status: (.+)", ("failed", "lost"))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (text_result("Started", structuredContent={"job": {"id": "a"}}), "a"),
        (text_result('{"job": {"id": "a"}}', structuredContent={"result": "…"}), "a"),
        ({"content": [{"type": "image"}, {"type": "text", "text": ' {"job": {"id": 7}}\n'}]}, "7"),
        (text_result('{"job": {"id": 123456789012345678901234567890}}'), "123456789012345678901234567890"),
        (text_result('{"job": {"id": ""}}'), None),
        (text_result('{"job": "a"}'), None),
        ({}, None),
    ],
)
def test_a_path_is_looked_for_wherever_servers_put_json(result, expected):
    assert select(result, ("job", "id")) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("Error executing tool flash_status: unknown flash job 'job-0001'", True),
        ("""{"error": "Unknown job_id 'job-0001' (only this session's jobs are tracked)."}""", True),
        ("Job job-0001 not found", True),
        ("Job not found: job-0001", True),
        ("device not found", False),
        ("unknown error", False),
        ("unknown job\n" + "Writing\n" * 100, False),
    ],
)
def test_which_answers_deny_a_job(words, expected):
    assert denies_job({"result": text_result(words)}, "job-0001") is expected
