"""Notices when the server itself was at fault for a silence, so that nobody else is timed out for it."""

from dibs.core.events import Tick

_STALL_MS = 100
"""A commit that takes longer, as on a disk that a job is flooding, is not held against leases."""
_LONGEST_PULSE_MS = 1000


class OutageDetector:
    """Tells three outages apart: a frozen process, a slow commit, and a NATS link that carries nothing.

    The commit loop calls `check` at least once a pulse, so a longer gap between calls means that the process
    was frozen. All times are on the monotonic clock.
    """

    def __init__(self, heartbeat_ms: int, now: int) -> None:
        self.pulse_ms = min(_LONGEST_PULSE_MS, heartbeat_ms)
        self.link_proved_at: int | None = None
        """When NATS last proved that it carries packets. None on a site that has no fleet."""
        self.link_up = True
        self._awake_at = now
        self._stalled_ms = self._frozen_ms = 0

    def note_link(self, now: int) -> None:
        self.link_proved_at = now

    def note_commit(self, took_ms: int) -> None:
        self._stalled_ms = took_ms

    @property
    def was_frozen(self) -> bool:
        return self._frozen_ms > 0

    def check(self, now: int) -> bool:
        """Gives True if an outage has just ended, and so every worker's timeout must start again."""
        if frozen := now - self._awake_at > 2 * self.pulse_ms:
            self._frozen_ms += now - self._awake_at
        link_up = self.link_proved_at is None or now - self.link_proved_at <= 2 * self.pulse_ms
        ended = frozen or (link_up and not self.link_up)
        self._awake_at, self.link_up = now, link_up
        return ended

    def take_pause(self) -> Tick | None:
        """Gives the event that tells the scheduler of the time that was lost since the last call, if any."""
        pause = Tick(self._stalled_ms, self.was_frozen, self._frozen_ms)
        self._stalled_ms = self._frozen_ms = 0
        return pause if pause.outage or pause.stalled_ms > _STALL_MS else None
