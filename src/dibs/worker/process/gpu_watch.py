"""Works out, from each reading of the GPUs, what the server must know in order to hand them out."""

import logging
from collections.abc import Callable, Mapping

from dibs.model.protocol.worker_messages import GpuStatus, Result
from dibs.model.resources import device_ids
from dibs.model.states import GPU_MAY_CAUSE
from dibs.system import background
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.machine.gpus.monitor import GpuMonitor, Readings
from dibs.worker.machine.gpus.outsiders import Outsiders
from dibs.worker.pool.attempt_pids import attempts_of
from dibs.worker.pool.pool import Pool
from dibs.worker.process.state import WorkerStateMachine

log = logging.getLogger(__name__)


class GpuWatch:
    """Keeps the GPUs' part of the worker's status up to date."""

    def __init__(
        self, gpus: Gpus, monitor: GpuMonitor, state: WorkerStateMachine, pool: Pool, owner: str
    ) -> None:
        self._gpus = gpus
        self._monitor = monitor
        self._state = state
        self._pool = pool
        self._outsiders = Outsiders(owner)
        self._faults: Mapping[str, str | None] = {}

    def on_readings(self, readings: Readings) -> None:
        granted = {key: device_ids(grant) for key, (_, grant) in self._state.running.items()}
        busy = {one for ids in (*granted.values(), *map(device_ids, self._pool.idle_grants())) for one in ids}
        pids = {process.pid for reading in readings.values() for process in reading.processes or ()}
        attempts = attempts_of(pids, self._pool.process_roots()) if pids else {}
        statuses, cards = list[GpuStatus](), self._gpus.cards
        for one, reading in readings.items():
            own = {
                pid: None if not key or one in granted.get(key, ()) else key for pid, key in attempts.items()
            }
            mem_bytes = cards[one].mem_bytes if one in cards else None
            status = self._outsiders.status(one, reading, mem_bytes, own, one in busy)
            statuses += [status] * (status != GpuStatus(one))
            if reading.fault != self._faults.get(one):
                log.warning("GPU %s %s", one, reading.fault or "works again")
        self._faults = {one: reading.fault for one, reading in readings.items()}
        foreign = {status.id for status in statuses if status.outsiders or status.unlisted_use}
        foreign |= set(self._gpus.offered_elsewhere) - busy
        self._state.set_gpu_status(tuple(one for one in readings if one in foreign), tuple(statuses))

    def hold_for_reading(self, result: Result, report: Callable[[], None]) -> bool:
        """Delays the report of a failure until the attempt's GPUs have been read. False if there is no need.

        A program dies of a GPU's fault at once, and the server must hear of the fault no later than that.
        """
        if result.outcome.reason not in GPU_MAY_CAUSE:
            return False
        _, grant = self._state.running.get(result.key, (0, ()))
        if self._gpus.cards.keys().isdisjoint(device_ids(grant)):
            return False

        async def read_and_report() -> None:
            await self._monitor.refresh()
            report()

        background.start("reading the GPUs of a failed attempt", read_and_report())
        return True
