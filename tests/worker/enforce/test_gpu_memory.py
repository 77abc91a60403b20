"""Only an attempt's own memory counts against its share of a GPU."""

import os
import shutil
import subprocess

from dibs.model.resources import Device
from dibs.worker.enforce.gpu_memory import over_their_share
from dibs.worker.machine.gpus.driver import GpuProcess, GpuReading

GIB, KEY = 1 << 30, (1, 0, 1)


def test_an_attempt_is_not_stopped_for_an_mps_server_that_it_has_started():
    def stopped(pid):
        gpu, readings = Device("0", 24 * GIB), {"0": GpuReading(processes=(GpuProcess(pid, 9 * GIB),))}
        orders = over_their_share([gpu], readings, {KEY: ((gpu.resource, 4 * GIB),)}, {os.getpid(): KEY})
        return [order.key for order in orders]

    program = shutil.copy(shutil.which("cat"), "./nvidia-cuda-mps-server")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as server:
        assert (stopped(os.getpid()), stopped(server.pid)) == ([KEY], [])
