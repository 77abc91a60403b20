"""Containers run as their user: under rootless podman, Docker's real client, and Apptainer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.docker import Engine
from tests.support.fleet import Fleet
from tests.support.live_site import kill, until
from tests.support.namespaces import Accounts
from tests.support.nvml import FakeNvml
from tests.support.pauses import pause_and_resume
from tests.support.requirements import program
from tests.support.tunnels import ask

IMAGE = "localhost/busybox"
SAVES = (
    "trap 'sleep 0.3; cat /note; exit 1' TERM; echo up; touch up; while :; do sleep 0.05; done 2> /dev/null"
)


@pytest.fixture(scope="module")
def accounts():
    accounts = Accounts()
    tools = accounts.folder / "image/bin"
    tools.mkdir(parents=True)
    shutil.copy(program("busybox"), tools)
    for name in ("sh", "cat", "sleep", "touch", "id", "df", "echo", "env"):
        (tools / name).symlink_to("busybox")
    (tools.parent / "note").write_text("in the image\n")
    (tools.parent / "etc").mkdir()
    yield accounts
    accounts.close()


@pytest.fixture
def common(accounts):
    yield accounts.common
    (accounts.common / "up").unlink(missing_ok=True)


def stopping(site, common, *options):
    """Returns what a job prints once it has been cancelled."""
    job = site.submit(*options, "--grace", "2m", "--shell", SAVES)
    until((common / "up").exists)
    site.dibs("cancel", job)
    return site.dibs("logs", "-f", job).stdout


@pytest.fixture(scope="module")
def rootless(accounts):
    """Ada's personal server. Podman keeps everything in her home, and makes no cgroups and no network."""
    for name in ("crun", "newuidmap", "catatonit"):
        program(name)
    # Debian's crun does not start where both versions of cgroups are mounted.
    subprocess.run([*accounts.prefix("root"), "umount", "-q", "/sys/fs/cgroup/unified"], check=False)
    settings = accounts.folder / "ada/.config/containers"
    settings.mkdir(parents=True)
    (settings / "storage.conf").write_text('[storage]\ndriver = "vfs"\n')
    (settings / "containers.conf").write_text(
        '[containers]\ncgroups = "disabled"\nnetns = "none"\ndefault_ulimits = ["nofile=1024:1024"]\n'
        '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nruntime = "crun"\n'
    )
    (runtime := accounts.folder / "ada/run").mkdir(0o700)
    subprocess.run(["chown", "-R", "61001:61001", accounts.folder / "ada"], check=True)
    fleet = Fleet(accounts.folder)
    site = fleet.home("ada/podman", accounts.prefix("ada"), XDG_RUNTIME_DIR=str(runtime))

    def podman(*arguments):
        command = [*site.prefix, program("podman"), *arguments]
        return subprocess.check_output(command, env=os.environ | site.env, text=True)

    site.podman = podman
    try:
        archive = shutil.make_archive(accounts.folder / "image", "tar", accounts.folder / "image")
        podman("import", "-q", archive, IMAGE)
        podman("import", "-q", "--change", 'ENTRYPOINT ["echo", "entered"]', archive, "localhost/tool")
        yield site.start("--cpu", "2")
    finally:
        fleet.close()
        kill(*(int(path.read_text()) for path in runtime.glob("libpod/tmp/pause.pid")))


def test_under_rootless_podman_a_job_is_its_user_with_her_groups_a_home_and_shared_memory(rootless, accounts):
    (folder := accounts.folder / "ada/project").mkdir()
    os.chown(folder, 61001, 61001)
    (folder / "data").write_text("the lab's\n")
    os.chown(folder / "data", 0, 61000)
    (folder / "data").chmod(0o640)
    script = "id -u; echo $USER $HOME; cat data; touch made ~/cache; df -m /dev/shm"
    done = rootless.dibs("run", "--image", IMAGE, "--cwd", folder, "--mem", "512MiB", "--shell", script)
    uid, names, data, _, shm = done.stdout.splitlines()
    assert (uid, names, data, shm.split()[1]) == ("61001", f"ada {folder.parent}", "the lab's", "512")
    assert (folder / "made").stat().st_uid == 61001 and not (folder.parent / "cache").exists()
    assert rootless.podman("ps", "-aq") == "" and not any((rootless.home / "workspaces").iterdir())


