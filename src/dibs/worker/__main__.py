"""The built-in worker: `python -m dibs.worker HOME NAME SIZE`. It exits when its standard input closes."""

import asyncio
import fcntl
import logging
import os
import sys

import uvloop
from msgspec import json

from dibs.model.home import Home, open_private
from dibs.model.settings import Size
from dibs.worker import linux
from dibs.worker.runner import Runner


async def _work(home: Home, name: str, size: Size) -> None:
    runner = Runner(home, name, size)
    work = asyncio.create_task(runner.run())
    asyncio.get_running_loop().add_reader(sys.stdin, work.cancel)
    try:
        await work
    except asyncio.CancelledError:
        runner.shut_down()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s worker %(levelname)s %(message)s")
    home = Home(sys.argv[1])
    # The worker of a server that was killed may still be on its way out.
    fcntl.flock(open_private(home.worker_lock, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    linux.become_subreaper()
    uvloop.run(_work(home, sys.argv[2], json.decode(sys.argv[3], type=Size)))


if __name__ == "__main__":
    main()
