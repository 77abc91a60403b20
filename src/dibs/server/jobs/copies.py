"""The server's part of `dibs rerun`, which has two steps.

First the client asks for a job's spec, and changes it. Then the client submits that spec like any other,
with `copy_of` set, and the server adds the environment that the original inherited. That environment thus
never leaves the server. Both steps are for the job's owner alone: a copy that an admin made would run
another user's command and variables under the admin's account.
"""

from typing import Any

from msgspec import Struct, json, to_builtins
from msgspec.structs import replace

from dibs.core.events import Target
from dibs.model.errors import InvalidError, NotAllowedError, error_context
from dibs.model.jobs.batch_runtime import LAUNCHER
from dibs.model.jobs.ids import parse_id
from dibs.model.jobs.options import flag
from dibs.model.jobs.program import Program
from dibs.model.jobs.spec import JobSpec
from dibs.model.protocol.worker_messages import Files
from dibs.model.records import SchedulingSpec
from dibs.model.resources import Needs, Shape, written
from dibs.model.states import ENDED, LIVE_CLAIM, After, Kind, State
from dibs.model.text.timestamps import NEVER
from dibs.model.text.validation import convert
from dibs.server.api.ids import resolve, task_id, upstream_id
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import validate
from dibs.server.jobs.validate import ValidatedJob
from dibs.store.store import Store
from dibs.system import process_limits

Fields = dict[str, Any]


class Original(Struct):
    spec: Fields
    """The fields of a job's spec, ready to be changed and submitted."""
    notes: list[str]
    """What the original had, and a copy cannot have."""


def original(commit_loop: CommitLoop, caller: Principal, text: str) -> Original:
    """Returns the spec of a copy of a job or of one task, with the needs and limits that it has now."""
    store = commit_loop.store
    target = _own_target(store, caller, text)
    stored, entry = store.programs.get(target.job), store.queries.job(target.job)
    assert entry
    program = stored.program
    scheduling = store.queries.task_range(
        target.job, entry.job.size - 1 if target.position is None else target.position
    ).spec
    if program.calls:
        raise InvalidError(f"job {target.job} runs function calls, so it cannot be copied")
    if program.action:
        raise InvalidError(
            f"job {target.job} is an action of a build, so it cannot be copied", "run the build again"
        )
    fields = _old_options(program, scheduling, entry.name) if program.options is None else {**program.options}
    fields["env"] = _variables(store, target.job)[0]
    fields |= {"command": program.command, "launcher": list(program.launcher), "folder": program.folder}
    fields |= _tasks(store, target, scheduling)
    _apply_updates(commit_loop, fields, scheduling)
    notes = _keep_live_claim(commit_loop, fields, scheduling) + _keep_dependencies(store, fields, target)
    notes += _admins_changes(store, target)
    return Original({name: value for name, value in fields.items() if value is not None}, notes)


def inherited(store: Store, caller: Principal, spec: JobSpec) -> dict[str, str]:
    """Checks a copy, and returns the environment that its original inherited from the submitter's shell."""
    job = _own_target(store, caller, spec.copy_of or "").job
    program = store.programs.get(job).program
    for kind in (After.SUCCESS, After.EACH, After.FAILURE):
        with error_context(flag(kind)):
            for name in getattr(spec, kind):
                _refuse_unmet(store, kind, resolve(store, name))
    limits = {process_limits.VARIABLE: program.limits} if program.limits else {}
    return _variables(store, job)[1] | limits


def adjusted(store: Store, job: ValidatedJob) -> ValidatedJob:
    """Gives the copy of one task that task's index, and its environment the machine that it came from."""
    original_id, index = parse_id(job.spec.copy_of or "")
    program = job.program
    if index is not None and job.size == 1 and (program.has_items or program.grid):
        program = replace(program, array=[(index, index + 1, 1)])
    if not job.spec.environment:
        program = replace(program, local=program.local and store.programs.get(original_id).program.local)
    return replace(job, program=program)


