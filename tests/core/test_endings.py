"""What an answer, a failure or a poll says of a call's outcome, and so of its lock."""

import pytest
from msgspec import Raw, json

from mcp_task_proxy.core import endings
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.call import apply
from mcp_task_proxy.core.endings import Failure, Fate
from mcp_task_proxy.core.polling import Polling, reached_server
from mcp_task_proxy.core.record import Outcome, Phase, Reason
from mcp_task_proxy.wire.tasks import IN_DOUBT_META_KEY, NOT_STARTED_KEY, read_task
from tests.core.script import START, Script

AT_ONCE, LATE = 0.1, 5


def opened(**body):
    return {key: Raw(json.encode(value)) for key, value in body.items()}


def error(code, message, **more):
    return opened(error={"code": code, "message": message, **more})


def tool_error(words):
    return opened(result={"content": [{"type": "text", "text": words}], "isError": True})


@pytest.mark.parametrize(
    ("fate", "waited", "outcome"),
    [
        (Fate.NOT_SENT, LATE, Outcome.NOT_STARTED),
        (Fate.REJECTED, AT_ONCE, Outcome.NOT_STARTED),
        (Fate.CHALLENGED, AT_ONCE, Outcome.NOT_STARTED),
        (Fate.REJECTED, LATE, Outcome.UNKNOWN),
        (Fate.CHALLENGED, LATE, Outcome.UNKNOWN),
        (Fate.UNANSWERED, AT_ONCE, Outcome.UNKNOWN),
        (Fate.OVERSIZED, AT_ONCE, Outcome.UNKNOWN),
    ],
)
def test_a_failed_request_has_not_started_only_on_proof(fate, waited, outcome):
    assert endings.after_failure(Script().call, Failure(fate, "words", 403), waited).outcome is outcome


@pytest.mark.parametrize(
    ("body", "waited", "outcome"),
    [
        (error(-32001, "Request timed out"), AT_ONCE, Outcome.UNKNOWN),
        (error(-32603, "MCP error -32001: Request timed out"), LATE, Outcome.UNKNOWN),
        (error(-32001, "upstream too slow"), LATE, Outcome.UNKNOWN),
        (error(408, "Timed out while waiting for response to ClientRequest. Waited 1.0 seconds."), 1, Outcome.UNKNOWN),
        (error(-32000, "Connection closed"), AT_ONCE, Outcome.UNKNOWN),
        (tool_error("Connection closed"), LATE, Outcome.UNKNOWN),
        (error(-32603, "The child died", data={IN_DOUBT_META_KEY: True}), AT_ONCE, Outcome.UNKNOWN),
        (error(-32001, "Unknown tool"), AT_ONCE, Outcome.ERROR),
        (error(-32603, "The bootloader timed out"), LATE, Outcome.FAILED),
        (tool_error("Connection closed by the board"), LATE, Outcome.COMPLETED),
    ],
)
def test_an_error_that_says_only_that_someone_stopped_waiting_is_no_outcome(body, waited, outcome):
    assert endings.after_answer(Script().call, body, waited, takes_tasks=False).event.outcome is outcome


@pytest.mark.parametrize(
    ("report", "outcome", "in_doubt"),
    [
        ({"status": "cancelled"}, Outcome.CANCELLED, False),
        ({"status": "cancelled", "_meta": {IN_DOUBT_META_KEY: True}}, Outcome.CANCELLED, True),
        ({"status": "failed"}, Outcome.FAILED, False),
        ({"status": "failed", "_meta": {IN_DOUBT_META_KEY: True}}, Outcome.UNKNOWN, True),
        ({"status": "failed", "error": {"code": -32001, "message": "Gave up"}}, Outcome.UNKNOWN, True),
        ({"status": "completed"}, Outcome.UNKNOWN, True),
    ],
)
def test_a_task_that_is_over_may_leave_its_operation_in_doubt(report, outcome, in_doubt):
    script = Script().with_task()
    script.then(endings.after_report(script.call, read_task(opened(taskId="task", **report)), polled=True).event)
    assert (script.call.outcome, script.call.in_doubt) == (outcome, in_doubt)


def test_the_record_says_since_when_polls_fail_and_why():
    script, polling = Script().with_task(), Polling("a", 60, START, START)

    def fail(words):
        script.then(*polling.after_failure(script.call, Failure(Fate.NOT_SENT, words), script.now, early_polls=True))
        return script.call.failing_since, script.call.failure, script.call.phase

    assert fail("refused") == (START, "refused", Phase.POLLING)
    script.after(10)
    assert fail("timed out") == (START, "timed out", Phase.POLLING)
    script.then(*polling.after_success(script.call))
    assert (script.call.failing_since, script.call.failure) == (0, "")
    fail("refused")
    script.after(60)
    assert fail("refused") == (START + 10, "refused", Phase.UNREACHABLE)


@pytest.mark.parametrize(
    ("fate", "status", "counts"),
    [(Fate.UNANSWERED, 200, True), (Fate.UNANSWERED, 503, False), (Fate.REJECTED, 404, False)],
)
def test_a_failed_cancel_counts_only_if_the_server_itself_answered(fate, status, counts):
    assert reached_server(Failure(fate, "words", status)) is counts


@pytest.mark.parametrize(("lock", "outcome"), [("board", Outcome.UNKNOWN), ("", None)])
def test_the_servers_errors_end_a_call_after_the_release_of_a_lock_but_not_of_a_quota(lock, outcome):
    script, polling = Script(call_fields={"lock": lock, "caller": "ci"}).with_task(), Polling("a", 60, START, START)
    script.then(on.CredentialsRefused(), on.Released(), on.Claimed("a"))
    for _ in range(2):
        script.then(
            *polling.after_failure(script.call, Failure(Fate.UNANSWERED, "", 200), script.now, early_polls=True)
        )
        script.after(10)
    assert (script.call.released, script.call.outcome) == (True, outcome)


def test_an_event_that_the_table_lacks_is_an_error():
    with pytest.raises(KeyError):
        apply(Script().call, on.Event(), START)


def test_a_task_that_failed_before_its_tool_was_started_has_not_run():
    failure = error(-32603, "The server is down", data={NOT_STARTED_KEY: True})
    task = read_task(opened(taskId="t", status="failed") | failure)
    assert endings.after_report(Script().call, task, polled=True).event.reason is Reason.NOT_RUN
