import pytest

from dibs.integrations.sbatch import script_body


def notes(body, first="#!/bin/bash"):
    return script_body.notes(f"{first}\n{body}\n")


@pytest.fixture(autouse=True)
def without_modules(monkeypatch):
    for name in ("BASH_FUNC_module%%", "MODULEPATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "line",
    [
        "sstat -j 1",
        "  if sstat; then :; fi",
        "true && A='b c' sstat 2>&1 | cat",
        'echo "used: $(sstat -j "$id")"',
        "used=`sstat`",
        "case $1 in a|b) sstat ;; esac",
        "echo don\\'t; sstat # isn't",
    ],
)
def test_a_command_that_dibs_lacks_is_named_with_its_line(line):
    assert notes(f"echo 'two\nlines' \\\n  more\n{line}") == [
        "line 5 runs sstat, which dibs does not provide"
    ]


@pytest.mark.parametrize(
    "body",
    [
        'echo "Usage: sstat job; sstat all"',
        "echo run sstat later # or; sstat now",
        "echo '\nsstat\n' \\\n sstat",
        "cat > next.sh <<'EOF'\n#SBATCH -n 1\nmodule load x\nsstat\nEOF",
        "tools=(\n sstat\n)",
        "case $1 in\n sstat) true ;;\nesac",
        "module() { :; }\nmodule load x",
        "##SBATCH -n 1\ntrue\n# SBATCH -n 2",
    ],
)
def test_text_that_is_no_command_or_directive_gets_no_note(body):
    assert notes(body) == []


def test_only_a_shell_script_has_commands():
    assert notes("module = sstat", "#!/usr/bin/env python3") == []
    assert len(notes("module load x", "#!/usr/bin/env bash")) == 1


def test_module_is_no_concern_where_the_shell_has_it(monkeypatch):
    assert "line 2 runs module, which fails unless" in notes("module purge\nmodule load x")[0]
    monkeypatch.setenv("BASH_FUNC_module%%", "() { :; }")
    assert notes("module load x") == []


def test_directives_that_are_not_read_are_named():
    assert notes(" #SBATCH -n 1\nset -e\n#SBATCH -t 1\n#SBATCH -c 2") == [
        "line 2 is ignored, as in Slurm, because #SBATCH must begin its line",
        "line 4 and 1 more are ignored, as in Slurm, because #SBATCH lines must come before the first "
        "command, which is on line 3",
    ]
