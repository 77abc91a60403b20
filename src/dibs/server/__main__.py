"""The server process: `python -m dibs.server HOME MODE [FLAGS]`.

MODE is `foreground`, `background`, or `cancelling`: in the background, with every job cancelled first.
FLAGS is JSON, and is remembered; without it, those of the last start apply. In the background, the process
detaches and writes one line of JSON to standard output: `{}` once it serves, or else its error.
"""

import fcntl
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from dibs.model.errors import BusyError, DibsError, to_json
from dibs.model.home import Home, open_private

_LAST_SERVER_S = 15
"""How long the last server may take to finish stopping."""


def _lock(home: Home, wait_s: float) -> None:
    fd, deadline = open_private(home.server_lock, os.O_CREAT | os.O_RDWR), time.monotonic() + wait_s
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise BusyError(f"a server is already running in {home.path}") from None
            time.sleep(0.02)


def _serve(home: Home, flags: str | None, cancel_first: bool, ready: Callable[[], None]) -> None:
    import uvloop

    from dibs.server import configuration, serving

    here = configuration.LastStart(json.loads(flags or "{}"), os.environ.get("CUDA_VISIBLE_DEVICES"))
    start = here if flags else configuration.last_start(home) or here
    settings = configuration.settings(home, start.flags)

    def serving_now() -> None:
        if start is here:
            configuration.remember(home, start)
        ready()

    uvloop.run(serving.serve(home, settings, start.visible_devices, cancel_first, serving_now))


def main() -> int:
    home, mode, flags = Home(sys.argv[1]), sys.argv[2], sys.argv[3] if sys.argv[3:] else None
    background = mode != "foreground"
    os.umask(0o077)
    if background and os.fork():
        os._exit(0)  # Whoever started this reaps it at once, and is left with no child.
    answer = os.fdopen(os.dup(1), "w") if background else None
    os.dup2(2, 1)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s server %(levelname)s %(message)s")

    def reply(fields: object) -> None:
        if answer and not answer.closed:
            with suppress(OSError), answer:
                print(json.dumps(fields), file=answer)

    try:
        _lock(home, _LAST_SERVER_S if background else 0)
        _serve(home, flags, mode == "cancelling", lambda: reply({}))
    except (DibsError, OSError) as caught:
        error = caught if isinstance(caught, DibsError) else DibsError(f"the server cannot start: {caught}")
        logging.error("%s", error)
        reply(to_json(error))
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
