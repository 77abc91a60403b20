"""The `scontrol` command, which shows and changes jobs and nodes."""

import os
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.integrations.sbatch import values
from dibs.integrations.slurm import console, ids, site, states
from dibs.integrations.slurm.listing import jobs, nodes, records, units, updates
from dibs.integrations.slurm.listing.jobs import SlurmJob
from dibs.integrations.slurm.options import SLURM_VERSION, HelpRequestedError, OptionTable, comma_list
from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short
from dibs.system.text_files import read_bytes

T = TypeVar("T")

USAGE = """
Usage: scontrol [-o] COMMAND
  show job [ID]  show node [HOSTS]  show partition [NAME]  show config
  show hostnames [HOSTS]  show hostlist HOSTS  show hostlistsorted HOSTS
  hold IDS  release IDS  suspend IDS  resume IDS  requeue IDS  requeuehold IDS  ping
  update JobId=ID [TimeLimit=[+|-]TIME] [StartTime=TIME] [Priority=N] [Nice=N] [MinCPUsNode=N]
                  [MinMemoryNode=SIZE] [Gres=gpu:N]
  update NodeName=HOSTS State=DRAIN|RESUME [Reason=TEXT]
"""
_OPTIONS = OptionTable(
    "all/a clusters/M= details/d help/h hide local oneliner/o quiet/Q verbose/v",
    {"json yaml": "use dibs show --json", "federation future/F sibling uid/u=": None},
    {"cluster": "clusters"},
)


def main(argv: list[str]) -> int:
    options, words, _ = _OPTIONS.parse(argv)
    jobs.check_cluster(options)
    if not words:
        raise InvalidError("dibs does not support scontrol's interactive mode", "see scontrol --help")
    verb, rest = words[0].lower(), words[1:]
    if verb in ("help", "version"):
        raise HelpRequestedError(verb)
    if verb == "show":
        _show(rest, "oneliner" in options)
    elif verb == "ping":
        console.say(f"Slurmctld(primary) at {site.connect().call(requests.whoami())['site']} is UP")
    elif verb == "update":
        updates.update(rest)
    elif verb in _CHANGES:
        connection = site.connect()
        _CHANGES[verb](connection, _named_jobs(connection, rest))
    else:
        raise InvalidError(f"dibs does not support {quote_short('scontrol ' + verb)}", "see scontrol --help")
    return 0


