"""Turns a job's options into the spec that is sent to the server.

The files that the options name are read here, and the submitter's folder, umask and environment are added.
`dibs.model.jobs.options` has the table that says how each option is read.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from typing import Any, Protocol, TypedDict

from dibs.client.http.requests import Json
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs.options import BY_NAME, GIVEN_BY_USERS, Destination, Form
from dibs.model.text.escaping import pack, quote_short, unpack
from dibs.model.text.foreign_names import check_options
from dibs.system import process_limits

PIPE = -1
"""The value of `subprocess.PIPE`, which is slow to import."""
_PLAIN_TERMINAL = (24, 80)
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


class HasId(Protocol):
    @property
    def id(self) -> str: ...


Path = str | os.PathLike[str]
Command = str | Sequence[Path | int | float]
Amount = str | int | float | tuple[str | int | float, str | int | float] | None
Duration = str | timedelta | None
Moment = str | date | time | timedelta | None
JobRef = str | int | HasId
JobRefs = JobRef | Iterable[JobRef] | None


class NeedsOptions(TypedDict, total=False):
    cpu: Amount
    mem: Amount
    mem_peak: str | None
    disk: Amount
    gpu: Amount
    gpu_mem: str | None
    resource: Mapping[str, Amount] | None
    require: str | Iterable[str] | None
    prefer: str | Iterable[str] | None
    device: str | int | Iterable[str | int] | None


class LeaseOptions(NeedsOptions, total=False):
    ttl: Duration
    wait: bool
    fill: bool
    offer: str | None
    site: str | Iterable[str] | None
    priority: int | None
    group: str | None
    name: str | None
    label: Mapping[str, str] | None
    time: Duration | None


class UpdateOptions(NeedsOptions, total=False):
    priority: int | None
    time: Duration
    booking: JobRef | None
    at: Moment
    timezone: str | None
    wait_for_worker: bool


class CommonOptions(NeedsOptions, total=False):
    """The options that a job and an executor both take."""

    name: str | None
    cwd: Path | None
    env: Mapping[str, Path | int | float] | None
    clean_env: bool
    time: Duration
    grace: Duration
    signal: str | None
    queue_timeout: Duration
    priority: int | None
    preemptible: bool
    group: str | None
    retries: int | None
    lost_retries: int | None
    requeue_on: str | int | Iterable[str | int] | None
    mem_up_to: str | None
    wait_for_worker: bool
    lease: JobRef | None
    booking: JobRef | None
    kind: str | None


class JobOptions(CommonOptions, total=False):
    """The keywords of `submit`. They repeat the table of options, which a type checker cannot read."""

    key: str | None
    webhook: str | None
    notify: str | Iterable[str] | None
    notify_email: str | None
    shell: bool
    stdin: Path | int | None
    tty: bool
    log_file: Path | None
    hold: bool
    at: Moment
    deadline: Moment
    site: str | None
    pausable: bool
    service: bool
    cron: str | None
    timezone: str | None
    array: str | Iterable[int] | None
    each_line: Path | Iterable[Path | int | float] | None
    each_row: Path | None
    grid: Mapping[str, str | Iterable[Path | int | float]] | None
    encoding: str | None
    separator: str | None
    max_running: int | None
    prepare: str | None
    prepare_cpu: Amount
    prepare_mem: str | None
    prepare_resource: Mapping[str, Amount] | None
    input: Path | Iterable[Path] | None
    output: Path | Iterable[Path] | None
    snapshot: bool
    cache: bool
    image: Path | None
    entrypoint: str | None
    each_worker: bool
    nodes: int | None
    after: JobRefs
    after_any: JobRefs
    after_each: JobRefs
    after_failure: JobRefs


NAMES = tuple(option.name for option in GIVEN_BY_USERS)


class WrittenNumber(str):
    """A number as a job file spells it. A command gets the spelling, so that `3.10` does not become `3.1`."""

    number: float


def plain(value: Any) -> Any:
    """Writes a timedelta, a pair or a range as the text that the API takes. Other values are unchanged."""
    if isinstance(value, WrittenNumber):
        return value.number
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    if isinstance(value, tuple) and len(value) == 2:
        return f"{value[0]}..{value[1]}"
    if isinstance(value, range):
        if not value or value.step < 0:
            raise InvalidError(f"{value} is empty or runs backwards")
        return f"{value[0]}-{value[-1]}:{value.step}"
    return value


def moment(value: Any) -> Any:
    """Writes a datetime, a date or a time of day as text. A timedelta means that long from now."""
    if isinstance(value, timedelta):
        return f"+{plain(value)}"
    return value.isoformat() if isinstance(value, date | time) else value


def ids(jobs: JobRefs) -> list[str]:
    many = jobs if isinstance(jobs, Iterable) and not isinstance(jobs, str) else [jobs]
    return [str(getattr(job, "id", job)) for job in many]


def pairs(value: Any) -> dict[str, Any]:
    """Returns a dict, given either a mapping or texts of the form `NAME=VALUE`."""
    if isinstance(value, Mapping):
        return dict(value)
    table = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        name, found, rest = str(text).partition("=")
        if not (name and found):
            raise InvalidError(f"{quote_short(text)} is not NAME=VALUE")
        table[name] = rest
    return table


def needs(options: Mapping[str, Any]) -> Json:
    check_options(options, NeedsOptions.__annotations__)
    return _fields(options)


def update(options: Mapping[str, Any]) -> Json:
    check_options(options, UpdateOptions.__annotations__)
    return _with_zone(_fields(options))


def _with_zone(fields: Json) -> Json:
    """Adds this machine's time zone to fields that have a time to be read in it, and name no other."""
    if fields.keys() & {"cron", "at", "deadline"} and "timezone" not in fields:
        fields["timezone"] = local_zone()
    return fields


