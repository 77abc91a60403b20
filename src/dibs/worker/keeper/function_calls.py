"""Sees a keeper's calls through, and keeps their host from one to the next."""

import select
from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Pickled, Result
from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.model.text.escaping import printable
from dibs.system import clock
from dibs.worker.keeper import interpreter, interpreter_main, job_process
from dibs.worker.keeper.interpreter import Interpreter
from dibs.worker.keeper.interpreter_reuse import interpreter_signature
from dibs.worker.keeper.pipes import Pipes
from dibs.worker.keeper.process_tree import ProcessTree
from dibs.worker.keeper.protocol import Fetched, Launch, NeedPickle


class FunctionCallRunner:
    def __init__(
        self,
        keeper_id: str,
        logs: str,
        attached: bool,
        poll: select.poll,
        pipes: Pipes,
        send: Callable[[NeedPickle], None],
    ) -> None:
        self._marker, self._logs, self._attached, self._poll = keeper_id, logs, attached, poll
        self._pipes, self._send = pipes, send
        self._host: Interpreter | None = None
        self._started_at = self._cpu_ms = 0
        self._fault: str | None = None
        self.tree: ProcessTree | None = None
        """While a call is being made."""

    @property
    def has_host(self) -> bool:
        return self._host is not None

    def start(self, launch: Launch, now: int, journal: Callable[[], None]) -> None:
        """After an error, call `cool`."""
        self._started_at, self._fault = now, None
        if (warm := self._host) and warm.kind == interpreter_signature(launch):
            journal()
        else:
            self.cool()
            with ExitStack() as stack:
                process, at_home = interpreter.process(launch, stack)
                process.make_workspace()
                warm = self._host = Interpreter(launch, self._logs, self._attached, self._poll, self._pipes)
                journal()
                warm.spawn(process, at_home, self._marker)
        self._cpu_ms = warm.cpu_ms
        warm.begin(launch)
        self.tree = ProcessTree(launch.start, warm.pid, self._started_at, warm.sample_at)

    def cool(self) -> None:
        if self._host:
            self._host.end()
            self._host = None

    def worker_left(self) -> None:
        """The next worker will not count the host's room, so the host must not stay."""
        if self._host and self.tree:
            self._host.launch.last_call = True
        else:
            self.cool()

    def ask(self) -> None:
        if self._host and self._host.wanted:
            self._send(NeedPickle(self._host.launch.start.key, self._host.wanted))

    def fetched(self, fetched: Fetched) -> None:
        if self._host and self.tree and self._host.wanted and self.tree.key == fetched.key:
            if fetched.trouble:
                self.tree.stop(Reason.PREPARE, fetched.trouble, 0)
            else:
                self._give(self.tree, self._host.give_pickle, Reason.PREPARE)

    def _give(self, tree: ProcessTree, give: Callable[[], None], reason: Reason) -> None:
        try:
            give()
        except OSError as error:
            tree.stop(reason, f"its worker cannot hold a large pickle: {error.strerror}", 0)

    def advance(self, ready: dict[int, int]) -> Result | None:
        if (warm := self._host) is None:
            return None
        for kind, body in warm.answers(ready):
            if self.tree and not self.tree.stopping:
                result = self._answered(warm, self.tree, kind, body)
                if result or self._host is not warm:
                    return result
        if self.tree is None:
            if warm.hung_up:
                self.cool()
            return None
        if result := self.tree.advance():
            return self._died(warm, result)
        return None

    def _answered(self, warm: Interpreter, tree: ProcessTree, kind: int, body: bytes) -> Result | None:
        if kind in (interpreter_main.RETURNED, interpreter_main.RAISED):
            return self._replied(warm, tree, kind == interpreter_main.RAISED, body)
        call, text = warm.launch.start.call, body.decode(errors="replace")
        if kind == interpreter_main.FAULT:
            self._fault = printable(text[:1000])
        elif kind == interpreter_main.WRITE:
            self._give(tree, warm.give_reply_file, Reason.OUTPUT)
        elif (
            kind == interpreter_main.READ
            and call
            and text
            and text in (call.function.digest, call.arguments.digest)
        ):
            warm.wanted = text
            self.ask()
        elif kind == interpreter_main.STALE and warm.calls > 1:
            return self._start_again(warm, tree)
        else:
            tree.stop(Reason.SPAWN, printable(text[:1000]), 0)
        return None

    def _start_again(self, stale: Interpreter, tree: ProcessTree) -> Result | None:
        launch, stale.launch.start.limit_ms = stale.launch, tree.limit_ms
        self.cool()
        try:
            self.start(launch, self._started_at, lambda: None)
        except (job_process.SpawnError, OSError) as error:
            self.cool()
            self.tree, detail = None, getattr(error, "detail", None) or f"it cannot start a host: {error}"
            return Result(tree.key, self._started_at, Outcome(clock.now(), Reason.SPAWN, detail=detail))
        return None

    def _replied(self, warm: Interpreter, tree: ProcessTree, raised: bool, reply: bytes) -> Result:
        warm.finish()
        self.tree, warm.sample_at = None, tree.sample_at
        if warm.launch.last_call:
            self.cool()
        outcome = Outcome(
            *(clock.now(), Reason.EXIT if raised else None, int(raised), self._fault),
            *(tree.peak_bytes or None, max(0, warm.cpu_ms - self._cpu_ms)),
        )
        return Result(tree.key, self._started_at, outcome, Pickled(reply))

    def _died(self, warm: Interpreter, result: Result) -> Result:
        self.tree, outcome = None, result.outcome
        self.cool()
        if outcome.reason in (None, Reason.EXIT):
            detail = f"its interpreter exited with status {outcome.exit_code}"
            outcome = replace(outcome, reason=Reason.EXIT, detail=detail)
        result.outcome = replace(outcome, cpu_ms=max(0, (outcome.cpu_ms or 0) - self._cpu_ms))
        return result
