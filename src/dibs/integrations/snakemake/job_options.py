"""Translates a Snakemake job's threads and resources into the options of a dibs job."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from dibs.integrations.gpu_models import is_model
from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import plural, printable, quote_short

SnakeJob = Any
"""A job or a group of them. Snakemake's interface has no types, and leaves out wildcards and priority."""

LEAST_MEM_MB = 256
"""The least memory to ask for, since each job runs inside its own Snakemake, whose memory counts too."""

_SLURM_ONLY = re.compile(r"slurm_\w+|clusters?|constraint|qos")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
"""The id that Snakemake makes up for jobs that a pipe or a service joins."""
_GRES = re.compile(r"(\w+)(?::(?![0-9]+$)([\w.-]+))?(?::([0-9]+))?")


def name(job: SnakeJob) -> str:
    """Names a job as in `align sample=a`, or a group as in `mapping: align, sort (8 jobs)`."""
    if job.is_group():
        label = "pipe" if _UUID.fullmatch(str(job.groupid)) else job.groupid
        text = f"{label}: {', '.join(sorted(job.rules))} ({plural(len(job.jobs), 'job')})"
    else:
        text = " ".join([job.name, *(f"{key}={value}" for key, value in job.wildcards_dict.items())])
    return printable(text)[: limits.NAME_CHARS]


def ignored(job: SnakeJob) -> list[str]:
    """Lists the job's resources that mean something only to a Slurm cluster."""
    return sorted(filter(_SLURM_ONLY.fullmatch, _resources(job)))


def needs(job: SnakeJob, gpu_models: Callable[[], Iterable[str]]) -> dict[str, Any]:
    """Returns the options for a job's resources. `gpu_models` returns the GPU models that the site has."""
    given = _resources(job)
    if _count(given, "nodes") > 1:
        raise InvalidError(f"it has nodes={given['nodes']}, and a Snakemake job runs on one worker")
    cpu = max(1, _count(given, "cpus_per_task") or job.threads) * max(1, _count(given, "tasks"))
    mem_mb = _count(given, "mem_mb_per_cpu") * cpu or _count(given, "mem_mb")
    guessed = any(map(_disk_is_guessed, job.jobs if job.is_group() else [job]))
    disk_mb = 0 if guessed else _count(given, "disk_mb")
    runtime = _count(given, "runtime")
    gpu, model, named = _count(given, "gpu") or _count(given, "nvidia_gpu"), given.get("gpu_model"), {}
    for resource, kind, count in _gres(given.get("gres", "")):
        if resource == "gpu":
            gpu, model = gpu or count, model or kind
        else:
            named[resource] = count
    # A model from --default-resources must not give a GPU to a rule that says it needs none.
    if model and "gpu" not in given:
        gpu = gpu or 1
    require = [_model_condition(str(model), gpu_models())] if gpu and model else []
    require += filter(None, map(str.strip, str(given.get("dibs_require", "")).split(";")))
    return {
        "cpu": cpu,
        "mem": f"{max(mem_mb, LEAST_MEM_MB)}MB" if mem_mb else None,
        "disk": f"{disk_mb}MB" if disk_mb else None,
        "time": f"{runtime}m" if runtime else None,
        "gpu": gpu or None,
        "resource": named or None,
        "require": require or None,
    }


def _resources(job: SnakeJob) -> dict[str, Any]:
    """Returns the job's resources, except those that Snakemake cannot work out yet."""
    return {key: value for key, value in job.resources.items() if value != "<TBD>"}


def _count(given: dict[str, Any], key: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text := str(given.get(key, 0))):
        raise InvalidError(f"the resource {key} must be a whole number, and is {quote_short(given[key])}")
    return int(text)


def _disk_is_guessed(job: SnakeJob) -> bool:
    """Whether a job's `disk_mb` is only Snakemake's guess.

    Any `--default-resources` adds a guess, 50 GB for a rule with no input, which is too much for a small
    worker. Snakemake does not record that it guessed, but the function that it made closes over the
    expression.
    """
    try:
        declared = job.rule.resources
        function = inspect.unwrap(declared.get("disk_mb")._evaluator)
        return declared.DEFAULTS["full"]["disk"] in inspect.getclosurevars(function).nonlocals.values()
    except (AttributeError, KeyError, TypeError, ValueError):
        return False


def _gres(text: object) -> Iterable[tuple[str, str | None, int]]:
    for part in filter(None, str(text).split(",")):
        if not (found := _GRES.fullmatch(part.strip())):
            raise InvalidError(
                f"{quote_short(part)} is not a gres", "write NAME, NAME:COUNT or gpu:MODEL:COUNT"
            )
        yield found[1], found[2], int(found[3] or 1)


def _model_condition(wanted: str, models: Iterable[str]) -> str:
    found = sorted({model for model in models if is_model(wanted, model)})
    return f"gpu_model in {','.join(found)}" if found else f"gpu_model={wanted}"
