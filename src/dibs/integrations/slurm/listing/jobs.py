"""Fetches a site's tasks, and gives each row the names and values that Slurm would."""

from __future__ import annotations

import math
import os
import pwd
import re
import shlex
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.integrations.sbatch import values
from dibs.integrations.slurm import ids, states
from dibs.integrations.slurm.listing import units
from dibs.integrations.slurm.options import comma_list
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short, unpack

if TYPE_CHECKING:
    from dibs.client.http.answers import TaskRowJson

CLUSTER = PARTITION = "dibs"
RECENT_S = 300
"""How long an ended job stays in the queue's listing. This is Slurm's default for MinJobAge."""
_DEPENDENCIES = {
    "after": "afterok",
    "after_any": "afterany",
    "after_each": "aftercorr",
    "after_failure": "afternotok",
}
_WAITS = {
    "JobHeldAdmin": ("held by",),
    "JobHeldUser": ("held",),
    "Dependency": ("after ", "same as"),
    "BeginTime": ("delayed", "requeued in", "next run", "restarts in"),
    "JobArrayTaskLimit": ("max-running",),
    "AssociationResourceLimit": ("quota", "beyond quota"),
    "Priority": ("behind", "guarantee"),
    "Reservation": ("until ", "kept out"),
    "ReqNodeNotAvail": ("no worker", "worker unavailable"),
    "None": ("next", "preparing", "looking for"),
}
"""Slurm's reasons, each with the words that begin the short reasons of `dibs why`. Any other is Resources."""
_ENDS = {
    "FAILED": "NonZeroExitCode",
    "TIMEOUT": "TimeLimit",
    "OUT_OF_MEMORY": "OutOfMemory",
    "DEADLINE": "DeadLine",
    "NODE_FAIL": "NodeDown",
}
_CAUSES: dict[str | None, str] = {"dependency": "DependencyNeverSatisfied", "spawn": "JobLaunchFailure"}
_OWN_RESOURCES = ("cpu", "all_cpu", "mem", "mem_peak", "gpu", "gpu_mem", "disk")


def _seconds(moment: str | None) -> float | None:
    return None if moment is None else datetime.fromisoformat(moment).timestamp()


@cache
def account_of(user: str | None) -> pwd.struct_passwd | None:
    """Returns the account of this machine that has a user's name."""
    try:
        return pwd.getpwnam(user or "")
    except (KeyError, ValueError):
        return None


def user_names(text: str) -> set[str]:
    """Parses a list of users, in which a number may be the id of an account on this machine."""
    names = set(comma_list(text))
    for number in [name for name in names if re.fullmatch("[0-9]{1,9}", name)]:
        try:
            names.add(pwd.getpwuid(int(number)).pw_name)
        except KeyError:
            raise InvalidError(f"Invalid user id: {number}") from None
    return names


def unknown_users(connection: Connection, names: Iterable[str]) -> list[str]:
    """Picks the names that are neither accounts of this machine nor owners of a job at the site."""

    def has_jobs(name: str) -> bool:
        return any(connection.list_jobs(requests.jobs(True, None, name, None, page_size=1)))

    return [name for name in sorted(names) if not (name.isdigit() or account_of(name) or has_jobs(name))]


def check_cluster(options: Mapping[str, str]) -> None:
    if others := set(comma_list(options.get("clusters", ""))) - {CLUSTER, "all"}:
        raise InvalidError(f"there is no cluster {quote_short(min(others))}", f"the only one is {CLUSTER}")


