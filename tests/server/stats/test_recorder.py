"""What the server makes of samples: freshness, idle time, leases, the ledger and pruning. Time is faked."""

from types import SimpleNamespace

import pytest

from dibs.model.protocol.samples import AttemptSample, CardSample, GpuSample, Samples
from dibs.server.history.usage import idle_gpu_hours
from dibs.server.stats.recorder import UseRecorder
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from dibs.system import clock
from tests.core.claims.test_resizing import resize
from tests.support.fake_site import FakeSite, ms


class RecordedSite(FakeSite):
    def __init__(self, store):
        super().__init__()
        self.store, self.write = store, lambda changes: None
        self.worker(cpu=8, gpus=2)
        self.restart_recorder()

    def restart_recorder(self):
        loop = SimpleNamespace(
            view=self.view, store=self.store, add_writer=lambda one: setattr(self, "write", one)
        )
        self.recorder = UseRecorder(loop)

    def apply(self, event):
        effects = super().apply(event)
        with self.store.transaction():
            self.write(effects.changes)
        return effects

    def sample(self, *attempts, cards=(), times=1, worker="w"):
        for _ in range(times):
            self.now += 2000
            self.recorder.receive(worker, Samples(0, list(attempts), list(cards)))

    def idle_s(self, since=None):
        found = idle_gpu_hours(
            self.store.usage, self.recorder.unwritten_idle_charges(), self.now, since, None, "user"
        )
        return {user: round(3600 * hours) for user, hours in found.items()}


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = RecordedSite(Store(open_database(str(tmp_path / "store.db"))))
    for name in ("now", "steady"):
        monkeypatch.setattr(clock, name, lambda: site.now)
    yield site
    site.store.close()


def gpu(one, idle_for):
    return GpuSample(one, 0.0, 0, idle_for and ms(idle_for))


def test_idle_time_counts_only_while_the_server_hears_of_all_the_gpus(site):
    site.submit("job", gpu=2)
    key = site.attempt("job").key
    idle = AttemptSample(key, gpus=(gpu("0", "9h"), gpu("1", "8h")))
    site.sample(idle, times=11)
    assert site.recorder.idle_for(1) == [("w", key, 20_000)]
    site.now += 5001
    assert not site.recorder.idle_for(1) and not site.recorder.fresh(key)
    site.now += 60_000
    site.sample(idle, times=2)
    assert site.recorder.idle_for(1) == [("w", key, 2000)]
    for gpus in ((gpu("0", "9h"),), (gpu("0", "9h"), gpu("1", None)), (gpu("0", "9h"), gpu("1", "0s"))):
        site.sample(AttemptSample(key, gpus=gpus))
        assert not site.recorder.idle_for(1)
    site.restart_recorder()
    site.sample(idle)
    assert not site.recorder.idle_for(1)


def test_a_worker_cannot_report_on_the_attempts_of_another(site):
    site.submit("job")
    site.worker("other", cpu=1)
    site.sample(AttemptSample(key := site.attempt("job").key, 1.0), worker="other")
    assert not site.recorder.fresh(key)


def test_each_idle_gpu_is_charged_and_the_history_goes_with_the_job(site):
    site.submit("job", gpu=2)
    key, began = site.attempt("job").key, site.now
    site.sample(AttemptSample(key, 1.0, 7, (gpu("0", "0s"), gpu("1", "1h"))), times=11)
    assert site.idle_s() == {"ada": 20}
    site.finish("job")
    assert site.idle_s() == site.idle_s(began) == {"ada": 20} and not list(
        site.recorder.unwritten_idle_charges()
    )
    site.restart_recorder()
    assert [point.mem_bytes for point in site.recorder.history(key).points] == [7] * 11
    with site.store.transaction():
        site.store.pruning.delete([key[0]])
    assert site.recorder.history(key) is None and site.idle_s() == {"ada": 20}


def test_a_lease_uses_what_its_jobs_use_and_is_charged_for_them(site):
    site.lease("half", ttl="1h", gpu=0.5, cpu=4)
    site.submit("a", inside="half", gpu=0.25)
    site.submit("b", inside="half")
    lease = (site.claims["half"].id, 0, 0)
    jobs = (
        AttemptSample(site.attempt("a").key, 0.5, 10, (GpuSample("0", 0.0, 64, ms("1h")),)),
        AttemptSample(site.attempt("b").key, 1.0, 20),
    )
    neighbour_works = GpuSample("0", 0.9, 999, 0)
    site.sample(*jobs, cards=[CardSample(neighbour_works, ms("1h"))], times=5)
    assert site.recorder.fresh(lease).latest == AttemptSample(
        lease, 1.5, 30, (GpuSample("0", 0.0, 64, 8000),)
    )
    assert site.idle_s() == {"ada": 4}
    site.sample(*jobs, cards=[CardSample(neighbour_works, 0)])
    assert site.recorder.fresh(lease).idle_ms == 0
    site.sample(jobs[1], cards=[CardSample(neighbour_works, ms("1h"))])
    assert site.recorder.fresh(lease).idle_ms is None


def test_a_booking_that_grows_is_charged_for_the_gpus_that_it_has(site):
    booking = site.book("b", "0s", "1h", gpu=1)
    cards = [CardSample(gpu(one, "1h"), ms("1h")) for one in "01"]
    site.sample(cards=cards, times=6)
    assert resize(site, "b", gpu=2) == ["0", "1"]
    site.sample(cards=cards, times=5)
    assert site.idle_s() == {"ada": 10 + 20}
    assert sorted(site.recorder.history((booking.id, 0, 0)).gpu_ids) == ["0", "1"]
