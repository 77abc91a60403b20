"""Turns Slurm's node names, features, partitions and GPU types into conditions on workers' labels."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dibs.integrations.gpu_models import is_model
from dibs.integrations.sbatch import values
from dibs.integrations.sbatch.request import BatchRequest
from dibs.model.errors import InvalidError, nearest
from dibs.model.text.escaping import quote_short
from dibs.system.text_files import read_text

if TYPE_CHECKING:
    from dibs.client.http.answers import PartitionsJson
    from dibs.model.labels import Condition

_NODE_FILE_BYTES = 2**20
_NAMES_SHOWN = 10
EVERY_WORKER = "dibs"
"""The partition of a job that is in none of the site's own."""
NO_PARTITIONS: "PartitionsJson" = {"partitions": {}, "default": None, "gpu_types": {}, "max_time_s": None}


class CandidateNode(NamedTuple):
    """A worker that a script could run on, or the largest worker that a provider can lend."""

    name: str | None
    """None for a provider, whose workers have no names until they are borrowed."""
    labels: dict[str, str]
    total: dict[str, float]
    borrowed: bool


def _condition(text: str) -> "Condition":
    from dibs.model import labels  # It loads msgspec, which would slow the start of every submit.

    return labels.condition(text)


def _models(asked: Iterable[str], workers: Sequence[CandidateNode]) -> str | None:
    known = {worker.labels.get("gpu_model", "") for worker in workers}
    fitting = sorted({model for one in asked for model in known if is_model(one, model)})
    return f"gpu_model in {','.join(fitting)}" if fitting else None


def _any_of(choices: Sequence[Sequence[str]], workers: Sequence[CandidateNode]) -> list[str]:
    """Returns the conditions for the workers that meet any one of several lists of conditions."""
    if not all(choices):
        return []
    if len(choices) == 1:
        return list(choices[0])
    names = {worker.name: None for one in choices for worker in eligible(workers, one) if worker.name}
    return [f"name in {','.join(names)}"] if names else list(choices[0])


def _gpu_type(
    asked: str, request: BatchRequest, workers: Sequence[CandidateNode], site: "PartitionsJson"
) -> list[str]:
    """Returns the conditions for a type of GPU, by the site's own table or else by the workers' models."""
    if asked in site["gpu_types"]:
        return site["gpu_types"][asked]
    if found := _models([asked], workers):
        return [found]
    models = sorted({worker.labels.get("gpu_model", "") for worker in workers} - {""})
    elsewhere = request.flags.keys() & {"wait_for_worker", "lease", "booking"}
    if workers and not (elsewhere or models or any(worker.total.get("gpu") for worker in workers)):
        raise InvalidError(
            f"the script asks for a GPU of the type {quote_short(asked)}, and the site has no GPUs"
        )
    if not models or elsewhere:
        return [f"gpu_model={asked}"]
    raise InvalidError(
        f"the site has no GPU of the type {quote_short(asked)}; "
        f"it has {', '.join([*site['gpu_types'], *models][:_NAMES_SHOWN])}",
        "name one of those or no type, as in --gres=gpu:1, or have an admin add the type to gpu_types",
    )


def partitions(request: BatchRequest, site: "PartitionsJson") -> list[str]:
    """Returns the site's partitions in which the job may run. With none, the job may use every worker."""
    known = site["partitions"]

    def read(text: str) -> list[str]:
        for name in (named := [name for name in text.split(",") if name]):
            if name not in known and name != EVERY_WORKER:
                raise InvalidError(
                    f"the site has no partition {quote_short(name)}",
                    nearest(name, known) or f"it has {', '.join([*known][:_NAMES_SHOWN])}",
                )
        return named

    if not known or "require" in request.flags:
        return []
    named = request.get("partition", read) or [site["default"] or EVERY_WORKER]
    return named if all(name in known for name in named) else []


def in_partitions(
    request: BatchRequest, workers: Sequence[CandidateNode], site: "PartitionsJson"
) -> list[str]:
    named = partitions(request, site)
    return _any_of([site["partitions"][name] for name in named], workers) if named else []


def features(
    text: str, workers: Sequence[CandidateNode], site: "PartitionsJson" = NO_PARTITIONS
) -> list[str]:
    """Turns a `--constraint` into conditions. A feature is a label that some worker has, or a type of GPU."""
    if re.search(r"[][*!]", text) or ("|" in text and re.search(r"(^|[&,])[^()&,]*\|", text) and "&" in text):
        raise InvalidError(f"dibs does not support {quote_short(text)}", "use dibs submit --require")
    found = []
    keys = {key for worker in workers for key in worker.labels}
    for part in filter(None, re.split("[&,]", text)):
        choices = part.strip("()").split("|")
        if site["gpu_types"].keys() & choices:
            meanings = (site["gpu_types"].get(one) or features(one, workers) for one in choices)
            found += _any_of(list(meanings), workers)
        elif not keys.intersection(choices) and (models := _models(choices, workers)):
            found.append(models)
        elif len(choices) == 1:
            found.append(str(_condition(choices[0])))
        elif names := [
            worker.name
            for worker in workers
            if worker.name and any(one in worker.labels or _models([one], [worker]) for one in choices)
        ]:
            found.append(f"name in {','.join(names)}")
        else:
            raise InvalidError(
                f"no worker has any of {quote_short(part)}", "give workers such labels, or use --require"
            )
    return found


def named_nodes(request: BatchRequest) -> list[str]:
    return request.get("nodelist", _hosts) or request.get("nodefile", _some_hosts_in) or []


def _hosts(text: str) -> list[str]:
    return _hosts_in(text) if "/" in text else values.hosts(text)


def _hosts_in(path: str) -> list[str]:
    return values.hosts(read_text(path, _NODE_FILE_BYTES, has_flag=False))


def _some_hosts_in(path: str) -> list[str]:
    if not (hosts := _hosts_in(path)):
        raise InvalidError(f"{path} names no nodes")
    return hosts


def conditions(
    request: BatchRequest, workers: Sequence[CandidateNode], site: "PartitionsJson", gpu_model: str | None
) -> list[str]:
    found = request.get("constraint", lambda text: features(text, workers, site)) or []
    found += in_partitions(request, workers, site)
    if gpu_model and "require" not in request.flags:
        found += _gpu_type(gpu_model, request, workers, site)
    if named := named_nodes(request):
        found.append(f"name in {','.join(named)}")
    excluded = request.get("exclude", _hosts) or []
    known = {worker.name for worker in workers}
    # A job may have only so many conditions, and a long list mostly names another cluster's machines, so
    # the unknown names in it are dropped.
    return found + [f"name!={name}" for name in excluded if len(excluded) <= 16 or name in known]


def eligible(workers: Sequence[CandidateNode], require: Iterable[str]) -> list[CandidateNode]:
    wanted = [_condition(text) for text in require]
    return [worker for worker in workers if all(one.holds(worker.labels) for one in wanted)]
