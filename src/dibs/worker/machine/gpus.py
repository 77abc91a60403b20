"""Finds the machine's NVIDIA GPUs, and notices when someone uses one outside dibs."""

import logging
from collections.abc import Container
from contextlib import suppress
from typing import Any

import pynvml

from dibs.config.settings import Size
from dibs.model.resources import Device
from dibs.system import site_sockets

log = logging.getLogger(__name__)

_IN_USE = 0.1
"""A GPU with this share of its memory taken counts as in use, since a container hides others' processes."""


class Gpus:
    """The GPUs that this worker offers: those that were declared, or else those that are visible to it."""

    def __init__(self, size: Size, visible: str | None, personal: bool = False) -> None:
        """A `personal` server's worker leaves other sites' GPUs alone, unless its GPUs were declared."""
        self._defers = personal and size.gpu_ids is None
        self._handles: dict[str, Any] = {}
        self.uuids: dict[str, str] = {}
        detected = _detect()
        ids = size.gpu_ids
        if ids is None:
            ids = _visible([str(index) for index in range(len(detected))], visible)
            if detected:
                ids = [one for one in ids if _match(one, detected) or one.startswith("MIG-")]
        devices = []
        for one in ids:
            mem_bytes = model = None
            if handle := _match(one, detected):
                self._handles[one] = handle
                self.uuids[one] = next(uuid for uuid, its in detected if its is handle)
                with suppress(pynvml.NVMLError):
                    model = pynvml.nvmlDeviceGetName(handle)
                    mem_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            devices.append(Device(one, size.gpu_mem_bytes or mem_bytes, model))
        taken = self._offered_by_other_sites([device.id for device in devices])
        if taken:
            log.info("GPU %s is left to another site on this machine", ", ".join(taken))
        for one in taken:
            self._handles.pop(one, None)
        self.devices = tuple(device for device in devices if device.id not in taken)

    def _offered_by_other_sites(self, ids: list[str]) -> list[str]:
        offered = site_sockets.offered_gpus() if self._defers and ids else set()
        return [one for one in ids if offered is None or offered & {one, self.uuids.get(one)}]

    def foreign(self, ours: Container[str]) -> tuple[str, ...]:
        """Lists the GPUs on which this worker runs nothing, but which are in use or another site offers."""
        idle = [device.id for device in self.devices if device.id not in ours]
        taken = self._offered_by_other_sites(idle)
        return tuple(
            one for one in idle if one in taken or (one in self._handles and _in_use(self._handles[one]))
        )


def _detect() -> list[tuple[str, Any]]:
    """Lists each GPU's UUID and handle, in the order of the PCI bus."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.info("no NVIDIA GPUs: %s", error)
        return []
    detected: list[tuple[str, Any]] = []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            detected.append((pynvml.nvmlDeviceGetUUID(handle), handle))
        except pynvml.NVMLError as error:
            log.warning("GPU %d cannot be used: %s", index, error)
            detected.append(("", None))
    return detected


def _visible(every: list[str], listed: str | None) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first entry that names no device."""
    if listed is None:
        return every
    ids: list[str] = []
    for one in map(str.strip, listed.split(",")):
        if one in ids or not (one.isdecimal() or one.startswith(("GPU-", "MIG-"))):
            break
        ids.append(one)
    return ids


def _match(one: str, detected: list[tuple[str, Any]]) -> Any:
    return next(
        (h for index, (uuid, h) in enumerate(detected) if one == str(index) or uuid.startswith(one)), None
    )


def _in_use(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            return True
    with suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return bool(memory.used > _IN_USE * memory.total)
    return False