class SlurmJob:
    """A job, or tasks of an array that are alike. Times are in seconds since 1970."""

    def __init__(self, row: TaskRowJson, now: float) -> None:
        self.row, self.now = row, now
        self.indices = [range(*bounds) for bounds in row["indices"] or ()]
        self.script, self.needs = row["script"] or {}, row["needs"]
        stopping = row["state"] == "running" and row["reason"]
        self.state = "COMPLETING" if stopping else states.from_dibs(row["state"], row["reason"])
        if row.get("paused") and self.state == "RUNNING":
            self.state = "SUSPENDED"
        self.paused_s = round(row.get("paused_s", 0))
        self.submitted = _seconds(row["submitted_at"]) or 0
        self.started, self.ended = _seconds(row["started_at"]), _seconds(row["ended_at"])

    def each_task(self) -> Iterator[SlurmJob]:
        if not self.indices:
            yield self
        for part, first in zip_longest(self.indices, self.row["serials"]):
            for offset, index in enumerate(part):
                serials = [first + offset] if first else []
                yield SlurmJob(self.row | {"indices": [[index, index + 1, 1]], "serials": serials}, self.now)

    @property
    def index(self) -> int | None:
        """The index, if this is one task of an array."""
        return self.indices[0][0] if len(self.indices) == 1 == len(self.indices[0]) else None

    @property
    def index_text(self) -> str:
        cap = self.row["max_running"] if self.index is None and self.state == "PENDING" else None
        return ids.index_list(self.indices) + (f"%{cap}" if cap else "")

    @property
    def id(self) -> str:
        if not self.indices:
            return str(self.row["job"])
        return f"{self.row['job']}_" + (f"[{self.index_text}]" if self.index is None else self.index_text)

    @property
    def as_id(self) -> ids.SlurmId:
        return ids.SlurmId(self.row["job"], tuple(self.indices) or None)

    @property
    def number(self) -> int:
        """The SLURM_JOB_ID. The tasks of an array that is no batch script have only their job's."""
        serials = self.row["serials"]
        return serials[0] if serials and self.index is not None else self.row["job"]

    @property
    def order(self) -> tuple[int, int]:
        return self.row["job"], self.indices[0][0] if self.indices else 0

    @property
    def partition(self) -> str:
        return self.script.get("partition", PARTITION)

    @property
    def qos(self) -> str:
        return self.script.get("qos", "normal")

    @property
    def reason(self) -> str:
        if self.state != "PENDING":
            return _CAUSES.get(self.row["reason"]) or _ENDS.get(self.state, "None")
        why = self.row["why"] or "next"
        return next((name for name, starts in _WAITS.items() if why.startswith(starts)), "Resources")

    @property
    def eligible(self) -> float | None:
        if self.reason.startswith(("JobHeld", "Dependency")):
            return None
        return _seconds(self.row["at"]) or self.submitted

    @property
    def expected_start(self) -> float | None:
        return self.started or (_seconds(self.row["at"]) if self.reason == "BeginTime" else None)

    @property
    def expected_end(self) -> float | None:
        start, limit_s = self.expected_start, self.row["time_s"]
        return self.ended or (start + limit_s + self.paused_s if start and limit_s else None)

    @property
    def elapsed_s(self) -> int:
        return max(0, int(self.ended or self.now) - int(self.started) - self.paused_s) if self.started else 0

    @property
    def left_s(self) -> float | None:
        return None if self.row["time_s"] is None else max(0, self.row["time_s"] - self.elapsed_s)

    @property
    def hosts(self) -> str:
        return units.host_list(sorted(self.row["workers"], key=units.natural))

    @property
    def node_cpus(self) -> int:
        return math.ceil(self.needs.get("cpu", 1))

    @property
    def cpus(self) -> int:
        return self.node_cpus * self.row["nodes"]

    @property
    def tasks(self) -> str:
        return self.script.get("tasks") or str(self.row["nodes"])

    @property
    def gres(self) -> str:
        """The GPUs and named resources of each node."""
        named = {name: n for name, n in self.needs.items() if name == "gpu" or name not in _OWN_RESOURCES}
        return ",".join(f"gres:{name}:{number:g}" for name, number in named.items() if number)

    def tres(self, unit: str | None = None) -> str:
        nodes = self.row["nodes"]
        mem, gpus = self.needs.get("mem", 0) * nodes, self.needs.get("gpu", 0) * nodes
        parts = [f"cpu={self.cpus}", mem and f"mem={units.size(mem, unit=unit)}", f"node={nodes}"]
        return ",".join(
            str(one) for one in (*parts, f"billing={self.cpus}", gpus and f"gres/gpu={gpus:g}") if one
        )

    @property
    def dependency(self) -> str:
        waits = (f"{_DEPENDENCIES.get(kind, kind)}:{ids.from_dibs(job)}" for kind, job in self.row["after"])
        return ",".join(f"{one}(unfulfilled)" for one in waits)

    @property
    def exit_code(self) -> str:
        """The exit status and the signal. dibs keeps them as one number, as a shell does."""
        code = self.row["exit_code"] or 0
        if self.state == "OUT_OF_MEMORY":
            return "0:125"
        if 128 < code < 128 + signal.NSIG and (self.row["reason"] != "exit" or self.state != "FAILED"):
            return f"0:{code - 128}"
        return f"{code or int(self.state == 'FAILED')}:0"

    @property
    def restarts(self) -> int:
        return max(0, self.row["attempts"] - (self.state != "PENDING"))

    @property
    def folder(self) -> str:
        return unpack(self.row["cwd"])

    @property
    def command(self) -> str:
        words = list(map(unpack, self.row["command"]))
        if self.row["script"] is None or not words:
            return shlex.join(words)
        path = os.path.normpath(os.path.join(unpack(self.row["folder"]), words[0]))
        return "" if words[0] in ("-", "wrap") else path

    def file(self, stream: str) -> str:
        """Returns the path of a script's `input`, `output` or `error`, filled in as far as is known."""
        if not (pattern := unpack(self.script.get(stream, ""))):
            return os.devnull if stream in self.script else ""
        index = self.index if self.indices else 2**32 - 2
        known = {"A": self.row["job"], "a": index, "j": self.number, "J": self.number, "n": 0, "t": 0}
        known |= {"b": index and index % 10, "r": self.restarts}
        named = {"%": "%", "u": self.row["user"], "x": self.row["name"], "s": "batch"}

        def fill(match: re.Match[str]) -> str:
            if (number := known.get(match[2])) is not None:
                return str(number).zfill(min(int(match[1] or 0), 10))
            return named.get(match[2], match[0])

        name = pattern.replace("\\", "") if "\\" in pattern else re.sub(r"%([0-9]{0,9})(.)", fill, pattern)
        return os.path.join(self.folder, name)


