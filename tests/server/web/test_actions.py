"""An action happens once, to the thing that was clicked, and reports what came of it."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import check_accessible, lose_answers


def events(lab, action):
    with lab.leader.http() as http:
        return [one["subject"] for one in http.get("/v1/events", params={"action": action}).json()["events"]]


def failed_jobs(lab, name, count):
    jobs = [lab.ada.sh("false", name=name) for _ in range(count)]
    lab.ada.client.wait(jobs)
    return jobs


def test_a_double_click_drains_once_however_soon_the_button_changes(lab, visit):
    page, before = visit(lab.admin, "workers"), events(lab, "worker.undrain")
    page.get_by_role("button", name="Drain atlas", exact=True).click()
    expect(page.get_by_role("button", name="Undrain atlas")).to_be_enabled()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    check_accessible(page)
    assert lab.states()["atlas"] == "drained" and events(lab, "worker.undrain") == before


@pytest.mark.soak
def test_a_double_click_on_retry_leaves_the_row_that_moves_up_alone(lab, visit):
    jobs = [lab.ada.sh("[ $DIBS_ATTEMPT = 2 ] && sleep 60", name="twice") for _ in range(2)]
    below, top = (job.wait() for job in jobs)
    page = visit(lab.ada, "jobs?search=twice&state=failed")
    page.get_by_role("button", name=f"Retry job {top.id}").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("button", name=f"Retry job {below.id}")).to_be_enabled()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    check_accessible(page)
    assert (top.refresh().state, below.refresh().state) == ("running", "failed")


@pytest.mark.soak
def test_after_a_restart_a_change_whose_answer_was_lost_is_not_made_again(site, new_page, link_of):
    def lose_and_restart(route):
        route.fetch(headers=route.request.all_headers())
        site.dibs("server", "restart")
        route.abort()

    job, page = site.sh("false").wait(), new_page()
    page.goto(link_of(site))
    page.get_by_role("link", name="Jobs").click()
    page.route("**/jobs/retry?*", lose_and_restart, times=1)
    page.get_by_role("button", name=f"Retry job {job.id}").click()
    expect(page.locator("#toast")).to_contain_text("has restarted, and cannot tell", timeout=60_000)
    assert len(site.json("events", "--action", "job.retry")) == 1


def test_a_lost_answer_is_asked_for_again_and_the_job_is_retried_once(lab, visit):
    (job,) = failed_jobs(lab, "lost-answer", 1)
    page = visit(lab.ada, "jobs?search=lost-answer")
    lose_answers(page, "**/jobs/retry?*")
    page.get_by_role("button", name=f"Retry job {job.id}").click()
    expect(page.locator("#toast")).to_contain_text("Queued 1 task")
    assert events(lab, "job.retry").count(job.id) == 1


@pytest.mark.soak
def test_with_no_answer_at_all_the_page_says_so_and_pressing_again_is_safe(lab, visit):
    (job,) = failed_jobs(lab, "no-answer", 1)
    page = visit(lab.ada, "jobs?search=no-answer")
    lose_answers(page, "**/jobs/retry?*", 4)
    page.get_by_role("button", name=f"Retry job {job.id}").click()
    expect(page.locator("#toast")).to_contain_text("may or may not have been done")
    job.wait()
    page.get_by_role("button", name=f"Retry job {job.id}").click()
    expect(page.locator("#toast")).to_contain_text("Queued 1 task")
    assert events(lab, "job.retry").count(job.id) == 1


@pytest.mark.soak
def test_a_button_that_has_just_taken_the_place_of_another_does_nothing(lab, visit):
    (old,) = failed_jobs(lab, "moving", 1)
    page = visit(lab.ada, "jobs?search=moving")
    expect(page.get_by_role("button", name=f"Retry job {old.id}")).to_be_visible()
    page.evaluate("""() => {
        const retry = () => document.querySelector("tbody [data-key=Retry]");
        const aimedAt = retry();
        const watch = new MutationObserver(() => {
            if (retry() === aimedAt) return;
            watch.disconnect();
            retry().click();
        });
        watch.observe(document.querySelector("tbody"), { childList: true, subtree: true });
    }""")
    (new,) = failed_jobs(lab, "moving", 1)
    expect(page.locator("#toast")).to_contain_text("nothing was done")
    assert not {old.id, new.id} & set(events(lab, "job.retry"))


@pytest.mark.soak
def test_a_job_is_paused_and_resumed_from_its_page_and_the_timeline_draws_the_pause(lab, visit):
    job = lab.ada.sh("sleep 300", name="long")
    page = visit(lab.ada, f"jobs/{job.id}")
    page.get_by_role("button", name=f"Pause job {job.id}").click()
    expect(page.locator("h1 .badge")).to_have_text("paused")
    expect(page.locator("section.callout")).to_contain_text("It is paused by ada.")
    expect(page.locator("main")).not_to_contain_text("dibs resume")
    check_accessible(page)
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator('button.bar[data-state="paused"]')).to_have_attribute(
        "title", re.compile("no planned end")
    )
    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("button", name=f"Resume job {job.id}").click()
    expect(page.get_by_role("button", name=f"Pause job {job.id}")).to_be_visible()
    assert job.refresh().info["pause"] is None
