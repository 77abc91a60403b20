"""Whole GPUs that are chosen by their memory or by their ids, on workers whose cards differ."""

import pytest

from dibs.model.errors import InvalidError
from dibs.model.resources import Device, Needs, device_ids, parse_shape, written

MIXED = ["81559MiB", "11GiB", "23028MiB", None]


@pytest.mark.parametrize(
    ("reported_mib", "sold_gib"),
    [(24576, 24), (24564, 24), (23028, 24), (15109, 16), (46068, 48), (81559, 80), (11264, 11), (9728, 10)],
)
def test_a_card_counts_with_the_size_that_it_is_sold_with(reported_mib, sold_gib):
    assert Device("0", reported_mib << 20).nominal_bytes == sold_gib << 30


def test_a_job_gets_the_smallest_whole_gpu_that_is_large_enough(site):
    site.worker(cpu=8, gpu_mem=MIXED)
    site.submit("small", gpu=1, gpu_mem="24GiB")
    site.submit("large", gpu=1, gpu_mem="24GiB")
    site.submit("third", gpu=1, gpu_mem="24GiB")
    site.submit("any", gpu=1)
    assert [site.devices(name) for name in ("small", "large", "any")] == [["2"], ["0"], ["1"]]
    assert site.granted("small")["gpu"] == 1000
    why = site.why("third")
    assert "It needs 1 GPU of at least 24GiB, and w has too few such GPUs free" in why.reasons[0]
    assert why.blocked_by == ["small", "large"]


def nvlink_pairs(one, other):
    """NVLink joins 0 with 2, 1 with 3, and so on. Each processor has four GPUs."""
    return 1 if one ^ other == 2 else 80 if one // 4 == other // 4 else 100


def test_several_gpus_are_a_linked_set_and_single_gpus_leave_such_sets_whole(site):
    site.worker(cpu=8, gpus=8, distance=nvlink_pairs)
    site.submit("named", device=4)
    for name, gpus in (("one", 1), ("pair", 2), ("other pair", 2)):
        site.submit(name, gpu=gpus)
    assert [site.devices(name) for name in ("one", "pair", "other pair")] == [["6"], ["5", "7"], ["0", "2"]]
    site.finish("one", "pair", "other pair")
    site.submit("four", gpu=4)
    site.submit("rest", gpu=3)
    assert [site.devices(name) for name in ("four", "rest")] == [["0", "1", "2", "3"], ["5", "6", "7"]]


def test_the_smallest_gpus_that_are_large_enough_come_before_links(site):
    site.worker(cpu=8, gpu_mem=["24GiB", "24GiB", "80GiB", "80GiB"], distance=nvlink_pairs)
    site.submit("job", gpu=2, gpu_mem="24GiB")
    assert site.devices("job") == ["0", "1"]


def test_an_earmark_sets_aside_the_large_gpus_and_leaves_the_others(site):
    site.worker(cpu=8, gpu_mem=MIXED)
    site.submit("first", device=0, time="1h")
    site.submit("wide", gpu=2, gpu_mem="24GiB")
    site.submit("long", tasks=3, gpu=1, time="9h")
    assert {site.devices(name)[0] for name in site.running() - {"first"}} == {"1", "3"}
    site.finish("first")
    assert sorted(site.devices("wide")) == ["0", "2"]


def test_leases_bookings_and_offers_take_large_enough_gpus(site):
    site.worker(cpu=8, gpu_mem=MIXED)
    assert [device_ids(one.grant) for one in site.offers(gpu=1, gpu_mem="40GiB")] == [["0"]]
    site.lease("lease", gpu=1, gpu_mem="20GiB")
    assert device_ids(site.book("booking", "0s", "1h", gpu=1, gpu_mem="20GiB").grant) == ["0"]
    assert not site.offers(gpu=1, gpu_mem="20GiB") and not site.book("no", "0s", "1h", gpu=1, gpu_mem="20GiB")
    site.submit("inside", inside="booking", gpu=1, gpu_mem="80GiB")
    assert site.devices("inside") == ["0"]


def test_several_gpus_can_be_named(site):
    site.worker(cpu=8, gpus=4)
    assert device_ids(site.book("booking", "1h", "1h", device="2, 3").grant) == ["2", "3"]
    assert site.named(site.check("1h", "1h", device="1,2").in_the_way) == ["booking"]
    site.submit("either", tasks=3, device="0,1", gpu=1)
    assert site.running() == {"either.0", "either.1"}


@pytest.mark.parametrize(
    ("needs", "cause"),
    [
        ({"gpu": 1, "gpu_mem": "81GiB"}, r"the largest GPU has 80GiB \(w\)"),
        ({"gpu": 3, "gpu_mem": "24GiB"}, "3 GPUs of at least 24GiB, and the most on one worker is 2"),
        ({"gpu": 1, "gpu_mem": "12GiB", "device": 1}, "that --device names has 11GiB"),
        ({"gpu": 0.5, "gpu_mem": "1GiB"}, "goes with a whole number of GPUs"),
        ({"device": "1,7"}, "there is no GPU '7'"),
        ({"device": "1,1"}, "a repeated id"),
        ({"device": "0,1", "gpu": 3}, "names 2 GPUs, so --gpu cannot be more than 2"),
    ],
)
def test_a_refusal_names_what_no_gpu_has(site, needs, cause):
    site.worker(cpu=8, gpu_mem=MIXED)
    with pytest.raises(InvalidError, match=cause):
        site.submit("job", **needs)


def test_a_change_of_needs_keeps_whole_gpus_whole():
    whole = parse_shape(Needs(gpu=1, gpu_mem="24GiB"))
    assert parse_shape(written(whole)) == whole
    assert parse_shape(Needs(gpu_mem="40GiB"), whole) == parse_shape(Needs(gpu=1, gpu_mem="40GiB"))
    assert parse_shape(Needs(gpu=2), whole) == parse_shape(Needs(gpu=2, gpu_mem="24GiB"))
    assert parse_shape(Needs(gpu=0), whole) == parse_shape(Needs())
    assert parse_shape(Needs(gpu=1), parse_shape(Needs(gpu_mem="4GiB"))) == parse_shape(Needs(gpu=1))
