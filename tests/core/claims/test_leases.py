import pytest

from dibs.core.events import Detach, Joined, Left, Tick
from dibs.model.errors import BusyError, InvalidError, NotAllowedError
from dibs.model.protocol.worker_messages import Report
from tests.support.fake_site import ms


def workers(site, *cpus):
    for number, cpu in enumerate(cpus):
        site.worker(f"w{number}", cpu=cpu)


def test_offers_below_the_least_are_dropped_and_never_is_told_from_busy(site):
    workers(site, 2, 2.4)
    with pytest.raises(InvalidError, match="no worker can run"):
        site.lease("l", cpu="4..4.8")
    site.worker("large", cpu=4)
    site.submit("holder", cpu=4)
    assert site.offers(cpu="4..4.8") == []
    with pytest.raises(BusyError, match="busy"):
        site.lease("l", cpu="4..4.8")


def test_offers_that_cover_the_most_come_first_and_each_group_nearest_first(site):
    workers(site, 1.5, 2.2, 4, 1, 4, 2)
    offers = site.offers(cpu="1.8..2.4")
    assert [offer.capacity["cpu"] for offer in offers] == [4000, 4000, 2200, 2000]
    assert [dict(offer.grant)["cpu"] for offer in offers] == [2400, 2400, 2200, 2000]


def test_memory_counts_in_the_distance_and_idle_gpus_are_spared(site):
    site.worker("gpu", cpu=2, mem="8GiB", gpus=1)
    site.worker("roomy", cpu=2, mem="64GiB")
    site.worker("near", cpu=4, mem="8GiB")
    assert [offer.worker.name for offer in site.offers(cpu=2, mem="8GiB")] == ["near", "roomy", "gpu"]


def test_when_the_best_offer_is_gone_the_next_is_taken(site):
    workers(site, 2, 3, 4)
    site.lease("first", cpu=2)
    site.apply(Left("w1"))
    site.lease("second", cpu=2)
    assert [site.claims[name].worker for name in ("first", "second")] == ["w0", "w2"]


def test_fill_takes_what_would_be_left_unusable(site):
    site.worker(cpu=2, mem="8GiB")
    site.lease("l", cpu=2, mem="1GiB", fill=True)
    assert dict(site.claims["l"].grant)["mem"] == 8 << 30


@pytest.mark.parametrize("waits", [False, True])
def test_fill_leaves_the_memory_for_the_cpus_that_a_quota_keeps_from_the_lease(site, waits):
    site.worker(cpu=4, mem="8GiB")
    site.quota("ada", cpu=3)
    if waits:
        site.lease("earlier", cpu=3, ttl="1m", user="ada")
    site.lease("l", cpu=3, mem="1GiB", fill=True, wait=waits, ttl="1h", user="ada")
    site.advance("2m")
    assert dict(site.claims["l"].grant)["mem"] == 1 << 30


def test_jobs_share_the_lease_and_nobody_else_does(site):
    site.worker(cpu=2, gpus=2)
    site.lease("l", cpu=2, device=1)
    site.submit("outside")
    site.submit("inside", tasks=3, gpu=0.5, inside="l")
    assert site.running() == {"inside.0", "inside.1"} and site.devices("inside.0") == ["1"]
    with pytest.raises(InvalidError, match="does not fit in lease 1"):
        site.submit("large", cpu=3, inside="l")
    with pytest.raises(NotAllowedError):
        site.submit("bob's", user="bob", inside="l")


def test_expiry_collects_everything_and_the_room_returns_once_it_has_gone(site):
    site.worker(cpu=1)
    site.lease("l")
    site.submit("inside", tasks=2, inside="l", retries=3)
    site.submit("outside")
    site.advance("90s")
    site.renew("l")
    assert site.core.next_tick() == site.now + ms("2m")
    site.advance("2m")
    assert site.claims["l"].state == "expired" and site.running() == site.told_to_stop() == {"inside.0"}
    site.finish("inside.0")
    assert site.reason("inside.0") == site.reason("inside.1") == "expired" and site.running() == {"outside"}
    with pytest.raises(BusyError, match="has ended"):
        site.renew("l")


def test_an_ended_lease_frees_its_capacity_although_the_server_restarts_and_stalls_first(site):
    site.worker(cpu=1)
    site.lease("l")
    site.submit("inside", inside="l")
    site.release("l")
    machine = site.core.fleet.workers["w"].machine
    site.restart()
    site.apply(Tick(stalled_ms=1))
    site.apply(Joined(machine, Report(site.now, [(key, 0) for key in site.live])))
    site.submit("outside")
    site.finish("inside")
    assert site.running() == {"outside"}


def test_a_new_lease_cannot_jump_an_earmark_and_an_earmark_does_not_cut_a_lease(site):
    site.worker(cpu=2)
    site.lease("shell")
    site.submit("wide", cpu=2)
    site.advance("1m")
    with pytest.raises(BusyError, match="set aside for job 2"):
        site.lease("jumper")
    assert site.why("wide").estimated_start == site.now + ms("11h59m")
    assert "held by lease 1" in site.why("wide").reasons[0]


def test_a_waiting_lease_takes_its_turn_among_jobs(site):
    site.worker(cpu=1)
    site.submit("first", tasks=2)
    site.lease("l", wait=True)
    site.submit("later", mem=0, retries=1)
    site.finish("first.0")
    assert site.claims["l"].state == "waiting"
    site.finish("first.1")
    assert site.claims["l"].state == "active" and not site.running()
    site.release("l")
    assert site.running() == {"later"}


def test_a_lease_is_not_renewed_into_a_booking(site):
    site.worker(cpu=1)
    site.book("b", "3m", "1h", user="bob")
    assert site.offers()[0].until == site.now + ms("3m")
    site.lease("l")
    site.advance("90s")
    site.renew("l")
    with pytest.raises(BusyError, match="must end in 1m30s, when a booking needs its capacity"):
        site.renew("l")
    site.pass_time("90s")
    assert (site.claims["l"].state, site.claims["b"].state) == ("expired", "active")


def test_quotas_and_fair_share_count_leases(site):
    site.worker(cpu=4)
    site.quota("ada", cpu=2)
    site.lease("l", cpu=2, ttl="2h")
    site.submit("inside", cpu=2, inside="l")
    site.submit("outside")
    with pytest.raises(BusyError, match="quota"):
        site.lease("more")
    site.advance("1h")
    assert site.running() == {"inside"}
    assert site.core.shares["ada"].usage_ms(site.now) == pytest.approx(ms("30m"), rel=0.01)


def test_time_in_which_the_server_was_stalled_is_not_held_against_a_lease(site):
    site.worker(cpu=1)
    site.lease("l", ttl="10s")
    site.now += ms("1m")
    site.apply(Tick(stalled_ms=ms("55s")))
    assert site.claims["l"].state == "active" and site.core.next_tick() == site.now + ms("5s")


@pytest.mark.parametrize("ending", ["exit", "age"])
def test_a_detached_job_and_its_lease_need_no_client_and_end_together(site, ending):
    site.worker(cpu=1)
    site.lease("lease", ttl="10s")
    site.submit("shell", inside="lease", keepalive_ms=ms("10s"))
    site.submit("next", user="bob")
    site.apply(Detach(site.target("shell").job, site.claims["lease"].id))
    site.advance("11h")
    assert site.running() == {"shell"} and not site.told_to_stop()
    if ending == "age":
        site.advance("1h")
        assert site.told_to_stop() == {"shell"}
    site.finish("shell")
    assert site.running() == {"next"}
