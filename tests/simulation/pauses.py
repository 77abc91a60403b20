"""A simulated keeper's side of pausing, which outlives its worker. Steps take time, and may fail."""

from dibs.model.jobs.pauses import given_back, while_paused
from dibs.model.protocol.worker_messages import PauseState


class PausedProcess:
    """The pauses of one process."""

    def __init__(self, world, host, key):
        self._world, self._host, self._key = world, host, key
        self.order = self.answer = self._frozen_at = None
        self.lends = False
        """Whether the process has given its CPUs and GPUs up."""
        self._stopped_ms = 0
        self._cancel = self._thaw = lambda: None

    def stopped_ms(self):
        return self._stopped_ms + (0 if self._frozen_at is None else self._world.now - self._frozen_at)

    def held(self, grant):
        return while_paused(grant) if self.lends else grant

    def obey(self, order):
        self._cancel()
        self.order, self.answer = order, None
        if self._frozen_at is None:
            self._frozen_at, self._thaw = self._world.now, self._host.freeze(self._key)
        if self.lends and not order.paused:
            self._host.checkers.taking_capacity(
                self._host, given_back(self._host.processes[self._key][0].grant)
            )
            self.lends = False
        self._cancel = self._world.later(self._world.rng.choice([1, 1, 50, 1500]), self._settle)
        self._host.on_pause_step()

    def _settle(self):
        if self._key not in self._host.processes:
            return
        fails = self.order.paused and not self.lends and self._world.rng.random() < 0.1
        self.lends = self.order.paused and not fails
        if not self.lends:
            self._stopped_ms, self._frozen_at = self.stopped_ms(), None
            self._thaw()
        self._world.note("paused" if self.lends else "failed to pause" if fails else "resumed", self._key)
        self.answer = PauseState(
            self._key, self.order.number, self.lends, 0, self.stopped_ms(), "it is traced" if fails else None
        )
        self._host.on_pause_step()
        self._host.pause_settled(self.answer)
