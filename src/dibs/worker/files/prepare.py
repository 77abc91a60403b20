"""Stands between the agent and the keepers, for attempts that prepare first or leave outputs.

The commands that prepare an attempt run in keepers too, under its number's negative. They do not outlive the
worker: the next one ends them, and the server has the task prepared anew.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import json
from msgspec.structs import replace

from dibs.config.settings import WorkerSettings
from dibs.model.errors import DibsError, unexpected
from dibs.model.file_trees import StoppedError
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    Discard,
    Limit,
    Recall,
    Result,
    Start,
    StopAttempt,
)
from dibs.model.records import AttemptKey, Outcome
from dibs.model.resources import Amounts
from dibs.model.states import Reason
from dibs.model.text.escaping import pack
from dibs.system import background, clock
from dibs.system.home import LOG_FILES, Home, log_path, open_private
from dibs.system.tree_io import DISK_FULL
from dibs.worker.containers import engines
from dibs.worker.files.large_pickles import LargePickles, said, without_reply
from dibs.worker.files.outputs import Collector, kept_folder, note_path
from dibs.worker.keeper.journal import Fetched, Launch, NeedPickle
from dibs.worker.pool.pool import Pool
from dibs.worker.process.state import KeeperOrder, WorkerStateMachine
from dibs.worker.users import accounts
from dibs.worker.users.run_as import RunAs

if TYPE_CHECKING:
    from dibs.worker.files.transfer import FileTransfer

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Preparation:
    def __init__(self, start: Start) -> None:
        self.start = start
        self.stop = threading.Event()
        self.discarded = False
        self.changed = asyncio.Event()


class Preparer:
    def __init__(
        self,
        home: Home,
        setup: WorkerSettings,
        agent: WorkerStateMachine,
        people: RunAs,
        changed: Callable[[], None],
    ) -> None:
        self._home = home
        self._setup = setup
        self._agent = agent
        self._people = people
        self._changed = changed
        self.pool = Pool(home, self, people)
        self._spool = LargePickles(home, people, lambda: self.porter, self._in_thread)
        self._porter: FileTransfer | None = None
        self._threads = ThreadPoolExecutor(setup.prepare_slots + 16)
        self._slots = asyncio.Semaphore(setup.prepare_slots)
        self._stages: dict[AttemptKey, _Preparation] = {}
        self._tasks: dict[AttemptKey, asyncio.Task[None]] = {}
        self._steps: dict[AttemptKey, asyncio.Future[Result | CannotRunHere | str]] = {}
        self._leftovers: set[AttemptKey] = set()
        self._collector = Collector(home, people, lambda: self.porter, self._in_thread)

    @property
    def porter(self) -> "FileTransfer":
        if self._porter is None:
            from dibs.worker.files.transfer import FileTransfer

            self._porter = FileTransfer(self._home, self._setup, self._people)
        return self._porter

    def marks(self) -> list[int]:
        return self.porter.cache.marks() if os.path.isdir(self._home.cache) else []

    async def start_up(self) -> None:
        self._spool.find_leftovers()
        await self.pool.adopt()
        self.pool.send([StopAttempt(key, 0) for key in self._leftovers])
        while self._leftovers:
            await asyncio.sleep(0.02)
        for name in [name for name in os.listdir(self._home.keepers) if name.endswith(".staged")]:
            job, position, number = map(int, name.removesuffix(".staged").split("-"))
            if (job, position, number) not in self._collector.owed:
                await self._in_thread(self._people.discard, (), (), [(job, position, number)])
            os.unlink(f"{self._home.keepers}/{name}")

    def leave(self) -> None:
        """Stops preparing and collecting."""
        self._collector.leave()
        self._spool.leave()
        for key in list(self._agent.staged):
            self.obey([StopAttempt(key, 0)])
            self._agent.gave_up(key)

    def obey(self, orders: Iterable[KeeperOrder]) -> None:
        for order in orders:
            stage = None if isinstance(order, Recall) else self._stages.get(order.key)
            if isinstance(order, Start) and order.files:
                if stage and not stage.stop.is_set():
                    stage.start = order
                    stage.changed.set()
                else:
                    stage = self._stages[order.key] = _Preparation(order)
                    self._queue(order.key, self._see_through(stage), partial(self._abandon, stage))
            elif stage and isinstance(order, StopAttempt | Discard):
                stage.discarded |= isinstance(order, Discard)
                stage.stop.set()
                stage.changed.set()
                self.pool.send(
                    [
                        StopAttempt(
                            _negated(order.key), order.grace_ms if isinstance(order, StopAttempt) else 0
                        )
                    ]
                )
            elif stage and isinstance(order, Limit):
                stage.start.limit_ms = order.limit_ms
                self.pool.send([Limit(_negated(order.key), order.limit_ms)])
            elif not isinstance(order, Discard):
                if isinstance(order, StopAttempt):
                    self._collector.hurry(order.key)
                self.pool.send([order])

    def _queue(
        self, key: AttemptKey, work: Coroutine[Any, Any, None], on_error: Callable[[str], None]
    ) -> None:
        """Does an attempt's work in the background, after any earlier work for the same attempt.

        An attempt that was recalled may come again before the last of it has been cleared away. After an
        unexpected error, `on_error` is given the cause, and must see that the attempt ends.
        """

        async def in_turn(before: asyncio.Task[None] | None) -> None:
            if before:
                await asyncio.wait([before])
            try:
                await work
            except Exception as error:
                log.exception("a task of job %d failed", key[0], extra={"job": key[0]})
                on_error(unexpected(error))
            finally:
                if self._tasks[key] is task:
                    del self._tasks[key]
            self._changed()

        task = self._tasks[key] = background.start("ending a task that failed", in_turn(self._tasks.get(key)))

    async def _in_thread(self, action: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, action, *arguments)

    async def _see_through(self, stage: _Preparation) -> None:
        key, began, launch = stage.start.key, clock.steady(), None
        ending: Outcome | CannotRunHere | str | None
        try:
            if isinstance(way := self._people.launch(stage.start), str):
                ending = CannotRunHere(key, way, whole_job=True)
            else:
                if (launch := way).folder:  # If this worker dies, the next one removes the folder.
                    open(note_path(self._home, key, "staged"), "wb", opener=open_private).close()
                ending = await self._prepare(stage, way)
                if isinstance(ending, Outcome) and not stage.stop.is_set():
                    tree, _ = await self._collector.store(way, stage.stop, stage.stop)
                    ending = replace(ending, outputs=tree)
        except StoppedError:
            ending = None
        except (DibsError, OSError) as error:
            ending = Outcome(clock.now(), Reason.PREPARE, detail=said(error), stdout_bytes=0, stderr_bytes=0)
            # By its words, since nothing else of an attendant's error arrives.
            if said(error).endswith(tuple(map(os.strerror, DISK_FULL))):
                ending = CannotRunHere(
                    key, f"{self._setup.name} has no space for its files: {said(error)}", full=True
                )
        if ending is None and stage.start.prepare_only and not stage.stop.is_set():
            self._agent.prepared(key)
            self._changed()
            while stage.start.prepare_only and not stage.stop.is_set():
                await stage.changed.wait()
                stage.changed.clear()
        elif ending is None:  # It has held its room all along.
            stage.start.prepared_ms = clock.steady() - began
            if limit_ms := stage.start.limit_ms:
                stage.start.limit_ms = max(1, limit_ms - stage.start.prepared_ms)
        failed = isinstance(ending, Outcome) and not stage.stop.is_set()
        if not failed and (ending or stage.stop.is_set()):
            await self._in_thread(self._people.discard, (), (), [key])
        if self._stages.get(key) is stage:
            del self._stages[key]
        if not stage.discarded:
            self._conclude(stage, launch, clock.steady() - began, ending)
        with suppress(OSError):
            os.unlink(note_path(self._home, key, "staged"))

    def _abandon(self, stage: _Preparation, cause: str) -> None:
        """Another worker may do better, and if there is none the task fails with this cause."""
        key = stage.start.key
        if self._stages.get(key) is stage:
            del self._stages[key]
        if not stage.discarded:
            self._conclude(stage, None, 0, CannotRunHere(key, cause))

    def _conclude(
        self,
        stage: _Preparation,
        launch: Launch | None,
        took_ms: int,
        ending: Outcome | CannotRunHere | str | None,
    ) -> None:
        key = stage.start.key
        if stage.stop.is_set():
            self._agent.gave_up(key)
        elif isinstance(ending, Outcome):
            outcome = replace(ending, folder=kept_folder(launch))
            self._report(Result(key, clock.now() - took_ms, outcome, ran_ms=took_ms))
        elif isinstance(ending, CannotRunHere):
            self._agent.unfit(replace(ending, key=key))
        elif ending is not None:
            self._agent.declined(key, ending)
        elif launch:
            self._collector.expect(launch, stage.start)
            self.pool.send([stage.start])

    async def _prepare(self, stage: _Preparation, launch: Launch) -> Outcome | CannotRunHere | str | None:
        """None if all went well. Text is why a keeper declined."""
        start, files = stage.start, stage.start.files
        assert files
        for folder in (
            self._home.logs,
            self._people.logs(start.user) if self._people.is_attached(start.user) else None,
        ):
            for stream in LOG_FILES if folder else ():
                with suppress(OSError):
                    os.unlink(log_path(folder or "", start.key, stream))
        steps = []
        if launch.engine and files.image:
            argv = engines.fetching(launch.engine, files)
            variables = engines.engine_environment(accounts.named(launch.account or ""))
            environment = (
                start.environment
                if self._people.is_attached(start.user)
                else json.encode({pack(k): pack(v) for k, v in variables.items()})
            )
            steps.append(
                replace(
                    start,
                    argv=argv,
                    files=replace(files, image=None),
                    environment=environment,
                    grant=(),
                    limits="",
                    shell=False,
                )
            )
        if files.prepare:
            steps.append(replace(start, argv=["/bin/sh", "-c", files.prepare], shell=True))
        if not (steps or launch.folder):
            return None
        async with self._slots:
            if launch.folder and not stage.stop.is_set():
                await self._in_thread(self.porter.lay_out, launch, stage.stop)
            for step in steps:
                if stage.stop.is_set():
                    return None
                step_key = _negated(start.key)
                ended = self._steps[step_key] = asyncio.Future[Result | CannotRunHere | str]()
                step.limit_ms = stage.start.limit_ms
                self.pool.send([replace(step, key=step_key, stdin=None, warning=None, terminal=None)])
                if not isinstance(result := await ended, Result):
                    return result
                if (outcome := result.outcome).reason:
                    what = "its prepare step" if step.files is files else f"getting the image {files.image}"
                    detail = f"{what} failed: {outcome.detail or f'exit {outcome.exit_code}'}"
                    return replace(
                        outcome,
                        reason=Reason.LOST if outcome.reason is Reason.LOST else Reason.PREPARE,
                        detail=detail,
                    )
        return None

    def adopt(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        if key[2] < 0:
            self._leftovers.add(key)
        else:
            self._agent.adopt(key, started_at, grant)

    def _step_ended(self, key: AttemptKey, ending: Result | CannotRunHere | str) -> bool:
        self._leftovers.discard(key)
        if step := self._steps.pop(key, None):
            step.set_result(ending)
        return key[2] < 0

    def declined(self, key: AttemptKey, reason: str) -> None:
        if not self._step_ended(key, reason):
            self._agent.declined(key, reason)
            self._changed()

    def unfit(self, unfit: CannotRunHere) -> None:
        if not self._step_ended(unfit.key, unfit):
            self._agent.unfit(unfit)
            self._changed()

    def free(self) -> dict[str, int]:
        return self._agent.free()

    def wanted(self, want: NeedPickle, user: str | None) -> None:
        async def fetch() -> None:
            if fetched := await self._spool.fetch(want, user):
                self.pool.send([fetched])

        self._queue(want.key, fetch(), lambda cause: self.pool.send([Fetched(want.key, cause)]))

    def _end_large_call(self, result: Result, user: str | None) -> None:
        async def store() -> None:
            if stored := await self._spool.store(result, user):
                self._report(stored)

        if not self._spool.has_reply(result.key, user):  # As when an earlier worker has reported it.
            self._report(without_reply(result, "its file has gone"))
            return
        if result.key not in self._agent.running:
            self._agent.adopt(result.key, result.started_at, ())
        self._queue(result.key, store(), lambda cause: self._report(without_reply(result, cause)))

    def line_up(self, like: Start, most: int) -> tuple[int, list[Start]]:
        return self._agent.line_up(like, most, clock.now())

    def dropped(self, keys: Iterable[AttemptKey]) -> None:
        self._agent.dropped(keys, clock.now())
        self._changed()

    def ended(self, result: Result, user: str | None, successor: AttemptKey | None) -> None:
        if self._step_ended(result.key, result):
            return
        if result.reply and not result.reply.data:
            self._end_large_call(result, user)
            return
        if result.outcome.reason:
            self._spool.drop_reply(result.key, user)
        if (owed := self._collector.owed.get(result.key)) is None or owed.result:
            self._report(owed.result if owed and owed.result else result, successor)
        else:
            self._agent.adopt(result.key, result.started_at, owed.launch.start.grant)
            self._queue(result.key, self._collect(result), partial(self._fail_to_collect, result))

    async def _collect(self, result: Result) -> None:
        if collected := await self._collector.collect(result):
            self._report(collected)

    def _fail_to_collect(self, result: Result, cause: str) -> None:
        outcome = result.outcome
        if not outcome.reason:
            outcome = replace(outcome, reason=Reason.OUTPUT, detail=f"its outputs cannot be stored: {cause}")
        folder = kept_folder(self._collector.owed[result.key].launch)
        self._report(replace(result, outcome=replace(outcome, folder=folder)))

    def _report(self, result: Result, successor: AttemptKey | None = None) -> None:
        self.obey(self._agent.ended(result, clock.now(), successor))
        self._changed()

    def owes(self, key: AttemptKey) -> bool:
        return key in self._agent.results or key in self._collector.owed or key in self._agent.running

    def tidy(self) -> None:
        agent = self._agent
        self._collector.tidy(agent.running, agent.results)
        self._spool.tidy(agent.running, agent.results)
        self.pool.tidy()


def _negated(key: AttemptKey) -> AttemptKey:
    return key[0], key[1], -key[2]
