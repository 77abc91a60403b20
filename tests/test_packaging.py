"""What a newcomer does first."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.requirements import program
from tests.support.tiers import TIER

ROOT = Path(__file__).parent.parent
FIND_EXECUTOR = """
import inspect, sys
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry
executor = ExecutorPluginRegistry().get_plugin("dibs").executor
print(inspect.getfile(executor), sys.modules["snakemake_executor_plugin_dibs"].__file__)
"""
CALL_AND_MEMORY_FILE = """
import os, dibs, dibs.worker.machine.linux
with dibs.Client().executor() as pool:
    print(pool.submit(abs, -1).result(), os.read(dibs.worker.machine.linux.memory_file("name", b"kept"), 9))
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def conda_python(version):
    """conda-forge builds against an old C library, so its Python lacks some of what `os` usually has."""
    run(
        program("micromamba"),
        "create",
        "-qy",
        "-p",
        Path("conda").absolute(),
        "--override-channels",
        "-c",
        "conda-forge",
        version,
    )
    return "conda/bin/python"


@pytest.mark.slow
@pytest.mark.soak
def test_the_demo_runs_its_workload():
    check_demo(sys.executable)


def check_demo(python):
    output = run(python, ROOT / "examples" / "demo.py")
    listed = re.search(r"the ([\d,]+) files", output)[1].replace(",", "")
    assert re.search(rf"^{listed} files, \d+ distinct", output, re.MULTILINE)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("source", "conda"),
    [
        ("wheel", "python=3.11"),
        pytest.param("wheel", "python", marks=pytest.mark.soak),
        pytest.param("wheel", None, marks=pytest.mark.soak),
        pytest.param("git", None, marks=pytest.mark.soak),
    ],
)
def test_an_installed_copy_runs_a_job_outside_the_checkout(source, conda, cold, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (requirement,) = Path("dist").glob("*.whl")
    else:
        shutil.copytree(ROOT, "repo", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        git = (program("git"), "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add everything"]):
            run(*git, *arguments)
        requirement = f"git+file://{tmp_path}/repo"
    run(conda_python(conda) if conda else sys.executable, "-m", "venv", "venv")
    # The pinned versions need not have been built for the newest Python.
    pins = () if conda == "python" else ("-c", ROOT / "requirements-dev.txt")
    run("venv/bin/python", "-m", "pip", "install", "-q", "--no-compile", *pins, requirement)
    assert run("venv/bin/dibs", "run", "--", "echo", "hello") == "hello\n"
    assert run("venv/bin/python", "-c", CALL_AND_MEMORY_FILE) == "1 b'kept'\n"
    assert "a test job ran" in run("venv/bin/dibs", "doctor")
    if TIER == "soak":
        check_demo(Path("venv/bin/python").absolute())
    assert list(Path("venv").glob("lib/*/site-packages/dibs/py.typed"))
    # Snakemake comes from this environment and its plugin from the new one, which saves installing the extra.
    (installed := Path("installed").absolute()).mkdir()
    for package in Path("venv").resolve().glob("lib/*/site-packages/*dibs"):
        (installed / package.name).symlink_to(package)
    found = run("env", f"PYTHONPATH={installed}", sys.executable, "-c", FIND_EXECUTOR).split()
    assert len(found) == 2 and all(Path(path).is_relative_to(installed) for path in found)
    Path("t.swf").touch()
    plot = subprocess.run(
        ["venv/bin/dibs", "simulate", "t.swf", "--plot", "x.png"], capture_output=True, text=True
    )
    assert plot.returncode == 2 and "plots extra" in plot.stderr
