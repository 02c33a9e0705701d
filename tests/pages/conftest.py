import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from utils.pages import figures


@pytest.fixture(scope="module")
def browser():
    firefox, chromium = os.environ.get("FIREFOX"), os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not (firefox or chromium):
        pytest.skip("needs chromium on PATH, or a browser's path in CHROMIUM or FIREFOX")
    with sync_playwright() as playwright:
        if firefox:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
        else:
            yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def new_browser(browser):
    """Gives a page that shares no storage with the others."""
    yield lambda: browser.new_context().new_page()
    for context in browser.contexts:
        context.close()


@pytest.fixture
def page(new_browser):
    return new_browser()


@pytest.fixture
def few_curves(monkeypatch):
    """Drawing takes longer than training."""
    monkeypatch.setattr(figures, "_PANELS", {"Pair accuracy": figures._PANELS["Pair accuracy"]})


def open_report(page, folder):
    page.goto((folder / "report.html").resolve().as_uri())
    return page.locator("#answer")
