"""Execute and WaitExecution on a real site, through a plain gRPC client."""

import os
import uuid
from functools import partial
from pathlib import Path

import pytest

from dibs.model import limits
from dibs.server.remote_execution.protocol import google_messages as google
from dibs.server.remote_execution.protocol import messages as m
from dibs.server.remote_execution.protocol import methods
from tests.support.actions import (
    Link,
    await_running,
    folder_message,
    response_of,
    run,
    start,
    tree_content,
    upload_action,
)
from tests.support.live_site import LiveSite, gate, kill, until
from tests.support.remote_execution import BuildClient, blob_name, digest_of, missing_in, refusal

FLAGS = "--remote-execution", "127.0.0.1:0", "--cpu", "2", "--label", "pool=fast", "--resource", "licence=1"
HALF_A_SECOND = google.Duration(nanos=500_000_000)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = LiveSite(tmp_path_factory.mktemp("actions") / "home")
    yield site.start(*FLAGS)
    site.close()


@pytest.fixture(scope="module")
def client(site):
    return BuildClient.of(site)


def gated(client, **options):
    """An action that runs until the test makes the file `go`, and counts its runs in the file `runs`."""
    script = f"echo run >>{Path.cwd()}/runs; {gate(Path.cwd() / 'go')}; echo done >out; echo said"
    return upload_action(client, script, output_paths=["out"], **options)


def runs():
    return len(Path("runs").read_text().split())


def test_an_action_gets_its_inputs_and_nothing_but_its_own_environment(site, client):
    tool = """#!/bin/sh
        cat ../data/* link; ls -d ../empty deep/er; echo changed >../data/a; echo "$1" >deep/er/out"""
    inputs = {"work": {"tool": tool, "link": Link("../data/a")}, "data": {"a": "a", "é": ""}, "empty": {}}
    options = {"inputs": inputs, "working_directory": "work", "output_paths": ["deep/er/out", "absent"]}
    for word in ("one {}", "two"):  # The first run's change to its input must not reach the second.
        result = run(client, ["./tool", word], **options).result
        assert client.read(result.stdout_digest) == b"aa../empty\ndeep/er\n"
        assert [(one.path, client.read(one.digest)) for one in result.output_files] == [
            ("deep/er/out", f"{word}\n".encode())
        ]
    result = run(client, ["env"], env={"A": "b c", "DIBS_TOKEN": "mine"}).result
    lines = client.read(result.stdout_digest).decode().splitlines()
    assert [line for line in lines if not line.startswith("DIBS_KEEPER=")] == ["A=b c", "DIBS_TOKEN=mine"]
    metadata = result.execution_metadata
    assert metadata.worker == site.client.workers()[0]["name"]
    steps = "queued", "input_fetch_start", "execution_start", "execution_completed", "worker_completed"
    times = [(time.seconds, time.nanos) for time in (getattr(metadata, f"{one}_timestamp") for one in steps)]
    assert times == sorted(times) and times[0][0] > 1.7e9


