"""The output on a job's page, in real Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, check_accessible
from tests.support.live_site import gate

HTML = "<img src=x onerror=alert(1)><b>bold</b>"
TOP_ROW = """pane => {
    const top = pane.getBoundingClientRect().top;
    const rows = [...pane.querySelectorAll(".rows > div")];
    return rows.find(row => row.getBoundingClientRect().top > top).textContent;
}"""


def rows(page):
    return page.get_by_role("log").locator("> div")


def test_live_output_looks_as_in_a_terminal_and_stays_text(lab, visit):
    job = lab.ada.sh(
        rf"""
        printf '\033[31m{HTML}\033[0m\ncaf\303'; {gate("a")}
        printf '\251 😀1%%\b\b9%%\nresult'; {gate("b")}
        printf '\router 1\n\rinner 1\033[A\n\rinner 2\033[A\router 2\n\n' >&2; seq -s, 1000 >&2
        """
    )
    page = visit(lab.ada, f"jobs/{job.id}", **PHONE)
    expect(rows(page)).to_have_text([HTML, "caf"])
    Path("a").touch()
    expect(rows(page)).to_have_text([HTML, "café 😀9%", "result"])
    Path("b").touch()
    long = ",".join(map(str, range(1, 1001)))
    expect(rows(page)).to_have_text([HTML, "café 😀9%", "result", "outer 2", "inner 2", long])
    assert page.locator("main img").count() == 0 and rows(page).first.locator(".colour").count() == 1
    overflow = "pane => [pane.scrollWidth > pane.clientWidth, document.body.scrollWidth]"
    assert page.locator(".log").evaluate(overflow) == [False, 390]
    page.get_by_label("Wrap").uncheck()
    assert page.locator(".log").evaluate(overflow) == [True, 390]
    page.get_by_label("Raw").check()
    expect(rows(page).first).to_have_text(f"␛[31m{HTML}␛[0m")
    page.get_by_label("Stream").select_option("stderr")
    expect(rows(page).first).to_have_text("␍outer 1")
    for route in ("page", "search?text=a"):
        answer = lab.https(lab.bob.env["DIBS_TOKEN"]).get(f"/v1/jobs/{job.id}/logs/{route}")
        assert answer.status_code == 403


@pytest.mark.soak
def test_the_keyboard_alone_scrolls_searches_and_saves_any_attempt(lab, visit):
    job = lab.ada.sh(
        '[ $DIBS_ATTEMPT = 2 ] && echo fine || { seq -f "line %g" 30000; false; }', retries=1
    ).wait()
    page = visit(lab.ada, f"jobs/{job.id}")
    pane, press = page.locator(".log"), page.keyboard.press
    expect(rows(page)).to_have_text(["fine"])
    page.get_by_role("button", name="Show attempt 1").press("Enter")
    expect(rows(page).last).to_have_text("line 30000")
    pane.scroll_into_view_if_needed()
    expect(rows(page).last).to_be_in_viewport()
    top = pane.evaluate(f"pane => (pane.scrollTop = 100, ({TOP_ROW})(pane))")
    expect(rows(page).first).to_have_text("line 28001")
    assert pane.evaluate(TOP_ROW) == top
    pane.press("Home")
    expect(rows(page).first).to_have_text("line 1")

    page.get_by_role("searchbox").focus()
    page.keyboard.type("LINE 1234\n")
    expect(page.locator(".matches")).to_contain_text("11 matching lines.")
    expect(page.locator(".log .current")).to_have_text("line 1234")
    for _ in range(7):
        press("Tab")
    press("Enter")
    expect(page.locator(".log .current")).to_have_text("line 12340")
    expect(page.locator(".log .current mark")).to_be_in_viewport()
    page.get_by_role("slider").press("End")
    expect(rows(page).last).to_have_text("line 30000")

    with page.expect_download() as download:
        page.get_by_role("button", name="Download").press("Enter")
    assert download.value.suggested_filename == f"job-{job.id}-attempt-1.log"
    assert download.value.path().read_text() == job.logs(attempt=1)


@pytest.mark.soak
def test_the_pane_holds_few_rows_and_finds_the_lines_behind_a_long_progress_bar(lab, visit):
    bar = r"""awk 'BEGIN { for (i = 0; i <= 30000; i++) printf "\n\rinner %70d\033[A", i }'"""
    job = lab.ada.sh(f"echo first; printf outer; {bar}; {gate('a')}; echo; echo; seq 50000; {gate('b')}")
    page = visit(lab.ada, f"jobs/{job.id}")
    expect(rows(page)).to_have_text(["first", "outer", "inner 30000"], timeout=60_000)
    Path("a").touch()
    expect(rows(page).last).to_have_text("50000", timeout=60_000)
    expect(page.get_by_text("following")).to_be_visible()
    for first in range(40_000, 36_000, -1000):
        while int(rows(page).first.text_content()) > first:
            page.locator(".log").evaluate("pane => pane.scrollTop = 0")
    numbers = list(map(int, rows(page).all_text_contents()))
    assert len(numbers) < 5000 and numbers == list(range(numbers[0], numbers[-1] + 1))


@pytest.mark.soak
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_colour_can_be_read_on_every_background(lab, visit, scheme):
    colours = (
        r"for n in $(seq 0 255); do printf '\033[0;38;5;%dmword \033[48;5;%dmword ' $n $((n * 7 % 256)); done"
    )
    job = lab.ada.sh(f"{colours}; echo; echo found").wait()
    page = visit(lab.ada, f"jobs/{job.id}", color_scheme=scheme, viewport={"width": 1400, "height": 1400})
    page.get_by_role("searchbox").fill("found")
    page.keyboard.press("Enter")
    expect(page.locator(".log mark")).to_be_visible()
    check_accessible(page)
