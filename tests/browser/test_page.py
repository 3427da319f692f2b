"""The dashboard, as an operator uses it."""

import base64
import json
import re
import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from tests.support.calls import OWN_META
from tests.support.dashboard import multiply_call

from .controls import button, downloaded, press, rows

MARKUP = """<img src=x onerror="document.title='run'"></td><script>document.title='run'</script><b>&amp;"""
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
SVG = (
    b"""<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>top.document.title='run'</script></svg>"""
)


def test_the_token_leaves_the_address_and_the_page_is_empty_without_it(page, dashboard, client):
    expect(page.get_by_text("No calls yet")).to_be_visible()
    assert page.url == f"{dashboard.origin}/"
    client.call("flash", {"board": "board-7"})
    page.reload()
    rows(page).click()
    expect(page.get_by_role("dialog")).to_contain_text("board-7")

    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    expect(other_tab.get_by_text("This page needs its token")).to_be_visible()
    assert "board-7" not in other_tab.content()
    other_tab.close()

    dashboard.kill()
    expect(page.get_by_role("dialog")).to_contain_text("The dashboard does not answer")
    expect(page.locator("#trouble")).to_contain_text("Not up to date")
    dashboard.start()
    expect(page.get_by_text("This page needs its token")).to_be_visible()
    assert "board-7" not in page.content()
    page.goto(dashboard.url)
    expect(rows(page)).to_contain_text("board-7")


def test_a_call_is_followed_to_its_result_with_images_and_downloads(page, client, upstream):
    client.call("flash", {"board": "board-7"})
    task = upstream.wait_for_task()
    task.status_message = "Writing: 50%"
    expect(rows(page)).to_contain_text("Writing: 50%")
    rows(page).click()
    content = [
        {"type": "text", "text": "Flashed"},
        {"type": "image", "mimeType": "image/png", "data": PNG},
        {"type": "image", "mimeType": "image/png", "data": "not base64!"},
        {"type": "resource", "resource": {"uri": "lab://dump", "blob": base64.b64encode(b"\0\xff").decode()}},
        {"type": "text", "text": "log line\n" * 20_000},
        {"type": "sample", "serial": 10**30},
        *[{"type": "text", "text": "a reading"}] * 300,
    ]
    task.complete({"content": content})

    result = page.get_by_role("region", name="Result")
    for words in (
        "Flashed",
        "cannot be shown as an image",
        "160,000 characters are left out",
        "106 more parts",
        str(10**30),
    ):
        expect(result).to_contain_text(words)
    expect(result.get_by_role("img")).to_have_js_property("naturalWidth", 1)
    expect(button(page, "Cancel call…")).to_be_hidden()

    name, data = downloaded(page, page.locator("figure:has(img) button"))
    assert name.endswith(".png") and data == base64.b64decode(PNG)
    assert downloaded(page, page.locator("figure", has_text="lab://dump").get_by_role("button"))[1] == b"\0\xff"
    whole = json.loads(downloaded(page, button(page, "Download JSON"))[1])["result"]
    assert whole["content"] == content
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_others_words_stay_text(page, client, upstream):
    upstream.tool(MARKUP, lambda request: upstream.create_task(request, MARKUP))
    client.call(MARKUP, {"board": MARKUP})
    task = upstream.wait_for_task()
    task.status_message = f"{MARKUP}\u202e"
    expect(rows(page).locator(".status")).to_have_text(MARKUP + r"\u202e")
    expect(rows(page).locator(".call")).to_have_text(f"{MARKUP} board={MARKUP}")
    rows(page).click()
    button(page, "Cancel call…").click()
    expect(page.get_by_role("alertdialog")).to_contain_text(f"board={MARKUP}")
    button(page, "Let it run").click()

    content = [
        {"type": "text", "text": MARKUP},
        {"type": "image", "mimeType": "image/svg+xml", "data": base64.b64encode(SVG).decode()},
        {"type": "image", "mimeType": MARKUP, "data": MARKUP},
        {"type": "resource_link", "name": MARKUP, "uri": "javascript:document.title='run'"},
    ]
    task.complete({"content": content})
    expect(page.locator("pre").first).to_have_text(MARKUP)
    expect(page.locator("figure img")).to_have_js_property("naturalWidth", 9)
    assert page.locator("body script, a, img[src=x], b:not([data-count])").count() == 0
    assert "run" not in page.title()


