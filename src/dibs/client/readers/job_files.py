"""Turns a job file into a workflow. Paths in the file, like a command's, start at the submitter's folder."""

from collections.abc import Mapping
from typing import Any

from dibs.client import options
from dibs.client.http.requests import Json
from dibs.client.readers import documents
from dibs.model import limits
from dibs.model.errors import InvalidError, check_keys, error_context
from dibs.model.jobs.options import GIVEN_BY_USERS, Form
from dibs.model.jobs.spec import JobSpec
from dibs.model.text.escaping import quote_short
from dibs.model.text.foreign_names import check_options
from dibs.model.text.validation import convert


def _names(*forms: Form) -> list[str]:
    return [option.name for option in GIVEN_BY_USERS if option.form in forms]


_KEYS = ("command", *options.NAMES)
_SWITCHES = _names(Form.SWITCH)
# A step adds to the defaults' values for these options, and replaces their values for all others.
_TABLES = _names(Form.VARIABLES, Form.AMOUNTS)
_DEPENDENCIES = _names(Form.IDS)
_LISTS = _names(Form.PATHS, Form.JOB_PATHS)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def workflow(path: str, given: Mapping[str, Any]) -> Json:
    """Reads the file's steps. The options in `given` win over the file's, with three exceptions.

    Given dependencies are added to each step's own. A key becomes `KEY/STEP`. An encoding is that of the job
    file, and of the lists and sheets for which the file names none.
    """
    check_options(given, options.NAMES)
    given = {name: value for name, value in given.items() if value is not None}
    document = documents.read(path, encoding := given.pop("encoding", None))
    with error_context(path):
        top = _table(document, "a table named steps")
        # Keys that begin with x- are free, to hold YAML anchors.
        check_keys((key for key in top if not key.startswith("x-")), ("steps", "defaults"))
        with error_context("defaults"):
            defaults = {"encoding": encoding} | _options(top.get("defaults") or {})
        with error_context("steps"):
            steps = _table(top.get("steps"), "named steps")
            if not 0 < len(steps) <= limits.STEPS:
                raise InvalidError(f"there must be 1 to {limits.STEPS:,}")
        specs, umask = {}, options.own_umask()
        for name, step in steps.items():
            with error_context(f"step {quote_short(name)}"):
                specs[name] = _spec(name, defaults, _options(step), given, umask)
    return {"steps": specs, "environment": options.environment()}


def _table(value: Any, of: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidError(f"expected {of}, not {'nothing' if value is None else quote_short(value)}")
    return value


def _options(value: Any) -> dict[str, Any]:
    written = _table(value, "a table of options").items()
    table = documents.unique_table((key.replace("-", "_"), inner) for key, inner in written)
    check_options(table, _KEYS)
    for name in filter(table.__contains__, _SWITCHES):
        if isinstance(text := table.get(name), str):
            table[name] = _TRUTHS.get(text.lower(), text)
    return {name: inner for name, inner in table.items() if inner is not None}


def _spec(
    name: str, defaults: Mapping[str, Any], step: Mapping[str, Any], given: Mapping[str, Any], umask: int
) -> Json:
    if not name:
        raise InvalidError("a step needs a name")
    merged = {**defaults, **step, **given}
    layers = (defaults, step, given)
    for key in filter(merged.__contains__, _TABLES):
        with error_context(key):
            merged[key] = {k: v for layer in layers for k, v in options.pairs(layer.get(key, {})).items()}
    for key in filter(merged.__contains__, _DEPENDENCIES):
        merged[key] = [job for layer in layers for job in options.ids(layer.get(key, ()))]
    for key in filter(merged.__contains__, _LISTS):
        merged[key] = [path for layer in layers for path in options.texts(layer.get(key, ()))]
    if "key" in given or ("key" in defaults and "key" not in step):
        merged["key"] = f"{merged['key']}/{name}"
    # An encoding or separator that is meant for all steps is no mistake in a step that has no use for it.
    if "encoding" not in step and not options.reads_a_file(merged):
        merged.pop("encoding", None)
    if "separator" not in step and "each_row" not in merged:
        merged.pop("separator", None)
    if "command" not in merged:
        raise InvalidError("command is missing")
    spec = options.spec(merged.pop("command"), merged, umask)
    convert(spec, JobSpec)
    return spec
