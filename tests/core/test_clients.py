"""The client table, against what real clients were seen to send."""

import pytest

from mcp_task_proxy.core.clients import Client
from tests.core.script import COMPLETED, MODERN, OLD, RESUMING, Script, known_as, transcript

ADK = ("google-adk", "google-adk/2.17.1 gl-python/3.11.7")
SILENT = {"resumes": True, "gives_up_silently": True}


@pytest.mark.parametrize(
    ("name", "agent", "revision", "facts"),
    [
        ("mcp", "python-httpx/0.29.0", OLD, {"resumes": None, "gives_up_silently": False, "redirects": 20}),
        ("mcp", "python-httpx/0.29.0", RESUMING, SILENT | {"default_deadlines": (5, 30, 300), "largest_event": None}),
        (*ADK, RESUMING, SILENT | {"default_deadlines": (300,), "resend_code": 32600}),
        (*ADK, MODERN, {"gives_up_silently": False, "rounds": 0, "resend_code": 32600}),
        ("fastmcp", "python-httpx2/2.18.2", MODERN, {"rounds": 10, "largest_event": 2**20}),
        ("app", "node", OLD, {"redirects": 20, "default_deadlines": (60,)}),
        ("app", "node", RESUMING, {"redirects": 5, "forgets_event_id": True}),
        ("app (via mcp-remote 0.15.1)", "undici", OLD, {"redirects": 20, "forgets_event_id": True}),
        ("ai-sdk-mcp-client", "ai-sdk/0.0.0-test runtime/node.js/v20.20.2", RESUMING, {"resumes": False}),
        ("renamed", "ai-sdk/2.0.108 node.js/v20.20.2", MODERN, {"resumes": False, "redirects": 0, "rounds": 10}),
    ],
)
def test_a_real_client_finds_its_row(name, agent, revision, facts):
    client = known_as(name, agent, revision)["client"]
    assert {fact: getattr(client, fact) for fact in facts} == facts


def test_an_unknown_client_is_left_to_its_revision():
    assert known_as("app", "curl/8.5.0", RESUMING)["client"] == Client()


@pytest.mark.parametrize(("ready", "sent"), [(4.5, 4.5), (4.9, 5.2), (5.1, 5.2), (5.3, 5.3)])
def test_a_result_does_not_cross_the_hang_up_at_a_deadline(ready, sent):
    script = Script(**known_as("mcp", "python-httpx2/2.18.2", MODERN)).with_task()
    assert transcript(script, {ready: COMPLETED}, max_stream_seconds=60)[-1] == f"{sent} s: deliver"
