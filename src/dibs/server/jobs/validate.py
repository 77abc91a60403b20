"""Checks a job's spec, and splits it into a scheduling spec for the core and a program for the worker."""

import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from operator import attrgetter
from typing import Any

from msgspec import Struct, json, to_builtins
from msgspec.structs import replace

from dibs.config.settings import JobKind, Settings
from dibs.model import labels, limits
from dibs.model.errors import InvalidError, error_context, nearest
from dibs.model.jobs import batch_runtime, grids, ids, options, placeholders, prepare_needs
from dibs.model.jobs.options import Destination, flag
from dibs.model.jobs.program import LOCALISED, Item, Program
from dibs.model.jobs.spec import JobSpec
from dibs.model.monitoring import trace_context
from dibs.model.protocol.worker_messages import IMAGE_FILE, THREAD_VARIABLES
from dibs.model.records import SchedulingSpec
from dibs.model.resources import CPU, KIND, MEM, ONE_CPU, Needs, Shape, parse_shape
from dibs.model.states import After
from dibs.model.text import cron
from dibs.model.text.escaping import check_packed, printable, quote_short
from dibs.model.text.timestamps import NEVER, next_firing, zone_named
from dibs.model.text.units import LEAST_NAMED_BYTES, SECOND, WHOLE, Quantity, parse_duration
from dibs.server.api.principal import Principal
from dibs.server.engine.pacing import split
from dibs.server.files import validate
from dibs.system import clock, process_limits

_GRACE_MS = 10 * SECOND
ENGINES = (labels.CONTAINER, labels.APPTAINER)
"""The conditions that an image adds to a job."""
_JUST_NOW_MS = 5 * SECOND
_LOST_RETRIES = 3
_LINES_AT_A_TIME = 10_000
"""One join holds the GIL throughout, so a longer one would stall the event loop even from a thread."""
_NOT_FORWARDED = re.compile(
    r"DIBS_(TOKEN|JOB_TOKEN|DISK|YIELD_AT|WORKSPACE|NODES|FLEET|MEM_PEAK|RESOURCE_.*|ULIMITS)"
)
"""Variables that a job does not inherit.

They are secrets, limits that go into the program, and what was granted to the job that submits this one.
"""
_PREPARED = ("cache", *(option.name for option in options.OPTIONS if option.field == "prepares"))
"""The options with which each task has to be prepared on a worker before it starts."""
_NOT_COPIED = frozenset(
    ("command", "launcher", "folder", "grid", "key", "hold", "at", "deadline", "keepalive", "copy_of")
)
_NOT_WITH_PIPE = (
    "stdin",
    "terminal",
    "service",
    "cron",
    "preemptible",
    "pausable",
    "requeue_on",
    "mem_up_to",
)
_AFTER = tuple(After)
_dependency_lists = attrgetter(*(kind.value for kind in _AFTER))
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_OF_TRACE = (trace_context.PARENT, trace_context.STATE)

CheckedProgram = tuple[Program, Sequence[Item]]


class ValidatedJob(Struct):
    """A job that has passed its checks and has no id yet."""

    spec: JobSpec
    name: str
    scheduling: SchedulingSpec
    program: Program
    items: Sequence[Item]
    size: int
    environment: bytes
    after: list[tuple[After, str]]
    digests: Sequence[str] = ()
    """The digests of the job's file trees, and of all the files in them."""
    notes: Sequence[str] = ()
    """What the user should know about their options, and about values that their limits have filled in."""
    model: str | None = None
    """The first step of the job file that is like this one. See `bulk.similar_steps`."""

    def digest(self, env: dict[str, str] | None = None) -> bytes:
        """Hashes what must match when a `--key` is repeated, leaving out what varies between shells."""
        spec = replace(self.spec, environment={}, umask=0o022, timezone=self.spec.cron and self.spec.timezone)
        spec = replace(spec, notify=None, notify_email=None)  # Version 0.1.0 ignored a script's --mail-type.
        spec = replace(spec, env=batch_runtime.removed(spec.env) if env is None else env)
        return sha256(json.encode(spec, order="sorted")).digest()


