"""What the scheduler sees: the heads of the queue in their order, and each worker's window and budget."""

from itertools import islice

from msgspec import Struct

from dibs.core.explain import explain
from dibs.core.queue import Lane
from dibs.core.worker import Run, Worker
from dibs.model import clock
from dibs.model.resources import shape_to_json
from dibs.model.states import State
from dibs.server.bodies import Amounts
from dibs.server.context import Term
from dibs.server.targets import task_id

_LANES_SHOWN = 50


class LaneView(Struct):
    head: str
    phase: str
    """What it waits to do: `prepare` or `run`."""
    tasks: int
    user: str
    priority: int
    kind: str | None
    needs: Amounts
    why: str


class WindowView(Struct):
    worker: str
    running: int
    prepare_slots: int
    preparing: list[str]
    ready: list[str]
    """Prepared, or sent ahead for being very short."""
    earmarked_for: list[str]


class QueueView(Struct):
    lanes: list[LaneView]
    """The first fifty of each phase."""
    windows: list[WindowView]
    file_store_used: int
    file_store_size: int
    selector: str | None
    selector_trouble: str | None


def queue(term: Term) -> QueueView:
    core = term.site.core

    def lane_view(lane: Lane, phase: str) -> LaneView:
        terms, head = lane.terms, lane.head
        name = str(head.job) if terms.lease else task_id(term.site.store, head.job, head.first)
        why = explain(core, head, clock.now(), briefly=True).short
        return LaneView(
            name,
            phase,
            lane.tasks,
            terms.user,
            terms.priority,
            terms.shape.kind,
            shape_to_json(terms.shape)[0],
            why,
        )

    def window_view(worker: Worker) -> WindowView:
        def ids(runs: list[Run]) -> list[str]:
            return [task_id(term.site.store, run.span.job, run.span.first) for run in runs]

        runs = [*worker.staged.values(), *worker.window.values()]
        return WindowView(
            *(worker.name, len(worker.attempts()), worker.machine.prepare_slots),
            preparing=ids([run for run in runs if run.span.state is State.PREPARING]),
            ready=ids([run for run in runs if run.span.state is not State.PREPARING]),
            earmarked_for=[str(earmark.job) for earmark in core.placement.earmarks.get(worker, ())],
        )

    phases = (("run", core.ranking), ("prepare", core.staging.ranking))
    return QueueView(
        [
            lane_view(lane, phase)
            for phase, ranking in phases
            for lane in islice(ranking.heads(), _LANES_SHOWN)
        ],
        [window_view(worker) for worker in core.fleet.workers.values()],
        *(term.files.used_bytes, term.files.limit_bytes),
        *(core.policy.selector, term.selector.trouble if term.selector else None),
    )