def test_outputs_keep_their_folders_links_and_executable_bits(client):
    script = """mkdir -p d/empty d/x/same d/y/same; echo 1 >d/x/same/f; echo 1 >d/y/same/f; : >d/x.txt
        ln -s ../../nowhere d/dangling; ln -s d to-folder; ln -s /etc/passwd ignored
        echo >tool; chmod +x tool"""
    same = {"same": {"f": "1\n"}}
    expected = {"empty": {}, "x": same, "y": same, "x.txt": "", "dangling": Link("../../nowhere")}
    result = run(client, script, output_paths=["d", "to-folder", "tool"], output_directory_format=2).result
    assert [(one.path, one.is_executable) for one in result.output_files] == [("tool", True)]
    assert [(one.path, one.target) for one in result.output_symlinks] == [("to-folder", "d")]
    (folder,) = result.output_directories
    assert tree_content(client, folder.tree_digest) == expected
    assert (
        client.read(folder.root_directory_digest) == folder_message(expected, digest_of).SerializeToString()
    )

    result = run(client, script, output_files=["tool"], output_directories=["d/empty", "to-folder"]).result
    assert [one.path for one in result.output_directory_symlinks] == ["to-folder"]
    assert tree_content(client, result.output_directories[0].tree_digest) == {}
    (whole,) = run(
        client, "echo >new", inputs={"old": "1"}, output_directories=[""]
    ).result.output_directories
    assert (whole.path, tree_content(client, whole.tree_digest)) == ("", {"new": "\n", "old": "1"})


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("mkdir out", "is a folder, and was to be a file"),
        ("ln -s /etc/passwd out", "absolute path"),
        ("mkfifo out", "not a file, a folder or a link"),
    ],
)
def test_an_output_that_cannot_be_returned_is_an_error_and_is_not_cached(client, script, cause):
    digest = upload_action(client, script, output_files=["out"])
    assert cause in response_of(start(client, digest), "FAILED_PRECONDITION").status.message
    assert client.result(digest) is None


def test_only_a_success_is_cached_and_only_if_the_action_allows_it(site, client):
    digest = upload_action(
        client, script := f"echo >>{Path.cwd()}/runs run; echo out >out", output_paths=["out"]
    )
    first, second = (response_of(start(client, digest)) for _ in range(2))
    assert (first.cached_result, second.cached_result, second.result, runs()) == (
        False,
        True,
        first.result,
        1,
    )
    assert not response_of(start(client, digest, skip_cache_lookup=True)).cached_result and runs() == 2
    response_of(start(client, uncached := upload_action(client, script, action={"do_not_cache": True})))
    failing = upload_action(client, "echo partly >out; echo why >&2; exit 3", output_paths=["out"])
    result = response_of(start(client, failing)).result
    assert (result.exit_code, client.read(result.stderr_digest)) == (3, b"why\n")
    assert client.read(result.output_files[0].digest) == b"partly\n"
    assert client.result(uncached) is client.result(failing) is None
    assert not list(site.home.glob("work/*/*"))
    response = run(client, ["no-such-tool"])
    assert response.result.exit_code == 127 and "command not found: no-such-tool" in response.message


def test_a_timeout_returns_the_output_so_far(client):
    script = "trap 'exit 0' TERM; echo begun | tee out; sleep 60 & wait"
    digest = upload_action(client, script, output_paths=["out"], action={"timeout": HALF_A_SECOND})
    result = response_of(start(client, digest), "DEADLINE_EXCEEDED").result
    assert client.read(result.stdout_digest) == client.read(result.output_files[0].digest) == b"begun\n"
    assert result.exit_code and client.result(digest) is None


def test_missing_blobs_are_named_and_the_action_runs_once_they_are_there(site, client):
    content, folder = (
        os.urandom(8).hex(),
        m.Directory(symlinks=[m.SymlinkNode(name="l", target=str(uuid.uuid4()))]),
    )
    file, below = digest_of(content.encode()), digest_of(folder.SerializeToString())
    root = m.Directory(
        files=[m.FileNode(name="f", digest=file)], directories=[m.DirectoryNode(name="d", digest=below)]
    )

    def lacking(digest):
        return missing_in(refusal("FAILED_PRECONDITION", lambda: list(start(client, digest))))

    assert lacking(file) == [blob_name(file)]
    digest = upload_action(client, "cat f", inputs=client.put(root))
    assert lacking(digest) == [blob_name(below), blob_name(file)]
    client.put(folder), client.put(content.encode())
    assert client.read(response_of(start(client, digest)).result.stdout_digest) == content.encode()

    large = client.put(os.urandom(100_000))
    (stored := site.home / "files" / large.hash[:2] / large.hash).chmod(0o600)
    stored.write_bytes(bytes(100_000))
    root = m.Directory(files=[m.FileNode(name="f", digest=large)])
    assert lacking(upload_action(client, "true", inputs=client.put(root))) == [blob_name(large)]


