"""The table of job options: one entry for each thing that can be said about a job.

These are built from the table:

- the flags of `dibs submit` and `dibs run`, the keys of a job file, and how the client reads each value;
- the server's check of each simple value, and its copying into the struct that `Option.destination` names;
- the lists of options that function calls, `--cache`, peers and prefetching treat specially (see `Rules`).

To add an option, write its entry here, its field in `spec.JobSpec`, its key in `dibs.client.options`, its
field in the destination struct, and the code that acts on that field. `tests/model/jobs/test_options.py`
fails until they agree.

Every command that submits imports this module, so it must not import msgspec, which is slow to load.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs import requeue_on
from dibs.model.text.units import Quantity, parse_duration, parse_int, parse_size


class Form(Enum):
    """The form of an option's value, which decides the kind of its flag and how the client reads it."""

    SWITCH = auto()
    """A flag that takes no value."""
    VALUE = auto()
    """A number, amount, duration or name, which the server parses."""
    TEXT = auto()
    """Free text, which may hold bytes that are not UTF-8."""
    PATH = auto()
    """A path, in which a leading `~` is expanded."""
    TIME = auto()
    """A point in time, which the server parses in the zone of `--timezone`."""
    ID = auto()
    INDICES = auto()
    """An array's indices, as text, a range or a list."""
    LIST_FILE = auto()
    SHEET_FILE = auto()
    # The flags of the next forms can be repeated.
    VALUES = auto()
    NAMES = auto()
    """Short names or numbers, which are sent as one text with commas between them."""
    PATHS = auto()
    JOB_PATHS = auto()
    """Paths inside the job's folder, in which `~` is an ordinary character."""
    IDS = auto()
    AMOUNTS = auto()
    """Pairs of NAME=AMOUNT."""
    VARIABLES = auto()
    """Pairs of NAME=TEXT."""
    GRID = auto()
    """Pairs of NAME=VALUE,VALUE."""
    IMPLICIT = auto()
    """A field of `JobSpec` that has no flag, because the client fills it in."""


class Destination(Enum):
    """Where an option's value ends up."""

    SCHEDULING = auto()
    """In `SchedulingSpec`, which is all that the scheduler sees of a job."""
    PROCESS = auto()
    """In `ProcessOptions`, which travels unchanged to the keeper that starts the task, also at a peer."""
    FILES = auto()
    """In `Files`, which says what a task is given and what is kept of it."""
    CLIENT = auto()
    """Nowhere: the client acts on the option, and `JobSpec` has no field for it."""


class AtPeers(Enum):
    """What becomes of an option when its job runs at another site."""

    SENT = auto()
    """The peer receives the value, or what was made of it."""
    KEPT = auto()
    """The value stays at this site, which acts on it if anything does."""
    REFUSED = auto()


class Rules(NamedTuple):
    """How an option goes with the features that treat options specially. No field has a default."""

    for_functions: bool
    """Function calls may have the option."""
    with_cache: bool
    """The option may be given together with `--cache`."""
    in_cache_key: bool
    """The option can change a task's result, so `--cache` reuses only a run that had the same value."""
    at_peers: AtPeers
    prefetch: bool
    """Tasks that have the option may be sent to a worker ahead of time, to start without asking the server.

    An option that forbids this needs a `field` in `SchedulingSpec`, since that is what the scheduler reads.
    """


class Option(NamedTuple):
    name: str
    """The field of `JobSpec`, the keyword in Python and the key in a job file."""
    form: Form
    rules: Rules
    metavar: str = ""
    help: str = ""
    """The text for `--help`. For an option with no flag, what messages call it, if not by its name."""
    destination: Destination | None = None
    """None if `dibs.server.jobs.validate` works the value into something else, as it does with `--mem`."""
    field: str = ""
    """The field of the destination struct. A duration's name ends in `_ms`."""
    parse: Callable[[Any], Any] | None = None
    """Checks a value and returns what goes into `field`. Without it, the server fills `field` by hand.

    A peer parses a process option again, so its parser must accept what it returns.
    """

    @property
    def flag(self) -> str:
        """The option as a user types it, which is how messages name it."""
        return self.help or self.name if self.form is Form.IMPLICIT else "--" + self.name.replace("_", "-")

    def parsed(self, value: object) -> Any:
        assert self.parse
        with error_context(self.flag):
            return self.parse(value)


def _count(least: int, most: int) -> Callable[[Quantity], int]:
    return partial(parse_int, least=least, most=most)


