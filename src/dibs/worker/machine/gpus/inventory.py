"""Decides which of the machine's GPUs a worker offers, and reads them all."""

import logging
from collections.abc import Container, Mapping

from dibs.config.settings import Size
from dibs.model.resources import Device
from dibs.system import site_sockets
from dibs.worker.machine.gpus.driver import Card, DriverError, GpuReading
from dibs.worker.machine.gpus.nvidia import Nvidia

log = logging.getLogger(__name__)

_IN_USE = 0.1
"""A GPU with this share of its memory taken counts as in use, since a container hides others' processes."""


class Gpus:
    """The GPUs that this worker offers: those that were declared, or else those that are visible to it."""

    def __init__(self, size: Size, visible: str | None, personal: bool = False) -> None:
        """A `personal` server's worker leaves other sites' GPUs alone, unless its GPUs were declared."""
        self._defers = personal and size.gpu_ids is None
        self._driver = Nvidia()
        self.detected: list[Card] = []
        """Every card of the machine, including those that this worker does not offer."""
        try:
            self.detected = self._driver.detect()
        except DriverError as error:
            log.warning("%s", error)
        ids = size.gpu_ids
        if ids is None:
            ids = _visible(self.detected, visible)
        self.cards = {one: card for one in ids if (card := _match(one, self.detected))}
        """The card of each device, by its id. A declared device that no driver knows has none."""
        self.uuids = {one: card.uuid for one, card in self.cards.items() if card.uuid}
        if taken := self._offered_by_other_sites(list(ids)):
            log.info("GPU %s is left to another site on this machine", ", ".join(taken))
        self.devices = tuple(_device(one, self.cards.get(one), size) for one in ids if one not in taken)

    def read(self) -> dict[str, GpuReading]:
        """Measures every device, by its id. This blocks, so only `GpuMonitor` calls it in a worker."""
        return {
            one.id: self._driver.read(self.cards[one.id]) if one.id in self.cards else GpuReading()
            for one in self.devices
        }

    def _offered_by_other_sites(self, ids: list[str]) -> list[str]:
        offered = site_sockets.offered_gpus() if self._defers and ids else set()
        return [one for one in ids if offered is None or offered & {one, self.uuids.get(one)}]

    def foreign(self, ours: Container[str], readings: Mapping[str, GpuReading]) -> tuple[str, ...]:
        """Lists the GPUs on which this worker runs nothing, but which are in use or another site offers."""
        idle = [device.id for device in self.devices if device.id not in ours]
        taken = self._offered_by_other_sites(idle)
        return tuple(
            one for one in idle if one in taken or (one in readings and self._in_use(one, readings[one]))
        )

    def _in_use(self, one: str, reading: GpuReading) -> bool:
        if any(not process.graphics_only for process in reading.processes or ()):
            return True
        return bool(
            reading.mem_used_bytes and reading.mem_used_bytes > _IN_USE * (self.cards[one].mem_bytes or 0)
        )


def _device(one: str, card: Card | None, size: Size) -> Device:
    if card is None:
        return Device(one, size.gpu_mem_bytes)
    return Device(one, size.gpu_mem_bytes or card.mem_bytes, card.model)


def _visible(detected: list[Card], listed: str | None) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first entry that names no device."""
    if listed is None:
        return [card.uuid if card.slice_of and card.uuid else str(card.index) for card in detected]
    ids: list[str] = []
    for one in map(str.strip, listed.split(",")):
        if one in ids or not (one.isdecimal() or one.startswith(("GPU-", "MIG-"))):
            break
        ids.append(one)
    return [one for one in ids if not detected or _match(one, detected)]


def _match(one: str, detected: list[Card]) -> Card | None:
    return next(
        (card for card in detected if one == str(card.index) or (card.uuid or "").startswith(one)), None
    )
