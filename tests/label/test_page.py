"""The page in a real browser, on a server in a process of its own."""

import csv
import subprocess
import sys
from contextlib import contextmanager

import pytest
from browser import chromium, visit
from playwright.sync_api import expect
from small_models import FORMULA, SCRIPT

expect.set_options(timeout=60_000)

# While the file `die` exists, the server ends as by SIGKILL, with half of the new CSV file written.
MORTAL = """
import os, pathlib, convolva.cli, convolva.label.running
convolva.label.running.PATIENCE = 600
def fsync(descriptor, real=os.fsync, draft=pathlib.Path(".labels.csv.part")):
    if os.path.exists("die") and draft.exists():
        os.ftruncate(descriptor, draft.stat().st_size // 2)
        os._exit(9)
    real(descriptor)
os.fsync = fsync
convolva.cli.main()
"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def server(photos, model, port=0):
    command = [sys.executable, "-c", MORTAL, "label", "photos", "--out", "labels.csv", "--model", model, "--port", port]
    with subprocess.Popen(list(map(str, command)), cwd=photos.parent, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


def saved(photos):
    with photos.with_name("labels.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["image"]: row["label"] for row in csv.DictReader(file) if row["label"]}


def press(page, *keys, labelled):
    for key in keys:
        page.keyboard.press(key) if key.istitle() else page.keyboard.type(key)
    expect(page.locator("#labelled")).to_have_text(f"{labelled} labelled")


def images(page):
    return page.locator(".tile img").evaluate_all("all => all.map(image => image.alt)")


def test_by_keyboard_through_a_reload_a_second_tab_and_a_kill(browser, photos, model):
    with server(photos, model) as url, visit(browser, url, requests_may_fail=True) as page:
        expect(page.locator(".tile")).to_have_count(12)
        first = images(page)
        press(page, "3", "s", "n", MARKUP, "Enter", labelled=2)
        assert saved(photos) == {first[0]: "stripes", first[2]: MARKUP}
        page.reload()
        expect(page.locator(".caption.given")).to_have_text(["stripes", MARKUP])
        expect(page.locator(".tile.skipped")).to_have_count(1)

        with visit(browser, url, requests_may_fail=True) as other:
            expect(other.locator(".tile")).to_have_count(12)
            other.route("**/view", lambda route: None)  # unanswered, so that it falls behind
            press(page, "Enter", labelled=11)
            press(other, "1", labelled=11)
            expect(other.locator("footer .notice")).to_contain_text("out of date")
        before, second = saved(photos), images(page)
        assert before[first[0]] == "stripes" and set(first).isdisjoint(second)

        photos.with_name("die").touch()
        page.keyboard.press("Enter")
        expect(page.locator("footer .notice")).to_contain_text("that was not saved")
        assert photos.with_name(".labels.csv.part").exists() and saved(photos) == before
        photos.with_name("die").unlink()
        with server(photos, model, url.rpartition(":")[2]):
            expect(page.locator("footer .notice")).to_be_hidden()
            assert images(page) == second and saved(photos) == before
            press(page, "u", labelled=2)
            assert images(page) == first and len(saved(photos)) == 2

            press(page, "a", "2", labelled=12)
            assert set(saved(photos).values()) == {f"'{FORMULA}"}
            press(page, "e", "Tab", "Tab", "Tab", "stripes", "Enter", labelled=12)  # the second class, into the third
            expect(page.locator("#classes .name")).to_have_text([SCRIPT, "stripes", MARKUP])
            assert set(saved(photos).values()) == {"stripes"}


@pytest.mark.skipif(sys.platform == "win32", reason="its file names cannot hold markup")
def test_by_touch_on_a_phone(browser, photos, model):
    for file in photos.iterdir():
        file.rename(photos / f'{MARKUP}"&#?{file.name}')
    with server(photos, model) as url, visit(browser, url, 360, 600, touch=True) as page:
        page.locator(".tile").nth(1).tap()
        page.get_by_role("button", name="Zoom").tap()
        expect(page.locator("#zoomed form bdi")).to_contain_text(MARKUP)
        expect(page.locator("#zoomed img")).to_have_js_property("naturalWidth", 24)
        page.get_by_role("button", name="Close").tap()
        page.locator(".tile").nth(2).tap()
        page.locator("#classes button", has_text=SCRIPT).tap()
        expect(page.locator("#labelled")).to_have_text("2 labelled")
        assert saved(photos) == dict.fromkeys(images(page)[1:3], SCRIPT)

        # The rest of the grid is shown before it can be confirmed.
        expect(page.locator("#confirm span")).to_have_text("Scroll down")
        while page.locator("#confirm span").text_content() == "Scroll down":
            page.locator("#confirm").tap()
        page.get_by_role("button", name="Confirm 10").tap()
        expect(page.locator("#labelled")).to_have_text("12 labelled")

        page.get_by_role("button", name="Check").tap()
        expect(page.locator(".tile .caption")).to_have_text(["no label"] * 12)
        page.get_by_role("button", name="All").tap()
        page.locator("#classes button", has_text="stripes").tap()
        page.locator(".tile").last.tap()
        page.get_by_role("button", name="Next").tap()
        expect(page.locator("#interval")).to_contain_text("from 12 random images")
