"""A job gets what was submitted, and its end is reported as it was."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.live_site import alive, gate, pid_in, until

ARGV = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "&&",
    "$HOME",
    "`id`",
    "",
    "--time",
    "a\nb",
    "{}",
    "{{}}",
    "é",
    "*",
]


def test_arguments_arrive_unchanged(shared):
    assert json.loads(shared.dibs("run", "--", *ARGV, *AWKWARD).stdout) == AWKWARD


def test_bytes_that_are_not_utf8_arrive_unchanged(shared):
    name = os.fsdecode(b"caf\xe9")
    os.mkdir(name)
    script = 'printf "%s %s %s" "$0" "$ODD" "${PWD##*/}"'
    done = shared.dibs("run", "--cwd", name, "sh", "-c", script, name, env={"ODD": name}, text=False)
    assert done.stdout == b"caf\xe9 caf\xe9 caf\xe9"
    assert "caf\\xe9" in shared.dibs("show", shared.client.jobs(all=True)[-1].id).stdout


@pytest.mark.parametrize("quoting", ["{}", '"{}"', "'{}'", '"$(printf %s {})"'])
def test_with_a_shell_an_item_is_one_word_however_it_is_quoted(shared, quoting):
    items = ["a  b", "it's", '"', "$(touch hacked)", "`touch hacked`; touch hacked", "\\", "*", "plain"]
    job = shared.sh(f"printf '[%s]' {quoting}", each_line=items).wait()
    assert job.logs() == "".join(f"[{item}]" for item in items)
    assert not Path("hacked").exists()


def test_a_job_has_the_submitters_folder_environment_and_umask(shared, tmp_path):
    env = {"MINE": "kept"}
    out = shared.dibs("run", "--env", "A=b=c", "sh", "-c", "pwd; umask; env", env=env, umask=0o027).stdout
    folder, umask, *lines = out.splitlines()
    assert (folder, umask) == (str(tmp_path), "0027")
    assert {"MINE=kept", "A=b=c", "DIBS_ATTEMPT=1", "DIBS_CPU=1", "CUDA_VISIBLE_DEVICES="} <= set(lines)
    assert "DIBS_TOKEN" not in shared.dibs("run", "--env", "DIBS_TOKEN=secret", "env").stdout


def test_a_job_is_told_what_it_got(shared):
    names = "$DIBS_JOB_ID $DIBS_TASK_INDEX $DIBS_ITEM $DIBS_WORKER $DIBS_CPU $DIBS_MEM $CUDA_VISIBLE_DEVICES"
    job = shared.sh(f"echo {names}", each_line=["x"], cpu=(2, 64), mem="1GiB..2GiB", gpu=2).wait()
    assert job.logs().split() == [job.id, "1", "x", job.info["worker"], "8", str(2 << 30), "0,1"]


def test_a_clean_environment_has_only_the_basics(shared):
    out = shared.dibs("run", "--clean-env", "--env", "A=1", "env", env={"SECRET": "x"}).stdout
    names = {line.partition("=")[0] for line in out.splitlines()}
    assert {name for name in names if not name.startswith(("DIBS_", "CUDA_"))} == {
        "A",
        "HOME",
        "PATH",
        "PWD",
        "PYTHONUNBUFFERED",
        "USER",
    }


def test_a_job_inherits_no_ignored_signal_or_open_file(shared):
    job = shared.sh("grep -E 'SigIgn|SigBlk' /proc/self/status; ls /proc/$$/fd; true").wait()
    lines = job.logs().splitlines()
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in lines[:2]] == [0, 0]
    assert lines[2:] == ["0", "1", "2"]


def test_placeholders_are_filled_in_paths(shared):
    for name in "ab":
        os.mkdir(name)
        Path(f"{name}.txt").write_text(f"in {name}\n")
    job = shared.sh('cat; basename "$PWD"', each_line=["a", "b"], stdin="{}.txt", cwd="{}").wait()
    assert job.logs().splitlines() == ["in a", "a", "in b", "b"]


def test_a_script_with_no_first_line_runs_as_it_does_in_a_shell(shared):
    Path("script").write_text("echo ran $1")
    os.chmod("script", 0o755)
    assert shared.dibs("run", "./script", "x").stdout == "ran x\n"


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (["no-such-command"], {}, "command not found: no-such-command"),
        (["true"], {"cwd": "/no/such/folder"}, "the folder /no/such/folder"),
        (["true"], {"stdin": "/no/such/file"}, "standard input /no/such/file"),
        (["/etc/passwd"], {}, "Permission denied"),
        (["./dos"], {}, "Windows line ending"),
        (["echo", "x" * 200_000], {}, "Argument list too long"),
    ],
)
def test_what_cannot_start_fails_with_reason_spawn_and_names_the_cause(shared, command, options, words):
    Path("dos").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    os.chmod("dos", 0o755)
    job = shared.client.submit(command, **options).wait()
    assert job.reason == "spawn" and words in job.info["detail"]


@pytest.mark.parametrize(
    ("script", "reason", "code"), [("exit 7", "exit", 7), ("kill -SEGV $$", "signal", 139)]
)
def test_the_real_end_is_recorded(shared, script, reason, code):
    job = shared.sh(script).wait()
    assert (job.state, job.reason, job.exit_code) == ("failed", reason, code)


def test_a_job_that_ignores_term_is_killed_after_its_grace_and_only_then_is_its_capacity_reused(shared):
    script = "echo $$ > pid; trap 'echo TERM' TERM; while :; do sleep 0.05; done"
    stubborn = shared.sh(script, time="1s", grace="1s", resource={"licence": 1})
    following = shared.sh("! kill -0 $(cat pid)", resource={"licence": 1})
    assert (stubborn.wait().reason, stubborn.exit_code, stubborn.logs()) == ("timeout", 137, "TERM\n")
    assert following.wait().state == "succeeded"


ESCAPES = """
setsid sh -c 'trap "" TERM; echo $$ > session; exec sleep 300' &
(env -i sh -c 'echo $$ > orphan; exec sleep 300' &)
sh -c 'echo $$ > stopped; kill -STOP $$' &
until [ -s session ] && [ -s orphan ] && [ -s stopped ]; do sleep 0.02; done
"""


@pytest.mark.parametrize("how", ["cancel", "timeout", "exit"])
def test_no_descendant_survives(shared, how):
    job = shared.sh(ESCAPES + ("" if how == "exit" else "sleep 300"), grace="200ms", time="1h")
    pids = [pid_in(name) for name in ("session", "orphan", "stopped")]
    if how == "cancel":
        job.cancel()
    elif how == "timeout":
        job.update(time="1ms")
    assert job.wait().state == {"cancel": "cancelled", "timeout": "failed", "exit": "succeeded"}[how]
    assert not any(map(alive, pids))


def test_a_warning_comes_before_the_limit_and_more_time_reaches_the_job(shared):
    job = shared.sh(f"trap 'echo warned' USR1; {gate('go')}; echo done", time="4s", signal="USR1@3s")
    until(job.logs)
    shared.dibs("update", job.id, "--time", "+1h")
    # The second job's limit falls after the first one's old limit.
    assert shared.sh("sleep 60", time="3500ms").wait().reason == "timeout"
    Path("go").touch()
    assert (job.wait().state, job.logs(), job.info["time_s"]) == ("succeeded", "warned\ndone\n", 3604)


def python(shared, code, **options):
    return shared.client.submit([sys.executable, "-c", code], **options).wait()


def test_a_job_over_its_memory_is_stopped(shared):
    job = python(shared, "import time; data = b'x' * (300 << 20); time.sleep(60)", mem="100MiB")
    assert job.reason == "memory" and "over its 100MiB" in job.info["detail"]


def test_memory_that_forks_share_is_counted_once(shared):
    code = "import os, time\ndata = b'x' * (100 << 20)\nfor _ in range(3): os.fork()\ntime.sleep(1.5)"
    job = python(shared, code, mem="250MiB")
    assert job.state == "succeeded" and 100 << 20 < job.info["attempts"][0]["peak_mem"] < 250 << 20


def test_peak_memory_and_cpu_time_are_recorded_for_each_attempt(shared):
    code = (
        "import os, time\nfirst = os.environ['DIBS_ATTEMPT'] == '1'\ndata = b'x' * (200 * first << 20)\n"
        "while first and time.process_time() < 0.5: pass\nexit(first)"
    )
    first, second = python(shared, code, retries=1).info["attempts"]
    assert first["peak_mem"] > 200 << 20 > 4 * second["peak_mem"] > 0
    assert first["cpu_time_s"] >= 0.5 > second["cpu_time_s"]


def test_a_service_is_restarted(shared):
    job = shared.sh("echo $DIBS_ATTEMPT", service=True)
    until(lambda: job.logs() == "2\n")
    assert job.cancel().wait().state == "cancelled"


def test_thousands_of_quick_tasks_each_run_once(shared):
    job = shared.sh("echo {} >> ledger", array="1-3000").wait()
    assert job.info["tasks"]["succeeded"] == 3000
    assert sorted(map(int, Path("ledger").read_text().split())) == list(range(1, 3001))


def test_once_hold_has_answered_nothing_more_starts(shared):
    job = shared.sh("echo {} >> ledger", array="1-1000000")
    until(lambda: job.refresh().info["tasks"]["succeeded"] > 300)
    tasks = job.hold().info["tasks"]
    until(lambda: not job.refresh().info["tasks"]["running"])
    assert tasks["queued"] == 0
    assert len(Path("ledger").read_text().split()) == tasks["succeeded"] + tasks["running"]


def test_a_warning_reaches_the_program_inside_a_shell(shared):
    Path("p.py").write_text("import signal\nsignal.signal(signal.SIGUSR1, lambda *_: exit())\nsignal.pause()")
    job = shared.sh(f"{sys.executable} p.py; echo saved", time="1m", signal="USR1@58s")
    assert (job.wait().state, job.logs()) == ("succeeded", "saved\n")
