"""The limits on lengths of time, and what a request that asks for nothing is given."""

import pytest

from dibs.model.errors import BusyError, NotAllowedError
from dibs.model.states import ClaimState, Kind
from tests.support.fake_site import FakeSite, ms, spec


def limited(**settings):
    site = FakeSite(time_limits=tuple((name, ms(value)) for name, value in settings.items()))
    site.worker(cpu=8, mem="32GiB")
    return site


def test_a_users_quota_overrides_their_groups_which_overrides_the_default_and_the_site():
    site = limited(max_time="1h")
    changes = [
        ("the site's max_time of 1h", lambda: site.quota(None, max_time="2h")),
        ("the default quota's max_time of 2h", lambda: site.group("vision", "ada", max_time="3h")),
        ("group vision's max_time of 3h", lambda: site.quota("ada", max_time="4h")),
        ("ada's max_time of 4h", lambda: site.quota("ada", max_time="5h")),
    ]
    for words, change in changes:
        with pytest.raises(NotAllowedError, match=f"--time: 5h is more than {words}"):
            site.submit("job", time="5h")
        change()
    site.submit("job", time="5h")
    assert site.running() == {"job"}


@pytest.mark.parametrize(("setting", "words"), [("max_grace", "max_grace"), ("max_time", "max_time")])
def test_a_long_grace_is_refused(setting, words):
    with pytest.raises(NotAllowedError, match=f"--grace: 300d is more than the site's {words} of 1m"):
        limited(**{setting: "1m"}).submit("job", time="1m", grace="300d")


def test_what_a_job_does_not_ask_for_is_fitted_to_the_limits():
    site = limited(max_time="1h", max_grace="2s")
    site.quota("ada", mem="16GiB")
    fitted, notes = site.view.within_limits(spec(service=True, grace="10s", cpu=2), False, False)
    assert (fitted.limit_ms, fitted.grace_ms, dict(fitted.shape.amounts)["mem"]) == (
        ms("1h"),
        2000,
        8 * 2**30,
    )
    assert notes[0] == "the job is restarted every 1h, which is the site's max_time" and "8GiB" in notes[1]
    site.lease("lease", cpu=4, mem="2GiB")
    inside, _ = site.view.within_limits(spec(claim=site.claims["lease"].id), False, False)
    assert dict(inside.shape.amounts)["mem"] == 2**29


def test_only_an_admin_extends_a_job_beyond_max_time():
    site = limited(max_time="1h")
    site.submit("job", time="1h")
    with pytest.raises(NotAllowedError, match="1h1m is more than the site's max_time"):
        site.update("job", more="1m", admin=False)
    site.update("job", time="3h")
    site.update("job", time="2h", admin=False)
    assert site.task_range("job").spec.limit_ms == ms("2h")


def test_a_lease_ends_at_max_time():
    site = limited(max_time="1h")
    site.lease("lease", ttl="5h")
    with pytest.raises(BusyError, match="must end in 1h, when it reaches the site's max_time"):
        site.renew("lease")
    site.pass_time("1h")
    assert site.claims["lease"].state is ClaimState.EXPIRED


def test_bookings_are_limited_in_length_and_lead_but_downtime_is_not():
    site = limited(max_booking_length="4h", max_booking_ahead="7d")
    assert site.check("1d", "5h").cause == "it would last 5h, and the site's max_booking_length is 4h"
    assert site.check("8d", "1h").cause == "it would start in 8d, and the site's max_booking_ahead is 7d"
    assert site.book("whole", "7d", "4h", cpu=8)
    assert "max_booking_ahead is 7d" in site.check("7d", "1h", asap=True).cause
    assert site.check("30d", "9h", kind=Kind.DOWNTIME).booking


@pytest.mark.parametrize("time", ["1h", None])
def test_no_booking_pushes_back_the_earmarked_start_of_a_higher_priority(time):
    site = limited()
    site.submit("running", cpu=4, time=time)
    site.submit("urgent", user="bob", cpu=8, time="2h", priority=1)
    assert "urgent" in site.named(site.check("10m", "36500d", cpu=4).in_the_way)
    assert site.check("10m", "36500d", cpu=4, priority=1).booking
    if time:
        assert site.check("10m", "50m", cpu=4).booking
        assert site.check("10m", "1d", cpu=8, asap=True).booking.start == site.now + ms("3h1m")


def test_a_lease_may_use_the_time_before_a_downtime_that_an_earmark_must_wait_out():
    site = limited()
    site.book("down", "2h", "1h", kind=Kind.DOWNTIME)
    site.submit("long", user="bob", cpu=8, time="5h")
    site.lease("lease", ttl="5m", cpu=8)
    site.release("lease")
    site.submit("endless")
    assert site.running() == {"endless"}
    site.pass_time("3h")
    assert site.running() == {"long"}


def test_why_suggests_only_a_priority_that_the_asker_may_have():
    site = limited()
    site.submit("polite", user="bob", cpu=8, preemptible=True)
    site.submit("first", user="cyd", cpu=8)
    site.submit("mine", cpu=8)
    assert not any("priority" in hint for hint in site.why("mine", admin=False).hints)
    site.quota("ada", max_priority=1)
    assert sum("priority" in hint for hint in site.why("mine", admin=False).hints) == 2