def test_under_rootless_podman_a_job_that_is_stopped_can_use_its_grace(rootless, common):
    assert stopping(rootless, common, "--image", IMAGE) == "up\nin the image\n"


def test_the_entrypoint_is_kept_unless_it_is_replaced(rootless):
    def run(*options):
        return rootless.dibs("run", "--image", "localhost/tool", *options, "cat", "/note").stdout

    assert (run(), run("--entrypoint", "")) == ("entered cat /note\n", "in the image\n")
    assert run("--entrypoint", "echo") == "cat /note\n"
    assert (
        "--entrypoint goes with --image"
        in rootless.dibs("submit", "--entrypoint", "sh", "true", status=2).stderr
    )


def test_a_value_of_many_lines_reaches_the_container_and_shows_in_no_command_line(rootless, common):
    script = 'echo "$SCRIPT"; touch up; until [ ! -e up ]; do sleep 0.05; done'
    job = rootless.submit("--image", IMAGE, "--env", "SCRIPT=in private\nagain", "--shell", script)
    until((common / "up").exists)
    assert not any("in private" in str(one.info["cmdline"]) for one in psutil.process_iter(["cmdline"]))
    (common / "up").unlink()
    assert rootless.dibs("logs", "-f", job).stdout == "in private\nagain\n"


@pytest.fixture(scope="module")
def docker(accounts):
    """A worker that is root, has GPUs and podman, and is told to use Docker."""
    program("docker")
    nvml = FakeNvml(accounts.folder / "nvml", 8)
    engine, fleet = Engine(accounts.folder / "docker.sock"), Fleet(accounts.folder)
    try:
        variables = engine.env | nvml.env | {"CUDA_VISIBLE_DEVICES": "2,5"}
        flags = ("--container-engine", "docker", "--cpu", "2", "--swap", "1GiB")
        engine.server = fleet.home("docker", accounts.prefix("root"), **variables)
        fleet.server(*flags, worker=True, site=engine.server)
        engine.ada = fleet.home("ada/docker", accounts.prefix("ada"), DIBS_TOKEN=fleet.token("user", "ada"))
        yield engine
    finally:
        fleet.close()
        engine.close()


def test_docker_is_asked_for_the_users_ids_limits_shared_memory_and_gpus_by_uuid(docker, accounts):
    needs = ("--cpu", "1.5", "--mem", "1GiB", "--mem-peak", "2GiB", "--gpu", "2", "--env", "A=b\nc")
    done = docker.ada.dibs("run", "--image", IMAGE, "--entrypoint", "", *needs, "true", status=3)
    asked = docker.created[-1]
    host, home = asked["HostConfig"], str(accounts.folder / "ada")
    assert (done.stdout, done.stderr) == ("out\n", "err\n") and docker.removed[-1] == asked["name"]
    assert (asked["User"], host["GroupAdd"], asked["Entrypoint"]) == ("61001:61001", ["61000"], [""])
    assert {"USER=ada", f"HOME={home}", "A=b\nc", "CUDA_VISIBLE_DEVICES=0,1"} <= set(asked["Env"])
    limits = [host[name] for name in ("NanoCpus", "Memory", "MemorySwap", "ShmSize")]
    assert limits == [1_500_000_000, 1 << 30, 2 << 30, 2 << 30]
    assert host["DeviceRequests"][0]["DeviceIDs"] == ["GPU-22222222", "GPU-55555555"]
    assert [mount["Target"] for mount in host["Mounts"]] == [home, str(accounts.common)]


def test_a_folder_named_through_the_home_gives_its_user_nothing_outside_the_containers_home(docker, accounts):
    docker.ada.dibs("run", "--image", IMAGE, "--cwd", accounts.folder / "ada/../common", "true", status=3)
    assert docker.created[-1]["HostConfig"]["Mounts"][-1]["Source"] == str(accounts.common)
    assert {path.stat().st_uid for path in (accounts.folder / "var-tmp").rglob("*")} == {0}


def test_a_docker_job_with_no_memory_of_its_own_has_ample_shared_memory_and_is_sent_term(docker):
    job = docker.ada.submit("--image", IMAGE, "--grace", "2m", "wait")
    until(lambda: docker.ada.dibs("logs", job).stdout)
    docker.ada.dibs("cancel", job)
    docker.ada.dibs("wait", job, status=1)
    assert docker.signals.count("TERM") == 1 and docker.created[-1]["HostConfig"]["ShmSize"] > 256 << 20