def validated(
    spec: JobSpec,
    caller: Principal,
    settings: Settings,
    step: str,
    inherited: Mapping[str, str],
    checked: CheckedProgram | None = None,
    confines: Callable[[int], bool] = bool,
) -> ValidatedJob:
    """`checked` is the result of `program_of`, if that has been called already.

    `confines` says whether a claim has a worker. A job in one that has none needs the site's defaults.
    """
    program, items = checked or program_of(spec, caller)
    name, after = name_of(spec, step), dependencies(spec)
    size = len(ids.Indices(program.array)) if program.array and not spec.each_worker else 1
    environment = environment_of(spec, spec.environment or inherited)
    program = _with_trace(program, spec, spec.environment or inherited, settings)
    if written := (spec.environment or inherited).get(process_limits.VARIABLE):
        program = replace(program, limits=process_limits.as_text(process_limits.parse(written)))
    program = _with_unbuffered_output(program, spec, spec.environment or inherited)
    if spec.webhook is not None:
        from dibs.model.monitoring import webhook_urls

        with error_context("--webhook"):
            webhook_urls.check(spec.webhook, settings.webhook_hosts)
    if program.literal and spec.after_each:
        raise InvalidError(
            "--after-each pairs the tasks of arrays, so it cannot go with --nodes or --each-worker"
        )
    program = replace(program, options=options_for_a_copy(spec, step))
    return ValidatedJob(
        spec,
        name,
        _scheduling_spec(spec, caller.user, settings, confines),
        program,
        items,
        size,
        environment,
        after,
    )


def check_own_words(spec: JobSpec) -> None:
    """Checks the name, the key and the command, in which similar steps of a job file differ."""
    for field, label in (("name", spec.name), ("key", spec.key)):
        if label is not None:
            with error_context(flag(field)):
                check_label(label)
    if not spec.command or not spec.command[0].strip():
        raise InvalidError("the command is empty")
    _check_text("the command", [*spec.launcher, *spec.command, spec.folder, spec.cwd or "", spec.stdin or ""])


def name_of(spec: JobSpec, step: str) -> str:
    return spec.name or step or default_name(spec.command)


def dependencies(spec: JobSpec) -> list[tuple[After, str]]:
    if not any(given := _dependency_lists(spec)):
        return []
    after = [(kind, name) for kind, names in zip(_AFTER, given, strict=True) for name in dict.fromkeys(names)]
    if len(after) > limits.DEPENDENCIES:
        raise InvalidError(f"more than {limits.DEPENDENCIES:,} dependencies", "depend on an array instead")
    return after


def options_for_a_copy(spec: JobSpec, step: str) -> dict[str, Any]:
    """Returns the fields that were given, but for the large ones and those that hold for one submission."""
    bare = replace(
        spec, command=[], environment={}, each_line=None, each_row=None, name=spec.name or step or None
    )
    kept = {name: value for name, value in to_builtins(bare).items() if name not in _NOT_COPIED}
    return kept | {"env": list(spec.env)} if spec.env else kept


def _with_trace(program: Program, spec: JobSpec, inherited: Mapping[str, str], settings: Settings) -> Program:
    """Stores the trace variables in the program, not the environment, as they differ at each submit."""
    if settings.otlp_endpoint:
        from dibs.server.monitoring import trace_setup

        given = {**inherited, **spec.env}
        program = replace(program, trace=trace_setup.begin(given.get(trace_context.PARENT, "")))
    passed = _passed_variables(spec, inherited)
    variables = {name: passed[name] for name in _OF_TRACE if name in passed}
    _check_text("the environment", list(variables.values()))
    return replace(program, variables=variables) if variables else program


def _with_unbuffered_output(program: Program, spec: JobSpec, inherited: Mapping[str, str]) -> Program:
    """Passes on the PYTHONUNBUFFERED of `dibs run`, even with `--clean-env`, and outside the cache key."""
    name = "PYTHONUNBUFFERED"
    if spec.keepalive and inherited.get(name) and name not in _passed_variables(spec, inherited):
        return replace(program, variables=program.variables | {name: "1"})
    return program


def default_name(command: Sequence[str]) -> str:
    """Names a job for its program. Others see the name, so a leading `SECRET=...` gives just `sh`."""
    word = command[0].split()[0]
    return "sh" if "=" in word else printable(os.path.basename(word))[:64]


def check_label(text: str | None) -> None:
    if text is not None and not 0 < len(text) <= limits.NAME_CHARS:
        raise InvalidError(f"must have 1 to {limits.NAME_CHARS} characters")
    if text and _CONTROL.search(text):
        raise InvalidError(f"{quote_short(text)} holds a control character")


def check_reason(text: str | None) -> None:
    with error_context("reason"):
        check_label(text)


def parse_limit(value: Quantity) -> int:
    return int(options.BY_NAME["time"].parsed(value))


def parse_priority(value: Quantity) -> int:
    return int(options.BY_NAME["priority"].parsed(value))


