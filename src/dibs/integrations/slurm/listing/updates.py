"""Carries out `scontrol update`."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.integrations.sbatch import times, values
from dibs.integrations.slurm import console, ids, site
from dibs.integrations.slurm.listing import jobs
from dibs.integrations.slurm.options import comma_list
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import quote_short

if TYPE_CHECKING:
    from dibs.client.http.answers import ChangedJson, JobJson

Answer = TypeVar("Answer", "ChangedJson", "JobJson")


def change(connection: Connection, request: requests.ApiRequest[Answer]) -> Answer:
    """Sends a request, and prints the notes in its answer."""
    answer = connection.call(request)
    for note in answer.get("notes", []):
        console.note(f"note: {note}")
    return answer


def _time_limit(text: str) -> requests.Json:
    if (minutes := values.minutes(text.removeprefix("+"))) is None:
        raise InvalidError("dibs cannot lift a time limit", "give a longer one")
    return {"time": f"{'+' * text.startswith('+')}{minutes}m"}


def _start_time(text: str) -> requests.Json:
    at = times.in_seconds(text, now := time.time(), past=False)
    return {"at": datetime.fromtimestamp(int(at), UTC).isoformat() if at > now + 1 else "now"}


def _gpus(text: str) -> requests.Json:
    gpus, others = values.gres(text)
    if others or (gpus and gpus.model):
        raise InvalidError("dibs can change only the number of GPUs here", "use dibs update")
    return {"gpu": gpus.number if gpus else 0}


_OF_JOB: dict[str, Callable[[str], requests.Json]] = {
    "timelimit": _time_limit,
    "starttime": _start_time,
    "eligibletime": _start_time,
    "priority": lambda text: {"priority": values.integer(text)},
    "nice": lambda text: {"priority": -values.integer(text)},
    "mincpusnode": lambda text: {"cpu": values.count(text)},
    "minmemorynode": lambda text: {"mem": f"{values.mebibytes(text)}MiB"},
    "gres": _gpus,
    "trespernode": _gpus,
}


def update(words: list[str]) -> None:
    given = {}
    for word in words:
        key, has_value, value = word.partition("=")
        if not has_value:
            raise InvalidError(f"{quote_short(word)} is not NAME=VALUE")
        # `TimeLimit+=5` is `TimeLimit=+5`.
        name = key.rstrip("+-")
        if name != key and name.lower() != "timelimit":
            raise InvalidError(f"dibs does not support {quote_short(key + '=')}")
        given[name.lower()] = name, key[len(name) :] + value
    if job := given.pop("jobid", None) or given.pop("job", None):
        _update_jobs([ids.parse(one) for one in comma_list(job[1]) or [""]], given)
    elif node := given.pop("nodename", None) or given.pop("node", None):
        _update_nodes(values.hosts(node[1]), given)
    else:
        raise InvalidError("dibs can update only a job or a node", "give JobId= or NodeName=")


def _update_jobs(named: list[ids.SlurmId], given: dict[str, tuple[str, str]]) -> None:
    changes: requests.Json = {}
    shortens = given.get("timelimit", ("", ""))[1].startswith("-")
    for key, (name, value) in given.items():
        if key not in _OF_JOB:
            raise InvalidError(f"dibs cannot update a job's {quote_short(name)}", "see scontrol --help")
        with error_context(name):
            changes |= _OF_JOB[key](value[1:] if key == "timelimit" and shortens else value)
    connection = site.connect()
    for one in named:
        own = changes | ({"time": _shortened(connection, one, int(changes["time"][:-1]))} if shortens else {})
        for target in one.in_dibs():
            change(connection, requests.update(target, own))


def _shortened(connection: Connection, named: ids.SlurmId, minutes: int) -> str:
    limits_s = {job.row["time_s"] for job in jobs.fetch(connection, [named], None)}
    if len(limits_s) != 1 or (left_s := (limits_s.pop() or 0) - 60 * minutes) <= 0:
        raise InvalidError(f"job {named.job} has no one time limit that is longer than that")
    return f"{left_s:.0f}s"


def _update_nodes(hosts: list[str], given: dict[str, tuple[str, str]]) -> None:
    state, reason = given.pop("state", ("", ""))[1].lower(), given.pop("reason", ("", None))[1]
    for name, _ in given.values():
        raise InvalidError(f"dibs cannot update a node's {quote_short(name)}")
    if not hosts or state not in ("drain", "resume", "undrain"):
        raise InvalidError("dibs can give a node only State=DRAIN or State=RESUME")
    connection = site.connect()
    for host in hosts:
        connection.call(
            requests.drain_worker(host, reason) if state == "drain" else requests.undrain_worker(host)
        )