def nested(depth):
    return {"d": nested(depth - 1)} if depth else {}


REFUSED = {
    "leads outside": {"output_paths": ["../out"]},
    "'/out' leads outside": {"output_files": ["/out"]},
    "not a plain path": {"output_paths": ["a//b"]},
    "the working directory": {"working_directory": "a/../.."},
    "'..' cannot name": {"inputs": {"..": {"f": ""}}},
    "'a/b' cannot name": {"inputs": {"a/b": ""}},
    "'/etc', outside": {"inputs": {"l": Link("/etc")}},
    "'../..', outside": {"inputs": {"d": {"l": Link("../..")}}},
    "more than 128 parts": {"inputs": nested(limits.ACTION_DEPTH + 1)},
    "more than 20,000 variables": {"env": dict.fromkeys(map(str, range(limits.ACTION_VARIABLES + 1)), "")},
    "more than 200,000 arguments": {"script": [""] * (limits.ACTION_ARGUMENTS + 1)},
    "more than 10,000 outputs": {"output_files": ["a"] * limits.PATHS, "output_directories": ["b"]},
    "'a\\x00' cannot name": {"inputs": {"a\0": ""}},
    "NUL": {"env": {"A": "\0"}},
    "timeout is negative": {"action": {"timeout": google.Duration(seconds=-1)}},
    "node properties": {"output_node_properties": ["mtime"]},
    "no worker has the label 'colour'": {"platform": {"colour": "red"}},
    "no worker has pool=slow (pool is fast)": {"platform": {"pool": "slow"}},
    "no worker has os=windows": {"platform": {"OSFamily": "Windows"}},
    "it needs 64 CPUs": {"platform": {"cpu": "64"}},
    "it needs a GPU": {"platform": {"gpu": "1"}},
    "mem: 'lots'": {"platform": {"mem": "lots"}},
    "property 'a>'": {"platform": {"a>": "1"}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_action_is_refused_at_once_with_its_cause(client, cause):
    digest = upload_action(client, **{"script": "true"} | REFUSED[cause])
    assert cause in refusal("INVALID_ARGUMENT", lambda: next(start(client, digest))).details()


def test_a_link_cannot_leave_by_way_of_another(client):
    inputs = {"d": {"up": Link("..")}, "out": Link("d/up/..")}
    assert "leads outside" in run(client, "true", "FAILED_PRECONDITION", inputs=inputs).status.message


@pytest.mark.parametrize(("swap", "output"), [("ln -s $0 a", "a/f"), ("cd ..; rm -r w; ln -s $0 w", "f")])
def test_no_output_is_read_through_a_link_to_the_outside(client, swap, output):
    Path("f").write_text("outside")
    script = ["/bin/sh", "-c", f"rm -rf a; {swap}", str(Path.cwd())]
    response = run(client, script, "FAILED_PRECONDITION", working_directory="w", output_paths=[output])
    assert "leads outside" in response.status.message and not response.result.output_files


def test_a_refusal_suggests_no_flag_that_an_action_cannot_have(site, client):
    digest, user = (
        upload_action(client, "true", platform={"cpu": "2"}),
        site.http().get("/v1/whoami").json()["user"],
    )
    site.dibs("quota", "set", user, "--cpu", "1")
    try:
        assert (
            refusal("INVALID_ARGUMENT", lambda: next(start(client, digest)))
            .details()
            .endswith("(ask for less)")
        )
    finally:
        site.dibs("quota", "rm", user)


def test_a_builds_actions_are_jobs_that_are_listed_and_cancelled_together(site, client):
    platform = {"cpu": "2", "mem": "1GiB", "resource:licence": "1", "pool": "fast", "OSFamily": "Linux"}
    metadata = {"tool_invocation_id": "b1", "action_mnemonic": "Compile", "target_id": "//lib:\na"}
    running = start(client, gated(client, platform=platform), metadata, execution_policy={"priority": 5})
    _, job = await_running(running)
    waiting = start(client, gated(client), metadata)
    other = next(waiting).name.split("/")[1]
    shown = site.http().get(f"/v1/jobs/{job}").json()
    assert (shown["name"], shown["build"], shown["priority"]) == ("Compile //lib:\\na", "b1", -5)
    assert shown["needs"] == {"cpu": 2, "mem": 2**30, "licence": 1}
    assert shown["require"] == ["os=linux", "pool=fast"]
    until(lambda: int(job) in map(int, site.http().get(f"/v1/jobs/{other}/why").json()["blocked_by"]))
    listing = site.dibs("ls", "--all")
    assert listing.stdout == "" and "2 actions (1 running): dibs ls --build b1" in listing.stderr
    assert [one.id for one in site.client.jobs(build="b1")] == [job, other]
    assert site.client.jobs(build="b2") == site.client.jobs(since="1h") == []
    assert "action of a build" in site.dibs("rerun", job, status=2).stderr
    site.dibs("cancel", "--build", "b1")
    for stream in (running, waiting):
        assert "cancelled by" in response_of(stream, "FAILED_PRECONDITION").status.message
    events = site.http().get("/v1/events").json()["events"]
    assert [(one["action"], one["subject"]) for one in events if one["subject"] in (job, other)] == [
        ("job.submit", job),
        ("job.cancel", job),
    ]


def test_identical_actions_share_a_run_which_outlives_the_first_client(site, client):
    first = start(client, digest := gated(client))
    name, job = await_running(first)
    next(second := start(client, digest, skip_cache_lookup=True))
    first.cancel()
    resumed = client.call(methods.WAIT_EXECUTION, name=name)
    assert await_running(resumed) == (name, job)
    site.http().post("/v1/jobs/cancel", json={"ids": [job]})
    Path("go").touch()
    result = response_of(second).result
    assert (client.read(result.stdout_digest), client.read(result.output_files[0].digest)) == (
        b"said\n",
        b"done\n",
    )
    assert runs() == 1
    for unknown in (name[:-1] + "x", f"jobs/{job}/{'0' * 64}", f"jobs/{10**17}/{digest.hash}"):
        refusal("NOT_FOUND", partial(list, client.call(methods.WAIT_EXECUTION, name=unknown)))


def test_identical_actions_that_may_not_be_cached_run_apart(client):
    digest = gated(client, action={"do_not_cache": True})
    streams = [start(client, digest) for _ in range(2)]
    list(map(await_running, streams))
    Path("go").touch()
    list(map(response_of, streams))
    assert runs() == 2


@pytest.mark.soak
def test_an_action_is_cancelled_once_its_client_has_gone_and_is_then_deleted(cold):
    cold.dibs("config", "set", "client_timeout", "1s")
    client = BuildClient.of(cold.start(*FLAGS))
    staying, leaving = (start(client, gated(client, env={"N": one})) for one in "12")
    (_, kept), (name, job) = await_running(staying), await_running(leaving)
    leaving.cancel()
    until(lambda: cold.json("show", job)["state"] == "cancelled")
    assert cold.json("show", kept)["state"] == "running"
    assert "silent" in response_of(client.call(methods.WAIT_EXECUTION, name=name), "CANCELLED").status.message
    assert "job.abandon" not in cold.dibs("events").stdout
    Path("go").touch()
    result = response_of(staying).result
    (plain := cold.sh("true")).wait()
    cold.dibs("config", "set", "keep_actions", "1s")
    cold.dibs("server", "reload")
    until(lambda: not cold.json("ls", "--all", "--build", "all"))
    assert [one["id"] for one in cold.json("ls", "--all")] == [plain.id]
    assert client.result(gated(client, env={"N": "1"})) == result
    assert client.read(result.output_files[0].digest) == b"done\n"


@pytest.mark.soak
def test_an_action_outlives_a_crash_of_the_server(cold):
    client = BuildClient.of(cold.start(*FLAGS))
    name, _ = await_running(stream := start(client, digest := gated(client)))
    kill(cold.server_pid)
    refusal("UNAVAILABLE", lambda: list(stream))
    Path("go").touch()
    cold.dibs("ls")
    result = response_of(client.call(methods.WAIT_EXECUTION, name=name)).result
    assert (client.read(result.stdout_digest), runs(), client.result(digest)) == (b"said\n", 1, result)


@pytest.mark.soak
@pytest.mark.parametrize("sharing", [False, True])
def test_users_share_a_run_only_under_share_cache(fleet, open_folder, monkeypatch, sharing):
    fleet.server("--remote-execution", "127.0.0.1:0", *["--share-cache"] * sharing)
    fleet.worker("atlas", "--shared", "--no-isolation", cpu=2)
    monkeypatch.chdir(open_folder)
    ada, bob, eve = (BuildClient.of(fleet.person(name)) for name in ("ada", "bob", "eve"))
    name, _ = await_running(first := start(ada, gated(ada)))
    next(second := start(bob, digest := gated(bob)))
    refusal("NOT_FOUND", lambda: next(bob.call(methods.WAIT_EXECUTION, name=name)))
    error = refusal("PERMISSION_DENIED", lambda: next(start(bob, digest, execution_policy={"priority": -1})))
    assert "may not go above priority 0" in error.details()
    secret = m.Directory(files=[m.FileNode(name="f", digest=ada.put(b"secret"))])
    prying = upload_action(bob, "cat f", inputs=bob.put(secret))
    refusal("FAILED_PRECONDITION", lambda: next(start(bob, prying)))
    Path("go").touch()
    for client, stream in ((ada, first), (bob, second)):
        result = response_of(stream).result
        assert (
            client.read(result.stdout_digest) + client.read(result.output_files[0].digest) == b"said\ndone\n"
        )
    assert (runs(), eve.result(digest) is not None) == (2 - sharing, sharing)


@pytest.mark.soak
def test_a_shared_run_passes_to_the_second_users_quota_when_the_first_goes(fleet, open_folder, monkeypatch):
    server = fleet.server("--remote-execution", "127.0.0.1:0", "--share-cache")
    fleet.worker("atlas", "--shared", "--no-isolation", cpu=2)
    monkeypatch.chdir(open_folder)
    ada, bob = (BuildClient.of(fleet.person(name)) for name in ("ada", "bob"))

    def running():
        return [one["user"] for one in server.json("ls", "--build", "all") if one["state"] == "running"]

    _, job = await_running(first := start(ada, gated(ada)))
    next(second := start(bob, gated(bob)))
    assert running() == ["ada"]
    server.dibs("cancel", job)
    assert not response_of(first, "FAILED_PRECONDITION").result.output_files and running() == ["bob"]
    Path("go").touch()
    result = response_of(second).result
    assert bob.read(result.stdout_digest) + bob.read(result.output_files[0].digest) == b"said\ndone\n"
    assert runs() == 1


def test_large_outputs_and_logs_arrive_whole(client):
    result = run(client, "seq 300000 | tee out", output_paths=["out"]).result
    assert result.stdout_digest == result.output_files[0].digest
    assert client.read(result.stdout_digest).split() == [b"%d" % n for n in range(1, 300_001)]


@pytest.mark.soak
def test_a_log_says_where_it_was_cut(cold):
    cold.dibs("config", "set", "max_log_size", "4KiB")
    client = BuildClient.of(cold.start(*FLAGS))
    printed = client.read(run(client, "seq 100000").result.stdout_digest)
    assert (
        printed.startswith(b"1\n2\n") and printed.endswith(b"100000\n") and b"max_log_size has cut" in printed
    )
