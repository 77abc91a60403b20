"""The `scancel` command, which cancels or signals jobs."""

import os
import signal
import sys

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.integrations.sbatch import values
from dibs.integrations.slurm import console, ids, site, states
from dibs.integrations.slurm.listing import jobs
from dibs.integrations.slurm.listing.jobs import SlurmJob
from dibs.integrations.slurm.options import OptionTable, comma_list
from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import printable, quote_short

USAGE = """
Usage: scancel [OPTIONS] [ID...]
Cancels the jobs that meet every condition, or sends them a signal.
  -u, --user=USER  --me  -n, --name=NAME  -t, --state=PENDING|RUNNING|SUSPENDED  -A, --account=GROUP
  -p, --partition=NAME  -q, --qos=NAME  -w, --nodelist=HOSTS  -R, --reservation=ID
  -s, --signal=SIGNAL  -b, --batch  -f, --full  -i, --interactive  -Q, --quiet  -v, --verbose
"""
_FILTERS = ("account", "name", "nodelist", "partition", "qos", "reservation", "state", "user")
_DIBS_STATES = {
    "PENDING": ["waiting", "queued", "preparing"],
    "RUNNING": ["running"],
    "SUSPENDED": ["running"],
}
_OPTIONS = OptionTable(
    """account/A= batch/b clusters/M= ctld full/f hurry/H interactive/i me name/n= nodelist/w=
    partition/p= qos/q= quiet/Q reservation/R= signal/s= state/t= user/u= verbose/v""",
    {"sibling= wckey=": None},
    {"jobname": "name", "cluster": "clusters"},
    {f"SCANCEL_{name.upper()}": name for name in ("account", "name", "partition", "qos", "state", "user")},
)


def main(argv: list[str]) -> int:
    options, operands, _ = _OPTIONS.parse(argv)
    jobs.check_cluster(options)
    for name in ("batch", "full", "interactive", "verbose"):
        if os.environ.get(f"SCANCEL_{name.upper()}", "").lower() in ("t", "true"):
            options[name] = ""
    named = [ids.parse(one) for word in operands for one in comma_list(word)]
    for name in (name for name in _FILTERS if options.get(name) == ""):
        raise InvalidError(f"--{name} is empty")
    if not (named or options.keys() & {"me", *_FILTERS}) or (operands and not named):
        raise InvalidError("No job identification provided")
    for one in (one for one in named if one.step not in (None, "batch")):
        raise InvalidError(f"dibs cannot signal one step of job {one.job}", "name the whole job")
    if len(steps := {one.step for one in named}) > 1:
        raise InvalidError("dibs cannot signal jobs and their batch steps at once")
    if "batch" in steps:
        options["batch"] = ""
    sent = signal.Signals(values.signal_number(options["signal"])) if "signal" in options else None

    connection = site.connect()
    chosen, gone = _choose(connection, named, options)
    signals = sent not in (None, signal.SIGKILL)
    # Cancelling a job that has gone is no failure, but signalling one is.
    for job in gone if "verbose" in options or (signals and "quiet" not in options) else ():
        console.note(f"error: Kill job error on job id {job}: Invalid job id specified")
    if sent and signals:
        return _signal(connection, chosen, named, sent, options) or int(bool(gone) and "quiet" not in options)
    site.outlive_own_job()
    if targets := _targets(chosen, named, options):
        if "verbose" in options:
            console.note(f"Terminating job {ids.from_dibs(','.join(targets))}")
        request = requests.cancel(targets, sent is signal.SIGKILL, None)
        connection.call(request.with_states(_DIBS_STATES.get(_only_state(options), [])))
    return 0


def _only_state(options: dict[str, str]) -> str:
    wanted = states.parse(options.get("state", ""))
    if len(wanted) > 1 or not wanted <= {"PENDING", "RUNNING", "SUSPENDED"}:
        raise InvalidError(
            f"Invalid job state specified: {quote_short(options['state'])}",
            "write PENDING, RUNNING or SUSPENDED",
        )
    return min(wanted, default="")


def _choose(
    connection: Connection, named: list[ids.SlurmId], options: dict[str, str]
) -> tuple[list[SlurmJob], list[int]]:
    """Returns the live tasks that meet the conditions, and the ids that name nothing live.

    Unless ids or a user are named, only one's own jobs are chosen.
    """
    state, users = _only_state(options), jobs.user_names(options.get("user", ""))
    if unknown := jobs.unknown_users(connection, users):
        raise InvalidError(f"Invalid user name: {unknown[0][:80]}")
    own = "me" in options or not (named or users)
    live = jobs.fetch(connection, named or None, None, users, own)
    found = [job for job in jobs.narrow(live, options, lists=False) if state in ("", job.state)]
    return [job for job in found if "interactive" not in options or _confirmed(job)], jobs.missing(
        named, live
    )


def _confirmed(job: SlurmJob) -> bool:
    name, partition = map(printable, (job.row["name"], job.partition))
    print(f"Cancel job_id={job.id} name={name} partition={partition} [y/n]? ", end="", flush=True)
    return sys.stdin is not None and sys.stdin.readline().strip().lower() in ("y", "yes")


def _targets(chosen: list[SlurmJob], named: list[ids.SlurmId], options: dict[str, str]) -> list[str]:
    """Returns dibs's ids. A whole array is named where the server can tell which of its tasks are meant."""
    by_task = options.keys() & {"nodelist", "interactive", "reservation"}
    by_task |= {"RUNNING", "SUSPENDED"} & {_only_state(options)}  # To the server, both are running.
    whole = {one.job for one in named if one.indices is None}
    found: dict[str, None] = {}
    for job in chosen:
        number = job.row["job"]
        is_whole = not job.indices or (not by_task and (not named or number in whole))
        found |= dict.fromkeys([str(number)] if is_whole else job.as_id.in_dibs())
    return list(found)


def _signal(
    connection: Connection,
    chosen: list[SlurmJob],
    named: list[ids.SlurmId],
    sent: signal.Signals,
    options: dict[str, str],
) -> int:
    to = "all" if "full" in options else "first" if "batch" in options else "tasks"
    running = [job for job in chosen if job.state != "PENDING"]
    targets, notes = [job.as_id.in_dibs()[0] for job in running], []
    site.outlive_own_job(sent)
    for first in range(0, len(targets), limits.PAGE):
        notes += connection.call(
            requests.send_signal(targets[first : first + limits.PAGE], sent.name, to)
        ).get("notes", [])
    waiting = {job.row["job"] for job in chosen} - {job.row["job"] for job in running}
    notes += [f"Kill job error on job id {job}: Job is pending execution" for job in sorted(waiting) if named]
    for note in notes:
        console.note(f"error: {note}")
    return int(bool(notes))
