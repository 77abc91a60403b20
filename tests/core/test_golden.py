"""Fails when any decision in a seeded workload changes.

After a change of policy, check that only the expected workloads differ, and copy their new digests here.
"""

import pytest

from tests.support.busy_site import WORKLOADS, BusySite

DIGESTS = {
    "users": "b0965fea442d",
    "limits": "94dd263572a0",
    "oldest-first": "76acf962ea90",
    "backlog": "9be117ec41c2",
    "quotas": "5a17cbae11d1",
    "groups": "2015e8360649",
    "preemption": "e7a1763aa99d",
    "guarantees": "383900893c34",
    "claims": "5cda628af597",
    "everything": "f873118e070f",
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_schedule_is_the_recorded_one(workload):
    assert BusySite(workload, seed=0).run(steps=160) == DIGESTS[workload]
