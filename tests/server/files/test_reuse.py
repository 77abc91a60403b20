import os
from hashlib import sha256
from pathlib import Path

import pytest

from tests.support.live_site import gate, kill, until


def counted(script):
    return f"echo $DIBS_JOB_ID >> {os.getcwd()}/ledger; {script}"


def runs():
    return len(Path("ledger").read_text().split())


@pytest.mark.soak
def test_a_hundred_identical_submissions_run_once_and_a_restart_forgets_nothing(site):
    script = counted(f"{gate(os.path.abspath('go'))}; echo said; echo made > out")
    jobs = [site.sh(script, cache=True, output="out") for _ in range(100)]
    until(Path("ledger").exists)
    assert jobs[0].cancel().state == "cancelled"
    kill(site.server_pid, site.worker_pid)
    site.start("--cpu", "2")
    following = site.spawn("logs", "-f", jobs[50].id)
    Path("go").touch()
    assert {job.state for job in site.client.wait(jobs[1:])} == {"succeeded"}
    assert (following.communicate()[0], jobs[99].logs(), jobs[99].info["cached"]) == (
        b"said\n",
        "said\n",
        True,
    )
    site.dibs("server", "stop")
    again = site.dibs("run", "--cache", "--output", "out", "--shell", script)
    assert (again.stdout, Path("out").read_text(), runs()) == ("said\n", "made\n", 1)


def test_what_the_identity_has_and_what_it_leaves_out(shared, monkeypatch):
    Path("in").write_text("one")

    def cached(script=counted("touch out; echo ${AMBIENT-unset}"), **options):  # noqa: B008
        job = shared.sh(script, **{"cache": True, "input": "in", **options}).wait()
        assert job.logs().endswith("unset\n")
        return job.info["cached"]

    monkeypatch.setenv("AMBIENT", "set")
    assert (cached(), cached(), cached(cpu=2, time="1h", name="other", priority=-1)) == (False, True, True)
    for other in (
        {"env": {"A": "1"}},
        {"prepare": "true"},
        {"output": "out"},
        {"require": "os"},
        {"stdin": "in"},
        {"array": "1"},
    ):
        assert (cached(**other), cached(**other)) == (False, True), other
    Path("in").write_text("two")
    assert not cached()
    Path("in").chmod(0o755)
    assert not cached()


def test_a_failure_is_never_reused(shared):
    assert [shared.sh(counted("false"), cache=True).wait().state for _ in range(2)] == ["failed"] * 2
    assert runs() == 2


def test_a_pipeline_redoes_only_what_depends_on_a_changed_input(shared):
    Path("jobs.toml").write_text(f"""
[defaults]
cache = true
shell = true
[steps.left]
input = "a"
output = "left"
command = "echo left >> {os.getcwd()}/ledger; tr a-z A-Z < a > left"
[steps.right]
input = "b"
output = "right"
command = "echo right >> {os.getcwd()}/ledger; tr a-z A-Z < b > right"
[steps.join]
after = ["left", "right"]
input = "left"
output = "both"
command = "echo join >> {os.getcwd()}/ledger; cat left right > both"
""")

    def run(a, b):
        Path("ledger").write_text("")
        Path("a").write_text(a)
        Path("b").write_text(b)
        (path,) = shared.client.submit_file("jobs.toml")["join"].wait().fetch()
        return Path(path).read_text(), sorted(Path("ledger").read_text().split())

    assert run("x", "y") == ("XY", ["join", "left", "right"])
    assert run("x", "y") == ("XY", [])
    assert run("x", "z") == ("XZ", ["join", "right"])
    assert run("X", "z") == ("XZ", ["left"])


def test_outputs_are_passed_task_by_task_and_all_together(shared):
    Path("in").touch()
    made = shared.sh("echo {} > out{}", array="1-2", input="in", output="out{}")
    each = shared.sh("ls", array="1-2", after_each=made, input="out{}")
    whole = shared.sh("ls", after=made, input="out1")
    assert (each.wait().logs(), whole.wait().logs()) == ("out1\nout2\n",) * 2


def test_reuse_stays_within_one_user_unless_the_site_shares_it(fleet):
    server = fleet.server(worker=True)
    people = [fleet.person(name, "admin") for name in ("ada", "bob")]
    for flags, cached in (((), [False, False]), (("--share-cache",), [False, True])):
        server.dibs("server", "stop")
        fleet.server(*flags, "--shared", "--no-isolation", site=server, worker=True)
        jobs = [person.sh("echo x > out", cache=True, output="out").wait() for person in people]
        assert [job.info["cached"] for job in jobs] == cached and jobs[1].fetch()


def test_a_retry_changes_neither_what_a_reader_was_passed_nor_the_logs_of_a_shared_failure(shared):
    here = os.getcwd()
    Path("word").write_text("bad")
    script = f"{gate(f'{here}/go')}; cp {here}/word out; cat out; grep -q good out"
    first, second = (shared.sh(script, cache=True, output="out") for _ in range(2))
    Path("go").touch()
    assert second.wait().logs() == "bad"
    retried = f"cat out; test -e {here}/failed || {{ touch {here}/failed; {gate(f'{here}/again')}; false; }}"
    reader = shared.sh(retried, cache=True, after_any=first, retries=1)
    until(Path("failed").exists)
    Path("word").write_text("good")
    shared.dibs("retry", first.id)
    shared.dibs("wait", first.id)
    Path("again").touch()
    assert (reader.wait().state, reader.logs()) == ("succeeded", "bad")
    assert (second.refresh().state, second.logs(), len(second.info["attempts"])) == ("failed", "bad", 1)


def test_a_damaged_output_is_made_again(shared):
    def run():
        return shared.sh(counted("echo precious > out"), cache=True, output="out").wait()

    run()
    digest = sha256(b"precious\n").hexdigest()
    (stored := shared.home / "files" / digest[:2] / digest).chmod(0o600)
    stored.write_text("damaged!\n")
    assert (Path(run().fetch()[0]).read_text(), runs()) == ("precious\n", 2)
