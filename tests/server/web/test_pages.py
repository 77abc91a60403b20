"""The pages, in real Chromium."""

import re

from playwright.sync_api import expect

from tests.support.live_site import kill

HTML = "<img src=x onerror=alert(1)><b>bold</b>"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def test_no_page_is_wider_than_a_phone(lab, visit):
    job = lab.ada.sh("sleep 60", name="x" * 200, time="1h")
    page = visit(lab.ada, **PHONE)
    for place, ready in (("", ".track"), ("jobs", "td"), (f"jobs/{job.id}", ".facts"), ("workers", ".meter")):
        page.goto(f"{lab.url}/#/{place}")
        expect(page.locator(ready).first).to_be_visible()
        assert (
            page.locator("html").bounding_box()["width"] == page.evaluate("document.body.scrollWidth") == 390
        )


def test_a_narrow_phone_has_every_button_of_a_table_in_sight(lab, visit):
    array = lab.ada.sh("sleep 60", name="x" * 200, array="1-2")
    lab.ada.client.job(f"{array.id}.1").cancel()
    page = visit(lab.admin, **PHONE | {"viewport": {"width": 340, "height": 700}})
    for place, name in (("jobs", f"Retry job {array.id}"), ("workers", "Drain atlas")):
        page.goto(f"{lab.url}/#/{place}")
        expect(page.get_by_role("button", name=name)).to_be_visible()
        assert page.locator(".scrolls").evaluate("card => card.scrollWidth - card.clientWidth") == 0


def test_jobs_are_searched_paged_cancelled_and_retried(lab, visit):
    for number in range(52):
        lab.ada.sh("true", name=f"paged-{number}", hold=True)
    page = visit(lab.ada, "jobs")
    rows = page.locator("tbody tr")
    page.get_by_label("Search by name or id").fill("PAGED-")
    page.get_by_label("State").select_option("waiting")
    expect(page).to_have_url(re.compile("search=PAGED"))
    expect(rows.first).to_contain_text("paged-51")
    page.get_by_role("button", name="Older").click()
    expect(rows).to_contain_text(["paged-1", "paged-0"])
    page.get_by_label("Search by name or id").fill("%")
    expect(page.get_by_text("No jobs match")).to_be_visible()

    job = lab.ada.sh("sleep 60", name="100%")
    page.get_by_label("State").select_option("")
    rows.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Cancel the job").click()
    assert job.wait().state == "cancelled"
    rows.get_by_role("button", name="Retry").click()
    expect(rows).to_contain_text("running")


def test_only_an_admin_drains_and_the_other_pages_show_their_facts(lab, visit):
    lab.ada.sh("sleep 60", gpu=1)
    page = visit(lab.ada, "workers")
    expect(page.locator("tbody tr")).to_contain_text(re.compile(r"atlasready1 of 2.*rack=1"))
    assert page.get_by_role("button", name="Drain").count() == 0
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("row", name="ada")).to_contain_text("1 GPU, 1 CPU")
    page.get_by_role("link", name="Peers").click()
    expect(page.get_by_text("dibs peer add")).to_be_visible()
    page = visit(lab.admin, "workers", color_scheme="dark")
    page.get_by_role("button", name="Drain atlas").click()
    expect(page.locator("tbody tr")).to_contain_text("draining")
    page.get_by_role("button", name="Undrain atlas").click()
    lab.await_state("atlas", "ready")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 21)")


def test_reasons_are_shown_as_text(lab, visit):
    job, reason = lab.ada.sh("true", hold=True), "<img src=x> & co"
    lab.admin.client.job(job).cancel(reason=reason)
    lab.admin.dibs("worker", "drain", "atlas", "--reason", reason)
    page = visit(lab.ada)
    for place, verb in (("jobs", "cancelled"), (f"jobs/{job.id}", "Cancelled"), ("workers", "drained")):
        page.goto(f"{lab.url}/#/{place}")
        expect(page.get_by_text(re.compile(rf"{verb} by \w+: {reason}"))).to_be_visible()
    lab.admin.dibs("worker", "undrain", "atlas")


def test_revoking_ends_the_session_at_the_server_and_behind_the_relay(lab, visit, new_page, link_of):
    eve = lab.person("eve")
    direct, relayed = visit(eve), new_page()
    relayed.goto(link_of(eve))
    expect(relayed.locator(".track")).to_be_visible()
    lab.leader.dibs("token", "revoke", eve.env["DIBS_TOKEN"])
    for page in (direct, relayed):
        expect(page.get_by_text("Your session has ended")).to_be_visible()
        assert "atlas" not in page.content()
    assert eve.ui.wait(30) == 3


def test_a_link_signs_one_browser_in_and_the_page_outlasts_the_server(site, new_page, link_of):
    link, page, late = link_of(site), new_page(), new_page()
    page.goto(link)
    expect(page.locator(".track")).to_be_visible()
    assert "code" not in page.url and page.evaluate("document.cookie") == ""
    late.goto(link)
    expect(late.get_by_text("That link has been used")).to_be_visible()
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    kill(site.server_pid)
    expect(page.get_by_role("alert")).to_contain_text("Connection lost")
    site.submit("--name", "after", "true")
    expect(page.locator("tbody tr")).to_contain_text("after")
    expect(page.get_by_role("alert")).to_be_hidden()
