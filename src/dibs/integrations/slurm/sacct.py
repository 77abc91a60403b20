"""The `sacct` command, which lists jobs whether or not they have ended."""

import os
import re
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from dibs.integrations.sbatch import times
from dibs.integrations.slurm import ids, site, states
from dibs.integrations.slurm.listing import columns, jobs, units
from dibs.integrations.slurm.listing.jobs import SlurmJob
from dibs.integrations.slurm.options import OptionTable, comma_list
from dibs.model.errors import InvalidError, error_context, nearest
from dibs.model.text.escaping import printable, quote_short

USAGE = """
Usage: sacct [OPTIONS]
Lists your jobs since midnight, or the jobs that you name.
  -j, --jobs=IDS  -u, --user=USERS  -a, --allusers  -s, --state=STATES  --name=NAMES
  -A, --accounts=GROUPS  -r, --partition=NAMES  -q, --qos=NAMES  -N, --nodelist=HOSTS
  -S, --starttime=TIME  -E, --endtime=TIME  -X, --allocations  --array
  -o, --format=FIELD[%WIDTH],...  -e, --helpformat  -b, --brief  -l, --long  -n, --noheader
  -p, --parsable  -P, --parsable2  --delimiter=TEXT  --units=K|M|G|T|P  --noconvert
"""
_OPTIONS = OptionTable(
    """account/A= allclusters/L allocations/X allusers/a array brief/b clusters/M= delimiter=
    endtime/E= format/o= help/h helpformat/e jobs/j= local long/l name= noconvert nodelist/N=
    noheader/n parsable/p parsable2/P partition/r= qos/q= starttime/S= state/s= units= user/u=
    verbose/v""",
    {
        "json yaml": "use dibs ls --all --json",
        "duplicates/D": "dibs show lists a job's attempts",
        """associations/x= batch-script/B completion/c constraints/C= env-vars federation file/f=
        flags/F= gid/g= group= ncpus/I= nnodes/i= reason/R= timelimit-max/K= timelimit-min/k=
        truncate/T use-local-uid wckeys/W= whole-hetjob?""": None,
    },
    {"accounts": "account", "fields": "format", "uid": "user", "cluster": "clusters", "states": "state"},
)
_DEFAULT_FORMAT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_FORMATS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxRSS,MaxRSSNode,NTasks,AllocCPUS,Elapsed,State,"
    "ExitCode,ReqMem,ReqTRES,AllocTRES",
}


class _Line(NamedTuple):
    """A job, or the one step that stands for all that the job ran."""

    job: SlurmJob
    step: str = ""
    unit: str | None = None
    converts: bool = True

    def unit_for(self, recorded: str) -> str | None:
        """Returns the unit for a size that Slurm records in K or M, or None if the size decides."""
        return self.unit or (None if self.converts else recorded)

    @property
    def suffix(self) -> str:
        return f".{self.step}" if self.step else ""


class _AccountingField(NamedTuple):
    width: int
    """A negative width aligns the values to the left."""
    value: Callable[[_Line], object]


def _state(job: SlurmJob) -> str:
    """A record has no state for a job that is being stopped, and is cancelled as soon as that is asked."""
    if job.state == "COMPLETING":
        return "CANCELLED" if job.row["reason"] == "cancelled" else "RUNNING"
    return job.state


def _state_text(line: _Line) -> str:
    state = _state(line.job)
    if line.step:
        return "CANCELLED" if state in ("TIMEOUT", "NODE_FAIL", "PREEMPTED") else state
    account = jobs.account_of(line.job.row["cancelled_by"])
    return f"{state} by {account.pw_uid}" if account and state == "CANCELLED" else state


def _exit_code(line: _Line) -> str:
    stopped = line.job.state in ("CANCELLED", "TIMEOUT")
    return "0:0" if stopped and not line.step else line.job.exit_code


def _peak(line: _Line) -> str:
    peak = line.job.row["peak_mem"]
    return units.size(peak, "K", line.unit_for("K")) if peak and line.step else ""


def _tres(line: _Line) -> str:
    return ",".join(sorted(line.job.tres(line.unit_for("M")).split(",")))


def _of_job(width: int, value: Callable[[SlurmJob], object]) -> _AccountingField:
    """Makes a field that is empty for a step."""
    return _AccountingField(width, lambda line: "" if line.step else value(line.job))


def _of_both(width: int, value: Callable[[SlurmJob], object]) -> _AccountingField:
    return _AccountingField(width, lambda line: value(line.job))


