"""The page of one job, in real Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import check_accessible
from tests.support.fleet import worker_pid
from tests.support.live_site import gate, kill


def test_a_job_says_why_it_waits_and_an_array_how_far_it_is(lab, visit):
    array = lab.ada.sh(f"case {{}} in 1) exit 3;; 2) exit;; esac; {gate('go')}", array="1-4", cpu=4)
    page = visit(lab.ada, f"jobs/{array.id}")
    expect(page.get_by_role("img", name="1 succeeded, 1 failed, 1 running, 1 queued")).to_be_visible()
    expect(page.locator(".callout")).to_contain_text(re.compile("the next task.*It needs 4 CPUs"))
    page.get_by_role("table").get_by_role("link", name=f"{array.id}.1").click()
    expect(page.get_by_role("table", name="Attempts")).to_contain_text("exit 3")


def test_a_job_shows_its_range_its_kind_and_where_it_runs(lab, visit):
    Path("data").touch()
    job = lab.ada.sh("true", cpu=(1, 2), input="data", preemptible=True, cron="0 3 1 1 *")
    page = visit(lab.ada, f"jobs/{job.id}")
    expect(page.locator(".facts")).to_contain_text(re.compile(r"up to 2 CPUs.*preemptible.*0 3 1 1 \*"))
    expect(page.locator(".command")).to_contain_text("(a private folder) $")


@pytest.mark.soak
def test_an_array_shows_every_cause_of_failure_and_retries_only_the_tasks_in_view(lab, visit):
    script = "[ -e again ] || case {} in 1|2) exit 3;; 3) exit 4;; 4) kill -9 $$;; 5) exit 5;; esac"
    array = lab.ada.sh(script, array="1-7", hold=True)
    for index in (6, 7):
        lab.ada.client.job(f"{array.id}.{index}").cancel()
    array.unhold().wait()
    page = visit(lab.ada, f"jobs/{array.id}")
    causes = page.get_by_role("list", name="Causes of failure").get_by_role("listitem")
    expect(causes).to_contain_text(["2 tasks failed with exit 3", "exit 4", "exit 5", "signal 9"])
    assert "exit" not in page.locator(".facts").text_content()
    check_accessible(page)
    page.get_by_label("State").select_option("failed")
    expect(page.locator("tbody tr")).to_have_count(5)
    Path("again").touch()
    page.get_by_role("button", name="Retry").click()
    page.get_by_role("dialog").get_by_role("button", name="Retry 5 failed tasks").click()
    expect(page.locator("#toast")).to_contain_text("Queued 5 tasks again")
    tasks = array.wait().info["tasks"]
    assert (tasks["succeeded"], tasks["cancelled"]) == (5, 2)


@pytest.mark.soak
def test_a_job_waits_in_the_words_of_the_page_and_a_late_cancel_says_that_it_had_ended(lab, visit):
    job = lab.ada.sh(gate("go"), hold=True, at="+1h")
    page = visit(lab.ada, f"jobs/{job.id}")
    why = page.locator(".callout")
    expect(why).to_contain_text(re.compile("not known when it will start.*It is held.*Release it"))
    assert not re.search("--|dibs", why.text_content(), re.IGNORECASE)
    lab.ada.client.job(job.id).update(at="now")
    page.get_by_role("button", name="Release").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("running")
    expect(page.locator("[aria-disabled]")).to_have_count(0)
    page.get_by_role("button", name="Cancel").click()
    Path("go").touch()
    job.wait()
    page.get_by_role("button", name="Cancel the job").click()
    expect(page.locator("#toast")).to_contain_text("had already ended (succeeded)")


def test_the_charts_show_use_beside_what_was_asked_for(lab, visit):
    job = lab.ada.sh("true", cpu=2, mem="1GiB").wait()
    page = visit(lab.bob, f"jobs/{job.id}")
    expect(page.get_by_text("No use was measured")).to_be_visible()

    def point(minute, cpu, busy):
        gpus = [{"id": "0", "utilisation": busy, "mem": 2**30}, {"id": "1", "utilisation": 0, "mem": 0}]
        return {"at": f"2030-01-01T00:0{minute}:00Z", "cpu": cpu, "mem": 2**28 * (minute + 1), "gpus": gpus}

    points = [point(0, 1, 0.5), point(1, None, 1), point(2, 0.5, 0)]
    history = {"granted": {"cpu": 2, "mem": 2**30, "gpu": 2}, "points": points}
    page.route("**/history*", lambda route: route.fulfill(json=history))
    page.reload()
    charts = page.get_by_role("figure")
    summaries = ["CPUs0.75 on average", "Memory768 MiB at most", "GPU use25% on average", "GPU memory1 GiB"]
    expect(charts).to_contain_text(summaries)
    expect(charts).to_contain_text(["asked for 2", "asked for 1 GiB", "GPU 0GPU 1", "GPU 0GPU 1"])
    asked, one_cpu = charts.first.locator("line.asked"), charts.first.locator("polyline").first
    heights = float(asked.get_attribute("y1")), float(one_cpu.get_attribute("points").split(",")[-1])
    assert 100 - heights[0] == pytest.approx(2 * (100 - heights[1]))
    charts.first.get_by_role("img").hover()
    expect(charts.first).to_contain_text("unknown at 1 Jan 2030, 05:31:00")
    check_accessible(page)


@pytest.mark.soak
def test_a_running_job_is_charted_and_warns_when_its_worker_goes_offline(lab, visit):
    worker = lab.worker("brief", "--shared", "--no-isolation")
    job = lab.ada.sh("echo up; sleep 600", require="name=brief")
    page = visit(lab.ada, f"jobs/{job.id}")
    expect(page.get_by_role("figure").first).to_contain_text("asked for 1", timeout=40_000)
    kill(worker_pid(worker))
    expect(page.locator(".callout")).to_contain_text("Its worker brief is offline", timeout=60_000)
    expect(page.get_by_role("log")).to_have_text("up")
    worker.dibs("worker", "start")
    expect(page.locator(".callout")).to_be_hidden()
    job.cancel().wait()
    worker.dibs("worker", "stop")
    lab.leader.dibs("worker", "remove", "brief")
