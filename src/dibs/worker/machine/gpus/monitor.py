"""Takes the worker's one periodic reading of its GPUs, and passes it to every part that subscribes."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from dibs.worker.machine.gpus.driver import GpuReading
from dibs.worker.machine.gpus.inventory import Gpus

log = logging.getLogger(__name__)

PERIOD_S = 2.0
_PATIENCE_S = 3.0
"""How long a reading may take before the GPUs' state counts as unknown."""

Readings = Mapping[str, GpuReading]
"""A reading for every device, by its id."""


class GpuMonitor:
    """Reads the GPUs every `PERIOD_S`. While a call to the driver hangs, every value is unknown."""

    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        self._subscribers: list[Callable[[Readings], None]] = []
        self._pending: asyncio.Future[Readings] | None = None
        self.latest: Readings = self._unknown()

    def subscribe(self, subscriber: Callable[[Readings], None]) -> None:
        """Has a function called on the event loop with each reading. The function must not block."""
        self._subscribers.append(subscriber)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.refresh()

    async def refresh(self) -> None:
        """Takes a reading now, and tells the subscribers. Returns in time even if the driver hangs."""
        if self._pending is None or self._pending.done():
            self._pending = _in_daemon_thread(self._gpus.read)
        pending = self._pending
        await asyncio.wait([pending], timeout=_PATIENCE_S)
        if pending.done() and (error := pending.exception()):
            log.error("the GPUs could not be read", exc_info=error)
        self.latest = pending.result() if pending.done() and not pending.exception() else self._unknown()
        for subscriber in self._subscribers:
            try:
                subscriber(self.latest)
            except Exception:
                log.exception("a reading of the GPUs could not be used")

    def _unknown(self) -> Readings:
        return {device.id: GpuReading() for device in self._gpus.devices}


def _in_daemon_thread(read: Callable[[], Readings]) -> asyncio.Future[Readings]:
    """Unlike `asyncio.to_thread`, lets the process exit while the function hangs."""
    future: Future[Readings] = Future()

    def work() -> None:
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="gpus", daemon=True).start()
    return asyncio.wrap_future(future)
