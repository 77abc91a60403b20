"""The keeper process: `python -m dibs.worker.keeper HOME ID [attached]`.

A keeper owns one attempt at a time, and runs it to the end even if its worker dies. A new worker finds the
keeper by its socket. That socket is the keeper's standard input, and its journal is its standard output. An
attached keeper, which runs under another account than its worker, also gets its log folder as descriptor 3.
"""

import errno
import os
import select
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from functools import cached_property

from msgspec.structs import replace

from dibs.link.frames import Reader, frame
from dibs.model import limits
from dibs.model.errors import unexpected
from dibs.model.jobs import batch_runtime
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    Limit,
    Notice,
    Recall,
    Result,
    SendSignal,
    StopAttempt,
    WriteInput,
)
from dibs.model.records import AttemptKey, Outcome
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER
from dibs.system import clock
from dibs.system.home import Home
from dibs.worker.containers import engines
from dibs.worker.keeper import job_environment, job_process
from dibs.worker.keeper.calls.function_calls import FunctionCallRunner
from dibs.worker.keeper.journal import Begun, Journal
from dibs.worker.keeper.log_files import RETRY_MS, LogFiles
from dibs.worker.keeper.meter import Meter
from dibs.worker.keeper.pausing.pauser import Pauser
from dibs.worker.keeper.pipes import InputPipe, Pipes
from dibs.worker.keeper.prefetch import PrefetchQueue
from dibs.worker.keeper.process_tree import ProcessTree, kill_all
from dibs.worker.keeper.protocol import (
    AttemptOrder,
    ChangePause,
    Declined,
    Enter,
    Fetched,
    FromKeeper,
    Launch,
    Measure,
    Measured,
    NeedPickle,
    OverGpuMemory,
    PrefetchTasks,
    Ready,
    Retire,
    Stalled,
    StopInterpreter,
    ToKeeper,
)
from dibs.worker.keeper.terminal import Terminal
from dibs.worker.keeper.user_signals import deliver_signal
from dibs.worker.machine import linux

_LOGS_FD = 3


class _CurrentAttempt:
    """A keeper's current attempt, from its start until its output is stored and its result is sent."""

    # A short attempt changes few of these, so they are not set for each.
    journalled = stopped = False
    container: tuple[str, str, str | None] | None = None
    container_home: str | None = None
    terminal: Terminal | None = None
    input: InputPipe | None = None
    guests: set[int] | None = None
    pauser: Pauser | None = None
    result: Result | None = None
    """The result, which is set once the attempt's processes have gone."""

    def __init__(self, launch: Launch, logs: LogFiles, keeper_id: str) -> None:
        self.launch, self.logs = launch, logs
        self.key, self.limit_ms = launch.start.key, launch.start.limit_ms
        self.started_at, self.began = clock.now(), clock.steady()
        if launch.engine and (home := job_process.container_home(launch, keeper_id)):
            self.container = launch.engine, engines.name(keeper_id, launch.start), launch.account
            self.container_home = home

    @cached_property
    def meter(self) -> Meter:
        return Meter(self.container, self.began)

    def close_input(self) -> None:
        if self.terminal:
            self.terminal.close()
        if self.input:
            self.input.close()

    @property
    def is_paused(self) -> bool:
        return self.pauser is not None and self.pauser.holds

    @property
    def may_wait(self) -> bool:
        """Whether the attempt may keep its capacity while its output waits for space on the disk."""
        ran_ms = clock.steady() - self.began - (self.pauser.paused_ms if self.pauser else 0)
        return not (self.stopped or self.logs.error == errno.EFBIG) and ran_ms < (self.limit_ms or NEVER)


