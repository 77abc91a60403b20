"""Earmarks capacity for a job with `--nodes`, whose ranks start together, each on a worker of its own."""

from collections.abc import Callable, Iterable
from itertools import chain, islice

from dibs.core.placement.earmarks import Earmark, Earmarks, earmark_rank, plan
from dibs.core.queue.queue import Lane
from dibs.core.workers.fleet import FEW, Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.text.timestamps import NEVER


def possible(lane: Lane, fleet: Fleet, now: int) -> bool:
    """Whether enough workers could ever free the capacity, if no other lane had earmarks on them."""
    plans = (plan(lane, worker, now) for worker in fleet.eligible_workers(lane.spec.shape) if worker.usable)
    return len(list(islice(filter(None, plans), lane.spec.nodes))) == lane.spec.nodes


def earmark(
    lane: Lane,
    fleet: Fleet,
    had: Earmarks,
    taken: Earmarks,
    now: int,
    suits: Callable[[WorkerState], bool] | None,
) -> list[Earmark]:
    """Returns an earmark on each of the workers that are ready soonest, or none if there are too few.

    All the earmarks start when the last of those workers is ready.
    """
    nodes, large = lane.spec.nodes, len(fleet.workers) > FEW
    workers: Iterable[WorkerState] = fleet.workers.values()
    if large:
        own = {worker: None for worker, held in had.items() if any(one.lane is lane for one in held)}
        others = chain.from_iterable(fleet.earmark_candidates(lane.spec.shape, own))
        workers = chain(own, others)
    pools, workers = fleet.pools.gaps_for(lane, now), filter(suits, workers)
    plans = filter(None, (plan(lane, w, now, pools) for w in workers if w.usable and w not in taken))
    chosen = sorted(islice(plans, nodes) if large else plans, key=earmark_rank)[:nodes]
    if len(chosen) < nodes:
        return []
    start = max(one.start for one in chosen)
    for one in chosen:
        one.start, one.pinned = start, start == NEVER
    return chosen
