"""Amounts of resources, and the shape that says how much of each a task needs."""

import re
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.model import labels, limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import plural, quote_short
from dibs.model.text.units import (
    WHOLE,
    Quantity,
    format_size,
    is_shown_as_size,
    parse_count_or_size,
    parse_size,
    parse_thousandths,
)

CPU, MEM, DISK, GPU = "cpu", "mem", "disk", "gpu"
PEAK = "mem_peak"
"""The resource for peak memory.

A worker's total is its memory plus its swap. Every task that needs memory needs at least as much of this.
"""
KIND = "kind:"
"""A kind's limit on each worker is modelled as a resource, named by this prefix and the kind."""
DEVICE = "gpu:"
"""Each GPU is also a resource of its own, named by this prefix and its id."""
NVIDIA, AMD = "nvidia", "amd"
"""The vendors whose GPUs a worker detects."""

Limits = tuple[tuple[str, int], ...]
"""A niceness and soft limits by name, as `dibs.system.process_limits` describes."""
Amounts = tuple[tuple[str, int], ...]
"""Pairs of resource and amount: thousandths of a CPU or GPU, bytes, or a count."""

_GIB = 2**30
_PARSERS: dict[str, Callable[[Quantity], int]] = {
    CPU: parse_thousandths,
    GPU: parse_thousandths,
    MEM: parse_size,
    DISK: parse_size,
}


