"""Every page passes axe-core, fits a phone, and can be used with the keyboard alone."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, check_accessible
from tests.support.fleet import Fleet, worker_pid
from tests.support.live_site import kill, until
from tests.support.nvml import LOST, FakeNvml

CONTROLS = "a[href], button:enabled, input:enabled, select:enabled, summary, [tabindex='0']"
_OPEN = """(place) => new Promise((opened) => {
    addEventListener("hashchange", () => opened(), { once: true });
    if (location.hash === place) opened();
    location.hash = place;
})"""
SHARED = ("--shared", "--no-isolation")


@pytest.fixture(scope="module")
def campus(tmp_path_factory):
    """A site with a peer and three workers. Each GPU of vega is in a different condition."""
    folder = tmp_path_factory.mktemp("campus")
    fleet, far, nvml = Fleet(folder), Fleet(folder / "far"), FakeNvml(folder / "nvml", 5)
    try:
        fleet.server("--name", "campus")
        far.server("--name", "far", "--cpu", "1", "--gpu-ids", "7", *SHARED, worker=True)
        fleet.leader.dibs("peer", "add", "far", "--join", far.token("peer"))
        nvml.cards[0].set(utilisation=0.9)
        nvml.cards[3].use(os.getpid())
        vega = fleet.home("vega", **nvml.env, CUDA_VISIBLE_DEVICES="0,1,2,3,4")
        fleet.worker("vega", *SHARED, cpu=8, site=vega)
        fleet.worker("lyra", *SHARED, "--gpu-ids", "0,1", "--label", "rack=2", cpu=4)
        fleet.deneb = fleet.worker("deneb", *SHARED)
        nvml.cards[4].set(error=LOST)
        fleet.ada, fleet.admin = fleet.person("ada"), fleet.person("olga", "admin")
        fleet.url = fleet.leader.json("server", "status")["url"]

        def submit(script, worker, **options):
            return fleet.ada.sh(script, require=f"name={worker}", cwd="/", time="2h", **options)

        fleet.busy = submit("echo epoch 1; sleep 3600", "vega", name="train", gpu=1, device="0")
        fleet.idle = submit("sleep 3600", "vega", name="notebook", gpu=1, device="1")
        fleet.array = submit("[ {} = 1 ] && exit 3; sleep 3600", "lyra", name="sweep", array="1-9")
        fleet.stranded = submit("sleep 3600", "deneb", name="stranded")
        fleet.ada.dibs("book", "add", "--site", "far", "--gpu", "1", "--at", "+1h", "--for", "2h")
        yield fleet
    finally:
        fleet.close()
        far.close()


def sign_in(page, site, person):
    page.goto(site.url)
    tab_to(page, page.get_by_label("Your token"))
    page.keyboard.insert_text(person.env["DIBS_TOKEN"])
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation", name="Pages")).to_be_visible()
    return page


def tab_to(page, control):
    expect(control).to_be_visible()
    for _ in range(200):
        if control.evaluate("control => control === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {control}")


def every_page(page, *jobs):
    """Opens each page that the navigation names, and those of some jobs, and yields once it is drawn."""
    links = page.get_by_role("navigation", name="Pages").get_by_role("link").all()
    places = [link.get_attribute("href") for link in links] + [f"#/jobs/{job.id}" for job in jobs]
    for place in places:
        page.evaluate(_OPEN, place)
        expect(page.locator("main")).not_to_have_attribute("aria-busy", "true")
        assert "cannot be shown" not in page.locator("main").text_content()
        yield place


def check_width(page):
    width = page.viewport_size["width"]
    assert page.locator("html").bounding_box()["width"] == page.evaluate("document.body.scrollWidth") == width


def test_every_page_passes_axe_and_fits_a_phone(lab, visit):
    job = lab.ada.sh("echo hello; sleep 60", name="x" * 200, gpu=1, time="1h")
    page = visit(lab.admin, **PHONE)
    for _ in every_page(page, job):
        check_accessible(page)
        check_width(page)


@pytest.mark.soak
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_badge_of_any_tone_can_be_read_on_a_card_and_in_a_heading(lab, visit, scheme):
    page = visit(lab.ada, "peers", color_scheme=scheme)
    page.evaluate(
        """async () => {
            const [{ h }, { badge }] = await Promise.all([import("/ui/dom.js"), import("/ui/parts.js")]);
            const badges = () => ["cancelled", "running", "succeeded", "queued", "failed"].map(badge);
            document.querySelector("h1").append(...badges());
            document.querySelector("main").append(h("p.card", {}, badges()));
        }"""
    )
    check_accessible(page)


@pytest.mark.soak
@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_every_page_of_a_busy_site_passes_axe(campus, new_page, screen, scheme):
    page = new_page(color_scheme=scheme, **screen)
    page.goto(campus.url)
    expect(page.get_by_label("Your token")).to_be_visible()
    check_accessible(page)
    for _ in every_page(sign_in(page, campus, campus.admin), campus.busy, campus.array):
        check_accessible(page)
        check_width(page)


@pytest.mark.soak
@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_the_keyboard_reaches_every_control_of_every_page_and_acts(campus, new_page, screen):
    page = sign_in(new_page(**screen), campus, campus.admin)
    for place in every_page(page, campus.busy, campus.array):
        missed = page.evaluate_handle(
            """(controls) => {
                const shown = (one) => one.checkVisibility() && one.tabIndex >= 0 && one.type !== "radio";
                const missed = new Set([...document.querySelectorAll(controls)].filter(shown));
                addEventListener("focusin", ({ target }) => {
                    if (getComputedStyle(target).outlineStyle !== "none") missed.delete(target);
                });
                return missed;
            }""",
            CONTROLS,
        )
        for _ in range(missed.evaluate("missed => missed.size") + 30):
            page.keyboard.press("Tab")
        left = "missed => [...missed].filter((one) => one.isConnected).map((one) => one.outerHTML)"
        assert missed.evaluate(left) == [], place

    job = campus.ada.sh("true", hold=True, cwd="/")
    for control, key in (
        (page.get_by_role("navigation", name="Pages").get_by_role("link", name="Jobs"), "Enter"),
        (page.get_by_label(f"Select job {job.id}"), "Space"),
        (page.get_by_role("button", name="Cancel jobs that are selected"), "Enter"),
        (page.get_by_role("dialog").get_by_role("button", name=f"Cancel job {job.id}"), "Enter"),
    ):
        tab_to(page, control)
        expect(control).to_be_in_viewport()
        page.keyboard.press(key)
    assert job.wait().state == "cancelled"


@pytest.mark.soak
def test_the_workers_page_tells_the_conditions_of_gpus_apart(campus, new_page):
    page = sign_in(new_page(), campus, campus.ada)
    page.get_by_role("link", name="Workers").click()
    for gpu, words in enumerate(["in use", "held but idle", "free", "used outside dibs", "set aside"]):
        tile = page.get_by_role("row", name="vega").get_by_role("img", name=f"GPU {gpu}: {words}")
        expect(tile).to_be_visible(timeout=60_000)
    page.get_by_role("button", name="1 held but idle").click()
    expect(page.locator("tbody tr")).to_contain_text(re.compile(f"GPU 1 idle .* ada's job {campus.idle.id}"))


@pytest.mark.soak
def test_a_drained_worker_that_goes_offline_can_be_undrained_and_its_job_warns(campus, new_page):
    page = sign_in(new_page(), campus, campus.admin)
    until(lambda: campus.stranded.refresh().state == "running")
    campus.admin.dibs("worker", "drain", "deneb")
    kill(worker_pid(campus.deneb))
    campus.await_state("deneb", "offline")
    for place in ("jobs", f"jobs/{campus.stranded.id}"):
        page.goto(f"{campus.url}/#/{place}")
        expect(page.get_by_text("its worker deneb is offline")).to_be_visible()
    page.get_by_role("link", name="Workers").click()
    page.get_by_role("button", name="Undrain deneb").click()
    expect(page.locator("#toast")).to_have_text("deneb is undrained, but offline.")
