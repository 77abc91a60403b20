"""A real site of several homes: servers, workers and people, each as if on a machine of its own."""

import json
import os
import ssl
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.support.live_site import LiveSite, until
from tests.support.requirements import program


class Fleet:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._stack = ExitStack()
        self.leader = self.invitation = None

    def home(self, name, prefix=(), **env):
        site = LiveSite(self.folder / name, prefix, **env)
        self._stack.callback(site.close)
        return site

    def server(self, *flags, name="server", host="127.0.0.1", worker=False, site=None, **options):
        path = f"{os.environ['PATH']}:{os.path.dirname(program('nats-server'))}"
        site = site or self.home(name, **options)
        site.env["PATH"] = path
        flags = ("--listen", f"{host}:0", "--fleet", *flags, *["--no-worker"] * (not worker))
        command = site.dibs("server", "start", *flags).stdout.split()
        assert command[:-1] == ["dibs", "worker", "start", "--join"]
        self.leader, self.invitation = self.leader or site, self.invitation or command[-1]
        return site

    def worker(self, name, *flags, cpu=1, token=None, site=None, **options):
        site = site or self.home(name, **options)
        site.dibs("worker", "start", "--join", token or self.invitation, "--name", name, "--cpu", cpu, *flags)
        return site

    def token(self, role, user=None):
        named = ("--user", user) if user else ()
        return self.leader.dibs("token", "create", "--role", role, *named).stdout.strip()

    def person(self, name, role="user", **options):
        return self.home(name, DIBS_TOKEN=self.token(role, name), **options)

    def states(self, site=None):
        return {one["name"]: one["state"] for one in (site or self.leader).client.workers()}

    def await_state(self, name, state, site=None):
        until(lambda: self.states(site).get(name) == state)

    def https(self, token=None):
        """A client that checks the certificate and the host's name, as curl would."""
        tls = ssl.create_default_context(cafile=self.leader.home / "site.crt")
        headers = {"authorization": f"Bearer {token}"} if token else {}
        url = self.leader.json("server", "status")["url"]
        return self._stack.enter_context(
            httpx.Client(base_url=url, verify=tls, headers=headers, trust_env=False)
        )

    def close(self):
        self._stack.close()


def worker_pid(site):
    (pid,) = site.processes("worker", site.home / "joined")
    return pid


def nats_pid(site):
    return json.loads((site.home / "nats.pid").read_text())[0]


def credential(site):
    return json.loads((site.home / "joined" / "worker.json").read_text())["token"]
