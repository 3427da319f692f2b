"""The measuring programs work, at a scale too small for their figures to mean anything."""

import asyncio
import subprocess
import sys
from contextlib import closing

import pytest

from bench.adapt import MCP_PROXY
from bench.client import Client
from bench.contract import QUICK_TOOL, Wrong
from bench.report import Row, record
from bench.servers import Upstream
from tests.support import ROOT, child_environment, require, unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


def run(module, flags):
    """Run a program, and return its tables as {name: the other cells}."""
    command = [sys.executable, "-m", module, *flags.split()]
    done = subprocess.run(command, cwd=ROOT, env=child_environment(), capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert "WRONG" not in done.stderr and "Traceback" not in done.stderr
    assert done.returncode == ("| FAIL |" in done.stdout)
    rows = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    return {name: cells for name, *cells in rows}


def test_quick_calls_are_measured_beside_peers():
    require("redis-server")
    table = run("bench", "--only quick --peers echo fastmcp-one-ca --at-once 2 --rounds 1 --seconds 0.2")
    assert "CPU for a quick call, 2 at once, against the echo" in table
    assert "CPU for a quick call on Redis, against SQLite" in table
    assert "Cheaper than FastMCP without CA loading" in table


def test_held_tasks_are_measured_beside_another_version():
    table = run("bench", "--only held --tasks 10 --window 0.1 --baseline HEAD")
    assert table["10 held: delivered, each run once"][0] == "10"
    assert "CPU for 10 held tasks, against HEAD" in table


def test_adapt_is_measured_beside_mcp_proxy():
    if not MCP_PROXY.exists():
        unavailable("The mcp-proxy environment is not set up: run `make clients`")
    table = run("bench", "--only adapt --at-once 2 --rounds 1 --seconds 0.2 --running 5")
    assert "CPU of adapt for a quick call, against mcp-proxy" in table
    assert "Peak memory of adapt for 5 running calls, over idle" in table


def test_slow_clients_undelivered_results_and_a_reload_are_measured():
    table = run("bench", "--only slow undelivered reload --store sqlite --scale 0.001 --results 2 --upstreams 2")
    assert table["4 clients that send 0.012 MiB at 400 kB/s: answered on their first connection"][0] == "4"
    assert sum(name.startswith("2 undelivered results") for name in table) == 3
    assert "A reload with 2 TLS upstreams: longest pause" in table


def test_the_soak_and_the_restart_account_for_every_call():
    table = run("bench.soak", "--seconds 2 --rate 14 --tasks 10")
    soak = {name.removeprefix("Soak on SQLite: "): cells[0] for name, cells in table.items()}
    assert soak["upstream outages"] == "1"
    assert int(soak["calls in all"]) > 0
    assert soak["calls lost or wrongly answered"] == soak["calls run twice"] == "0"
    assert table["SIGTERM with 10 held on SQLite: streams ended cleanly"][0] == "10"
    assert table["SIGTERM with 10 held on SQLite: delivered, each run once"][0] == "10"


def test_a_wrong_answer_and_a_second_run_are_noticed(tmp_path):
    async def scenario():
        async with Upstream(tmp_path) as upstream:
            with closing(await Client.connect(upstream.port, session=False)) as client:
                call = client.call(QUICK_TOOL)
                await call.check()
                repeat = call.repeat()
                repeat.arguments = {"key": "another call"}
                with pytest.raises(Wrong, match="was answered with"):
                    await repeat.check()
            with pytest.raises(Wrong, match="did not run exactly once"):
                await upstream.check_ran_once([call.key])

    asyncio.run(scenario())


def test_recording_renews_the_lines_that_were_measured(tmp_path, capsys):
    (page := tmp_path / "page.md").write_text("| cost | 9 | ≤ 7 |\n| wait | 1 s |  |\n| other | 2 |  |\nwait\n")
    record([Row("cost", 3, must=7), Row("wait", 4, " s"), Row("unlisted", 5), Row("new", 1, must=2)], page)
    assert page.read_text() == "| cost | 3 | ≤ 7 |\n| wait | 4 s |  |\n| other | 2 |  |\nwait\n"
    assert capsys.readouterr().err == "page.md lacks: | new | 1 | ≤ 2 |\n"


@pytest.mark.parametrize(
    ("row", "verdict"),
    [
        (Row("cost", 3, must=7, aim=3), "pass"),
        (Row("cost", 7, must=7, aim=3), "pass, aim missed"),
        (Row("cost", 8, must=7, aim=3), "FAIL"),
        (Row("saving", 40, must=40, aim=100, at_least=True), "pass, aim missed"),
        (Row("saving", 39, must=40, aim=100, at_least=True), "FAIL"),
    ],
)
def test_a_figure_is_judged_against_its_targets(row, verdict):
    assert row.cells()[-1] == verdict
