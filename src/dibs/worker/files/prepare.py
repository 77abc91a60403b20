"""Prepares an attempt before it runs: lays out its inputs, pulls its image and runs its `--prepare` command.

Pulling the image and the prepare command are called steps. A step runs in a keeper like any attempt, under
the attempt's key with the number negated: (7, 0, -1) prepares (7, 0, 1). Steps do not outlive the worker. The
next worker stops them, and the server has the task prepared again.

A prepare command that has needs of its own waits for a `Start` of its own, which brings its grant.
"""

import asyncio
import os
import threading
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.config.settings import WorkerSettings
from dibs.model.errors import DibsError
from dibs.model.file_trees import StoppedError
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    Discard,
    Files,
    Limit,
    Result,
    Start,
    StopAttempt,
)
from dibs.model.records import AttemptKey, Outcome
from dibs.model.states import Reason
from dibs.model.text.escaping import pack
from dibs.system import clock
from dibs.system.capped_logs import remove_attempts
from dibs.system.home import Home, open_private
from dibs.system.tree_io import DISK_FULL
from dibs.worker.containers import engines
from dibs.worker.files.file_work import FileWork, error_text
from dibs.worker.files.outputs import Collector, kept_folder, marker_path
from dibs.worker.keeper.protocol import Declined, Launch
from dibs.worker.pool.pool import Pool
from dibs.worker.process.state import WorkerStateMachine
from dibs.worker.users import accounts
from dibs.worker.users.run_as import RunAs


class _PrepareSucceeded(Struct):
    """The attempt is ready to run."""

    launch: Launch


class _PrepareFailed(Struct):
    """The attempt has failed, for example because its prepare command did. Its private folder is kept."""

    launch: Launch | None
    outcome: Outcome


class _PrepareStopped(Struct):
    """The attempt was stopped or discarded before it was ready."""


_PrepareResult = _PrepareSucceeded | _PrepareFailed | _PrepareStopped | CannotRunHere | Declined
"""How preparing ended. After `CannotRunHere` or `Declined`, the server takes the task back."""
_StepResult = Result | CannotRunHere | Declined


class PrepareListener(Protocol):
    """Receives the outcome of preparing from a `Preparer`."""

    def on_prepared(self, key: AttemptKey) -> None:
        """An attempt that was sent only to prepare is ready, and waits for the server to start it."""

    def on_not_started(self, refusal: Declined | CannotRunHere) -> None:
        """An attempt could not be prepared on this worker, and goes back to the server."""

    def report_result(self, result: Result) -> None:
        """Reports a final result to the server, and starts any task that takes the attempt's place."""


class _Preparation:
    """One attempt that is being prepared, or is ready and waits to be started."""

    def __init__(self, start: Start) -> None:
        self.start = start
        self.stop = threading.Event()
        self.discarded = False
        """Whether the server has told the worker to forget the attempt, and so expects no answer."""
        self.changed = asyncio.Event()


