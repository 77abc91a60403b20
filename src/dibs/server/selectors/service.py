"""Puts the scheduler's open questions to each selector, and commits the answers.

Each selector has a process and a loop of its own, so one that hangs delays only its own tasks. A loop works
in *rounds*, and commits one event for each. A selector that takes `state` is also asked again about every
worker whose state has changed since the last round.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice

from dibs.core.events import Selected
from dibs.core.view import SchedulerView, SelectorRound
from dibs.model import file_trees
from dibs.model.errors import DibsError
from dibs.model.file_trees import Entry
from dibs.model.policy import SelectorQuestion
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.worker_links import WorkerQuestions
from dibs.server.files.store import FileStore
from dibs.server.selectors import arguments
from dibs.server.selectors.plugin import SelectorError, SelectorProcess
from dibs.server.selectors.readings import FRESH_MS, MachineReadings
from dibs.system import background, clock

log = logging.getLogger(__name__)

_SUSPEND_MS = 60_000
"""After a failure a selector is skipped for this long, so that a hanging one delays its tasks only once."""
_PAUSE_S, _PAUSE_WITH_STATE_S = 0.005, 0.02
"""The least time between two rounds."""
_ROUND_MS = 1000
"""After this long, the answers of a selector without `state` are committed, and the rest stay open."""
_MOST_DIGESTS = 1024


async def keep_selecting(commit_loop: CommitLoop, questions: WorkerQuestions, files: FileStore) -> None:
    """Runs the selectors that the settings name. Each reload starts them afresh, with their present code."""
    reloaded = asyncio.Event()
    commit_loop.on_reconfigure.append(reloaded.set)
    while True:
        reloaded.clear()
        names = commit_loop.settings.policy.selectors
        loops = [
            background.keep_running(f"the selector {name}", Selector(name, commit_loop, questions, files).run)
            for name in names
        ]
        try:
            await reloaded.wait()
        finally:
            for loop in loops:
                loop.cancel()


class Selector:
    """Asks one selector about the tasks that it decides for."""

    def __init__(
        self, name: str, commit_loop: CommitLoop, questions: WorkerQuestions, files: FileStore
    ) -> None:
        self._name = name
        self._commit_loop = commit_loop
        self._files = files
        self._process = SelectorProcess(name)
        self._readings = MachineReadings(questions)
        self._view: SchedulerView | None = None
        """The scheduler that holds this process's answers."""
        self._states: dict[str, object] = {}
        """For each worker, a value that differs if its state does, as of the last round."""
        self._inputs: dict[SelectorQuestion, list[Entry]] = {}

    async def run(self) -> None:
        """Answers the scheduler's questions as they arise, until cancelled."""
        wake = asyncio.Event()
        unsubscribe = self._commit_loop.subscribe(lambda _: wake.set())
        try:
            while True:
                wake.clear()
                try:
                    await self._round()
                except SelectorError as error:
                    await self._suspend(str(error))
                    continue
                with suppress(TimeoutError):
                    await asyncio.wait_for(wake.wait(), FRESH_MS / 1000 if self._inputs else None)
                await asyncio.sleep(_PAUSE_WITH_STATE_S if self._process.takes_state else _PAUSE_S)
        finally:
            unsubscribe()
            await self._process.stop()

    async def _round(self) -> None:
        if not self._process.running:
            await self._process.start()
        view, takes_state = self._commit_loop.view, self._process.takes_state
        if view is not self._view and not await self._commit(view, Selected(self._name, takes_state)):
            return
        if takes_state:
            await self._read_state(view)
        before, self._states = self._states, self._present_states(view) if self._inputs else {}
        changed = [name for name, state in self._states.items() if state != before.get(name)]
        if asked := view.selector_round(self._name, changed):
            await self._commit(view, await self._answer(asked))

    async def _answer(self, asked: SelectorRound) -> Selected:
        takes_state, began = self._process.takes_state, clock.steady()
        scores: dict[SelectorQuestion, dict[str, float | None]] = {}
        for question, workers in asked.questions:
            states = []
            if takes_state:
                if question not in self._inputs:  # It was queued while the workers were being asked.
                    self._states = {}
                    continue
                inputs, upstream = self._inputs[question], [-one for one, _ in question.inputs if one < 0]
                states = [arguments.of_state(w, self._readings.of(w.name), inputs, upstream) for w in workers]
            shape, described = arguments.of_shape(question.shape), list(map(arguments.of_worker, workers))
            answer = await self._process.scores(shape, described, states)
            scores[question] = {worker.name: score for worker, score in zip(workers, answer, strict=True)}
            if not takes_state and clock.steady() > began + _ROUND_MS:
                break
        return Selected(self._name, takes_state, scores, asked.membership_version, asked.starts)

    async def _commit(self, view: SchedulerView, event: Selected) -> bool:
        """Commits an event, unless the scheduler was rebuilt meanwhile. The next round then starts over."""

        def step() -> SchedulerView | None:
            if view is not self._commit_loop.view:
                return None
            self._commit_loop.apply(event)
            return view

        self._view = None
        with suppress(DibsError):
            self._view = await self._commit_loop.transact(step)
        if not self._view:
            await asyncio.sleep(FRESH_MS / 1000 if view is self._commit_loop.view else 0)
        return self._view is not None

    async def _suspend(self, cause: str) -> None:
        """Has every worker accepted for a minute, even if the scheduler is rebuilt in that time."""
        log.error("the selector %s failed, so every worker is accepted for a minute: %s", self._name, cause)
        await self._process.stop()
        self._inputs = {}
        until, told = clock.steady() + _SUSPEND_MS, None
        while (left_ms := until - clock.steady()) > 0:
            view = self._commit_loop.view
            if view is not told and await self._commit(view, Selected(self._name, trouble=cause)):
                told = view
            await asyncio.sleep(min(left_ms, FRESH_MS) / 1000)
        self._view = None

    async def _read_state(self, view: SchedulerView) -> None:
        """Looks up the inputs of the queued tasks, and brings the workers' readings up to date."""
        known = self._inputs
        self._inputs = {
            question: known[question] if question in known else await self._largest_inputs(question, job)
            for question, job in view.selector_queue(self._name).items()
        }
        if self._inputs:
            digests = dict.fromkeys(one.digest or "" for one in chain.from_iterable(self._inputs.values()))
            online = (name for name, worker in view.workers.items() if worker.online)
            await self._readings.refresh(online, list(islice(digests, _MOST_DIGESTS)))

    async def _largest_inputs(self, question: SelectorQuestion, job: int) -> list[Entry]:
        """Finds the files that the question's marks stand for, in a job that has them."""
        marks = [mark for mark, _ in reversed(question.inputs) if mark > 0]
        if not marks or job not in self._commit_loop.view.jobs:
            return []
        with suppress(DibsError, OSError):  # Such a job fails as it prepares, with the cause.
            if files := self._commit_loop.store.programs.get(job).program.files:
                trees = [tree for tree in (files.snapshot, files.inputs) if tree]
                return await asyncio.to_thread(self._find, trees, marks)
        return []

    def _find(self, trees: Sequence[str], marks: Sequence[int]) -> list[Entry]:
        entries = chain.from_iterable(map(self._files.tree, trees))
        by_mark = {file_trees.mark(one.digest): one for one in entries if one.digest}
        return [by_mark[mark] for mark in marks if mark in by_mark]

    def _present_states(self, view: SchedulerView) -> dict[str, object]:
        return {
            name: (worker.version, *worker.staged, *worker.claim_attempts, self._readings.of(name))
            for name, worker in view.workers.items()
        }
