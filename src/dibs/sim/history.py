"""Builds a workload from a site's own history, as the API returns it.

Each task arrives at the time when it was queued, so the arrival time already includes any wait for other
jobs.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from dibs.model.records import Group, Quota, SchedulingSpec, WorkerInfo
from dibs.model.resources import GPU, Amounts, Device, amounts_from_json, shape_from_json
from dibs.model.text.units import SECOND
from dibs.sim.workload import Arrival, Workload

Json = Mapping[str, Any]


def read(
    tasks: Iterable[Json], workers: Iterable[Json], quotas: Iterable[Json], groups: Iterable[Json] = ()
) -> Workload:
    return Workload(
        [_arrival(task) for task in tasks],
        [_machine(worker) for worker in workers],
        quotas={None if one["user"] == "*" else one["user"]: _quota(one) for one in quotas},
        groups=[
            Group(one["name"], tuple(one["members"]), _quota(one), _amounts(one["guarantee"]))
            for one in groups
        ],
    )


def _amounts(amounts: Mapping[str, float]) -> Amounts:
    return tuple(amounts_from_json(amounts).items())


def _quota(shown: Json) -> Quota:
    return Quota(_amounts(shown["limits"]), shown["weight"])


def _arrival(task: Json) -> Arrival:
    spec = SchedulingSpec(
        user=task["user"],
        shape=shape_from_json(task["needs"], task["needs_up_to"]),
        grace_ms=round(task["grace_s"] * SECOND),
        lost_retries=0,
        limit_ms=task["time_s"] and round(task["time_s"] * SECOND),
        priority=task["priority"],
        preemptible=task["preemptible"],
        pausable=task.get("pausable", False),  # A server of version 0.1.0 does not say.
    )
    queued_at = round(datetime.fromisoformat(task["queued_at"]).timestamp() * SECOND)
    return Arrival(task["id"], queued_at, max(1, round(task["run_s"] * SECOND)), spec)


def _machine(worker: Json) -> WorkerInfo:
    total = tuple(pair for pair in amounts_from_json(worker["total"]).items() if pair[0] != GPU)
    return WorkerInfo(
        worker["name"], total, tuple(Device(gpu["id"], gpu["mem"]) for gpu in worker["devices"])
    )
