"""The page tells the truth: about calls that go wrong, about itself, and while the operator is deciding."""

import base64
import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.calls import start_flash
from tests.support.dashboard import Dashboard, multiply_call

from .controls import button, downloaded, open_page, press, rows

LOCKED = {"lock": ["board"], "show_arguments": ["image", "board"]}
LAST_GOOD = re.compile(r"last good reading was at .*\d:\d\d:\d\d")


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream, **LOCKED)


def finish_a_flash(client, upstream, dashboard, result="done", **arguments):
    call, task = start_flash(client, upstream, {"board": 0} | arguments)
    task.complete(result)
    call.result()
    return dashboard.wait_for(taskId=task.id, delivered=True)["callId"]


def counts(page):
    return page.locator("[data-count]")


def test_a_search_is_exact_finds_what_is_shown_and_is_counted(page, dashboard, proxy, client, upstream):
    call_id = finish_a_flash(client, upstream, dashboard)
    multiply_call(proxy.settings["store_url"], call_id, 80)
    start_flash(client, upstream, {"board": 7})
    _, task = start_flash(client, upstream, {"board": 70, "image": "my fw.bin"})
    task.complete("Bad checksum", isError=True)
    expect(counts(page)).to_have_text(["83", "0", "1", "1"])

    search = page.get_by_role("searchbox")
    search.fill("board=7")
    expect(rows(page)).to_have_text([re.compile(r"running.*board=7\b", re.S), re.compile(r"tool-7\s+board=7\b")])
    expect(counts(page)).to_have_text(["2", "0", "1", "1"])
    for words in ("Tool Error", "reported", 'image="my fw.bin"', "fw.bin answered default"):
        search.fill("nothing")
        expect(rows(page)).to_have_count(0)
        search.fill(words)
        expect(rows(page)).to_have_text([re.compile("board=70")])
        expect(counts(page)).to_have_text(["1", "0", "0", "0"])


def test_failing_polls_are_shown_and_a_cancel_waits_for_them(page, client, upstream):
    _, task = start_flash(client, upstream, {"board": 7})
    task.status_message = "Erasing"
    expect(rows(page)).to_contain_text("Erasing")
    methods = dict(upstream.methods)
    upstream.methods |= dict.fromkeys(("tasks/get", "tasks/cancel"), lambda request: request.respond(503))
    expect(rows(page)).to_contain_text(re.compile(r"polls failing.*Polls have failed for \d+s: .*503", re.S))
    expect(counts(page)).to_have_text(["1", "1", "1", "1"])

    rows(page).click()
    panel = page.get_by_role("dialog")
    expect(panel).to_contain_text(re.compile("Last seen: Erasing.*Failing since .*503"))
    button(page, "Cancel call…").click()
    expect(page.get_by_role("alertdialog")).to_contain_text("The order will have to wait")
    button(page, "Cancel call").click()
    expect(panel).to_contain_text("It waits, because the proxy gets no usable answer from the upstream")
    expect(button(page, "Cancel call…")).to_be_hidden()

    upstream.methods |= methods
    expect(rows(page)).to_contain_text(re.compile(r"Cancelled by \S+@\S+"))
    expect(panel).not_to_contain_text("Failing since")


def test_a_cancel_that_the_proxy_has_given_up_on_can_be_ordered_again(page, proxy, connect, upstream):
    proxy.settings["upstream_outage_seconds"] = 0.2
    proxy.restart()
    start_flash(connect(proxy), upstream, {"board": 7})
    methods = dict(upstream.methods)
    upstream.methods |= dict.fromkeys(("tasks/get", "tasks/cancel"), lambda request: request.respond(503))
    expect(rows(page)).to_contain_text("unreachable")
    rows(page).click()
    button(page, "Cancel call…").click()
    button(page, "Cancel call").click()
    expect(page.get_by_role("dialog")).to_contain_text("or cancelled again")

    upstream.methods |= methods
    button(page, "Cancel call…").click()
    expect(page.get_by_role("alertdialog")).to_contain_text("The proxy tries again")
    button(page, "Cancel call").click()
    expect(rows(page)).to_contain_text("Cancelled by")


