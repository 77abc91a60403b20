"""Detects and measures NVIDIA's GPUs and their MIG slices, through NVML."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import pynvml

from dibs.model.resources import NVIDIA
from dibs.system import clock
from dibs.worker.machine.gpus.driver import LOST, Card, DriverError, GpuProcess, GpuReading
from dibs.worker.machine.gpus.nvidia_work import WorkRecord

DEV = "/dev"
MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
_REMEDY = "run nvidia-smi for details; after an upgrade of the driver, reboot"
_WORD_BITS = 64
_SAMPLES_MS = 3000
"""How far back a process's utilisation is averaged."""
_NVLINK_DISTANCE, _PCIE_DISTANCE = 1, 50
"""A path over PCIe also adds NVML's level, from 0 on one board to 50 across processors."""
_DESKTOP_BYTES = 512 * 2**20
"""Browsers and other programs of a desktop are also listed as computing. They have little memory."""
_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED: GpuReading(fault="needs a reset", ends_work=True),
}


class Nvidia:
    """The `GpuDriver` for NVIDIA."""

    def __init__(self) -> None:
        self._open = False
        self._handles: dict[Card, Any] = {}
        self._gpus: dict[int, Any] = {}
        """The handle of each whole GPU by its index, or the error that the driver gave instead."""
        self._work = defaultdict[Card, WorkRecord](WorkRecord)
        self._distances = defaultdict[str, dict[str, int]](dict)
        """By two UUIDs. They are kept, so that one GPU's fault does not change the cards of the others."""

    def detect(self) -> list[Card]:
        """Lists the GPUs in the order of the PCI bus. A GPU in MIG mode is replaced by its slices.

        Like CUDA, it skips the GPUs that this process may not open, as under Slurm's device limits.
        """
        self._handles, self._gpus = {}, {}
        try:
            if not self._open:
                pynvml.nvmlInit()
                self._open = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.close()
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                return []
            not_loaded = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED
            raise DriverError(f"NVIDIA's driver does not work: {error}", _REMEDY, not_loaded) from None
        for place in range(count):
            index = len(self._gpus)
            try:
                self._gpus[index] = handle = pynvml.nvmlDeviceGetHandleByIndex(place)
                self._handles |= _cards(index, handle)
            except pynvml.NVMLError as error:
                if index in self._gpus or error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                    self._gpus[index] = error
                    self._handles[Card(NVIDIA, index)] = None
        self._add_distances()
        return list(self._handles)

    def _add_distances(self) -> None:
        whole = {
            card.uuid: handle for card, handle in self._handles.items() if card.uuid and not card.mig_mode
        }
        known = self._distances
        for one, other in combinations(whole, 2):
            if other not in known[one] and (distance := _distance(whole[one], whole[other])):
                known[one][other] = known[other][one] = distance
        self._handles = {
            replace(card, distances=tuple(known[card.uuid].items())) if card.uuid in whole else card: handle
            for card, handle in self._handles.items()
        }

    def read(self, card: Card) -> GpuReading:
        handle, gpu = self._handles[card], self._gpus[card.index]
        if isinstance(gpu, pynvml.NVMLError):
            return _FAULTS.get(gpu.value) or GpuReading(fault=f"cannot be opened ({gpu})")
        if card.mig_mode and not card.slice_of:
            return GpuReading(fault="is in MIG mode with no slices")
        try:
            rates, fault = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle), _memory_fault(gpu)
            if rates is None and not fault and _fails_with_no_cause(handle):
                return GpuReading(fault="answers only with errors")
            return GpuReading(
                utilisation=None if rates is None else min(1.0, rates.gpu / 100),
                mem_used_bytes=_mem_used_bytes(handle),
                processes=_processes(handle),
                fault=fault,
                ends_work=bool(fault),
                worked=self._work[card].worked(handle) if rates else None,
                worked_pids=self._work[card].worked_pids(handle) if rates else None,
            )
        except pynvml.NVMLError as error:
            return _FAULTS[error.value]

    def utilisation(self, card: Card) -> float | None:
        with suppress(pynvml.NVMLError):
            return min(1.0, float(pynvml.nvmlDeviceGetUtilizationRates(self._handles[card]).gpu) / 100)
        return None

    def free_bytes(self, card: Card) -> int:
        """Returns how much of a card's memory could be allocated. Raises NVMLError."""
        return int(pynvml.nvmlDeviceGetMemoryInfo(self._handles[card]).free)

    def close(self) -> None:
        if self._open:
            self._open = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls NVML, and returns None if the driver cannot say. Raises only an error that is in `_FAULTS`."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _FAULTS:
            raise
    except (pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        pass  # An old driver lacks the function, or, as on WSL with driver 555, gives a garbled name.
    return None


# Detection.


def _cards(index: int, handle: Any) -> dict[Card, Any]:
    """Returns a GPU, or else its MIG slices, with their handles."""
    minor = _ask(pynvml.nvmlDeviceGetMinorNumber, handle)
    files = None if minor is None else (f"{DEV}/nvidia{minor}",)
    gpu = _described(Card(NVIDIA, index, device_files=files, near_cpus=_near_cpus(handle)), handle)
    current_mode, _pending = _ask(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    if current_mode != pynvml.NVML_DEVICE_MIG_ENABLE:
        return {gpu: handle}
    gpu, slices = replace(gpu, mig_mode=True), {}
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if part := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place):
            its_files = files and (*files, *_capability_files(minor, part))
            slices[_described(replace(gpu, device_files=its_files, slice_of=gpu.uuid), part)] = part
    return slices or {gpu: handle}


def _described(card: Card, handle: Any) -> Card:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return replace(
        card,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=_ask(pynvml.nvmlDeviceGetName, handle),
        mem_bytes=None if memory is None else memory.total,
    )


def _distance(one: Any, other: Any) -> int | None:
    """Ranks the path between two GPUs. NVML reports NVLink whether it is direct or through an NVSwitch."""
    with suppress(pynvml.NVMLError):
        status = _ask(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == pynvml.NVML_P2P_STATUS_OK:
            return _NVLINK_DISTANCE
        if (level := _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)) is not None:
            return _PCIE_DISTANCE + int(level)
    return None


def _near_cpus(handle: Any) -> frozenset[int] | None:
    count = -(-os.sysconf("SC_NPROCESSORS_CONF") // _WORD_BITS)
    words = _ask(pynvml.nvmlDeviceGetCpuAffinity, handle, count) or ()
    cpus = range(len(words) * _WORD_BITS)
    return frozenset(cpu for cpu in cpus if words[cpu // _WORD_BITS] >> cpu % _WORD_BITS & 1) or None


def _capability_files(minor: int, part: Any) -> list[str]:
    """Returns the files that a process must be able to read to use a MIG slice."""
    instance = f"gpu{minor}/gi{_ask(pynvml.nvmlDeviceGetGpuInstanceId, part)}"
    wanted = (
        f"{instance}/access",
        f"{instance}/ci{_ask(pynvml.nvmlDeviceGetComputeInstanceId, part)}/access",
    )
    with suppress(OSError), open(MIG_MINORS) as table:
        return [f"{DEV}/nvidia-caps/nvidia-cap{row[1]}" for row in map(str.split, table) if row[0] in wanted]
    return []


# Readings.


def _fails_with_no_cause(handle: Any) -> bool:
    """A GPU that has fallen off the bus may give "Unknown Error" where it should say that it is lost."""
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_UNKNOWN)
    return False


def _mem_used_bytes(handle: Any) -> int | None:
    """Returns the memory in use. The older call also counts what the driver keeps for itself."""
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return None if memory is None else int(memory.used)


def _processes(handle: Any) -> tuple[GpuProcess, ...] | None:
    computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if computing is None:
        return None
    computing += _ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or ()
    drawing = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or ()
    # A process that both draws and computes is in both lists, each time with all its memory.
    found = {one.pid: (one.usedGpuMemory, True) for one in drawing}
    desktop = {pid for pid, (size, _) in found.items() if size is not None and size <= _DESKTOP_BYTES}
    found |= {one.pid: (one.usedGpuMemory, one.pid in desktop) for one in computing}
    busy = _process_utilisation(handle) if found else None
    return tuple(
        GpuProcess(pid, mem_bytes, None if busy is None else busy.get(pid, 0.0), graphics_only)
        for pid, (mem_bytes, graphics_only) in found.items()
    )


def _process_utilisation(handle: Any) -> dict[int, float] | None:
    """Returns the recent utilisation by each process. The driver has no samples of an idle process."""
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, (clock.now() - _SAMPLES_MS) * 1000)
    except pynvml.NVMLError as error:
        return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
    percents: dict[int, list[int]] = {}
    for sample in samples:
        percents.setdefault(sample.pid, []).append(sample.smUtil)
    return {pid: min(1.0, sum(its) / len(its) / 100) for pid, its in percents.items()}


def _memory_fault(gpu: Any) -> str | None:
    """Describes the errors in a GPU's memory. A reset clears the count, but not a failure to remap."""
    uncorrected, since_reset = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if _ask(pynvml.nvmlDeviceGetTotalEccErrors, gpu, uncorrected, since_reset):
        return "has uncorrectable memory errors"
    *_, remapping_failed = _ask(pynvml.nvmlDeviceGetRemappedRows, gpu) or (False,)
    return "has bad memory that it could not remap" if remapping_failed else None
