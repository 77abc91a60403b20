"""Chooses the CPUs to which an attempt is pinned. A CPU is one hardware thread."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dibs.model.text.units import WHOLE


class Cpu(NamedTuple):
    id: int
    core: int
    """The lowest id among the CPUs that share a physical core."""
    node: int = 0
    """The NUMA node, whose CPUs have the same memory nearest to them."""


class Pinning(NamedTuple):
    """The CPUs of one attempt, and the thousandths of a CPU that it was granted."""

    cpus: tuple[int, ...] = ()
    amount: int = 0

    def shares(self) -> Iterable[tuple[int, int]]:
        """Divides the amount among the CPUs. The last CPU holds any fraction."""
        if self.amount > len(self.cpus) * WHOLE:
            return ((cpu, self.amount // len(self.cpus)) for cpu in self.cpus)
        return ((cpu, min(WHOLE, self.amount - n * WHOLE)) for n, cpu in enumerate(self.cpus))


def usable_cpus(sysfs: str = "/sys/devices/system/cpu") -> list[Cpu]:
    """Lists the CPUs that this process may use. Where the kernel says nothing, each is a core."""
    found = []
    for number in sorted(os.sched_getaffinity(0)):
        folder, core = Path(sysfs, f"cpu{number}"), number
        with suppress(OSError, ValueError):
            core = int((folder / "topology/thread_siblings_list").read_text().replace("-", ",").split(",")[0])
        node = min((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), default=0)
        found.append(Cpu(number, core, node))
    return found


class CpuChooser:
    """Spreads the CPUs that a worker offers over those that it has."""

    def __init__(self, cpus: Sequence[Cpu], offered: int) -> None:
        first_threads = list({cpu.core: cpu for cpu in reversed(cpus)}.values())
        # A worker that offers no more CPUs than it has cores can give each a core to itself.
        self._cpus = first_threads if offered <= len(first_threads) * WHOLE else cpus
        self._overbooked = offered > len(cpus) * WHOLE

    def choose(self, amount: int, near: Collection[int], taken: Iterable[Pinning]) -> Pinning:
        """Chooses the least loaded CPUs.

        Among equals it prefers those that are `near`, then the emptiest node, then whole idle cores. A
        fraction joins other fractions where it fits, which keeps whole CPUs free.
        """
        load, core_load, node_room = Counter[int](), Counter[int](), Counter[int]()
        for pinning in taken:
            for number, share in pinning.shares():
                load[number] += share
        for cpu in self._cpus:
            core_load[cpu.core] += load[cpu.id]
            node_room[cpu.node] += WHOLE - load[cpu.id]

        def rank(cpu: Cpu) -> tuple[int, ...]:
            place = -node_room[cpu.node], cpu.node, core_load[cpu.core], cpu.core
            return load[cpu.id], cpu.id not in near, *place

        ranked = [cpu.id for cpu in sorted(self._cpus, key=rank)]
        whole, fraction = divmod(amount, WHOLE)
        chosen, rest = ranked[:whole], ranked[whole:]
        if fraction and rest:
            fitting = [] if self._overbooked else [one for one in rest if load[one] + fraction <= WHOLE]
            chosen.append(max(fitting, key=lambda one: (one in near, load[one]), default=rest[0]))
        return Pinning(tuple(chosen), amount)
