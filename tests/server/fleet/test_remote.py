"""What works on one machine works on a worker that has joined."""

import os
import platform
import sys
from pathlib import Path

from tests.support.live_site import alive, gate, pid_in, until
from tests.support.terminal import Terminal


def test_output_is_followed_as_it_is_written(lab):
    run = lab.leader.spawn("run", "--shell", f"echo first; {gate('go')}; echo err >&2; echo last; exit 4")
    assert run.stdout.readline() == b"first\n"
    Path("go").touch()
    assert (run.communicate(), run.returncode) == ((b"last\n", b"err\n"), 4)


def test_large_output_and_a_large_command_cross_whole(lab):
    words = [f"{number:099}" for number in range(12_000)]
    job = lab.leader.client.submit(["printf", "%s\\n", *words]).wait()
    assert job.logs().split() == words


def test_cancel_ends_the_processes(lab):
    job = lab.leader.sh("echo $$ > pid; exec sleep 300")
    pid = pid_in("pid")
    assert job.cancel().wait().state == "cancelled" and not alive(pid)


def test_the_worker_supplies_its_own_home_and_adds_its_path(lab):
    env = {"HOME": "/nowhere", "TMPDIR": "/nowhere", "USER": "someone", "PATH": "/mine", "KEPT": "yes"}
    script = 'echo "$HOME $TMPDIR $USER $KEPT"; echo $PATH'
    first, path = lab.leader.dibs(
        "run", "--require", "name=a", "--shell", script, env=env
    ).stdout.splitlines()
    assert first.split()[:2] == [os.environ["HOME"], str(lab.folder)] and "someone" not in first
    assert first.endswith("yes") and path.startswith("/mine:") and "/usr/bin" in path
    assert lab.leader.dibs("run", "--env", "HOME=/chosen", "--shell", "echo $HOME").stdout == "/chosen\n"


def test_a_folder_that_no_worker_has_fails_once_all_have_declined(lab):
    job = lab.leader.client.submit(["true"], cwd="/no/such/folder").wait()
    assert (
        job.reason == "spawn" and "/no/such/folder" in job.info["detail"] and len(job.info["attempts"]) == 1
    )


def test_a_lease_has_its_workspace_on_its_worker(lab):
    with lab.leader.client.lease(require="zone=west") as lease:
        lease.submit("echo kept > $DIBS_WORKSPACE/file", shell=True).wait()
    workspace = Path(lease.info["workspace"])
    assert workspace.is_relative_to(lab.b.home) and (workspace / "file").read_text() == "kept\n"


def test_a_booking_opens_on_its_worker(lab):
    booking = lab.leader.json("book", "add", "--gpu", "1", "--at", "+1s", "--for", "1m")
    done = lab.leader.dibs("run", "--booking", booking["id"], "--gpu", "1", "--shell", "echo $DIBS_WORKER")
    lab.leader.dibs("book", "cancel", booking["id"])
    assert done.stdout == "b\n"


def test_a_shell_reaches_the_worker_from_another_machine(lab):
    laptop = lab.home("laptop", DIBS_TOKEN=lab.token("admin"))
    terminal = Terminal(laptop)
    try:
        terminal.type("SHELL=/bin/sh dibs shell --require name=b; echo status $?")
        terminal.expect("lease")
        terminal.type("echo on $DIBS_WORKER; stty size; exit 7")
        for text in ("on b", "40 120", "status 7"):
            terminal.expect(text)
    finally:
        terminal.close()
    piped = laptop.dibs("shell", "sh", input="echo got$DIBS_CPU\nexit 3\n", status=3)
    assert "got1" in piped.stdout


def test_labels_are_detected_declared_and_matched(lab):
    labels = {one["name"]: one["labels"] for one in lab.leader.json("worker", "ls")}
    assert labels["b"].pop("container", "podman") in ("podman", "docker")
    assert labels["b"] == {
        "name": "b",
        "zone": "west",
        "arch": platform.machine(),
        "os": "linux",
        "gpu_mem": "80GiB",
    }
    for option, worker in ((("--require", "gpu_mem>=40GiB"), "b"), (("--prefer", "zone=east"), "a")):
        assert lab.leader.dibs("run", *option, "--shell", "echo $DIBS_WORKER").stdout == f"{worker}\n"
    assert (
        "did you mean 'zone'" in lab.leader.dibs("submit", "--require", "zoen=east", "true", status=2).stderr
    )
    assert "not a condition" in lab.leader.dibs("submit", "--require", "zone>east", "true", status=2).stderr


def test_each_worker_runs_once_on_each_and_leaves_braces_alone(lab):
    done = lab.leader.dibs("run", "--each-worker", "--shell", "echo $DIBS_WORKER {}")
    assert done.stdout == "a {}\nb {}\n"


def test_nodes_meet_at_the_address_that_they_are_given_and_retry_as_one(lab):
    Path("meet.py").write_text("""
import os, socket, sys, time
address = os.environ["PET_MASTER_ADDR"], int(os.environ["PET_MASTER_PORT"])
if os.environ["PET_NODE_RANK"] == "0":
    print(socket.create_server(address).accept()[0].recv(99).decode(), flush=True)
    time.sleep(300 if os.environ["DIBS_ATTEMPT"] == "1" else 0)
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.02)
    peer.send(f"{os.environ['RANK']} of {os.environ['PET_NNODES']}".encode())
    sys.exit(os.environ["DIBS_ATTEMPT"] == "1")
""")
    job = lab.leader.client.submit([sys.executable, "meet.py"], nodes=2, retries=1).wait()
    assert (job.state, job.logs()) == ("succeeded", "1 of 2\n")
    assert [attempt["reason"] for attempt in job.info["attempts"]] == ["sibling", None, "exit", None]


