"""Chromium, on the page of a real dashboard, on the store of a real proxy."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import require
from tests.support.dashboard import Dashboard
from tests.support.environment import PATIENCE

from .controls import open_page

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running on this thread, which other tests need."""
    program = require("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=OFFLINE) as browser:
        yield browser


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream, lock=["board"], show_arguments=["board"])


@pytest.fixture
def dashboard(launch, proxy):
    return launch(Dashboard, store_url=proxy.settings["store_url"]).wait_until_ready()


@pytest.fixture
def page(browser, dashboard):
    with open_page(browser, dashboard) as page:
        yield page
