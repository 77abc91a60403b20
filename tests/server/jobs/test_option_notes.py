import os
from pathlib import Path

from dibs.model.jobs.spec import JobSpec
from dibs.server.jobs.option_notes import surprises


def notes(inherited=(), **options):
    return surprises(JobSpec(**{"command": ["python"], "folder": "/"} | options), dict(inherited))


def test_a_private_folder_that_keeps_nothing_gets_a_note():
    for options in ({"snapshot": True}, {"input": ["a"]}, {"cache": True}):
        [note] = notes(**options)
        assert f"--{min(options)} " in note and "--output" in note
        assert notes(output=["out"], **options) == []


def test_a_range_or_a_list_that_a_grid_takes_for_one_value_gets_a_note():
    for value in ("1-5", "1..5", "{1..5}", "1e-3 1e-4", "1\n2"):
        [note] = notes(grid={"seed": [value]})
        assert note.startswith("--grid seed has the one value")
    assert notes(grid={"lr": ["1e-3"], "day": ["2027-03-01"], "layers": ["1-5", "6-9"]}) == []


def test_a_python_environment_that_the_cache_drops_gets_a_note():
    cached = {"cache": True, "output": ["out"]}
    for active in ({"VIRTUAL_ENV": "/env"}, {"CONDA_PREFIX": "/env"}):
        [note] = notes(active, **cached)
        assert "'/env'" in note
        assert notes(active, env={"PATH": "/env/bin"}, **cached) == []
        assert notes(active, command=["/env/bin/python"], **cached) == []


def test_the_commands_show_the_notes_and_tell_of_a_reused_result(shared):
    Path("a").write_text(os.urandom(8).hex())
    run = ("run", "--cache", "--input", "a", "--", "cat", "a")
    first, second = (shared.dibs(*run, env={"VIRTUAL_ENV": "/env"}) for _ in range(2))
    assert "active environment '/env'" in first.stderr and "did not run" not in first.stderr
    assert second.stdout == first.stdout and "did not run; --cache reused the result of job" in second.stderr
    six_fields = ("--cron", "30 2 1 1 * *")
    assert "six fields" in shared.dibs("submit", "--dry-run", *six_fields, "true").stderr
    checked = shared.dibs("book", "check", *six_fields, "--for", "1m")
    assert "six fields" in checked.stdout + checked.stderr
