"""Lays a user's changes over the spec of an earlier job, for `dibs rerun`.

An option replaces the original's value, except that variables, named resources, a grid's names, inputs and
outputs are added to the original's. `dibs.server.jobs.copies` describes the server's part.
"""

import posixpath
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dibs.client import options
from dibs.client.http.requests import Json
from dibs.model.errors import InvalidError, check_keys, error_context
from dibs.model.jobs import batch_runtime
from dibs.model.jobs.ids import parse_array
from dibs.model.jobs.options import BY_NAME, MAKE_TASKS, Form, flag
from dibs.model.protocol.worker_messages import IMAGE_FILE
from dibs.model.text.escaping import unpack

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, OriginalJson

_TASKS = {*MAKE_TASKS, "each_worker", "nodes"}
_ALTERNATIVES = (_TASKS, {"lease", "booking"}, {"stdin", "stdin_pipe"})
"""Groups of options of which a job has only one, so that giving one takes the others away."""
_IMPLIED = {"stdin": "stdin_pipe", "tty": "terminal"}
"""The fields that the client fills in for an option, and that go when the option does."""
_FIXED_IN_SCRIPTS = (_TASKS - {"array"}) | {"shell", "signal"}
"""The options that a batch script cannot have, or that have gone into the code that starts the script."""


def workflow(
    original: "OriginalJson",
    command: options.Command | None,
    given: Mapping[str, Any],
    without: str | Iterable[str] = (),
    fresh_env: bool = False,
) -> tuple[Json, list[str]]:
    """Returns the request's body, and notes on what the copy has that its submitter may not expect."""
    spec, removed = dict(original["spec"]), _option_names(without)
    shell = given.get("shell", spec.get("shell") and "shell" not in removed)
    changes = options.spec(command or (), {**given, "shell": shell or None})
    here, words = changes.pop("folder"), changes.pop("command")
    for name in ("umask", "shell"):
        changes.pop(name, None)
    removed |= {name for name, value in given.items() if value is False}
    changes |= {"shell": True} if given.get("shell") else {}
    if spec.get("cron") and "cron" not in removed and given.get("timezone") is None:
        changes.pop("timezone", None)
    if is_script := batch_runtime.LAUNCHER in spec["env"] and bool(spec["launcher"]):
        _adapt_to_script(spec, changes, removed)
        if words and (spec.get("array") or "array" in changes):
            words = [word.replace("{}", "{{}}") for word in words]
    if words:
        spec["command"] = [spec["command"][0], *words] if is_script else words
    for group in _ALTERNATIVES:
        removed |= group - changes.keys() if any(map(changes.get, group)) else set()
    removed |= {_IMPLIED[name] for name in removed & _IMPLIED.keys()}
    spec = {name: value for name, value in spec.items() if name not in removed}
    if spec.get("stdin_pipe") and "stdin_pipe" not in changes:
        raise InvalidError(
            f"job {spec['copy_of']} read its input from a pipe, and dibs keeps no such input",
            "give --stdin FILE, or --without stdin",
        )
    _place_paths(spec, changes, here)
    _drop_leftovers(spec, changes, removed)
    spec |= {name: _combined(name, spec.get(name), value) for name, value in changes.items()}
    if fresh_env:
        spec["environment"] = options.environment()
    return {"steps": {"": spec}}, original["notes"] + _notes(spec, here, is_script)


def notes_on_result(copy: "JobJson") -> list[str]:
    if not copy["cached"]:
        return []
    return [f"job {copy['id']} did not run, since --cache found its result; --without cache runs it anyway"]


def _option_names(without: str | Iterable[str]) -> set[str]:
    names = {str(name).lstrip("-").replace("-", "_") for name in options.texts(without)}
    with error_context("--without"):
        check_keys(sorted(names), options.NAMES)
    return names


def _combined(name: str, old: Any, new: Any) -> Any:
    form = BY_NAME[name].form
    if old and form in (Form.VARIABLES, Form.AMOUNTS, Form.GRID):
        return old | new
    return list(dict.fromkeys(old + new)) if old and form in (Form.PATHS, Form.JOB_PATHS) else new


def _is_private(spec: Json) -> bool:
    return any(map(spec.get, ("input", "snapshot", "cache")))


def _sends_files(spec: Json, changes: Json) -> bool:
    return bool(changes.get("input") or (changes.get("stdin") and _is_private(spec | changes)))


def _place_paths(spec: Json, changes: Json, here: str) -> None:
    """Makes the paths that were just given start in the current folder, and not in the original's."""
    if _sends_files(spec, changes) or changes.get("snapshot"):
        spec["folder"] = here
    for name, value in changes.items() if spec["folder"] != here else ():
        if BY_NAME[name].form is Form.PATH and (name != "image" or value.endswith(IMAGE_FILE)):
            changes[name] = posixpath.join(here, value).removesuffix("/.")


def _drop_leftovers(spec: Json, changes: Json, removed: set[str]) -> None:
    """Drops the original's fields that belong to an option which has been changed or removed."""
    touched = removed | changes.keys()
    paths = (*spec.get("input", ()), spec.get("stdin", ""))
    other_items = not touched.isdisjoint(MAKE_TASKS) and any("{" in path for path in paths)
    stale = {
        "input_tree": _sends_files(spec, changes) or "input" in removed or other_items,
        "snapshot_tree": "snapshot" in touched,
        "subfolder": "snapshot" in touched,
        "image_id": "image" in touched,
        "entrypoint": "image" in removed,
        "timezone": "cron" not in spec,
    }
    for name in filter(stale.get, stale):
        spec.pop(name, None)


def _adapt_to_script(spec: Json, changes: Json, removed: set[str]) -> None:
    """Keeps the SLURM_ variables of a batch script in step with the changes."""
    fixed = (changes.keys() & _FIXED_IN_SCRIPTS) | (
        removed & spec.keys() & {*_FIXED_IN_SCRIPTS, "array", "env"}
    )
    if fixed:
        raise InvalidError(
            f"{flag(min(fixed))} cannot be changed in a copy of a batch script",
            "submit the script again with dibs submit --sbatch",
        )
    variables: dict[str, object] = {"SLURM_JOB_NAME": changes["name"]} if "name" in changes else {}
    if "array" in changes:
        with error_context("--array"):
            variables |= batch_runtime.array_variables(
                [range(*one) for one in parse_array(str(changes["array"]))]
            )
    if _is_private(changes):
        variables["SLURM_SUBMIT_DIR"] = ""  # The launcher then uses the job's private folder.
    spec["env"] = spec["env"] | {name: str(value) for name, value in variables.items()}


def _notes(spec: Json, here: str, is_script: bool) -> list[str]:
    kept = f"as job {spec['copy_of']} was submitted with"
    possible = (
        (is_script, f"the copy runs the same script {kept}; dibs submit --sbatch reads the file again"),
        ("terminal" in spec, "the copy runs on a terminal; dibs attach types into it"),
        ("snapshot_tree" in spec, f"the copy has the same snapshot {kept}; --snapshot takes a new one"),
        ("input_tree" in spec, f"the copy has the same inputs {kept}; --input PATH reads them again"),
        (
            spec["folder"] != here and not (spec.get("cwd") or _is_private(spec)),
            f"the copy runs in {unpack(spec['folder'])}, as the original did; --cwd . runs it here",
        ),
    )
    return [note for applies, note in possible if applies]