def parse_start(text: str, timezone: str | None, option: str = "--at") -> int:
    """Parses `--at` or `--deadline`. A time that has just passed, perhaps on its way here, counts as now."""
    from dibs.model.text.parse_time import parse_moment

    now, zone = clock.now(), zone_named(timezone or "UTC")
    with error_context(option):
        check_label(text)
        if (moment := parse_moment(text, now, zone)) < now - _JUST_NOW_MS:
            raise InvalidError(f"{quote_short(text)} is in the past")
        if moment > now + limits.DURATION_MS:
            raise InvalidError(f"{quote_short(text)} is more than 100 years away")
    return max(moment, now)


def _scheduling_spec(
    spec: JobSpec, user: str, settings: Settings, confines: Callable[[int], bool]
) -> SchedulingSpec:
    """Lays the options that were given over the defaults of dibs, of the site and of the job's kind."""
    kind = _kind(spec, settings)
    exempt_from_limit = bool(spec.service or spec.lease or spec.booking)
    defaults: dict[str, Any] = {
        "grace_ms": _GRACE_MS,
        "lost_retries": 0 if spec.stdin_pipe else _LOST_RETRIES,
        "limit_ms": None if exempt_from_limit else settings.default_limit_ms,
        "priority": (kind and kind.priority) or 0,
    }
    values = defaults | options.parsed_values(spec, Destination.SCHEDULING)
    needed = shape(spec, user, settings, confines(_claim(spec) or 0), spec.kind)
    if spec.image is not None:
        engine = labels.APPTAINER if spec.image.endswith(IMAGE_FILE) else labels.CONTAINER
        needed = replace(needed, require=labels.normalised((*needed.require, engine)))
    if values["limit_ms"] is None and settings.require_time and not exempt_from_limit:
        raise InvalidError("this site requires a time limit", "give one with --time")
    check_warning(None if spec.signal is None else _parse_signal(spec.signal), values["limit_ms"])
    if spec.stdin_pipe and (values.get("retries") or values["lost_retries"]):
        raise InvalidError("a job with --stdin - cannot be retried, because its input is read only once")
    _check_cron(spec)
    if spec.at is not None:
        values["start_at"] = parse_start(spec.at, spec.timezone)
    if spec.deadline is not None:
        options.refuse(
            spec, map(options.BY_NAME.__getitem__, ("service", "cron")), "cannot go with --deadline"
        )
        values["end_by"] = parse_start(spec.deadline, spec.timezone, "--deadline")
    if spec.cron is None:
        values.pop("timezone", None)
    if spec.pausable:
        values["preemptible"] = True
    return SchedulingSpec(
        user=user,
        shape=needed,
        prepares=any(getattr(spec, name) for name in _PREPARED) and _nodes(spec) == 1,
        prepare_shape=_prepare_shape(spec, kind, user, settings),
        claim=_claim(spec),
        keepalive_ms=_keepalive(spec, settings),
        **values,
    )


def _prepare_shape(spec: JobSpec, kind: JobKind | None, user: str, settings: Settings) -> Shape | None:
    """Works out what the prepare step holds, if the job or its kind gives the step any needs."""
    own, of_kind = prepare_needs.step_needs(spec), kind.prepare_needs if kind else None
    if own and spec.prepare is None:
        raise InvalidError("--prepare-cpu, --prepare-mem and --prepare-resource go with --prepare")
    if own and _nodes(spec) > 1:
        raise InvalidError(
            "the prepare step of a job with --nodes cannot have needs of its own",
            "it holds those of its rank",
        )
    if not (own or of_kind) or spec.prepare is None or _nodes(spec) > 1:
        return None
    check_units(own or Needs(), settings, flag_prefix="--prepare-")
    with error_context("for its prepare step"):
        base = shape(of_kind or Needs(), user, settings, bool(spec.lease or spec.booking))
    return parse_shape(own or Needs(), base, flag_prefix="--prepare-")


def _nodes(spec: JobSpec) -> int:
    nodes = 1 if spec.nodes is None else int(options.BY_NAME["nodes"].parsed(spec.nodes))
    if nodes > 1 and spec.max_running is not None:
        raise InvalidError("--nodes and --max-running cannot be used together")
    return nodes


def _keepalive(spec: JobSpec, settings: Settings) -> int | None:
    if isinstance(spec.keepalive, bool):
        return settings.client_timeout_ms if spec.keepalive else None
    with error_context("keepalive"):
        return max(SECOND, parse_duration(spec.keepalive))


