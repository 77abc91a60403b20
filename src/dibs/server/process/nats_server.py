"""Runs the server's `nats-server`. That process outlives a killed server, and the next server adopts it."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from dibs.model.access.roles import Role
from dibs.model.access.tokens import join_address, split_address
from dibs.model.errors import InvalidError
from dibs.server.process import supervisor
from dibs.server.process.state import ServerProcess
from dibs.system import background, own_logs
from dibs.system.home import Home, open_private, read_saved, save

_DEBOUNCE_S = 0.05
"""Changes that come this close together share one reload."""
_START_TIMEOUT_S = 15.0


def program() -> str:
    if path := shutil.which("nats-server"):
        return path
    hint = "install it with apt install nats-server, from conda-forge, or from github.com/nats-io/nats-server"
    if os.path.exists("/usr/sbin/nats-server"):
        hint += "; there is one in /usr/sbin, which you can add to PATH"
    raise InvalidError("--fleet needs nats-server, which is not on PATH", hint)


def left_running(home: Home) -> tuple[psutil.Process, list[str | None]] | None:
    """Finds a `nats-server` that an earlier server left running, with the addresses that it listens on."""
    with suppress(ValueError, psutil.Error):
        pid, addresses = json.loads(read_saved(home.nats_pid) or b"")
        if (process := psutil.Process(pid)).cmdline()[-1:] == [home.nats_config] and supervisor.alive(
            process
        ):
            return process, addresses
    return None


class NatsServer:
    """Supervises `nats-server`, and reloads its configuration whenever the site's tokens change."""

    def __init__(self, server: ServerProcess, listen: str, cluster: str | None, secret: bytes) -> None:
        """`listen` is the address for clients, and `cluster` for servers. All servers share `secret`."""
        self._server = server
        self._addresses = [listen, cluster]
        self._secret = secret
        self._log = os.path.join(server.home.path, "nats.log")
        self._stale = asyncio.Event()
        self._written = b""
        self._process: psutil.Process | None = None
        self.ready = asyncio.Event()
        host, port = split_address(listen)
        self.address = join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        server.token_cache.on_change.append(self.refresh)

    def refresh(self) -> None:
        self._stale.set()

    def _config(self) -> dict[str, Any]:
        from dibs.link import nats

        server, (listen, cluster) = self._server, self._addresses
        users: list[dict[str, Any]] = [{"nkey": nats.public_key(self._secret)}]
        for token in server.token_cache.workers.values():
            permissions = {
                "publish": [nats.UP + token.id],
                "subscribe": [nats.DOWN + token.id, nats.EVERYONE],
            }
            users.append({"nkey": token.nats_key, "permissions": permissions})
        for token in [token for token in server.token_cache.tokens.values() if token.role is Role.PEER]:
            permissions = {"publish": [nats.PEER_UP + token.id], "subscribe": [nats.PEER_DOWN + token.id]}
            users.append({"nkey": token.nats_key, "permissions": permissions})
        tls = {"cert_file": server.home.tls_key, "key_file": server.home.tls_key, "timeout": 10}
        config = {
            "server_name": server.id,
            "listen": listen,
            "tls": tls,
            "authorization": {"users": users, "timeout": 10},
            "max_subscriptions": 4,
            "ping_interval": "20s",
        }
        if cluster:
            routes = [
                f"nats-route://{one.route}" for one in server.servers if one.route and one.id != server.id
            ]
            # A route must show a certificate that the site has signed, and only servers have those.
            trust = {"ca_file": server.home.certificate}
            config["cluster"] = {"name": "dibs", "listen": cluster, "routes": routes, "tls": tls | trust}
        return config

    def _write(self) -> bool:
        """Writes the configuration, and returns False if it has not changed.

        A needless reload is avoided because it can refuse a worker that is just connecting.
        """
        if (config := os.fsencode(json.dumps(self._config(), ensure_ascii=False, indent=1))) == self._written:
            return False
        save(self._server.home.nats_config, config)
        self._written = config
        return True

    async def run(self) -> None:
        """Keeps `nats-server` running and configured, until cancelled."""
        reloading = background.keep_running("configuring NATS", self._keep_current)
        try:
            # dibs rotates the log, because the rotation in nats-server keeps every old file.
            await supervisor.supervise("nats-server", self._start, partial(own_logs.rotate, self._log))
        finally:
            reloading.cancel()

    async def _start(self) -> psutil.Process:
        home, self._process = self._server.home, None
        old = left_running(home)
        if old and old[1] == self._addresses:
            process = old[0]
        else:
            if old:
                await supervisor.end(old[0])
            self._written = b""
            self._write()
            with open(self._log, "ab", opener=open_private) as log:
                argv = [program(), "-c", home.nats_config]
                process = psutil.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True
                )
        try:
            save(home.nats_pid, json.dumps([process.pid, self._addresses]).encode())
            async with asyncio.timeout(_START_TIMEOUT_S):
                while supervisor.alive(process) and not _listens(process, split_address(self.address)[1]):
                    await asyncio.sleep(0.01)
        except BaseException:
            await supervisor.end(process)
            raise
        if supervisor.alive(process):  # Only now is SIGHUP safe. Any earlier, it would kill the process.
            self._process = process
            self.ready.set()
            self.refresh()
        return process

    async def _keep_current(self) -> None:
        while True:
            await self._stale.wait()
            self._stale.clear()
            with suppress(psutil.Error):
                try:
                    if self._process and self._write():
                        self._process.send_signal(signal.SIGHUP)
                except OSError:
                    self._stale.set()
            await asyncio.sleep(_DEBOUNCE_S + len(self._server.token_cache.workers) / 2000)


def _listens(process: psutil.Process, port: int) -> bool:
    with suppress(psutil.Error):
        return any(
            c.status == psutil.CONN_LISTEN and c.laddr[1:] == (port,) for c in process.net_connections("tcp")
        )
    return False