class Device(Struct, frozen=True):
    """One GPU."""

    id: str
    mem_bytes: int | None = None
    model: str | None = None
    distances: tuple[tuple[str, int], ...] = ()
    """How far each of the worker's other GPUs is, by id; a faster link is less. Empty if none is nearer."""

    @property
    def resource(self) -> str:
        return DEVICE + self.id

    @property
    def units(self) -> int:
        """The total that tasks sharing this GPU divide: its bytes if known, so that fits by memory are
        exact.
        """
        return self.mem_bytes or WHOLE

    @property
    def nominal_bytes(self) -> int:
        """The memory that the GPU is sold with, or 0 if its memory is unknown.

        The driver keeps a little back, and error correction up to 8%, so a 24 GiB card may report 22.5.
        """
        reported = self.mem_bytes or 0
        usual = -(-reported // (4 * _GIB)) * 4 * _GIB
        return usual if 100 * reported >= 92 * usual else -(-reported // _GIB) * _GIB


class Shape(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """The resources that a task needs. `amounts` and `gpu` are minimums; `most` has the top of each range."""

    amounts: Amounts
    gpu: int = 0
    gpu_mem_bytes: int = 0
    """With `gpu`, the least memory of each whole GPU. Without it, the size of a share of one GPU."""
    most: Amounts = ()
    all_cpu: bool = False
    worker: str | None = None
    device: str | None = None
    """The ids of the GPUs that may be used, with commas between them."""
    require: tuple[str, ...] = ()
    """Conditions on the worker's labels, besides a condition on its name, which is kept in `worker`."""
    prefer: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    """Workers that have declined the task, for example because its folder is missing there."""
    user: str | None = None
    """The task's user, since not every worker can run everyone's jobs."""
    kind: str | None = None
    staged_on: str | None = None
    """The worker on which the task has prepared."""

    @property
    def tied_to(self) -> str | None:
        return self.staged_on or self.worker

    @property
    def needs_worker(self) -> bool:
        """False for a booking that holds only site resources, which alone needs no CPU."""
        return CPU in dict(self.amounts)

    @property
    def devices(self) -> list[str]:
        return [] if self.device is None else self.device.split(",")

    @property
    def conditions(self) -> tuple[str, ...]:
        return (f"{labels.NAME}={self.worker}", *self.require) if self.worker else self.require

    @property
    def least(self) -> Amounts:
        return (*self.amounts, (GPU, self.gpu)) if self.gpu else self.amounts

    @property
    def needs_gpu(self) -> bool:
        return bool(self.gpu or self.gpu_mem_bytes)

    @property
    def varies(self) -> bool:
        """Whether the smallest possible grant depends on the worker."""
        return bool(self.all_cpu or (self.gpu_mem_bytes and not self.gpu))

    @property
    def fixed(self) -> bool:
        """Whether every task of this shape is granted exactly `amounts`."""
        return not (self.gpu or self.gpu_mem_bytes or self.most or self.all_cpu)


ONE_CPU = Shape(((CPU, WHOLE),))


class Needs(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Resource needs as users write them: `2`, `"4GiB"`, `"2..8"`."""

    cpu: Quantity | None = None
    mem: Quantity | None = None
    mem_peak: Quantity | None = None
    disk: Quantity | None = None
    gpu: Quantity | None = None
    gpu_mem: Quantity | None = None
    resource: dict[str, Quantity] = field(default_factory=dict)
    require: list[str] = field(default_factory=list)
    prefer: list[str] = field(default_factory=list)
    device: str | int | None = None

    def given(self) -> dict[str, Quantity]:
        if len(self.resource) > limits.RESOURCES:
            raise InvalidError(f"more than {limits.RESOURCES} named resources")
        for name in self.resource:
            if name in (*_PARSERS, "gpu_mem", "all_cpu", PEAK):
                raise InvalidError(f"{name!r} is not a named resource", "it has an option of its own")
            if not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", name):
                raise InvalidError(
                    f"{quote_short(name)} cannot name a resource", "use letters, digits, _ . and -"
                )
        builtin = {CPU: self.cpu, MEM: self.mem, DISK: self.disk, GPU: self.gpu}
        return {name: value for name, value in builtin.items() if value is not None} | self.resource


def parse_amounts(given: Mapping[str, Quantity]) -> dict[str, int]:
    """Parses plain amounts, as in a worker's size or a quota. Ranges are not allowed."""
    amounts = {}
    for name, value in given.items():
        with error_context(name):
            amounts[name] = _PARSERS.get(name, parse_count_or_size)(value)
    return amounts


def parse_shape(needs: Needs, base: Shape = ONE_CPU, flag_prefix: str = "--") -> Shape:
    """Returns the base shape, with each need that is given replaced. An error names the need's flag."""
    least, most = dict(base.least), dict(base.most)
    all_cpu, gpu_mem_bytes = base.all_cpu, base.gpu_mem_bytes
    for name, value in needs.given().items():
        if name == CPU:
            all_cpu = str(value).strip().lower() == "all"
        with error_context(flag_prefix + (f"resource {name}" if name in needs.resource else name)):
            least[name], most[name] = (1, 1) if name == CPU and all_cpu else _parse_range(name, value)
        if name == GPU and not (base.gpu and least[GPU] >= WHOLE):
            gpu_mem_bytes = 0
    _add_peak(needs, base, least, most)
    if needs.gpu_mem is not None:
        if needs.gpu is not None and least[GPU] < WHOLE:
            raise InvalidError(
                "--gpu-mem goes with a whole number of GPUs", "--gpu-mem alone asks for a share of one GPU"
            )
        with error_context("--gpu-mem"):
            gpu_mem_bytes = parse_size(needs.gpu_mem)
        if needs.gpu is None and not (base.gpu and base.gpu_mem_bytes):
            least[GPU] = most[GPU] = 0
    ranges = tuple(sorted((name, top) for name, top in most.items() if top > least[name]))
    gpu = least.pop(GPU, 0)
    amounts = tuple(sorted(pair for pair in least.items() if pair[1]))
    ids = base.devices if needs.device is None else _parse_devices(str(needs.device))
    if ids and (gpu or not gpu_mem_bytes):
        if not gpu or (gpu >= WHOLE and needs.gpu is None and needs.device is not None):
            gpu = len(ids) * WHOLE
        if gpu > len(ids) * WHOLE:
            raise InvalidError(
                f"--device names {plural(len(ids), 'GPU')}, so --gpu cannot be more than {len(ids)}"
            )
    device = ",".join(ids) or None
    with error_context("--require"):
        worker, require = _parse_require(needs.require) if needs.require else (base.worker, base.require)
    with error_context("--prefer"):
        prefer = labels.normalised(needs.prefer) or base.prefer
    return Shape(
        amounts,
        gpu,
        gpu_mem_bytes,
        ranges,
        all_cpu,
        worker,
        device,
        require,
        prefer,
        (),
        base.user,
        base.kind,
    )


def _parse_devices(text: str) -> list[str]:
    ids = [one.strip() for one in text.split(",")]
    if not all(ids) or len(set(ids)) < len(ids):
        raise InvalidError(f"--device: {quote_short(text)} has an empty or a repeated id", "write 0 or 2,3")
    if len(ids) > limits.DEVICES:
        raise InvalidError(f"--device: more than {limits.DEVICES} ids")
    return ids


def _add_peak(needs: Needs, base: Shape, least: dict[str, int], most: dict[str, int]) -> None:
    before = dict(base.amounts)
    peak = before.get(PEAK, 0) if before.get(PEAK, 0) > before.get(MEM, 0) else 0
    if needs.mem_peak is not None:
        with error_context("--mem-peak"):
            if not 0 < least.get(MEM, 0) <= (peak := parse_size(needs.mem_peak)):
                raise InvalidError(
                    "the job needs a --mem that is no larger", "give its usual memory with --mem"
                )
    least[PEAK] = max(peak, least.get(MEM, 0))
    most[PEAK] = max(least[PEAK], most.get(MEM, 0))


def _parse_require(conditions: list[str]) -> tuple[str | None, tuple[str, ...]]:
    """Splits conditions into the name of the worker that they require, if any, and the rest."""
    prefix, found = f"{labels.NAME}=", labels.normalised(conditions)
    names = [text.removeprefix(prefix) for text in found if text.startswith(prefix)]
    if len(names) > 1:
        raise InvalidError("no worker has two names", "write 'name in a,b' for either")
    return min(names, default=None), tuple(text for text in found if not text.startswith(prefix))


def _parse_range(name: str, value: Quantity) -> tuple[int, int]:
    parse = _PARSERS.get(name, parse_count_or_size)
    bottom, dots, top = value.partition("..") if isinstance(value, str) else (value, "", "")
    least = parse(bottom)
    most = parse(top) if dots else least
    if most < least:
        raise InvalidError(f"the range {quote_short(value)} runs backwards", "write MIN..MAX")
    if least == 0 and (name == CPU or most):
        raise InvalidError("must be more than 0")
    if name == GPU and (least > WHOLE or most > least) and (least % WHOLE or most % WHOLE):
        raise InvalidError(f"{quote_short(value)} is neither whole GPUs nor a fraction of one")
    return least, most


def describe(name: str, amount: int) -> str:
    """Puts an amount into words: `2 CPUs`, `4GiB of memory`."""
    if name in (CPU, GPU):
        return f"{amount / WHOLE:.10g} {name.upper()}" + ("" if amount == WHOLE else "s")
    if name in (MEM, DISK):
        return f"{format_size(amount)} of {'memory' if name == MEM else 'disk'}"
    if name == PEAK:
        return f"{format_size(amount)} of memory and swap"
    if name.startswith(KIND):
        return f"{amount} of its places for {name.removeprefix(KIND)} jobs"
    return f"{format_size(amount)} of {name}" if is_shown_as_size(amount) else f"{amount} {name}"


def is_named(resource: str) -> bool:
    """Whether a resource is one that a worker or a site has declared by name."""
    return resource not in (*_PARSERS, PEAK) and not resource.startswith((KIND, DEVICE))


def amounts_to_json(amounts: Iterable[tuple[str, int]]) -> dict[str, float]:
    """Converts amounts to the API's units: CPUs in cores, GPUs in devices, sizes in bytes.

    The peak memory is left out unless it exceeds the memory.
    """
    shown = {
        name: (amount / WHOLE if amount % WHOLE else amount // WHOLE) if name in (CPU, GPU) else amount
        for name, amount in amounts
        if not name.startswith((DEVICE, KIND))
    }
    if shown.get(PEAK, 1) == shown.get(MEM, 0):
        del shown[PEAK]
    return shown


def amounts_from_json(amounts: Mapping[str, float]) -> dict[str, int]:
    return {name: round(value * WHOLE if name in (CPU, GPU) else value) for name, value in amounts.items()}


def device_ids(grant: Amounts) -> list[str]:
    return [name.removeprefix(DEVICE) for name, _ in grant if name.startswith(DEVICE)]


def shape_to_json(shape: Shape) -> tuple[dict[str, float], dict[str, float]]:
    """Returns a shape's minimum needs and the top of each range. `all_cpu` is 1 if it takes every CPU."""
    least = amounts_to_json(shape.least)
    if shape.gpu_mem_bytes:
        least["gpu_mem"] = shape.gpu_mem_bytes
    if shape.all_cpu:
        least["all_cpu"] = 1
        del least[CPU]
    return least, amounts_to_json(shape.most)


def shape_from_json(needs: Mapping[str, float], up_to: Mapping[str, float]) -> Shape:
    least = {CPU: 1} | amounts_from_json(needs)
    gpu, gpu_mem_bytes, all_cpu = least.pop(GPU, 0), least.pop("gpu_mem", 0), least.pop("all_cpu", 0)
    most = tuple(sorted(amounts_from_json(up_to).items()))
    return Shape(tuple(sorted(least.items())), gpu, gpu_mem_bytes, most, bool(all_cpu))


def written(shape: Shape) -> Needs:
    """Converts a shape back to needs as a user would write them.

    What only this site knows is left out: the user, the kind, and the workers that the task has been to.
    """
    least, most = dict(shape.least), dict(shape.most)

    def text(name: str) -> str | None:
        unit = "m" if name in (CPU, GPU) else "B" if name in (MEM, DISK) else ""
        ends = [f"{amounts[name]}{unit}" for amounts in (least, most) if name in amounts]
        return "..".join(ends) or None

    return Needs(
        cpu="all" if shape.all_cpu else text(CPU),
        mem=text(MEM),
        mem_peak=f"{least[PEAK]}B" if least.get(PEAK, 0) > least.get(MEM, 0) else None,
        disk=text(DISK),
        gpu=text(GPU),
        gpu_mem=f"{shape.gpu_mem_bytes}B" if shape.gpu_mem_bytes else None,
        resource={name: text(name) or 0 for name in filter(is_named, least)},
        require=list(shape.conditions),
        prefer=list(shape.prefer),
        device=shape.device,
    )


def settled(shape: Shape, grant: Amounts) -> Shape:
    """Returns the shape with each range replaced by the amount that was granted."""
    if not shape.most:
        return shape
    granted = dict(grant)
    amounts = tuple((name, granted.get(name, least)) for name, least in shape.amounts)
    return replace(shape, amounts=amounts, gpu=shape.gpu and granted.get(GPU, shape.gpu), most=())