def test_the_keyboard_alone_finds_and_cancels_a_call(page, client, upstream):
    calls = [client.call("flash", {"board": board}) for board in ("rack-1", "rack-2", "bench")]
    expect(rows(page)).to_have_count(3)
    press(page, "/", *"rack")
    expect(rows(page)).to_have_count(2)
    press(page, "ArrowDown", "ArrowDown")
    board = re.search(r"rack-\d", rows(page).last.inner_text())[0]
    chosen = rows(page).filter(has_text=board).get_by_role("button")
    expect(chosen).to_be_focused()

    client.call("flash", {"board": "rack-3"})
    expect(rows(page)).to_have_count(3)
    expect(chosen).to_be_focused()
    press(page, "Enter")
    expect(page.get_by_role("dialog")).to_contain_text(board)
    press(page, "Tab", "Tab")
    for refusal in ("Enter", "Escape"):
        expect(button(page, "Cancel call…")).to_be_focused()
        press(page, "Enter")
        expect(button(page, "Let it run")).to_be_focused()
        press(page, refusal)
    expect(button(page, "Cancel call…")).to_be_focused()
    assert not upstream.cancels

    press(page, "Enter", "Tab", "Enter")
    expect(page.locator("#state")).to_have_text("cancelled")
    assert [task.request.arguments for task in upstream.tasks if task.cancels] == [{"board": board}]
    assert calls[int(board[-1]) - 1].result()["_meta"][OWN_META]["outcome"] == "cancelled"
    press(page, "Escape")
    expect(chosen).to_be_focused()


def test_a_lock_is_released_from_a_phone_once_confirmed(page, client, upstream):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    board = {"board": "a-long-name-" * 10}
    upstream.tool("broken", lambda request: request.drop())
    client.call("broken", board).result()
    expect(rows(page)).to_contain_text("unknown")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    rows(page).click()
    button(page, "Release…").click()
    button(page, "Leave it").click()
    assert client.call("echo", board).result()["_meta"][OWN_META]["outcome"] == "not_started"
    button(page, "Release…").click()
    expect(button(page, "Release")).to_be_in_viewport(ratio=1)
    button(page, "Release").click()
    expect(page.get_by_role("dialog")).to_contain_text("Released")
    assert client.call("echo", board).text() == "echo"


def test_a_missing_result_is_said_to_be_until_it_is_stored(page, dashboard, proxy, client, upstream):
    def rename_result(old, new):
        with closing(sqlite3.connect(proxy.settings["store_url"].removeprefix("sqlite:///"))) as store, store:
            store.execute("UPDATE entries SET key = replace(key, ?, ?)", (old, new))

    client.call("flash", {"board": "board-7"})
    upstream.wait_for_task().complete("Flashed")
    dashboard.wait_for(delivered=True)
    rename_result("result:", "hidden:")
    rows(page).click()
    notice = page.locator("#details-trouble")
    expect(notice).to_contain_text("The result is not in the store")
    with page.expect_request(re.compile("/parts$")):
        pass
    assert notice.is_visible()

    rename_result("hidden:", "result:")
    expect(page.locator("#parts")).to_contain_text("Flashed")
    expect(notice).to_be_hidden()


def test_ten_thousand_calls_are_paged_and_searched(page, dashboard, proxy, client, upstream):
    call = client.call("flash", {"board": "board-7"})
    upstream.wait_for_task().complete()
    call.result()
    multiply_call(proxy.settings["store_url"], dashboard.wait_for(delivered=True)["callId"], 9_999)
    upstream.tool("broken", lambda request: request.drop())
    client.call("broken", {"board": "board-8"}).result()

    expect(page.locator("#range")).to_have_text(re.compile(r"1.50 of 10,001"))
    expect(rows(page)).to_have_count(50)
    expect(rows(page).first).to_contain_text("unknown")
    button(page, "Next").click()
    expect(page.locator("#range")).to_have_text(re.compile(r"51.100 of"))
    page.get_by_role("searchbox").fill("tool-9876")
    expect(rows(page)).to_have_count(1)
    page.reload()
    expect(rows(page)).to_have_text([re.compile("tool-9876")])

    page.get_by_label("State").select_option("unknown")
    button(page, "Clear the filters").click()
    expect(rows(page)).to_have_count(50)
    page.get_by_role("radio", name="Need attention").check()
    expect(rows(page)).to_have_text([re.compile("board-8")])
