"""What the pages share, in real Chromium: sessions, outages, roles and narrow windows."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.live_site import kill


def test_a_narrow_phone_has_every_button_of_a_table_in_sight(lab, visit):
    array = lab.ada.sh("sleep 60", name="x" * 200, array="1-2")
    lab.ada.client.job(f"{array.id}.1").cancel()
    page = visit(lab.admin, **PHONE | {"viewport": {"width": 340, "height": 700}})
    for place, name in (("jobs", f"Retry job {array.id}"), ("workers", "Drain atlas")):
        page.goto(f"{lab.url}/#/{place}")
        expect(page.get_by_role("button", name=name)).to_be_visible()
        assert page.locator(".scrolls").evaluate("card => card.scrollWidth - card.clientWidth") == 0


def test_only_an_admin_drains_and_the_other_pages_show_their_facts(lab, visit):
    lab.ada.sh("sleep 60", gpu=1)
    page = visit(lab.ada, "workers")
    expect(page.locator("tbody tr")).to_contain_text(re.compile(r"atlas.*ready.*1 of 4.*rack=1"))
    expect(page.get_by_role("group", name="GPUs")).to_contain_text("1 free")
    assert page.get_by_role("button", name="Drain").count() == 0
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_label("Fair share").get_by_role("row", name="ada")).to_contain_text("1 GPU, 1 CPU")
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
        expect(page.get_by_text(re.compile(rf"{verb} by \w+: {reason}")).filter(visible=True)).to_have_count(
            1
        )


def test_revoking_ends_the_session_at_the_server_and_behind_the_relay(lab, visit, new_page, link_of):
    eve = lab.person("eve")
    direct, relayed = visit(eve), new_page()
    relayed.goto(link_of(eve))
    expect(relayed.locator(".track").first).to_be_visible()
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


@pytest.mark.soak
def test_signing_out_in_one_window_stops_the_other_which_then_follows_the_next_person(lab, visit):
    first = visit(lab.ada, "workers")
    second = first.context.new_page()
    with second.expect_request("**/v1/changes") as stream:
        second.goto(f"{lab.url}/#/workers")
    with second.expect_event("requestfailed", lambda request: request == stream.value):
        first.get_by_role("button", name="Sign out").click()
    expect(second.get_by_text("signed out in another window")).to_be_visible()
    assert "atlas" not in second.content()
    first.get_by_label("Your token").fill(lab.bob.env["DIBS_TOKEN"])
    first.keyboard.press("Enter")
    expect(second.locator("#user")).to_have_text("bob")


@pytest.mark.soak
def test_a_frozen_server_is_noticed_before_its_stream_times_out(lab, visit):
    page, pid, failed = visit(lab.ada, "workers"), lab.leader.server_pid, []
    expect(page.locator("tbody")).to_contain_text("atlas")
    page.on("requestfailed", lambda request: failed.append(request.url))
    os.kill(pid, signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("Connection lost")
        assert failed == []
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(page.get_by_role("alert")).to_be_hidden()
