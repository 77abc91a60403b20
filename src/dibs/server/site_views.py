"""Describes workers, quotas and usage for the API."""

from collections import Counter
from collections.abc import Mapping

from dibs.core.scheduler import Scheduler
from dibs.core.shares import Share
from dibs.core.worker import Worker
from dibs.model.resources import CPU, DISK, GPU, MEM, amounts_to_json
from dibs.server.bodies import DeviceView, QuotaView, UsageView, WorkerView

_ALWAYS_SHOWN = dict.fromkeys((CPU, MEM, DISK, GPU), 0)


def workers(core: Scheduler, pids: Mapping[str, int]) -> list[WorkerView]:
    return [_worker(worker, pids.get(worker.name)) for worker in core.fleet.workers.values()]


def _worker(worker: Worker, pid: int | None) -> WorkerView:
    foreign = worker.status.foreign_devices
    total = _ALWAYS_SHOWN | worker.total
    # What an absent worker has free is unknown, and unknown is never reported as free.
    free = {name: max(0, worker.free.get(name, 0)) if worker.online else 0 for name in total}
    outside = f"GPU {', '.join(foreign)} in use outside dibs" if foreign else None
    return WorkerView(
        name=worker.name,
        pid=pid,
        state="ready" if worker.usable else "paused" if worker.online else "offline",
        status="; ".join(filter(None, (worker.trouble, outside))) or None,
        total=amounts_to_json(total.items()),
        free=amounts_to_json(free.items()),
        labels={"name": worker.name},
        devices=[
            DeviceView(
                gpu.id, gpu.model, gpu.mem_bytes, round(free[gpu.resource] / gpu.units, 3), gpu.id in foreign
            )
            for gpu in worker.machine.devices
        ],
        running=len(worker.attempts()),
    )


def quota(share: Share) -> QuotaView:
    account = share.account
    used = amounts_to_json((name, share.charged.get(name, 0)) for name, _ in account.quota.most)
    limits = amounts_to_json(account.quota.most)
    return QuotaView(account.user, limits, used, account.quota.weight, account.quota.max_priority)


def usage(core: Scheduler, now: int) -> list[UsageView]:
    running = Counter(
        run.span.terms.user for worker in core.fleet.workers.values() for run in worker.attempts()
    )
    queued: Counter[str] = Counter()
    for lane in core.queue.lanes.values():
        queued[lane.terms.user] += lane.tasks
    shares = {user: core.shares[user] for user in sorted(core.shares.keys() | queued)}
    weight = sum(share.account.quota.weight for share in shares.values())
    used_ms = sum(share.usage_ms(now) for share in shares.values())
    return [
        UsageView(
            user=user,
            weight=share.account.quota.weight,
            fair_share=share.account.quota.weight / weight,
            usage=share.usage_ms(now) / used_ms if used_ms else 0.0,
            holding=amounts_to_json(pair for pair in share.held.items() if pair[1]),
            running=running[user],
            queued=queued[user],
            cpu_hours=share.account.cpu_s / 3600,
            gpu_hours=share.account.gpu_s / 3600,
        )
        for user, share in shares.items()
    ]
