"""Renders the site's metrics in Prometheus's text format.

Each label's values come from a fixed list, except in the metrics of a limited number of running jobs.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

import dibs
from dibs.core.view import (
    SchedulerView,
)
from dibs.model import limits
from dibs.model.records import JobRecord
from dibs.model.resources import CPU, DISK, GPU, MEM, amounts_to_json
from dibs.model.states import ENDED, LIVE_CLAIM, Kind, Reason, State
from dibs.server.admin.views import worker_state
from dibs.server.monitoring.counters import Counters, Histogram
from dibs.server.process.state import LeaderServices, ServerProcess
from dibs.server.stats import views as stats_views
from dibs.system import clock

_JOBS_AT_A_TIME = 10_000
_LIVE = [state for state in State if state not in ENDED]
_WORKER_STATES = ("ready", "paused", "draining", "drained", "offline", "lost")
_CAPACITY_METRICS = {
    CPU: ("dibs_cpus", "CPUs"),
    MEM: ("dibs_memory_bytes", "Memory"),
    DISK: ("dibs_disk_bytes", "Disk space"),
    GPU: ("dibs_gpus", "GPUs"),
}
_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


async def render(process: ServerProcess) -> bytes:
    """Returns the metrics. A standby does not know the queue, so it reports only on its own process."""
    leader, version = process.leading, dibs.__version__
    families: list[Metric] = [
        _labelled(
            GaugeMetricFamily, "dibs_build_info", "The server's version.", "version", [version], {version: 1}
        ),
        GaugeMetricFamily(
            "dibs_leader", "1 on the server that leads, and 0 on a standby.", int(bool(leader))
        ),
    ]
    if leader:
        view = leader.commit_loop.view
        families += [*_queue(view), *_fleet(view), *_history(leader.commit_loop.counters), *_use(leader)]
        tasks = await _count_tasks(list(view.jobs.values()))
        families.append(
            _labelled(GaugeMetricFamily, "dibs_tasks", "Tasks that are live.", "state", _LIVE, tasks)
        )
    registry = CollectorRegistry()
    registry.register(_Collected(families))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


async def _count_tasks(jobs: list[JobRecord]) -> Counter[str]:
    """Counts the live tasks by state, in batches, so that a million jobs do not delay a commit."""
    counts: Counter[str] = Counter()
    for first in range(0, len(jobs), _JOBS_AT_A_TIME):
        if first:
            await asyncio.sleep(0)
        some = jobs[first : first + _JOBS_AT_A_TIME]
        counts.update({state.value: sum(map(attrgetter(state), some)) for state in _LIVE})
    return counts


def _labelled(
    kind: _Family, name: str, text: str, label: str, values: Iterable[str], counts: Mapping[str, float]
) -> Metric:
    """Returns a metric with a sample for every label value, even 0, so a counter's first rise is seen."""
    family = kind(name, text, labels=[label])
    for value in map(str, values):
        family.add_metric([value], counts.get(value, 0))
    return family


def _queue(view: SchedulerView) -> Iterator[Metric]:
    now = clock.now()
    oldest = view.oldest_queued_at() or now
    yield GaugeMetricFamily(
        "dibs_longest_wait_seconds", "The longest wait of a lane's first task.", max(0, now - oldest) / 1000
    )
    yield GaugeMetricFamily("dibs_jobs", "Jobs that have not ended.", len(view.jobs))
    kinds = Counter[str](claim.kind for claim in view.claims.values() if claim.state in LIVE_CLAIM)
    yield _labelled(GaugeMetricFamily, "dibs_claims", "Claims that have not ended.", "kind", Kind, kinds)


