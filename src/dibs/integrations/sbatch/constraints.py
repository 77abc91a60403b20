"""Turns Slurm's node names, features and GPU types into conditions on workers' labels."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dibs.integrations.gpu_models import is_model
from dibs.integrations.sbatch import values
from dibs.integrations.sbatch.request import BatchRequest
from dibs.model import labels
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short
from dibs.system.text_files import read_text

_NODE_FILE_BYTES = 2**20


class CandidateNode(NamedTuple):
    """A worker that a script could run on, or the largest worker that a provider can lend."""

    name: str | None
    """None for a provider, whose workers have no names until they are borrowed."""
    labels: dict[str, str]
    total: dict[str, float]
    borrowed: bool


def _models(asked: Iterable[str], workers: Sequence[CandidateNode]) -> str | None:
    known = {worker.labels.get("gpu_model", "") for worker in workers}
    fitting = sorted({model for one in asked for model in known if is_model(one, model)})
    return f"gpu_model in {','.join(fitting)}" if fitting else None


def model(asked: str, workers: Sequence[CandidateNode]) -> str:
    """Returns the condition for a GPU model. If no worker has it, the server's error lists the models."""
    return _models([asked], workers) or f"gpu_model={asked}"


def features(text: str, workers: Sequence[CandidateNode]) -> list[str]:
    """Turns a `--constraint` into conditions. A feature is a label that some worker has, or a GPU model."""
    if re.search(r"[][*!]", text) or ("|" in text and re.search(r"(^|[&,])[^()&,]*\|", text) and "&" in text):
        raise InvalidError(f"dibs does not support {quote_short(text)}", "use dibs submit --require")
    found = []
    keys = {key for worker in workers for key in worker.labels}
    for part in filter(None, re.split("[&,]", text)):
        choices = part.strip("()").split("|")
        if not keys.intersection(choices) and (models := _models(choices, workers)):
            found.append(models)
        elif len(choices) == 1:
            found.append(str(labels.condition(choices[0])))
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


def conditions(request: BatchRequest, workers: Sequence[CandidateNode], gpu_model: str | None) -> list[str]:
    found = request.get("constraint", lambda text: features(text, workers)) or []
    if gpu_model and "require" not in request.flags:
        found.append(model(gpu_model, workers))
    if named := named_nodes(request):
        found.append(f"name in {','.join(named)}")
    excluded = request.get("exclude", _hosts) or []
    known = {worker.name for worker in workers}
    # A job may have only so many conditions, and a long list mostly names another cluster's machines, so
    # the unknown names in it are dropped.
    return found + [f"name!={name}" for name in excluded if len(excluded) <= 16 or name in known]


def eligible(workers: Sequence[CandidateNode], require: Iterable[str]) -> list[CandidateNode]:
    wanted = [labels.condition(text) for text in require]
    return [worker for worker in workers if all(one.holds(worker.labels) for one in wanted)]
