"""A change to jobs, in the form in which its pieces are stored, and how it is checked and carried out."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from dibs.core.events import Target
from dibs.model.states import State
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import Retry
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import retry, selection
from dibs.server.jobs.bulk.pieces import PIECE, size_of
from dibs.server.jobs.control import JobControl


class JobChange(Struct, tag=True):
    """A change, or one piece of it. It is stored, so it may gain fields with defaults and nothing else."""

    action: Literal["cancel", "hold", "unhold", "pause", "resume", "requeue", "retry"]
    caller: Principal
    states: list[State] = field(default_factory=list)
    reason: str | None = None
    force: bool = False
    targets: Sequence[Target] = ()
    retry_request: Retry | None = None
    retried: Sequence[retry.RetriedTasks] = ()
    """What a piece of a retry has in place of `targets`."""
    accepted_at: int = 0
    logged: bool = True
    """False for a window of a job that an earlier piece has put in the audit log."""

    def narrowed(self, commit_loop: CommitLoop, targets: list[Target]) -> list[Target]:
        """Leaves out the tasks that are not in one of the change's states, if it has any."""
        view, action = commit_loop.view, self.action
        if not (self.states and targets) or action == "requeue":
            return targets
        if (first := targets[0]).end:
            start, end = first.window
            matching = (one for one in view.task_ranges(first) if one.state in self.states)
            return [Target(one.job, max(start, one.first), min(end, one.end)) for one in matching]
        # The scheduler can say at once that all of a large job matches. The database takes much longer.
        whole = dict.fromkeys(
            target
            for target in targets
            if action != "retry" and size_of(view, target) > PIECE
            if all(one.state in self.states for one in view.task_ranges(target))
        )
        rest = [target for target in targets if target not in whole]
        return [*selection.still_in(commit_loop, self.caller, rest, action, self.states), *whole]

    def check(self, control: JobControl, target: Target) -> list[str]:
        """Refuses the change of one target, or returns the notes that the change would give."""
        if self.action == "requeue":
            return control.check_requeue(target)
        if self.action == "pause":
            control.check_pause(target)
        elif self.action == "resume":
            control.check_resume(target)
        return control.check_unhold([target])[1] if self.action == "unhold" else []

    def carry_out(self, control: JobControl, targets: list[Target]) -> list[str]:
        """Changes the targets, and returns any notes."""
        if self.action == "requeue":
            return control.requeue(targets)
        if self.action == "unhold":
            return control.unhold(targets)
        if self.action == "hold":
            control.hold(targets, self.reason)
        elif self.action == "pause":
            control.pause(targets, self.reason)
        elif self.action == "resume":
            control.resume(targets)
        else:
            control.cancel(targets, self.force, self.reason)
        return []

    def carry_out_piece(self, commit_loop: CommitLoop) -> None:
        """Carries out a stored piece. Nothing is refused, since the change has been accepted."""
        control = JobControl(commit_loop, self.caller, self.accepted_at, self.logged)
        if self.retry_request:
            retry.revive(commit_loop, control, self.retry_request, self.retried)
        else:
            self.carry_out(control, self.narrowed(commit_loop, list(self.targets)))
