"""Builds the three arguments of a selector: the task's shape, the worker, and the worker's present state."""

from collections import Counter
from collections.abc import Iterable, Sequence

from dibs.core.view import Run, Worker
from dibs.model.file_trees import Entry
from dibs.model.resources import Shape, amounts_to_json, shape_to_json
from dibs.model.text.escaping import unpack
from dibs.server.selectors.plugin import Json
from dibs.server.selectors.readings import MachineReading


def of_shape(shape: Shape) -> Json:
    needs, up_to = shape_to_json(shape)
    return {
        "needs": needs,
        "needs_up_to": up_to,
        "require": shape.conditions,
        "kind": shape.kind,
        "user": shape.user,
    }


def of_worker(worker: Worker) -> Json:
    return {"name": worker.name, "labels": dict(worker.labels), "total": amounts_to_json(worker.whole)}


def of_state(
    worker: Worker, reading: MachineReading, inputs: Sequence[Entry], upstream: Iterable[int]
) -> Json:
    """`upstream` has the jobs whose outputs the task is given."""
    available, held = worker.available, [reading.held.get(one.digest or "") for one in inputs]
    held_bytes = sum(one.size for one, is_held in zip(inputs, held, strict=True) if is_held)
    made = {-mark for mark, _ in worker.cached_inputs if mark < 0} if upstream else ()
    return {
        "free": amounts_to_json((name, max(0, available[name])) for name, _ in worker.whole),
        "free_disk": reading.free_disk_bytes,
        "load": reading.load,
        "running": _by_kind(worker.attempts()),
        "preparing": _by_kind(worker.staged.values()),
        "inputs": [
            {"path": unpack(one.path), "bytes": one.size, "held": is_held}
            for one, is_held in zip(inputs, held, strict=True)
        ],
        "held_bytes": None if None in held else held_bytes,
        "made_outputs": [job for job in upstream if job in made],
    }


def _by_kind(runs: Iterable[Run]) -> dict[str, int]:
    return Counter(run.task_range.spec.shape.kind or "" for run in runs)
