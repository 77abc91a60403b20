"""`--deadline`: a task does not start unless it can end in time."""

import pytest

from dibs.core.scheduler import Scheduler
from dibs.model.errors import InvalidError
from dibs.model.states import Reason
from tests.support.fake_site import ms


@pytest.fixture
def busy(site):
    site.worker(cpu=1)
    site.submit("first")
    return site


def test_a_task_may_start_until_its_limit_would_reach_past_the_deadline(busy):
    busy.submit("job", tasks=2, time="1h", end_by=busy.now + ms("3h"))
    assert busy.why("job").reasons[-1] == "It fails unless it starts within 2h, because of its --deadline."
    busy.advance("2h")
    busy.finish("first")
    busy.pass_time("1s")
    assert busy.running() == {"job.0"} and busy.reason("job.1") == "deadline"


@pytest.mark.parametrize("waits", ["queued", "held", "dependency", "split"])
def test_it_fails_on_time_whatever_it_waits_for(busy, waits):
    busy.submit("job", tasks=3, end_by=(end := busy.now + ms("1h")), after="first" * (waits == "dependency"))
    busy.submit("next", after_failure="job", priority=-1)
    if waits in ("held", "split"):
        busy.hold("job" if waits == "held" else "job.1")
    busy.pass_time("2h")
    assert busy.jobs["job"].failed == 3 and busy.jobs["job"].ended_at == end + 1
    assert busy.state("next") == "queued"


def test_a_running_task_is_left_alone_but_not_retried_too_late(site):
    site.worker(cpu=1)
    site.submit("job", retries=3, end_by=site.now + ms("1h"))
    site.pass_time("2h")
    assert site.running() == {"job"} and not site.told_to_stop()
    site.finish("job", reason=Reason.EXIT)
    assert site.started == ["job"] and site.reason("job") == "deadline"


def test_a_task_that_prepares_past_its_last_start_does_not_start(site):
    site.worker(cpu=1)
    site.submit("job", prepares=True, end_by=site.now + ms("1m"))
    site.pass_time("2m")
    site.prepare("job")
    assert not site.started and site.reason("job") == "deadline" and not site.staged


def test_the_last_start_follows_a_new_time_limit(busy):
    for name, time in (("longer", "150m"), ("shorter", "10m")):
        busy.submit(name, time="1h", end_by=busy.now + ms("3h"))
        busy.update(name, time=time)
    busy.pass_time("31m")
    assert (busy.state("longer"), busy.state("shorter")) == ("failed", "queued")
    busy.pass_time("2h")
    assert busy.state("shorter") == "queued"


@pytest.mark.parametrize("step", ["1h", "-1h"])
def test_the_deadline_outlasts_a_restart_and_stays_when_the_clock_is_set(site, step):
    site.submit("job", time="1h", end_by=(end := site.now + ms("3h")), wait_for_worker=True)
    snapshot, step_ms = site.snapshot(), ms("1h") * (1 if step == "1h" else -1)
    site.now += step_ms
    Scheduler.after_clock_step(snapshot, step_ms, site.now)
    site.core = Scheduler(site.now, site.policy, site.bound, snapshot)
    site.pass_time("4h")
    assert site.jobs["job"].ended_at == end - ms("1h") + 1 and site.reason("job") == "deadline"


def test_a_deadline_that_cannot_be_met_is_refused(busy):
    with pytest.raises(
        InvalidError, match="it comes 1h after the job's earliest start, and the time limit is 2h"
    ):
        busy.submit("job", time="2h", end_by=busy.now + ms("1h"))
    with pytest.raises(InvalidError, match="before the job could start"):
        busy.submit("job", start_at=busy.now + ms("2h"), end_by=busy.now + ms("1h"))