def _time_limit(value: Quantity) -> int:
    if limit_ms := parse_duration(value):
        return limit_ms
    raise InvalidError("must be more than 0")


def _positive_size(value: Quantity) -> int:
    if size_bytes := parse_size(value):
        return size_bytes
    raise InvalidError("must be more than 0")


def _queue_timeout(value: Quantity) -> int:
    """A timeout of 0 means "now or never", so the task must stay queued for one scheduling decision."""
    return max(1, parse_duration(value))


def _log_file(path: str) -> str:
    from dibs.model.jobs import log_file

    return log_file.parse(path)


def _events(text: str) -> tuple[str, ...]:
    from dibs.model import subscriptions

    return subscriptions.parse_job_events(text)


def _address(text: str) -> str:
    from dibs.model import subscriptions

    subscriptions.check_address(text)
    return text


# The rules that most options follow. An entry states its exceptions with `_replace`.
_POLICY = Rules(for_functions=True, with_cache=True, in_cache_key=False, at_peers=AtPeers.KEPT, prefetch=True)
"""The option decides when or where a task runs, and not what it computes."""
_HOLDING = _POLICY._replace(at_peers=AtPeers.SENT)
"""The option says what a task holds or how it is treated, which the site that runs it has to know."""
_COMMAND = _HOLDING._replace(for_functions=False, in_cache_key=True)
"""The option is part of what a command computes. A function call has no command."""
_PREPARED = _COMMAND._replace(prefetch=False)
"""Like `_COMMAND`, and each task has to be prepared on its worker before it starts."""
_NOT_FOR_FUNCTIONS = _POLICY._replace(for_functions=False)
_NEVER_REUSED = _NOT_FOR_FUNCTIONS._replace(with_cache=False)
"""Running the job is the point, so an earlier run cannot stand in for it."""
_AT_THIS_SITE = _NEVER_REUSED._replace(at_peers=AtPeers.REFUSED)
"""The option ties the run to its user's terminal or files, which neither a peer nor an earlier run has."""
_OF_THE_STEP = _NOT_FOR_FUNCTIONS._replace(at_peers=AtPeers.REFUSED)
"""The option says what the prepare step holds, which a peer is not told."""
_READING = _NOT_FOR_FUNCTIONS
"""The option says how a file is read. What was read counts in its place."""

_SCHEDULING, _PROCESS = Destination.SCHEDULING, Destination.PROCESS

# fmt: off
NEEDS = (
    Option("cpu", Form.VALUE, _HOLDING, "N",
           "CPUs to reserve: 2, 0.5, 100m, a range such as 2..8, or all. A new job asks for 1."),
    Option("mem", Form.VALUE, _HOLDING, "SIZE",
           "Memory to reserve, such as 4GiB. A job that uses more is killed."),
    Option("mem_peak", Form.VALUE, _HOLDING, "SIZE",
           "Peak memory allowed, including swap. The job is killed above this, not above --mem."),
    Option("disk", Form.VALUE, _HOLDING, "SIZE",
           "Disk space to reserve, such as 100GB. It is counted, but not enforced."),
    Option("gpu", Form.VALUE, _HOLDING, "N",
           "GPUs to reserve: a whole number, or a fraction of one GPU, such as 0.5."),
    Option("gpu_mem", Form.VALUE, _HOLDING, "SIZE",
           "With --gpu, the least memory of each GPU, such as 24GiB. Alone, a share of one GPU's memory."),
    Option("resource", Form.AMOUNTS, _HOLDING, "NAME=N",
           "Reserve an amount of a named resource, such as licence=1 or scratch=2T. Repeatable."),
    Option("require", Form.VALUES, _POLICY._replace(in_cache_key=True), "EXPR",
           "Use only workers whose labels match: k=v, k!=v, k>=n, k<=n, k or 'k in a,b'. Repeatable."),
    Option("prefer", Form.VALUES, _POLICY, "EXPR",
           "Prefer workers whose labels match, written as for --require. Repeatable."),
    Option("device", Form.NAMES, _HOLDING._replace(in_cache_key=True), "ID",
           "Use the GPUs that have these ids, such as 0 or 2,3. Repeatable."),
)
"""The options that leases, bookings and offers share with jobs."""