class Keeper:
    """The keeper's event loop, which serves its worker, stores output and watches the attempt's processes."""

    def __init__(self, home: Home, keeper_id: str, attached: bool) -> None:
        self._logs = f"/proc/self/fd/{_LOGS_FD}" if attached else home.logs
        self._attached = attached
        self._id, self._pid = keeper_id, os.getpid()
        self._journal = Journal(os.dup(1))
        os.dup2(2, 1)
        self._listener = socket.socket(fileno=0)
        self._worker: socket.socket | None = None
        self._reader = Reader[ToKeeper](ToKeeper)
        self._attempt: _CurrentAttempt | None = None
        self._tree: ProcessTree | None = None
        self._stall: int | None = None
        self._prefetch = PrefetchQueue(self._send)
        self._unsent: list[bytes] = []
        self._tunnels: list[int] = []
        """The sockets that have arrived ahead of their `Enter`."""
        self._poll = select.poll()
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._poll.register(self._signals, select.POLLIN)
        self._poll.register(self._listener, select.POLLIN)
        self._pipes = Pipes(self._poll)
        self._calls = FunctionCallRunner(keeper_id, self._logs, attached, self._poll, self._pipes, self._ask)

    def run(self) -> None:
        self._accept()
        while self._attempt or self._worker or self._journal.unwritten:
            if self._unsent and not self._prefetch.report_can_wait:
                self._flush()
            ready = dict(self._poll.poll(self._wait_ms()))
            if self._signals in ready:
                os.read(self._signals, 4096)
            self._store_output(self._pipes.are_readable(ready))
            if result := self._calls.advance(ready):
                if not (result.reply and result.reply.data):
                    # The worker has a reply's file to store, or a lost interpreter to account for.
                    self._prefetch.drop()
                self._ended(result)
                self._start_prefetched()
            if self._worker and self._worker.fileno() in ready:
                self._receive(self._worker)
            elif self._listener.fileno() in ready:
                self._accept()
            if self._attempt and self._attempt.input and (taken := self._attempt.input.relay()):
                self._send(taken)
            if self._attempt and self._attempt.pauser and (tree := self._tree or self._calls.tree):
                self._attempt.pauser.advance(tree)
            if self._tree and (result := self._tree.advance()):
                self._tree = None
                self._ended(result)
                self._start_prefetched()
            elif self._attempt and self._attempt.result:
                self._finish(self._attempt, self._attempt.result)
            self._write_results()
            self._prefetch.drop_if_late(clock.now())

    def _wait_ms(self) -> int | None:
        now, attempt, tree = clock.steady(), self._attempt, self._tree or self._calls.tree
        due_at = min(
            self._pipes.deferred_until,
            tree.due_at if tree else NEVER,
            attempt.logs.flush_at if attempt else NEVER,
            attempt.pauser.due_at if attempt and attempt.pauser else NEVER,
            now + RETRY_MS if self._stall or self._journal.unwritten else NEVER,
            now + self._prefetch.late_at - clock.now() if self._prefetch.waiting else NEVER,
        )
        return None if due_at == NEVER else due_at - now if due_at > now else 0

    def _store_output(self, readable: bool, everything: bool = False) -> None:
        """Moves output from the pipes to the logs. What an idle interpreter prints is dropped."""
        attempt = self._attempt
        for stream, data in self._pipes.read(everything) if readable else ():
            if attempt:
                attempt.logs.add(stream, data)
        if attempt and (attempt.logs.error or attempt.logs.flush_at != NEVER):
            attempt.logs.flush()
        if attempt and attempt.terminal:
            attempt.terminal.relay()
        if (error := attempt.logs.error if attempt else None) != self._stall:
            self._stall = error
            self._pipes.pause(error is not None)
            self._report_stall()
            if error == errno.EFBIG and (tree := self._tree or self._calls.tree):  # Waiting cannot help.
                tree.stop(Reason.OUTPUT, "its log has reached the largest size that its worker may write")

    def _report_stall(self) -> None:
        if self._attempt and self._attempt.launch.hears_stalls:
            self._send(Stalled(self._stall))

    def _accept(self) -> None:
        """Accepts a worker. The next one is accepted only after everything that this one sent is handled."""
        self._worker, _ = self._listener.accept()
        self._reader = Reader[ToKeeper](ToKeeper, lambda order: None)
        self._poll.unregister(self._listener)
        self._poll.register(self._worker, select.POLLIN)
        ready = Ready(
            self._journal.unwritten, self._attempt is None, self._pid, has_tunnels=True, can_pause=True
        )
        if pauser := self._attempt and self._attempt.pauser:
            ready.last_change, ready.pause_state = pauser.change, pauser.answer
        self._send(ready)
        self._calls.request_pickle()
        if self._stall:
            self._report_stall()

    def _receive(self, worker: socket.socket) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(worker, 65536, 1)
        except ConnectionError:
            data, fds = b"", []
        for fd in fds:
            os.set_inheritable(fd, False)
            self._tunnels.append(fd)
        if not data:
            self._poll.unregister(worker)
            self._poll.register(self._listener, select.POLLIN)
            worker.close()
            self._worker = None
            self._calls.worker_left()
            self._prefetch.drop()
            self._unsent.clear()
        for order in self._reader.feed(data):
            if isinstance(order, Launch):
                self._prefetch.begin(order.start.key)
                self._start(order)
            elif isinstance(order, PrefetchTasks):
                self._prefetch.add(order)
                self._start_prefetched()
            elif isinstance(order, Retire):
                self._calls.stop_interpreter()
                sys.exit()
            elif isinstance(order, StopInterpreter):
                self._calls.stop_interpreter()
                self._send(order)
            elif isinstance(order, Measure):
                self._send(self._measure(order.key))
            elif isinstance(order, Enter):
                self._enter(order)
            elif isinstance(order, Fetched):
                self._calls.fetched(order)
            elif not isinstance(order, Recall) and self._attempt and self._attempt.key == order.key:
                self._control(self._attempt, order)
            elif self._prefetch.waiting:
                self._prefetch.drop()

    def _measure(self, key: AttemptKey) -> Measured:
        attempt, tree = self._attempt, self._tree or self._calls.tree
        return attempt.meter.measure(tree) if attempt and tree and attempt.key == key else Measured(key)

    def _enter(self, order: Enter) -> None:
        if not self._tunnels:  # The kernel drops a descriptor that would be over the keeper's limit.
            return
        fd, attempt, tree = self._tunnels.pop(0), self._attempt, self._tree or self._calls.tree
        try:
            from dibs.worker.keeper.tunnels import process
        except Exception as error:  # dibs may have been upgraded under this keeper, which must keep its job.
            sys.excepthook(type(error), error, error.__traceback__)
            os.close(fd)
            return
        if not (attempt and attempt.key == order.key and tree and tree.command_pid):
            process.refuse(fd)
        elif attempt.is_paused:
            process.refuse(fd, process.PAUSED)
        elif len(tree.guests) >= limits.TUNNEL_PROCESSES:  # Their own memory does not count as the job's.
            process.refuse(fd, process.TOO_MANY)
        elif pid := process.start(fd, attempt.launch, self._id, tree.command_pid):
            tree.add_guest(pid, lambda: process.on_last_exit(attempt.launch, tree))
            attempt.guests = tree.guests

    def _start_prefetched(self) -> None:
        while self._prefetch.waiting and not self._attempt:
            self._start(self._prefetch.take())

    def _control(self, attempt: _CurrentAttempt, order: AttemptOrder) -> None:
        """Applies an order to the running attempt."""
        tree = self._tree or self._calls.tree
        if isinstance(order, Limit):
            attempt.limit_ms = order.limit_ms
            if tree:
                tree.limit_ms = order.limit_ms
        elif isinstance(order, StopAttempt):
            attempt.stopped = True
            if tree:
                tree.stop(Reason.CANCELLED, grace_ms=order.grace_ms)
            if attempt.terminal:
                attempt.terminal.close()  # A shell ignores TERM, but not a hang-up.
        elif isinstance(order, Notice):
            line = f"\r\ndibs: {order.text}\r\n" if attempt.terminal else f"dibs: {order.text}\n"
            attempt.logs.add(0 if attempt.terminal else 1, line.encode())
        elif isinstance(order, SendSignal):
            if tree and not (attempt.is_paused and order.name == signal.SIGCONT.name):
                pids = attempt.meter.container_pids() or tree.command_pids()
                deliver_signal(order, pids, batch_runtime.is_script(attempt.launch.start.argv), tree.guests)
        elif isinstance(order, OverGpuMemory):
            if tree:  # With a grace period it could take what its neighbour is about to need.
                tree.stop(Reason.GPU_MEMORY, order.detail, grace_ms=0)
        elif isinstance(order, WriteInput):
            if attempt.input:
                attempt.input.take(order)
        elif isinstance(order, ChangePause):
            if self._prefetch.waiting:
                self._prefetch.drop()
            if attempt.pauser:
                attempt.pauser.take(order)
            elif tree:
                attempt.pauser = Pauser(attempt.launch, tree, attempt.meter, order, self._send)
        elif attempt.terminal:
            attempt.terminal.type(order)

    def _start(self, launch: Launch) -> None:
        start = launch.start
        if launch.confinement:
            start.variables |= job_environment.of_confinement(launch)
        logs = LogFiles(self._logs, start, self._attached)
        attempt = self._attempt = _CurrentAttempt(launch, logs, self._id)
        try:
            if start.call:
                self._calls.start(launch, attempt.started_at, self._journal_start)
            else:
                self._spawn(attempt)
        except Exception as error:
            if result := self._failed_to_start(attempt, error):
                self._ended(result)

    def _journal_start(self) -> None:
        attempt = self._attempt
        assert attempt
        launch, start = attempt.launch, attempt.launch.start
        self._journal.write(
            Begun(
                start.key,
                attempt.started_at,
                start.grant,
                self._pid,
                attempt.container,
                attempt.container_home,
                start.grace_ms,
                launch.cpus,
            )
        )
        attempt.journalled = True

    def _spawn(self, attempt: _CurrentAttempt) -> None:
        start = attempt.launch.start
        self._write_results()  # Setting a command up may wait for a slow file system.
        self._calls.stop_interpreter()
        self._pipes.close()
        with ExitStack() as stack:
            process = job_process.JobProcess(attempt.launch, stack)
            process.make_workspace()
            if start.log_file:
                from dibs.worker.keeper.user_log import UserLog

                attempt.logs.user_log = UserLog(attempt.launch, process.account)
            process.confine()
            output, terminal, piped = [], None, None
            if start.stdin_pipe:
                attempt.input = InputPipe(start.key, process.account, self._poll, stack)
                piped = attempt.input.theirs
            if start.terminal:
                attempt.terminal = Terminal(start.terminal, attempt.logs, self._poll)
                terminal = attempt.terminal.hand_over(stack)
            else:
                output = self._pipes.open(process.account)
            self._journal_start()
            pid = process.spawn(output, terminal, self._id, piped)
            self._tree = ProcessTree(start, pid, attempt.started_at)
            if output:
                self._pipes.defer_stdout()

    def _failed_to_start(self, attempt: _CurrentAttempt, error: Exception) -> Result | None:
        """Cleans up after a failed start.

        An attempt that is in the journal needs a result, which is returned. Any other goes back to the
        server.
        """
        machine_fault = job_process.is_machine_fault(error)
        if not isinstance(error, job_process.SpawnError | OSError):
            sys.excepthook(type(error), error, error.__traceback__)
            error = job_process.SpawnError(unexpected(error))
        self._calls.stop_interpreter()
        self._tree = None
        kill_all()
        if attempt.journalled:
            if isinstance(error, OSError):
                error = job_process.SpawnError(str(error.strerror))
            outcome = Outcome(attempt.started_at, Reason.SPAWN, error.exit_code, error.detail)
            return Result(attempt.key, attempt.started_at, outcome, machine_fault=machine_fault)
        attempt.close_input()
        if attempt.logs.user_log:
            attempt.logs.user_log.close()
        self._attempt = None
        self._prefetch.drop()
        if isinstance(error, OSError):
            self._send(Declined(attempt.key, f"it cannot write to its disk: {error.strerror}"))
        else:
            whole_job = attempt.launch.start.same_folder
            self._send(CannotRunHere(attempt.key, error.detail, whole_job, machine_fault=machine_fault))
        return None

    def _ended(self, result: Result) -> None:
        """Cleans up once the attempt's processes have gone, apart from an interpreter that stays."""
        attempt = self._attempt
        assert attempt
        if attempt.pauser:
            attempt.pauser.close()
            if attempt.pauser.holds:  # A function call has returned, and its interpreter may be off its GPU.
                self._calls.stop_interpreter()
        if attempt.guests:
            from dibs.worker.keeper.tunnels import process

            process.end_all(attempt.guests)
        if attempt.launch.confinement:
            result.outcome = job_process.confiner().explain(result.outcome)
        if attempt.container:
            result.outcome = attempt.meter.corrected(result.outcome)
            killed = result.outcome.exit_code == 128 + signal.SIGKILL
            if killed and engines.ran_out_of_memory(*attempt.container):
                detail = "its container ran out of memory"
                result.outcome = replace(result.outcome, reason=Reason.MEMORY, detail=detail)
            engines.remove(*attempt.container)
            kill_all()  # A rootless podman may have left a process, which the next job must not own.
            shutil.rmtree(attempt.container_home or "", ignore_errors=True)
        attempt.close_input()
        self._store_output(readable=True, everything=True)
        if not self._calls.has_interpreter:
            self._pipes.close()
        attempt.result = result
        if self._stall:
            self._prefetch.drop()
        self._finish(attempt, result)

    def _finish(self, attempt: _CurrentAttempt, result: Result) -> None:
        """Queues the result for the journal and the worker, unless output is still waiting for the disk."""
        if self._stall and attempt.may_wait:
            return
        result.outcome = attempt.logs.close(result.outcome, attempt.stopped)
        result.ran_ms = clock.steady() - attempt.began + attempt.launch.start.prepared_ms
        self._attempt = None
        if self._stall:
            self._store_output(readable=False)
        encoded = self._journal.add(result)
        self._prefetch.drop_if_late(clock.now())
        if self._worker:
            self._unsent.append(encoded)

    def _write_results(self) -> None:
        """Journals the results. One that a full disk refuses stays in memory, and keeps the keeper alive."""
        if self._journal.unwritten:
            with suppress(OSError):
                self._journal.write()

    def _send(self, message: FromKeeper) -> None:
        if self._worker:
            self._unsent.append(frame(message))

    def _ask(self, request: NeedPickle) -> None:
        """Sends a request at once, with any results that were being saved up, as a call waits for it."""
        self._send(request)
        if self._worker:
            self._flush()

    def _flush(self) -> None:
        assert self._worker
        self._write_results()
        with suppress(OSError):
            self._worker.sendall(b"".join(self._unsent))
        self._unsent.clear()


def main() -> None:
    if os.getsid(0) != os.getpid():  # conda's Python cannot ask posix_spawn for a session.
        os.setsid()
    if attached := sys.argv[3:] == ["attached"]:
        os.set_inheritable(_LOGS_FD, False)
    # Any descriptor that leaked into the keeper would leak into every job.
    os.closerange(_LOGS_FD + attached, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    linux.become_subreaper()
    Keeper(Home(sys.argv[1]), sys.argv[2], attached).run()