class Preparer:
    """Prepares the attempts whose `Start` has `files`, and then hands them to the pool."""

    def __init__(
        self,
        home: Home,
        settings: WorkerSettings,
        state: WorkerStateMachine,
        run_as: RunAs,
        pool: Pool,
        files: FileWork,
        collector: Collector,
        listener: PrepareListener,
    ) -> None:
        self._home = home
        self._worker_name = settings.name
        self._state = state
        self._run_as = run_as
        self._pool = pool
        self._files = files
        self._collector = collector
        self._listener = listener
        self._slots = asyncio.Semaphore(settings.prepare_slots)
        self._preparations: dict[AttemptKey, _Preparation] = {}
        self._steps: dict[AttemptKey, asyncio.Future[_StepResult]] = {}
        self._leftover_steps: set[AttemptKey] = set()

    def has(self, key: AttemptKey) -> bool:
        return key in self._preparations

    def start(self, start: Start) -> None:
        """Begins to prepare an attempt. A second Start lets one that was sent with `prepare_only` run."""
        preparation = self._preparations.get(start.key)
        if preparation and not preparation.stop.is_set():
            preparation.start = start
            preparation.changed.set()
        else:
            preparation = self._preparations[start.key] = _Preparation(start)
            work = self._prepare_and_start(preparation)
            self._files.enqueue(start.key, work, partial(self._abandon, preparation))

    def control(self, order: StopAttempt | Discard | Limit) -> None:
        """Applies an order to an attempt that is being prepared, and to any step that is running for it."""
        preparation, step_key = self._preparations[order.key], _step_key(order.key)
        if isinstance(order, Limit):
            preparation.start.limit_ms = order.limit_ms
            self._pool.send([Limit(step_key, order.limit_ms)])
            return
        preparation.discarded |= isinstance(order, Discard)
        preparation.stop.set()
        preparation.changed.set()
        self._pool.send([StopAttempt(step_key, order.grace_ms if isinstance(order, StopAttempt) else 0)])

    def step_ended(self, result: _StepResult) -> None:
        self._leftover_steps.discard(result.key)
        if step := self._steps.pop(result.key, None):
            step.set_result(result)

    def add_leftover_step(self, key: AttemptKey) -> None:
        """Notes a running step that an earlier worker started, for `clear_leftovers` to stop."""
        self._leftover_steps.add(key)

    async def clear_leftovers(self) -> None:
        """Stops the steps of an earlier worker, and removes the folders that it was preparing."""
        self._pool.send([StopAttempt(key, 0) for key in self._leftover_steps])
        while self._leftover_steps:
            await asyncio.sleep(0.02)
        for name in [name for name in os.listdir(self._home.keepers) if name.endswith(".staged")]:
            job, position, number = map(int, name.removesuffix(".staged").split("-"))
            if (job, position, number) not in self._collector.pending:
                await self._remove_folder((job, position, number))
            os.unlink(f"{self._home.keepers}/{name}")

    async def _prepare_and_start(self, preparation: _Preparation) -> None:
        key, began = preparation.start.key, clock.steady()
        result = await self._prepare(preparation)
        if isinstance(result, _PrepareSucceeded) and not preparation.start.prepare_only:
            _count_as_run_time(preparation.start, clock.steady() - began)
        while isinstance(result, _PrepareSucceeded) and await self._wait_for_start(preparation):
            result = await self._prepare(preparation)
        if preparation.stop.is_set() or isinstance(result, CannotRunHere | Declined):
            await self._remove_folder(key)
        self._conclude(preparation, result, clock.steady() - began)
        with suppress(OSError):
            os.unlink(marker_path(self._home, key, "staged"))

    async def _wait_for_start(self, preparation: _Preparation) -> bool:
        """Reports an attempt as prepared, and waits until the server starts or stops it.

        Returns whether what is to start is the prepare command.
        """
        done, stop = preparation.start, preparation.stop
        if done.prepare_only and not stop.is_set():
            self._listener.on_prepared(done.key)
        while done.prepare_only and preparation.start is done and not stop.is_set():
            await preparation.changed.wait()
            preparation.changed.clear()
        return preparation.start.runs_step and not stop.is_set()

    def _abandon(self, preparation: _Preparation, cause: str) -> None:
        """Gives an attempt back after an unexpected error. With no other worker, it fails with this cause."""
        self._conclude(preparation, CannotRunHere(preparation.start.key, cause), 0)

    def _conclude(self, preparation: _Preparation, result: _PrepareResult, took_ms: int) -> None:
        """Passes an attempt on: to the pool if it is ready, and otherwise back to the server."""
        key = preparation.start.key
        if self._preparations.get(key) is preparation:
            del self._preparations[key]
        self._state.left_preparer(key)
        if preparation.discarded:
            return
        if preparation.stop.is_set() or isinstance(result, _PrepareStopped):
            self._state.gave_up(key)
        elif isinstance(result, _PrepareSucceeded):
            self._collector.expect(result.launch, preparation.start)
            self._pool.send([preparation.start])
        elif isinstance(result, _PrepareFailed):
            outcome = replace(result.outcome, folder=kept_folder(result.launch))
            self._listener.report_result(Result(key, clock.now() - took_ms, outcome, ran_ms=took_ms))
        else:
            self._listener.on_not_started(replace(result, key=key))  # It may have a step's key.

    async def _prepare(self, preparation: _Preparation) -> _PrepareResult:
        """Does all the preparing, and turns the errors that are to be expected into a result."""
        key, stop = preparation.start.key, preparation.stop
        launch: Launch | None = None
        try:
            if isinstance(planned := self._run_as.launch(preparation.start), CannotRunHere):
                return planned
            launch = planned
            if launch.folder:  # If this worker dies, the note makes the next one remove the folder.
                open(marker_path(self._home, key, "staged"), "wb", opener=open_private).close()
            result = await self._lay_out_and_run_steps(preparation, launch)
            if isinstance(result, _PrepareFailed) and not stop.is_set():
                outputs, _ = await self._collector.store(launch, stop, stop)
                result.outcome = replace(result.outcome, outputs=outputs)
            return result
        except StoppedError:
            return _PrepareStopped()
        except (DibsError, OSError) as error:
            cause = error_text(error)
            # A full disk is recognised by its text, because only the text of a user agent's error arrives.
            if cause.endswith(tuple(map(os.strerror, DISK_FULL))):
                return CannotRunHere(
                    key, f"{self._worker_name} has no space for its files: {cause}", full=True
                )
            outcome = Outcome(clock.now(), Reason.PREPARE, detail=cause, stdout_bytes=0, stderr_bytes=0)
            return _PrepareFailed(launch, outcome)

    async def _lay_out_and_run_steps(self, preparation: _Preparation, launch: Launch) -> _PrepareResult:
        start, files, stop = preparation.start, preparation.start.files, preparation.stop
        assert files
        if start.runs_step:  # The step holds its grant, so it waits for no slot, and is confined as a job is.
            step = _prepare_command(replace(start, prepare_only=False), files)
            return await self._run_steps(preparation, launch, [step])
        self._remove_old_logs(start)
        steps = self._plan_steps(start, files, launch)
        if not (steps or launch.folder):
            return _PrepareSucceeded(launch)
        async with self._slots:
            if launch.folder and not stop.is_set():
                await self._files.in_thread(self._files.transfer.lay_out, launch, stop)
            return await self._run_steps(preparation, launch, steps)

    async def _run_steps(
        self, preparation: _Preparation, launch: Launch, steps: list[tuple[str, Start]]
    ) -> _PrepareResult:
        for what, step in steps:
            if preparation.stop.is_set():
                return _PrepareStopped()
            result = await self._run_step(step, preparation.start.limit_ms)
            if not isinstance(result, Result):
                return result
            if (outcome := result.outcome).reason:
                reason = Reason.LOST if outcome.reason is Reason.LOST else Reason.PREPARE
                detail = f"{what} failed: {outcome.detail or f'exit {outcome.exit_code}'}"
                return _PrepareFailed(launch, replace(outcome, reason=reason, detail=detail))
        return _PrepareSucceeded(launch)

    def _remove_old_logs(self, start: Start) -> None:
        """Removes logs that already have this attempt's name, since its steps and its run append to them."""
        folders = [self._home.logs]
        if self._run_as.is_attached(start.user):
            folders.append(self._run_as.logs(start.user))
        for folder in folders:
            remove_attempts(folder, [start.key])

    def _plan_steps(self, start: Start, files: Files, launch: Launch) -> list[tuple[str, Start]]:
        """Lists an attempt's steps in order, each with the words that name it in an error."""
        steps = []
        if launch.engine and files.image:
            variables = engines.engine_environment(accounts.named(launch.account or ""))
            environment = (
                start.environment
                if self._run_as.is_attached(start.user)
                else json.encode({pack(name): pack(value) for name, value in variables.items()})
            )
            pull = replace(
                start,
                argv=engines.pull_command(launch.engine, files),
                files=replace(files, image=None),
                environment=environment,
                grant=(),
                limits="",
                shell=False,
            )
            steps.append((f"getting the image {files.image}", pull))
        if files.prepare and not start.defers_step:
            steps.append(_prepare_command(start, files))
        return steps

    async def _run_step(self, step: Start, limit_ms: int | None) -> _StepResult:
        key = _step_key(step.key)
        ended = self._steps[key] = asyncio.Future[_StepResult]()
        self._pool.send(
            [
                replace(
                    step,
                    key=key,
                    limit_ms=limit_ms,
                    stdin=None,
                    stdin_pipe=False,
                    warning=None,
                    terminal=None,
                )
            ]
        )
        return await ended

    async def _remove_folder(self, key: AttemptKey) -> None:
        await self._files.in_thread(self._run_as.delete_folders, (), (), [key])


def _prepare_command(start: Start, files: Files) -> tuple[str, Start]:
    return "its prepare step", replace(start, argv=["/bin/sh", "-c", files.prepare or ""], shell=True)


def is_step(key: AttemptKey) -> bool:
    """Whether a key belongs to a step that prepares an attempt, and not to an attempt."""
    return key[2] < 0


def _step_key(key: AttemptKey) -> AttemptKey:
    return key[0], key[1], -key[2]


def _count_as_run_time(start: Start, prepared_ms: int) -> None:
    """Counts the time spent preparing against the time limit, for an attempt that held capacity meanwhile."""
    start.prepared_ms = prepared_ms
    if start.limit_ms:
        start.limit_ms = max(1, start.limit_ms - prepared_ms)