def shape(
    needs: Needs, user: str, settings: Settings, inside: bool = False, kind: str | None = None
) -> Shape:
    """Works out the resources to reserve, from the site's defaults, the kind and the job's own needs.

    `inside` a lease or booking, the site's default memory has been set aside already and is not added.
    """
    check_units(needs, settings)
    default_mem = None if inside else settings.default_mem_bytes
    amounts = ((CPU, WHOLE), (MEM, default_mem)) if default_mem else ONE_CPU.amounts
    if kind is None:
        return parse_shape(needs, Shape(amounts, user=user))
    if settings.kinds[kind].capped and not inside:
        amounts += ((KIND + kind, 1),)
    base = parse_shape(settings.kinds[kind].needs, Shape(amounts, user=user, kind=kind))
    return parse_shape(replace(needs, require=[*base.conditions, *needs.require]), base)


def check_units(needs: Needs, settings: Settings, flag_prefix: str = "--") -> None:
    """Refuses a small bare number for a site resource that is a size, where 2 would mean 2 bytes."""
    for name in sorted(settings.sized_pools.intersection(needs.resource)):
        amounts = parse_shape(needs, flag_prefix=flag_prefix).amounts
        if 0 < (least := dict(amounts).get(name, 0)) < LEAST_NAMED_BYTES:
            raise InvalidError(
                f"{flag_prefix}resource {name}: the size {least} has no unit",
                f"write {least}GiB or {least}TiB",
            )


def needs_to_replace(given: Needs, old: Shape, settings: Settings) -> Needs:
    """Returns the needs of a retry or an update. Its `--require` keeps what the job's image and kind need."""
    needs = Needs(**{name: getattr(given, name) for name in Needs.__struct_fields__})
    check_units(needs, settings)
    if not needs.require:
        return needs
    of_kind = settings.kinds[old.kind].needs.require if old.kind in settings.kinds else []
    return replace(needs, require=[*of_kind, *(one for one in old.require if one in ENGINES), *needs.require])


def _kind(spec: JobSpec, settings: Settings) -> JobKind | None:
    if spec.kind is not None and spec.kind not in settings.kinds:
        hint = nearest(spec.kind, settings.kinds) or "kinds are declared in the server's config.toml"
        raise InvalidError(f"there is no kind {quote_short(spec.kind)}", hint)
    return settings.kinds.get(spec.kind or "")


def _claim(spec: JobSpec) -> int | None:
    if spec.lease is not None and spec.booking is not None:
        raise InvalidError("--lease and --booking cannot be used together")
    named = spec.booking if spec.lease is None else spec.lease
    with error_context("--booking" if spec.lease is None else "--lease"):
        return None if named is None else ids.parse_id(named)[0]


def check_warning(warning: tuple[str, int] | None, limit_ms: int | None) -> None:
    if warning and limit_ms is None:
        raise InvalidError("--signal: the job has no time limit to be warned of", "give one with --time")
    if warning and limit_ms and warning[1] >= limit_ms:
        raise InvalidError("--signal: with that time limit, the signal would come before the job starts")


def _check_cron(spec: JobSpec) -> None:
    if spec.cron is None:
        if spec.timezone is not None and spec.at is None and spec.deadline is None:
            raise InvalidError("--timezone goes with --cron or --at, or with --deadline")
        return
    if spec.service or spec.at is not None:
        raise InvalidError(f"{'--service' if spec.service else '--at'} and --cron cannot be used together")
    with error_context("--timezone"):
        zone_named(spec.timezone or "UTC")
    with error_context("--cron"):
        check_label(spec.cron)
        cron.check(spec.cron)
        if next_firing(spec.cron, spec.timezone or "UTC", clock.now()) == NEVER:
            raise InvalidError(f"{quote_short(spec.cron)} names no day that will ever come")


def _parse_signal(text: str) -> tuple[str, int]:
    with error_context("--signal"):
        name, found, lead = text.partition("@")
        if not found:
            raise InvalidError(
                f"{quote_short(text)} does not say how long before the limit", "write USR1@10m"
            )
        return signal_name(name, "write USR1@10m"), parse_duration(lead)


def signal_name(text: str, hint: str | None = None) -> str:
    """Returns the full name of a signal that is given as `USR1`, `SIGUSR1` or `10`."""
    known = {str(one.value): one.name for one in signal.Signals}
    known |= {one.name.removeprefix("SIG"): one.name for one in signal.Signals}
    if (name := text.strip().upper().removeprefix("SIG")) not in known:
        raise InvalidError(f"there is no signal {quote_short(name)}", hint)
    return known[name]