_FIELDS = {
    "Account": _of_both(10, lambda job: job.row["group"] or ""),
    "AllocCPUS": _of_both(10, lambda job: job.cpus),
    "AllocNodes": _of_both(10, lambda job: job.row["nodes"] * bool(job.started)),
    "AllocTRES": _AccountingField(10, lambda line: _tres(line) if line.job.started else ""),
    "Cluster": _of_both(10, lambda job: jobs.CLUSTER),
    "CPUTime": _of_both(10, lambda job: units.long_duration(job.elapsed_s * job.cpus)),
    "CPUTimeRAW": _of_both(10, lambda job: job.elapsed_s * job.cpus),
    "DerivedExitCode": _AccountingField(15, lambda line: "" if line.step else _exit_code(line)),
    "Elapsed": _of_both(10, lambda job: units.long_duration(job.elapsed_s)),
    "ElapsedRaw": _of_both(10, lambda job: job.elapsed_s),
    "Eligible": _of_both(19, lambda job: units.moment(job.eligible)),
    "End": _of_both(19, lambda job: units.moment(job.ended)),
    "ExitCode": _AccountingField(8, _exit_code),
    "JobID": _AccountingField(-12, lambda line: line.job.id + line.suffix),
    "JobIDRaw": _AccountingField(-12, lambda line: f"{line.job.number}{line.suffix}"),
    "JobName": _AccountingField(10, lambda line: "batch" if line.step == "batch" else line.job.row["name"]),
    "MaxRSS": _AccountingField(10, _peak),
    "MaxRSSNode": _AccountingField(10, lambda line: _peak(line) and line.job.hosts),
    "NCPUS": _of_both(10, lambda job: job.cpus),
    "NNodes": _of_both(8, lambda job: job.row["nodes"]),
    "NodeList": _of_both(15, lambda job: job.hosts or "None assigned"),
    "NTasks": _AccountingField(8, lambda line: line.job.tasks if line.step else ""),
    "Priority": _of_job(10, lambda job: job.row["priority"]),
    "Partition": _of_job(10, lambda job: job.partition),
    "QOS": _of_job(10, lambda job: job.qos),
    "Reason": _of_job(22, lambda job: job.reason),
    "ReqCPUS": _of_both(8, lambda job: job.cpus),
    "ReqMem": _AccountingField(10, lambda line: "" if line.step else _memory(line)),
    "ReqNodes": _of_both(8, lambda job: job.row["nodes"]),
    "ReqTRES": _AccountingField(10, lambda line: "" if line.step else _tres(line)),
    "Reservation": _of_job(20, lambda job: job.row["booking"] or ""),
    "Reserved": _of_job(10, lambda job: units.long_duration(_waited_s(job))),
    "Planned": _of_job(10, lambda job: units.long_duration(_waited_s(job))),
    "Restarts": _of_job(8, lambda job: job.restarts),
    "Start": _of_both(19, lambda job: units.moment(job.started, "None" if job.ended else "Unknown")),
    "State": _AccountingField(10, _state_text),
    "StdErr": _of_job(20, lambda job: job.file("error")),
    "StdOut": _of_job(20, lambda job: job.file("output")),
    "Submit": _of_both(19, lambda job: units.moment(job.submitted)),
    "Timelimit": _of_job(10, lambda job: units.long_duration(job.row["time_s"])),
    "TimelimitRaw": _of_job(10, lambda job: int(-(-s // 60)) if (s := job.row["time_s"]) else "UNLIMITED"),
    "TotalCPU": _of_both(10, lambda job: units.cpu_duration(job.row["cpu_time_s"] or 0)),
    "UID": _of_job(6, lambda job: getattr(jobs.account_of(job.row["user"]), "pw_uid", "")),
    "User": _of_job(9, lambda job: job.row["user"]),
    "WorkDir": _of_job(20, lambda job: job.folder),
}
_UNMEASURED = (
    "AveCPU AveDiskRead AveDiskWrite AveRSS AveVMSize MaxDiskRead MaxDiskWrite MaxVMSize SystemCPU UserCPU"
)
"""These are empty, as on a Slurm site that does not gather them."""
_FIELDS |= {name: _of_both(max(10, len(name)), lambda job: "") for name in _UNMEASURED.split()}


def _memory(line: _Line) -> str:
    total = line.job.needs.get("mem", 0) * line.job.row["nodes"]
    return units.size(total, unit=line.unit_for("M"))


def _waited_s(job: SlurmJob) -> float:
    return (job.started or job.ended or job.now) - job.eligible if job.eligible else 0


def _parse_format(text: str) -> list[tuple[str, _AccountingField]]:
    """Parses a list of fields. As in Slurm, a name may be cut short, and then means the first that fits."""
    found: list[tuple[str, _AccountingField]] = []
    for entry in comma_list(text):
        name, _, size = entry.partition("%")
        fitting = [one for one in _FIELDS if name and one.lower().startswith(name.lower())]
        if name.lower() == "all":
            found += _FIELDS.items()
            continue
        if not fitting:
            raise InvalidError(f"dibs does not support the field {quote_short(name)}", nearest(name, _FIELDS))
        if not re.fullmatch("-?[0-9]*", size):
            raise InvalidError(f"{quote_short(size)} is not the width of a field")
        field = _FIELDS[fitting[0]]
        width = columns.width(size.lstrip("-")) * (-1 if size.startswith("-") else 1)
        found.append((fitting[0], field._replace(width=width or field.width)))
    return found


def main(argv: list[str]) -> int:
    options, operands, in_order = _OPTIONS.parse(argv)
    if operands:
        raise InvalidError(f"Unknown arguments: {quote_short(' '.join(operands))}", "name jobs with -j")
    if "helpformat" in options:
        print("\n".join(sorted(_FIELDS, key=str.lower)))
        return 0
    # Unlike squeue's, these options add up when they are repeated.
    for name in {"account", "format", "jobs", "name", "partition", "qos", "state", "user"} & options.keys():
        options[name] = ",".join(value for one, value in in_order if one == name)
    jobs.check_cluster(options)
    chosen = ",".join([*(_FORMATS[name] for name in _FORMATS if name in options), options.get("format", "")])
    fields = _parse_format(chosen.strip(",") or os.environ.get("SACCT_FORMAT") or _DEFAULT_FORMAT)
    if (unit := options.get("units", "").upper()) not in ("", *"KMGTP"):
        raise InvalidError(f"--units: {quote_short(unit)} is not K, M, G, T or P")
    named = [ids.parse(one) for one in comma_list(options["jobs"])] if "jobs" in options else None
    lines = _lines(_find(named, options), named or [], options, unit or None)

    write = _writer([field.width for _, field in fields], options)
    if "noheader" not in options:
        write([name[: abs(field.width)] if _aligns(options) else name for name, field in fields])
        if _aligns(options):
            write(["-" * abs(field.width) for _, field in fields])
    for line in lines:
        write([printable(str(field.value(line))) for _, field in fields])
    return 0


def _find(named: list[ids.SlurmId] | None, options: dict[str, str]) -> list[SlurmJob]:
    now, wanted = time.time(), states.parse(options.get("state", ""))
    given = {}
    for name in {"starttime", "endtime"} & options.keys():
        with error_context(f"--{name}"):
            given[name] = times.in_seconds(options[name], now, past=True)
    usual_start = 0 if named is not None else now if wanted else times.in_seconds("today", now, past=True)
    start = given.get("starttime", usual_start)
    end = given.get("endtime", given.get("starttime") if wanted else None)
    if end is not None and start > end:
        raise InvalidError(
            f"Start time ({units.moment(start)}) requested is after end time ({units.moment(end)})"
        )
    users = jobs.user_names(options.get("user", ""))
    own = not (users or named is not None or "allusers" in options)
    if unknown := jobs.unknown_users(connection := site.connect(), users):
        raise InvalidError(f"Invalid user id: {unknown[0][:80]}")
    found = jobs.narrow(jobs.fetch(connection, named, start, users, own), options)
    # A time is given in whole seconds, and the server's clock may be a little ahead.
    last = float("inf") if end is None or end >= int(now) else end + 1
    return [
        job for job in found if job.submitted <= last and (not wanted or _was_in(job, wanted, start, last))
    ]


def _was_in(job: SlurmJob, wanted: set[str], start: float, end: float) -> bool:
    """Whether the job was in one of the states at some time between `start` and `end`."""
    if _state(job) in wanted - states.LIVE and (job.ended or 0) <= end:
        return True
    left_queue = job.started or job.ended
    pending = not left_queue or left_queue >= start
    running = job.started is not None and job.started <= end
    suspended = job.state == "SUSPENDED" or job.paused_s > 0
    if "SUSPENDED" in wanted and suspended and running:
        return True
    return ("PENDING" in wanted and pending) or ("RUNNING" in wanted and running)


def _lines(
    found: list[SlurmJob], named: list[ids.SlurmId], options: dict[str, str], unit: str | None
) -> Iterator[_Line]:
    steps = {(one.job, one.step) for one in named}
    for job in (one for row in found for one in row.each_task()) if "array" in options else found:
        yield (line := _Line(job, "", unit, "noconvert" not in options))
        step = "0" if job.row["script"] is None else "batch"
        asked = not named or not steps.isdisjoint(product((job.row["job"], job.number), (None, step)))
        if job.started and asked and "allocations" not in options:
            yield line._replace(step=step)


def _aligns(options: dict[str, str]) -> bool:
    return not options.keys() & {"parsable", "parsable2"}


def _writer(widths: list[int], options: dict[str, str]) -> Callable[[list[str]], None]:
    def aligned(text: str, width: int) -> str:
        text = text if len(text) <= abs(width) else text[: abs(width) - 1] + "+"
        return (text.rjust(width) if width > 0 else text.ljust(-width)) + " "

    if _aligns(options):
        return lambda cells: columns.write("".join(map(aligned, cells, widths)))
    between = options.get("delimiter", "|")
    return lambda cells: columns.write(between.join(cells) + between * ("parsable2" not in options))
