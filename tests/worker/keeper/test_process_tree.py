"""A keeper measures a job's memory as often as the cost of measuring allows."""

import os
import time

import pytest

from dibs.model.protocol.worker_messages import Start
from dibs.system import clock
from dibs.worker.keeper.process_tree import ProcessTree
from dibs.worker.machine import linux


@pytest.mark.parametrize(("cpu_s", "pause_ms"), [(0.001, 50), (0.1, 4900)])
def test_only_the_work_of_a_sample_puts_off_the_next_and_not_a_wait_for_a_cpu(monkeypatch, cpu_s, pause_ms):
    clocks = {"steady": 0, "cpu": 0.0}

    def slow_walk(pid):
        clocks["steady"] += 100
        clocks["cpu"] += cpu_s
        return []

    monkeypatch.setattr(clock, "steady", lambda: clocks["steady"])
    monkeypatch.setattr(time, "process_time", lambda: clocks["cpu"])
    monkeypatch.setattr(linux, "descendants", slow_walk)
    monkeypatch.setattr(os, "wait4", lambda *_: (0, 0, None))
    tree = ProcessTree(Start((1, 0, 1), (("mem", 2**20),), ["true"], "/", b"{}", {}, 0, 0), 1, 0)
    clocks["steady"] = 600
    assert tree.advance() is None
    assert tree.due_at - clock.steady() == pause_ms
