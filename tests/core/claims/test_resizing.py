"""Changing the edges and the needs of a booking, before it opens and while it is open."""

from msgspec.structs import replace

from dibs.core import events
from dibs.model.resources import Needs, device_ids, parse_shape
from tests.support.fake_site import ms


def plan(site, name, end_in=None, **needs):
    booking = site.claims[name]
    wanted = replace(booking, end=site.now + ms(end_in) if end_in else booking.end)
    if needs:
        shape = parse_shape(Needs(**needs), replace(booking.shape, device=None))
        wanted = replace(wanted, shape=shape, grant=(), start=max(site.now, booking.start))
    return site.view.planner(site.now).find(wanted)


def resize(site, name, end_in=None, **needs):
    booking = plan(site, name, end_in, **needs).booking
    assert site.view.jobs_left_out(booking) == []
    site.apply(events.Book([booking]))
    return sorted(device_ids(site.claims[name].grant))


def test_a_booking_keeps_its_gpus_as_it_grows_and_shrinks(site):
    site.worker(cpu=8, gpus=4)
    site.book("b", "1h", "1h", device="2,3")
    assert resize(site, "b", cpu=4) == ["2", "3"]
    assert resize(site, "b", gpu=3) == ["0", "2", "3"]
    assert resize(site, "b", device="1") == ["1"]


def test_an_open_booking_gives_up_only_what_its_jobs_do_not_use(site):
    site.worker(cpu=8, gpus=3)
    site.book("b", "0s", "4h", cpu=4, gpu=3)
    site.submit("inside", inside="b", device=2)
    site.submit("other", user="bob", gpu=2)
    site.advance("1h")
    assert site.named(site.view.jobs_left_out(plan(site, "b", device=0).booking)) == ["inside"]
    assert resize(site, "b", gpu=1) == ["2"]
    assert site.running() == {"inside", "other"} and not site.told_to_stop()
    assert site.named(plan(site, "b", gpu=2).in_the_way) == ["other"]
    site.finish("other")
    site.submit("waits", inside="b", gpu=1)
    assert resize(site, "b", gpu=2) == ["0", "2"] and site.devices("waits") == ["0"]


def test_each_size_is_charged_for_its_own_time(site):
    site.worker(cpu=8, gpus=4)
    site.book("b", "0s", "4h", gpu=4)
    site.advance("1h")
    resize(site, "b", gpu=1)
    site.pass_time("4h")
    assert sum(dict(grant)["gpu"] * (end - start) for *_, grant, start, end in site.charges) == 7000 * ms(
        "1h"
    )


def test_a_shorter_booking_stops_its_jobs_at_the_new_end_even_on_a_drained_worker_over_quota(site):
    site.worker(cpu=2)
    site.book("b", "0s", "4h", cpu=2)
    site.submit("inside", inside="b", grace="1m")
    site.apply(events.Drain("w"))
    site.quota("ada", cpu=1)
    resize(site, "b", end_in="10m")
    site.advance("9m")
    assert site.told_to_stop() == {"inside"}


def test_an_open_booking_cannot_grow_onto_work_that_is_still_running(site):
    site.worker(cpu=2)
    site.book("b", "0s", "4h")
    site.submit("filler", user="bob", preemptible=True)
    assert plan(site, "b", cpu=2).booking is None


def test_growing_respects_quotas_and_earmarks_and_says_which(site):
    site.worker(cpu=4)
    site.quota("ada", cpu=3)
    site.submit("first", user="bob", cpu=2, time="1h")
    site.book("b", "1h", "1h")
    site.submit("urgent", user="bob", cpu=3, time="1h", priority=1)
    assert "ada's quota" in plan(site, "b", cpu=4).cause
    answer = plan(site, "b", cpu=2)
    assert answer.obstacle(site.view.name_holders) == "earmarked for job 3, which goes first"