def _fleet(view: SchedulerView) -> Iterator[Metric]:
    workers = view.workers.values()
    states = Counter(map(worker_state, workers))
    yield _labelled(
        GaugeMetricFamily, "dibs_workers", "Workers that are known.", "state", _WORKER_STATES, states
    )
    aside = sum(bool(worker.set_aside) for worker in workers)
    yield GaugeMetricFamily("dibs_workers_set_aside", "Workers on which jobs keep failing to start.", aside)
    faulty = sum(len(worker.gpus.faults) for worker in workers)
    yield GaugeMetricFamily("dibs_gpus_set_aside", "GPUs that have a fault.", faulty)
    outside = sum(len(worker.gpus.foreign) for worker in workers)
    yield GaugeMetricFamily("dibs_gpus_used_outside", "GPUs that are in use outside dibs.", outside)
    available = {worker: worker.available for worker in workers if worker.usable}
    for resource, (name, what) in _CAPACITY_METRICS.items():
        capacity: Counter[str] = Counter()
        for worker in workers:
            free = max(0, worker.free.get(resource, 0))
            capacity["used"] += worker.total.get(resource, 0) - free
            usable = max(0, available[worker].get(resource, 0)) if worker.usable else 0
            capacity["free"] += usable
            capacity["unavailable"] += free - usable
        shown = {state: amounts_to_json([(resource, amount)])[resource] for state, amount in capacity.items()}
        text = f"{what} of all workers."
        yield _labelled(GaugeMetricFamily, name, text, "state", ("used", "free", "unavailable"), shown)


def _use(leader: LeaderServices) -> Iterator[Metric]:
    """Yields what running attempts and leases are using. A figure that is unknown has no sample."""
    runs = [
        run for run in stats_views.all_runs(leader.commit_loop.view) if leader.recorder.fresh(run.attempt.key)
    ]
    runs.sort(key=lambda run: (GPU not in dict(run.grant), run.attempt.started_at))
    found = stats_views.describe(leader.commit_loop, leader.recorder, runs[: limits.METRICS_RUNS])
    # Prometheus gives the label `job` to the target that it scrapes.
    each = [({"id": one.job, "kind": one.kind, "user": one.user, "worker": one.worker}, one) for one in found]
    gpus = [(labels | {"gpu": gpu.id}, gpu) for labels, one in each for gpu in one.gpus]
    for name, text, values in (
        ("cpus", "CPUs that a job or lease is using.", [(labels, one.cpu) for labels, one in each]),
        ("memory_bytes", "Memory that a job or lease is using.", [(labels, one.mem) for labels, one in each]),
        (
            "gpu_idle_seconds",
            "Time for which all its GPUs have been idle.",
            [(labels, one.idle_s) for labels, one in each],
        ),
        (
            "gpu_utilisation",
            "Its use of one GPU, from 0 to 1.",
            [(labels, gpu.utilisation) for labels, gpu in gpus],
        ),
        ("gpu_memory_bytes", "Its use of one GPU's memory.", [(labels, gpu.mem) for labels, gpu in gpus]),
    ):
        family = GaugeMetricFamily(f"dibs_job_{name}", text)
        for labels, value in values:
            if value is not None:
                family.add_sample(family.name, labels, value)
        yield family


def _history(counters: Counters) -> Iterator[Metric]:
    yield _histogram("dibs_wait_seconds", "Time that each attempt spent in the queue.", counters.waits)
    yield _histogram("dibs_decision_seconds", "The scheduler's time for each event.", counters.decisions)
    yield _histogram(
        "dibs_commit_seconds", "Time for each transaction, with its decisions.", counters.commits
    )
    yield CounterMetricFamily("dibs_commit_failures", "Transactions that failed.", counters.failed_commits)
    for name, text, label, values, counts in (
        ("tasks_ended", "Tasks that ended.", "state", sorted(ENDED), counters.tasks),
        ("attempts_ended", "Attempts that ended.", "result", [State.SUCCEEDED, *Reason], counters.attempts),
        ("cache_lookups", "Tasks with --cache that ended.", "result", ["hit", "miss"], counters.cache),
        (
            "webhook_calls",
            "Attempts to call webhooks.",
            "result",
            ["delivered", "retried", "failed"],
            counters.webhooks,
        ),
        ("mails", "Attempts to send mail.", "result", ["delivered", "retried", "failed"], counters.mails),
        (
            "trace_exports",
            "Attempts to export a batch of spans.",
            "result",
            ["delivered", "retried", "failed"],
            counters.exports,
        ),
    ):
        yield _labelled(CounterMetricFamily, f"dibs_{name}", text, label, values, counts)


def _histogram(name: str, text: str, seen: Histogram) -> Metric:
    buckets = zip([*map(str, seen.bounds_s), "+Inf"], accumulate(seen.counts), strict=True)
    return HistogramMetricFamily(name, text, list(buckets), seen.sum_s)
