"""Decides which of the machine's GPUs a worker offers, and reads them all.

A worker uses one vendor's GPUs: NVIDIA's if there are any, and otherwise AMD's. It detects them again from
time to time, since a driver may load late and an admin may split a card. A card that disappears keeps its id
and counts as lost, so an id never passes to another card while the worker runs.
"""

import logging
import threading
from collections.abc import Sequence
from itertools import count

from dibs.config.settings import Size
from dibs.model.resources import NVIDIA, Device
from dibs.system import clock, site_sockets
from dibs.worker.machine.gpus.amd import Amd
from dibs.worker.machine.gpus.driver import LOST, Card, DriverError, GpuDriver, GpuReading
from dibs.worker.machine.gpus.nvidia import Nvidia

log = logging.getLogger(__name__)

_FIRST_DETECTION_S = 20.0
"""How long a starting worker waits for a driver that hangs."""
_SHORTEST_PAUSE_MS, _LONGEST_PAUSE_MS = 1000, 60_000
"""The time between detections doubles. A try at a driver that has no GPU writes to the kernel's log."""


class Gpus:
    """The GPUs that this worker offers: those that were declared, or else those that are visible to it.

    `read` runs in a thread and may replace any attribute, but never changes one in place.
    """

    def __init__(self, size: Size, visible: str | None, personal: bool = False) -> None:
        """A `personal` server's worker leaves other sites' GPUs alone, unless its GPUs were declared."""
        self._size, self._visible = size, visible
        self._defers = personal and size.gpu_ids is None
        self._drivers: list[GpuDriver] = [Nvidia(), Amd()]
        self._driver: GpuDriver = self._drivers[0]
        self._numbers: dict[Card, int] = {}
        """Every card that was seen, with the index that its GPU had at first."""
        self._present: set[Card] = set()
        self._ids: list[str] = []
        self._due_at, self._pause_ms = 0, _SHORTEST_PAUSE_MS
        self._lock = threading.Lock()
        self._any_fault = False
        self.trouble: DriverError | None = None
        """Why the last detection failed, if it did."""
        self.detected: list[Card] = []
        """Every card of the machine, including those that this worker does not offer."""
        self.cards: dict[str, Card] = {}
        """The card of each device, by its id. A declared device that no driver knows has none."""
        self.uuids: dict[str, str] = {}
        self.devices: tuple[Device, ...] = ()
        self.offered_elsewhere: list[str] = []
        """The devices that another site on this machine has begun to offer too."""
        first = threading.Thread(target=self._detect_if_due, name="gpus", daemon=True)
        first.start()
        first.join(_FIRST_DETECTION_S)

    @property
    def vendor(self) -> str | None:
        return next((card.vendor for card in self.cards.values()), None)

    def read(self) -> dict[str, GpuReading]:
        """Measures every device, by its id. This blocks, so only `GpuMonitor` calls it in a worker."""
        self._detect_if_due()
        readings = {device.id: self._read(device.id) for device in self.devices}
        self._any_fault = any(reading.fault for reading in readings.values())
        if any(reading.ends_work for reading in readings.values()):
            with self._lock:
                self._driver.close()  # An admin cannot reset a GPU that a process has open.
            self._due_at = 0
        self.offered_elsewhere = self._offered_by_other_sites(list(readings))
        return readings

    def utilisation(self, one: str) -> float | None:
        """Measures only one device's utilisation. Another thread may call this during a `read`."""
        with self._lock:
            card = self.cards.get(one)
            return (
                self._driver.utilisation(card)
                if card in self._present and card and not self.trouble
                else None
            )

    def _read(self, one: str) -> GpuReading:
        card = self.cards.get(one)
        if self.trouble and (card or _names_a_card(one)):
            return GpuReading(fault="has no working driver")
        if card is None:
            return GpuReading()
        return self._driver.read(card) if card in self._present else LOST

    def visible_devices(self, ids: Sequence[str]) -> str:
        """Returns the value of CUDA_VISIBLE_DEVICES that gives a process these devices.

        That is their ids, unless the vendor's runtime may number the GPUs in another way than dibs does.
        """
        cards, numbers = self.cards, self._numbers
        if not all(one in cards for one in ids):
            return ",".join(ids)
        if self.vendor != NVIDIA:
            return ",".join(str(cards[one].index) for one in ids)
        by_uuid = self._any_fault or any(
            card.mig_mode or card.index != number or not card.uuid or card not in self._present
            for card, number in numbers.items()
        )
        return ",".join((by_uuid and cards[one].uuid) or one for one in ids)

    def _detect_if_due(self) -> None:
        with self._lock:
            if clock.steady() < self._due_at:
                return
            self._due_at = clock.steady() + self._pause_ms
            self._pause_ms = min(2 * self._pause_ms, _LONGEST_PAUSE_MS)
            found = self._detect()
            if not self.trouble:
                self._numbers, self._present = _renumbered(self._numbers, found), set(found)
                self.detected = list(self._numbers)
            self._choose()

    def _detect(self) -> list[Card]:
        """Asks each driver in turn. Once a worker has offered one vendor's cards, it stays with those."""
        found, trouble = list[Card](), None
        for driver in [self._driver] if self.cards else self._drivers:
            try:
                found = driver.detect()
            except DriverError as error:
                trouble = trouble or error
            if found:
                self._driver = driver
                break
        if not all(card.integrated for card in found):
            trouble = None
        if trouble and str(trouble) != str(self.trouble):
            log.warning("%s", trouble)
        self.trouble = trouble
        return found

    def _choose(self) -> None:
        size, numbers, cards = self._size, self._numbers, dict[str, Card | None]()
        if size.gpu_ids is not None:
            names = size.gpu_ids
        elif self._visible is None:
            names = [str(number) for card, number in numbers.items() if not card.integrated]
        else:
            names = _listed(self._visible)
        for name in names:
            named = [card for card in numbers if _is_named(card, numbers[card], name)]
            if slices := {card.uuid: card for card in named if card.slice_of and card.uuid}:
                cards |= slices
            elif named or size.gpu_ids is not None or not numbers:
                cards[name] = named[0] if named else None
        self.cards = {one: card for one, card in cards.items() if card}
        self.uuids = {one: card.uuid for one, card in self.cards.items() if card.uuid}
        offered = {device.id for device in self.devices}
        if list(cards) != self._ids:
            self._ids = list(cards)
            if taken := self._offered_by_other_sites([one for one in cards if one not in offered]):
                log.info("GPU %s is left to another site on this machine", ", ".join(taken))
            offered = cards.keys() - taken
        distances = _distances({one: card for one, card in self.cards.items() if one in offered})
        self.devices = tuple(
            _device(one, card, size, distances.get(one, ())) for one, card in cards.items() if one in offered
        )

    def _offered_by_other_sites(self, ids: list[str]) -> list[str]:
        offered = site_sockets.offered_gpus() if self._defers and ids else set()
        return [one for one in ids if offered is None or offered & {one, self.uuids.get(one)}]


