"""The options of a job, and how they become a spec: files are read, and the submitter's context is added."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol, TypedDict

from dibs.client.http.requests import Json
from dibs.model.errors import InvalidError, check_keys, error_context
from dibs.model.text.escaping import pack, quote_short, unpack
from dibs.system import process_limits

_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


class HasId(Protocol):
    @property
    def id(self) -> str: ...


Path = str | os.PathLike[str]
Command = str | Sequence[Path | int | float]
Amount = str | int | float | tuple[str | int | float, str | int | float] | None
Duration = str | timedelta | None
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
    device: str | int | None


class LeaseOptions(NeedsOptions, total=False):
    ttl: Duration
    wait: bool
    fill: bool
    offer: str | None
    priority: int | None
    name: str | None
    label: Mapping[str, str] | None


class JobOptions(NeedsOptions, total=False):
    name: str | None
    key: str | None
    webhook: str | None
    shell: bool
    cwd: Path | None
    stdin: Path | None
    env: Mapping[str, Path | int | float] | None
    clean_env: bool
    time: Duration
    grace: Duration
    signal: str | None
    queue_timeout: Duration
    priority: int | None
    preemptible: bool
    retries: int | None
    lost_retries: int | None
    wait_for_worker: bool
    hold: bool
    lease: JobRef | None
    booking: JobRef | None
    site: str | None
    service: bool
    cron: str | None
    timezone: str | None
    array: str | range | None
    each_line: Path | Iterable[Path | int | float] | None
    each_row: Path | None
    max_running: int | None
    kind: str | None
    prepare: str | None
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


OPTIONS = tuple(JobOptions.__annotations__)
FLAGS = tuple(name for name, kind in JobOptions.__annotations__.items() if kind is bool)


def plain(value: Any) -> Any:
    """A value as the API takes it."""
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    if isinstance(value, tuple) and len(value) == 2:
        return f"{value[0]}..{value[1]}"
    if isinstance(value, range):
        if not value or value.step < 0:
            raise InvalidError(f"{value} is empty or runs backwards")
        return f"{value[0]}-{value[-1]}:{value.step}"
    return value


def ids(jobs: JobRefs) -> list[str]:
    many = jobs if isinstance(jobs, Iterable) and not isinstance(jobs, str) else [jobs]
    return [str(getattr(job, "id", job)) for job in many]


def pairs(value: Any) -> dict[str, Any]:
    """A table, from a table or from `NAME=VALUE` texts."""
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
    check_keys(options, NeedsOptions.__annotations__)
    return _fields(options)


def lease(options: Mapping[str, Any]) -> Json:
    check_keys(options, LeaseOptions.__annotations__)
    return _fields(options)


def _fields(options: Mapping[str, Any]) -> Json:
    fields = {}
    for name, value in options.items():
        if value is not None:
            with error_context(name):
                fields[name] = _READERS.get(name, plain)(value)
    return fields


def spec(command: Command, options: Mapping[str, Any]) -> Json:
    """Everything but the inherited environment, which a workflow sends once for all its steps."""
    check_keys(options, OPTIONS)
    fields = _fields(options)
    with error_context("command"):
        fields["command"] = _words(command, shell=bool(options.get("shell")))
    if "cron" in fields:
        fields.setdefault("timezone", local_zone())
    fields |= {"folder": pack(_starting_folder(fields)), "umask": _umask()}
    # The names of files that are sent travel as text, and the command must agree with them.
    if not any(map(fields.get, ("input", "output", "snapshot", "cache"))):
        fields |= {name: _as_bytes(fields[name]) for name in ("folder", "cwd", "stdin") if name in fields}
        fields["command"] = [_as_bytes(word) for word in fields["command"]]
        if "env" in fields:
            fields["env"] = {name: _as_bytes(text) for name, text in fields["env"].items()}
    return fields


def _starting_folder(fields: Json) -> str:
    """Where relative paths start. A job that has none can do without the current folder."""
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
    """This process's variables as its shell gave them, and its niceness and limits."""
    variables = {name: value for name, value in os.environ.items() if name != "DIBS_TOKEN"}
    if variables.get("LC_CTYPE") in _COERCED_LOCALES and (given := _first_ctype()) != variables["LC_CTYPE"]:
        del variables["LC_CTYPE"]
        variables |= {} if given is None else {"LC_CTYPE": given}
    variables[process_limits.VARIABLE] = process_limits.describe_own()
    return {pack(name): _as_bytes(pack(value)) for name, value in variables.items()}


def _first_ctype() -> str | None:
    """LC_CTYPE as it was before Python, finding itself in the C locale, set it (PEP 538)."""
    with open("/proc/self/environ", "rb") as file:
        found = re.search(rb"(?:\A|\0)LC_CTYPE=([^\0]*)", file.read())
    return os.fsdecode(found[1]) if found else None


def _as_bytes(packed: str) -> str:
    """Workers write UTF-8. In a locale such as Latin-1, this gives the job the bytes that were typed."""
    if not packed.isascii():
        with suppress(UnicodeEncodeError):
            return pack(os.fsencode(unpack(packed)).decode(errors="surrogateescape"))
    return packed


def _text(value: Any) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return pack(os.fsdecode(value))
    if isinstance(value, int | float):
        return str(value).lower()
    raise InvalidError(f"{quote_short(value)} is not text or a number")


def _words(command: Any, shell: bool) -> list[str]:
    if isinstance(command, Iterable) and not isinstance(command, str | bytes | Mapping):
        return [_text(word) for word in command]
    line = _text(command)
    if shell:
        return [line]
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


def _lines(value: Any) -> list[str]:
    from dibs.client.readers import item_lists

    if isinstance(value, str | os.PathLike):
        return item_lists.read_lines(os.fspath(value))
    if not isinstance(value, Iterable):
        raise InvalidError(f"{quote_short(value)} is neither a file nor a list")
    return [_text(line) for line in value]


def _rows(value: Any) -> list[list[str]]:
    from dibs.client.readers import item_lists

    if not isinstance(value, str | os.PathLike):
        raise InvalidError(f"{quote_short(value)} is not the path of a file")
    return item_lists.read_rows(os.fspath(value))


def texts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def _path(value: Any) -> str:
    return os.path.expanduser(_text(value))


_READERS: dict[str, Any] = {
    "resource": lambda value: {name: plain(amount) for name, amount in pairs(value).items()},
    "env": lambda value: {_text(name): _text(text) for name, text in pairs(value).items()},
    "label": pairs,
    "require": texts,
    "prefer": texts,
    "lease": lambda value: ids([value])[0],
    "booking": lambda value: ids([value])[0],
    "name": _text,
    "key": _text,
    "prepare": _text,
    "input": lambda value: [_path(path) for path in texts(value)],
    "output": lambda value: [_text(path) for path in texts(value)],
    "image": _path,
    "entrypoint": _text,
    "cwd": _path,
    "stdin": _path,
    "each_line": _lines,
    "each_row": _rows,
    "after": ids,
    "after_any": ids,
    "after_each": ids,
}


def _umask() -> int:
    # os.umask can only read it by changing it, which other threads would see.
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"Umask:\s*([0-7]+)", status.read()):
            return int(found[1], 8)
    return 0o022


def local_zone() -> str:
    import tzlocal

    try:
        return tzlocal.get_localzone_name() or "UTC"
    except (LookupError, ValueError):
        raise InvalidError("this machine's time zone has no name", "give one with --timezone") from None
