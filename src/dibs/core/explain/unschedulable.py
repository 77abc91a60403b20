"""Explains why no worker could ever run a task, for refusals and for `dibs why`."""

from collections import Counter

from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.errors import nearest
from dibs.model.labels import APPTAINER, CONTAINER, condition
from dibs.model.records import SchedulingSpec
from dibs.model.resources import CPU, DISK, GPU, MEM, PEAK, Shape, describe
from dibs.model.text.escaping import plural, quote_short
from dibs.model.text.units import WHOLE, format_amount, format_size

_WAIT = "--wait-for-worker to queue it until a suitable worker joins"
_VALUES_SHOWN = 8


def why_unschedulable(spec: SchedulingSpec, fleet: Fleet) -> tuple[str, str] | None:
    """Returns the cause and a hint, or None if enough workers could run the task."""
    shape = spec.shape
    if fleet.least_grant(shape):
        if spec.nodes == 1 or (count := sum(1 for _ in fleet.eligible_workers(shape))) >= spec.nodes:
            return None
        return (
            f"it needs {spec.nodes} workers, and only {count} could run it",
            f"ask for fewer, or use {_WAIT}",
        )
    workers = list(fleet.workers.values())
    if not workers:
        return "this site has no workers", f"use {_WAIT}"
    if shape.worker and shape.worker not in fleet.workers:
        hint = nearest(shape.worker, fleet.workers) or "see dibs worker ls"
        return f"there is no worker {quote_short(shape.worker)}", hint
    if found := unknown_label(shape.require, fleet):
        return found
    for text in shape.conditions:
        wanted = condition(text)
        if not any(wanted.holds(worker.labels) for worker in fleet.workers.values()):
            values = sorted({w.labels[wanted.key] for w in fleet.workers.values() if wanted.key in w.labels})
            return (
                f"no worker has {text}",
                f"{wanted.key} is {', '.join(values[:_VALUES_SHOWN])}; or use {_WAIT}",
            )
        workers = [worker for worker in workers if wanted.holds(worker.labels)]
    if not workers:
        return f"no worker has {' and '.join(shape.conditions)} together", f"use {_WAIT}"
    if not (workers := [w for w in workers if w.machine.kinds is None or shape.kind in w.machine.kinds]):
        what = f"the kind {shape.kind}" if shape.kind else "jobs that have no kind"
        return f"no worker that matches it accepts {what}", f"use {_WAIT}"
    for name, most in fleet.pools.total.items():
        if (needed := dict(shape.amounts).get(name, 0)) > most:
            return (
                f"it needs {describe(name, needed)}, and the site has {format_amount(name, most)}",
                "ask for less",
            )
    any_user = Shape(
        shape.amounts, shape.gpu, shape.gpu_mem_bytes, (), shape.all_cpu, device=shape.device, kind=shape.kind
    )
    if able := [worker for worker in workers if worker.could_hold(any_user)]:
        if all(worker.name in shape.avoid for worker in able):
            return f"it has been declined by {plural(len(able), 'worker')}", "cancel it, and retry it"
        return (
            f"no worker that could hold it runs {shape.user}'s jobs",
            f"run dibs worker attach on {able[0].name}, or start that worker with --shared",
        )
    return _too_large(shape, workers)


def unknown_label(conditions: tuple[str, ...], fleet: Fleet) -> tuple[str, str] | None:
    for key in (condition(text).key for text in conditions):
        if not any(key in worker.labels for worker in fleet.workers.values()):
            known = sorted({key for worker in fleet.workers.values() for key in worker.labels})
            if key == CONTAINER:
                return "it has an image, and no worker has podman or Docker", f"install one, or use {_WAIT}"
            if key == APPTAINER:
                return "its image is a file, and no worker has Apptainer", f"install it, or use {_WAIT}"
            hint = nearest(key, known) or f"the labels are: {', '.join(known[:20]) or 'none'}"
            return f"no worker has the label {quote_short(key)}", hint
    return None


def _too_large(shape: Shape, workers: list[WorkerState]) -> tuple[str, str]:
    hint = f"ask for less, or use {_WAIT}"
    ids = {device.id for worker in workers for device in worker.machine.devices}
    if missing := [one for one in shape.devices if one not in ids]:
        return (
            f"there is no GPU {quote_short(missing[0])}",
            f"the GPUs are: {', '.join(sorted(ids)[:16]) or 'none'}",
        )
    for name, amount in (*shape.least, (GPU, 1)) if shape.gpu_mem_bytes else shape.least:
        largest = max(workers, key=lambda worker: worker.total.get(name, 0))
        most = largest.total.get(name, 0)
        if name == GPU and not most:
            return "it needs a GPU, and no worker has one", "declare GPUs with --gpu-ids"
        if not most and name not in (CPU, MEM, PEAK, DISK):
            known = sorted({name for worker in workers for name, _ in worker.machine.total})
            declare = f"declare it with --resource {name}=N"
            return f"it needs {describe(name, amount)}, and no worker has any", nearest(
                name, known
            ) or declare
        if most < amount:
            nodes = -(-amount // max(1, most))
            if (
                name == GPU
                and amount % (nodes * WHOLE) == 0
                and sum(w.total.get(GPU) == most for w in workers) >= nodes
            ):
                hint = f"use --nodes {nodes} --gpu {amount // nodes // WHOLE}, or {_WAIT}"
            return (
                f"it needs {describe(name, amount)}, and the most on one worker is "
                f"{describe(name, most)} ({largest.name})"
            ), hint
    if shape.gpu_mem_bytes and (cause := _gpus_too_small(shape, workers, hint)):
        return cause
    needs = [describe(*pair) for pair in shape.amounts] + [gpu_need(shape)] * bool(shape.gpu)
    return f"no one worker has {' and '.join(needs)} together", hint


def _gpus_too_small(shape: Shape, workers: list[WorkerState], hint: str) -> tuple[str, str] | None:
    sizes = [
        (device.nominal_bytes if shape.gpu else device.mem_bytes or 0, worker.name)
        for worker in workers
        for device in worker.machine.devices
        if shape.device is None or device.id in shape.devices
    ]
    size, name = max(sizes)
    if not size:
        return "the memory of its GPUs is unknown", "declare it with --gpu-mem"
    if size < shape.gpu_mem_bytes:
        largest = f"the largest GPU{' that --device names' * bool(shape.device)} has {format_size(size)}"
        return f"it needs {format_size(shape.gpu_mem_bytes)} of GPU memory, and {largest} ({name})", hint
    ((name, count),) = Counter(name for size, name in sizes if size >= shape.gpu_mem_bytes).most_common(1)
    if count * WHOLE < shape.gpu:
        return f"it needs {gpu_need(shape)}, and the most on one worker is {count} ({name})", hint
    return None


def gpu_need(shape: Shape) -> str:
    """Puts a need for GPUs into words, as in `2 GPUs of at least 24GiB`."""
    size = f" of at least {format_size(shape.gpu_mem_bytes)}" * bool(shape.gpu_mem_bytes)
    return describe(GPU, shape.gpu) + size + f" with --device {shape.device}" * bool(shape.device)


def without_waiting(hint: str) -> str | None:
    """Removes `--wait-for-worker` and `--nodes` from a hint, since a booking can use neither."""
    first = hint.partition(_WAIT)[0].removesuffix("use ").removesuffix("or ").rstrip(",; ")
    return None if first.startswith("use --nodes") else first or None
