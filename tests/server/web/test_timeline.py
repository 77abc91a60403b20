"""What the timeline page shows, and how one moves about in it, in real Chromium."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, check_accessible
from tests.support.live_site import until
from tests.support.nvml import LOST
from tests.support.timeline_page import NOON, at, bars

HTML = "<img src=x onerror=alert(1)><b>bold</b>"


def test_the_timeline_shows_every_kind_of_claim_as_it_comes_and_names_stay_text(lab, visit):
    page = visit(lab.ada, "?span=12h")
    expect(page.locator(".queue")).to_contain_text("Nothing is waiting")
    job = lab.bob.sh(f"echo '{HTML}'; sleep 60", name=HTML, gpu=2, time="1h")
    lab.ada.sh("true", name=HTML, gpu=1, time="1h")
    lab.ada.dibs("book", "add", "--at", "+3h", "--for", "1h", "--name", HTML)
    lab.admin.dibs("book", "add", "--downtime", "atlas", "--at", "+5h", "--for", "1h")
    with lab.bob.client.lease(name=HTML):
        for kind in ("state=running", "kind=earmark", "kind=booking", "kind=lease"):
            expect(page.locator(f".track .bar[data-{kind}]:not([data-over])")).to_contain_text(HTML)
    expect(bars(page, "downtime")).to_be_visible()
    expect(page.locator(".stats")).to_contain_text(re.compile(r"GPUs free0 of 2.*Your turnby"))
    page.locator(".track .bar[data-state=running]").click()
    page.get_by_role("link", name="Open the job").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"{job.id} {HTML}")
    expect(page.locator("main")).to_contain_text("Only bob and admins can see its command and output")
    assert "sleep" not in page.content() and page.locator("main img").count() == 0
    assert page.get_by_role("button", name="Cancel").count() == 0


@pytest.mark.soak
@pytest.mark.parametrize("options", [{}, PHONE | {"color_scheme": "dark"}], ids=["desktop", "phone"])
def test_a_date_is_always_in_view_and_can_be_jumped_to(lab, visit, options):
    lab.bob.client.book(gpu=1, at=at(13, day=20), length="2h")
    page = visit(lab.ada, NOON, **options)
    for _ in range(2):
        page.get_by_role("button", name="Later").click()
    expect(page.locator(".corner").get_by_text("2 Jan").filter(visible=True)).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Earlier").click()
    page.get_by_role("button", name="Earlier").click()
    expect(page.get_by_label("Go to a date")).to_have_value("2040-01-01")
    page.get_by_label("Go to a date").fill("2040-01-20")
    expect(bars(page)).to_have_attribute("title", re.compile("20 Jan 2040, 13:00"))
    assert page.evaluate("document.body.scrollWidth") == page.viewport_size["width"]
    check_accessible(page)


@pytest.mark.soak
def test_the_view_follows_a_held_arrow_and_the_cursor_says_what_is_there(lab, visit):
    job = lab.bob.sh("sleep 60", gpu=2, name="endless")
    page = visit(lab.ada, "?span=12h")
    expect(bars(page, "run").last).to_contain_text("endless")
    page.get_by_role("button", name="Book…").focus()
    page.keyboard.press("Tab")
    held = []
    page.route("**/v1/timeline?*", lambda route: held.append(route))
    for _ in range(100):
        page.keyboard.down("ArrowRight")
    expect(page.locator(".announcement")).to_contain_text("loading")
    page.unroute_all()
    expect(page.locator(".announcement")).to_contain_text(f"endless · Job {job.id}")
    assert len(held) <= 4 and page.locator(".choice").bounding_box()["width"] > 10


@pytest.mark.soak
def test_short_bars_say_whose_they_are_and_until_when_and_the_queue_is_all_counted(lab, visit):
    lab.bob.sh("sleep 60", gpu=2, time="5m", name="a-long-name-" * 5)
    for number in range(14):
        lab.ada.sh("true", gpu=1, time="1m", name=f"queued-{number}", hold=number > 10)
    lab.bob.client.book(at="+1h", length="5m")
    page = visit(lab.ada)
    expect(page.get_by_role("button", name="4h")).to_have_attribute("aria-pressed", "true")
    label = bars(page).locator(".words")
    expect(label).to_have_text(re.compile(r"bobBooking\d\d:\d\d . \d\d:\d\d"))
    assert label.evaluate("one => [...one.children].every(part => part.scrollWidth <= part.clientWidth)")
    cards = page.locator(".queue li")
    expect(cards).to_have_text(
        [re.compile(rf"queued-{number}\d+ada1 GPU.*Starts by") for number in range(11)]
    )
    expect(page.get_by_role("link", name="3 more waiting tasks")).to_be_visible()


@pytest.mark.soak
def test_a_job_that_may_outlast_its_booking_is_drawn_up_to_the_next_one(lab, visit):
    lab.ada.client.book(gpu=2, length="1h")
    lab.bob.client.book(gpu=2, at="+6h", length="1h")
    lab.ada.sh("sleep 60", gpu=1, name="no limit")
    page = visit(lab.bob, "?span=12h")
    expect(bars(page, "overrun")).to_have_text("adano limitmay go on")
    first, overrun, second = (
        one.bounding_box() for one in (bars(page).first, bars(page, "overrun"), bars(page).last)
    )
    for left, right in ((first, overrun), (overrun, second)):
        assert left["x"] + left["width"] == pytest.approx(right["x"], abs=2)


@pytest.mark.soak
def test_gpus_that_are_idle_used_outside_or_set_aside_stand_out(nvml, cold, new_page, link_of):
    nvml.add(3)
    site = cold.start("--cpu", "2")
    nvml.cards[2].set(utilisation=0.9).use(os.getpid(), utilisation=0.9)
    nvml.cards[3].set(error=LOST)
    job = site.sh("sleep 120", device="0,1", time="1h")
    until(lambda: job.refresh().state == "running")
    nvml.cards[1].set(utilisation=0.9)
    page = new_page()
    page.goto(link_of(site))
    names = page.locator(".track .gpu-name")
    expect(names).to_have_text(["GPU 0 idle", "GPU 1", "GPU 2", "GPU 3", "GPU 4", "CPUs"], timeout=60_000)
    states = names.evaluate_all("all => all.map(one => one.dataset.gpu ?? '')")
    assert states == ["idle", "", "outside", "aside", "free", ""]
    expect(page.locator(".track .closed")).to_have_text(["In use outside dibs", "Set aside"])
    check_accessible(page)
    bars(page, "run").click()
    expect(page.get_by_role("dialog")).to_contain_text("GPU 0 is held, but has been idle for")
