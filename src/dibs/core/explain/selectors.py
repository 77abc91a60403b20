"""Explains what a task's selector has to do with its wait."""

from dibs.core.explain.answer import Why
from dibs.core.scheduler import Scheduler
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec

_NAMED = 3


def accepted_workers(
    why: Why, core: Scheduler, spec: SchedulingSpec, workers: list[WorkerState]
) -> list[WorkerState]:
    """Returns the workers that the task's selector accepts, and explains what became of the others."""
    if (answers := core.selection.deciding(spec)) is None:
        return workers
    of_kind = spec.shape.kind in dict(core.policy.kind_selectors)
    subject = f"The selector of the kind {spec.shape.kind}" if of_kind else "The site's selector"
    subject += f", {answers.name},"
    accepted = [worker for worker in workers if core.selection.score(spec, worker) is not None]
    scores = answers.scores.get(answers.question(spec))
    if answers.trouble:
        why.add("", f"{subject} has failed, so every worker is accepted for now: {answers.trouble}.")
    elif scores is None or (answers.spent and accepted):
        why.add("selector", f"{subject} has yet to answer for it.")
    elif not accepted:
        why.add("selector", f"{subject} has accepted no worker for it.")
    elif refused := [one.name for one in workers if scores.get(one.name, 0) is None]:
        more = f" and {len(refused) - _NAMED:,} more" * (len(refused) > _NAMED)
        why.add("", f"{subject} has refused {', '.join(refused[:_NAMED])}{more}.")
    return accepted
