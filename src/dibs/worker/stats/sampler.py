"""Collects a sample of each attempt from its keeper and from the GPUs' readings, and sends them together.

The worker asks its keepers, and they never send a sample unasked. A worker that is frozen therefore cannot
fill a keeper's socket, and an attempt that ends within a second costs nothing.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from dibs.model.protocol.samples import AttemptSample, GpuSample, Samples
from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts, Device, device_ids
from dibs.system import clock
from dibs.worker.connection.server_link import ServerLink
from dibs.worker.keeper.protocol import Measured
from dibs.worker.machine.gpus.monitor import Readings
from dibs.worker.pool.pool import Pool
from dibs.worker.process.state import WorkerStateMachine
from dibs.worker.stats.gpu_activity import GpuActivity

_LONGEST_PAUSE_S = 3.0
"""A round follows each reading of the GPUs, or comes after this time if there is no reading."""
_ANSWERS_S = 1.0
_YOUNGEST_MS = 1000


class Sampler:
    """Sends the server a `Samples` packet every few seconds."""

    def __init__(
        self, state: WorkerStateMachine, pool: Pool, link: ServerLink, devices: Callable[[], Sequence[Device]]
    ) -> None:
        self._state, self._pool, self._link, self._devices = state, pool, link, devices
        self._gpus: dict[str, GpuActivity] = {}
        self._gpus_read, self._answered = asyncio.Event(), asyncio.Event()
        self._awaited: set[AttemptKey] = set()
        self._answers: dict[AttemptKey, Measured] = {}

    def on_readings(self, readings: Readings) -> None:
        if not readings:
            return
        holders: dict[str, list[AttemptKey]] = {one: [] for one in readings}
        for key, (_, grant) in self._state.running.items():
            for one in device_ids(grant):
                holders.get(one, []).append(key)
        roots, now = self._pool.process_roots(), clock.steady()
        self._gpus = {one: self._gpus.get(one) or GpuActivity(one) for one in readings}
        for one, reading in readings.items():
            self._gpus[one].update(reading, holders[one], roots, now)
        self._gpus_read.set()

    def on_measured(self, answer: Measured) -> None:
        self._answers[answer.key] = answer
        self._awaited.discard(answer.key)
        if not self._awaited:
            self._answered.set()

    async def run(self) -> None:
        while True:
            await _wait(self._gpus_read, _LONGEST_PAUSE_S)
            gpus = self._gpus if self._gpus_read.is_set() else {}
            self._gpus_read.clear()
            if self._link.takes_samples:
                await self._sample(gpus)

    async def _sample(self, gpus: dict[str, GpuActivity]) -> None:
        began, now = clock.steady(), clock.now()
        grants = {
            key: grant
            for key, (started_at, grant) in self._state.running.items()
            if abs(now - started_at) >= _YOUNGEST_MS
            and self._pool.runs(key)
            and not self._state.is_interrupted(key)
        }
        self._answers, self._awaited = {}, {key for key in grants if self._pool.ask_to_measure(key)}
        self._answered.clear()
        if self._awaited:
            await _wait(self._answered, _ANSWERS_S)
        attempts = [self._attempt(key, grant, gpus) for key, grant in grants.items()]
        if attempts or gpus:
            cards = [gpu.of_card() for gpu in gpus.values()]
            self._link.send_samples(Samples(clock.steady() - began, attempts, cards))

    def _attempt(self, key: AttemptKey, grant: Amounts, gpus: dict[str, GpuActivity]) -> AttemptSample:
        answer, units, used = self._answers.get(key) or Measured(key), dict(grant), list[GpuSample]()
        for device in self._devices():
            if device.resource in units and (gpu := gpus.get(device.id)):
                used.append(
                    gpu.of_card().total if units[device.resource] >= device.units else gpu.of_sharer(key)
                )
        return AttemptSample(key, answer.cpu, answer.mem_bytes, tuple(used))


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_s)
