"""Describes workers and usage for the API."""

from collections import Counter
from collections.abc import Callable, Mapping

from dibs.core.view import (
    SchedulerView,
    Worker,
)
from dibs.model.resources import CPU, DISK, GPU, MEM, Device, amounts_to_json
from dibs.server.api.schemas import UsageView
from dibs.server.engine.sessions import Sessions
from dibs.server.fleet.schemas import (
    DeviceView,
    Door,
    OutsiderView,
    ProviderView,
    WorkerView,
    allocation_view,
)
from dibs.server.history.usage import all_time_hours

_ALWAYS_SHOWN = dict.fromkeys((CPU, MEM, DISK, GPU), 0)


def workers(view: SchedulerView, sessions: Sessions) -> list[WorkerView]:
    return [worker_view(worker, sessions) for worker in view.workers.values()]


def providers(view: SchedulerView) -> list[ProviderView]:
    largest = {name: view.largest_worker(name) for name in view.providers}
    return [
        ProviderView(name, amounts_to_json(one.whole), dict(one.labels), view.providers[name].max_allocations)
        for name, one in largest.items()
    ]


def worker_state(worker: Worker) -> str:
    if not worker.online:
        if worker.machine.drained and not worker.attempts():
            return "drained"  # Stopping a worker that has been drained is maintenance, and not a failure.
        return "lost" if worker.lost else "offline"
    if worker.machine.drained:
        return "draining" if worker.runs else "drained"
    return "ready" if worker.usable else "paused"


def worker_view(worker: Worker, sessions: Sessions) -> WorkerView:
    machine, available, session = worker.machine, worker.available, sessions.open.get(worker.name)
    total = _ALWAYS_SHOWN | dict(worker.whole)
    # What an absent worker has free is unknown, and unknown is never reported as free.
    free = {name: max(0, available.get(name, 0)) if worker.online else 0 for name in total}
    devices = [_device_view(worker, gpu, free[gpu.resource]) for gpu in machine.devices]
    trouble = worker.fault if worker.online else sessions.mismatched.get(worker.name)
    stopped = "stopped" if not worker.online and worker_state(worker) == "drained" else None
    enforcement = session.enforcement if session else {}
    return WorkerView(
        name=worker.name,
        pid=session.pid if session else None,
        version=session.version if session else None,
        state=worker_state(worker),
        online=worker.online,
        drained_by=machine.drained_by,
        drain_reason=machine.drain_reason,
        status="; ".join(
            filter(None, (stopped, trouble, machine.drained_by and machine.drain_note, *_gpu_notes(devices)))
        )
        or None,
        total=amounts_to_json(total.items()),
        free=amounts_to_json(free.items()),
        labels=dict(worker.labels),
        devices=devices,
        running=len(worker.attempts()),
        address=machine.address,
        users=None if machine.users is None else list(machine.users),
        attached=list(machine.attached),
        door=Door(*session.door) if session and session.door else None,
        allocation=allocation_view(worker.allocation),
        enforces=[name for name, why_not in enforcement.items() if why_not is None],
        not_enforced={name: why_not for name, why_not in enforcement.items() if why_not is not None},
        pauses_gpus=machine.pauses_gpus,
        gpu_pause_trouble=session.gpu_pause_trouble if session else None,
    )


def _device_view(worker: Worker, gpu: Device, free: int) -> DeviceView:
    view = DeviceView(
        gpu.id, gpu.model, gpu.mem_bytes, round(free / gpu.units, 3), gpu.id in worker.gpus.foreign
    )
    if status := worker.gpus.statuses.get(gpu.id):
        view.fault = status.fault
        view.outsiders = [
            OutsiderView(one.pid, one.program, one.account, one.attempt[0] if one.attempt else None)
            for one in status.outsiders
        ]
    view.status = worker.gpus.state_of(gpu.id) if view.fault or view.foreign else None
    return view


def _gpu_notes(devices: list[DeviceView]) -> list[str]:
    """Describes the GPUs that are set aside or in use outside dibs, with those that are alike together."""
    alike: dict[str, list[str]] = {}
    for device in devices:
        if device.status:
            words = device.status if device.fault else device.status.removeprefix("is ")
            alike.setdefault(words, []).append(device.id)
    return [f"GPU {', '.join(ids)} {words}" for words, ids in alike.items()]


def usage(
    view: SchedulerView,
    now: int,
    strangers: Callable[[set[str]], set[str]],
    idle_gpu_hours: Mapping[str, float],
) -> list[UsageView]:
    """Lists the users. A name that only a quota or a group mentions may be mistyped, and is left out."""
    running = Counter(
        run.task_range.spec.user for worker in view.workers.values() for run in worker.attempts()
    )
    hours = all_time_hours(view, now)
    queued = view.queued_by_user()
    users = {*view.users, *queued}
    shares = {user: view.share(user) for user in sorted(users - strangers(users))}
    due = view.fair_shares(shares)
    used_ms = sum(share.usage_ms(now) for share in shares.values())
    return [
        UsageView(
            user=user,
            weight=share.weight,
            fair_share=due[user],
            usage=share.usage_ms(now) / used_ms if used_ms else 0.0,
            holding=amounts_to_json(pair for pair in share.held.items() if pair[1]),
            running=running[user],
            queued=queued[user],
            cpu_hours=hours[user][0],
            gpu_hours=hours[user][1],
            idle_gpu_hours=min(hours[user][1], idle_gpu_hours.get(user, 0.0)),
        )
        for user, share in shares.items()
    ]
