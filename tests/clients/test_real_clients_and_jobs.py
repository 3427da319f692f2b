"""Real ADK gets a job's result in one call, behind Caddy's write timeout and through restarts of the proxy."""

import pytest

from tests.matrix.gateways import Caddy
from tests.support import wait_until
from tests.support.calls import metric
from tests.support.job_server import JobTools
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.real_clients import START_SECONDS
from tests.support.task_server import TaskServer

ADKS = ("adk-2.7", "adk-2.17")
WRITE_TIMEOUT = 6


@pytest.mark.parametrize("era", [TaskServer, LegacyTaskServer])
def test_a_job_runs_once_through_a_write_timeout_a_kill_and_a_sigterm(running, launch, spawn_proxy, start_client, era):
    lab = JobTools(running(era()))
    # Clients try to resume twice, and a kill uses up one try. A busy machine has taken 7 s to start the proxy.
    patient = {"reconnect_seconds": 15}
    proxy = spawn_proxy(upstreams=lab.upstreams(lock=["board"]), max_stream_seconds=WRITE_TIMEOUT, **patient)
    caddy = launch(Caddy, proxy, WRITE_TIMEOUT).wait_until_ready()
    arguments = {name: {"board": name, "image": "firmware.bin"} for name in ADKS}
    runs = {name: start_client(name, f"{caddy.origin}/lab/mcp", "flash", arguments[name], timeout=600) for name in ADKS}
    wait_until(lambda: len(lab.started) == len(ADKS), "each client's job", timeout=START_SECONDS)

    def wait_for_resumes():
        def all_resumed():
            lines = [line for line in proxy.log[logged:].splitlines() if " resumed " in line]
            return all(any(job.id in line for line in lines) for job in lab.started)

        logged = len(proxy.log)
        wait_until(all_resumed, "each client to resume", timeout=60, interval=0.1)

    wait_for_resumes()
    proxy.restart()
    wait_for_resumes()
    assert proxy.stop() == 0
    proxy.start()
    for job in lab.started:
        job.finish(f"Flashed {job.arguments['board']}")

    for name, run in runs.items():
        outcome = run.outcome()
        assert (outcome.succeeded, outcome.text, len(outcome.attempts)) == (True, f"Flashed {name}", 1)
    assert [job.result_reads for job in lab.started] == [1] * len(ADKS)
    assert metric(proxy, "rejoins_total") == 0
