"""A real TensorBoard on localhost, with its Graphs tab open in Chromium."""

import contextlib
import os
import re
import shutil
import subprocess

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def find_tensorboard():
    return os.environ.get("GRAPHLOG_TENSORBOARD")  # scripts/test sets it


@contextlib.contextmanager
def tensorboard(logdir, loader="python"):
    command = [find_tensorboard(), "--logdir", str(logdir)]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", str(loader == "rust").lower()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            yield next(filter(None, addresses))[0]
        finally:
            server.terminate()


@contextlib.contextmanager
def dashboard(logdir, width=1200, height=1100, loader="python"):
    from playwright.sync_api import sync_playwright

    with tensorboard(logdir, loader) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        yield Dashboard(page, address)
        browser.close()


class Dashboard:
    def __init__(self, page, address):
        self.page, self.address, self.errors = page, address, []
        page.set_default_timeout(120_000)  # on a busy machine, loading alone takes over 30 s
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._note)
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        for _ in range(100):  # until the event files have been loaded
            if page.request.get(f"{address}/data/plugin/graphs/info").json():
                break
            page.wait_for_timeout(200)
        page.goto(f"{address}/#graphs")
        page.wait_for_selector("g.node")

    def _note(self, message):
        if message.type == "error":
            self.errors.append(f"{message.text} ({message.location.get('url')})")

    def node(self, name):
        return self.page.locator(f'g.node[data-name="{name}"]')

    def names(self):
        return set(self.page.locator("g.node").evaluate_all("all => all.map(g => g.dataset.name)"))

    def open(self, *scopes):
        for scope in scopes:
            self.node(scope).locator("> g.nodeshape").dispatch_event("dblclick")
            self.page.wait_for_selector(f'g.node[data-name^="{scope}/"]', state="attached")

    def click(self, name):
        # After the view has panned, as it does when a box opens, one click is swallowed.
        for _ in range(20):
            self.node(name).locator("> g.nodeshape").dispatch_event("click")
            self.page.wait_for_timeout(200)
            if "selected" in self.node(name).get_attribute("class").split():
                return
        raise AssertionError(f"{name} cannot be selected")

    def choose_tag(self, tag):
        self.page.locator("tf-graph-controls .tags-row paper-dropdown-menu").click()
        self.page.locator("tf-graph-controls .tags-row paper-item", has_text=tag).click()
        self.page.wait_for_timeout(1500)

    def colour_by(self, choice):
        self.page.locator("tf-graph-controls paper-radio-button", has_text=choice).click()
        self.page.wait_for_timeout(300)

    def fill(self, name):
        target = self.node(name).locator("> g.nodeshape .nodecolortarget").first
        return target.evaluate("shape => shape.style.fill")

    def stripes(self, name):
        """Return the colours that a node has under "XLA cluster" or "Device"."""
        kind = "xla" if "xla-" in self.fill(name) else "device"
        stops = self.page.locator(f'linearGradient[id="{kind}-{name}"] stop')
        return set(stops.evaluate_all("all => all.map(s => s.getAttribute('stop-color'))"))

    def card(self, name):
        self.click(name)
        card = self.page.locator("tf-node-info")
        card.get_by_text("Attributes").wait_for()
        return card

    def fit(self):
        self.page.wait_for_timeout(800)
        self.page.get_by_text("Fit to screen").click()
        self.page.wait_for_timeout(900)
