"""Cancels, holds or releases more jobs and tasks than one commit should take.

The request is checked in full, and then stored as pieces in one commit. From then on all of it takes effect:
each piece is carried out and deleted in a commit of its own, and a new leader first finishes what is left.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.core.events import Target
from dibs.model import limits
from dibs.model.errors import InvalidError, StoreError, UnreachableError
from dibs.model.states import State
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import Changed
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced, split
from dibs.server.jobs import selection
from dibs.server.jobs.access import resolve_own_in_turns
from dibs.server.jobs.control import JobControl
from dibs.server.process.state import RequestContext

PIECE = 500
"""The most ids that are changed in one commit."""
_CHECKED_AT_A_TIME = 100
_RETRY_S = 10
_PAST_TENSE = {"cancel": "cancelled", "hold": "held", "unhold": "released"}


class JobChange(Struct):
    """A change, or one piece of it. It is stored, so it may gain fields with defaults and nothing else."""

    action: Literal["cancel", "hold", "unhold"]
    caller: Principal
    states: list[State]
    reason: str | None = None
    force: bool = False
    targets: Sequence[tuple[int, int | None]] = ()

    def narrowed(self, commit_loop: CommitLoop, targets: list[Target]) -> list[Target]:
        return selection.still_in(commit_loop, self.caller, targets, self.action, self.states)

    def carry_out(self, control: JobControl, targets: list[Target]) -> list[str]:
        """Changes the targets, and returns any notes."""
        if self.action == "unhold":
            return control.unhold(targets)
        if self.action == "hold":
            control.hold(targets, self.reason)
        else:
            control.cancel(targets, self.force, self.reason)
        return []


async def make(context: RequestContext, change: JobChange, ids: list[str]) -> tuple[list[Target], Changed]:
    """Checks a change, stores it and carries it out. Returns its targets, and the response."""
    commit_loop, control = context.commit_loop, JobControl(context.commit_loop, change.caller)
    targets, notes = await _targets(context, change, ids), list[str]()
    # What could start in between is changed first: a job before those that it waits for, and a task that
    # waits before one whose end would make room for it.
    releasing = change.action == "unhold"
    waiting, running, others = list[Target](), list[Target](), dict[str, dict[int, None]]()
    live = 0
    async for target in paced(targets if releasing else reversed(targets)):
        task_ranges = commit_loop.view.task_ranges(target)
        live += bool(task_ranges)
        (running if any(map(commit_loop.view.run_of, task_ranges)) else waiting).append(target)
        if releasing:
            notes += control.check_unhold([target])[1]
        for one in task_ranges:
            if one.spec.user != change.caller.user and (one.held or not releasing):
                others.setdefault(one.spec.user, {})[one.job] = None
    pieces = [
        json.encode(replace(change, targets=[(one.job, one.position) for one in piece]))
        async for piece in paced(split(waiting + running, PIECE))
    ]

    def accept() -> None:
        commit_loop.store.pending_changes.add(pieces)
        for owner, jobs in others.items():
            control.notify(owner, sorted(jobs), _PAST_TENSE[change.action], change.reason)

    await commit_loop.transact(accept)
    try:
        await finish(commit_loop)
    except (StoreError, UnreachableError) as error:
        raise type(error)(
            error.message, "the change is stored, and the server will finish it later"
        ) from None
    return targets, Changed(live, notes)


async def _targets(context: RequestContext, change: JobChange, ids: list[str]) -> list[Target]:
    """Returns the targets in order, or refuses the request."""
    named = [
        (one.job, -1 if one.position is None else one.position)
        async for one in paced(await resolve_own_in_turns(context, ids))
    ]
    named.sort()
    targets = list[Target]()
    async for keys in paced(split(named, _CHECKED_AT_A_TIME)):
        wanted = [Target(job, None if position < 0 else position) for job, position in keys]
        targets += change.narrowed(context.commit_loop, wanted)
        if len(targets) > limits.IDS:
            raise InvalidError(f"more than {limits.IDS:,} jobs and single tasks are in those states")
    return targets


async def finish(commit_loop: CommitLoop) -> None:
    """Carries out every piece that is stored by now."""
    for _ in range(commit_loop.store.pending_changes.count()):
        await commit_loop.transact(partial(_carry_out_next, commit_loop))


def _carry_out_next(commit_loop: CommitLoop) -> None:
    if stored := commit_loop.store.pending_changes.take():
        piece = json.decode(stored, type=JobChange)
        targets = piece.narrowed(commit_loop, [Target(*one) for one in piece.targets])
        piece.carry_out(JobControl(commit_loop, piece.caller, accepted=True), targets)


async def keep_finishing(commit_loop: CommitLoop) -> None:
    """Carries out the pieces that a failed commit has left, as when the disk was full."""
    while True:
        await asyncio.sleep(_RETRY_S)
        with suppress(StoreError, UnreachableError):
            await finish(commit_loop)
