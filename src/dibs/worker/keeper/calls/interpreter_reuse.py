"""Decides when two function calls may run in the same interpreter. Pool and keeper both use it.

Every field of a call's `Launch`, `Start` and `FunctionCall` must match, except those that are listed here. A
new field is therefore safe by default: at worst it costs a new interpreter.
"""

from operator import attrgetter

from dibs.model.protocol.worker_messages import FunctionCall, Start
from dibs.worker.keeper.protocol import Launch

IGNORED_FIELDS = frozenset(
    {
        # The interpreter receives these anew with each call.
        *("start.variables", "start.call.executor", "start.call.function", "start.call.arguments"),
        # The worker or the keeper acts on these, and the interpreter never sees them.
        *("start.key", "start.grace_ms", "start.limit_ms", "start.warning", "start.window_ms"),
        *(
            "start.same_folder",
            "start.prepare_only",
            "start.defers_step",
            "start.runs_step",
            "start.prepared_ms",
            "last_call",
            "hears_stalls",
        ),
        "start.max_log_bytes",
        # An interpreter keeps the CPUs that it started on.
        "cpus",
    }
)
_ALL_FIELDS = (
    *(name for name in Launch.__struct_fields__ if name != "start"),
    *(f"start.{name}" for name in Start.__struct_fields__ if name != "call"),
    *(f"start.call.{name}" for name in FunctionCall.__struct_fields__),
)
COMPARED_FIELDS = tuple(name for name in _ALL_FIELDS if name not in IGNORED_FIELDS)

_compared_values = attrgetter(*COMPARED_FIELDS)
_compared_values_of_start = attrgetter(
    *(name.removeprefix("start.") for name in COMPARED_FIELDS if name.startswith("start."))
)


def interpreter_signature(launch: Launch) -> tuple[object, ...] | None:
    """Returns a value that is equal for calls that may share an interpreter, or None for a command."""
    return None if launch.start.call is None else _compared_values(launch)


def call_signature(start: Start) -> tuple[object, ...]:
    """Returns the part of a call's `interpreter_signature` that the server has chosen."""
    values: tuple[object, ...] = _compared_values_of_start(start)
    return values
