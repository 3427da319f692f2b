"""What an operator can see: probes, metrics, logs and traces."""

import json
import re

import pytest

from tests.support import MODERN, both_eras, text_result, wait_until
from tests.support.calls import METRIC_PREFIX, metric, samples, verdict

TRACE = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "tracestate": "lab=1"}
UNRULY = "a\nFORGED line\r\x1b[2J\x00\x85\u2028\u202e end"


def wait_for_metric(proxy, name, value, **labels):
    wait_until(lambda: metric(proxy, name, **labels) == value, f"{name} to be {value}", interval=0.05)


# Probes


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics"])
def test_probes_need_no_token_no_known_host_and_no_upstream(start_proxy, upstream, path):
    proxy = start_proxy(upstream, auth_tokens=["a-long-enough-token"])
    upstream.stop()
    assert proxy.get(path, headers={"Host": "pod.invalid"}).status_code == 200


def test_failing_polls_do_not_make_a_replica_unready(proxy, client, upstream):
    client.call("flash").wait_for_event_id()
    upstream.stop()
    wait_until(lambda: metric(proxy, "upstream_errors_total"), "a poll to fail")
    assert proxy.get("/readyz").status_code == 200


def test_a_draining_replica_is_alive_but_not_ready(spawn_proxy, upstream, connect):
    proxy = spawn_proxy(upstream, drain_seconds=60)
    call = connect(proxy).call("slow")
    upstream.wait_for_call()
    assert proxy.get("/readyz").status_code == 200
    proxy.terminate()

    wait_until(lambda: proxy.get("/readyz").status_code == 503, "the drain")
    assert proxy.get("/healthz").status_code == proxy.get("/metrics").status_code == 200
    upstream.release()
    assert call.text() == "done"
    assert proxy.wait() == 0


# Metrics


def test_held_calls_counts_those_unfinished_whether_or_not_a_client_is_attached(start_proxy, upstream, connect):
    proxy = start_proxy(upstream, keepalive_seconds=0.1)
    client = connect(proxy)
    assert f"{METRIC_PREFIX}held_calls 0.0\n" in proxy.get("/metrics").text
    flash, slow = client.call("flash"), client.call("slow")
    flash.wait_for_event_id()
    slow.wait_for_event_id()
    flash.cut()
    wait_for_metric(proxy, "cuts_total", 1)
    assert metric(proxy, "held_calls") == 2

    upstream.release()
    wait_for_metric(proxy, "held_calls", 1)
    upstream.wait_for_task().complete()
    wait_for_metric(proxy, "held_calls", 0)


def test_outcomes_durations_and_polls_are_counted(proxy, client, upstream):
    endings = {"completed": "complete", "failed": "fail", "cancelled": "cancel", "vanished": "forget"}
    for index, end in enumerate(endings.values()):
        call = client.call("flash")
        task = upstream.wait_for_task(index)
        task.wait_for_poll()
        getattr(task, end)()
        call.result()
    client.request("tools/list").result()

    assert [metric(proxy, "calls_total", outcome=outcome) for outcome in endings] == [1, 1, 1, 1]
    assert metric(proxy, "calls_total") == metric(proxy, "call_duration_seconds_count") == 4
    assert metric(proxy, "call_duration_seconds_sum") >= 4 * 0.05
    assert metric(proxy, "polls_total") == len(upstream.polls)
    assert metric(proxy, "store_up") == 1
    for quiet in ("upstream_errors", "cuts", "resumes", "rejoins", "handoffs"):
        assert metric(proxy, f"{quiet}_total") == 0


def test_upstream_errors_are_counted_by_kind_and_upstream(start_proxy, upstream, connect):
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url}})
    client = connect(proxy.url_of("lab"), MODERN)
    faults = [lambda request: request.drop(), lambda request: request.respond(429), lambda r: r.respond(401)]
    upstream.intercept("tools/call", *faults)
    for _ in faults:
        client.call("echo").response.wait_for_end()
    upstream.stop()
    client.call("echo").result()

    for kind in ("unanswered", "rejected", "challenged", "not_sent"):
        assert metric(proxy, "upstream_errors_total", upstream="lab", kind=kind) == 1


def test_cuts_and_resumes_are_counted(proxy, client, upstream):
    call = client.call("flash")
    call.wait_for_event_id()
    call.cut()
    wait_for_metric(proxy, "cuts_total", 1)
    upstream.wait_for_task().complete()
    call.result()
    assert metric(proxy, "resumes_total") == len(call.responses) - 1 >= 1
    assert metric(proxy, "cuts_total") == 1


def test_hand_offs_and_rejoins_are_counted(start_proxy, upstream, connect):
    proxy = start_proxy(upstream, client_deadline_seconds=1)
    client = connect(proxy)
    for _ in range(2):
        assert verdict(client.call("flash"))["outcome"] == "still_running"
    assert (metric(proxy, "handoffs_total"), metric(proxy, "rejoins_total")) == (2, 1)


def test_counters_exist_before_their_first_event(proxy):
    """Prometheus sees no increase in a series that is born at 1, so an alert would miss the first failure."""
    names = {sample.name.removeprefix(METRIC_PREFIX) for sample in samples(proxy)}
    counters = ("calls", "polls", "upstream_errors", "cuts", "resumes", "rejoins", "handoffs")
    assert names >= {f"{counter}_total" for counter in counters}


