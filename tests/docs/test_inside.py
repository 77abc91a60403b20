"""Follows the pages on debugging, Jupyter and remote editors, with the commands read from the pages."""

import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.browser import chromium
from tests.support.live_site import DIBS, pid_in, until
from tests.support.manual import DOCS
from tests.support.requirements import program
from tests.support.tunnels import free_port, is_listening

JUPYTERLAB = "jupyterlab==4.7.0"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / "how-to" / page).read_text(), re.DOTALL)


class Shell:
    """Runs blocks of a page with the site's `dibs`, and with the programs in the folder `bin` first."""

    def __init__(self, site):
        (own := Path("bin").absolute()).mkdir()
        path = f"{own}:{os.path.dirname(DIBS)}:{os.environ['PATH']}"
        self.env = os.environ | site.env | {"PATH": path, "HOME": os.getcwd()}

    def install(self, name, script):
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)

    def run(self, script):
        return subprocess.check_output(["sh", "-ec", script], env=self.env, input="", text=True, timeout=120)


def test_the_page_on_debugging(shared):
    shell, (beginning, from_python) = Shell(shared), blocks("debug-a-running-job.md", "python")
    shell.install("nvidia-smi", "echo GPU $CUDA_VISIBLE_DEVICES")
    Path("train.py").write_text(f"{beginning}\ndef stuck():\n    while True: signal.pause()\nstuck()")
    Path("checkpoints").mkdir()
    Path("checkpoints/1").touch()
    job = shell.run("dibs submit --gpu 1 -- python train.py").strip()
    pid_in("train.pid")
    look, signal, copy = (block.replace("12", job) for block in blocks("debug-a-running-job.md", "sh"))
    assert shell.run(look) == "GPU 0\n"
    until(lambda: "in stuck" in shell.run(signal))
    shell.run(copy)
    with tarfile.open("checkpoints.tar") as archive:
        assert "checkpoints/1" in archive.getnames()
    assert shell.run(f"python -c {shlex.quote(from_python.replace('12', job))}") == "0 lr: 0.0001\n\n"


@pytest.mark.soak
def test_the_page_on_remote_editors(shared):
    shell, (setup, connect, release) = Shell(shared), blocks("remote-editor.md", "sh")
    program("rsync")
    for name in ("ssh", "scp"):  # OpenSSH looks in the account's home, whatever HOME says.
        shell.install(name, f'exec {program(name)} -F "$HOME/.ssh/config" "$@"')
    Path("src").mkdir()
    Path("src/a.py").write_text("code")
    Path("notes.txt").write_text("notes")
    gpu, lease = shell.run(f"{setup}{connect}echo $id").split()
    workspace = Path(shared.json("lease", "show", lease)["workspace"])
    assert [gpu, *((workspace / name).read_text() for name in ("notes.txt", "src/a.py"))] == [
        "0",
        "notes",
        "code",
    ]
    shell.run(f"id={lease}; {release}")
    assert shared.json("lease", "ls") == []


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_page_on_jupyter_runs_a_cell_from_chromium(shared):
    subprocess.run([sys.executable, "-m", "venv", "lab"], check=True)
    subprocess.run(["lab/bin/pip", "install", "-q", "--no-compile", JUPYTERLAB], check=True)
    shell, (inside, outside) = Shell(shared), (free_port(), free_port())
    # These settings keep JupyterLab from asking the internet for news, updates and extensions.
    quiet = "--LabApp.news_url=None --LabApp.extension_manager=readonly --LabApp.check_for_updates_class="
    quiet += "jupyterlab.NeverCheckForUpdate"
    shell.install("jupyter", f'exec {os.getcwd()}/lab/bin/jupyter "$@" --allow-root {quiet}')
    start, address, forward, cancel = (
        block.replace("8888:", f"{outside}:").replace("8888", str(inside))
        for block in blocks("jupyter.md", "sh")
    )
    shell.env["id"] = job = shell.run(f"{start}echo $id").strip()
    url = until(lambda: shell.run(address).strip(), 120).replace(f":{inside}/", f":{outside}/")
    with (
        subprocess.Popen(["sh", "-c", f"exec {forward}"], env=shell.env) as forwarding,
        chromium() as browser,
    ):
        try:
            until(lambda: is_listening(outside))
            page, sockets = browser.new_page(), []
            page.set_default_timeout(180_000)
            page.on("websocket", lambda socket: sockets.append(socket.url))
            page.goto(url)
            page.locator(".jp-LauncherCard[data-category=Notebook]").click()
            page.get_by_text("| Idle").wait_for()
            page.locator(".jp-Notebook .cm-content").fill(
                "import os; print(6 * 7, os.environ['DIBS_JOB_ID'], os.environ['CUDA_VISIBLE_DEVICES'])"
            )
            page.keyboard.press("Shift+Enter")
            output = page.locator(".jp-OutputArea-output", has_text="42")
            assert output.inner_text().split() == ["42", job, "0"]
            assert any(f":{outside}/api/kernels/" in socket for socket in sockets)
            shell.run(cancel)
            assert forwarding.wait(120) == 0
        finally:
            forwarding.kill()