def program_of(spec: JobSpec, caller: Principal) -> CheckedProgram:
    """Checks what a job runs, which can take a look at every task. It is safe to call in a thread."""
    check_own_words(spec)
    if not spec.folder.startswith("/"):
        raise InvalidError(f"folder: {quote_short(spec.folder)} is not an absolute path")
    kinds = [kind for kind in options.MAKE_TASKS if getattr(spec, kind) not in (None, {})]
    kinds += ["each_worker"] * spec.each_worker + ["nodes"] * (_nodes(spec) > 1)
    if len(kinds) > 1:
        raise InvalidError(f"{' and '.join(map(flag, kinds))} cannot be used together")
    with error_context(flag(kinds[0]) if kinds else ""):
        items, columns = _items(spec)
        array = ids.parse_array(str(spec.array)) if spec.array is not None else None
        if listed := grids.size(spec.grid) if spec.grid else len(items):
            array = [(1, listed + 1, 1)]
    if literal := kinds in (["each_worker"], ["nodes"]):
        array = [(0, limits.ARRAY_TASKS if spec.each_worker else _nodes(spec), 1)]
    if spec.terminal and (kinds or spec.stdin):
        raise InvalidError("a job on a terminal must have one task, and no --stdin")
    if spec.stdin_pipe:
        clashes = (*kinds, *_NOT_WITH_PIPE)
        options.refuse(
            spec,
            map(options.BY_NAME.__getitem__, clashes),
            "cannot go with --stdin -, which is read only once",
        )
    program = Program(
        command=spec.command,
        launcher=tuple(spec.launcher),
        folder=spec.folder,
        cwd=spec.cwd or "",
        shell=spec.shell,
        stdin=spec.stdin,
        warning=None if spec.signal is None else _parse_signal(spec.signal),
        array=array,
        grid=spec.grid,
        has_items=bool(items),
        columns=columns,
        literal=literal,
        admin=caller.admin or caller.root_job,
        local=caller.local,
        own_variables=tuple(name for name in (*LOCALISED, *THREAD_VARIABLES) if name in spec.env),
        terminal=spec.terminal,
        nodes=spec.nodes is not None,
        files=validate.files(spec),
        **options.parsed_values(spec, Destination.PROCESS),
    )
    validate.check_paths(program, items)
    return _with_placeholders(program, spec) if array else program, items


def _with_placeholders(program: Program, spec: JobSpec) -> Program:
    """Notes whether the name and the variables differ from task to task. A batch script's never do."""
    if program.literal or program.launcher:
        return program
    blanks = dict.fromkeys(("", *program.columns, *program.grid), "")
    task_env = {
        name: text
        for name, text in spec.env.items()
        if placeholders.fill_variable(text, blanks) != text and not _NOT_FORWARDED.fullmatch(name)
    }
    return replace(program, task_env=task_env, named_tasks="{" in (spec.name or ""))


def _items(spec: JobSpec) -> tuple[Sequence[Item], Sequence[str]]:
    items: Sequence[Item]
    columns: Sequence[str]
    if spec.each_line is not None:
        items, columns = spec.each_line, []
        for lines in split(spec.each_line, _LINES_AT_A_TIME):
            check_packed("\n".join(lines))
    elif spec.each_row is not None:
        columns, *rows = spec.each_row or [[]]
        for number, row in enumerate(rows, 1):
            if len(row) != len(columns):
                raise InvalidError(f"row {number} has {len(row)} cells for {len(columns)} columns")
            check_packed("\n".join(row))
        items = rows
    else:
        return (), ()
    if not items:
        raise InvalidError("there are no items, so there is nothing to run")
    ids.check_size(len(items))
    return items, columns


def _passed_variables(spec: JobSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    return ({} if spec.clean_env or spec.cache or spec.image else dict(inherited)) | spec.env


def environment_of(spec: JobSpec, inherited: Mapping[str, str]) -> bytes:
    for name in spec.env:
        if not name or "=" in name:
            raise InvalidError(f"--env: {quote_short(name)} cannot name a variable")
    variables = {
        name: value for name, value in _passed_variables(spec, inherited).items() if name not in _OF_TRACE
    }
    kept = {n: v for n, v in variables.items() if n and "=" not in n and not _NOT_FORWARDED.fullmatch(n)}
    _check_text("the environment", [*kept, *kept.values()])
    return json.encode(kept, order="sorted")


def _check_text(what: str, words: list[str]) -> None:
    text = "\n".join(words)
    if len(text) > limits.COMMAND_BYTES:
        raise InvalidError(f"{what} is larger than {limits.COMMAND_BYTES >> 20} MiB")
    if "\0" in text:
        with error_context(what):
            check_packed(text)
