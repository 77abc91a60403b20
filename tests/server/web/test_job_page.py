"""The page of one job, in real Chromium."""

import re
from pathlib import Path

from playwright.sync_api import expect

from tests.support.live_site import gate, until

HTML = "<img src=x onerror=alert(1)><b>bold</b>"


def test_a_job_says_why_it_waits_and_an_array_how_far_it_is(lab, visit):
    array = lab.ada.sh(f"case {{}} in 1) exit 3;; 2) exit;; esac; {gate('go')}", array="1-4", cpu=4)
    page = visit(lab.ada, f"jobs/{array.id}")
    expect(page.get_by_role("img", name="1 succeeded, 1 failed, 1 running, 1 queued")).to_be_visible()
    expect(page.locator(".callout")).to_contain_text("It needs 4 CPUs")
    page.get_by_role("table").get_by_role("link", name=f"{array.id}.1").click()
    expect(page.get_by_role("table", name="Attempts")).to_contain_text("exit 3")


def test_a_job_shows_its_range_its_kind_and_where_it_runs(lab, visit):
    Path("data").touch()
    job = lab.ada.sh("true", cpu=(1, 2), input="data", preemptible=True, cron="0 3 1 1 *")
    page = visit(lab.ada, f"jobs/{job.id}")
    expect(page.locator(".facts")).to_contain_text(re.compile(r"up to 2 CPUs.*preemptible.*0 3 1 1 \*"))
    expect(page.locator(".command")).to_contain_text("(a private folder) $")


def test_a_log_is_live_plain_and_bounded(lab, visit):
    script = rf"""
        exec 3>&1
        printf '\033[31m{HTML}\033[0m\n10%%\r100%%\r\n\033]0;title\007caf\303'; {gate("a")}
        printf '\251\n\033['; {gate("b")}; printf '1mbold\n'; {gate("c")}
        truncate -s 3G /proc/$$/fd/3; seq 20000 >> /proc/$$/fd/3; {gate("d")}
        truncate -s 0 /proc/$$/fd/3
    """
    job = lab.ada.sh(script)
    page = visit(lab.ada, f"jobs/{job.id}")
    log = page.get_by_role("log")
    for name, last in (("a", "caf"), ("b", "café\n"), ("c", "café\nbold\n")):
        until(lambda last=last: log.text_content() == f"{HTML}\n100%\n{last}")
        Path(name).touch()
    expect(log).to_contain_text("19999\n20000")
    assert len(log.text_content()) < 20_000 and log.locator("*").count() == 0
    expect(page.get_by_text("This is only the end")).to_be_visible()
    Path("d").touch()  # The job empties its log, so that the server has no gigabytes to copy.
    job.wait()
