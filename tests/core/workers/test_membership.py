import pytest

from dibs.core import events
from dibs.model.errors import NotFoundError
from tests.support.fake_site import ms


def test_a_lost_workers_jobs_run_elsewhere_and_keep_their_place(site):
    site.worker("a", cpu=1)
    site.worker("b", cpu=1)
    for name in ("first", "second", "third"):
        site.submit(name)
        site.advance("1s")
    site.lose("a")
    site.finish("second")
    assert site.where() == {"first": "b"}
    assert site.attempts[1, 0, 1].outcome.reason == "lost"


def test_a_job_fails_once_its_lost_retries_are_spent(site):
    site.worker("a", cpu=1)
    site.worker("b", cpu=1)
    site.submit("job", lost_retries=1)
    site.lose("a")
    site.lose("b")
    assert site.reason("job") == "lost"
    assert [attempt.worker for attempt in site.attempts.values()] == ["a", "b"]


def test_windowed_tasks_of_a_lost_worker_cost_no_retry(site):
    site.worker(cpu=1)
    site.submit("job", tasks=50, lost_retries=0)
    while not site.windowed:
        site.finish(*site.running())
    windowed = list(site.windowed)
    site.lose("w")
    assert {site.attempts[key].outcome.reason for key in windowed} == {"lost"}
    assert site.jobs["job"].failed == 1


def test_a_drained_worker_keeps_its_jobs_and_takes_no_more(site):
    site.worker(cpu=2)
    site.submit("old")
    site.apply(events.Drain("w"))
    site.submit("new")
    assert site.running() == {"old"} and not site.told_to_stop()
    assert "it is drained" in site.why("new").reasons[0]
    site.apply(events.Drain("w", drained=False))
    assert site.running() == {"old", "new"}


def test_a_drained_worker_keeps_its_bookings_and_stays_drained_when_it_rejoins(site):
    site.worker(cpu=2)
    site.book("mine", "1h", "1h")
    site.apply(events.Drain("w"))
    site.worker(cpu=2)
    assert site.check("3h", "1h").booking is None
    site.submit("job", inside="mine")
    site.pass_time("61m")
    assert site.running() == {"job"}


@pytest.mark.parametrize("workers", [2, 40])
def test_a_removed_worker_is_forgotten_and_its_job_requeued_at_no_cost(site, workers):
    for number in range(workers):
        site.worker(f"w{number}", cpu=1)
    site.submit("job", lost_retries=0)
    site.lose("w0", events.Remove)
    assert site.where() == {"job": "w1"} and site.core.fleet.total["cpu"] == 1000 * (workers - 1)
    with pytest.raises(NotFoundError, match="no worker 'w0'"):
        site.apply(events.Drain("w0"))


def test_a_task_turned_away_costs_no_attempt_and_the_worker_rests_longer_each_time(site):
    site.worker(cpu=1)
    site.submit("job", lost_retries=0)
    for rest in ("1s", "2s", "4s"):
        site.turn_away("job", refused=[(1, 0, 1)])
        assert not site.running() and site.core.next_tick() == site.now + ms(rest)
        site.advance(rest)
    assert site.attempt("job").number == 1


def test_a_booking_on_a_lost_worker_is_moved_and_its_owner_told(site):
    site.worker("a", cpu=2)
    site.worker("b", cpu=2)
    start = site.book("mine", "1h", "1h", cpu=2).start
    site.lose("a")
    assert (site.claims["mine"].worker, site.claims["mine"].start) == ("b", start)
    assert site.notices == [("ada", "booking 1: a is lost, so it was moved to b")]


def test_an_open_booking_moves_with_its_jobs(site):
    site.worker("a", cpu=2)
    site.worker("b", cpu=2)
    end = site.book("mine", "0s", "1h", cpu=2).end
    site.submit("job", inside="mine")
    site.advance("10m")
    site.lose("a")
    assert (site.where(), site.claims["mine"].end) == ({"job": "b"}, end)


def test_a_booking_with_nowhere_to_go_waits_for_a_worker(site):
    site.worker("a", cpu=2)
    site.book("mine", "1h", "1h", cpu=2)
    site.lose("a")
    assert "no other worker has capacity" in site.notices[0][1]
    site.pass_time("70m")
    assert site.claims["mine"].state == "confirmed"
    site.worker("b", cpu=2)
    assert (site.claims["mine"].state, site.claims["mine"].worker) == ("active", "b")


def test_a_lease_on_a_lost_worker_ends_with_its_jobs(site):
    site.worker(cpu=2)
    site.lease("mine")
    site.submit("job", inside="mine")
    site.lose("w")
    assert (site.claims["mine"].state, site.reason("job")) == ("expired", "expired")


def test_each_worker_runs_once_on_every_worker_that_matches(site):
    for name in "abc":
        site.worker(name, cpu=2, labels={"k": "1"} if name != "b" else {})
    site.submit("job", each_worker=True, require=["k"])
    site.worker("d", cpu=2, labels={"k": "1"})
    assert site.where() == {"job.0": "a", "job.1": "c"}
    site.lose("c")
    site.finish("job.0")
    assert (site.state("job"), site.reason("job.1")) == ("failed", "lost")


def test_a_service_on_each_worker_follows_the_fleet_until_it_is_cancelled(site):
    site.submit("agent", each_worker=True, service=True, wait_for_worker=True)
    site.worker("a", cpu=1)
    site.worker("b", cpu=1)
    assert sorted(site.where().values()) == ["a", "b"]
    site.lose("a", events.Remove)
    site.lose("b", events.Remove)
    site.worker("c", cpu=1)
    assert list(site.where().values()) == ["c"]
    site.cancel("agent")
    site.worker("d", cpu=1)
    site.finish(*site.running())
    assert site.state("agent") == "cancelled"


def test_a_job_whose_client_is_silent_is_cancelled_but_not_for_an_outage(site):
    site.worker(cpu=2)
    site.submit("run", keepalive_ms=ms("60s"))
    site.submit("submitted")
    site.pass_time("50s")
    site.apply(events.KeepAlive([site.target("run")]))
    site.now += ms("1h")
    site.apply(events.Tick(ms("1h"), outage=True))
    site.pass_time("59s")
    assert not site.told_to_stop()
    site.advance("1s")
    assert site.told_to_stop() == {"run"}


def test_a_booking_leaves_a_worker_that_no_longer_has_its_label(site):
    site.worker("a", cpu=1, labels={"k": "1"})
    site.worker("b", cpu=1, labels={"k": "1"})
    site.book("mine", "1h", "1h", require=["k=1"])
    site.worker("a", cpu=1, labels={"k": "2"})
    assert site.claims["mine"].worker == "b"