def test_clients_cannot_grow_the_label_set(proxy, upstream, connect):
    def use_names(mark):
        upstream.tool(f"tool-{mark}", lambda request: request.error(-hash(mark) % 1000, mark))
        for revision in ("2025-11-25", MODERN):
            client = connect(proxy, revision, token=mark, headers={"User-Agent": mark})
            client.call(f"tool-{mark}", {mark: mark}).answer()
            client.call(f"unknown-{mark}").answer()
            client.request(f"method/{mark}").answer()
            client.request("ping", headers={"MCP-Protocol-Version": mark}).response.wait_for_end()
        proxy.get(f"/{mark}/mcp")
        return {(sample.name, *sample.labels.items()) for sample in samples(proxy)}

    assert use_names("first-mark") == use_names("second-mark")
    assert "-mark" not in proxy.get("/metrics").text


# Logs


def fail_a_flash(proxy, upstream, connect, tool="flash", task_id=None, message="The task broke"):
    """Run a call full of things that must not be logged, stop the proxy, and return what the client was told."""
    upstream.tool(tool, lambda request: upstream.create_task(request, task_id))
    client = connect(proxy, token="private-token")
    upstream.tool("dump", lambda request: text_result("private-result"))
    client.call("dump").result()
    call = client.call(tool, {"private-key": "private-value"})
    call.wait_for_event_id()
    call.cut()
    upstream.wait_for_task().status_message = message
    upstream.wait_for_task().wait_for_poll(2)
    upstream.wait_for_task().fail(message)
    told = verdict(call)
    assert proxy.stop() == 0
    assert "private" not in proxy.log.replace(str(proxy.folder), "")
    assert client.session_id not in proxy.log
    return told


def test_each_event_of_a_call_is_a_readable_line_with_its_ids(spawn_proxy, upstream, connect):
    proxy = spawn_proxy(upstream)
    told = fail_a_flash(proxy, upstream, connect)
    ids = f"call={told['callId']} task={told['taskId']} tool=flash"
    events = re.findall(rf"(?m)^\S+ \S+ [A-Z]+ +(.+) {ids}", proxy.log)

    assert events[0] == "task created"
    assert {"response cut", "ended", "answer delivered"} < set(events)
    assert "task changed" not in events
    assert "outcome=failed" in proxy.log


def test_json_logs_have_the_same_facts_and_no_arguments_even_at_debug(spawn_proxy, upstream, connect):
    proxy = spawn_proxy(upstream, log_format="json", log_level="debug")
    told = fail_a_flash(proxy, upstream, connect)
    lines = [json.loads(line) for line in proxy.log.splitlines()]
    life = [line for line in lines if line.get("call") == told["callId"]]

    assert all({"time", "level", "event"} <= line.keys() for line in lines)
    assert {(line.get("task"), line["tool"]) for line in life} == {(told["taskId"], "flash")}
    assert [(line["level"], line["outcome"]) for line in life if line["event"] == "ended"] == [("warning", "failed")]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_control_characters_stay_text(spawn_proxy, upstream, connect, log_format):
    proxy = spawn_proxy(upstream, log_format=log_format, log_level="debug")
    fail_a_flash(proxy, upstream, connect, tool=UNRULY, task_id=UNRULY, message=UNRULY)
    lines = proxy.log.split("\n")

    assert "FORGED" in proxy.log
    assert all(line.isprintable() and not line.startswith("FORGED") for line in lines)
    if log_format == "json":
        assert UNRULY in [json.loads(line).get("tool") for line in lines if line]


def test_quick_calls_and_probes_leave_the_log_quiet(proxy, client, caplog):
    with caplog.at_level("INFO", "mcp_task_proxy"):
        client.call("echo").result()
        proxy.get("/healthz")
        client.request("ping").result()
    assert not [record for record in caplog.records if record.name == "mcp_task_proxy"]


# Traces


@both_eras
def test_trace_context_reaches_the_call_and_its_polls(proxy, upstream, connect, revision):
    in_meta = TRACE | {"tracestate": "agent=2", "baggage": "bench=7"}
    call = connect(proxy, revision).call("flash", meta=in_meta, headers=TRACE | {"baggage": "rack=1"})
    task = upstream.wait_for_task()
    task.wait_for_poll(2)
    task.complete()
    call.result()

    assert task.request.meta.items() >= in_meta.items()
    assert task.request.headers["baggage"] == "rack=1"
    for request in (task.request, *task.polls):
        assert {name: request.headers.get(name) for name in TRACE} == TRACE
        assert {name: request.meta.get(name) for name in TRACE} == {name: in_meta[name] for name in TRACE}


def test_polls_keep_the_calls_trace_across_a_resume_and_a_restart(proxy, client, upstream):
    call = client.call("flash", meta=TRACE, headers=TRACE)
    call.wait_for_event_id()
    task = upstream.wait_for_task()
    proxy.restart()
    assert call.resume(headers={"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}).is_stream
    task.wait_for_poll(2)
    assert {(poll.headers["traceparent"], poll.meta["traceparent"]) for poll in task.polls} == {
        (TRACE["traceparent"], TRACE["traceparent"])
    }


def test_one_calls_trace_is_not_lent_to_the_next(client, upstream):
    client.call("flash", {"board": "a"}, meta=TRACE, headers=TRACE).wait_for_event_id()
    client.call("flash", {"board": "b"})
    task = upstream.wait_for_task(1)
    task.wait_for_poll()
    for request in (task.request, *task.polls):
        assert "traceparent" not in {*request.headers, *request.meta}
