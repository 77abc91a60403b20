import json
import signal
from pathlib import Path

import pytest

from tests.support.live_site import alive, pid_in


def test_submit_prints_the_id_alone_and_show_has_the_promised_fields(shared):
    done = shared.dibs("submit", "--name", "hello", "echo", "--time", "hi")
    assert done.stdout.strip().isdecimal() and done.stderr == ""
    assert shared.dibs("wait", done.stdout.strip()).stdout == ""
    job = shared.json("show", done.stdout.strip())
    assert (job["id"], job["name"], job["state"]) == (done.stdout.strip(), "hello", "succeeded")
    assert (job["reason"], job["exit_code"], job["cached"], job["tasks"]["succeeded"]) == (None, 0, False, 1)
    assert job["submitted_at"] <= job["started_at"] <= job["ended_at"] and job["ended_at"].endswith("Z")
    assert job["user"] and job["worker"] == job["attempts"][0]["worker"]
    assert shared.dibs("logs", job["id"]).stdout == "--time hi\n"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--shell", "exit 42"], 42),
        (["--shell", "kill -TERM $$"], 143),
        (["no-such-command"], 127),
        (["--time", "300ms", "--shell", "trap 'exit 0' TERM; sleep 60 & wait"], 124),
        (["--cpu", "999", "true"], 125),
        (["--no-such-flag", "true"], 125),
    ],
)
def test_run_exits_as_its_command_did(shared, arguments, status):
    assert shared.dibs("run", *arguments, status=None).returncode == status


