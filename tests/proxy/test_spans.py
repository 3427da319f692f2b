"""Spans, as a collector gets them."""

import subprocess
import sys

import pytest

from tests.support import MODERN, both_eras, child_environment, text_result, wait_until
from tests.support.calls import disconnect, resume, start_flash, verdict, wait_for_ending
from tests.support.observed import Collector, jwt_of

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
OTHER = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


@pytest.fixture
def collector(running):
    return running(Collector())


@pytest.fixture
def set_variables(monkeypatch, collector):
    def set_variables(**more):
        for name, value in (collector.variables | PROMPTLY | more).items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.fixture
def start_traced(start_proxy, upstream, set_variables):
    set_variables()
    return lambda **settings: start_proxy(upstream, **settings)


@both_eras
def test_a_call_is_a_span_in_its_callers_trace(start_traced, upstream, connect, collector, revision):
    client = connect(start_traced(show_arguments=["board"]), revision, token=jwt_of("ada"))
    client.request("tools/list").result()
    call = client.call("flash", {"board": 7}, headers=TRACED)
    task = upstream.wait_for_task()
    task.complete()
    call.result()

    (span,) = collector.wait_for_spans(1)
    assert (span.name, span.trace, span.parent, span.failed) == ("tools/call flash", TRACE, PARENT, False)
    facts = [span.own(name) for name in ("caller", "upstream", "argument.board", "task.id", "outcome")]
    assert facts == ["ada", "default", "7", task.id, "completed"]
    assert span.events[:2] == ["sent", "task created"]
    assert span.resource["service.name"] == "mcp-task-proxy"
    assert collector.requests[0].path == "/v1/traces"


def test_the_parent_is_that_in_meta_then_that_in_the_header_then_none(start_traced, connect, collector):
    client, broken = connect(start_traced()), {"traceparent": "00-nonsense"}
    client.call("echo", meta={"traceparent": f"00-{TRACE}-{PARENT}-00"}).result()  # not sampled
    for meta, headers in [(TRACED, OTHER), (broken, TRACED), ({"traceparent": 7}, broken)]:
        client.call("echo", meta=meta, headers=headers).result()
    assert [span.parent for span in collector.wait_for_spans(3)] == [PARENT, PARENT, ""]


def test_resumes_hand_offs_and_rejoins_are_events_of_one_span(start_traced, upstream, connect, collector):
    proxy = start_traced(client_deadline_seconds=2)
    client = connect(proxy)
    call, task = start_flash(client, upstream, meta=TRACED)
    call.wait_for_event_id()
    disconnect(call, proxy)
    resume(call)
    assert verdict(call)["outcome"] == "still_running"
    repeat = client.call("flash", meta=OTHER)
    repeat.wait_for_event_id()
    task.complete()
    repeat.result()

    (span,) = collector.wait_for_spans(1)
    assert span.events == ["sent", "task created", "response cut", "resumed", "handed off", "rejoined", "delivered"]
    assert span.trace == TRACE


def test_a_span_does_not_wait_for_a_client_that_is_away(start_traced, upstream, connect, collector):
    proxy = start_traced()
    call, task = start_flash(connect(proxy), upstream, meta=TRACED)
    call.wait_for_event_id()
    disconnect(call, proxy)
    task.complete()
    assert collector.wait_for_spans(1)[0].own("outcome") == "completed"
    call.result()
    late = collector.wait_for_spans(2)[1]
    assert (late.name, late.parent, late.events[0]) == ("deliver flash", PARENT, "resumed")


def test_failures_and_refusals_are_errors(start_traced, upstream, connect, collector):
    upstream.tool("grumble", lambda request: text_result("no", isError=True))
    proxy = start_traced(lock=["board"])
    client = connect(proxy)
    client.call("grumble").result()
    call, task = start_flash(client, upstream, {"board": 7})
    client.call("echo", {"board": 7}).result()
    task.fail()
    call.result()
    errors = [(span.failed, span.attributes["error.type"]) for span in collector.wait_for_spans(3)]
    assert errors == [(True, "tool_error"), (True, "not_started"), (True, "failed")]


def test_each_replica_ends_its_span_when_the_call_moves_on(start_traced, upstream, connect, collector, tmp_path):
    first, second = (start_traced(store_url=f"sqlite:///{tmp_path}/store.db") for _ in range(2))
    call, task = start_flash(connect(first), upstream, meta=TRACED)
    call.wait_for_event_id()
    disconnect(call, first)
    resume(call, url=second.url)
    (before,) = collector.wait_for_spans(1)
    assert (before.events[-1], before.own("outcome")) == ("left to another replica", None)

    task.complete()
    wait_for_ending(second)
    _, after = collector.wait_for_spans(2)
    assert (after.parent, after.own("call.id"), after.own("outcome")) == (PARENT, before.own("call.id"), "completed")
    assert after.resource["service.instance.id"] != before.resource["service.instance.id"]


def test_a_stop_flushes_open_spans_and_the_next_process_goes_on(spawn_proxy, upstream, connect, collector):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": 600_000, "OTEL_SERVICE_NAME": "lab-proxy"}
    proxy = spawn_proxy(upstream, env=collector.variables | variables)
    _, task = start_flash(connect(proxy), upstream, headers=TRACED)
    assert proxy.stop() == 0
    (before,) = collector.spans
    assert (before.events[-1], before.resource["service.name"]) == ("proxy stopped", "lab-proxy")

    task.complete()
    wait_for_ending(proxy.start())
    assert proxy.stop() == 0
    _, after = collector.spans
    assert (after.parent, after.events[0], after.own("outcome")) == (PARENT, "taken over", "completed")


def test_a_silent_collector_holds_up_neither_calls_nor_a_stop(start_traced, connect, collector, caplog):
    collector.answers = False
    proxy = start_traced()
    client = connect(proxy, MODERN)
    client.call("echo").result()
    wait_until(lambda: collector.requests, "an export")
    client.call("echo").result()
    proxy.stop()
    assert "stopping with spans that the collector never got" in caplog.text


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER to otlp"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
    ],
)
def test_variables_that_rule_spans_out(
    set_variables, start_proxy, upstream, connect, collector, caplog, variables, remedy
):
    set_variables(**variables)
    proxy = start_proxy(upstream)
    connect(proxy, MODERN).call("echo").result()
    proxy.stop()
    assert not collector.requests
    assert ("no spans will be exported" in caplog.text, remedy in caplog.text) == (bool(remedy), True)


def test_without_the_extra_the_proxy_serves_and_names_it(start_traced, connect, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "mcp_task_proxy.observers.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.context", None)
    assert connect(start_traced(), MODERN).call("echo").text() == "echo"
    assert "mcp-task-proxy[otel]" in caplog.text


def test_without_an_endpoint_nothing_of_opentelemetry_is_imported(upstream, tmp_path):
    script = f"""
import asyncio, sys
from mcp_task_proxy import Settings
from mcp_task_proxy.app import Proxy

async def main():
    async with Proxy(Settings(upstream_url="{upstream.url}", store_url="sqlite:///{tmp_path}/store.db")).running():
        print([name for name in sys.modules if name.startswith("opentelemetry")])

asyncio.run(main())
"""
    variables = {name: value for name, value in child_environment().items() if not name.startswith("OTEL_")}
    variables["OTEL_SERVICE_NAME"] = "lab-proxy"
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True) == "[]\n"