def test_with_no_proxy_the_page_says_so_and_a_cancel_waits_and_may_be_late(
    browser, launch, spawn_proxy, upstream, connect
):
    proxy = spawn_proxy(upstream, **LOCKED)
    dashboard = launch(Dashboard, store_url=proxy.settings["store_url"]).wait_until_ready()
    client = connect(proxy)
    multiply_call(proxy.settings["store_url"], finish_a_flash(client, upstream, dashboard), 40)
    _, task = start_flash(client, upstream, {"board": 7})
    with open_page(browser, dashboard) as page:
        expect(page.locator("#live")).to_have_text("Live")
        rows(page).last.scroll_into_view_if_needed()
        proxy.kill()
        notice = page.locator("#trouble")
        expect(notice).to_contain_text("No proxy is running")
        expect(notice).to_contain_text(LAST_GOOD)
        expect(notice).to_be_in_viewport(ratio=1)
        expect(page.locator("#live")).to_have_text("Not live")

        rows(page).first.click()
        button(page, "Cancel call…").click()
        button(page, "Cancel call").click()
        expect(rows(page).first).to_contain_text("Cancel waits: no proxy is running for it")
        task.complete()
        proxy.start()
        expect(page.get_by_role("dialog")).to_contain_text("it came too late")
        expect(notice).to_be_hidden()


def test_a_dashboard_that_hangs_is_noticed_also_behind_the_panel(page, dashboard, client, upstream):
    start_flash(client, upstream, {"board": 7})
    rows(page).click()
    notice = page.get_by_role("dialog").locator(".staleness")
    with dashboard.paused():
        expect(notice).to_contain_text("The dashboard does not answer")
        expect(notice).to_contain_text(LAST_GOOD)
        expect(page.locator("#live")).to_have_text("Not live")
    expect(notice).to_be_hidden()


def test_a_redis_that_is_full_or_has_restarted_empty_is_noticed(
    browser, launch, start_redis, start_proxy, upstream, connect
):
    redis = start_redis()
    client = connect(start_proxy(upstream, store_url=redis.url, **LOCKED))
    dashboard = launch(Dashboard, store_url=redis.url).wait_until_ready()
    _, task = start_flash(client, upstream, {"board": 7})
    with open_page(browser, dashboard) as page:
        expect(rows(page)).to_contain_text("running")
        notice = page.locator("#trouble")
        redis.limit_memory(1)
        task.status_message = "Writing"
        expect(notice).to_contain_text("The store is full")
        expect(notice).to_contain_text(LAST_GOOD)
        redis.limit_memory(None)
        expect(notice).to_be_hidden()

        redis.restart()
        expect(notice).to_contain_text("The store was found emptied at")
        expect(page.locator("#live")).to_have_text("Incomplete")


def test_a_hang_up_is_not_shown_as_a_confirmed_stop(page, client):
    client.call("slow", {"board": 7})
    rows(page).click()
    button(page, "Cancel call…").click()
    expect(page.get_by_role("alertdialog")).to_contain_text("the tool may run on")
    button(page, "Cancel call").click()
    expect(page.locator("#state")).to_have_text("stop unconfirmed")
    expect(page.locator("#advice")).to_contain_text("nothing confirms that the operation stopped")
    expect(counts(page)).to_have_text(["1", "1", "0", "1"])


def test_a_confirmation_and_a_panel_follow_their_call_to_its_end_and_expiry(
    browser, launch, start_proxy, upstream, connect
):
    proxy = start_proxy(upstream, retention_seconds=15, **LOCKED)
    dashboard = launch(Dashboard, store_url=proxy.settings["store_url"]).wait_until_ready()
    _, task = start_flash(connect(proxy), upstream, {"board": 7})
    task.status_message = "Writing: 0%"
    with open_page(browser, dashboard) as page:
        rows(page).click()
        button(page, "Cancel call…").click()
        question, panel = page.get_by_role("alertdialog"), page.locator("#details")
        expect(question).to_contain_text("Writing: 0%")
        task.complete("Flashed")
        expect(question).to_contain_text("The call has ended (completed)")
        expect(button(page, "Cancel call")).to_be_disabled()
        expect(panel).to_contain_text("Flashed")
        expect(page.locator("body")).not_to_contain_text("Writing: 0%")

        question.get_by_role("button", name="Close").click()
        expect(panel).to_contain_text("This call is not in the store")
        expect(panel).not_to_contain_text(re.compile("Flashed|board=7"))
        expect(panel.get_by_role("button")).to_have_count(1)


def test_a_refusal_appears_in_the_confirmation(page, dashboard, client, upstream):
    _, task = start_flash(client, upstream, {"board": 7})
    rows(page).click()
    button(page, "Cancel call…").click()

    def let_the_call_end_first(route):
        task.complete()
        dashboard.wait_for(state="completed")
        route.continue_()

    page.route("**/cancel", let_the_call_end_first)
    page.route(re.compile(r"/api/calls/\w+$"), lambda route: route.abort())  # The page cannot learn of the end itself.
    button(page, "Cancel call").click()
    expect(page.get_by_role("alertdialog").get_by_text("had already ended")).to_be_in_viewport()