def _show(words: list[str], one_line: bool) -> None:
    kind, attached, name = (words[0] if words else "").partition("=")
    kind, names = kind.lower(), [name] * bool(attached) + words[1:]
    if len(names) > 1:
        raise InvalidError(f"too many arguments for scontrol show {kind}")
    given = names[0] if names else None
    if kind in ("hostname", "hostnames"):
        if not (listed := given or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST")):
            raise InvalidError("host list is empty")
        for host in values.hosts(listed):
            console.say(host)
    elif kind in ("hostlist", "hostlistsorted") and given:
        text = os.fsdecode(read_bytes(given, limits.COMMAND_BYTES)) if given.startswith("/") else given
        hosts = values.hosts(text)
        console.say(units.host_list(hosts if kind == "hostlist" else sorted(hosts, key=units.natural)))
    elif kind in ("conf", "config", "configuration"):
        _show_config(given)
    elif kind in ("job", "jobs", "jobid"):
        _print(map(records.of_job, _shown_jobs(given)), one_line)
    elif kind in ("node", "nodes", "nodename"):
        partitions = nodes.partitions(site.connect())
        known = {node.name: node for one in partitions for node in one.nodes}
        chosen = _chosen("Node", known, values.hosts(given or ""))
        _print((records.of_node(node, partitions) for node in chosen), one_line)
    elif kind in ("part", "partition", "partitions", "partitionname"):
        named = {one.name: one for one in nodes.partitions(site.connect())}
        _print(map(records.of_partition, _chosen("Partition", named, [given] if given else [])), one_line)
    else:
        raise InvalidError(
            f"dibs does not support {quote_short('scontrol show ' + kind)}", "see scontrol --help"
        )


def _chosen(noun: str, known: dict[str, T], names: list[str]) -> list[T]:
    for name in (name for name in names if name not in known):
        raise InvalidError(f"{noun} {name[:80]} not found")
    return [known[name] for name in names or known]


def _shown_jobs(given: str | None) -> list[SlurmJob]:
    if given is None:
        if not (found := jobs.fetch(site.connect(), None, time.time() - jobs.RECENT_S)):
            console.say("No jobs in the system")
    elif not (found := jobs.fetch(site.connect(), [ids.parse(given)], 0)):
        raise InvalidError("Invalid job id specified")
    return found


def _print(found: Iterable[records.Record], one_line: bool) -> None:
    for record in found:
        first, *lines = (" ".join(f"{name}={value}" for name, value in line.items()) for line in record)
        for line in [" ".join([first, *lines])] if one_line else [first, *(f"   {one}" for one in lines), ""]:
            console.say(line)


def _show_config(given: str | None) -> None:
    """Prints the settings of Slurm's that tools ask for, with the values that describe dibs."""
    settings = {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "ClusterName": jobs.CLUSTER,
        "GresTypes": "gpu",
        "MaxArraySize": values.INDICES,
        "MinJobAge": f"{jobs.RECENT_S} sec",
        "SchedulerType": "sched/backfill",
        "SelectType": "select/cons_tres",
        "SLURM_VERSION": SLURM_VERSION,
    }
    console.say(f"Configuration data as of {units.moment(time.time())}")
    for name, value in settings.items():
        if given is None or given.lower() == name.lower():
            console.say(f"{name:<23} = {value}")


def _named_jobs(connection: Connection, words: list[str]) -> list[ids.SlurmId]:
    """Parses lists of ids, each of which may follow `JobId=`. `Name=` names one's own live jobs."""
    found: list[ids.SlurmId] = []
    for word in words:
        key, _, value = word.rpartition("=")
        if key.lower() in ("name", "jobname"):
            own = jobs.narrow(jobs.fetch(connection, None, None, own=True), {"name": value}, lists=False)
            found += map(ids.SlurmId, dict.fromkeys(job.row["job"] for job in own))
        else:
            found += map(ids.parse, comma_list(value if key.lower() in ("job", "jobid") else word))
    if not found:
        raise InvalidError("Invalid job id specified")
    return found


def _in_dibs(named: list[ids.SlurmId]) -> list[str]:
    return [text for one in named for text in one.in_dibs()]


def _act(connection: Connection, named: list[ids.SlurmId], action: requests.JobAction = "hold") -> None:
    if not updates.change(connection, requests.act(action, _in_dibs(named)))["count"]:
        raise InvalidError("Job has already finished")


def _requeue(connection: Connection, named: list[ids.SlurmId], held: bool = False) -> None:
    """Requeues the tasks that run, and retries those that have failed or were cancelled."""
    found = jobs.fetch(connection, named, 0)
    for job in jobs.missing(named, found):
        raise InvalidError(f"Invalid job id specified for job {job}")
    running = _in_dibs([job.as_id for job in found if job.row["state"] == "running"])
    failed = _in_dibs([job.as_id for job in found if job.row["state"] in ("failed", "cancelled")])
    if not (running or failed):
        if found[0].state in states.LIVE:
            raise InvalidError(f"Job is pending execution for job {found[0].id}")
        raise InvalidError(f"job {found[0].id} has completed, so dibs cannot requeue it", "use dibs rerun")
    if held and failed:
        raise InvalidError("dibs cannot requeue and hold a job that has ended")
    site.outlive_own_job()
    if held:
        updates.change(connection, requests.act("hold", running))
    if failed:
        updates.change(connection, requests.retry(failed, None, None, {}))
    if running:
        updates.change(connection, requests.act("requeue", running))


_CHANGES: dict[str, Callable[[Connection, list[ids.SlurmId]], None]] = {
    "hold": _act,
    "uhold": _act,
    "release": lambda connection, named: _act(connection, named, "unhold"),
    "suspend": lambda connection, named: _act(connection, named, "pause"),
    "resume": lambda connection, named: _act(connection, named, "resume"),
    "requeue": _requeue,
    "requeuehold": lambda connection, named: _requeue(connection, named, held=True),
}
