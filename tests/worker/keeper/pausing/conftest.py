"""A real keeper, with the test in the place of its worker."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from dibs.link import unix
from dibs.link.frames import Reader, frame
from dibs.model.protocol.worker_messages import PauseState, Result, SetPaused, Start
from dibs.system.home import Home
from dibs.worker.keeper.protocol import ChangePause, FromKeeper, Launch, Ready
from tests.support.requirements import program

KEY = (1, 0, 1)
IMPATIENT_KEEPER = """
import os
from dibs.worker.keeper import main
from dibs.worker.keeper.pausing import driver_process, gpu_checkpoint, pauser
driver_process.PATIENCE_MS = int(os.environ.get("PATIENCE_MS", driver_process.PATIENCE_MS))
gpu_checkpoint._LEAVING_MS = pauser._WATCH_MS = 100
pauser._MOST_CONTINUED_MS = pauser.PAUSED_GRACE_MS = 1000
{}
main.main()
"""


class RealKeeper:
    key = KEY

    def __init__(self, folder):
        self._home, self._folder = Home(str(folder / "home")), folder
        self._process = self._connection = None
        self._orders, self._gpus = 0, ()

    def run(self, command, gpus=(), mem=None, launch=None, setup="", grace_ms=5000, **fields):
        """Starts the keeper with a line of shell, or a list of words.

        `gpus` are the stand-in's cards, and `setup` is Python that the keeper runs first.
        """
        os.makedirs(self._home.logs)
        with unix.listen(str(self._folder / "sock")) as listener, open("journal", "wb") as journal:
            argv = [sys.executable, "-c", IMPATIENT_KEEPER.format(setup), self._home.path, "keeper"]
            self._process = subprocess.Popen(argv, stdin=listener, stdout=journal)
        self.reconnect()
        self._gpus = tuple(card.uuid for card in gpus)
        argv = [program("bash"), "-c", command] if isinstance(command, str) else command
        grant = (("cpu", 1000), *([("mem", mem)] if mem else []))
        environment = json.dumps(dict(os.environ)).encode()
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)}
        start = Start(KEY, grant, argv, str(Path.cwd()), environment, variables, 0o22, grace_ms, **fields)
        self.send(Launch(start, str(self._folder), **launch or {}))
        return self

    def reconnect(self):
        """Acts as a worker that has died and been replaced, and returns the keeper's greeting."""
        if self._connection:
            self._connection.close()
        self._connection = unix.connect(str(self._folder / "sock"))
        self._connection.settimeout(60)
        self._reader, self._received = Reader(FromKeeper), []
        return self.receive(Ready)

    def send(self, order):
        self._connection.sendall(frame(order))

    def receive(self, kinds):
        while not (found := [one for one in self._received if isinstance(one, kinds)]):
            data = self._connection.recv(65536)
            assert data, "the keeper has died"
            self._received += self._reader.feed(data)
        self._received.remove(found[0])
        return found[0]

    def order(self, paused, spare_bytes=2**30, cpus=(), refusal=None):
        self._orders += 1
        self.send(ChangePause(SetPaused(KEY, self._orders, paused, spare_bytes), self._gpus, cpus, refusal))

    def answer(self):
        """Returns the answer to the latest order, or the result if the attempt ends first."""
        while (
            isinstance(found := self.receive(PauseState | Result), PauseState) and found.number < self._orders
        ):
            pass
        return found

    def pause(self, **more):
        self.order(True, **more)
        return self.answer()

    def resume(self, **more):
        self.order(False, **more)
        return self.answer()

    def outcome(self):
        return self.receive(Result).outcome

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def states(self):
        found = set()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found.add(process.status())
        return found - {psutil.STATUS_ZOMBIE}

    def close(self):
        if self._process:
            self._process.send_signal(signal.SIGSTOP)
            while self.states():
                for process in self.processes():
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._process.kill()
            self._process.wait()
            self._connection.close()


@pytest.fixture
def keeper(tmp_path):
    yield (keeper := RealKeeper(tmp_path))
    keeper.close()
