"""What counts as hours of use, and how a report's period is read."""

import csv
from contextlib import closing
from zoneinfo import ZoneInfo

import pytest

from dibs.model.errors import InvalidError
from dibs.model.records import Changes
from dibs.model.states import Reason
from dibs.model.text.parse_time import parse_past_moment
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import HOUR
from dibs.model.text.usage_csv import text_cell
from dibs.server.history import usage
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from dibs.store.tables.usage import UsageLedger
from tests.support.fake_site import START, FakeSite
from tests.support.live_site import until


def report(site, since_h=None, until_h=None, by="user"):
    """Returns the hours of a fake site, between two numbers of hours after its start."""
    with closing(open_database("db")) as database:
        (ledger := UsageLedger(database)).add(site.charges)
        site.charges.clear()
        since, end = (None if hours is None else START + hours * HOUR for hours in (since_h, until_h))
        return usage.hours(site.view, ledger, site.now, since, end, by)


def test_running_work_and_every_attempt_count_and_are_split_at_the_edges():
    site = FakeSite()
    site.worker(cpu=4, gpus=1)
    site.submit("retried", cpu=2, gpu=0.5, retries=1)
    site.submit("long", user="bob")
    site.pass_time("2h")
    site.finish("retried", reason=Reason.LOST)
    site.pass_time("1m")
    assert report(site, 1, 2) == {"ada": (2, 0.5), "bob": (1, 0)}
    site.pass_time("59m")
    running = report(site)
    assert running["bob"] == (3, 0) == usage.all_time_hours(site.view, site.now)["bob"]
    assert running["ada"] == pytest.approx((6, 1.5), abs=0.04)
    site.finish("retried", "long")
    site.pass_time("2h")
    assert report(site) == running and report(site, 4) == {}


def test_a_booking_counts_once_even_for_a_job_that_outlasts_it():
    site = FakeSite()
    site.worker(cpu=4)
    site.book("b", "1h", "2h", cpu=4)
    site.pass_time("1h")
    site.submit("filler", cpu=1)
    site.pass_time("1h")
    assert report(site) == {"ada": (4, 0)}
    site.pass_time("3h")
    assert site.started == ["filler"] and report(site) == {"ada": (10, 0)}
    site.finish("filler")
    assert (report(site, 1, 3), report(site, 3), report(site)) == tuple({"ada": (n, 0)} for n in (8, 2, 10))


def test_hours_that_only_an_account_has_count_for_all_time_and_for_no_group():
    site = FakeSite()
    site.core.shares["ada"].account.cpu_s = 5 * 3600
    site.charges.append(("ada", "vision", (("cpu", 1000),), START - 2 * HOUR, START))
    assert report(site, by="group") == {"": (3, 0), "vision": (2, 0)}
    assert (report(site), report(site, -9)) == ({"ada": (5, 0)}, {"ada": (2, 0)})


@pytest.mark.parametrize(
    ("given", "zone", "moment"),
    [
        ("2026-11-01", "Asia/Kathmandu", "2026-10-31T18:15"),
        ("2026-11", "America/New_York", "2026-11-01T04:00"),
        ("2026-09-06", "America/Santiago", "2026-09-06T04:00"),  # The clocks skip that midnight.
        ("2026-11-01T14:00Z", "Asia/Kolkata", "2026-11-01T14:00"),
        ("yesterday", "UTC", "2027-01-14T00:00"),
        ("9:00", "UTC", "2027-01-14T09:00"),
        ("mon 9:00", "UTC", "2027-01-11T09:00"),
        ("fri 9:00", "UTC", "2027-01-08T09:00"),
        ("1d12h", "UTC", "2027-01-13T20:00"),
        ("2 days ago", "UTC", "2027-01-13T08:00"),
    ],
)
def test_a_bound_is_in_the_past_and_in_the_callers_zone(given, zone, moment):
    assert rfc3339(parse_past_moment(given, START, ZoneInfo(zone))) == f"{moment}:00.000Z"


@pytest.mark.parametrize(
    "given", ["", "2026-13-01", "01/11/2026", "soon", "0001-01-01", "9999-12-31", "7", "99y"]
)
def test_a_bad_bound_is_refused(given):
    with pytest.raises(InvalidError):
        parse_past_moment(given, START, ZoneInfo("Asia/Kolkata"))


def test_a_name_stays_text_in_a_spreadsheet():
    for name in ("=1+1", "+1", "-1", "@SUM(A1)", " =1", "007", "1e5", "TRUE", "mar-1", "SEPT2"):
        assert text_cell(name) == f"'{name}"
    assert [text_cell(name) for name in ("ada", "marta", "")] == ["ada", "marta", ""]


def test_a_monthly_report_is_in_the_callers_zone_and_survives_a_prune(cold):
    cold.home.mkdir()
    midnight = parse_past_moment("2025-11-01", START, ZoneInfo("Asia/Kathmandu"))
    with closing(store := Store(open_database(str(cold.home / "dibs.db")))), store.transaction():
        run = (("cpu", 2000), ("gpu", 1000)), midnight - HOUR, midnight + 3 * HOUR
        store.write(Changes(charges=[("ada", "007", *run), ("bob", None, *run)]))
    month = ("usage", "--since", "2025-11-01", "--until", "2025-12-01", "--by", "group", "--csv")
    printed = cold.start("--cpu", "2").dibs(*month, env={"TZ": "Asia/Kathmandu"}).stdout
    assert list(csv.reader(printed.splitlines())) == [
        ["group", "cpu_hours", "gpu_hours", "idle_gpu_hours"],
        ["", "6.000000", "3.000000", "0.000000"],
        ["'007", "6.000000", "3.000000", "0.000000"],
    ]
    job = cold.sh("sleep 300")
    until(lambda: cold.json("usage")["users"][0]["cpu_hours"] > 0)
    job.cancel().wait()
    before = cold.json("usage", "--since", "1h")["rows"]
    assert len(before) == 1 and cold.json("prune") == {"count": 1}
    assert cold.json("usage", "--since", "1h")["rows"] == before
    assert "is not before --until" in cold.dibs("usage", "--since", "1h", "--until", "2h", status=2).stderr
