"""The input of a replay: tasks with their true run times, and the workers to run them on."""

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.model.errors import InvalidError
from dibs.model.records import Group, Quota, SchedulingSpec, WorkerInfo
from dibs.model.resources import CPU, Device, Needs, Shape, parse_amounts

MOST_WORKERS = 100_000
MOST_GPUS = 1024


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

    def add(self, job: Arrival | None) -> None:
        """Adds a job, or counts None as a job that was skipped."""
        if job:
            self.arrivals.append(job)
        else:
            self.skipped += 1


def arrival(
    job: str,
    user: str,
    submitted_at: int,
    run_ms: int,
    shape: Shape,
    limit_ms: int | None,
    queue_timeout_ms: int | None = None,
    nodes: int = 1,
) -> Arrival | None:
    """Returns a job of a trace, whose run is cut at its limit, or None if it has no run time."""
    if run_ms <= 0:
        return None
    spec = SchedulingSpec(
        user,
        shape,
        grace_ms=0,
        lost_retries=0,
        limit_ms=limit_ms or None,
        queue_timeout_ms=queue_timeout_ms,
        nodes=nodes,
    )
    return Arrival(job, submitted_at, min(run_ms, limit_ms or run_ms), spec)


def all_pausable(workload: Workload) -> Workload:
    """Returns the workload with every job pausable, apart from those on several workers."""
    arrivals = [
        replace(one, spec=replace(one.spec, pausable=True, preemptible=True)) if one.spec.nodes == 1 else one
        for one in workload.arrivals
    ]
    return replace(workload, arrivals=arrivals)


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
            raise InvalidError("the size of the machine is unknown", "give --machines FILE, or --cpus")
        if gpus is not None:
            devices = tuple(
                Device(str(one), devices[0].mem_bytes if devices else None) for one in range(gpus)
            )
        changed.append(WorkerInfo(machine.name, tuple(total.items()), devices))
    return replace(workload, machines=changed)