def test_a_double_tap_cannot_pass_through_the_confirmation(browser, dashboard, client, upstream):
    start_flash(client, upstream, {"board": 7})
    with open_page(browser, dashboard, viewport={"width": 844, "height": 390}, has_touch=True) as page:
        rows(page).tap()
        button(page, "Cancel call…").tap()
        agree = button(page, "Cancel call")
        expect(agree).to_be_in_viewport(ratio=1)
        box = agree.bounding_box()
        button(page, "Let it run").tap()

        # With the page's clock stopped, the second tap follows at once however busy the machine is.
        page.clock.install()
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
        button(page, "Cancel call…").tap()
        for _ in range(3):
            page.clock.run_for(400)
            page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        assert not dashboard.calls()[0]["cancelOrdered"]
        expect(agree).to_be_visible()
        page.clock.resume()
        agree.tap()
        dashboard.wait_for(state="cancelled")


def test_long_texts_show_both_ends_and_are_saved_whole_under_their_names(page, dashboard, client, upstream):
    log = "first line\n" + "a line of the log\n" * 280_000 + "FATAL: the last line\n"
    dump = (bytes(range(32)).hex() + "\n") * 300
    content = [
        {"type": "text", "text": log},
        {"type": "text", "text": dump},
        {"type": "resource", "resource": {"uri": "lab://7/boot%20log.txt?v=2", "text": "booted"}},
        {"type": "resource", "resource": {"uri": "file:///out/core.elf", "blob": base64.b64encode(b"\0").decode()}},
    ]
    finish_a_flash(client, upstream, dashboard, {"content": content})
    rows(page).click()
    figures = page.locator("#parts figure")
    start, end = figures.first.locator("pre").first, figures.first.locator("pre").last
    expect(start).to_contain_text("first line")
    expect(end).to_contain_text("FATAL: the last line")
    assert end.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") <= 1
    assert figures.first.bounding_box()["height"] < page.viewport_size["height"]
    assert figures.nth(1).locator("pre").text_content() == dump

    saved = [downloaded(page, each) for each in button(page, "Save").all()[:4]]
    assert saved[0][0].endswith(".txt") and saved[0][1] == log.encode()
    assert saved[2:] == [("boot log.txt", b"booted"), ("core.elf", b"\0")]
    assert json.loads(downloaded(page, button(page, "Download JSON"))[1])["result"]["content"] == content


def test_pausing_freezes_the_table_and_says_so_but_not_an_open_panel(page, client, upstream):
    _, task = start_flash(client, upstream, {"board": 7})
    expect(rows(page)).to_contain_text("running")
    button(page, "Live").click()
    expect(page.locator("#trouble")).to_contain_text("The table is paused")
    rows(page).click()
    task.complete()
    expect(page.locator("#state")).to_have_text("completed")
    expect(rows(page)).to_contain_text("running")


def test_back_undoes_one_filter_at_a_time(page, client, upstream):
    for board in ("rack-1", "rack-2", "bench"):
        start_flash(client, upstream, {"board": board})
    page.get_by_role("searchbox").press_sequentially("rack")
    expect(rows(page)).to_have_count(2)
    rows(page).first.click()
    press(page, "Escape")
    expect(page).to_have_url(re.compile(r"\?search=rack$"))
    page.get_by_role("radio", name="Need attention").check()
    expect(rows(page)).to_have_count(0)

    for count in (2, 3):
        page.go_back()
        expect(rows(page)).to_have_count(count)
    expect(page.get_by_role("searchbox")).to_have_value("")


@pytest.mark.parametrize("width", [390, 1280])
def test_a_long_image_name_does_not_hide_the_board(page, client, upstream, width):
    page.set_viewport_size({"width": width, "height": 800})
    start_flash(client, upstream, {"image": "builds/nightly/" * 12 + "fw.bin", "board": 7})
    expect(page.get_by_text("board=7", exact=True)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_focus_does_not_jump_to_another_call_when_its_row_leaves(page, client, upstream):
    tasks = {board: start_flash(client, upstream, {"board": board})[1] for board in (1, 2)}
    page.get_by_role("radio", name="In progress").check()
    expect(rows(page)).to_have_count(2)
    rows(page).filter(has_text="board=1").get_by_role("button").focus()
    tasks[1].complete()
    expect(rows(page)).to_have_count(1)
    press(page, "Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    press(page, "ArrowDown")
    expect(rows(page).get_by_role("button")).to_be_focused()
