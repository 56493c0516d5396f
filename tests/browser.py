"""A page in headless Chromium, which must raise no error, open no dialog and ask for nothing from outside."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@contextmanager
def visit(browser, url, width=1200, height=800, requests_may_fail=False, touch=False):
    faults = []

    def guard(route):
        if route.request.url.startswith(url):
            return route.continue_()
        faults.append(route.request.url)
        return route.abort()

    with browser.new_page(viewport={"width": width, "height": height}, has_touch=touch) as page:
        page.route("**/*", guard)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.clock.install()  # so that a test can skip the time that a page waits
        page.goto(url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [fault for fault in faults if not (requests_may_fail and "Failed to load resource" in str(fault))] == []