def fetch(
    connection: Connection,
    named: Sequence[ids.SlurmId] | None,
    since: float | None,
    users: set[str] | None = None,
    own: bool = False,
) -> list[SlurmJob]:
    """Gets the named jobs, or all, in one request for each 10,000 rows. `since` adds those ended since."""
    query = {
        "ids": None if named is None else [text for one in named for text in one.in_dibs()],
        "user": min(users) if users and len(users) == 1 else None,
        "own": own,
        "ended_since": None if since is None else datetime.fromtimestamp(max(0, since), UTC).isoformat(),
    }
    rows = (row for page in connection.pages(requests.task_rows(query)) for row in page["rows"])
    now = time.time()
    return [SlurmJob(row, now) for row in _joined(rows) if not users or row["user"] in users]


def _joined(rows: Iterable[TaskRowJson]) -> list[TaskRowJson]:
    """Joins the rows of an array's tasks that have not started and differ only in their indices."""
    joined: list[TaskRowJson] = []
    firsts: dict[str, TaskRowJson] = {}
    for row in rows:
        if row["indices"] and not row["workers"]:
            key = repr(row | {"indices": None, "serials": [], "command": [], "cwd": ""})
            if (first := firsts.setdefault(key, row)) is not row and first["indices"]:
                first["indices"] += row["indices"]
                first["serials"] += row["serials"]
                continue
        elif str(row["job"]) == os.environ.get("DIBS_JOB_ID") and len(row["workers"]) > 1:
            # A job on several nodes knows them by their addresses, which it can connect to.
            row["workers"] = values.hosts(os.environ.get("SLURM_JOB_NODELIST", "")) or row["workers"]
        joined.append(row)
    return joined


def missing(named: Iterable[ids.SlurmId], found: Sequence[SlurmJob]) -> list[int]:
    """Returns the numbers among the ids for which nothing was found."""
    return sorted({one.job for one in named} - {n for job in found for n in (job.row["job"], job.number)})


_FILTERS: dict[str, Callable[[SlurmJob], Iterable[str | None]]] = {
    "name": lambda job: [job.row["name"]],
    "account": lambda job: [job.row["group"]],
    "partition": lambda job: [job.partition],
    "qos": lambda job: [job.qos],
    "reservation": lambda job: [job.row["booking"]],
    "nodelist": lambda job: job.row["workers"],
}


def narrow(jobs: list[SlurmJob], options: Mapping[str, str], lists: bool = True) -> list[SlurmJob]:
    """Applies the filters that squeue, sacct and scancel share. Without `lists`, a comma is no separator."""
    for name in _FILTERS.keys() & options.keys():
        text = options[name]
        wanted = set(values.hosts(text) if name == "nodelist" else text.split(",") if lists else [text])
        if name == "name":
            wanted |= set(map(values.job_name, wanted))
        jobs = [job for job in jobs if not wanted.isdisjoint(_FILTERS[name](job))]
    return jobs
