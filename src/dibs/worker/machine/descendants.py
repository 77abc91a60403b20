"""Lists this process's descendants, and tells cheaply whether any of them has run since the last look."""

import os

from dibs.worker.machine import linux


class Descendants:
    """A process that has not run has neither grown nor started another, so it need not be measured again."""

    def __init__(self) -> None:
        self.pids: list[int] = []
        self.version = 0
        """Rises with each refresh that finds that the processes may have changed."""
        self._clocks: list[int | None] | None = None

    def invalidate(self) -> None:
        """Call this after starting a child, since only the descendants' clocks are watched."""
        self._clocks = None

    def refresh(self) -> None:
        # The clocks are read first, so a process that starts another during the listing is caught next time.
        clocks = [linux.cpu_clock_ns(pid) for pid in self.pids]
        if clocks != self._clocks or None in clocks:
            before, self.pids = self.pids, linux.descendants(os.getpid())
            self._clocks = clocks if self.pids and self.pids == before else None
            self.version += 1
