"""Holds back an attempt's result until the files that belong to it are in the file store."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import Result
from dibs.model.states import Reason
from dibs.worker.files.file_work import FileWork
from dibs.worker.files.large_pickles import LargePickles, without_reply
from dibs.worker.files.outputs import Collector, kept_folder
from dibs.worker.process.state import WorkerStateMachine


class ResultFinisher:
    """Completes a keeper's result with the attempt's outputs, or with a function call's large reply.

    An attempt counts as running while its files are being stored.
    """

    def __init__(
        self,
        state: WorkerStateMachine,
        files: FileWork,
        collector: Collector,
        pickles: LargePickles,
        report: Callable[[Result], None],
    ) -> None:
        self._state = state
        self._files = files
        self._collector = collector
        self._pickles = pickles
        self._report = report

    def finish(self, result: Result, user: str | None) -> Result | None:
        """Returns the result to report, or None if files must be stored first: `report` gets it later.

        `user` is set if the attempt ran under the account of a user who has attached.
        """
        if result.reply and not result.reply.data:
            return self._finish_large_reply(result, user)
        if result.outcome.reason:
            self._pickles.drop_reply(result.key, user)
        if (pending := self._collector.pending.get(result.key)) is None:
            return result
        if pending.result:  # An earlier worker has stored the outputs.
            return pending.result
        self._state.adopt(result.key, result.started_at, pending.launch.start.grant)
        self._files.enqueue(result.key, self._collect(result), partial(self._fail_to_collect, result))
        return None

    def _finish_large_reply(self, result: Result, user: str | None) -> Result | None:
        async def store() -> None:
            if stored := await self._pickles.store(result, user):
                self._report(stored)

        if not self._pickles.has_reply(result.key, user):  # For example, an earlier worker has reported it.
            return without_reply(result, "its file has gone")
        if result.key not in self._state.running:
            self._state.adopt(result.key, result.started_at, ())
        self._files.enqueue(result.key, store(), lambda cause: self._report(without_reply(result, cause)))
        return None

    async def _collect(self, result: Result) -> None:
        if collected := await self._collector.collect(result):
            self._report(collected)

    def _fail_to_collect(self, result: Result, cause: str) -> None:
        outcome = result.outcome
        if not outcome.reason:
            outcome = replace(outcome, reason=Reason.OUTPUT, detail=f"its outputs cannot be stored: {cause}")
        folder = kept_folder(self._collector.pending[result.key].launch)
        self._report(replace(result, outcome=replace(outcome, folder=folder)))
