"""Stand-ins for what a job uses of a GPU: its device files, and the library that opens them."""

import subprocess
from pathlib import Path

from dibs.worker.keeper.confinement import landlock
from tests.support.requirements import lacking, program

_OWN_DEV = """
mount -t tmpfs -o mode=755 tmpfs "$0"; cd "$0"
for name in null zero full random urandom tty ptmx fd stdin stdout stderr; do cp -a "/dev/$name" .; done
for name in pts shm; do mkdir $name; mount --bind /dev/$name $name; done
for name in "$@"; do cp -a /dev/zero "$name"; done
cd /; mount --move "$0" /dev
"""


def need_landlock():
    if trouble := landlock.trouble():
        lacking(trouble)


def full_uuid(digit, kind="GPU"):
    return "-".join([kind, *(str(digit) * length for length in (8, 4, 4, 4, 12))])


def build_runtime(folder):
    source = Path(__file__).with_suffix(".c")
    subprocess.run([program("gcc"), "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)


def runtime_variables(files_by_uuid):
    words = (":".join([uuid[4:].replace("-", ""), *files]) for uuid, files in files_by_uuid.items())
    return {"FAKE_GPUS": " ".join(words)}


def hide_systemd(machine):
    """Keeps a worker in this mount namespace from asking for cgroups, which only tests/vm may do."""
    machine.run("sh", "-c", "[ ! -d /run/systemd/system ] || mount -t tmpfs tmpfs /run/systemd")


def add_gpus(machine, nvml):
    """Gives a mount namespace a /dev with a device for each card, and returns its worker's variables."""
    hide_systemd(machine)
    need_landlock()
    files = {card.set(uuid=full_uuid(card.minor)).uuid: [f"/dev/nvidia{card.minor}"] for card in nvml.cards}
    build_runtime(nvml.folder)
    (nvml.folder / "dev").mkdir()
    names = [f"nvidia{card.minor}" for card in nvml.cards]
    machine.run("sh", "-ec", _OWN_DEV, nvml.folder / "dev", "nvidiactl", *names)
    return nvml.env | runtime_variables(files)
