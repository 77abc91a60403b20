"""Takes the worker's one periodic reading of its GPUs, and passes it to every part that subscribes."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from dibs.system import background, clock
from dibs.worker.machine.gpus.busy_poller import BusyPoller
from dibs.worker.machine.gpus.driver import GpuReading
from dibs.worker.machine.gpus.inventory import Gpus

log = logging.getLogger(__name__)

PERIOD_S = 2.0
_PATIENCE_S = 3.0
"""How long a reading may take before the GPUs' state counts as unknown."""
_HUNG_MS = 30_000

Readings = Mapping[str, GpuReading]
"""A reading for every device, by its id."""


class GpuMonitor:
    """Reads the GPUs every `PERIOD_S`. While a call to the driver hangs, every value is unknown."""

    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        self._subscribers: list[Callable[[Readings], None]] = []
        self._pending: asyncio.Task[None] | None = None
        self._began = 0
        self._poller = BusyPoller(gpus.utilisation)
        self.latest: Readings = {device.id: GpuReading() for device in gpus.devices}

    def subscribe(self, subscriber: Callable[[Readings], None]) -> None:
        """Has a function called on the event loop with each reading. The function must not block."""
        self._subscribers.append(subscriber)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.refresh()

    async def refresh(self) -> bool:
        """Waits for a reading that begins after this call. Returns False if none comes in time."""
        try:
            async with asyncio.timeout(_PATIENCE_S):
                if self._pending:
                    await asyncio.shield(self._pending)
                if not self._pending:
                    self._began = clock.steady()
                    self._pending = background.start("reading the GPUs", self._read())
                await asyncio.shield(self._pending)
        except TimeoutError:
            if clock.steady() - self._began >= _PATIENCE_S * 1000:
                self._publish(self._unknown())
            return False
        return True

    async def _read(self) -> None:
        try:
            readings = await _in_daemon_thread(lambda: self._poller.complete(self._gpus.read()))
        except Exception:
            log.exception("the GPUs could not be read")
            readings = self._unknown()
        self._pending = None
        self._publish(readings)

    def _publish(self, readings: Readings) -> None:
        self.latest = readings
        for subscriber in self._subscribers:
            try:
                subscriber(readings)
            except Exception:
                log.exception("a reading of the GPUs could not be used")

    def _unknown(self) -> Readings:
        """Returns readings with no values. A fault stays, and a driver that hangs for long is one."""
        hung = clock.steady() - self._began >= _HUNG_MS
        blank = GpuReading(fault="has a driver that does not answer" if hung else None)
        faulty = {one: reading for one, reading in self.latest.items() if reading.fault}
        return {device.id: faulty.get(device.id, blank) for device in self._gpus.devices}


def _in_daemon_thread(read: Callable[[], Readings]) -> asyncio.Future[Readings]:
    """Unlike `asyncio.to_thread`, lets the process exit while the function hangs."""
    future: Future[Readings] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="gpus", daemon=True).start()
    return asyncio.wrap_future(future)
