"""A prepare step that has needs of its own, on the timeline and the job's page, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import check_accessible
from tests.support.live_site import gate, until


@pytest.mark.soak
def test_a_step_has_a_bar_and_its_job_shows_its_needs(cold, new_page, link_of):
    site = cold.start("--cpu", "2", "--site-resource", "net=1")
    step = {
        "prepare": f"echo step $((6 * 7)); {gate('go')}",
        "prepare_cpu": 2,
        "prepare_resource": {"net": 1},
    }
    job, plain = site.sh("true", **step), site.sh("true", hold=True)
    until(job.logs)
    page = new_page()
    page.goto(link_of(site))
    bars = page.locator(".bar[data-state='preparing']")
    expect(bars).to_contain_text(["preparing"] * 2)
    bars.first.click()
    expect(page.get_by_role("dialog")).to_contain_text("prepare step holds this capacity")
    check_accessible(page)
    page.keyboard.press("Escape")

    page.evaluate("id => { location.hash = `#/jobs/${id}` }", job.id)
    row = page.locator("dt", has_text="Prepare step needs")
    expect(row.locator("+ dd")).to_have_text("2 CPUs, 1 net")
    expect(page.get_by_text("step 42")).to_be_visible()
    page.evaluate("id => { location.hash = `#/jobs/${id}` }", plain.id)
    expect(page.locator("dt", has_text="Time limit")).to_be_visible()
    expect(row).to_have_count(0)