def lease(options: Mapping[str, Any]) -> Json:
    check_options(options, LeaseOptions.__annotations__)
    # A lease can have several sites, unlike the job option of that name.
    sites = {} if options.get("site") is None else {"site": texts(options["site"])}
    return default_group() | _fields({**options, "site": None}) | sites


def default_group() -> Json:
    """Returns the field that DIBS_GROUP gives to a lease or booking. A job's is read from its environment."""
    return {"group": group} if (group := os.environ.get("DIBS_GROUP")) else {}


def _fields(options: Mapping[str, Any], command: Any = ()) -> Json:
    """Reads each option that has a value into the field that is sent to the server."""
    encoding, separator = (
        None if options.get(name) is None else str(options[name]) for name in ("encoding", "separator")
    )
    readers = _READERS | {
        Form.LIST_FILE: lambda value: _lines(value, encoding),
        Form.SHEET_FILE: lambda value: _rows(value, encoding, separator, _braced([command, options])),
    }
    fields = {}
    for name, value in options.items():
        option = BY_NAME.get(name)  # Some options of a lease are not in the table.
        if value is not None and not (option and option.destination is Destination.CLIENT):
            read = readers[option.form] if option else pairs if name == "label" else plain
            with error_context(option.flag if option else f"--{name}"):
                fields[name] = read(value)
    return fields


def reads_a_file(options: Mapping[str, Any]) -> bool:
    """Whether the options name a list or a sheet, to which `encoding` would apply."""
    return any(isinstance(options.get(name), str | os.PathLike) for name in ("each_line", "each_row"))


def spec(command: Command, options: Mapping[str, Any], umask: int | None = None) -> Json:
    """Builds a job's spec, without the inherited environment, which a workflow sends once for all steps.

    A caller that builds many specs passes the `own_umask`, which is slow to read.
    """
    check_options(options, NAMES)
    if options.get("separator") is not None and options.get("each_row") is None:
        raise InvalidError("--separator needs a sheet to read", "name one with --each-row")
    if options.get("encoding") is not None and not reads_a_file(options):
        raise InvalidError(
            "--encoding needs a file to read", "name one with --each-line, --each-row, --file or --sbatch"
        )
    with error_context("command"):
        words = _words(command, shell=bool(options.get("shell")))
    if options.get("grid") and "--" in words[1:] and re.match(r"[\w.-]+=", words[0]):
        raise InvalidError(
            f"{quote_short(words[0])} would be taken for the command",
            "give --grid before each name, as in --grid lr=1e-3,1e-4 --grid bs=32,64",
        )
    piped = options.get("stdin") == PIPE
    fields = _with_zone(_fields({**options, "stdin": None} if piped else options, words))
    if piped:
        fields["stdin_pipe"] = True
    if options.get("tty"):
        fields["terminal"] = terminal_size()
    fields["command"] = words
    fields |= {"folder": pack(_starting_folder(fields)), "umask": own_umask() if umask is None else umask}
    # Files that are sent are named by text, not by bytes, and the command must use the same names.
    if not any(map(fields.get, ("input", "output", "snapshot", "cache"))):
        fields |= {
            name: _as_bytes(fields[name]) for name in ("folder", "cwd", "stdin", "log_file") if name in fields
        }
        fields["command"] = [_as_bytes(word) for word in fields["command"]]
        if "grid" in fields:
            fields["grid"] = {name: list(map(_as_bytes, values)) for name, values in fields["grid"].items()}
        if "env" in fields:
            fields["env"] = {name: _as_bytes(text) for name, text in fields["env"].items()}
    return fields


