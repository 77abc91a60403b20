import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from dibs.cli.common import connect
from dibs.client.http import requests
from dibs.integrations.sbatch import launcher
from dibs.integrations.sbatch.job import submission
from tests.support import manual
from tests.support.live_site import DIBS, alive, gate, pid_in, until
from tests.support.requirements import root

DIBS_ON_PATH = f"PATH={Path(DIBS).parent}:{os.environ['PATH']}"


def script(header, body="true", name="job.sh"):
    Path(name).write_text(f"#!/bin/bash\n#SBATCH {header}\n{body}\n")
    return name


def submit(site, header, body="true", *flags):
    return site.client.job(site.submit("--sbatch", script(header, body), *flags))


def shown(site, header, *flags):
    return site.json("submit", "--sbatch", script(f"--hold {header}"), *flags)


def test_the_examples_of_the_manual(cold):
    page = manual.SBATCH.read_text()
    Path("greet.sh").write_text(re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1])
    cold.start("--cpu", "4")
    environment = os.environ | {"PATH": f"{Path(DIBS).parent}:{os.environ['PATH']}"}
    for command, expected in manual.sessions(manual.SBATCH):
        done = subprocess.run(
            command, shell=True, env=environment, capture_output=True, text=True, check=True
        )
        assert done.stdout == expected


def test_the_script_is_frozen_and_shown_by_its_name(twins):
    comment = "# " + "é" * 200_000
    Path("job.sh").write_bytes(
        f"\ufeff#!/bin/sh\r\n{comment}\r\necho $0 > path\r\n".encode() + b"echo \xff\r\n"
    )
    job = twins.submit("--hold", "--sbatch", "job.sh", "a b")
    Path("job.sh").unlink()
    assert "job.sh 'a b'" in twins.dibs("show", job).stdout and "job.sh" in twins.dibs("ls").stdout
    twins.dibs("unhold", job)
    twins.dibs("wait", job)
    assert Path(f"slurm-{job}.out").read_bytes() == twins.dibs("logs", job, text=False).stdout == b"\xff\n"
    assert not Path(Path("path").read_text()).parent.exists()


def test_streams_stay_apart_in_the_logs_when_they_do_in_the_files(twins):
    job = submit(twins, "-o new/out -e new/err", "echo out; echo err >&2; no-such-command").wait()
    assert job.exit_code == 127
    assert Path("new/out").read_text() == twins.dibs("logs", job.id).stdout == "out\n"
    error = twins.dibs("logs", job.id, "--stderr").stdout
    assert Path("new/err").read_text() == error and "line 3: no-such-command: command not found" in error


def test_a_missing_interpreter_is_named_and_a_trace_shows_only_the_script(twins):
    missing, traced = (
        twins.dibs("submit", "--sbatch", "-", input=f"#!{first}\ntrue\n").stdout.strip()
        for first in (" /no/csh -f", "/bin/bash -x")
    )
    assert "/no/csh is missing on node" in twins.client.job(missing).wait().logs(stderr=True)
    assert twins.client.job(traced).wait().logs() == "+ true\n"


def test_an_output_that_cannot_be_written_fails_the_job_and_says_so(twins):
    job = submit(twins, "-o job.sh/out", "touch ran").wait()
    assert job.state == "failed" and not Path("ran").exists()
    assert "cannot write its output to job.sh/out" in twins.dibs("logs", job.id, "--stderr").stdout


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("--requeue --nice=5 -t 1:30", {"preemptible": True, "priority": -5, "time_s": 120}),
        ("--gres=gpu:a100:2", {"require": ["gpu_model in NVIDIA A100-SXM4-80GB"]}),
        ("-C rack1&(a100|v100)", {"require": ["gpu_model in NVIDIA A100-SXM4-80GB", "rack1"]}),
        ("-C rack2|rack9 -x node[1,9]", {"require": ["name in node2", "name!=node1", "name!=node9"]}),
        ("-w node[1-2]", {"nodes": 2}),
        ("-n3 --ntasks-per-node=2", {"nodes": 2, "needs": {"cpu": 2}}),
        ("-L matlab:2 --tmp=1G", {"needs": {"cpu": 1, "disk": 2**30, "matlab": 2}}),
        ("--exclusive --mem=0", {"needs": {"all_cpu": 1, "gpu": 1, "mem": 2**32}, "needs_up_to": {"gpu": 2}}),
        ("--exclusive=user --oom-kill-step --tres-per-task=cpu=2", {"needs": {"cpu": 2}}),
        ("-n4 -c2 -O", {"needs": {"cpu": 2}}),
    ],
)
def test_directives_become_terms(twins, header, expected):
    job = shown(twins, header)
    assert job["state"] == "waiting" and {name: job[name] for name in expected} == expected


