"""A worker offers the CPUs, memory and GPUs that it may use."""

import os
from pathlib import Path

import pytest

from dibs.config.settings import Size
from dibs.worker.machine import probes

V1 = {
    "proc/cgroup": "4:cpu,cpuacct:/jobs/mine\n3:memory:/jobs/mine\n0::/\n",
    "proc/mountinfo": "1 0 0:1 / {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /jobs {0}/memory rw shared:1 - cgroup cgroup rw,memory\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/jobs/mine/cpu.cfs_quota_us": "200000\n",
    "cpu/jobs/mine/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/mine/memory.limit_in_bytes": "268435456\n",
}
V2 = {
    "proc/cgroup": "0::/jobs/mine\n",
    "proc/mountinfo": "1 0 0:1 / {0}/unified rw - cgroup2 cgroup2 rw\n",
    "unified/jobs/cpu.max": "200000 100000\n",
    "unified/jobs/memory.max": "max\n",
    "unified/jobs/mine/cpu.max": "max 100000\n",
    "unified/jobs/mine/memory.max": "268435456\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_worker_confined_by_a_cgroup_offers_what_it_may_use(files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content.format(tmp_path))
    total = dict(probes.total(Size(), ".", "proc"))
    assert (total["cpu"], total["mem"]) == (2000, 256 << 20)


def test_a_worker_confined_by_affinity_offers_what_it_may_use(cold):
    cold.start(preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}))
    assert cold.client.workers()[0]["total"]["cpu"] == 1
