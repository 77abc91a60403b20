"""Which braces are placeholders, and the values of a grid."""

import subprocess
from pathlib import Path

import pytest

from dibs.client import options
from dibs.client.readers import job_files
from dibs.model.errors import InvalidError
from dibs.model.jobs import grids, placeholders
from dibs.model.jobs.program import Program
from dibs.model.jobs.spec import JobSpec
from dibs.server.jobs.placeholder_notes import unfilled

VALUES = {"": "7", "lr": "1e-3"}


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ('lr={lr}x; echo "${lr}.pt"', "1e-3x.pt"),
        ("lr=own sh -c 'echo ${lr}'", "own"),
        ("lr=own; cat <<E\n${lr} {lr}\nE", "own 1e-3"),
        (r"echo \${lr} ${unset:-{lr}}", "$1e-3 1e-3"),
        ("echo 1 2 3 4 5 6 seventh | awk '{print ${}}'", "seventh"),
    ],
)
def test_a_shells_variable_is_no_placeholder(script, printed):
    filled = placeholders.fill_script(script, VALUES)
    assert subprocess.check_output(["/bin/sh", "-c", filled], text=True).strip() == printed


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{}", "7"),
        ("runs/{lr}/{}", "runs/1e-3/7"),
        ("{{}} ${lr}", "{} ${lr}"),
        ('{"a": {}, "b": [{}]}', '{"a": {}, "b": [{}]}'),
        ('{"lr": {lr}, "more": {}} {}', '{"lr": 1e-3, "more": {}} 7'),
        ('{"a":{"b":1}}', '{"a":{"b":1}}'),
    ],
)
def test_json_in_a_variable_keeps_its_braces(text, filled):
    assert placeholders.fill_variable(text, VALUES) == filled


def test_a_grid_keeps_its_values_as_typed_and_varies_the_last_name_fastest():
    grid = options.spec(["a"], {"grid": ("lr=1e-3, 0.10", r"net=[64,64],a\,b,007")})["grid"]
    assert [" ".join(grids.combination(grid, 1 + n).values()) for n in range(grids.size(grid))] == [
        *("1e-3 [64,64]", "1e-3 a,b", "1e-3 007", "0.10 [64,64]", "0.10 a,b", "0.10 007")
    ]
    from_python = options.spec(["a"], {"grid": {"seed": range(2), "flag": ["", "a,b"]}})["grid"]
    assert from_python == {"seed": ["0", "1"], "flag": ["", "a,b"]}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["lr"], "is not NAME=VALUE"),
        (["lr=1,,2"], "has an empty value"),
        (["lr=1", "lr=2"], "'lr' is given twice"),
        (["lr=[1,2"], "does not close it"),
        (['tags="a,b",c'], "a comma inside quotes"),
        (["a b=1"], "cannot be a name"),
        ({"lr": []}, "lr has no values"),
        ({name: range(100) for name in "abc"}, "1,000,000 combinations are more than"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(grid, message):
    with pytest.raises(InvalidError, match=message):
        grids.size(options.spec(["a"], {"grid": grid})["grid"])


def test_a_name_without_its_own_flag_is_not_run_as_the_command():
    with pytest.raises(InvalidError, match="'bs=32,64' would be taken for the command"):
        options.spec(["bs=32,64", "--", "./train"], {"grid": ["lr=1,2"]})


@pytest.mark.parametrize(
    ("command", "given", "note"),
    [
        ("gzip {}", {}, "{} is left as it is, since the job has no --array"),
        ("a", {"name": "run-{lr}"}, "{lr} is left as it is, since the job has no --grid"),
        ("a --seed={seed}", {"array": "1"}, "{seed} names no column and is left as it is; write {}"),
        ("a {lr}", {"grid": {"lr": ["1"]}, "env": {"B": "{batch}"}}, "{batch} names no column"),
        ("a {lr} ${lr}", {"grid": {"lr": ["1"]}}, "${lr} is a shell's variable"),
        ("a {lr}", {"grid": {"lr": ["1"], "bs": ["1"]}}, "--grid bs is not used"),
        ("a", {"array": "1", "env": {"A": '{"seed": {}}'}}, "the {} in --env A is inside brackets"),
        ("lr={lr}; a ${lr}", {"grid": {"lr": ["1"]}}, None),
        ("find . -exec gzip {} +", {}, None),
        ("awk {print} {}", {"array": "1"}, None),
        ('python -c print(f"{x}",{})', {"env": {"A": '{"a":{}}'}}, None),
    ],
)
def test_a_placeholder_that_is_left_gets_a_note(command, given, note):
    spec = JobSpec(command=command.split(), **given)
    program = Program(spec.command, "/", 0, array=[] if spec.array or spec.grid else None, grid=spec.grid)
    assert [found[: len(note or found)] for found in unfilled(spec, program)] == [note] * bool(note)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "j.toml",
            '[steps.a]\ncommand = "a"\nat = 2031-03-01T14:00:00\ngrid = {lr = [1e-3, 0.10], n = 1_000}',
        ),
        ("j.yaml", "steps: {a: {command: a, at: '2031-03-01T14:00:00', grid: {lr: [1e-3, 0.10], n: 1_000}}}"),
    ],
)
def test_a_job_files_grid_and_start_time_stay_as_written(name, text):
    Path(name).write_text(text)
    step = job_files.workflow(name, {})["steps"]["a"]
    assert (step["grid"], step["at"]) == ({"lr": ["1e-3", "0.10"], "n": ["1_000"]}, "2031-03-01T14:00:00")