def test_the_cpus_and_memory_of_a_task_follow_an_update_and_a_rerun(twins):
    job = submit(twins, "-n2 -c1 --mem-per-cpu=100M --hold", "echo $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_CPU")
    assert job.update(cpu=4).unhold().wait().logs() == "2 50\n"
    assert job.rerun(cpu=2, mem="400MiB").wait().logs() == "1 200\n"


def test_flags_win_and_the_variables_follow_them(twins):
    header = (
        "-J theirs -n2 -c64 --mem-per-cpu=100M --gres=gpu:h100:8 -t 1 -a 1-9 -o %x%a --export=ALL,A=theirs"
    )
    body = "echo $SLURM_CPUS_PER_TASK $SLURM_GPUS_ON_NODE $SLURM_ARRAY_TASK_MAX $A"
    flags = ("--name", "mine", "--cpu", "4", "--gpu", "1", "--time", "1h", "--array", "5", "--env", "A=mine")
    job = submit(twins, header, body, *flags).wait()
    assert Path("mine5").read_text() == "2 1 5 mine\n"
    found = twins.json("show", job.id)
    assert (found["needs"], found["time_s"]) == ({"cpu": 4, "gpu": 1, "mem": 400 * 2**20}, 3600)


def test_a_dry_run_says_what_it_understood_and_what_would_fail_and_queues_nothing(twins):
    header = "-p gpu -A lab --mail-type=END,REQUEUE -t 90\n#SBATCH --qos=long -a 1-2%1 -n2 --mem=1G -G a100:1"
    script(f"{header} -e job.sh/err -i missing", "no-such-program\nsource venv\nlater-program\nfi")
    done = twins.dibs("submit", "--sbatch", "job.sh", "--dry-run", "x")
    assert done.stdout == "job.sh x\n" * 2
    assert [" ".join(line.split()) for line in done.stderr.splitlines()] == [
        "note: ignored, as only a Slurm site acts on them: --partition, --account, --qos",
        "note: dibs sends no mail for --mail-type=REQUEUE",
        "note: no mail is sent about the job, since this site has no SMTP server",
        "name: job.sh",
        "array: 2 tasks, at most 1 at once",
        "nodes: 1, for 2 Slurm tasks",
        "needs: cpu=2,mem=1GiB,gpu=1",
        "require: gpu_model in NVIDIA A100-SXM4-80GB",
        "time limit: 1h30m",
        "notify: ended",
        f"folder: {os.getcwd()}",
        "output: slurm-%A_%a.out",
        "error: job.sh/err",
        "input: missing",
        "warning: line 7: syntax error near unexpected token `fi'",
        "warning: line 4 runs no-such-program, which is not on this machine's PATH",
        "warning: its error cannot be written to job.sh/err",
        "warning: its input missing cannot be read",
    ]
    piped = twins.dibs("submit", "--sbatch", "-", "--json", input="#!/bin/sh\n#SBATCH --test-only\nsstat\n")
    assert json.loads(piped.stdout)[0]["name"] == "sbatch" and "line 3 runs sstat" in piped.stderr
    assert twins.json("ls") == []


def test_each_task_of_an_array_has_a_number_of_its_own_that_names_it(twins):
    arrays = [shown(twins, f"-a {indices}")["id"] for indices in ("0-9999", "0,5")]
    tasks = [f"{arrays[0]}.0", f"{arrays[0]}.9999", f"{arrays[1]}.0", f"{arrays[1]}.5"]
    serials = [one["serial"] for one in described(twins, tasks)]
    assert len(set(serials)) == 4 and max(serials) < 2**31 and (serials[0] - serials[2]) % 10_000
    assert [one["id"] for one in described(twins, map(str, serials))] == tasks
    body = "echo $SLURM_JOB_ID $SLURM_JOB_START_TIME $SLURM_JOB_END_TIME"
    before = int(time.time())
    job = submit(twins, "-a 23 -t 2 -o %b.%2r.%S", body).wait()
    serial = twins.json("show", f"{job.id}.23")["serial"]
    own, start, end = map(int, Path(f"3.00.s{serial}R00").read_text().split())
    assert own == serial and before - 1 <= start <= time.time() and end == start + 120


