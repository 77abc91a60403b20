import os
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import pytest
from playwright.sync_api import expect

from tests.support.browser import SharedBrowser
from tests.support.fleet import Fleet

expect.set_options(timeout=20_000)

_SHARED = SharedBrowser()


@pytest.fixture(scope="module")
def browser():
    """One browser serves all the files whose tests follow each other."""
    return _SHARED.open()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Playwright keeps an event loop running, so it must be gone before other tests start their own."""
    try:
        return (yield)
    finally:
        if not nextitem or (nextitem.path != item.path and "browser" not in nextitem.fixturenames):
            _SHARED.close()


@pytest.fixture
def new_page(browser):
    """The test fails if a script throws, or if the content security policy has to stop anything."""
    faults = []

    def new_page(**options):
        usual = {"locale": "en-GB", "timezone_id": "Asia/Kolkata", "ignore_https_errors": True}
        page = stack.enter_context(browser.new_context(**usual | options)).new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on(
            "console",
            lambda line: (
                any(map(line.text.__contains__, ("Policy", "TypeError: C"))) and faults.append(line.text)
            ),
        )
        return page

    with ExitStack() as stack:
        yield new_page
    assert faults == []


@pytest.fixture
def link_of():
    """Starts `dibs ui`, and gives the link that it prints."""
    commands = []

    def link_of(site):
        commands.append(site.spawn("ui", "--port", "0", "--no-browser", text=True))
        site.ui = commands[-1]
        return site.ui.stdout.readline().strip()

    yield link_of
    for command in commands:
        command.terminate()
        assert "Traceback" not in command.stderr.read()


@pytest.fixture(scope="session")
def standing_lab(tmp_path_factory):
    """One site for all the files of this folder, so a test meets the ended jobs of earlier tests."""
    fleet = Fleet(tmp_path_factory.mktemp("lab"))
    try:
        fleet.server("--name", "lab")
        fleet.worker("atlas", "--gpu-ids", "0,1", "--label", "rack=1", "--shared", "--no-isolation", cpu=4)
        fleet.ada, fleet.bob = fleet.person("ada"), fleet.person("bob")
        fleet.admin = fleet.person("olga", "admin")
        fleet.url = fleet.leader.json("server", "status")["url"]
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def open_folder(monkeypatch):
    """A worker that is root runs people's jobs as nobody."""
    with TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        monkeypatch.chdir(folder)
        yield


@pytest.fixture
def lab(standing_lab, open_folder):
    """A site with the worker atlas, which has two GPUs, and the people ada, bob and admin."""
    yield standing_lab
    client = standing_lab.leader.client
    with standing_lab.leader.http() as http:
        for booking in http.get("/v1/bookings").json():
            http.post(f"/v1/bookings/{booking['id']}/cancel", json={})
        http.post("/v1/workers/atlas/undrain")
    client.wait([job.cancel() for job in client.jobs()])


@pytest.fixture
def visit(lab, new_page):
    """Signs someone in at the server's own address."""

    def visit(person, place="", **options):
        page = new_page(**options)
        page.goto(f"{lab.url}/#/{place}")
        page.get_by_label("Your token").fill(person.env["DIBS_TOKEN"])
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("navigation")).to_be_visible()
        return page

    return visit