@pytest.mark.soak
def test_a_docker_job_is_measured_by_its_containers_processes(docker):
    script = "import sys; block = b'x' * (200 << 20); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as container:
        docker.pid = container.pid
        job = docker.ada.submit("--image", IMAGE, "wait")
        until(lambda: any((one["mem"] or 0) > 200 << 20 for one in docker.ada.json("stats", job)))
    docker.ada.dibs("cancel", job)
    docker.ada.dibs("wait", job, status=1)
    assert 200 << 20 < docker.ada.json("show", job)["attempts"][0]["peak_mem"] < 230 << 20


@pytest.fixture(scope="module")
def apptainer(accounts):
    """Bob's personal server. He may not mount with FUSE, so Apptainer unpacks the image."""
    path = f"{Path(program('apptainer')).resolve().parent}:{os.environ['PATH']}"
    fleet = Fleet(accounts.folder)
    site = fleet.home("bob/apptainer", accounts.prefix("bob"), PATH=path, APPTAINER_UNSQUASH="1")
    build = ["apptainer", "--silent", "build", accounts.common / "my tools.sif", accounts.folder / "image"]
    subprocess.run(build, env=os.environ | {"PATH": path}, check=True)
    try:
        yield site.start("--cpu", "2")
    finally:
        fleet.close()


def test_apptainer_runs_an_image_file_as_its_user_with_only_the_jobs_variables(apptainer, common):
    script = 'id -u; cat /note; echo "$A ${AMBIENT-unset} $DIBS_CPU"; cat ready; exit 4'
    options = ("--image", "my tools.sif", "--env", "A=$(id) `id`\nb", "--prepare", "cat /note > ready")
    done = apptainer.dibs("run", *options, "--shell", script, env={"AMBIENT": "set"}, status=4)
    assert (done.stdout, done.stderr) == ("61002\nin the image\n$(id) `id`\nb unset 1\nin the image\n", "")
    assert stopping(apptainer, common, "--image", "my tools.sif") == "up\nin the image\n"


def test_an_image_file_can_be_an_input_and_counts_by_its_content_for_the_cache(apptainer, common):
    def cached():
        job = apptainer.submit("--cache", "--image", "copy.sif", "--input", "copy.sif", "cat", "/note")
        return apptainer.json("wait", job)["jobs"][0]["cached"]

    shutil.copy(common / "my tools.sif", common / "copy.sif")
    assert (cached(), cached()) == (False, True)
    held = apptainer.submit("--cache", "--hold", "--image", "copy.sif", "true")
    with open(common / "copy.sif", "ab") as file:
        file.write(b"\0")
    apptainer.dibs("unhold", held)
    assert "has changed" in apptainer.dibs("logs", "-f", "--stderr", held).stdout and not cached()


def test_a_missing_image_file_or_apptainer_is_named(apptainer, docker):
    assert (
        "absent.sif cannot be read" in apptainer.dibs("run", "--image", "absent.sif", "true", status=1).stderr
    )
    if not shutil.which("apptainer"):
        assert (
            "no worker has Apptainer"
            in docker.ada.dibs("submit", "--image", "a.sif", "true", status=2).stderr
        )


@pytest.mark.soak
def test_exec_and_forward_get_inside_a_rootless_container_with_its_own_network(rootless, common):
    listen = "busybox nc -ll -p 8000 -e cat /note"
    job = rootless.submit("--image", IMAGE, "--env", "A=b", "--shell", f"touch up; {listen}")
    until((common / "up").exists)
    script = "id -u; echo $A $PWD; cat /note -; busybox pidof busybox > /dev/null; exit $((3 + $?))"
    done = rootless.dibs("exec", job, "sh", "-c", script, input="typed\n", status=3)
    assert done.stdout == f"61001\nb {common}\nin the image\ntyped\n"
    assert (
        "24 80"
        in rootless.dibs("exec", "--tty", job, "sh", "-c", "sleep 1; busybox stty size", input="").stdout
    )
    forward = rootless.spawn("forward", job, "0:8000")
    port = int(forward.stdout.readline().split()[0].partition(b":")[2])
    assert ask(port, b"") == b"in the image\n"
    stays = rootless.spawn("exec", job, "sh", "-c", "echo; exec sleep 100", stdin=subprocess.DEVNULL)
    stays.stdout.readline()
    rootless.dibs("cancel", job)
    assert stays.wait(60) and forward.wait(60) == 0
    rootless.dibs("wait", job, status=1)
    assert rootless.podman("ps", "-aq") == ""


