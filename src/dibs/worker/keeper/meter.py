"""Measures the CPU and memory that an attempt is using, each time that its worker asks."""

from msgspec.structs import replace

from dibs.model.records import Outcome
from dibs.system import clock
from dibs.worker.containers import engines
from dibs.worker.keeper.process_tree import ProcessTree
from dibs.worker.keeper.protocol import Measured
from dibs.worker.machine import linux

_LONGEST_MEAN_MS = 10_000
"""A mean over a longer time, as after a worker's restart, says too little about the present."""


class Meter:
    """Measures one attempt through its `ProcessTree`, or else through its Docker container.

    Docker's processes do not descend from the keeper, so the tree has only Docker's client.
    """

    def __init__(self, container: tuple[str, str, str | None] | None, began: int) -> None:
        self._docker = container if container and not engines.is_podman(container[0]) else None
        self._container_pid: int | None = None
        self._measured_at, self._cpu_ms = began, 0
        self._peak_bytes = 0

    @property
    def is_docker(self) -> bool:
        return self._docker is not None

    def measure(self, tree: ProcessTree) -> Measured:
        if not self._docker:
            cpu_ms, mem_bytes = tree.measure()
        elif pids := self.container_pids():
            cpu_ms, mem_bytes = sum(map(linux.cpu_ms, pids)), sum(map(linux.proportional_bytes, pids))
        else:
            return Measured(tree.key)
        now = clock.steady()
        passed_ms, used_ms = now - self._measured_at, max(0, cpu_ms - self._cpu_ms)
        self._measured_at, self._cpu_ms = now, cpu_ms
        self._peak_bytes = max(self._peak_bytes, mem_bytes)
        cpu = round(used_ms / passed_ms, 3) if 0 < passed_ms <= _LONGEST_MEAN_MS else None
        return Measured(tree.key, cpu, mem_bytes, self._container_pid)

    def container_pids(self) -> list[int]:
        """Lists the processes of the attempt's Docker container, if it has one."""
        if self._docker and not self._container_pid:
            self._container_pid = engines.first_pid(*self._docker)
        pid = self._container_pid
        return [pid, *linux.descendants(pid)] if pid and linux.parent(pid) else []

    def corrected(self, outcome: Outcome) -> Outcome:
        """Replaces the figures of Docker's client with the container's, as far as those were measured."""
        if not self._docker:
            return outcome
        cpu_ms = self._cpu_ms if self._peak_bytes else None
        return replace(outcome, peak_mem_bytes=self._peak_bytes or None, cpu_ms=cpu_ms)
