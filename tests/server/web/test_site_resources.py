"""The site's resources on the timeline, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import check_accessible
from tests.support.timeline_page import NOON, at, bars, bookings, drag, places, press, submit


@pytest.mark.soak
def test_the_sites_resources_have_a_track_on_which_they_are_booked_and_changed(cold, new_page, link_of):
    site = cold.start("--cpu", "2", "--site-resource", "licence=2", "--site-resource", "scratch=10T")
    site.client.book(cpu=1, resource={"licence": 1}, at=at(19), length="2h")
    page = new_page()
    page.goto(link_of(site))
    expect(page.get_by_role("navigation")).to_be_visible()
    page.evaluate("place => { location.hash = place }", f"#/{NOON}")
    expect(page.get_by_role("group", name="(site)")).to_contain_text("10 TiB of scratch")
    expect(bars(page)).to_have_count(2)

    drag(page, (1, 14.1), (1, 15.9))
    expect(page.locator(".answer")).to_contain_text("Name the resources to book.")
    page.get_by_label("Resources").fill("licence=2, scratch=1.5T")
    check_accessible(page)
    submit(page)
    assert bookings(site)[1]["workers"] == ["(site)"] and places(site)[1] == (14, 16, "")

    page.get_by_role("group", name="(site)").locator("[data-booking='2']").click()
    press(page, "Edit")
    expect(page.get_by_label("Resources")).to_have_value("licence=2, scratch=1536GiB")
    page.get_by_label("Resources").fill("scratch=3T")
    submit(page)
    assert {name: size for name, size in bookings(site)[1]["granted"].items() if size} == {
        "scratch": 3 * 2**40
    }
