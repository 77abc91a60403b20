"""The tunnel process, which a keeper forks for each tunnel into its attempt.

As the keeper's descendant, the process and all that it starts count as the job's. It is a subreaper that
stays until they have gone, so the keeper can tell these *guests* from the job's own processes.
"""

import fcntl
import os
import signal
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

from msgspec import DecodeError, json

from dibs.model import limits
from dibs.model.errors import BusyError, DibsError, InvalidError, JobEndingError, unexpected
from dibs.model.protocol.tunnel_frames import PLACEHOLDER, FrameKind, TunnelRequest
from dibs.worker.keeper import process_tree
from dibs.worker.keeper.job_process import SpawnError, confiner
from dibs.worker.keeper.protocol import Launch
from dibs.worker.keeper.tunnels import port
from dibs.worker.keeper.tunnels.command import TunnelCommand
from dibs.worker.keeper.tunnels.stream import FrameStream
from dibs.worker.machine import linux

_LAST_OUTPUT_S = 0.2
"""A command that ends together with its job gets this long to pass on its output and its exit status."""
_EXIT_S = 1.0
_GIVEN_FDS = 10
_ENDED = JobEndingError("it has ended")
TOO_MANY = BusyError(
    f"{limits.TUNNEL_PROCESSES} tunnels into it are open or have left processes running, which is the limit"
)
PAUSED = InvalidError("it is paused", "`dibs resume` lets it go on")
_NO_MEMORY = DibsError("the command was killed, as it took the job over its memory limit")
_SIGNALS = (signal.SIGTERM, process_tree.EVICT_GUEST)


def refuse(fd: int, error: DibsError = _ENDED) -> None:
    """Answers a tunnel with an error, and closes it."""
    (stream := FrameStream(fd)).fail(error)
    stream.close()


def start(fd: int, launch: Launch, keeper_id: str, job_pid: int) -> int | None:
    """Forks a tunnel process for the socket `fd`, which this closes. Returns its id, if it has started."""

    def fork() -> int:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # The child has no handlers at first.
        try:
            return os.fork() or _run(fd, launch, keeper_id, job_pid)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    try:
        pid = confiner().spawn_guest(fork) if launch.confinement else fork()
    except OSError as error:
        refuse(fd, DibsError(f"its keeper cannot start a process: {error.strerror}"))
        return None
    os.close(fd)
    return pid


def on_last_exit(launch: Launch, tree: process_tree.ProcessTree) -> None:
    """Acts in the keeper when a running attempt has no tunnel process left."""
    if launch.confinement:
        confiner().guests_left()
    if launch.start.argv == PLACEHOLDER:
        tree.finish()


def end_all(pids: Collection[int]) -> None:
    """Ends the tunnel processes of a function call. Its interpreter stays, so nothing else would."""
    process_tree.signal_all(pids, signal.SIGTERM)
    deadline = time.monotonic() + _EXIT_S
    for pid in pids:
        with suppress(ChildProcessError):
            while not os.waitpid(pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    process_tree.signal_all([*linux.descendants(pid), pid], signal.SIGKILL)
                time.sleep(0.01)


def _run(fd: int, launch: Launch, keeper_id: str, job_pid: int) -> NoReturn:
    try:
        # If this process kept the keeper's sockets open, a worker would take a dead keeper for a living one.
        signal.set_wakeup_fd(-1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        # Whatever is opened later then has a higher number than the descriptors that a command is given.
        fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _GIVEN_FDS)
        for low in range(3, _GIVEN_FDS):
            os.dup2(0, low, inheritable=False)
        os.closerange(_GIVEN_FDS, fd)
        os.closerange(fd + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        linux.become_subreaper()
        linux.be_first_to_be_killed()
        stream = FrameStream(fd)
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: _end_soon(stream, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        try:
            _serve(stream, launch, keeper_id, job_pid)
        except DibsError as error:
            stream.fail(error)
        except (SpawnError, OSError) as error:
            stream.fail(DibsError(getattr(error, "detail", None) or str(error)))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            stream.fail(DibsError(unexpected(error)))
        process_tree.kill_all()
    finally:
        os._exit(0)


def _serve(stream: FrameStream, launch: Launch, keeper_id: str, job_pid: int) -> None:
    stream.send(FrameKind.PING)
    if not (first := next(stream.frames(), None)):
        return
    try:
        request = json.decode(first[1], type=TunnelRequest)
    except DecodeError:
        raise InvalidError("its keeper is too old for this kind of tunnel") from None
    if request.action == "connect":
        port.carry(stream, launch, keeper_id, request)
    elif request.action == "wait":
        stream.send(FrameKind.OPENED)
        for _ in stream.frames():
            pass
    else:
        stream.carries_command = True
        TunnelCommand(stream, request).run(launch, keeper_id, job_pid)


def _end_soon(stream: FrameStream, number: int) -> None:
    """Handles a signal from the keeper. The work is left to a thread, as this one may be inside a frame."""

    def end() -> None:
        stream.fail(_ENDED if number == signal.SIGTERM else _NO_MEMORY)
        process_tree.kill_all()
        os._exit(0)

    try:
        threading.Timer(
            _LAST_OUTPUT_S if number == signal.SIGTERM and stream.carries_command else 0, end
        ).start()
    except RuntimeError:  # The job has used up the processes that its account may have.
        end()