OPTIONS = (
    *NEEDS,

    # Time, priority and retries
    Option("time", Form.VALUE, _HOLDING, "D", "Time limit, such as 90s, 1h30m or 2d.  [default: none]",
           _SCHEDULING, "limit_ms", _time_limit),
    Option("grace", Form.VALUE, _HOLDING, "D",
           "How long a job that is being stopped has between SIGTERM and SIGKILL.  [default: 10s]",
           _SCHEDULING, "grace_ms", parse_duration),
    Option("signal", Form.VALUE, _HOLDING, "SIG@D",
           "Send this signal this long before the time limit, as in USR1@10m."),
    Option("queue_timeout", Form.VALUE, _POLICY._replace(prefetch=False), "D",
           "Fail the job if it has not started after this long.",
           _SCHEDULING, "queue_timeout_ms", _queue_timeout),
    Option("priority", Form.VALUE, _POLICY, "N", "Jobs with a larger priority start first.  [default: 0]",
           _SCHEDULING, "priority", _count(-limits.PRIORITY, limits.PRIORITY)),
    Option("preemptible", Form.SWITCH, _POLICY, "", "Let more urgent work stop and requeue this job.",
           _SCHEDULING, "preemptible", bool),
    Option("pausable", Form.SWITCH, _NOT_FOR_FUNCTIONS._replace(prefetch=False), "",
           "Let short or more urgent work pause this job, which then counts less in fair share.",
           _SCHEDULING, "pausable", bool),
    Option("group", Form.VALUE, _POLICY, "NAME",
           "The group whose share and quota the job uses, if you are in several.  [default: $DIBS_GROUP]",
           _SCHEDULING, "group", str),
    Option("retries", Form.VALUE, _POLICY, "N", "How many times to retry a task that fails.  [default: 0]",
           _SCHEDULING, "retries", _count(0, limits.RETRIES)),
    Option("lost_retries", Form.VALUE, _POLICY, "N",
           "How many times to retry a task that is lost, as when its worker dies.  [default: 3]",
           _SCHEDULING, "lost_retries", _count(0, limits.RETRIES)),
    Option("requeue_on", Form.NAMES, _POLICY, "timeout|STATUS",
           "Queue the task again, using no retry, at its time limit or after this exit status. Repeatable.",
           _SCHEDULING, "requeue_on", requeue_on.parse),
    Option("mem_up_to", Form.VALUE, _POLICY, "SIZE",
           "Retry a task that runs out of memory with twice its --mem, up to this size.",
           _SCHEDULING, "mem_up_to_bytes", _positive_size),

    # Many tasks
    Option("array", Form.INDICES, _COMMAND, "RANGE",
           "Run one task per index: 1-100, 0-90:10 or 1,5,7. {} stands for the index."),
    Option("each_line", Form.LIST_FILE, _COMMAND, "FILE",
           "Run one task per line of FILE, or of stdin if FILE is -. {} stands for the line."),
    Option("each_row", Form.SHEET_FILE, _COMMAND, "FILE",
           "Run one task per row of a CSV or TSV file. {column} stands for a cell."),
    Option("grid", Form.GRID, _COMMAND, "NAME=A,B",
           "Run one task per combination of values. {NAME} stands for a value. Repeatable."),
    Option("separator", Form.VALUE, _READING, "CHAR",
           "The character between the cells of --each-row, or the word tab.  [default: detected]",
           Destination.CLIENT),
    Option("encoding", Form.VALUE, _READING, "NAME",
           "The encoding of the list, sheet, job file or batch script, such as cp1251. "
           "The word bytes turns conversion off.  [default: detected]",
           Destination.CLIENT),
    Option("max_running", Form.VALUE, _POLICY._replace(prefetch=False), "N",
           "Run at most this many of the job's tasks at once.",
           _SCHEDULING, "max_running", _count(1, limits.ARRAY_TASKS)),
    Option("each_worker", Form.SWITCH, _NEVER_REUSED, "",
           "Run one task on each worker. With --service, also on workers that join later.",
           _SCHEDULING, "each_worker", bool),
    Option("nodes", Form.VALUE, _NEVER_REUSED._replace(prefetch=False), "N",
           "Start on this many workers at the same time, as torchrun expects.",
           _SCHEDULING, "nodes", _count(1, limits.NODES)),
    Option("kind", Form.VALUE, _POLICY, "NAME",
           "Take the resources and priority of a kind of job that the site declares."),

    # Files and containers
    Option("prepare", Form.TEXT, _PREPARED, "SHELL",
           "Run this shell command before each task, without holding its needs.", _SCHEDULING, "prepares"),
    Option("prepare_cpu", Form.VALUE, _OF_THE_STEP, "N",
           "CPUs to reserve while --prepare runs.  [default: 1 if the step has other needs]"),
    Option("prepare_mem", Form.VALUE, _OF_THE_STEP, "SIZE",
           "Memory to reserve while --prepare runs. A step that uses more is killed."),
    Option("prepare_resource", Form.AMOUNTS, _OF_THE_STEP, "NAME=N",
           "Reserve an amount of a named resource while --prepare runs. Repeatable."),
    Option("input", Form.PATHS, _PREPARED, "PATH",
           "Copy this file or folder into the task's private folder. Repeatable.", _SCHEDULING, "prepares"),
    Option("snapshot", Form.SWITCH, _PREPARED, "",
           "Run in a copy of the working tree, without the files that git ignores.", _SCHEDULING, "prepares"),
    Option("output", Form.JOB_PATHS, _COMMAND, "PATH",
           "Keep this file or folder for dibs fetch. Repeatable."),
    Option("cache", Form.SWITCH, _NOT_FOR_FUNCTIONS._replace(prefetch=False), "",
           "Reuse the result of an identical job that succeeded. Implies --clean-env.",
           _SCHEDULING, "cache", bool),
    Option("image", Form.PATH, _PREPARED, "REF",
           "Run in this container image with podman or Docker, or in FILE.sif with Apptainer.",
           _SCHEDULING, "prepares"),
    Option("entrypoint", Form.TEXT, _COMMAND._replace(for_functions=True), "PROGRAM",
           "Use this program in place of the image's ENTRYPOINT. '' means none.",
           Destination.FILES, "entrypoint"),

    # When and where it starts. The outputs that a dependency passes on count in a cache key as inputs do.
    Option("after", Form.IDS, _NOT_FOR_FUNCTIONS, "ID",
           "Start after that job or task succeeds. Repeatable."),
    Option("after_any", Form.IDS, _NOT_FOR_FUNCTIONS, "ID",
           "Start after that job ends, whether or not it succeeds. Repeatable."),
    Option("after_each", Form.IDS, _NOT_FOR_FUNCTIONS, "ID",
           "Start each task after the matching task of that array succeeds. Repeatable."),
    Option("after_failure", Form.IDS, _NOT_FOR_FUNCTIONS, "ID",
           "Start after that job fails or is cancelled. Repeatable."),
    Option("at", Form.TIME, _NOT_FOR_FUNCTIONS, "TIME",
           "Join the queue only at this time, such as 22:00, 'tomorrow 9:00' or +2h.",
           _SCHEDULING, "start_at"),
    Option("deadline", Form.TIME, _NOT_FOR_FUNCTIONS._replace(prefetch=False), "TIME",
           "Fail the job, and do not start it, once its --time would reach past this time.",
           _SCHEDULING, "end_by"),
    Option("lease", Form.ID, _POLICY, "ID", "Run inside this lease."),
    Option("booking", Form.ID, _POLICY, "ID", "Run inside this booking, once it opens."),
    Option("site", Form.VALUE, _POLICY, "NAME", "With a multi-site --booking, run at this site."),
    Option("hold", Form.SWITCH, _POLICY, "", "Start only after dibs unhold."),
    Option("wait_for_worker", Form.SWITCH, _POLICY, "",
           "Queue the job even if no known worker could run it."),
    Option("service", Form.SWITCH, _NEVER_REUSED._replace(prefetch=False), "",
           "Restart the job whenever it ends, until it is cancelled.", _SCHEDULING, "service", bool),
    Option("cron", Form.VALUE, _NEVER_REUSED, "EXPR",
           "Run the job on a schedule, such as '30 2 * * *', until it is cancelled.",
           _SCHEDULING, "cron", str),
    Option("timezone", Form.VALUE, _POLICY, "ZONE",
           "The time zone of --at, --deadline or --cron.  [default: this machine's]",
           _SCHEDULING, "timezone", lambda zone: zone or "UTC"),

    # Its name and notifications
    Option("name", Form.TEXT, _POLICY, "TEXT",
           "The job's name. Placeholders in it give each task a name.  [default: the program's]"),
    Option("key", Form.TEXT, _NOT_FOR_FUNCTIONS, "TEXT",
           "An idempotency key: submitting again with the same key gives the first job's id."),
    Option("webhook", Form.VALUE, _POLICY, "URL",
           "Post to this URL when the job ends. The site must allow the host."),
    Option("notify", Form.NAMES, _NOT_FOR_FUNCTIONS, "EVENT",
           "Notify you when this job has started, ended or failed, or none. Repeatable.",
           _SCHEDULING, "notify", _events),
    Option("notify_email", Form.VALUE, _NOT_FOR_FUNCTIONS, "ADDRESS",
           "Mail this job's notifications to this address, in place of your usual one.",
           _SCHEDULING, "notify_email", _address),

    # Its process
    Option("env", Form.VARIABLES, _COMMAND._replace(for_functions=True), "K=V",
           "Set an environment variable. The value may have placeholders. Repeatable."),
    Option("clean_env", Form.SWITCH, _POLICY, "", "Do not pass this shell's environment to the job."),
    Option("cwd", Form.PATH, _POLICY._replace(at_peers=AtPeers.REFUSED), "DIR",
           "The folder to run in.  [default: this one]"),
    Option("stdin", Form.PATH, _COMMAND, "FILE",
           "The job's standard input. In dibs run, - passes on that command's own.  [default: empty]"),
    Option("tty", Form.SWITCH, _AT_THIS_SITE, "",
           "Run the job on a terminal, for dibs run or dibs attach to type into.", Destination.CLIENT),
    Option("log_file", Form.PATH, _AT_THIS_SITE, "PATH",
           "Also append the job's output to this file. {job}, {task}, {attempt} and {name} are filled in.",
           _PROCESS, "log_file", _log_file),
    Option("shell", Form.SWITCH, _COMMAND, "", "Run the command with /bin/sh. Placeholders are quoted."),

    # Fields that the client fills in. `JobSpec` describes them.
    Option("command", Form.IMPLICIT, _COMMAND._replace(for_functions=True)),
    Option("launcher", Form.IMPLICIT, _COMMAND),
    Option("folder", Form.IMPLICIT, _POLICY),
    Option("environment", Form.IMPLICIT, _POLICY),
    Option("umask", Form.IMPLICIT, _HOLDING,
           destination=_PROCESS, field="umask", parse=lambda mask: mask & 0o777),
    Option("input_tree", Form.IMPLICIT, _COMMAND._replace(for_functions=True)),
    Option("snapshot_tree", Form.IMPLICIT, _COMMAND),
    Option("subfolder", Form.IMPLICIT, _COMMAND._replace(for_functions=True)),
    Option("image_id", Form.IMPLICIT, _COMMAND._replace(for_functions=True)),
    Option("copy_of", Form.IMPLICIT, _NOT_FOR_FUNCTIONS, help="dibs rerun"),
    Option("keepalive", Form.IMPLICIT, _POLICY),
    Option("terminal", Form.IMPLICIT, _AT_THIS_SITE, help="--tty"),
    Option("stdin_pipe", Form.IMPLICIT, _AT_THIS_SITE, help="--stdin -",
           destination=_PROCESS, field="stdin_pipe", parse=bool),
)
# fmt: on

