"""Locks on the page: who has each board and who waits, and holding, releasing and forcing."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.calls import start_flash
from tests.support.dashboard import Dashboard
from tests.support.observed import audit_lines, jwt_of
from tests.support.queues import enqueue

from .controls import button, rows


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream, lock=["board"], show_arguments=["board"], lock_wait_seconds=600)


@pytest.fixture
def dashboard(launch, proxy, upstream, tmp_path):
    settings = {"upstream_url": upstream.url, "lock": "board", "audit_file": tmp_path / "audit.jsonl"}
    return launch(Dashboard, store_url=proxy.settings["store_url"], **settings).wait_until_ready()


@pytest.fixture
def locks(page):
    page.get_by_role("radio", name="Locks").check()
    return page.locator("#lock-list > li")


def test_a_board_shows_its_holder_and_its_queue_and_can_be_forced(page, locks, proxy, upstream, connect, tmp_path):
    ada = connect(proxy, token=jwt_of("ada"))
    _, first = start_flash(ada, upstream, {"board": 7})
    for image in ("b", "c"):
        enqueue(ada, {"board": 7, "image": image})
    expect(locks).to_contain_text(re.compile(r"in use\s+7.*flash for ada\s+for \d+s", re.S))
    expect(locks.get_by_role("list", name="Waiting").get_by_role("listitem")).to_have_count(2)
    expect(rows(page).filter(has_text="queued")).to_have_count(2)

    button(page, "Force…").click()
    first.complete()
    expect(page.get_by_role("alertdialog")).to_contain_text("The lock has changed")
    expect(button(page, "Force")).to_be_disabled()
    button(page, "Close").click()

    second = upstream.wait_for_task(1)
    expect(locks.get_by_role("list", name="Waiting").get_by_role("listitem")).to_have_count(1)
    button(page, "Force…").click()
    button(page, "Force").click()
    upstream.wait_for_task(2)
    assert second.status == "working"
    (line,) = audit_lines(tmp_path / "audit.jsonl", 1)
    assert (line["event"], line["forced"], line["via"]) == ("release", True, "dashboard")


def test_a_board_is_taken_out_of_service_and_put_back_from_a_phone(page, locks, client):
    page.set_viewport_size({"width": 390, "height": 844})
    reason = "<b>bad</b> JTAG cable"
    button(page, "Take out of service…").click()
    page.get_by_label("Board, or other lock value").fill("7")
    page.get_by_label("Upstream or lock group").fill("nowhere")
    page.get_by_label("Reason").fill(reason)
    button(page, "Take out").click()
    expect(page.get_by_role("alertdialog").get_by_text("No upstream named nowhere")).to_be_in_viewport()
    page.get_by_label("Upstream or lock group").clear()
    button(page, "Take out").click()

    expect(locks).to_contain_text(re.compile(rf"out of service.*{reason} \(\S+@\S+\)", re.S))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert reason in client.call("echo", {"board": "07"}).text()
    for search, count in {"board=70": 0, "jtag": 1, "board=8": 0, "board=7": 1}.items():
        page.get_by_role("searchbox").fill(search)
        expect(locks).to_have_count(count)

    button(page, "Put back…").click()
    button(page, "Put back").click()
    expect(locks).to_have_count(0)
    assert client.call("echo", {"board": 7}).text() == "echo"


def test_a_lock_in_doubt_says_why_and_leads_to_its_call(page, locks, client, upstream):
    upstream.tool("broken", lambda request: request.drop())
    client.call("broken", {"board": 7}).result()
    expect(locks).to_contain_text(re.compile("in doubt.*the call ended as unknown", re.S))
    button(page, "Show call").click()
    expect(page.get_by_role("dialog")).to_contain_text("may or may not have run")
    button(page, "Close").click()
    button(page, "Release…").click()
    button(page, "Release").click()
    expect(locks).to_have_count(0)
    assert client.call("echo", {"board": 7}).text() == "echo"
