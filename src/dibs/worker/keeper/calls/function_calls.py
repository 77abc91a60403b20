"""Runs a keeper's function calls, and keeps their interpreter alive from one call to the next."""

import select
from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Pickled, Result
from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.model.text.escaping import printable
from dibs.system import clock
from dibs.worker.keeper import job_process
from dibs.worker.keeper.calls import interpreter_main
from dibs.worker.keeper.calls.interpreter import Interpreter, plan_process
from dibs.worker.keeper.calls.interpreter_reuse import interpreter_signature
from dibs.worker.keeper.pipes import Pipes
from dibs.worker.keeper.process_tree import ProcessTree
from dibs.worker.keeper.protocol import Fetched, Launch, NeedPickle


class FunctionCallRunner:
    """Hands function calls to an `Interpreter`, which it starts, and turns the answers into results."""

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
        self._interpreter: Interpreter | None = None
        self._started_at = self._cpu_ms = 0
        self._fault: str | None = None
        self.tree: ProcessTree | None = None
        """The processes of the running function call, or None between calls."""

    @property
    def has_interpreter(self) -> bool:
        return self._interpreter is not None

    def start(self, launch: Launch, now: int, journal: Callable[[], None]) -> None:
        """Starts a function call.

        `journal` is called before it begins. After an error, stop the interpreter.
        """
        self._started_at, self._fault = now, None
        if (interpreter := self._interpreter) and interpreter.signature == interpreter_signature(launch):
            journal()
        else:
            self.stop_interpreter()
            with ExitStack() as stack:
                process, at_home = plan_process(launch, stack)
                process.make_workspace()
                process.confine()
                interpreter = self._interpreter = Interpreter(
                    launch, self._logs, self._attached, self._poll, self._pipes
                )
                journal()
                interpreter.spawn(process, at_home, self._marker)
        self._cpu_ms = interpreter.cpu_ms
        interpreter.begin(launch)
        self.tree = ProcessTree(
            launch.start, interpreter.pid, self._started_at, interpreter.sample_at, self._cpu_ms
        )

    def stop_interpreter(self) -> None:
        if self._interpreter:
            self._interpreter.end()
            self._interpreter = None

    def worker_left(self) -> None:
        """Stops the interpreter, at once or after its call: the next worker would not count its resources."""
        if self._interpreter and self.tree:
            self._interpreter.launch.last_call = True
        else:
            self.stop_interpreter()

    def request_pickle(self) -> None:
        """Asks the worker for the pickle that the interpreter is waiting for, if there is one."""
        if self._interpreter and self._interpreter.wanted:
            self._send(NeedPickle(self._interpreter.launch.start.key, self._interpreter.wanted))

    def fetched(self, fetched: Fetched) -> None:
        if self._interpreter and self.tree and self._interpreter.wanted and self.tree.key == fetched.key:
            if fetched.trouble:
                self.tree.stop(Reason.PREPARE, fetched.trouble, 0)
            else:
                self._pass_file(self.tree, self._interpreter.give_pickle, Reason.PREPARE)

    def _pass_file(self, tree: ProcessTree, give: Callable[[], None], reason: Reason) -> None:
        try:
            give()
        except OSError as error:
            tree.stop(reason, f"its worker cannot hold a large pickle: {error.strerror}", 0)

    def advance(self, ready: dict[int, int]) -> Result | None:
        """Handles the interpreter's answers, and returns the result once the function call has ended."""
        if (interpreter := self._interpreter) is None:
            return None
        for kind, body in interpreter.answers(ready):
            if self.tree and not self.tree.stopping:
                result = self._on_answer(interpreter, self.tree, kind, body)
                if result or self._interpreter is not interpreter:
                    return result
        if self.tree is None:
            if interpreter.hung_up:
                self.stop_interpreter()
            return None
        if result := self.tree.advance():
            return self._on_exit(interpreter, result)
        return None

    def _on_answer(
        self, interpreter: Interpreter, tree: ProcessTree, kind: int, body: bytes
    ) -> Result | None:
        if kind in (interpreter_main.RETURNED, interpreter_main.RAISED):
            return self._on_reply(interpreter, tree, kind == interpreter_main.RAISED, body)
        call, text = interpreter.launch.start.call, body.decode(errors="replace")
        if kind == interpreter_main.FAULT:
            self._fault = printable(text[:1000])
        elif kind == interpreter_main.WRITE:
            self._pass_file(tree, interpreter.give_reply_file, Reason.OUTPUT)
        elif (
            kind == interpreter_main.READ
            and call
            and text
            and text
            in (call.function.digest, call.arguments.digest, call.initializer and call.initializer.digest)
        ):
            interpreter.wanted = text
            self.request_pickle()
        elif kind == interpreter_main.STALE and interpreter.calls > 1:
            return self._restart(interpreter, tree)
        else:
            tree.stop(Reason.SPAWN, printable(text[:1000]), 0)
        return None

    def _restart(self, stale: Interpreter, tree: ProcessTree) -> Result | None:
        """Runs the function call in a new interpreter, because earlier calls have made this one stale."""
        launch, stale.launch.start.limit_ms = stale.launch, tree.limit_ms
        self.stop_interpreter()
        try:
            self.start(launch, self._started_at, lambda: None)
        except (job_process.SpawnError, OSError) as error:
            self.stop_interpreter()
            self.tree = None
            detail = getattr(error, "detail", None) or f"it cannot start an interpreter: {error}"
            return Result(tree.key, self._started_at, Outcome(clock.now(), Reason.SPAWN, detail=detail))
        return None

    def _on_reply(self, interpreter: Interpreter, tree: ProcessTree, raised: bool, reply: bytes) -> Result:
        interpreter.finish()
        self.tree, interpreter.sample_at = None, tree.sample_at
        if interpreter.launch.last_call:
            self.stop_interpreter()
        reason, exit_code = (Reason.EXIT, 1) if raised else (None, 0)
        cpu_ms = max(0, interpreter.cpu_ms - self._cpu_ms)
        outcome = Outcome(clock.now(), reason, exit_code, self._fault, tree.peak_bytes or None, cpu_ms)
        return Result(tree.key, self._started_at, outcome, Pickled(reply))

    def _on_exit(self, interpreter: Interpreter, result: Result) -> Result:
        self.tree, outcome = None, result.outcome
        self.stop_interpreter()
        if outcome.reason in (None, Reason.EXIT):
            detail = f"its interpreter exited with status {outcome.exit_code}"
            outcome = replace(outcome, reason=Reason.EXIT, detail=detail)
        result.outcome = replace(outcome, cpu_ms=max(0, (outcome.cpu_ms or 0) - self._cpu_ms))
        return result
