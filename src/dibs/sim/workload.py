"""The input of a replay: tasks with their true run times, and the workers to run them on."""

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.model.errors import InvalidError
from dibs.model.records import Group, Quota, SchedulingSpec, WorkerInfo
from dibs.model.resources import CPU, Device, Needs, parse_amounts


class Arrival(Struct, frozen=True):
    id: str
    submitted_at: int
    run_ms: int
    spec: SchedulingSpec


class Workload(Struct):
    arrivals: list[Arrival]
    machines: list[WorkerInfo]
    skipped: int = 0
    quotas: dict[str | None, Quota] = field(default_factory=dict)
    """The quotas by user. None has the default quota."""
    groups: list[Group] = field(default_factory=list)


def resized(
    workload: Workload,
    workers: int | None = None,
    cpus: str | None = None,
    mem: str | None = None,
    gpus: int | None = None,
) -> Workload:
    """Returns the workload with other workers. If `workers` is given, all are copies of the first."""
    amounts = parse_amounts(Needs(cpu=cpus, mem=mem).given())
    machines = workload.machines or [WorkerInfo("worker", ())]
    if workers is not None:
        machines = [replace(machines[0], name=f"worker{number}") for number in range(workers)]
    changed = []
    for machine in machines:
        total, devices = dict(machine.total) | amounts, machine.devices
        if not total.get(CPU):
            raise InvalidError("the size of the machine is unknown", "give it with --cpus")
        if gpus is not None:
            devices = tuple(
                Device(str(one), devices[0].mem_bytes if devices else None) for one in range(gpus)
            )
        changed.append(WorkerInfo(machine.name, tuple(total.items()), devices))
    return replace(workload, machines=changed)