def test_run_keeps_the_two_streams_apart(shared):
    done = shared.dibs("run", "--shell", "echo out; echo err >&2")
    assert (done.stdout, done.stderr) == ("out\n", "err\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_interrupting_run_cancels_its_job(shared, number):
    script = "echo $$ > pid; while echo line; do sleep 0.02; done"
    running = shared.spawn("run", "--shell", script, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    pid = pid_in("pid")
    running.stdout.readline()
    if number == signal.SIGPIPE:
        running.stdout.close()
    else:
        running.send_signal(number)
    assert running.wait() == 128 + number and not alive(pid)
    assert b"Traceback" not in running.stderr.read()


def test_wait_says_whether_all_succeeded_or_time_ran_out(shared):
    good, bad, slow = shared.submit("true"), shared.submit("false"), shared.submit("sleep", "300")
    assert f"job {bad} (false) failed: exit 1" in shared.dibs("wait", good, bad, status=1).stderr
    shared.dibs("wait", good, "--timeout", "0s")
    shared.dibs("wait", good, slow, "--timeout", "200ms", status=124)
    assert shared.json("show", slow)["state"] == "running"


def test_ls_filters(site):
    bad, held = site.sh("false").wait(), site.sh("true", hold=True, array="1-1200")

    def listed(*arguments):
        return [job["id"] for job in site.json("ls", *arguments)]

    assert listed() == listed("--state", "waiting") == [held.id]
    assert listed("--all") == listed("--all", "--user", bad.info["user"]) == [bad.id, held.id]
    assert listed("--state", "failed") == listed("--all", "--worker", bad.info["worker"]) == [bad.id]
    assert listed("--all", "--user", "nobody") == []
    assert listed(held.id) == [f"{held.id}.{index}" for index in range(1, 1201)]
    header, row = site.dibs("ls").stdout.splitlines()
    assert header.split()[0] == "ID" and row.split()[:2] == [held.id, "true"] and "\x1b" not in row


def test_a_key_gives_the_first_id_again_and_refuses_another_job(shared):
    first = shared.submit("--key", "nightly", "echo", "a")
    again = shared.dibs("submit", "--key", "nightly", "echo", "a", env={"ANOTHER_SHELL": "1"})
    assert again.stdout.strip() == first
    assert f"job {first}" in shared.dibs("submit", "--key", "nightly", "echo", "b", status=2).stderr


def test_after_a_job_that_already_succeeded_runs(shared):
    assert shared.dibs("run", "--after", shared.sh("true").wait().id, "echo", "ran").stdout == "ran\n"


def test_a_dry_run_prints_the_first_commands_and_stores_nothing(shared):
    Path("sheet.csv").write_text("sample,file\n" + "".join(f"s{n},f {n}\n" for n in range(25)))
    before = len(shared.client.jobs(all=True))
    done = shared.dibs("submit", "--dry-run", "--each-row", "sheet.csv", "cp", "{file}", "{smaple}", "{{}}")
    assert done.stdout.splitlines()[:2] == ["cp 'f 0' '{smaple}' '{}'", "cp 'f 1' '{smaple}' '{}'"]
    assert "15 more" in done.stderr and "did you mean 'sample'" in done.stderr
    assert len(shared.client.jobs(all=True)) == before


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("submit", "no command"),
        ("submit --mem 4 true", "no unit"),
        ("submit --time 90 true", "no unit"),
        ("submit --time 0s true", "more than 0"),
        ("submit --cpu 0 true", "more than 0"),
        ("submit --cpu -1 true", "is negative"),
        ("submit --cpu nan true", "not an amount"),
        ("submit --cpu 4..2 true", "backwards"),
        ("submit --cpu 64 true", "the most on one worker is 8 CPUs"),
        ("submit --gpu 1.5 true", "neither whole"),
        ("submit --gpu 0.5 --gpu-mem 1G true", "goes with a whole number of GPUs"),
        ("submit --gpu-mem 1G true", "memory of its GPUs is unknown"),
        ("submit --resource licence true", "NAME=VALUE"),
        ("submit --resource cpu=1 true", "not a named resource"),
        ("submit --array 5-1 true", "backwards"),
        ("submit --array 1-99999999999 true", "10,000,000"),
        ("submit --array 1-3 --each-line /etc/passwd true", "together"),
        ("submit --each-line missing.txt true", "cannot read missing.txt"),
        ("submit --each-line /dev/null true", "no lines"),
        ("submit --each-line /dev/zero true", "larger than"),
        ("submit --retries -1 true", "at least 0"),
        ("submit --after 999999 true", "no job 999999"),
        ("submit --signal USR1@1m true", "no time limit"),
        ("submit --time 1h --signal NOPE@1m true", "no signal"),
        ("submit --cron often true", "not a cron expression"),
        ("submit --cron @daily --timezone Mars/Base true", "unknown time zone"),
        ("submit --name \x1b[2J true", "control character"),
        ("submit --file jobs.ini", "cannot tell the format"),
        ("show one", "not an id"),
        ("show 999999", "no job"),
        ("wait 1 --timeout 5", "no unit"),
        ("ls --state odd", "odd"),
        ("quota set ada --weight 0", "weight"),
        ("server start --policy magic", "default, easy, fifo"),
        ("backup /no/such/folder/x", "cannot write"),
        ("submit --lease 999999 true", "not a lease or booking"),
        ("submit --require name=nowhere true", "no worker 'nowhere'"),
        ("submit --device 7 true", "no GPU '7'"),
        ("lease take --cpu 64", "no worker can run"),
        ("lease take --ttl 0s", "at least 1s"),
        ("lease renew 999999", "no lease"),
        ("book add --at 14:00", "--for or --until"),
        ("book add --at 2001-01-01 --for 1h", "in the past"),
        ("book add --at +2h --until +1h", "end before it starts"),
        ("book add --for 0s", "no length"),
        ("book add --at 03/04 --for 1h", "ambiguous"),
        ("book add --at 2099-02-30 --for 1h", "does not exist"),
        ("book add --at 9999-01-01 --for 1h", "100 years"),
        ("book add --cron @daily --for 2d", "still be open"),
        ("book add --cron @hourly --for 1m", "--repeat-until"),
        ("book add --downtime nowhere --for 2h", "no worker 'nowhere'"),
        ("sumbit", "did you mean 'submit'"),
        ("squeue", "use dibs ls"),
        ("submit --max-time 1h true", "did you mean --time?"),
        ("token create", "Choose from: user, admin, worker, peer"),
    ],
)
def test_bad_input_names_its_cause_exits_2_and_stores_nothing(shared, line, words):
    done = shared.dibs(*line.split(), status=2)
    assert words in done.stderr and done.stdout == "" and "\x1b" not in done.stderr
    assert shared.client.jobs() == []


def test_an_update_needs_something_to_change(shared):
    job = shared.sh("true", hold=True)
    assert "nothing to change" in shared.dibs("update", job.id, status=2).stderr


def test_escapes_in_a_command_or_item_never_reach_the_terminal(shared):
    evil = "\x1b]0;owned\x07\u202e"
    job = shared.client.submit([evil, "{}"], each_line=[evil]).wait()
    for arguments in (
        ["ls", "--all"],
        ["ls", job.id],
        ["show", job.id],
        ["show", f"{job.id}.1"],
        ["wait", job.id],
    ):
        done = shared.dibs(*arguments, status=None)
        assert not set("\x1b\x07\u202e") & set(done.stdout + done.stderr)
    assert json.loads(shared.dibs("show", f"{job.id}.1", "--json").stdout)["item"] == evil


def test_submit_loads_nothing_heavy(shared):
    loaded = shared.dibs("submit", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in loaded.splitlines()}
    assert "click" in modules and not modules & {"rich", "httpx", "numpy", "msgspec", "litestar", "asyncio"}


@pytest.mark.soak
def test_a_start_names_the_flags_that_it_leaves_out(cold):
    cold.start("--cpu", "2", "--label", "rack=b", "--no-worker").dibs("server", "stop")
    said = cold.dibs("server", "start", "--no-worker").stderr
    assert "leaves out flags of the last: --cpu 2 --label rack=b\n" in said
