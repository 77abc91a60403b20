"""The server's entry point, `python -m dibs.server HOME MODE`, which `dibs.system.daemon` describes.

The server remembers the flags that it is started with. A start without flags uses those of the last start.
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
    """Imports numpy with one OpenBLAS thread. By default it starts an unused, spinning thread per core."""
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
        # Any dibs command may have started this server, even one under taskset, so undo CPU pinning.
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
