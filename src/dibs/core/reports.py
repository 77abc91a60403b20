"""Brings the record into line with what workers say."""

from msgspec.structs import replace

from dibs.core.events import Turn
from dibs.core.fleet import Fleet
from dibs.core.runs import Runs
from dibs.core.shares import Shares
from dibs.core.windows import Windows
from dibs.core.worker import Worker
from dibs.model.messages import Limit, Report, Status, Stop
from dibs.model.records import Machine, Outcome
from dibs.model.states import Reason


class Reports:
    def __init__(self, turn: Turn, fleet: Fleet, runs: Runs, shares: Shares, windows: Windows) -> None:
        self._turn = turn
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._windows = windows

    def joined(self, machine: Machine, report: Report) -> None:
        known = self._fleet.workers.get(machine.name)
        remembers = known is not None and known.machine.incarnation == machine.incarnation
        worker = self._fleet.join(machine)
        self._turn.changes.machines[machine.name] = machine
        self._shares.site_resized()
        worker.online, worker.status, worker.strays = True, Status(), set()
        self.reported(worker, report)
        running = {key for key, _ in report.started}
        for run in [*worker.attempts(), *worker.window.values()]:
            key = run.attempt.key
            if key in running:
                # Orders may have been lost with the last session. Both are safe to repeat.
                order = (
                    self._runs.stop_order(run) if run.attempt.stop else Limit(key, run.span.terms.limit_ms)
                )
                self._turn.order(worker.name, order)
            elif remembers:
                self._runs.withdraw(run)
            else:
                windowed = key in worker.window
                if windowed:
                    self._runs.begin(run, self._turn.now)
                detail = f"{worker.name} restarted and kept no trace of it"
                self._runs.end(run, Outcome(self._turn.now, Reason.LOST, detail=detail), charged=not windowed)
        self._fleet.review(worker)

    def left(self, worker: Worker) -> None:
        worker.online = False
        self._fleet.review(worker)

    def reported(self, worker: Worker, report: Report) -> None:
        """What a report says of an attempt that the worker does not hold changes nothing."""
        now = self._turn.now
        # Only differences on the worker's clock are believed, so skew between machines does no harm.
        skew_ms = now - report.sent_at
        before = (worker.status, bool(worker.strays))
        for key, started_at in report.started:
            if key in worker.window:
                self._runs.begin(worker.window[key], min(now, started_at + skew_ms))
            elif not worker.attempt(key):
                worker.strays.add(key)
                self._turn.order(worker.name, Stop(key))
        for result in report.results:
            worker.strays.discard(result.key)
            if result.key in worker.window:
                self._runs.begin(worker.window[result.key], min(now, result.started_at + skew_ms))
            if run := worker.attempt(result.key):
                ended_at = max(run.attempt.started_at or 0, min(now, result.outcome.ended_at + skew_ms))
                self._windows.observe(run, result.outcome.ended_at - result.started_at)
                self._runs.end(run, replace(result.outcome, ended_at=ended_at))
        for key in report.returned:
            if run := worker.window.get(key) or worker.attempt(key):
                self._runs.withdraw(run)
        if report.status is not None:
            worker.status = report.status
        if before != (worker.status, bool(worker.strays)):
            self._fleet.review(worker)
