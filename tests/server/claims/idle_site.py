"""A real commit loop and store, for tests that act between two commits."""

import asyncio
from types import SimpleNamespace

import pytest

from dibs.config.settings import parse_settings
from dibs.core import events
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import WorkerInfo
from dibs.server.api.principal import Principal
from dibs.server.claims import paced_planning
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import submit
from dibs.system import clock


class IdleSite:
    """A commit loop whose workers have one CPU each, and run nothing."""

    built_in = None
    now, steady = staticmethod(clock.now), staticmethod(clock.steady)

    def __init__(self, store, **settings):
        self.loop = CommitLoop("lab", store, parse_settings(settings), self, self, pytest.fail)
        self.context = SimpleNamespace(
            commit_loop=self.loop, caller=Principal("ada", admin=False), check_own=lambda *_: None
        )

    def later(self, delay_ms, callback):
        return asyncio.get_running_loop().call_later(delay_ms / 1000, callback).cancel

    def transmit(self, worker, packet):
        pass

    async def apply(self, *some):
        await self.loop.transact(lambda: [self.loop.apply(event) for event in some])

    async def join(self, count):
        machines = (WorkerInfo(f"w{number}", (("cpu", 1000),)) for number in range(count))
        await self.apply(*(events.Joined(machine, Report(clock.now())) for machine in machines))

    async def book(self, spec):
        workflow = spec.workflow
        steps = (
            await submit.validated_in_turns(self.loop, self.context.caller, workflow, True)
            if workflow
            else {}
        )
        return (
            await paced_planning.commit(self.context, "add", spec, lambda plan: plan.new(spec, steps))
        ).plan

    def calendars(self):
        return {name: list(worker.calendar) for name, worker in self.loop.view.workers.items()}
