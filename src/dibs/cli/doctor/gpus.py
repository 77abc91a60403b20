"""Checks that a worker on this machine can use its GPUs, and that the site's workers can use theirs."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import suppress

from dibs.cli.doctor.findings import Finding, ok, problem, warning
from dibs.cli.doctor.machine import LocalSetup
from dibs.client.http.answers import WorkerJson
from dibs.config.settings import Size
from dibs.model.resources import AMD
from dibs.model.text.escaping import plural
from dibs.system import daemon
from dibs.system.home import read_saved
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.machine.gpus.monitor import GpuMonitor

_RESET = "look for the cause in dmesg there, and reset the GPU or reboot; dibs then uses it again by itself"


def check(size: Size, visible: str | None) -> Iterator[Finding]:
    machine = Gpus(Size(), None)
    if trouble := machine.trouble:
        # A machine with no GPUs may have the library all the same.
        idle = trouble.not_loaded and not size.gpu_ids
        yield (warning if idle else problem)("gpus", str(trouble), trouble.remedy)
        return
    monitor = GpuMonitor(machine)
    if not asyncio.run(monitor.refresh()):
        yield problem("gpus", "the driver of the GPUs does not answer", _RESET)
        return
    faults = {one: reading.fault for one, reading in monitor.latest.items() if reading.fault}
    for one, fault in faults.items():
        yield problem("gpus", f"GPU {one} cannot be used: it {fault}", _RESET)
    count, driver = len(machine.devices), "AMD's driver" if machine.vendor == AMD else "NVIDIA's driver"
    declared = Gpus(size, None) if size.gpu_ids else machine
    if unknown := [device.id for device in declared.devices if device.id not in declared.cards]:
        message = f"GPU {', '.join(unknown)} is offered, but {driver if count else 'no driver'} "
        message += "does not have it" if count else "has it"
        remedy = "correct --gpu-ids; GPUs that are neither NVIDIA's nor AMD's need nothing"
        yield (problem if count else warning)("gpus", message, remedy)
    elif count and size.gpu_ids is None and visible is not None and not visible.strip():
        message = f"the worker's CUDA_VISIBLE_DEVICES is empty, which hides {plural(count, 'GPU')}"
        yield warning("gpus", message, "start it again without that variable, or with --gpu-ids")
    elif not faults:
        slices = sum(bool(card.slice_of) for card in machine.cards.values())
        has = f"{driver} has {plural(count, 'GPU')}" + f", counting {plural(slices, 'MIG slice')}" * bool(
            slices
        )
        yield ok("gpus", has if count else "there is no NVIDIA or AMD GPU here")


def pausing_here(here: LocalSetup) -> Iterator[Finding]:
    """Reports the trial of a worker that has joined, whose token may not ask the site about it."""
    if here.worker and here.worker.pause_gpus and daemon.holder(here.joined.worker_lock):
        with suppress(ValueError):  # The worker is still starting.
            yield _pausing(here.worker.name, json.loads(read_saved(here.joined.gpu_pause_trouble) or b""))


def _pausing(worker: str, trouble: str | None) -> Finding:
    if trouble is None:
        return ok("gpus", f"the worker {worker} can pause jobs that have GPUs")
    remedy = "once that is corrected, restart the worker; until then it pauses only jobs without GPUs"
    return warning("gpus", f"the worker {worker} cannot pause jobs that have GPUs: {trouble}", remedy)


def of_worker(worker: WorkerJson) -> Iterator[Finding]:
    """Reports the GPUs that a worker has set aside or that are in use outside dibs, and if it can pause."""
    if worker.get("pauses_gpus") or worker.get("gpu_pause_trouble"):
        yield _pausing(worker["name"], worker["gpu_pause_trouble"])
    for device in worker["devices"]:
        name = f"GPU {device['id']} of {worker['name']}"
        if device.get("fault"):
            yield problem("gpus", f"{name} {device['fault']}, and is set aside", _RESET)
        elif device["foreign"]:
            remedy = "ask its user to stop; dibs shell --gpu 1 takes a GPU properly"
            yield warning("gpus", f"{name} {device.get('status') or 'is in use outside dibs'}", remedy)
