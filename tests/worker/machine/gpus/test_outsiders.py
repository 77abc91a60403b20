"""A process that uses a GPU outside dibs is named, with its account."""

import os
import shutil
import subprocess

import pytest

from dibs.model.protocol.worker_messages import GpuStatus, Outsider
from dibs.system.home import account_name
from dibs.worker.machine import linux
from dibs.worker.machine.gpus.driver import GpuProcess, GpuReading
from dibs.worker.machine.gpus.outsiders import Outsiders

GIB, HIDDEN, ME = 1 << 30, 2**22 + 1, os.getpid()


def status(*processes, watch=None, own=None, granted=False, unlisted=0):
    used = unlisted + sum(process.mem_bytes or 0 for process in processes)
    return (watch or Outsiders("ada")).status(
        "0", GpuReading(0, used, processes), 24 * GIB, own or {}, granted
    )


@pytest.mark.parametrize("granted", [False, True])
def test_a_process_of_the_workers_account_belongs_to_the_workers_owner(granted):
    assert status(GpuProcess(ME), granted=granted).outsiders == (
        Outsider(ME, linux.command_name(ME), account_name(), "ada"),
    )


def test_a_process_of_dibs_counts_only_on_a_gpu_that_is_not_its_own():
    assert status(GpuProcess(ME, 20 * GIB), own={ME: None}) == GpuStatus("0")
    stray = Outsider(ME, linux.command_name(ME), account_name(), None, (7, 0, 1))
    assert status(GpuProcess(ME), own={ME: (7, 0, 1)}).outsiders == (stray,)


def test_a_desktop_does_not_count_but_a_renderer_does():
    with subprocess.Popen([shutil.copy(shutil.which("cat"), "./Xorg")], stdin=subprocess.PIPE) as server:
        assert status(GpuProcess(server.pid, 13 * GIB), GpuProcess(ME, 4 * GIB, None, True)) == GpuStatus("0")
    assert status(GpuProcess(ME, 13 * GIB, None, True)).outsiders


def test_a_hidden_process_counts_once_it_lasts_and_unless_the_gpu_is_granted():
    watch, hidden = Outsiders("ada"), GpuProcess(HIDDEN, GIB)
    assert status(hidden, watch=watch).outsiders == (Outsider(HIDDEN),)
    assert status(hidden, watch=watch, granted=True, unlisted=9 * GIB) == GpuStatus("0")
    assert status(hidden, watch=watch, unlisted=9 * GIB) == GpuStatus("0")
    lasting = GpuStatus("0", outsiders=(Outsider(HIDDEN),), unlisted_use=True)
    assert status(hidden, watch=watch, unlisted=9 * GIB) == lasting
