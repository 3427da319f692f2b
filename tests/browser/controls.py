"""Opening the page, and working its controls."""

from contextlib import contextmanager


@contextmanager
def open_page(browser, dashboard, **options):
    """Fails its test if a script breaks, the policy is violated, or a request goes elsewhere or has a referrer."""
    faults = []

    def check_request(request):
        if not request.url.startswith((f"{dashboard.origin}/", "data:", "blob:")) or request.headers.get("referer"):
            faults.append(f"requested {request.url} from {request.headers.get('referer')}")

    with browser.new_context(reduced_motion="reduce", **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.on("request", check_request)
        page.goto(dashboard.url)
        yield page
    assert not faults


def rows(page):
    return page.locator("tbody tr")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