def _renumbered(old: dict[Card, int], found: list[Card]) -> dict[Card, int]:
    """Numbers the cards that a detection found, and keeps the old cards whose GPUs it did not find."""
    before = {card.gpu: number for card, number in old.items() if card.gpu}
    present = {card.gpu for card in found}
    new = {card: number for card, number in old.items() if card.gpu and card.gpu not in present}
    missing = set(new.values())
    for card in found:
        if card.gpu in before:
            new[card] = before[card.gpu]
        elif card.gpu or card.index not in missing:  # A card that gives no UUID is one of the missing.
            taken = {*before.values(), *new.values()}
            new[card] = next(number for number in count(card.index) if number not in taken)
            before |= {card.gpu: new[card]} if card.gpu else {}
    return dict(sorted(new.items(), key=lambda pair: pair[1]))


def _distances(cards: dict[str, Card]) -> dict[str, tuple[tuple[str, int], ...]]:
    """Returns the distances between these cards by their ids, or none if they are all equally far apart."""
    ids = {card.uuid: one for one, card in cards.items()}
    found = {
        one: tuple((ids[uuid], distance) for uuid, distance in card.distances if uuid in ids)
        for one, card in cards.items()
    }
    return found if len({distance for row in found.values() for _, distance in row}) > 1 else {}


def _device(one: str, card: Card | None, size: Size, distances: tuple[tuple[str, int], ...]) -> Device:
    if card is None:
        return Device(one, size.gpu_mem_bytes)
    return Device(one, size.gpu_mem_bytes or card.mem_bytes, card.model, distances)


def _listed(visible: str) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first entry that names no device."""
    names: list[str] = []
    for name in map(str.strip, visible.split(",")):
        if name in names or not _names_a_card(name):
            break
        names.append(name)
    return names


def _names_a_card(name: str) -> bool:
    return name.isdecimal() or name.startswith(("GPU-", "MIG-"))


def _is_named(card: Card, number: int, name: str) -> bool:
    """Whether a name is the card's number or the start of its UUID. A GPU's name covers its slices."""
    return name == str(number) or any(uuid.startswith(name) for uuid in (card.uuid, card.slice_of) if uuid)
