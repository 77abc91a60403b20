"""What a newcomer does first."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.requirements import program

ROOT = Path(__file__).parent.parent
FIND_EXECUTOR = """
import inspect, sys
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry
executor = ExecutorPluginRegistry().get_plugin("dibs").executor
print(inspect.getfile(executor), sys.modules["snakemake_executor_plugin_dibs"].__file__)
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_the_demo_runs_its_workload():
    output = run(sys.executable, ROOT / "examples" / "demo.py")
    listed = re.search(r"the ([\d,]+) files", output)[1].replace(",", "")
    assert re.search(rf"^{listed} files, \d+ distinct", output, re.MULTILINE)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_installed_copy_runs_a_job_outside_the_checkout(source, cold, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (requirement,) = Path("dist").glob("*.whl")
    else:
        shutil.copytree(ROOT, "repo", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        git = (program("git"), "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add everything"]):
            run(*git, *arguments)
        requirement = f"git+file://{tmp_path}/repo"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = (sys.executable, "-m", "pip", "--python", "venv/bin/python")
    run(*pip, "install", "-q", "--no-compile", "-c", ROOT / "requirements-dev.txt", requirement)
    assert run("venv/bin/dibs", "run", "--", "echo", "hello") == "hello\n"
    assert list(Path("venv").glob("lib/*/site-packages/dibs/py.typed"))
    # Snakemake comes from this environment and its plugin from the new one, which saves installing the extra.
    (installed,) = Path("venv").resolve().glob("lib/*/site-packages")
    found = run("env", f"PYTHONPATH={installed}", sys.executable, "-c", FIND_EXECUTOR).split()
    assert len(found) == 2 and all(Path(path).is_relative_to(installed) for path in found)
    Path("t.swf").touch()
    plot = subprocess.run(
        ["venv/bin/dibs", "simulate", "t.swf", "--plot", "x.png"], capture_output=True, text=True
    )
    assert plot.returncode == 2 and "plots extra" in plot.stderr
