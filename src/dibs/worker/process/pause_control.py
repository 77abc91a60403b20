"""Passes orders to pause and resume on to keepers, and checks their answers against the GPUs' readings."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec import json

from dibs.model.errors import InvalidError
from dibs.model.protocol.worker_messages import PauseState, SetPaused
from dibs.model.text.escaping import printable
from dibs.system import background
from dibs.system.home import Home, save
from dibs.worker.keeper.protocol import ChangePause
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.machine.gpus.monitor import GpuMonitor
from dibs.worker.pool.pool import Pool
from dibs.worker.process import checkpoint_proof
from dibs.worker.process.state import WorkerStateMachine

log = logging.getLogger(__name__)

_RETRY_S = 0.05


class PauseControl:
    """The part of a worker between its state machine and `dibs.worker.keeper.pausing.pauser`."""

    def __init__(
        self,
        gpus: Gpus,
        monitor: GpuMonitor,
        state: WorkerStateMachine,
        pool: Pool,
        settle: Callable[[PauseState], None],
    ) -> None:
        self._gpus, self._monitor, self._state, self._pool, self._settle = gpus, monitor, state, pool, settle
        self.on_gpus = False
        """Whether the worker has proved that it can pause jobs on GPUs."""
        self.gpu_trouble: str | None = None
        """Why the proof has failed, if it was tried."""

    async def examine(self, home: Home) -> None:
        """Tries out a checkpoint on one of the GPUs. Call it again when they change."""
        self.gpu_trouble = await asyncio.to_thread(checkpoint_proof.trouble, self._gpus, self._monitor.latest)
        self.on_gpus = self.gpu_trouble is None
        with suppress(OSError):  # This is for `dibs doctor`, since a worker's token may not list the workers.
            save(home.gpu_pause_trouble, json.encode(self.gpu_trouble))
        if self.gpu_trouble:
            log.warning("jobs on GPUs cannot be paused: %s", self.gpu_trouble)

    def send(self, order: SetPaused) -> None:
        if not self._try_to_send(order):
            background.start("passing on a pause", self._send_later(order))

    async def _send_later(self, order: SetPaused) -> None:
        """Waits while the attempt's files are being fetched, or its keeper is starting."""
        while self._state.awaits(order) and not self._try_to_send(order):
            await asyncio.sleep(_RETRY_S)

    def _try_to_send(self, order: SetPaused) -> bool:
        devices = self._state.granted_devices(order.key) if order.paused else []
        if devices and not (self.on_gpus and self._gpus.uuids.keys() >= set(devices)):
            change = ChangePause(order, refusal="its worker does not pause jobs on GPUs")
        else:
            change = ChangePause(order, tuple(self._gpus.uuids[one] for one in devices))
        try:
            return self._pool.change_pause(change)
        except InvalidError as error:
            self._settle(
                PauseState(order.key, order.number, False, failure=error.message if order.paused else None)
            )
            return True

    def on_answer(self, answer: PauseState) -> None:
        if answer.failure:
            answer.failure = printable(answer.failure[:1000])
            log.warning(
                "job %d cannot be paused: %s", answer.key[0], answer.failure, extra={"job": answer.key[0]}
            )
        if answer.paused and self._state.granted_devices(answer.key):
            background.start("reading the GPUs of a paused attempt", self._settle_after_reading(answer))
        else:
            self._settle(answer)

    async def _settle_after_reading(self, answer: PauseState) -> None:
        """A reading from before the pause would show the attempt on GPUs that are no longer its own."""
        while not await self._monitor.refresh():
            pass
        self._settle(answer)
