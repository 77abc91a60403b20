"""The server's entry point, `python -m dibs.server HOME MODE`, which `dibs.system.daemon` describes.

The server remembers the flags that it is started with. A start without flags uses those of the last start.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress

import dibs
from dibs.client.http.autostart import FLAGS_VARIABLE
from dibs.model.errors import BusyError
from dibs.system import daemon, process_limits, visible_gpus
from dibs.system.home import Home

_RESTART_VARIABLE = "DIBS_RESTART_FLAGS"
"""This variable carries the flags, as JSON, from a server that restarts to its successor."""


def _load_numpy() -> None:
    """Imports numpy with one OpenBLAS thread. By default it starts an unused, spinning thread per core."""
    name = "OPENBLAS_NUM_THREADS"
    before, os.environ[name] = os.environ.get(name), "1"
    import numpy  # noqa: F401

    del os.environ[name]
    if before is not None:
        os.environ[name] = before


def _serve(home: Home, mode: str, ready: daemon.Ready) -> None:
    flags, restart = os.environ.pop(FLAGS_VARIABLE, None), os.environ.pop(_RESTART_VARIABLE, None)
    if not daemon.lock(home.server_lock, 0.1, dibs.__version__):
        raise BusyError(f"a server is already running in {home.path}")
    if flags is None and restart is None and mode != daemon.FOREGROUND:
        # Any dibs command may have started this server, even one under taskset, so undo CPU pinning.
        process_limits.unpin()
    _load_numpy()
    import uvloop

    from dibs.config import load
    from dibs.server.process import disk_reserve
    from dibs.server.process.lifecycle import ServerLifecycle

    disk_reserve.prepare(home)
    start = load.LastStart(json.loads(flags or "{}"), visible_gpus.listed())
    if not flags:
        start = load.last_start(home) or start
    if restart:
        start.flags = json.loads(restart)
    # Nobody is there to correct the file at boot, nor between the two halves of a restart.
    unattended = not flags and (mode == daemon.FOREGROUND or bool(restart))
    start.config, settings = load.for_start(home, start, unattended)

    def serving_now(fields: Mapping[str, object]) -> None:
        # A full disk must not keep the server from starting as it last did.
        with nullcontext() if flags else suppress(OSError):
            load.remember(home, start)
        ready(fields)

    async def serve() -> Mapping[str, object] | None:
        lifecycle = ServerLifecycle(home, settings, start)
        return await lifecycle.run(bool(flags), mode == daemon.CANCELLING, serving_now)

    if (next_flags := uvloop.run(serve())) is not None:
        _start_again(home, mode, next_flags)


def _start_again(home: Home, mode: str, flags: Mapping[str, object]) -> None:
    """Replaces this process with a new server, which runs the code that is installed at present.

    A server in the foreground keeps its process id, so systemd, the cron script or a terminal goes on
    supervising it.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # No command is waiting for the new server's report.
    argv = daemon.argv("dibs.server", home, mode if mode == daemon.FOREGROUND else daemon.BACKGROUND)
    os.execve(argv[0], argv, os.environ | {_RESTART_VARIABLE: json.dumps(flags)})


if __name__ == "__main__":
    sys.exit(daemon.run("server", _serve))
