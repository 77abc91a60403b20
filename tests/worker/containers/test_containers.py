"""A job with `--image` runs in a podman container, which ends with its attempt."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from dibs.model.protocol.worker_messages import Files, Start
from dibs.worker.containers import commands
from dibs.worker.containers.engines import Abilities
from dibs.worker.keeper.protocol import Launch
from dibs.worker.users.accounts import Account
from tests.support.live_site import LiveSite, kill, until
from tests.support.requirements import program, root

IMAGE = "localhost/busybox"
# Debian's crun does not start where both versions of cgroups are mounted, even if it is to use neither.
# So it runs in a mount namespace of its own, which has only the first.
RUNTIME = """#!/bin/sh
[ -d /sys/fs/cgroup/unified ] || exec {crun} "$@"
exec unshare --mount sh -c 'umount /sys/fs/cgroup/unified && exec {crun} "$@"' sh "$@"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Podman keeps everything in the test's folder, and makes no cgroups and no network."""
    root("run podman without subordinate ids")
    folder = tmp_path_factory.mktemp("podman")
    (folder / "crun").write_text(RUNTIME.format(crun=program("crun")))
    (folder / "crun").chmod(0o755)
    (folder / "containers.conf").write_text(f"""
[containers]
cgroups = "disabled"
netns = "none"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "{folder}/crun"
tmp_dir = "{folder}/tmp"
""")
    runroot = tempfile.mkdtemp(prefix="dibs-test-")
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/graph"\nrunroot = "{runroot}"\n'
    )
    (folder / "registries.conf").write_text('[[registry]]\nlocation = "localhost"\nblocked = true\n')
    names = {
        "CONTAINERS_CONF": "containers",
        "CONTAINERS_STORAGE_CONF": "storage",
        "CONTAINERS_REGISTRIES_CONF": "registries",
    }
    site = LiveSite(
        folder / "home", **{variable: str(folder / f"{name}.conf") for variable, name in names.items()}
    )

    def podman(*arguments):
        return subprocess.check_output([program("podman"), *arguments], env=os.environ | site.env, text=True)

    def build(note):
        (folder / "image/bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(program("busybox"), folder / "image/bin")
        for name in ("sh", "cat", "sleep", "touch"):
            if not (folder / "image/bin" / name).is_symlink():
                (folder / "image/bin" / name).symlink_to("busybox")
        (folder / "image/note").write_text(note)
        podman("import", "-q", shutil.make_archive(folder / "image", "tar", folder / "image"), IMAGE)

    site.podman, site.build = podman, build
    try:
        build("first")
        yield site.start("--cpu", "2")
    finally:
        podman("rm", "--all", "--force", "--time=0")
        site.close()
        shutil.rmtree(runroot, ignore_errors=True)


def test_a_job_runs_in_its_image_with_its_files_and_only_its_own_variables(site):
    Path("in").write_text("given ")
    script = 'cat in ready /note > out; echo "$A ${AMBIENT-unset} $DIBS_CPU"; exit 4'
    options = (
        "--image",
        IMAGE,
        "--input",
        "in",
        "--output",
        "out",
        "--prepare",
        "cat /note > ready",
        "--env",
        "A=a\nb",
    )
    assert (
        site.dibs("run", *options, "--shell", script, env={"AMBIENT": "set"}, status=4).stdout
        == "a\nb unset 1\n"
    )
    assert Path("out").read_text() == "given firstfirst" and site.podman("ps", "-aq") == ""


@pytest.mark.parametrize("how", ["cancel", "keeper"])
def test_the_container_ends_with_its_attempt(site, how):
    job = site.sh("touch up; exec sleep 300", image=IMAGE, grace="200ms", lost_retries=0)
    until(Path("up").exists)
    job.cancel() if how == "cancel" else kill(*site.processes("worker.keeper"))
    assert (
        job.wait().state == ("cancelled" if how == "cancel" else "failed") and site.podman("ps", "-aq") == ""
    )


@pytest.mark.soak
def test_the_processes_in_a_container_are_measured(site):
    job = site.sh("while :; do :; done", image=IMAGE, grace="0s")
    until(lambda: job.stats_history()["points"][2:] if job.refresh().state == "running" else None)
    assert job.stats_history()["points"][-1]["cpu"] > 0.03
    job.cancel().wait()


def test_an_image_that_cannot_be_pulled_fails_to_prepare(site):
    job = site.sh("true", image="localhost/absent").wait()
    assert job.reason == "prepare" and "localhost/absent" in job.info["detail"]
    assert "not a reference" in site.dibs("submit", "--image=--privileged", "true", status=2).stderr


def test_a_result_is_reused_only_for_the_same_image(site):
    def run():
        return site.dibs("run", "--cache", "--image", IMAGE, "cat", "/note").stdout

    assert run() == "first"
    site.build("second")
    assert run() == "second"
    site.build("first")


@pytest.mark.parametrize(
    ("abilities", "given", "left_out"),
    [
        (
            Abilities(),
            "--cpus 1.5 --memory 100 --memory-swap 300 --shm-size 300 --user 7:8 --group-add=9",
            "keep",
        ),
        (
            Abilities(True, False, True, True, True),
            "--userns=keep-id --user 7:8 --group-add=keep-groups",
            "--cpus",
        ),
        (Abilities(True, False, False), "--shm-size 300 --user 0:0", "--memory"),
    ],
    ids=["root", "no cpu controller", "no cgroups or subordinate ids"],
)
def test_podman_is_asked_only_for_what_it_can_do_for_the_account(abilities, given, left_out):
    grant = (("cpu", 1500), ("mem", 100), ("mem_peak", 300), ("gpu", 2000), ("gpu:2", 1), ("gpu:5", 1))
    start = Start((1, 0, 1), grant, [], "/", b"", {}, 0, 0, files=Files(image=IMAGE))
    launch, account = (
        Launch(start, "", engine="podman", gpu_uuids={"2": "GPU-2"}),
        Account("a", 7, 8, "/a", (9,)),
    )
    command = commands.podman_or_docker(launch, ["true"], {}, ["/a,b"], "c", account, abilities, None, 3)
    line = " ".join(command.argv)
    assert given in line and left_out not in line and 'type=bind,"source=/a,b","target=/a,b"' in line
    assert "--device=nvidia.com/gpu=GPU-2 --device=nvidia.com/gpu=5" in line
    assert b"CUDA_VISIBLE_DEVICES=0,1\n" in command.variables_file


def test_term_ends_a_command_in_a_container_as_it_does_outside(site):
    program("catatonit")
    job = site.sh("touch up; exec sleep 300", image=IMAGE, grace="5m")
    until(Path("up").exists)
    assert job.cancel().wait(timeout=30).state == "cancelled"


@pytest.mark.soak
def test_a_container_gets_piped_input_and_keys_and_has_a_log_file(site):
    piped = site.dibs(
        "run", "--image", IMAGE, "--stdin", "-", "--log-file", "log", "sh", input="echo a; echo b"
    )
    assert piped.stdout == "a\nb\n" and Path("log").read_text() == "a\nb\n"
    job = site.sh("test -t 0 && echo ready && read word && echo got $word", image=IMAGE, tty=True)
    until(lambda: "ready" in job.logs())
    job.send_keys("it\n")
    assert job.wait().logs().endswith("got it\r\n")