def test_an_array_with_the_directives_of_submitit_requeues_and_is_cancelled_by_its_numbers(twins):
    header = (
        "--array=0-1%4 --comment='a b' --cpus-per-task=1 --gpus-per-node=0 --mem=1GB --nodes=1 --requeue "
        "--ntasks-per-node=1 --open-mode=append --output=%A_%a_0.out --signal=USR2@90 --time=5 "
        "--wckey=submitit"
    )
    body = 'echo "$SLURM_JOB_ID ${SLURM_RESTART_COUNT-0}"; ((SLURM_ARRAY_TASK_ID || SLURM_RESTART_COUNT)) || '
    job = submit(
        twins, header, f'{body} scontrol requeue "$SLURM_JOB_ID"; {gate("never")}', "--env", DIBS_ON_PATH
    )
    requeued, other = (Path(f"{job.id}_{index}_0.out") for index in (0, 1))
    until(lambda: other.exists() and requeued.exists() and " 1\n" in requeued.read_text())
    serial = requeued.read_text().split()[0]
    assert requeued.read_text().startswith(f"{serial} 0\n")
    twins.client.job(serial).cancel().wait()
    assert [task["state"] for task in described(twins, [serial, f"{job.id}.1"])] == ["cancelled", "running"]


@pytest.mark.soak
def test_a_script_finds_the_module_of_its_worker_unless_it_has_its_submitters(fleet):
    root("give a worker its own /etc/profile.d")
    Path("profile").mkdir()
    Path("profile/modules.sh").write_text('module() { export LOADED="worker $2"; }\n')
    leader, mounting = fleet.server(), 'mount --bind profile /etc/profile.d && exec "$@"'
    fleet.worker("a", prefix=("unshare", "--mount", "sh", "-c", mounting, "-"))
    script("-n1", "set -eu; module load cuda; echo $LOADED")
    for env, printed in [({}, "worker cuda\n"), ({"BASH_FUNC_module%%": "() { LOADED=own; }"}, "own\n")]:
        job = leader.dibs("submit", "--sbatch", "job.sh", env=env).stdout.strip()
        assert leader.client.job(job).wait().logs() == printed


def described(site, ids):
    with site.http() as http:
        return http.post("/v1/jobs/describe", json={"ids": list(ids)}).json()


def test_slurm_tmpdir_is_on_every_node_until_the_job_ends(twins):
    job = submit(
        twins, "-N2", 'srun test -w "$SLURM_TMPDIR" && touch "$SLURM_TMPDIR/a" && echo "$SLURM_TMPDIR"'
    )
    folder = job.wait().logs().strip()
    assert job.state == "succeeded" and folder and not os.path.exists(folder)