def terminal_size() -> tuple[int, int]:
    """Returns the rows and columns of this process's terminal, or the usual ones if it has none."""
    with suppress(OSError):
        columns, rows = os.get_terminal_size(0)
        if rows and columns:
            return rows, columns
    return _PLAIN_TERMINAL


def all_of(granted: dict[str, float]) -> dict[str, Any]:
    """Returns the options of a job that takes all that a lease or a booking was granted."""
    named = {name: amount for name, amount in granted.items() if amount}
    needs: dict[str, Any] = {name: named.pop(name) for name in ("cpu", "gpu") if name in named}
    needs |= {name: f"{named.pop(name)}B" for name in ("mem", "mem_peak", "disk") if name in named}
    return needs | {"resource": named}


def command_words(command: Command, shell: bool) -> list[str]:
    """Returns the packed words of a command that is to run inside a job."""
    with error_context("command"):
        return [_as_bytes(word) for word in _words(command, shell)]


def _starting_folder(fields: Json) -> str:
    """Returns the folder where relative paths start. A job with no such paths can do without one."""
    try:
        return folder()
    except InvalidError:
        if fields.get("cwd", "").startswith("/") and fields.get("stdin", "/").startswith("/"):
            return "/"
        raise


def folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InvalidError("the current folder has been deleted", "go to another, or give --cwd") from None


def environment() -> dict[str, str]:
    """Returns this process's variables as its shell set them, with its niceness and resource limits."""
    variables = {
        name: value for name, value in os.environ.items() if name not in ("DIBS_TOKEN", "DIBS_JOB_TOKEN")
    }
    if (
        variables.get("LC_CTYPE") in _COERCED_LOCALES
        and (given := _original_ctype()) != variables["LC_CTYPE"]
    ):
        del variables["LC_CTYPE"]
        variables |= {} if given is None else {"LC_CTYPE": given}
    if variables.keys() >= {"DIBS_JOB_ID", "PATH"}:
        from dibs.model.jobs.batch_runtime import without_script_folders

        variables["PATH"] = without_script_folders(variables["PATH"])
    variables[process_limits.VARIABLE] = process_limits.describe_own()
    return {pack(name): _as_bytes(pack(value)) for name, value in variables.items()}


def _original_ctype() -> str | None:
    """Returns LC_CTYPE as this process received it. In the C locale, Python overwrites it (PEP 538)."""
    with open("/proc/self/environ", "rb") as file:
        found = re.search(rb"(?:\A|\0)LC_CTYPE=([^\0]*)", file.read())
    return os.fsdecode(found[1]) if found else None


def _as_bytes(packed: str) -> str:
    """Rewrites text so that a worker, which writes UTF-8, gives the job the bytes that were typed.

    This changes something only if the submitter's locale is not UTF-8, such as Latin-1.
    """
    if not packed.isascii():
        with suppress(UnicodeEncodeError):
            return pack(os.fsencode(unpack(packed)).decode(errors="surrogateescape"))
    return packed


def _text(value: Any) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return pack(str(os.fsdecode(value)))
    if isinstance(value, int | float):
        return str(value).lower()
    raise InvalidError(f"{quote_short(value)} is not text or a number")


