"""A scheduler for new settings takes over the jobs of the old one, and must equal one that loads them."""

import pytest
from msgspec.structs import replace

from dibs.core import events, invariants
from dibs.core.scheduler import Scheduler
from dibs.model.policy import POLICIES
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import Snapshot
from dibs.model.states import ENDED, State
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.core.claims.test_properties import PoolStorm
from tests.core.test_properties import StagedStorm, Storm, facts
from tests.support.fake_site import FakeSite, ms
from tests.support.tiers import by_tier


def lanes(core):
    queues = {"ordinary": core.queue, "unprepared": core.tasks.unprepared, **core.tasks.claim_queues}
    parked = core.tasks.parked()
    found = {(one.job, one.end, one.spec) for one in parked}
    for name, queue in queues.items():
        for lane in queue.lanes.values():
            assert lane.spec.lease or queues[name] is core.tasks.queue_of(lane.spec)
            found |= {(one.job, one.end, one.spec) for one in lane}
    return found


def rejoin(site):
    """What the site's own books hold is replaced by what was loaded, and every worker reports that."""
    core = site.core
    site.claims |= {site.names[claim.id]: claim for claim in core.claims.live.values()}
    runs = {run.key: run for run in (*core.runs.by_range.values(), *core.runs.ready.values())}
    for books in (site.live, site.windowed, site.staged):
        books |= {key: runs[key].attempt for key in books}
    for worker in core.fleet.workers.values():
        site.recalled.discard(worker.name)
        running = [(key, 0) for key, attempt in site.live.items() if attempt.worker == worker.name]
        report = Report(site.now, running, lined_up=list(worker.window))
        for key, run in worker.staged.items():
            (report.preparing if run.task_range.state is State.PREPARING else report.prepared).append(key)
        site.apply(events.Joined(worker.machine, report))


@pytest.mark.parametrize("storm", [Storm, StagedStorm, PoolStorm])
@pytest.mark.parametrize("seed", range(by_tier(check=2, test=3, soak=60)))
def test_taking_over_equals_loading_and_everything_drains(storm, seed, tmp_path):
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        site = storm(seed, store)
        for step in range(1, 121):
            site.claim_step() if storm is PoolStorm and step % 2 else site.step()
            if step % 30 == 0:
                site.policy = replace(site.rng.choice(list(POLICIES.values())), pools=site.policy.pools)
                loaded = Scheduler(site.now, site.policy, site.bound, store.load())
                site.core = Scheduler(site.now, site.policy, site.bound, store.load(False), site.core)
                invariants.check(site.core)
                assert facts(site.core) == facts(loaded) and lanes(site.core) == lanes(loaded)
                rejoin(site)
        for name in list(site.claims):
            site.release(name)
        site.drain()
        assert all(site.state(name) in ENDED for name in site.jobs)
    store.close()


def change_settings(site, **settings):
    machines = [worker.machine for worker in site.core.fleet.workers.values()]
    snapshot = Snapshot(attempts=list(site.live.values()), machines=machines)
    site.core = Scheduler(site.now, replace(site.policy, **settings), site.bound, snapshot, site.core)
    rejoin(site)


def test_a_job_that_asks_for_a_place_runs_after_the_limit_of_its_kind_has_gone():
    site = FakeSite(kind_caps=(("kind:seal", 1),))
    site.worker(cpu=4)
    site.submit("sealing", tasks=3, kind="seal", capped=True)
    change_settings(site, kind_caps=())
    assert len(site.running()) == 3


def test_a_service_on_each_worker_still_spreads():
    site = FakeSite()
    site.worker("a", cpu=1)
    site.submit("agent", each_worker=True, service=True)
    change_settings(site, earmarks=2)
    site.worker("b", cpu=1)
    assert sorted(site.where().values()) == ["a", "b"]


def test_a_clients_silence_goes_on_counting():
    site = FakeSite()
    site.submit("attached", keepalive_ms=ms("1m"), wait_for_worker=True)
    site.advance("40s")
    change_settings(site, earmarks=2)
    site.advance("30s")
    assert site.state("attached") is State.CANCELLED
