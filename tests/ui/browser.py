"""A real `gectl ui`, and a real Chromium that has its page open."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

from tests.daemon.harness import PATIENCE
from tests.debug.gectl_process import gectl_command

SCREEN = {"width": 1280, "height": 800}


class Ui:
    """`with Ui(daemon) as ui:` runs the command, which must end cleanly and complain of nothing."""

    def __init__(self, daemon, options=("--no-open",), env=None):
        self._command = gectl_command(daemon, "ui", "--json", *options)
        self._env = daemon.env | (env or {})

    def address(self, **view):
        return f"{self.url}#{urlencode(view)}"

    def __enter__(self):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            self._command, stdout=pipe, stderr=pipe, text=True, env=self._env
        )
        self.url = json.loads(self.process.stdout.readline())["url"]
        return self

    def stop(self):
        if self.process.returncode is None:
            self.process.terminate()
            try:
                assert self.process.communicate(timeout=PATIENCE) == ("", "")
            finally:
                self.process.kill()
            assert self.process.returncode == 0

    def __exit__(self, *_):
        self.stop()


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "the page is tested in Chromium, which is not on PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as it:
        yield it


@contextmanager
def new_page(browser, **options):
    """It must raise no error, break no rule of its own, and ask no other server for anything."""
    with browser.new_context(viewport=SCREEN, **options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        own = ("http://127.0.0.1:", "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        yield page
        assert not faults


def settle(page):
    """Wait until the page shows its URL's view, and its subscriptions are live."""
    # The page hears of a new URL in a task of its own.
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def visit(page, ui, /, **view):
    page.goto(ui.address(**view))
    settle(page)


def send_text(page, text):
    page.get_by_label("Text", exact=True).fill(text)
    page.get_by_role("button", name="Send", exact=True).click()


def send_file(page, path):
    page.get_by_label("Kind of request").select_option("file")
    page.get_by_label("Inputs").set_input_files(path)
    page.get_by_role("button", name="Send", exact=True).click()


def box(page, name):
    return page.locator(f".box:not(.outside)[data-name={json.dumps(name)}]")


def downloaded(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link).click()
    return download.value.path()


def heat_map(page):
    """The rows that Plotly was given, once it has drawn some."""
    page.wait_for_selector("#heat-map .heatmaplayer image")
    return page.evaluate("document.getElementById('heat-map').data[0].z")