def _own_target(store: Store, caller: Principal, text: str) -> Target:
    entry = store.queries.job((target := resolve(store, text)).job)
    assert entry
    if entry.user != caller.user:
        raise NotAllowedError(
            f"job {target.job} belongs to {entry.user}, and only its owner can copy it and its environment",
            f"dibs retry {target.job} runs its failed tasks again as {entry.user}" if caller.admin else None,
        )
    if entry.user == "root" and not caller.admin and store.programs.get(target.job).program.admin:
        raise NotAllowedError(f"job {target.job} may run as root, so only an admin has access to it")
    return target


def _variables(store: Store, job: int) -> tuple[dict[str, str], dict[str, str]]:
    """Divides a job's variables into those that `--env` set, and those that the job inherited."""
    program = (stored := store.programs.get(job)).program
    variables = json.decode(store.programs.environment(stored.environment), type=dict[str, str])
    if program.options is not None:
        given = set(program.options.get("env", ()))
    elif (program.files and program.files.image) or store.queries.task_range(job, 0).spec.cache:
        given = set(variables)  # Version 0.1.0 did not store the names, but such a job inherits nothing.
    else:
        given = {*program.own_variables, *(name for name in variables if name.startswith(LAUNCHER))}
    own = {name: value for name, value in variables.items() if name in given}
    return own, {name: value for name, value in variables.items() if name not in given}


def _refuse_unmet(store: Store, kind: After, upstream: Target) -> None:
    entry, position = store.queries.job(upstream.job), upstream.position
    assert entry
    state = entry.state if position is None else store.queries.task_range(upstream.job, position).state
    succeeded = state is State.SUCCEEDED or (kind is After.EACH and entry.job.succeeded > 0)
    if state in ENDED and not kind.is_met(succeeded):
        raise InvalidError(
            f"job {task_id(store, upstream.job, position)} did not {'fail' if succeeded else 'succeed'}, "
            "so the copy could never start",
            f"name another job with {flag(kind)}, or give --without {flag(kind)[2:]}",
        )


def _tasks(store: Store, target: Target, scheduling: SchedulingSpec) -> Fields:
    """Returns the fields that give a copy all the original's tasks, or only the target's."""
    stored, position = store.programs.get(target.job), target.position
    program = stored.program
    if program.array is None or program.literal:
        if program.literal and position is not None:
            option = "--each-worker" if scheduling.each_worker else "--nodes"
            raise InvalidError(f"a job with {option} can only be copied whole", f"write {target.job}")
        return {"copy_of": str(target.job)}
    if len(stored.indices) == 1:
        position = 0
    fields: Fields = {"copy_of": task_id(store, target.job, position)}
    if program.has_items:
        programs = store.programs
        items = programs.items(target.job) if position is None else [programs.item(target.job, position)]
        return fields | ({"each_row": [program.columns, *items]} if program.columns else {"each_line": items})
    if position is None:
        ranges = (range(*bounds) for bounds in program.array)
        array = ",".join(f"{part[0]}-{part[-1]}:{part.step}" for part in ranges)
        return fields | ({"grid": program.grid} if program.grid else {"array": array})
    values = program.values(stored.indices[position], None) or {}
    grid = {name: [values[name]] for name in program.grid}
    return fields | ({"grid": grid} if grid else {"array": values[""]})


def _apply_updates(commit_loop: CommitLoop, fields: Fields, now: SchedulingSpec) -> None:
    """Writes into the fields what an update or a retry has changed since. An admin's limits are left out."""
    settings, kind = commit_loop.settings, fields.get("kind")
    needs = convert({name: fields[name] for name in Needs.__struct_fields__ if name in fields}, Needs)
    known = kind if kind in settings.kinds else None
    current = _as_needs(replace(now.shape, worker=None) if now.each_worker else now.shape, fields)
    claim = commit_loop.store.queries.claim(now.claim) if now.claim else None
    inside = claim.shape.needs_worker if claim else bool(now.claim)
    if current != _as_needs(validate.shape(needs, now.user, settings, inside, known), fields):
        fields |= dict.fromkeys(Needs.__struct_fields__) | to_builtins(current)
        if now.each_worker:
            fields["require"] = needs.require or current.require
    if (
        now.admin_limit_ms is None
        and now.limit_ms
        and ("time" in fields or now.limit_ms != settings.default_limit_ms)
    ):
        fields["time"] = f"{now.limit_ms}ms"
    preset = (known and settings.kinds[known].priority) or 0
    if now.admin_priority is None and ("priority" in fields or now.priority != preset):
        fields["priority"] = now.priority
    if now.group in commit_loop.view.groups_of(now.user):
        fields["group"] = now.group


