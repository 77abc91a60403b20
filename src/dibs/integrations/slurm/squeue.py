"""The `squeue` command, which lists the jobs that have not ended."""

import time
from collections.abc import Callable

from dibs.client.http.connection import Connection
from dibs.integrations.slurm import console, ids, site, states
from dibs.integrations.slurm.listing import columns, jobs, units
from dibs.integrations.slurm.listing.columns import Field, Layout
from dibs.integrations.slurm.listing.jobs import SlurmJob
from dibs.integrations.slurm.options import OptionTable, comma_list
from dibs.model.errors import InvalidError

USAGE = """
Usage: squeue [OPTIONS]
Lists the jobs of your dibs site.
  -j, --jobs=IDS  -u, --user=USERS  --me  -t, --states=STATES|all  -n, --name=NAMES
  -A, --account=GROUPS  -p, --partition=NAMES  -q, --qos=NAMES  -w, --nodelist=HOSTS  -R, --reservation=ID
  -o, --format=FORMAT  -O, --Format=FIELDS  -l, --long  --start  -S, --sort=LETTERS
  -h, --noheader  -r, --array  -i, --iterate=SECONDS  --noconvert
"""
_OPTIONS = OptionTable(
    """account/A= all/a array/r array-unique clusters/M= Format/O= format/o= hide iterate/i= jobs/j?
    local long/l me name/n= noconvert nodelist/w= noheader/h partition/p= priority/P qos/q=
    reservation/R= sort/S= start states/t= user/u= verbose/v""",
    {
        "json yaml": "use dibs ls --json",
        "steps/s?": "dibs keeps no record of a job's steps",
        "federation sibling licenses/L=": None,
    },
    {
        "users": "user",
        "accounts": "account",
        "names": "name",
        "partitions": "partition",
        "nodes": "nodelist",
        "node": "nodelist",
    },
    {
        **{
            f"SQUEUE_{name.upper()}": name
            for name in ("account", "array", "format", "partition", "qos", "sort", "states")
        },
        "SQUEUE_FORMAT2": "Format",
        "SQUEUE_NAMES": "name",
        "SQUEUE_USERS": "user",
    },
)
_FORMATS = {
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_NULL = "(null)"
_NEVER = float("inf")


def _reason_or_hosts(job: SlurmJob) -> str:
    explained = job.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE")
    return f"({job.reason})" if explained else job.hosts


def _time(names: str, title: str, value: Callable[[SlurmJob], float | None]) -> Field[SlurmJob]:
    return Field(names, title, lambda job: units.moment(value(job), "N/A"), lambda job: value(job) or _NEVER)


def _duration(names: str, title: str, value: Callable[[SlurmJob], float | None]) -> Field[SlurmJob]:
    def order(job: SlurmJob) -> float:
        return _NEVER if (seconds := value(job)) is None else seconds

    return Field(names, title, lambda job: units.short_duration(value(job)), order, cut=False)


def _size(names: str, title: str, resource: str, unit: str | None) -> Field[SlurmJob]:
    def amount(job: SlurmJob) -> float:
        return job.needs.get(resource, 0)

    return Field(names, title, lambda job: units.size(amount(job), unit=unit), amount)


def _fields(unit: str | None) -> list[Field[SlurmJob]]:
    def priority(job: SlurmJob) -> int:
        return job.row["priority"]

    return [
        Field("i JobArrayID", "JOBID", lambda job: job.id, lambda job: job.order),
        Field("A JobID", "JOBID", lambda job: job.number, lambda job: job.order),
        Field("F ArrayJobID", "ARRAY_JOB_ID", lambda job: job.row["job"]),
        Field("K ArrayTaskID", "ARRAY_TASK_ID", lambda job: job.index_text or "N/A"),
        Field("j Name", "NAME", lambda job: job.row["name"]),
        Field("u UserName", "USER", lambda job: job.row["user"]),
        Field("U UserID", "UID", lambda job: getattr(jobs.account_of(job.row["user"]), "pw_uid", "N/A")),
        Field("a Account", "ACCOUNT", lambda job: job.row["group"] or _NULL),
        Field("P Partition", "PARTITION", lambda job: job.partition),
        Field("q QOS", "QOS", lambda job: job.qos),
        Field("Cluster", "CLUSTER", lambda job: jobs.CLUSTER),
        Field("t StateCompact", "ST", lambda job: states.CODES[job.state]),
        Field("T State", "STATE", lambda job: job.state),
        Field("r Reason", "REASON", lambda job: job.reason),
        Field("R ReasonList", "NODELIST(REASON)", _reason_or_hosts),
        Field("N NodeList", "NODELIST", lambda job: job.hosts),
        Field("B BatchHost", "EXEC_HOST", lambda job: next(iter(job.row["workers"]), "n/a")),
        Field("Y SchedNodes", "SCHEDNODES", lambda job: _NULL),
        Field("D NumNodes", "NODES", lambda job: job.row["nodes"]),
        Field("C NumCPUs", "CPUS", lambda job: job.cpus),
        Field("c MinCpus", "MIN_CPUS", lambda job: job.node_cpus),
        Field("NumTasks", "TASKS", lambda job: job.tasks),
        Field("cpus-per-task", "CPUS_PER_TASK", lambda job: job.script.get("cpus_per_task", 1)),
        _size("m MinMemory", "MIN_MEMORY", "mem", unit),
        _size("d MinTmpDisk", "MIN_TMP_DISK", "disk", unit),
        Field("b tres-per-node Gres", "TRES_PER_NODE", lambda job: job.gres or "N/A"),
        Field("tres-alloc tres", "TRES_ALLOC", lambda job: job.tres(unit)),
        _duration("M TimeUsed", "TIME", lambda job: job.elapsed_s),
        _duration("l TimeLimit", "TIME_LIMIT", lambda job: job.row["time_s"]),
        _duration("L TimeLeft", "TIME_LEFT", lambda job: job.left_s),
        _time("V SubmitTime", "SUBMIT_TIME", lambda job: job.submitted),
        _time("EligibleTime", "ELIGIBLE_TIME", lambda job: job.eligible),
        _time("S StartTime", "START_TIME", lambda job: job.expected_start),
        _time("e EndTime", "END_TIME", lambda job: job.expected_end),
        Field("PendingTime", "PENDING_TIME", lambda job: int((job.started or job.now) - job.submitted)),
        Field("Q PriorityLong", "PRIORITY", priority, priority),
        Field("p Priority", "PRIORITY", priority, priority),
        Field("y Nice", "NICE", lambda job: -priority(job), lambda job: -priority(job)),
        Field("E Dependency", "DEPENDENCY", lambda job: job.dependency or _NULL),
        Field("v Reservation", "RESERVATION", lambda job: job.row["booking"] or _NULL),
        Field("RestartCnt", "RESTART_COUNT", lambda job: job.restarts),
        Field("BatchFlag", "BATCH_FLAG", lambda job: int(job.row["script"] is not None)),
        Field("o Command", "COMMAND", lambda job: job.command or _NULL),
        Field("Z WorkDir", "WORK_DIR", lambda job: job.folder or _NULL),
        Field("STDIN", "STDIN", lambda job: job.file("input") or _NULL),
        Field("STDOUT", "STDOUT", lambda job: job.file("output") or _NULL),
        Field("STDERR", "STDERR", lambda job: job.file("error") or _NULL),
    ]


def main(argv: list[str]) -> int:
    options, operands, in_order = _OPTIONS.parse(argv)
    if len(operands) > ("jobs" in options):
        raise InvalidError(f"Unrecognized option: {operands[-1][:80]}", "name jobs with -j")
    options = columns.with_one_format(options, in_order)
    jobs.check_cluster(options)
    default = next((text for name, text in _FORMATS.items() if name in options), _DEFAULT_FORMAT)
    layout = Layout(_fields("M" if "noconvert" in options else None), options, default)
    order = options.get("sort") or ("S" if "start" in options else "P,t,-p")
    layout.sort([], order)
    named = [ids.parse(one) for one in comma_list("".join(operands) or options.get("jobs", ""))]
    wanted = states.parse(options.get("states", "")) or ({"PENDING"} if "start" in options else states.LIVE)
    connection = site.connect()
    for name in jobs.unknown_users(connection, jobs.user_names(options.get("user", ""))):
        console.error(InvalidError(f"Invalid user: {name[:80]}"))  # Slurm's goes on, and exits with 0.

    def show() -> None:
        found = [
            job for job in _find(connection, named, options, not wanted <= states.LIVE) if job.state in wanted
        ]
        layout.sort(found, order)
        rows = (one for job in found for one in job.each_task()) if "array" in options else found
        layout.print(rows, "noheader" not in options)

    return columns.repeat(options, show)


def _find(
    connection: Connection, named: list[ids.SlurmId], options: dict[str, str], ended_too: bool
) -> list[SlurmJob]:
    users = jobs.user_names(options.get("user", ""))
    recently = time.time() - jobs.RECENT_S
    found = jobs.fetch(connection, named or None, recently if ended_too else None, users, "me" in options)
    # Scripts wait for this error, which Slurm gives only for a single id.
    if len(named) == 1 and not found and not jobs.fetch(connection, named, recently):
        raise InvalidError("Invalid job id specified")
    return jobs.narrow(found, options)
