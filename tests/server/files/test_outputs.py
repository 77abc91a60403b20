import os
import threading
import time
from os.path import abspath as here
from pathlib import Path
from unittest.mock import Mock

import pytest

from dibs.model.errors import StoreError, UnreachableError
from dibs.worker.files import cache
from tests.support.live_site import until


def test_only_a_job_with_outputs_or_a_step_of_the_same_file_is_moved_to_a_private_folder(shared):
    Path("in").write_text("text")
    first = shared.sh("echo made > out", input="in", output="out").id
    plain = shared.dibs("run", "--after", first, "--stdin", "in", "--shell", "cat > report")
    assert Path("report").read_text() == "text" and f"dibs fetch {first}" in plain.stderr
    moved = shared.dibs(
        "run", "--after", first, "--stdin", "in", "--output", "both", "--shell", "cat - out > both"
    )
    assert Path("both").read_text() == "textmade\n" and "private folder" in moved.stderr
    Path("jobs.toml").write_text("""
steps.make = {command = ["cp", "in", "out"], input = "in", output = "out"}
steps.read = {command = ["cat"], stdin = "out", after = "make"}
""")
    done = shared.dibs("submit", "--file", "jobs.toml")
    assert shared.client.job(done.stdout.split()[1]).wait().logs() == "text" and "private" in done.stderr


def test_linked_inputs_an_absolute_output_a_new_mode_and_an_empty_folder_all_arrive(shared):
    for name in "ab":
        Path(name).mkdir()
    Path("b/tool").touch()
    Path("a/link").symlink_to("../b")
    job = shared.sh("chmod 755 a/link/tool; mkdir empty", input=["a", "b"], output=[here("b/tool"), "empty"])
    assert shared.dibs("fetch", job.wait().id).stdout.split() == ["b/tool", "empty"]
    assert os.access("b/tool", os.X_OK) and Path("empty").is_dir()


def test_outputs_are_collected_when_the_prepare_step_fails(shared):
    job = shared.sh("true", prepare="echo why > build.log; false", cache=True, output="build.log").wait()
    assert (job.reason, Path(job.fetch()[0]).read_text()) == ("prepare", "why\n")


def test_the_outputs_of_a_job_that_recurs_are_kept_between_its_attempts_and_after_a_cancel(shared):
    Path("in").touch()
    job = shared.sh("touch report", service=True, input="in", output="report")
    until(lambda: job.refresh().info["attempts"] and job.state == "waiting")
    job.hold()
    until(lambda: job.refresh().state == "waiting")
    shared.dibs("prune")
    assert job.fetch("one") == ["one/report"] and job.cancel().wait().fetch("two") == ["two/report"]


def test_run_brings_back_outputs_when_it_is_interrupted(shared):
    script = "echo x > out; echo up; sleep 300"
    run = shared.spawn("run", "--cache", "--output", "out", "--shell", script)
    run.stdout.readline()
    run.terminate()
    run.communicate(timeout=30)
    assert Path("out").read_text() == "x\n"


def test_a_retry_is_refused_once_the_job_that_made_its_files_is_pruned(shared):
    first = shared.sh("touch out; true", cache=True, output="out").wait()
    between = time.monotonic()
    second = shared.sh("sleep 2; false", cache=True, after=first).wait()
    shared.http().post(
        "/v1/prune", json={"older_than": f"{time.monotonic() - between - 0.1:.3f}s"}
    ).raise_for_status()
    assert (
        f"outputs of job {first.id}, which has been pruned"
        in shared.dibs("retry", second.id, status=2).stderr
    )


def test_cancel_ends_a_job_whose_outputs_cannot_be_stored_and_keeps_its_folder(cold, tmp_path, small_disk):
    (store := tmp_path / "store").mkdir()
    small_disk(store, "1m")
    site = cold.start("--cpu", "1", "--file-store", str(store))
    job = site.sh("head -c 3000000 /dev/urandom > out", cache=True, output="out")
    until(lambda: "cannot write to the file store" in (site.home / "server.log").read_text())
    assert job.cancel().wait(timeout=30).state == "cancelled"
    assert os.path.getsize(job.refresh().info["attempts"][0]["folder"] + "/out") == 3_000_000


def test_a_store_that_goes_on_failing_is_given_up_but_a_server_that_is_away_is_waited_for(monkeypatch):
    monkeypatch.setattr(cache, "_GIVE_UP_S", 0)
    monkeypatch.setattr(cache, "_RETRY_S", 0)
    action = Mock(side_effect=[*[UnreachableError("away")] * 9, *[StoreError("full")] * 9])
    with pytest.raises(StoreError):
        cache.retry(action, threading.Event())
    assert action.call_count == 12
