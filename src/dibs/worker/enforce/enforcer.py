"""Finds out what a worker can enforce, and plans the confinement of each attempt."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import json
from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Start
from dibs.model.resources import CPU, NVIDIA, Device, device_ids
from dibs.system.home import Home, save
from dibs.worker.enforce import proof
from dibs.worker.enforce.cpus import CpuChooser, Pinning, usable_cpus
from dibs.worker.keeper.confinement.cgroup import CONTROLLERS
from dibs.worker.keeper.protocol import Confinement, Launch
from dibs.worker.machine.gpus.driver import Card, GpuReading
from dibs.worker.machine.gpus.inventory import Gpus

log = logging.getLogger(__name__)

PINNING, GPU_ACCESS, GPU_MEMORY = "pinning", "gpu-access", "gpu-memory"


class Enforcer:
    """The part of a worker that `--enforce` adds."""

    def __init__(self, home: Home, gpus: Gpus, offered_cpu: int) -> None:
        self._home = home
        self._gpus = gpus
        self._cpus = CpuChooser(usable_cpus(), offered_cpu)
        self._fences = self._has_cgroups = False
        self.findings: dict[str, str | None] = {}
        """Each kind of enforcement that concerns this machine: None if it works, and otherwise why not."""

    async def examine(self, readings: Mapping[str, GpuReading]) -> None:
        """Tries out each kind of enforcement on this machine. Call it again when the GPUs change."""
        gpus = self._gpus
        offered = {device: readings.get(device.id, GpuReading()) for device in gpus.devices}
        access, cgroups = await asyncio.gather(
            asyncio.to_thread(_examine_gpu_access, gpus.detected, gpus.cards, offered),
            asyncio.to_thread(_examine_cgroups),
        )
        self.findings = {PINNING: None, **access, **_examine_gpu_memory(offered), **cgroups}
        self._fences, self._has_cgroups = None in access.values(), None in cgroups.values()
        with suppress(OSError):  # This is for `dibs doctor`, since a worker's token may not list the workers.
            save(self._home.enforcement, json.encode(self.findings))
        for name, why_not in self.findings.items():
            if why_not:
                log.warning("%s is not enforced: %s", name, why_not)

    def findings_with(self, without_cgroups: Mapping[str, str]) -> dict[str, str | None]:
        """Returns the findings, and the reason for each user whose jobs lack the cgroups that others get."""
        exceptions = without_cgroups.items() if self._has_cgroups else ()
        return self.findings | {f"cgroups for {user}": why_not for user, why_not in exceptions}

    def confine(self, launch: Launch) -> None:
        """Adds a fence and a cgroup to a launch. Pulling an image has no grant, and gets neither."""
        if not (start := launch.start).grant:
            return
        own = self._cards(start)
        hidden = proof.hidden_files(self._gpus.detected, own) if self._fences else ()
        variables = _renamed_gpus(own) if hidden and own else {}
        launch.confinement = Confinement(hidden, variables, self._has_cgroups and not start.prepare_only)
        if launch.sandbox:
            launch.sandbox = replace(launch.sandbox, hidden_files=hidden)

    def pinning(self, start: Start, taken: Iterable[Pinning]) -> Pinning:
        """Chooses an attempt's CPUs. A task that is only preparing has not been granted any yet."""
        if start.prepare_only or not start.grant:
            return Pinning()
        near = {cpu for card in self._cards(start) for cpu in card.near_cpus or ()}
        return self._cpus.choose(dict(start.grant)[CPU], near, taken)

    def pinning_again(self, old: Pinning, taken: Iterable[Pinning]) -> Pinning:
        """Chooses the CPUs of an attempt that resumes. It keeps those that nobody has taken meanwhile."""
        return self._cpus.choose(old.amount, old.cpus, taken)

    def _cards(self, start: Start) -> list[Card]:
        ids = () if start.prepare_only else device_ids(start.grant)
        return [self._gpus.cards[one] for one in ids if one in self._gpus.cards]


def _examine_gpu_access(
    every: list[Card], cards: Mapping[str, Card], offered: Mapping[Device, GpuReading]
) -> dict[str, str | None]:
    if unknown := [device.id for device in offered if device.id not in cards]:
        return {GPU_ACCESS: f"no driver knows GPU {unknown[0]}"}
    if not offered and all(card.integrated for card in every):
        return {}  # A fence costs a job sudo and mounts, which a processor's own graphics are not worth.
    try:
        proof.prove_fence(every, {one.id: cards[one.id] for one in offered if not offered[one].fault})
    except proof.NotProvenError as error:
        return {GPU_ACCESS: str(error)}
    return {GPU_ACCESS: None}


def _examine_gpu_memory(offered: Mapping[Device, GpuReading]) -> dict[str, str | None]:
    for device, reading in offered.items():
        if not reading.fault and (reading.processes is None or not device.mem_bytes):
            return {GPU_MEMORY: f"no driver reports the memory that processes use on GPU {device.id}"}
    return {GPU_MEMORY: None} if offered else {}


def _examine_cgroups() -> dict[str, str | None]:
    try:
        delegated, why_not = proof.delegated_controllers(), "systemd does not delegate it to this account"
    except proof.NotProvenError as error:
        delegated, why_not = [], str(error)
    return {f"cgroup-{name}": None if name in delegated else why_not for name in CONTROLLERS}


def _renamed_gpus(own: list[Card]) -> dict[str, str]:
    """Returns the variables that name a fenced job's GPUs. Its runtime numbers only the GPUs that it sees."""
    if own[0].vendor == NVIDIA:
        return {"CUDA_VISIBLE_DEVICES": ",".join(card.uuid or "" for card in own)}
    return dict.fromkeys(("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"), ",".join(map(str, range(len(own)))))
