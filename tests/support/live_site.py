"""A real site in a temporary home, driven through the installed command and the client."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from dibs import Client
from dibs.system.home import socket_address

DIBS = str(Path(sys.executable).with_name("dibs"))


def until(condition, timeout_s=30):
    """It looks less often as time goes on, since some conditions run a command each time."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, "the condition never came true"
        time.sleep(min(0.3, 0.01 + waited_s / 10))
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(*pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(alive, pids)))


def gate(name):
    """Shell that waits until the test makes a file."""
    return f"until [ -e {name} ]; do sleep 0.02; done"


def pid_in(name):
    """The pid that a job writes to a file."""
    path = Path(name)
    return int(until(lambda: path.exists() and path.read_text().strip()))


class LiveSite:
    def __init__(self, home, prefix=(), **env):
        """The prefix runs each command in another place, or under another account."""
        self.home = Path(home)
        self.env = {"DIBS_HOME": str(home), **env}
        self.prefix = prefix
        self._commands = []

    @cached_property
    def client(self):
        return Client(self.home, token=self.env.get("DIBS_TOKEN"))

    def dibs(self, *arguments, status=0, env=None, **options):
        done = subprocess.run(
            [*self.prefix, DIBS, *map(str, arguments)],
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            timeout=120,
            **{"text": True, **options},
        )
        assert "Traceback" not in str(done.stderr), done.stderr
        assert status in (None, done.returncode), (done.returncode, done.stderr)
        return done

    def spawn(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = subprocess.Popen(
            [*self.prefix, DIBS, *map(str, arguments)], env=os.environ | self.env, **options
        )
        self._commands.append(command)
        return command

    def json(self, *arguments, **options):
        return json.loads(self.dibs(*arguments, "--json", **options).stdout)

    def submit(self, *arguments):
        return self.dibs("submit", *arguments).stdout.strip()

    def sh(self, script, **options):
        return self.client.submit(script, shell=True, **options)

    def start(self, *flags, **options):
        self.dibs("server", "start", *flags, **options)
        return self

    def http(self):
        transport = httpx.HTTPTransport(uds=socket_address(str(self.home / "api.sock")))
        return httpx.Client(transport=transport, base_url="http://dibs", timeout=60, trust_env=False)

    def processes(self, module, home=None):
        """This site's servers, workers or keepers, known by the home on their command line."""
        wanted = [f"dibs.{module}", str(home or self.home)]
        return [p.pid for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[3:5] == wanted]

    def everything(self):
        """The processes of dibs and NATS that have this home, or one inside it, on their command line."""
        return [
            process.pid
            for process in psutil.process_iter(["cmdline"])
            if any(f"{word}/".startswith(f"{self.home}/") for word in process.info["cmdline"] or [])
        ]

    @property
    def server_pid(self):
        (pid,) = self.processes("server")
        return pid

    @property
    def worker_pid(self):
        return self.client.workers()[0]["pid"]

    def close(self):
        for command in self._commands:
            command.kill()
            command.communicate()
        if "client" in vars(self):
            self.client.close()
        # Servers go first, or they would start the others again.
        pids = self.processes("server") + self.everything()
        for pid in pids:
            with suppress(psutil.Error):
                (process := psutil.Process(pid)).suspend()  # A keeper may be about to start a job.
                pids += [child.pid for child in process.children() if child.pid not in pids]
        kill(*pids)
        kill(*self.everything())
        for log in self.home.glob("**/*.log*"):
            assert "Traceback" not in log.read_text(), log.read_text()
