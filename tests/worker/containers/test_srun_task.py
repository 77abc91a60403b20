"""The options of `srun --container-image`. Real containers are in test_container_accounts.py."""

import os

import pytest

from dibs.model.errors import InvalidError
from dibs.worker.containers import srun_task
from dibs.worker.containers.commands import Mount


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("ubuntu:22.04", ["ubuntu:22.04", "docker.io/ubuntu:22.04"]),
        ("docker://pytorch/pytorch", ["pytorch/pytorch", "docker.io/pytorch/pytorch"]),
        ("nvcr.io#nvidia/pytorch:24.01-py3", ["nvcr.io/nvidia/pytorch:24.01-py3"]),
        ("ada@registry:5000#tools", ["registry:5000/tools"]),
        ("localhost/tools@sha256:12", ["localhost/tools@sha256:12"]),
    ],
)
def test_enroots_names_become_podmans(given, names):
    assert srun_task.references(given) == names


@pytest.mark.parametrize(
    "given", ["tools.sqsh", "/images/tools", "./tools", "--privileged", "dockerd://tools"]
)
def test_an_image_that_podman_cannot_run_is_refused(given):
    with pytest.raises(InvalidError, match="does not support the image"):
        srun_task.references(given)


def test_mounts_are_read_as_pyxis_reads_them():
    here = os.getcwd()
    assert srun_task.parse_mounts(",/usr,.:/work/:ro+rprivate,./") == [
        Mount("/usr", "/usr"),
        Mount(here, "/work", read_only=True),
        Mount(here, here),
    ]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("tmpfs:/tmp", "the mount 'tmpfs:/tmp'"),
        ("/usr:/a:noexec", "flag 'noexec'"),
        ("./gone:/a", "no './gone'"),
    ],
)
def test_a_mount_that_would_differ_is_refused(given, words):
    with pytest.raises(InvalidError, match=words):
        srun_task.parse_mounts(given)


def test_a_task_gets_its_own_gpus_and_its_images_variables_and_folder(monkeypatch, tmp_path):
    image = srun_task.Image("podman", "tools", {"IMAGES", "NAMED", "CUDA_VISIBLE_DEVICES"}, "/app")
    monkeypatch.setattr(srun_task, "_find_image", lambda given: image)
    monkeypatch.setattr(srun_task.engines, "abilities", lambda *_: srun_task.engines.Abilities())
    job = {"DIBS_SBATCH_FOLDER": str(tmp_path), "DIBS_JOB_ID": "1", "DIBS_CPU": "2", "DIBS_MEM": "100"}
    own = {"IMAGES": "a", "NAMED": "b", "OTHER": "c", "PATH": "/d", "CUDA_VISIBLE_DEVICES": "5"}
    monkeypatch.setattr(os, "environ", job | own)
    command = srun_task._command({"container-image": "tools", "container-env": ",NAMED"}, ["true"])
    line, variables = " ".join(command.argv), command.variables_file.decode().splitlines()
    assert all(words in line for words in ("--workdir /app", "--cpus 2 --memory 100", "nvidia.com/gpu=5"))
    assert [one for one in variables if one.partition("=")[0] in own] == [
        "NAMED=b",
        "OTHER=c",
        "CUDA_VISIBLE_DEVICES=0",
    ]
