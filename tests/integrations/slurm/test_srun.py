"""srun outside a batch job, and salloc."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from dibs.integrations.sbatch import launcher
from dibs.integrations.slurm import main, options, srun
from dibs.system import slurm_launchers
from tests.support.live_site import alive, gate, pid_in, until
from tests.support.terminal import Terminal


@pytest.fixture
def on_path(twins, tmp_path, monkeypatch):
    """The twins, with their Slurm commands first on PATH."""
    (folder := tmp_path / "slurm").mkdir()
    slurm_launchers.write(str(folder), main.COMMANDS)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("DIBS_HOME", str(twins.home))
    return twins


def start(line, **more):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(["bash", "-c", line], text=True, **streams | more)


def finish(command):
    """Returns the status, the output and the errors."""
    out, err = command.communicate(timeout=120)
    assert "Traceback" not in err, err
    return command.returncode, out, err


def sh(line):
    return finish(start(line))


def last_job(site):
    return max(site.json("ls", "--all"), key=lambda job: int(job["id"]))


def test_the_installed_srun_takes_every_option_that_the_jobs_own_does():
    code = launcher.shell_code("srun_options")
    for kind, value in (("valued", "=1"), ("plain", "")):
        names = set(re.search(rf"^{kind}=\((.*?)\)", code, re.DOTALL | re.MULTILINE)[1].split()) - {"version"}
        assert {name for one in names for name in srun.OPTIONS.parse([f"--{one}{value}"]).options} == names
    assert f"slurm {options.SLURM_VERSION}" in code


def test_srun_allocates_passes_its_input_and_exits_as_its_tasks_do(on_path):
    task = (
        "read line; echo $SLURM_JOB_NAME $line $SLURM_CPUS_PER_TASK; echo e >&2; exit $((SLURM_PROCID * 3))"
    )
    status, out, err = sh(f"echo given | SBATCH_ARRAY_INX=1-5 srun -n2 -c2 -l bash -c '{task}'")
    assert (status, sorted(out.splitlines())) == (
        3,
        ["0: bash given 2", "1: bash given 2"],
    ) and "1: e\n" in err
    job = last_job(on_path)
    assert (job["state"], job["needs"], job["array"]) == ("failed", {"cpu": 4}, False)
    assert not list(Path().glob("slurm-*"))


def test_steps_in_salloc_use_its_nodes_and_the_shells_folder_and_variables(on_path):
    Path("sub").mkdir()
    Path("inside").write_text("""
    echo $SLURM_NNODES ${SLURM_PROCID-local}; cd sub; unset GONE
    echo in | NEW='a b' srun bash -c 'echo $DIBS_WORKER ${PWD##*/} $NEW ${GONE-gone} $(cat)' | sort
    exit 4
    """)
    status, out, err = sh("GONE=there salloc -N2 bash inside")
    assert (status, out) == (4, "2 local\nnode1 sub a b gone in\nnode2 sub a b gone in\n")
    job = last_job(on_path)
    assert err.splitlines() == [
        f"salloc: {verb} job allocation {job['id']}" for verb in ("Granted", "Relinquishing")
    ]
    assert (job["state"], job["nodes"]) == ("failed", 2)


@pytest.mark.soak
@pytest.mark.parametrize("stdin", ["< /dev/null", "< <(echo in)"], ids=["as the job", "through a tunnel"])
def test_srun_on_two_nodes_succeeds_or_fails_with_its_job(on_path, stdin):
    assert sh(f"srun -N2 printenv DIBS_WORKER {stdin} | sort") == (0, "node1\nnode2\n", "")
    assert last_job(on_path)["state"] == "succeeded"
    assert sh(f"srun -N2 bash -c 'exit $((SLURM_PROCID * 5))' {stdin}")[0] == 5
    assert last_job(on_path)["state"] == "failed"


@pytest.mark.soak
@pytest.mark.parametrize("size", ["-n2", "-N2", "-N2 --overlap"])
def test_ctrl_c_cancels_and_shows_the_tasks_last_words(on_path, size):
    # The second task takes longer to save than the first.
    task = f'trap "sleep $SLURM_PROCID.5; echo saved; exit" TERM; echo $$ > pid$SLURM_PROCID; {gate("never")}'
    command = start(f"exec srun {size} bash -c '{task}' < <(true)")
    pids = pid_in("pid0"), pid_in("pid1")
    command.send_signal(signal.SIGINT)
    assert finish(command)[:2] == (130, "saved\nsaved\n")
    assert last_job(on_path)["state"] == "cancelled" and not any(map(alive, pids))


@pytest.mark.soak
def test_a_busy_site_is_waited_for_or_given_up_on(on_path):
    holder = on_path.sh(gate("go"), cpu=4, nodes=2)
    status, _, err = sh("srun --immediate true")
    assert status == 1 and "Unable to allocate resources" in err
    interrupted, patient = start("exec salloc true"), start("srun echo ran")
    assert all("queued and waiting for resources" in one.stderr.readline() for one in (interrupted, patient))
    interrupted.send_signal(signal.SIGINT)
    assert finish(interrupted)[0] == 130 and len(on_path.client.jobs()) == 2
    Path("go").touch()
    assert finish(patient)[:2] == (0, "ran\n") and holder.wait().state == "succeeded"


@pytest.mark.soak
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("srun", "there is no command to run"),
        ("srun --multi-prog x", "does not support --multi-prog"),
        ("srun -c 64 true", "64 CPUs"),
        ("srun -n2 --mpi=pmix true", "use mpirun"),
        ("srun --jobid 999999 true", "999999"),
        ("srun -D /no/folder true", "/no/folder"),
        ("salloc --array 1-2 true", "no option '--array'"),
        ("salloc no-such-command", "cannot run no-such-command"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_held(on_path, line, words):
    status, _, err = sh(line)
    assert status == 1 and words in err
    until(lambda: not on_path.client.jobs())


@pytest.mark.soak
def test_signals_reach_the_tasks_of_a_step_in_salloc_which_outlasts_it(on_path):
    Path("task").write_text(f"""
    trap "touch usr1.$SLURM_PROCID" USR1; trap "touch int.$SLURM_PROCID" INT
    touch up.$SLURM_PROCID; {gate("never")}
    """)
    command = start("salloc -Q -N2 bash -c 'sh -c \"echo \\$\\$ > pid; exec srun bash task\"; srun echo $?'")
    for name, number in (("up", signal.SIGUSR1), ("usr1", signal.SIGINT), ("int", signal.SIGINT)):
        until(lambda name=name: len(list(Path().glob(f"{name}.*"))) == 2)
        os.kill(pid_in("pid"), number)
    assert finish(command)[:2] == (0, "137\n137\n") and last_job(on_path)["state"] == "succeeded"


@pytest.mark.soak
def test_the_shell_of_salloc_is_told_when_its_allocation_ends(on_path):
    command = start(f"salloc bash -c 'echo $SLURM_JOB_ID > id; {gate('go')}; srun true'")
    on_path.dibs("cancel", pid_in("id"))
    until(lambda: "has been revoked" in command.stderr.readline())
    Path("go").touch()
    status, _, err = finish(command)
    assert status == 1 and "has ended" in err


@pytest.mark.soak
def test_jobid_enters_a_kept_allocation_or_a_batch_job_and_nothing_else(on_path):
    held = re.search(r"allocation (\d+)", sh("salloc -n2 --no-shell")[2])[1]
    assert sh(f"srun --jobid {held} printenv SLURM_JOB_ID") == (0, f"{held}\n" * 2, "")
    plain = on_path.sh(f"touch up; {gate('never')}")
    until(Path("up").exists)
    status, _, err = sh(f"srun --jobid {plain.id} true")
    assert status == 1 and "not a batch job" in err


@pytest.mark.soak
def test_the_installed_srun_inside_a_batch_job_runs_a_step_of_that_job(on_path):
    Path("job.sh").write_text(
        "#!/bin/bash\n#SBATCH -N2 -o out\nslurm/srun printenv SLURM_JOB_ID\nsalloc true\n"
    )
    job = on_path.client.job(on_path.submit("--sbatch", "job.sh")).wait()
    *ids, refused, _ = Path("out").read_text().splitlines()
    assert "does not support salloc inside a batch job" in refused
    assert ids == [job.id] * 2 and last_job(on_path)["id"] == job.id


@pytest.mark.soak
def test_srun_outlasts_a_restart_of_the_server(site, tmp_path, monkeypatch):
    slurm_launchers.write(str(tmp_path), ["srun"])
    command = start(f"./srun bash -c 'touch up; {gate('go')}; cat'", stdin=subprocess.PIPE)
    until(Path("up").exists)
    site.dibs("server", "restart")
    Path("go").touch()
    command.stdin.write("after\n")
    assert finish(command) == (0, "after\n", "")


@pytest.mark.soak
@pytest.mark.parametrize("before", ["", "salloc -n2 bash --norc"], ids=["alone", "in salloc"])
def test_pty_gives_the_first_task_a_terminal(on_path, before):
    terminal = Terminal(on_path)
    try:
        if before:
            terminal.type(before)
            terminal.expect("Granted")
        terminal.type(
            "srun -n2 --pty bash --norc -c 'echo in $((40 + 2)); PS1=task$SLURM_PROCID exec bash --norc'"
        )
        terminal.expect("task0")
        terminal.type("stty size; echo $((1 + 1)) begins; sleep 100")
        terminal.expect("40 120\n2 begins")
        terminal.type("", "C-c")
        terminal.type("srun -n1 sed 's/^/got /;q'")
        terminal.type("typed")
        terminal.expect("got typed")
        terminal.type("exit 3")
        terminal.expect("Exited with exit code 3")
        until(lambda: terminal.screen().rstrip().endswith(("$", "#")))
        terminal.type("echo status $?")
        terminal.expect("status 3")
        assert terminal.screen().count("in 42") == 1 and "job control" not in terminal.screen()
    finally:
        terminal.close()


@pytest.mark.soak
def test_scancel_signals_the_tasks_of_a_step_in_salloc(on_path):
    Path("task").write_text(
        f'trap "echo heard; exit 0" USR1; echo $SLURM_JOB_ID > id$SLURM_PROCID; {gate("never")}'
    )
    command = start("salloc -N2 srun bash task")
    assert sh(f"scancel --signal=USR1 {min(pid_in('id0'), pid_in('id1'))}")[0] == 0
    assert finish(command)[:2] == (0, "heard\n" * 2)


@pytest.mark.soak
@pytest.mark.parametrize(("way", "runs_as"), [("root", "ada"), ("shared", "svc")])
def test_salloc_and_srun_work_for_another_account_and_in_a_sandbox(member, runs_as):
    ada, common = member
    slurm_launchers.write(str(common), ["salloc", "srun"])
    line = shlex.join([*ada.prefix, "bash", "-c", "./salloc -Q -n2 ./srun id -un && ./srun -n2 id -un"])
    assert finish(start(line, env=os.environ | ada.env)) == (0, f"{runs_as}\n" * 4, "")