def test_a_licence_is_shared_by_the_whole_site(lab):
    job = lab.leader.sh(gate("go"), array="1-2", resource={"licence": 1})
    assert job.info["tasks"]["running"] == 1
    assert lab.leader.json("server", "status")["site_resources_free"] == {"licence": 0}
    refusal = lab.leader.dibs("book", "add", "--resource", "licence=1", "--for", "1h", status=1).stderr
    assert f"the capacity is held by job {job.id}" in refusal
    Path("go").touch()
    assert job.wait().state == "succeeded"


def test_prune_deletes_the_logs_on_the_worker_too(lab):
    job = lab.leader.sh(f"echo hi; {gate('go')}", require="name=a")
    folders = [lab.a.home / "joined" / "logs" / job.id, lab.leader.home / "copies" / job.id]
    until(lambda: all(folder.exists() for folder in folders))
    (folders[0] / "0.9.stdout").write_text("the server has no copy of this")
    Path("go").touch()
    job.wait()
    lab.leader.dibs("prune")
    assert not any(folder.exists() for folder in folders)


def test_a_drained_worker_keeps_its_job_and_takes_no_more(lab):
    old = lab.leader.sh(gate("go"), require="name=a")
    lab.leader.dibs("worker", "drain", "a")
    new = lab.leader.sh("true", require="name=a")
    assert (lab.states()["a"], new.state, old.refresh().state) == ("draining", "queued", "running")
    lab.leader.dibs("worker", "undrain", "a")
    assert new.wait().state == "succeeded"


def test_the_token_is_not_forwarded_to_a_job(lab):
    admins, outer_jobs = lab.token("admin"), lab.token("user", "outer")
    printed = lab.home("laptop", DIBS_TOKEN=admins, DIBS_JOB_TOKEN=outer_jobs).dibs("run", "env").stdout
    ((name, own),) = (line.split("=") for line in printed.splitlines() if "dibs1_" in line)
    assert name == "DIBS_JOB_TOKEN" and own not in (admins, outer_jobs)
    assert "this token was for attempt 1 of job" in lab.https(own).get("/v1/jobs").text


def test_a_shell_ends_with_its_input_and_makes_do_without_the_clients_own(lab):
    assert "hi42" in lab.leader.dibs("shell", input="echo hi$((6 * 7))\n", env={"SHELL": "/no/zsh"}).stdout


def test_one_node_gets_the_variables_too_and_a_failed_rank_is_named(lab):
    assert lab.leader.dibs("run", "--nodes", "1", "--shell", "echo $PET_NNODES $RANK").stdout == "1 0\n"
    assert (
        "exit 7: rank 1"
        in lab.leader.dibs("run", "--nodes", "2", "--shell", "exit $((RANK * 7))", status=7).stderr
    )
    shown = lab.leader.dibs("show", lab.leader.client.jobs(all=True)[-1].id).stderr
    assert ".1 --stderr shows the rank that failed first" in shown


def test_ranks_get_what_accelerate_and_torchruns_rendezvous_need(lab, shared):
    script = "echo ${LOCAL_RANK-none} ${PET_RDZV_CONF-none} $PET_LOCAL_ADDR"
    assert lab.leader.sh(script, nodes=2).wait().logs() == "0 is_host=1 127.0.0.1\n0 none 127.0.0.1\n"
    assert [shared.sh(script, nodes=1, gpu=gpus).wait().logs().split()[0] for gpus in (1, 2)] == ["0", "none"]


def test_a_drained_worker_that_is_stopped_is_no_failure_and_keeps_its_reason(lab):
    leader, spare = lab.leader, lab.worker("spare")
    leader.dibs("worker", "drain", "spare", "--reason", "a new disk")
    spare.dibs("worker", "stop")
    until(lambda: not leader.client.workers()[-1]["online"])
    worker = leader.client.workers()[-1]
    assert (
        worker["state"] == "drained"
        and worker["status"] == f"stopped; drained by {worker['drained_by']}: a new disk"
    )
    with leader.http() as http:
        assert 'dibs_workers{state="offline"} 0.0' in http.get("/metrics").text
    assert (
        f"the worker spare is out of service: {worker['status']}" in leader.dibs("doctor", status=None).stdout
    )
    leader.dibs("worker", "remove", "spare")
    actions = [one["action"] for one in leader.json("events", "spare")]
    assert actions == ["worker.join", "worker.drain", "worker.remove"]


def test_removing_a_worker_answers_once_all_its_bookings_have_moved(lab):
    leader = lab.leader
    lab.worker("old", "--label", "rack=b")
    leader.dibs(
        "book", "add", "--cron", "0 3 * * *", "--for", "1h", "--repeat-until", "+60d", "--require", "rack=b"
    )
    lab.worker("new", "--label", "rack=b")
    leader.dibs("worker", "remove", "old")
    bookings = leader.json("book", "ls")
    assert len(bookings) >= 59 and {one["workers"][0] for one in bookings} == {"new"}
    assert "old" not in lab.states()