def _as_needs(shape: Shape, fields: Fields) -> Needs:
    """Writes a shape as needs, without the condition that an image adds by itself."""
    implied = validate.ENGINES if "image" in fields else ()
    return written(replace(shape, require=tuple(one for one in shape.require if one not in implied)))


def _admins_changes(store: Store, target: Target) -> list[str]:
    """Reminds the owner of what an admin did to the original, and why, since a copy is a new job."""
    first, end = (0, NEVER) if target.position is None else (target.position, target.position + 1)
    marks = store.marks.summary(target.job, first, end)
    return [f"the copy is a new job, but job {target.job} was {mark}" for mark, _ in marks if mark.binding]


def _keep_live_claim(commit_loop: CommitLoop, fields: Fields, scheduling: SchedulingSpec) -> list[str]:
    """Puts the copy in the original's lease or booking, unless that has ended or was for that job alone."""
    named = fields.get("lease") or fields.get("booking") or scheduling.claim
    fields |= dict.fromkeys(("lease", "booking", "site"))
    claim = commit_loop.view.claims.get(scheduling.claim or 0)
    if claim and claim.state in LIVE_CLAIM and not claim.step:
        fields["lease" if claim.kind is Kind.LEASE else "booking"] = str(claim.id)
    elif named:
        return [f"the copy joins the ordinary queue, since it can no longer use lease or booking {named}"]
    return []


def _keep_dependencies(store: Store, fields: Fields, target: Target) -> list[str]:
    """Names the dependencies by their ids, and drops those that are met and cannot be named any more."""
    after, notes = store.queries.after(target.job), []
    passing = {upstream for upstream, _ in store.programs.get(target.job).program.passed_from}
    unmet = store.queries.task_range(target.job, target.position or 0).unmet
    fields |= {kind.value: [] for kind in After}
    for bit, (kind, upstream, _) in enumerate(after):
        entry, needless = store.queries.job(upstream), not (unmet >> bit & 1 or upstream in passing)
        if needless and entry is None:
            notes.append(f"the copy does not wait for job {upstream}, which has been pruned")
        elif not (needless and kind is After.EACH and target.position is not None):
            fields[kind.value].append(upstream_id(store, after[bit]))
    return notes[:10]


def _old_options(program: Program, scheduling: SchedulingSpec, name: str) -> Fields:
    """Works out the options of a job that version 0.1.0 stored. A newer option needs no line here."""
    files, timeout_ms = program.files or Files(), scheduling.queue_timeout_ms
    same = (
        "preemptible",
        "retries",
        "lost_retries",
        "max_running",
        "service",
        "cron",
        "each_worker",
        "cache",
    )
    fields = {field: getattr(scheduling, field) for field in same} | {
        "name": None if name == validate.default_name(program.command) else name,
        "kind": scheduling.shape.kind,
        "grace": f"{scheduling.grace_ms}ms",
        "queue_timeout": timeout_ms and f"{timeout_ms}ms",
        "timezone": scheduling.cron and scheduling.timezone,
        "nodes": scheduling.nodes if program.nodes else None,
        "signal": program.warning and f"{program.warning[0]}@{program.warning[1]}ms",
        "cwd": program.cwd or None,
        "shell": program.shell,
        "stdin": program.stdin,
        "terminal": program.terminal,
        "umask": program.umask,
        "prepare": files.prepare,
        "input": list(files.input_paths),
        "input_tree": files.inputs,
        "snapshot": files.snapshot is not None,
        "snapshot_tree": files.snapshot,
        "subfolder": files.subfolder,
        "output": list(files.outputs),
        "image": files.image,
        "image_id": files.image_id,
    }
    return {field: value for field, value in fields.items() if value is not None}
