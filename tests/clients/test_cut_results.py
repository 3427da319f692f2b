"""Real ADK, on a slow link to real Caddy, whose write timeout cuts a result that the proxy has written whole."""

import threading

import pytest

from tests.matrix.gateways import Caddy
from tests.support import text_result
from tests.support.calls import OWN_META
from tests.support.real_clients import Driver, Job
from tests.support.slow_link import SlowLink

WRITE_TIMEOUT = 3
LOG_SCHEMA = {"type": "object", "properties": {"lines": {"type": "integer"}, "tail": {"type": "string"}}}


def boot_log(size):
    return "".join(f"boot line {number:029}\n" for number in range(size // 40))


@pytest.mark.parametrize("adk", ["adk-2.7", "adk-2.17"])
def test_a_cut_result_runs_once_and_one_that_arrives_can_be_repeated(upstream, spawn_proxy, launch, running, adk):
    def read_log(request):
        task, log = upstream.create_task(request), boot_log(request.arguments["size"])
        result = text_result(log, structuredContent={"lines": log.count("\n"), "tail": log[-5000:]})
        threading.Timer(request.arguments["seconds"], task.complete, [result]).start()
        return task

    upstream.tool("read_log", read_log, outputSchema=LOG_SCHEMA | {"required": ["lines", "tail"]})
    proxy = spawn_proxy(upstream, max_stream_seconds=WRITE_TIMEOUT, reconnect_seconds=0.5)
    link = running(SlowLink(launch(Caddy, proxy, WRITE_TIMEOUT).wait_until_ready()))
    too_large = [{"size": 7_500_000, "seconds": seconds} for seconds in (1.2, 4.5)]
    fits = {"size": 1_500_000, "seconds": 0.2}
    jobs = [Job(link.url, "read_log", each, attempts=3) for each in too_large]
    driver = launch(Driver, adk, [*jobs, Job(link.url, "read_log", fits, in_a_row=2)])

    for index, arguments in enumerate(too_large):
        outcome = driver.outcome(index)
        assert outcome.succeeded and [each.arguments for each in upstream.calls].count(arguments) == 1
        facts = outcome.result["meta"][OWN_META]  # ADK shows the model `_meta` under this name.
        assert facts["outcome"] == "shortened"
        assert "has finished" in outcome.text and f"calls show {facts['callId']}" in outcome.text
        assert boot_log(400) in outcome.text
    sizes = [len(each["result"]["content"][0]["text"]) for each in driver.outcome(2).attempts]
    assert (sizes, [each.arguments for each in upstream.calls].count(fits)) == ([fits["size"]] * 2, 2)
