"""The usage page, on a site of 1,000 users whose hours are written into its ledger."""

from contextlib import closing
from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from dibs.model.text.units import HOUR
from dibs.store.db.connect import open_database
from dibs.store.tables.usage import IDLE_GPU, UsageLedger
from tests.support.browser import PHONE, check_accessible

ZONE = "Asia/Kolkata"
MARCH = "usage?from=2021-03-01&to=2021-03-31"


def midnight(day):
    return int(datetime(day.year, day.month, day.day, tzinfo=ZoneInfo(ZONE)).timestamp() * 1000)


def last_month():
    return (datetime.now(ZoneInfo(ZONE)).date().replace(day=1) - timedelta(1)).replace(day=1)


@pytest.fixture(scope="module", autouse=True)
def ledger(standing_lab):
    def run(user, group, start, hours, gpus, resource="gpu"):
        cpu = [("cpu", 2000)] * (resource == "gpu")
        return user, group, (*cpu, (resource, 1000 * gpus)), start, start + hours * HOUR

    first, after = midnight(date(2021, 3, 1)), midnight(date(2021, 4, 1))
    charges = [
        run("ada", "vision", first - 10 * HOUR, 510, 2),  # Ten of these hours are in February.
        run("ada", "vision", first, 250, 1, IDLE_GPU),
        run("007", "007", after - 100 * HOUR, 101, 2),  # One of these is in April.
        run("bob", None, first, 300, 1),
        run("bob", None, first, 270, 1, IDLE_GPU),
        *(run(f"user{n:03}", f"group{n % 50}", first, 1, 1) for n in range(997)),
        run("carol", None, midnight(last_month()), 5, 0),
    ]
    with closing(open_database(str(standing_lab.leader.home / "dibs.db"))) as database:
        database.begin()
        UsageLedger(database).add(charges)
        database.commit()


def rows(page, title):
    return page.get_by_role("table", name=title, exact=True).locator("tbody tr")


def test_a_month_is_charted_in_the_readers_zone_and_downloaded_as_the_command_prints_it(lab, visit):
    page = visit(lab.ada, MARCH)
    users = rows(page, "GPU hours by user")
    expect(page.get_by_role("heading", level=2).first).to_contain_text("31 March 2021")
    expect(users).to_have_count(12)
    assert users.all_text_contents()[:3] == [
        "ada1,000.040%250.025%",
        "bob300.012%270.090%",
        "007200.08%0.00%",
    ]
    widths = [users.nth(n).locator(".hours-bar").bounding_box()["width"] for n in (0, 1)]
    assert widths[1] / widths[0] == pytest.approx(0.3, abs=0.01)
    expect(page.locator(".totals")).to_contain_text("GPU hours2,497.0by 1,000 usersIdle GPU hours520.021%")
    expect(rows(page, "GPU hours by group").nth(1)).to_contain_text("No group300.0")
    check_accessible(page)

    for by in ("user", "group"):
        with page.expect_download() as started:
            page.get_by_role("button", name=f"Download CSV by {by}").press("Enter")
        period = ("--since", "2021-03-01", "--until", "2021-04-01", "--timezone", ZONE)
        printed = lab.ada.dibs("usage", *period, "--by", by, "--csv").stdout
        assert Path(started.value.path()).read_text() == printed and "\n'007," in printed
        assert started.value.suggested_filename == f"usage-by-{by}-from-2021-03-01-to-2021-03-31.csv"

    page.get_by_role("region", name="By user").get_by_role("button", name="Next").press("Enter")
    expect(users.first).to_contain_text("user009")
    page.get_by_label("Find").fill("USER99")
    expect(users).to_have_count(7)
    page.get_by_label("Find").fill("")
    expect(users).to_have_count(12)
    page.get_by_label("Show").select_option("idle")
    page.reload()
    expect(rows(page, "Idle GPU hours by user")).to_have_text(["bob270.052%90%", "ada250.048%25%"])


@pytest.mark.soak
def test_the_period_is_kept_in_the_address_and_never_guessed(lab, visit):
    page = visit(lab.ada, "usage", color_scheme="dark", **PHONE)
    first, last = page.get_by_label("First day"), page.get_by_label("Last day")
    expect(page.get_by_label("Period")).to_have_value("this-month")
    page.get_by_label("Period").select_option("last-month")
    expect(rows(page, "CPU hours by user").filter(has_text="carol")).to_contain_text("10.0")
    expect(first).to_have_value(str(last_month()))
    assert page.url.endswith("usage?period=last-month")

    last.fill("2021-02-28")
    expect(page.get_by_text("The last day is before the first.")).to_be_visible()
    first.fill("2021-02-28")
    expect(rows(page, "GPU hours by user")).to_have_text(["ada20.0100%0.00%"])
    assert page.url.endswith("usage?from=2021-02-28&to=2021-02-28")
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    page = visit(lab.ada, "usage?from=2021-02-28&to=2021-02-28")
    page.get_by_label("Last day").press("Backspace")
    page.get_by_label("Show").focus()
    expect(page.get_by_role("status")).to_contain_text("the period has not changed")
    expect(page.get_by_label("Last day")).to_have_value("2021-02-28")
    for address, fault in (
        ("from=2021-02-30", "“2021-02-30”, which is not a date"),
        ("period=soon", "no period called “soon”"),
        ("from=2099-01-01", "has not begun"),
    ):
        page.goto(f"{lab.url}/#/usage?{address}")
        expect(page.get_by_text(fault)).to_be_visible()
