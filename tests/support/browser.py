"""Real Chromium, kept off the network, and the checks that every page must pass."""

from contextlib import ExitStack, contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

from tests.support.requirements import program

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
_QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


@contextmanager
def chromium():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


class SharedBrowser:
    """One Chromium for many test files. It starts when it is first wanted, and again after `close`."""

    def __init__(self):
        self._stack = ExitStack()
        self._browser = None

    def open(self):
        self._browser = self._browser or self._stack.enter_context(chromium())
        return self._browser

    def close(self):
        self._browser = None
        self._stack.close()


def check_accessible(page):
    """Fails if axe-core finds any fault in what the page shows now."""
    # To preload, axe would fetch the style sheets itself. Only its rules for media and rotation need them.
    found = Axe().run(page, options={"resultTypes": ["violations"], "preload": False})
    assert not found.violations_count, f"{page.url}: {found.generate_report()}"


def lose_answers(page, url, count=1):
    """Lets the next requests for a URL pattern reach the server, and drops their answers."""

    def lose(route):
        route.fetch(headers=route.request.all_headers())
        route.abort()

    page.route(url, lose, times=count)