MAKE_TASKS = ("array", "each_line", "each_row", "grid")
"""The options that make an array whose tasks fill placeholders. A job has at most one of them."""
BY_NAME = {option.name: option for option in OPTIONS}
GIVEN_BY_USERS = tuple(option for option in OPTIONS if option.form is not Form.IMPLICIT)
"""The options that have a flag, a keyword in Python and a key in a job file."""
IN_SPEC = tuple(option for option in OPTIONS if option.destination is not Destination.CLIENT)
"""The options that reach the server, each as a field of `JobSpec`."""
PROCESS_OPTIONS = tuple(option for option in OPTIONS if option.destination is Destination.PROCESS)
PROCESS_OPTIONS_FOR_PEERS = tuple(one for one in PROCESS_OPTIONS if one.rules.at_peers is AtPeers.SENT)


def flag(name: str) -> str:
    """Returns `--after-each` for `after_each`, which is how messages name the option."""
    return BY_NAME[name].flag


def parsed_values(spec: object, destination: Destination) -> dict[str, Any]:
    """Checks the simple options that a `JobSpec` has for one destination, and returns them by field."""
    return {
        option.field: option.parsed(value)
        for option in OPTIONS
        if option.destination is destination and option.parse
        if (value := getattr(spec, option.name)) is not None
    }


def refuse(spec: object, options: Iterable[Option], reason: str) -> None:
    """Raises InvalidError, with the flag and then the reason, if a `JobSpec` has any of these options."""
    for option in options:
        if getattr(spec, option.name):
            raise InvalidError(f"{option.flag} {reason}")
