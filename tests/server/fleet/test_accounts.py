"""The three ways in which a job runs, with real accounts."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.fleet import Fleet, worker_pid
from tests.support.live_site import alive, gate, kill, pid_in, until
from tests.support.namespaces import Accounts
from tests.support.nvml import FakeNvml
from tests.support.pauses import is_stopped, pause_and_resume
from tests.support.requirements import program


@pytest.fixture
def lab():
    accounts = Accounts()
    fleet = Fleet(accounts.folder)
    fleet.common, fleet.namespace = accounts.common, accounts.namespace

    def account(name, logs_in=True):
        site = fleet.home(f"{name}/state", accounts.prefix(name))
        if logs_in:
            site.dibs("login", fleet.token("user", name))
        return site

    fleet.account = account
    try:
        fleet.server()
        yield fleet
    finally:
        fleet.close()
        accounts.close()


def sh(person, script, *options, status=0):
    return person.dibs("run", *options, "--shell", script, status=status)


def test_a_root_worker_runs_each_job_under_its_submitters_account(lab):
    lab.worker("w", site=lab.account("root", logs_in=False))
    ada, bob = lab.account("ada"), lab.account("bob")
    script = "id -un; id -Gn; grep -E '^(Uid|CapEff)' /proc/self/status; "
    script += "echo $HOME > /dev/stderr; echo mine > ~/file"
    done = sh(ada, script)
    assert done.stdout.split() == ["ada", "ada", "lab", "Uid:", *["61001"] * 4, "CapEff:", "0" * 16]
    assert done.stderr == f"{lab.folder}/ada\n"
    assert "Permission denied" in sh(bob, "cat", "--stdin", lab.folder / "ada/file", status=125).stderr
    assert "Permission denied" in sh(bob, "ls", "--cwd", lab.folder / "ada", status=125).stderr
    assert "not permitted" in sh(bob, "kill $PPID", status=1).stderr
    script = "touch $DIBS_WORKSPACE/file && stat -c %U%a $DIBS_WORKSPACE $(tty)"
    assert ada.dibs("shell", "sh", "-c", script, input="").stdout.split()[0] == "ada700"
    for name, words in (("root", "not an admin"), ("eve", "no account eve")):
        assert words in sh(lab.person(name), "id", "--cwd", "/", status=125).stderr
    assert sh(lab.leader, "id -un", "--cwd", "/").stdout == "root\n"


@pytest.mark.soak
def test_an_attached_users_job_is_measured_though_its_worker_cannot_read_its_memory(lab):
    nvml = FakeNvml(lab.folder / "nvml", 1)
    svc, ada = lab.account("svc"), lab.account("ada")
    svc.env |= nvml.env | {"CUDA_VISIBLE_DEVICES": "0"}
    lab.worker("w", site=svc)
    ada.dibs("worker", "attach")
    job = ada.submit("--gpu", "0.5", "--shell", "echo $$ > pid; while :; do :; done")
    nvml.cards[0].set(utilisation=0.9).use(pid_in(lab.common / "pid"), 1 << 30, utilisation=0.5)
    gpus = [{"id": "0", "utilisation": 0.5, "mem": 1 << 30}]
    until(lambda: (one := ada.json("stats", job)[0])["gpus"] == gpus and one["cpu"] and one["mem"])
    ada.dibs("cancel", "--force", job)


def test_a_plain_worker_takes_only_its_owners_jobs_until_others_attach(lab):
    svc, ada, bob = lab.account("svc"), lab.account("ada"), lab.account("bob")
    lab.worker("w", site=svc)
    assert sh(svc, "id -un").stdout == "svc\n"
    waiting = ada.dibs("submit", "--shell", f"id -un; echo $$ > pid; {gate('go')}; touch ~/file; echo done")
    assert "dibs worker attach" in waiting.stderr
    others = bob.submit("true")
    ada.dibs("worker", "attach")
    pid_in(lab.common / "pid")
    own = svc.submit("true")
    kill(worker_pid(svc))
    svc.dibs("worker", "start")
    assert svc.json("show", own)["state"] == "queued"
    (lab.common / "go").touch()
    assert ada.dibs("logs", "-f", waiting.stdout.strip()).stdout == "ada\ndone\n"
    assert (lab.folder / "ada/file").exists() and bob.json("show", others)["state"] == "queued"

    job = ada.submit("--lost-retries", "0", "--shell", "echo $PPID > keeper; echo $$ > child; exec sleep 300")
    child = pid_in(lab.common / "child")
    kill(pid_in(lab.common / "keeper"))
    ada.dibs("wait", job, status=1)
    assert ada.json("show", job)["reason"] == "lost" and not alive(child)
    assert str(ada.home) in ada.dibs("shell", "sh", "-c", "ls -d $DIBS_WORKSPACE", input="").stdout
    ada.dibs("worker", "detach")
    until(lambda: lab.leader.client.workers()[0]["users"] == ["svc"])


def test_a_link_planted_among_an_attached_users_logs_is_not_followed(lab):
    svc, ada = lab.account("svc"), lab.account("ada")
    lab.worker("w", site=svc)
    ada.dibs("worker", "attach")
    job = ada.submit("--shell", "echo; sleep 300")
    log = svc.home / f"joined/people/ada/{job}/0.1.stdout"
    until(log.exists)
    log.unlink()
    log.symlink_to(svc.home / "joined/worker.json")
    assert ada.dibs("logs", job).stdout in ("", "\n")  # The server may have copied the real log already.


def test_a_shared_worker_runs_others_jobs_inside_walls(lab):
    program("bwrap")
    svc, ada = lab.account("svc", logs_in=False), lab.account("ada")
    lab.worker("w", "--shared", site=svc)
    (lab.folder / "svc/secret").write_text("secret")
    (lab.common / "input").write_text("given\n")
    done = sh(
        ada,
        f"id -un; ls -A {lab.folder}/svc; ls -d /proc/[0-9]* | wc -l; cat; echo $A",
        "--stdin",
        "input",
        "--env",
        "A=b",
    )
    name, processes, *rest = done.stdout.split()
    assert (name, rest) == ("svc", ["given", "b"]) and int(processes) < 6
    assert sh(ada, "cat", "--stdin", lab.folder / "svc/secret", status=2).stdout == ""
    assert "hidden" in sh(ada, "ls", "--cwd", svc.home, status=125).stderr
    assert "ok" in ada.dibs("shell", "sh", "-c", "touch $DIBS_WORKSPACE/file && echo ok", input="").stdout
    job = ada.submit("--shell", f"trap 'echo term; exit' TERM; touch up; {gate('never')}")
    until((lab.common / "up").exists)
    ada.dibs("cancel", job)
    assert ada.dibs("logs", "-f", job).stdout == "term\n"


def test_sharing_without_bubblewrap_must_be_asked_for(lab):
    svc, ada = lab.account("svc", logs_in=False), lab.account("ada")
    svc.prefix = (*svc.prefix, "PATH=/nowhere")
    assert (
        "--no-isolation" in svc.dibs("worker", "start", "--join", lab.invitation, "--shared", status=2).stderr
    )
    lab.worker("w", "--shared", "--no-isolation", site=svc)
    assert sh(ada, f"id -un; ls {lab.folder}/svc").stdout == "svc\nstate\n"


def test_a_shared_worker_that_is_root_runs_others_jobs_as_nobody(lab):
    lab.worker("w", "--shared", site=lab.account("root", logs_in=False))
    assert sh(lab.person("eve"), "id -un", "--cwd", "/").stdout == "nobody\n"


def test_a_shared_job_cannot_reach_other_terminals_or_uncover_the_workers_home(lab):
    ada, svc = lab.account("ada"), lab.account("svc", logs_in=False)
    subprocess.run([*svc.prefix, "mkdir", "scratch"], check=True)
    lab.worker("w", "--shared", cpu=2, site=lab.home("common/scratch/state", svc.prefix))
    ada.spawn("shell", "sh", "-c", "touch open; sleep 300", stdin=subprocess.PIPE)
    until((lab.common / "open").exists)
    assert sh(ada, "ls /dev/pts").stdout == "ptmx\n"
    assert "busy" in sh(ada, "mv scratch moved", status=1).stderr
    assert "no worker" in ada.dibs("worker", "attach", status=2).stderr


@pytest.mark.soak
def test_a_shell_tries_another_worker_when_one_declines(lab):
    lab.worker("small", site=lab.account("svc", logs_in=False), token=lab.token("worker", "ada"))
    lab.worker("large", cpu=2, site=lab.account("root", logs_in=False))
    ada = lab.account("ada")
    ada.prefix = (*ada.prefix, "env", "-C", str(lab.folder / "ada"))
    assert "large" in ada.dibs("shell", "sh", "-c", "echo $DIBS_WORKER", input="").stdout


@pytest.mark.parametrize("way", ["root", "attached", "shared"])
def test_files_reach_a_job_and_come_back_whoever_it_runs_as(lab, way):
    account = lab.account("root" if way == "root" else "svc", logs_in=False)
    lab.worker("w", *["--shared"] * (way == "shared"), site=account)
    ada = lab.account("ada")
    if way == "attached":
        ada.dibs("worker", "attach")
    ada.prefix = (*ada.prefix, "env", "-C", str(lab.folder / "ada"))
    subprocess.run([*ada.prefix, "sh", "-c", "umask 077; mkdir in; echo given > in/file"], check=True)
    script = "umask 077; mkdir out; cat in/file ready > out/file; echo more >> in/file"
    sh(ada, script, "--input", "in", "--prepare", "id -un > ready", "--output", "out")
    assert (lab.folder / "ada/out/file").read_text().split() == ["given", "svc" if way == "shared" else "ada"]
    secret = account.home / "joined/worker.json"
    swap = f"here=$PWD; cd ..; mv $here gone; ln -s {secret.parent} $here; true"
    for script, name in ((f"ln -s {secret} stolen", "stolen"), (swap, secret.name)):
        sh(ada, script, "--input", "in", "--output", name, status=125)
        assert not (lab.folder / "ada" / name).exists()


@pytest.mark.soak
@pytest.mark.parametrize("way", ["root", "sandbox", "attached"])
def test_input_reaches_a_job_and_its_log_file_has_only_the_jobs_rights(lab, way):
    svc, ada = lab.account("svc", logs_in=way == "attached"), lab.account("ada")
    runner = lab.account("root", logs_in=False) if way == "root" else svc
    lab.worker("w", *["--shared"] * (way == "sandbox"), site=runner)
    if way == "attached":
        ada.dibs("worker", "attach")
    script = "cat /dev/stdin; sleep 0.1; echo done >&2"
    ada.dibs("run", "--stdin", "-", "--log-file", "logs/{job}", "--shell", script, input="piped\n")
    log = lab.common / "logs/1"
    assert log.read_text() == ada.dibs("logs", 1, "--all", "--tail", 2).stdout == "piped\ndone\n"
    assert (log.stat().st_uid == 61001) == (way != "sandbox")
    (secret := lab.folder / "svc/secret").write_text("secret")
    secret.chmod(0o666)
    (lab.common / "link").symlink_to(secret)
    assert "cannot write the log file" in sh(ada, "echo x", "--log-file", "link", status=125).stderr
    assert secret.read_text() == "secret"


@pytest.mark.soak
@pytest.mark.parametrize("account", ["root", "svc"])
def test_a_job_under_its_submitters_account_is_paused(lab, account):
    lab.worker("w", site=lab.account(account, logs_in=False))
    ada = lab.account("ada")
    if account != "root":
        ada.dibs("worker", "attach")
    job = ada.submit("--shell", "echo $$ > pid; sleep 300")
    pause_and_resume(ada, job, pid_in(lab.common / "pid"))


@pytest.mark.soak
def test_a_job_with_a_process_that_its_worker_may_not_signal_runs_on(lab):
    (ada := lab.account("ada", logs_in=False)).start("--cpu", "1")
    (setuid := Path(shutil.copy(program("setpriv"), lab.common / "as-root"))).chmod(0o4755)
    job = ada.submit(
        "--shell", f"{setuid} --reuid 0 sh -c 'echo $$ > root; exec sleep 300' & echo $$ > pid; wait"
    )
    pids = [pid_in(lab.common / name) for name in ("root", "pid")]
    assert "is another account's" in ada.dibs("pause", job, status=2).stderr
    assert not any(map(is_stopped, pids))
