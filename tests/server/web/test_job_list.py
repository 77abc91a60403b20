"""The list of jobs, in real Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, check_accessible
from tests.support.live_site import gate, until


def held_jobs(person, name, count):
    return [person.sh("true", name=f"{name}-{number}", hold=True) for number in range(count)]


def confirm(page, words):
    page.get_by_role("dialog").get_by_role("button", name=words, exact=True).click()


def test_jobs_are_searched_and_paged_and_the_place_is_kept(lab, visit):
    held_jobs(lab.ada, "Übung", 100)
    page = visit(lab.ada, "jobs")
    rows = page.locator("tbody tr")
    page.get_by_label("Search by name or id").fill("üBUNG-")
    page.get_by_label("User").fill("ADA")
    page.get_by_label("State").select_option("waiting")
    expect(page).to_have_url(re.compile("(?=.*search=)(?=.*user=)"))
    expect(rows.first).to_contain_text("Übung-99")
    page.get_by_role("button", name="Older").click()
    expect(rows.last).to_contain_text("Übung-0")
    expect(page.get_by_role("button", name="Older")).to_be_disabled()

    link = page.get_by_role("link", name="Übung-5", exact=True)
    link.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Übung-5")
    page.go_back()
    expect(link).to_be_in_viewport()
    expect(page.locator("tr:focus-within")).to_contain_text("Übung-5")
    expect(page.locator(".pager")).to_contain_text("Page 2")
    page.get_by_label("Search by name or id").fill("üBUNG%")
    expect(page.get_by_text("No jobs match")).to_be_visible()


def test_a_cancel_says_what_it_did_and_the_job_can_be_retried(lab, visit):
    slow, quick = lab.ada.sh("sleep 60", name="late"), lab.ada.sh(gate("go"), name="late")
    page = visit(lab.ada, "jobs?search=late")
    page.get_by_role("button", name=f"Cancel job {quick.id}").click()
    Path("go").touch()
    quick.wait()
    confirm(page, "Cancel the job")
    expect(page.locator("#toast")).to_contain_text(f"Job {quick.id} had already ended (succeeded)")
    page.get_by_role("button", name=f"Cancel job {slow.id}").click()
    confirm(page, "Cancel the job")
    expect(page.locator("#toast")).to_have_text(f"Cancelled job {slow.id}.")
    assert slow.wait().state == "cancelled"
    page.get_by_role("button", name=f"Retry job {slow.id}").click()
    expect(page.locator("tbody tr").last).to_contain_text("running")


@pytest.mark.soak
def test_a_running_array_is_found_by_its_failures_and_only_those_are_retried(lab, visit):
    script = "[ {} = 1 ] && [ $DIBS_ATTEMPT = 1 ] && exit 3; sleep 60"
    array = lab.ada.sh(script, name="mixed", array="1-3")
    lab.ada.client.job(f"{array.id}.3").cancel()
    until(lambda: (tasks := array.refresh().info["tasks"])["failed"] == tasks["cancelled"] == 1)
    page = visit(lab.ada, "jobs?state=failed&search=mixed")
    page.get_by_role("button", name=f"Retry job {array.id}").click()
    confirm(page, f"Retry 1 failed task of job {array.id}")
    expect(page.locator("#toast")).to_have_text("Queued 1 task again.")
    assert array.refresh().info["tasks"]["cancelled"] == 1
    page.goto(f"{lab.url}/#/jobs?search={array.id}.3")
    expect(page.locator("tbody tr")).to_contain_text(re.compile(rf"{array.id}\.3.*cancelled"))


def test_an_action_on_the_selected_says_how_many_and_changes_only_those(lab, visit):
    jobs, (theirs,) = held_jobs(lab.ada, "many", 4), held_jobs(lab.bob, "many", 1)
    page = visit(lab.ada, "jobs?search=many")
    page.get_by_label(f"Select job {jobs[0].id}").check()
    page.get_by_label(f"Select job {jobs[2].id}").click(modifiers=["Shift"])
    expect(page.get_by_text("3 selected")).to_be_visible()
    assert page.get_by_label(f"Select job {theirs.id}").count() == 0
    jobs[0].cancel()
    page.get_by_role("button", name="Cancel jobs that are selected").click()
    expect(page.get_by_role("dialog", name="Cancel 2 jobs?")).to_contain_text("1 of the selected cannot be")
    jobs[1].cancel()
    confirm(page, "Cancel 2 jobs")
    expect(page.locator("#toast")).to_contain_text("Cancelled 1 of 2.")
    assert [job.refresh().state for job in (*jobs, theirs)] == ["cancelled"] * 3 + ["waiting"] * 2
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(0)
    page.get_by_role("button", name=f"Release job {jobs[3].id}").click()
    assert jobs[3].wait().state == "succeeded"


@pytest.mark.soak
def test_an_admin_selects_beyond_the_page_and_is_told_whose_jobs_they_are(lab, visit):
    jobs = held_jobs(lab.ada, "beyond", 30) + held_jobs(lab.bob, "beyond", 30)
    page = visit(lab.admin, "jobs?search=beyond")
    page.get_by_label("Select all on this page").check()
    expect(page.get_by_text("50 selected")).to_be_visible()
    page.get_by_role("button", name="Select all that match").click()
    expect(page.get_by_text("60 selected")).to_be_visible()
    check_accessible(page)
    page.get_by_role("button", name="Hold jobs that are selected").click()
    expect(page.locator("#toast")).to_have_text("Nothing here can be held.")
    page.get_by_role("button", name="Release jobs that are selected").click()
    expect(page.get_by_role("dialog")).to_contain_text("They belong to ada, bob.")
    check_accessible(page)
    confirm(page, "Release 60 jobs")
    assert {job.wait().state for job in jobs} == {"succeeded"}


@pytest.mark.soak
def test_a_phone_shows_the_user_and_the_whole_of_a_long_name(lab, visit):
    lab.bob.sh("true", name="resnet" * 15 + "-seed-7", hold=True)
    page = visit(lab.ada, "jobs?search=resnet", **PHONE)
    expect(page.get_by_text("bob").filter(visible=True)).to_have_count(1)
    assert page.locator("td.name").evaluate("cell => cell.scrollWidth <= cell.clientWidth")