@pytest.mark.parametrize(
    ("export", "printed"),
    [("NONE", "login/login/hello/bin"), ("KEPT,PATH", "kept/login/hello/"), ("NIL", "///")],
)
def test_a_job_that_exports_little_gets_the_login_environment(twins, export, printed):
    Path(".bash_profile").write_text(
        "echo noise; export KEPT=login SET=login PATH=$PATH:~/bin; greet() { echo hello; }; export -f greet"
    )
    script(
        f"--export={export} -e /dev/null",
        'echo "$KEPT/$SET/$(greet)/$([[ $PATH == *:$HOME/bin ]] && echo bin)"',
    )
    done = twins.dibs("submit", "--sbatch", "job.sh", "--env", f"HOME={os.getcwd()}", env={"KEPT": "kept"})
    assert twins.client.job(done.stdout.strip()).wait().logs() == f"{printed}\n"


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ("--begin=soon", "job.sh: line 2: --begin: 'soon' is not a time"),
        ("--deadline=now+1hour -t 61", "--deadline: it comes"),
        ("-d after:1", "dibs does not support 'after'"),
        ("-n1\n#SBATCH hetjob", "line 3: dibs does not support heterogeneous jobs"),
        ("--memory=1G", "did you mean"),
        ("--gpus=a100:1,v100:1", "several models"),
        ("--gres=gpu:h100:1", "no GPU of the type 'h100'; it has NVIDIA A100-SXM4-80GB"),
        ("-N2 -a 1-2", "--array and --nodes"),
        ("--exclusive -c 64", "64 CPUs"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(twins, header, words):
    assert words in twins.dibs("submit", "--sbatch", script(header), status=2).stderr


def test_what_is_not_provided_inside_a_job_fails_by_name(twins):
    commands = ("srun --multi-prog x", "srun -n2 --mpi=pmix true", "scontrol top 1", "scancel 1.0")
    job = submit(twins, "-n2", "\n".join(f"{command} && exit 0" for command in commands)).wait()
    said = job.logs()
    assert job.state == "failed"
    assert all(words in said for words in ("--multi-prog", "--mpi=pmix", "scontrol top", "one step"))


def test_an_endless_pipe_reaches_the_first_task_whole(twins):
    job = submit(twins, "-n2 -e err", "seq inf | srun sed -n '300000{p;q}'").wait()
    assert job.logs() == "300000\n" and "only a first task" in Path("err").read_text()


def test_dependencies(twins):
    first, second = (shown(twins, f"-J {name} -a 1-2")["id"] for name in ("one", "other"))
    job = shown(twins, f"-J one -a 1-2 -d afterok:{first}:{second},aftercorr:{second},singleton")
    assert (job["after"], job["after_each"], job["after_any"]) == ([first, second], [second], [first])
    job = shown(twins, f"-d afterok:{first}_2,afternotok:{second}")
    assert (job["after"], job["after_failure"]) == ([f"{first}.2"], [second])
    refused = twins.dibs("submit", "--sbatch", script(f"-a 2-3 -d aftercorr:{first}"), status=2)
    assert "indices differ" in refused.stderr


WARNED = """
trap 'echo script' USR2
task='trap "echo task" USR2; echo >> ready; until [ -e go ]; do sleep 0.05; done'
srun bash -c "$task" 2>/dev/null &
until [ -e go ]; do sleep 0.05; done
wait
"""


@pytest.mark.parametrize(("header", "heard"), [("B:USR2@57", ["script"]), ("SIGUSR2@57 -N2", ["task"] * 2)])
def test_a_warning_goes_to_the_script_or_to_its_steps(twins, header, heard):
    job = submit(twins, f"-t10 -o out --signal={header}", WARNED)
    until(lambda: Path("ready").exists() and len(Path("ready").read_text()) == len(heard))
    twins.dibs("update", job.id, "--time", "58s")
    until(lambda: Path("out").exists() and Path("out").read_text().split() == heard)
    Path("go").touch()
    assert job.wait().state == "succeeded" and Path("out").read_text().split() == heard


def test_a_cancelled_job_has_its_grace_on_every_node_and_leaves_nothing(twins):
    task = f'trap "sleep 0.5; echo saved >> saved; exit" TERM; echo $$ > pid$SLURM_PROCID; {gate("never")}'
    job = submit(
        twins, "-N2", f"echo $0 > path; trap 'wait; echo last words' TERM; srun bash -c '{task}' & wait"
    )
    pids = [pid_in("pid0"), pid_in("pid1")]
    job.cancel().wait()
    assert Path("saved").read_text() == "saved\n" * 2
    assert Path(f"slurm-{job.id}.out").read_text().endswith("last words\n")
    assert not any(map(alive, pids)) and not list(Path().glob(".dibs*"))
    assert not Path(Path("path").read_text()).parent.exists()


def test_a_second_attempt_knows_it_and_appends_if_asked(twins):
    body = "echo ${SLURM_RESTART_COUNT-first}; srun -o step echo a; srun -o cut --open-mode=truncate echo b; "
    body += "[[ $SLURM_RESTART_COUNT ]]"
    assert submit(twins, "--open-mode=append -o out", body, "--retries", "1").wait().state == "succeeded"
    assert [Path(name).read_text() for name in ("out", "step", "cut")] == ["first\n1\n", "a\na\n", "b\n"]


def test_a_script_that_is_killed_gives_the_status_of_its_signal(twins):
    assert submit(twins, "-n1", "kill -KILL $$").wait().exit_code == 137


def test_nodes_that_do_not_share_the_folder_say_so(fleet, monkeypatch):
    root("give a worker a folder of its own")
    Path("apart").mkdir()
    leader = fleet.server()
    fleet.worker("a")
    fleet.worker(
        "b", prefix=("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs apart && exec "$@"', "-")
    )
    monkeypatch.setattr(launcher, "_MEETING_S", 1)
    monkeypatch.setenv("DIBS_HOME", str(leader.home))
    connection = connect(may_start=False)
    batch = submission(script("-N2 -D apart", "touch ran"), (), {}, connection)
    answer = connection.call(requests.submit_workflow(batch.workflow))
    job = leader.client.job(answer["jobs"][""]["id"]).wait()
    assert job.state == "failed" and not list(Path("apart").iterdir())
    assert "apart is not shared with" in leader.dibs("logs", job.id, "--stderr").stdout


def test_a_missing_folder_suggests_a_snapshot(twins):
    job = submit(twins, "--chdir=/no/such/folder").wait()
    assert twins.json("show", job.id)["detail"].endswith("use --snapshot")


@pytest.mark.parametrize(("way", "runs_as"), [("root", "ada"), ("attached", "ada"), ("shared", "svc")])
def test_a_script_runs_in_each_way_that_a_job_can(member, runs_as):
    ada, common = member
    script("-n2 -o %u.out", "srun id -un; scontrol show hostnames a[1-2]", common / "job.sh")
    job = ada.submit("--sbatch", "job.sh")
    ada.dibs("wait", job)
    expected = f"{runs_as}\n{runs_as}\na1\na2\n"
    assert ada.dibs("logs", job).stdout == (common / f"{runs_as}.out").read_text() == expected


def test_a_script_is_told_of_its_workers_python(twins):
    assert submit(twins, "-n1", "$DIBS_PYTHON -EP -c 'import dibs; print(1)'").wait().logs() == "1\n"
