"""Catches bursts of work on the GPUs whose driver keeps no samples, such as AMD's, by asking often."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from dibs.system import clock
from dibs.worker.machine.gpus.driver import GpuReading

_PAUSE_S = 0.1
_LONGEST_GAP_MS = 1000
"""A longer gap between two polls may hide work, so it counts as work."""


class BusyPoller:
    """Polls, in a thread, the cards that have been idle since their last reading."""

    def __init__(self, utilisation: Callable[[str], float | None]) -> None:
        self._utilisation = utilisation
        self._idle_at: dict[str, int] = {}
        """The cards that no poll has found busy, each with the time of its last poll."""
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def complete(self, readings: Mapping[str, GpuReading]) -> dict[str, GpuReading]:
        """Fills in `worked` where the driver has not, and watches those cards until the next call."""
        now = clock.steady()
        polled = {
            one: its for one, its in readings.items() if its.worked is None and its.utilisation is not None
        }
        with self._lock:
            idle = {one for one, at in self._idle_at.items() if now - at <= _LONGEST_GAP_MS}
            self._idle_at = {one: now for one, reading in polled.items() if not reading.utilisation}
        if self._idle_at:
            self._wake.set()
            if not self._thread:
                self._thread = threading.Thread(target=self._keep_polling, name="gpu polls", daemon=True)
                self._thread.start()
        completed = {
            one: replace(its, worked=one not in idle or bool(its.utilisation)) for one, its in polled.items()
        }
        return {**readings, **completed}

    def _keep_polling(self) -> None:
        while self._wake.wait():
            time.sleep(_PAUSE_S)
            with self._lock:
                if not (cards := list(self._idle_at)):
                    self._wake.clear()
            for one in cards:
                is_idle, now = self._utilisation(one) == 0, clock.steady()
                with self._lock:
                    if now - self._idle_at.pop(one, -_LONGEST_GAP_MS) <= _LONGEST_GAP_MS and is_idle:
                        self._idle_at[one] = now
