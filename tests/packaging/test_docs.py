"""The manual: its links lead somewhere, and the settings that the guide and the README print are valid."""

import re
import subprocess
import sys
import tomllib

import pytest

from mcp_task_proxy.config import load_settings
from tests.support import PROXY_COMMAND, ROOT, free_port, wait_until
from tests.support.calls import metric
from tests.support.environment import child_environment, require
from tests.support.processes import Process

README, GUIDE = ROOT / "README.md", ROOT / "docs/guide.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def toml_blocks(page):
    return [body for language, body in FENCED.findall(page.read_text("utf-8")) if language == "toml"]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links(page):
    """Each relative link, as the file that it names and its anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def combined(blocks):
    """One file, as a reader builds it: a block that begins with a table goes at the end, and any other at the top."""
    first, *additions = blocks
    tables = [block for block in additions if block.startswith("[")]
    return "\n".join([*(block for block in additions if block not in tables), first, *tables])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} == {README}


@pytest.mark.parametrize("page", [README, GUIDE], ids=lambda page: page.name)
def test_the_settings_load_after_each_block_is_added(page, tmp_path):
    for team in ("firmware", "qa"):
        (tmp_path / f"{team}.token").write_text(f"the-token-of-{team}\n")
    blocks = toml_blocks(page)
    assert blocks
    for count in range(1, len(blocks) + 1):
        (tmp_path / "lab.toml").write_text(combined(blocks[:count]))
        assert load_settings(tmp_path / "lab.toml").upstreams["lab"].lock


def test_the_readme_prints_the_guides_recommended_settings():
    assert tomllib.loads(toml_blocks(README)[0]) == tomllib.loads(toml_blocks(GUIDE)[0])


def test_the_readme_begins_with_the_guide_and_installs_as_it_does():
    readme, guide = README.read_text("utf-8"), GUIDE.read_text("utf-8")
    assert "(docs/guide.md)" in readme.partition("```")[0]
    assert re.findall(r"(?m)^pip install .*", readme) == re.findall(r"(?m)^pip install .*", guide)


def test_the_recommended_upstream_shares_its_boards_with_a_copy_of_itself(tmp_path):
    recommended = toml_blocks(GUIDE)[0]
    copy = recommended[recommended.index("[upstreams.lab]") :].replace("lab", "second").replace(":8000", ":8001")
    (tmp_path / "lab.toml").write_text(recommended + copy)
    first, second = load_settings(tmp_path / "lab.toml").routes()
    assert first.lock_group == second.lock_group != ""


def test_the_guides_job_flashes_the_simulated_board(launch, connect, tmp_path):
    adapter_port, proxy_port = free_port(), free_port()
    recommended, *additions = toml_blocks(GUIDE)
    settings = combined([recommended, *(block for block in additions if ".jobs." in block)])
    (tmp_path / "lab.toml").write_text(settings.replace(":8000/", f":{adapter_port}/"))
    adapt = [PROXY_COMMAND, "adapt", "--port", str(adapter_port), "--", sys.executable, ROOT / "deploy/job_server.py"]
    serve = [PROXY_COMMAND, "serve", "--port", str(proxy_port), "--config", tmp_path / "lab.toml"]
    launch(Process, adapt, port=adapter_port).wait_until_ready()
    launch(Process, serve, port=proxy_port, env={"XDG_STATE_HOME": tmp_path}).wait_until_ready()

    answer = connect(f"http://127.0.0.1:{proxy_port}/lab/mcp").call("flash", {"board": "7", "seconds": 0.5})
    assert answer.text() == "Flashed 7 (flashes so far: 1)"


def test_the_guides_ci_step_waits_past_a_gateways_limit_and_fails_with_the_flash(upstream, start_proxy, tmp_path):
    require("curl"), require("jq")
    proxy = start_proxy(upstream, max_stream_seconds=3)
    [step] = [body for _, body in FENCED.findall(GUIDE.read_text("utf-8")) if "Idempotency-Key" in body]
    command = ["sh", "-c", step.replace("http://127.0.0.1:8080/lab/mcp", proxy.url)]

    def start_step(pipeline):
        return subprocess.Popen(command, cwd=tmp_path, env=child_environment({"CI_PIPELINE_ID": pipeline}))

    with start_step(1) as first:
        task = upstream.wait_for_task(0)
        wait_until(lambda: metric(proxy, "rejoins_total") >= 1, "the step's second request")
        task.complete("flashed")
        assert first.wait() == 0
    assert (start_step(1).wait(), upstream.executions) == (0, 1)

    with start_step(2) as second:
        upstream.wait_for_task(1).fail()
        assert second.wait() != 0