def _words(command: Any, shell: bool) -> list[str]:
    if isinstance(command, Iterable) and not isinstance(command, str | bytes | Mapping):
        return [_text(word) for word in command]
    if "\N{NO-BREAK SPACE}" in (line := _text(command)):
        warnings.warn(f"{quote_short(line)} has a no-break space, which separates no words", stacklevel=1)
    if shell:
        return [line]
    if re.fullmatch(r"[\w ./=:,@+{}-]*", line):  # Plain words need no shlex, which is slow.
        return line.split()
    import shlex

    # A shell would act on these, so passing them on as words would be a silent misreading.
    unquoted = re.sub(
        r"""\\.|'[^']*'|"((?:\\.|[^"\\])*)\"""", lambda m: re.sub(r"\\.|[^$`]", "", m[1] or ""), line
    )
    if special := re.search(r"[|&;<>$`*?(\n]|(?<!\S)[~#]", unquoted.strip()):
        raise InvalidError(
            f"{quote_short(line)} holds {special[0]!r}, which only a shell understands",
            "set shell to true, or give the command as a list of arguments",
        )
    try:
        return shlex.split(line)
    except ValueError as error:
        raise InvalidError(f"{quote_short(line)} cannot be split into words: {str(error).lower()}") from None


def _lines(value: Any, encoding: str | None) -> list[str]:
    from dibs.client.readers import item_lists

    if isinstance(value, str | os.PathLike):
        return item_lists.read_lines(os.path.expanduser(value), encoding)
    if not isinstance(value, Iterable):
        raise InvalidError(f"{quote_short(value)} is neither a file nor a list")
    return [_text(line) for line in value]


def _rows(value: Any, encoding: str | None, separator: str | None, used: set[str]) -> list[list[str]]:
    from dibs.system import sheets

    if not isinstance(value, str | os.PathLike):
        raise InvalidError(f"{quote_short(value)} is not the path of a file")
    return sheets.read_rows(os.path.expanduser(value), encoding, separator, used)


def _braced(value: Any) -> set[str]:
    """Returns the names of the placeholders in a text, or in all the texts of a list or a table."""
    from dibs.model.jobs import placeholders

    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return {name for inner in value for name in _braced(inner)}
    return set(placeholders.names(str(value)))


def _indices(value: Any) -> Any:
    if isinstance(value, tuple) and len(value) == 2:
        raise InvalidError(f"{value} could be two indices or a range", "give a list or a range")
    if isinstance(value, str | range | Mapping) or not isinstance(value, Iterable):
        return plain(value)
    return ",".join(str(plain(part)) for part in value)


def _grid(value: Any) -> dict[str, list[str]]:
    """Reads a table of names, or texts of the form `NAME=A,B`. The items of a list are not split."""
    from dibs.model.jobs import grids

    grid: dict[str, list[str]] = {}
    for part in texts(value):
        for name, values in pairs(part).items():
            if (name := _text(name)) in grid:
                raise InvalidError(f"{quote_short(name)} is given twice", "put all its values in one list")
            with error_context(name):
                is_text = isinstance(values, str)
                grid[name] = [_text(one) for one in (grids.split(values) if is_text else texts(values))]
    return grid


def texts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def _path(value: Any) -> str:
    return os.path.expanduser(_text(value))


_READERS: dict[Form, Callable[[Any], Any]] = {
    Form.SWITCH: plain,
    Form.VALUE: plain,
    Form.INDICES: _indices,
    Form.TEXT: _text,
    Form.TIME: moment,
    Form.PATH: _path,
    Form.ID: lambda value: ids([value])[0],
    Form.VALUES: texts,
    Form.NAMES: lambda value: ",".join(map(_text, texts(value))),
    Form.PATHS: lambda value: [_path(path) for path in texts(value)],
    Form.JOB_PATHS: lambda value: [_text(path) for path in texts(value)],
    Form.IDS: ids,
    Form.AMOUNTS: lambda value: {name: plain(amount) for name, amount in pairs(value).items()},
    Form.VARIABLES: lambda value: {_text(name): _text(text) for name, text in pairs(value).items()},
    Form.GRID: _grid,
}


def own_umask() -> int:
    # os.umask can read the mask only by changing it, which other threads would see.
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"Umask:\s*([0-7]+)", status.read()):
            return int(found[1], 8)
    return 0o022


def local_zone() -> str:
    from dibs.system import local_zone

    return local_zone.name()