@pytest.mark.soak
def test_exec_runs_in_the_jobs_image_file(apptainer, common):
    job = apptainer.submit("--image", "my tools.sif", "--env", "A=b", "--shell", "touch up; sleep 100")
    until((common / "up").exists)
    done = apptainer.dibs("exec", job, "sh", "-c", "id -u; echo $A; cat /note -", input="typed\n")
    assert done.stdout == "61002\nb\nin the image\ntyped\n"
    apptainer.dibs("cancel", job)


def steps(site, common, body):
    """Submits a batch script of two tasks."""
    (common / "steps.sh").write_text(f"#!/bin/bash\n#SBATCH -n2 -o /dev/stdout\n{body}\n")
    return site.submit("--grace", "2m", "--sbatch", "steps.sh")


IN_A_STEP = """
mkdir -p data$UID; echo mounted > data$UID/file
task='echo "cmd=get_universe_size" >&$PMI_FD; read -r size <&$PMI_FD; touch new 2>/dev/null || written=no
echo $SLURM_PROCID $(id -u) $PWD $A $(cat /note file) $written $size'
where="--container-mounts=./data$UID:/data:ro --container-workdir /data"
A=passed srun --container-image={} $where sh -c "$task" | sort
"""


@pytest.mark.soak
def test_srun_runs_each_task_in_an_image_with_its_mounts_variables_and_pmi(rootless, apptainer, common):
    for site, image, uid in ((rootless, "localhost#tool", 61001), (apptainer, "'my tools.sif'", 61002)):
        job = steps(site, common, IN_A_STEP.format(image))
        assert site.dibs("logs", "-f", job).stdout.splitlines() == [
            f"{task} {uid} /data passed in the image mounted no cmd=universe_size rc=0 size=2"
            for task in (0, 1)
        ]
    assert rootless.podman("ps", "-aq") == ""


@pytest.mark.soak
def test_the_containers_of_a_step_are_killed_with_it_and_have_their_grace(rootless, common):
    image = f"--container-image={IMAGE}"
    body = f"""
    srun -K {image} sh -c 'test $SLURM_PROCID = 0 && touch first && exec sleep 300
        until test -e first; do sleep 0.1; done; exit 1' 2>/dev/null
    echo $? $(podman ps -aq)
    srun -n1 --container-image=tools.sqsh true
    trap wait TERM; srun -n1 {image} sh -c "{SAVES}" & wait
    """
    job = steps(rootless, common, body)
    until((common / "up").exists, 60)
    rootless.dibs("cancel", job)
    killed, refused, _, *saved = rootless.dibs("logs", "-f", job).stdout.splitlines()
    assert killed == "137" and "does not support the image 'tools.sqsh'" in refused
    assert saved[:2] == ["up", "in the image"] and rootless.podman("ps", "-aq") == ""


@pytest.mark.soak
@pytest.mark.parametrize(("engine", "image"), [("rootless", IMAGE), ("apptainer", "my tools.sif")])
def test_the_processes_in_a_container_are_paused(request, common, engine, image):
    site = request.getfixturevalue(engine)
    job = site.submit(
        "--image", image, "--shell", "touch up; sleep 4711 & while [ -e up ]; do sleep 0.05; done"
    )
    pids = until(
        lambda: [
            one.pid for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", "4711"]
        ]
    )
    pause_and_resume(site, job, *pids)
    (common / "up").unlink()
    site.dibs("wait", job)


@pytest.mark.soak
def test_a_docker_job_is_paused_by_its_containers_processes(docker):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as container:
        docker.pid = container.pid
        job = docker.ada.submit("--image", IMAGE, "wait")
        until(lambda: docker.ada.dibs("logs", job).stdout)
        pause_and_resume(docker.ada, job, container.pid)
    docker.ada.dibs("cancel", job)
    docker.ada.dibs("wait", job, status=1)
