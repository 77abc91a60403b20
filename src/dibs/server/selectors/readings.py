"""Asks workers for what only they can measure: free disk, load, and which files their caches hold.

Workers are asked only while a task waits whose selector takes `state`, so other sites pay nothing.
"""

import asyncio
from collections.abc import Collection, Iterable

from msgspec import Struct, field

from dibs.model.protocol.packets import Probe
from dibs.server.engine.worker_links import WorkerQuestions
from dibs.system import background, clock

FRESH_MS = 2000
"""A worker is asked again when its last answer is this old."""
_OUTDATED_MS = 5 * FRESH_MS
_PATIENCE_S = 0.5
"""How long a selector waits for a worker that is slow to answer."""


class MachineReading(Struct, frozen=True):
    """One worker's measurements. None is unknown, as on a worker of 0.1.0 or one that has not answered."""

    free_disk_bytes: int | None = None
    load: float | None = None
    held: dict[str, bool | None] = field(default_factory=dict)
    """For each digest that the worker was asked about, whether its cache has that file."""


_UNKNOWN = MachineReading()


class MachineReadings:
    """Keeps the latest reading of each worker, for the files that one selector's tasks need."""

    def __init__(self, questions: WorkerQuestions) -> None:
        self._questions = questions
        self._latest: dict[str, tuple[int, MachineReading]] = {}
        self._asking: set[str] = set()

    def of(self, worker: str) -> MachineReading:
        read_at, reading = self._latest.get(worker, (0, _UNKNOWN))
        return reading if clock.steady() < read_at + _OUTDATED_MS else _UNKNOWN

    async def refresh(self, workers: Iterable[str], digests: Collection[str]) -> None:
        """Asks the workers whose readings are old or lack one of these files, and waits briefly for them."""
        self._latest = {name: self._latest.get(name, (-_OUTDATED_MS, _UNKNOWN)) for name in workers}
        now, wanted = clock.steady(), set(digests)
        due = [
            name
            for name, (read_at, reading) in self._latest.items()
            if name not in self._asking and (now >= read_at + FRESH_MS or not wanted <= reading.held.keys())
        ]
        self._asking.update(due)
        if asked := [background.start("reading a worker", self._ask(name, list(digests))) for name in due]:
            await asyncio.wait(asked, timeout=_PATIENCE_S)

    async def _ask(self, worker: str, digests: list[str]) -> None:
        answer = await self._questions.ask(worker, Probe(measure=True, digests=digests))
        self._asking.remove(worker)
        reading = MachineReading(held=dict.fromkeys(digests))
        if answer and answer.held is not None:
            held = dict[str, bool | None](zip(digests, answer.held, strict=False))
            reading = MachineReading(answer.free_disk_bytes, answer.load, reading.held | held)
        self._latest[worker] = clock.steady(), reading
