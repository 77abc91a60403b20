"""Measures the machine's capacity, labels and free disk space."""

import os
import shutil
from collections.abc import Sequence

import psutil

from dibs.config.settings import Size
from dibs.model.labels import APPTAINER, CONTAINER
from dibs.model.resources import CPU, DISK, MEM, Amounts, Device
from dibs.model.text.units import WHOLE, format_size
from dibs.worker.machine import linux

_LEAST_FREE_BYTES = 16 * 2**20


def total(size: Size, folder: str, proc: str = "/proc/self") -> Amounts:
    """Returns the capacity that this process may use. Declared amounts replace the measured ones."""
    cpu_limit, mem_limit = linux.cgroup_limits(proc)
    cpus, mem_bytes = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    found = {
        CPU: round(min(cpus, cpu_limit or cpus) * WHOLE),
        MEM: min(mem_bytes, mem_limit or mem_bytes),
        DISK: shutil.disk_usage(folder).free,
    }
    return tuple((found | size.amounts).items())


def swap_bytes(size: Size) -> int:
    return psutil.swap_memory().total if size.swap_bytes is None else size.swap_bytes


def labels(devices: Sequence[Device], engine: str | None, apptainer: str | None) -> dict[str, str]:
    """Returns the labels that describe the machine, such as `arch` and `gpu_model`.

    If its GPUs differ, there is no `gpu_model` and `gpu_mem` is the smallest, because a job may get any of
    them. A GPU of which nothing is known, such as one that is lost, does not count.
    """
    devices = [device for device in devices if device.model or device.mem_bytes]
    found = {"arch": os.uname().machine, "os": os.uname().sysname.lower()}
    if engine:
        found[CONTAINER] = os.path.basename(engine)
    if apptainer:
        found[APPTAINER] = "true"
    if len(models := {device.model for device in devices}) == 1 and (model := models.pop()):
        found["gpu_model"] = model
    if mem_bytes := min((device.mem_bytes or 0 for device in devices), default=0):
        # Drivers keep a little back, so an 80 GiB card reports 79.6.
        found["gpu_mem"] = f"{-(-mem_bytes // 2**30)}GiB"
    return found


def disk_trouble(folder: str) -> str | None:
    """Returns the reason why no job should start with its output going to this folder, if there is one."""
    try:
        free_bytes = shutil.disk_usage(folder).free
    except OSError as error:
        return f"it cannot reach its disk: {error.strerror}"
    if free_bytes < _LEAST_FREE_BYTES:
        return f"its disk is full (less than {format_size(_LEAST_FREE_BYTES)} free)"
    return None
