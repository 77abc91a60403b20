"""The server process: `python -m dibs.server HOME MODE`, as `dibs.system.daemon` describes.

Flags that it is given are remembered. Without any, those of the last start apply.
"""

import json
import os
import sys
from collections.abc import Mapping

import dibs
from dibs.client.http.autostart import FLAGS_VARIABLE
from dibs.model.errors import BusyError
from dibs.system import daemon, process_limits
from dibs.system.home import Home


def _load_numpy() -> None:
    """Left alone, its OpenBLAS starts a spinning thread for each core, which the server never uses."""
    name = "OPENBLAS_NUM_THREADS"
    before, os.environ[name] = os.environ.get(name), "1"
    import numpy  # noqa: F401

    del os.environ[name]
    if before is not None:
        os.environ[name] = before


def _serve(home: Home, mode: str, ready: daemon.Ready) -> None:
    flags = os.environ.pop(FLAGS_VARIABLE, None)
    if not daemon.lock(home.server_lock, 0.1, dibs.__version__):
        raise BusyError(f"a server is already running in {home.path}")
    if flags is None and mode != daemon.FOREGROUND:
        # Any command may have started it, even one under taskset.
        process_limits.unpin()
    _load_numpy()
    import uvloop

    from dibs.config import load
    from dibs.server.process import disk_reserve
    from dibs.server.process.lifecycle import ServerLifecycle

    disk_reserve.prepare(home)
    here = load.LastStart(json.loads(flags or "{}"), os.environ.get("CUDA_VISIBLE_DEVICES"))
    start = here if flags else load.last_start(home) or here
    settings = load.settings(home, start.flags)

    def serving_now(fields: Mapping[str, object]) -> None:
        if start is here:
            load.remember(home, start)
        ready(fields)

    async def serve() -> None:
        await ServerLifecycle(home, settings).run(
            start.visible_devices, bool(flags), mode == daemon.CANCELLING, serving_now
        )

    uvloop.run(serve())


if __name__ == "__main__":
    sys.exit(daemon.run("server", _serve))
