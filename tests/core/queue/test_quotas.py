import pytest

from dibs.core import events
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.records import Quota


def test_a_quota_bounds_one_user_and_leaves_the_room_to_others(site):
    site.worker(cpu=4)
    site.quota("ada", cpu=2)
    site.submit("ada", tasks=5, user="ada")
    site.submit("bob", tasks=5, user="bob")
    assert site.running() == {"ada.0", "ada.1", "bob.0", "bob.1"}
    site.cancel("bob")
    site.finish("bob.0", "bob.1", "ada.0")
    assert site.running() == {"ada.1", "ada.2"}
    site.quota("ada")
    assert len(site.running()) == 4


def test_preemptible_jobs_are_exempt(site):
    site.worker(cpu=4)
    site.quota("ada", cpu=1)
    site.submit("spare", cpu=3, preemptible=True)
    site.submit("counted")
    assert site.running() == {"spare", "counted"}


def test_a_job_larger_than_the_quota_is_refused(site):
    site.worker(cpu=4, gpus=4)
    site.quota("ada", gpu=2)
    with pytest.raises(InvalidError, match="needs 3 GPUs, and ada's quota is 2 GPUs"):
        site.submit("a", gpu=3)


def test_a_range_and_a_share_by_memory_stop_at_the_quota(site):
    site.worker(cpu=16, gpus=2, gpu_mem="10GiB")
    site.quota("ada", cpu=8, gpu=1)
    site.submit("shares", tasks=3, gpu_mem="5GiB")
    assert site.running() == {"shares.0", "shares.1"}
    site.cancel("shares.2")
    site.submit("range", cpu="1..16")
    assert site.granted("range")["cpu"] == 6000


def test_a_users_small_jobs_cannot_keep_their_large_one_out_of_the_quota(site):
    site.worker(cpu=16)
    site.quota("ada", cpu=2)
    site.submit("running", tasks=2)
    site.submit("wide", cpu=2)
    site.submit("stream", tasks=100)
    site.finish("running.0")
    assert "kept for job 2" in site.why("stream").reasons[0]
    site.finish("running.1")
    assert site.running() == {"wide"}


def test_only_admins_go_above_priority_zero_unless_the_quota_says_so(site):
    site.worker(cpu=1)
    with pytest.raises(NotAllowedError, match="ada may not go above priority 0"):
        site.submit("a", priority=1, admin=False)
    site.quota("ada", max_priority=5)
    site.submit("a", priority=5, admin=False)
    with pytest.raises(NotAllowedError, match="priority 5"):
        site.update("a", priority=6, admin=False)


def test_only_admins_set_quotas(site):
    with pytest.raises(NotAllowedError):
        site.apply(events.SetQuota("ada", Quota(max_priority=9)))


@pytest.mark.parametrize(("quota", "owner"), [(4, "ada"), (4, "bob"), (100, "ada")])
def test_no_quota_is_kept_for_a_job_that_waits_on_a_service(site, quota, owner):
    site.worker(cpu=4)
    site.quota("ada", cpu=quota)
    site.submit("service", service=True, user=owner)
    site.submit("wide", cpu=4)
    site.submit("small")
    assert site.running() == {"service", "small"}


def test_all_cpus_counts_as_a_whole_worker(site):
    site.worker(cpu=4)
    site.quota("ada", cpu=2)
    with pytest.raises(InvalidError, match="needs 4 CPUs"):
        site.submit("all", cpu="all")
