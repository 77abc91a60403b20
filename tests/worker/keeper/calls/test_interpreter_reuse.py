"""Function calls share an interpreter only if they would have started the same one."""

import pytest
from msgspec.structs import replace

from dibs.model.protocol.worker_messages import FunctionCall, Pickled, Start
from dibs.worker.keeper.calls.interpreter_reuse import COMPARED_FIELDS, IGNORED_FIELDS, interpreter_signature
from dibs.worker.keeper.protocol import Launch

CALL = FunctionCall("executor", "cpython 3.12", [], Pickled(b"function"), Pickled(b"arguments"), False)
LAUNCH = Launch(Start((1, 0, 1), (), ["python"], "/", b"{}", {}, 0, 0, call=CALL), "/workspaces")
MUST_MATCH = {
    *("account", "sandbox", "start.user", "start.admin", "start.grant", "start.workspace"),
    *("start.argv", "start.cwd", "start.environment", "start.localised", "start.umask", "start.limits"),
    *("start.files", "start.stdin", "start.stdin_pipe", "start.log_file", "start.terminal", "start.shell"),
    *("workspaces", "folder", "engine", "gpu_uuids", "gpu_files", "gpu_vendor"),
    *("confinement", "start.own_threads"),
    *("start.call.python", "start.call.path", "start.call.needs_folder", "start.call.initializer"),
}


def changed(struct, path):
    """Copies the struct, with another value in the field at a dotted path."""
    name, _, rest = path.partition(".")
    return replace(struct, **{name: changed(getattr(struct, name), rest) if rest else object()})


def test_every_field_of_a_launch_has_been_classified():
    assert set(COMPARED_FIELDS) == MUST_MATCH, (
        "add the new field to MUST_MATCH if it affects how an interpreter starts, and else to IGNORED_FIELDS"
    )


@pytest.mark.parametrize("path", sorted(MUST_MATCH))
def test_calls_that_differ_in_how_their_interpreter_starts_do_not_share_one(path):
    assert interpreter_signature(changed(LAUNCH, path)) != interpreter_signature(LAUNCH)


@pytest.mark.parametrize("path", sorted(IGNORED_FIELDS))
def test_calls_that_differ_in_an_ignored_field_share_an_interpreter(path):
    assert interpreter_signature(changed(LAUNCH, path)) == interpreter_signature(LAUNCH)


def test_a_command_has_no_interpreter_to_share():
    assert interpreter_signature(replace(LAUNCH, start=replace(LAUNCH.start, call=None))) is None
