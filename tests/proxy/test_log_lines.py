"""What a call's log lines say of its caller, and of who polls it."""

import pytest

from tests.support import wait_until
from tests.support.calls import disconnect, resume, start_flash
from tests.support.observed import jwt_of


@pytest.fixture
def logged(caplog):
    caplog.set_level("INFO", "mcp_task_proxy")
    return lambda event: [message for message in caplog.messages if message.startswith(event + " call=")]


def test_lines_show_the_caller_the_upstream_and_the_shown_arguments(start_proxy, upstream, connect, logged):
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url}}, show_arguments=["board"])
    client = connect(proxy.url_of("lab"), token=jwt_of("ada"))
    call, task = start_flash(client, upstream, {"board": 7, "image": "v2"})
    task.complete()
    call.result()
    for (line,) in (logged("task created"), logged("ended")):
        assert r'tool=flash upstream=lab caller=ada arguments="{\"board\":7}" ' in line


def test_polling_again_is_told_from_a_hand_over(start_proxy, upstream, connect, logged, tmp_path):
    shared = {"store_url": f"sqlite:///{tmp_path}/store.db", "upstream_outage_seconds": 0.2}
    first, second = (start_proxy(upstream, **shared) for _ in range(2))
    client = connect(first)
    call, task = start_flash(client, upstream)
    upstream.stop()
    call.result()
    upstream.start()

    call = client.call("flash")
    call.wait_for_event_id()
    task.wait_for_poll()
    assert (len(logged("polling again")), logged("handed over to the client's replica")) == (1, [])

    disconnect(call, first)
    resume(call, url=second.url)
    wait_until(lambda: logged("handed over to the client's replica"), "the hand-over")
    assert len(logged("polling again")) == 1
