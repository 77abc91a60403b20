"""Which CPUs an attempt is pinned to."""

import os
import random
from collections import Counter

import pytest

from dibs.worker.enforce.cpus import Cpu, CpuChooser, usable_cpus

TWO_SOCKETS = [Cpu(n, core=n % 8, node=n % 8 // 4) for n in range(16)]
"""Two nodes of four cores. CPU N and CPU N + 8 are the threads of one core."""
PLAIN = [Cpu(n, n) for n in range(4)]


def pinned(cpus, offered, *grants, near=()):
    chooser, taken = CpuChooser(cpus, offered * 1000), []
    for grant in grants:
        taken.append(chooser.choose(round(grant * 1000), near, taken))
    return [set(one.cpus) for one in taken]


def test_a_job_takes_whole_cores_of_one_node_and_the_next_takes_the_other_node():
    assert pinned(TWO_SOCKETS, 16, 4, 4, 8) == [{0, 8, 1, 9}, {4, 12, 5, 13}, {2, 10, 3, 11, 6, 14, 7, 15}]


def test_single_jobs_share_a_core_only_once_every_core_is_busy():
    assert set.union(*pinned(TWO_SOCKETS, 16, *[1] * 8)) == set(range(8))


def test_a_worker_that_offers_only_its_cores_gives_each_cpu_a_core():
    assert pinned(TWO_SOCKETS, 8, 4, 4) == [{0, 1, 2, 3}, {4, 5, 6, 7}]


def test_cpus_near_the_gpu_come_first_but_are_not_shared_while_others_are_free():
    near = {cpu.id for cpu in TWO_SOCKETS if cpu.node == 1}
    first, second = pinned(TWO_SOCKETS, 16, 6, 4, near=near)
    assert first < near < first | second and not first & second


def test_fractions_share_a_cpu_and_leave_the_others_whole():
    assert pinned(PLAIN, 4, 0.5, 1.25, 0.25, 2) == [{0}, {0, 1}, {0}, {2, 3}]


def test_a_worker_that_offers_more_than_it_has_shares_its_cpus_evenly():
    for grant in (0.25, 1, 2):
        uses = Counter(cpu for cpus in pinned(PLAIN, 16, *[grant] * 8) for cpu in cpus)
        assert len(uses) == 4 and len(set(uses.values())) == 1
    assert pinned(PLAIN, 16, 6, 4.5) == [{0, 1, 2, 3}] * 2


@pytest.mark.parametrize("seed", range(5))
def test_whole_grants_never_overlap_as_jobs_come_and_go(seed):
    dice, chooser, taken = random.Random(seed), CpuChooser(TWO_SOCKETS, 16_000), []
    for _ in range(200):
        amount = 1000 * dice.randint(1, 8)
        while amount + sum(one.amount for one in taken) > 16_000:
            taken.pop(dice.randrange(len(taken)))
        taken.append(chooser.choose(amount, range(dice.randint(0, 8)), taken))
        assert 1000 * len({cpu for one in taken for cpu in one.cpus}) == sum(one.amount for one in taken)


def test_cores_and_nodes_are_read_from_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3, 12, 20})
    for cpu, siblings, node in ((3, "2-3\n", 0), (12, "4,12\n", 1)):
        (tmp_path / f"cpu{cpu}/node{node}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)
    assert usable_cpus(str(tmp_path)) == [Cpu(3, 2, 0), Cpu(12, 4, 1), Cpu(20, 20, 0)]
