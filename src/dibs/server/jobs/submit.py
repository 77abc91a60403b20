"""Accepts one job or a workflow of jobs. Either all of them are stored, or none is."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from msgspec import json
from msgspec.structs import replace

from dibs.core.events import Submit, Target
from dibs.core.view import SchedulerView
from dibs.model import limits
from dibs.model.errors import InvalidError, error_context, nearest
from dibs.model.jobs import batch_runtime
from dibs.model.jobs.options import flag
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.records import Dependency, JobRecord
from dibs.model.states import After
from dibs.model.text.escaping import quote_short
from dibs.server.api.ids import resolve
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced
from dibs.server.files import upstream_outputs
from dibs.server.files.validate import checkpoint_note
from dibs.server.jobs import copies, option_notes, validate
from dibs.server.jobs.bulk import similar_steps
from dibs.server.jobs.bulk.new_jobs import NewJobs, record_of
from dibs.server.jobs.validate import CheckedProgram, ValidatedJob
from dibs.server.notify import job_notes
from dibs.server.peers.outbound import remote_jobs

_MANY_ITEMS = 1000


def validated_jobs(commit_loop: CommitLoop, caller: Principal, workflow: Workflow) -> dict[str, ValidatedJob]:
    """Checks each step, and returns the steps in the order written, but each after its dependencies.

    A job that is submitted alone is a step with an empty name.
    """
    return _in_order(dict(_checked_steps(commit_loop, caller, workflow, {})))


async def validated_in_turns(
    commit_loop: CommitLoop,
    caller: Principal,
    workflow: Workflow,
    booked: bool = False,
    group: str | None = None,
) -> dict[str, ValidatedJob]:
    """Does what `validated_jobs` does, and serves others meanwhile. `group` is that of a booking."""
    programs = {}
    for step, spec in workflow.steps.items():
        if spec.grid or len(spec.each_line or spec.each_row or ()) > _MANY_ITEMS:
            with error_context(_step_label(step)):
                programs[step] = await asyncio.to_thread(validate.program_of, spec, caller)
    steps = _checked_steps(commit_loop, caller, workflow, programs, booked, group)
    return _in_order({step: job async for step, job in paced(steps)})


def _checked_steps(
    commit_loop: CommitLoop,
    caller: Principal,
    workflow: Workflow,
    programs: Mapping[str, CheckedProgram],
    booked: bool = False,
    group: str | None = None,
) -> Iterator[tuple[str, ValidatedJob]]:
    if not 0 < len(workflow.steps) <= limits.STEPS:
        raise InvalidError(f"there must be 1 to {limits.STEPS:,} steps")
    # Most steps have the same environment, which is most of their size, so they share one copy.
    environments: dict[bytes, bytes] = {}
    models: dict[bytes | None, ValidatedJob] = {}

    def check_in_full(step: str, spec: JobSpec) -> ValidatedJob:
        is_copy = spec.copy_of is not None
        inherited = copies.inherited(commit_loop.store, caller, spec) if is_copy else workflow.environment
        job = validate.validated(
            spec, caller, commit_loop.settings, step, inherited, programs.get(step), commit_loop.view.confines
        )
        job = copies.adjusted(commit_loop.store, job) if is_copy else job
        job.environment = environments.setdefault(job.environment, job.environment)
        if spec.site is not None and not booked and (job.scheduling.claim or spec.site != commit_loop.name):
            part = remote_jobs.part_at(commit_loop, job.scheduling.claim, spec.site)
            job.scheduling = replace(job.scheduling, claim=part)
        job.notes = job_notes.unreachable(commit_loop, job.scheduling)
        _apply_limits(commit_loop.view, job, group, spec.environment or inherited)
        return job

    for step, spec in workflow.steps.items():
        with error_context(_step_label(step)):
            validate.check_label(step or None)
            kind = similar_steps.kind_of(spec) if len(workflow.steps) > 1 else None
            if model := models.get(kind):
                job = similar_steps.modelled_on(model, spec, step)
            elif similar_steps.can_be_model(job := check_in_full(step, spec)) and kind:
                models[kind], job.model = job, step
        yield step, job


def _in_order(checked: dict[str, ValidatedJob]) -> dict[str, ValidatedJob]:
    """Puts each step after its dependencies, or raises InvalidError if they form a cycle."""
    if not any(job.after for job in checked.values()):
        return checked
    graph: dict[str, list[str]] = {}
    in_order = True
    for step, job in checked.items():
        upstreams = [name for _, name in job.after if name and name in checked]
        in_order = in_order and all(map(graph.__contains__, upstreams))
        graph[step] = upstreams
    if in_order:
        return checked
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        raise InvalidError(f"steps wait for each other in a cycle: {' -> '.join(error.args[1])}") from None
    ordered: dict[str, ValidatedJob] = {}
    stack = list(reversed(checked))
    while stack:
        if missing := [name for name in graph[stack[-1]] if name not in ordered]:
            stack += reversed(missing)
        else:
            step = stack.pop()
            ordered[step] = checked[step]
    return ordered


def _apply_limits(
    view: SchedulerView, job: ValidatedJob, booked_for: str | None, environment: Mapping[str, str]
) -> None:
    """Settles the job's group, and fits what the job does not ask for to the user's limits."""
    user, spec, claim = job.scheduling.user, job.spec, view.claims.get(job.scheduling.claim or 0)
    chosen = booked_for or spec.group
    if chosen is None and len(view.groups_of(user)) > 1:
        chosen = environment.get("DIBS_GROUP") or None
    # A job in a lease or booking uses capacity that has been counted already.
    counted = claim and (claim.shape.needs_worker or spec.group is None)
    group = view.effective_group(user, claim.group) if claim and counted else view.choose_group(user, chosen)
    scheduling = job.scheduling if group == job.scheduling.group else replace(job.scheduling, group=group)
    job.scheduling, notes = view.within_limits(scheduling, spec.time is not None, spec.grace is not None)
    job.notes = [*job.notes, *option_notes.surprises(spec, environment), *notes]
    validate.check_warning(job.program.warning, job.scheduling.limit_ms)


def _priority_is_preset(validated: ValidatedJob) -> bool:
    return validated.spec.kind is not None and validated.spec.priority is None


def _step_label(step: str) -> str:
    return step and f"step {quote_short(step)}"


class Submission:
    """Gives validated jobs their ids and dependencies.

    Use it within one step of the commit loop, or else with `numbered` off and ids that have been reserved.
    """

    event: Submit

    def __init__(
        self,
        commit_loop: CommitLoop,
        caller: Principal,
        checked: Mapping[str, ValidatedJob],
        numbered: bool = True,
    ) -> None:
        self._commit_loop = commit_loop
        self._queries = commit_loop.store.queries
        self._validated_jobs = dict(checked)
        self._user, self._admin = caller.user, caller.admin
        self.ids: dict[str, int] = {}
        self.notes: dict[str, str] = {}
        self._new: dict[str, JobRecord] = {}
        self._steps: dict[int, str] = {}
        keys = [validated.spec.key for validated in checked.values() if validated.spec.key is not None]
        if len(set(keys)) < len(keys):
            raise InvalidError("two steps have the same key")
        for _ in self.number(commit_loop.store.next_id()) if numbered else ():
            pass

    def number(self, first_id: int) -> Iterator[None]:
        """Works out the jobs and their event. It yields wherever its caller may pause."""
        places, waiting, preset = dict[int, str](), set[int](), set[int]()
        for step, validated in list(self._validated_jobs.items()):
            with error_context(label := _step_label(step)):
                known = self._job_with_same_key(validated)
                job_id = self.ids[step] = known or first_id + len(self._new)
                self._steps[job_id] = step
                if not known:
                    self._new[step], places[job_id] = self._job(step, validated), label
                    if validated.spec.wait_for_worker:
                        waiting.add(job_id)
                    if _priority_is_preset(validated):
                        preset.add(job_id)
            yield
        jobs = list(self._new.values())
        self.event = Submit(jobs, {}, self._admin, frozenset(waiting), places, frozenset(preset))

    def new_jobs(self) -> list[tuple[JobRecord, ValidatedJob]]:
        return [(job, self._validated_jobs[step]) for step, job in self._new.items()]

    def rehearse(self) -> Iterator[None]:
        """Numbers and checks jobs that are not to be stored. It yields wherever its caller may pause."""
        yield from self.number(self._commit_loop.store.next_id())
        yield from self.check_each()
        self._commit_loop.view.check_queue_space(self.event)

    def check_each(self) -> Iterator[None]:
        """Together with `check_whole`, raises the error with which `commit` would refuse the jobs."""
        return self._commit_loop.view.check_each_spec(self.event)

    def check_whole(self) -> None:
        self._check_files()
        self._commit_loop.view.check_queue_space(self.event)

    def _check_files(self) -> None:
        digests = list({digest for step in self._new for digest in self._validated_jobs[step].digests})
        if digests and len(self._commit_loop.store.files.sizes(digests, self._user)) < len(digests):
            raise InvalidError("some of the job's files are not in the file store", "submit it again")

    def commit(self, audited: bool = True) -> dict[str, int]:
        """Stores the jobs. `audited` is false for jobs that come in floods, each as a part of larger work."""
        self._check_files()
        if new := self.new_jobs():
            earlier = (one for job, _ in new for one in job.after if one.upstream < new[0][0].id)
            self.event.endings = self._queries.endings(earlier)
            NewJobs.of(self._user, new).enter(self._commit_loop, self.event, audited)
            for job, validated in new:
                if validated.items:
                    self._commit_loop.store.programs.add_items(job.id, validated.items)
        return self.ids

    def is_new(self, step: str) -> bool:
        """Whether a step becomes a job of its own, and not the earlier job that has its key."""
        return step in self._new

    def _job_with_same_key(self, validated: ValidatedJob) -> int | None:
        key = validated.spec.key
        known = None if key is None else self._queries.keyed(self._user, key)
        if (
            known
            and known[1] != validated.digest()
            and known[1] != self._released_digest(validated, known[0])
        ):
            raise InvalidError(
                f"the key {quote_short(key)} belongs to job {known[0]}, which is a different job",
                "use another key",
            )
        return known[0] if known else None

    def _released_digest(self, validated: ValidatedJob, job: int) -> bytes:
        """Returns the key's digest as 0.1.0 stored it, including the shell code sent with a batch script."""
        programs = self._commit_loop.store.programs
        stored = json.decode(programs.environment(programs.get(job).environment))
        return validated.digest(batch_runtime.replaced(validated.spec.env, stored))

    def _job(self, step: str, validated: ValidatedJob) -> JobRecord:
        job_id, after = self.ids[step], []
        for kind, name in validated.after:
            with error_context(flag(kind)):
                upstream, size = self._upstream(name)
                if kind is After.EACH and upstream.position is not None:
                    raise InvalidError(
                        f"{name} is a task, and only an array can be paired", f"write {upstream.job}"
                    )
                if kind is After.EACH and size != validated.size:
                    raise InvalidError(
                        f"{name} has {size:,} tasks and this job has {validated.size:,}, "
                        f"so they cannot be paired"
                    )
            after.append(Dependency(kind, upstream.job, upstream.position))
        claim = self._commit_loop.view.claims.get(validated.scheduling.claim or 0)
        if claim and claim.site:
            validated = remote_jobs.portable(validated)
        note = None
        if after and (upstreams := self._upstreams(one for one in after if one.position is None)):
            validated, note = upstream_outputs.arrange(validated, _step_label(step) or "this job", upstreams)
        if after and (unpassed := self._upstreams(one for one in after if one.position is not None)):
            lacking = f"a job that waits for one task of job {unpassed[0].job} is not given its outputs"
            note = "; ".join(filter(None, (note, lacking)))
        validated = self._validated_jobs[step] = (
            remote_jobs.in_proxy(validated, claim) if claim and claim.site else validated
        )
        if validated.scheduling.requeue_on:
            lost = checkpoint_note(_step_label(step) or "this job", validated.program)
            note = "; ".join(filter(None, (note, lost)))
        if note:
            self.notes[step] = note
        return record_of(job_id, validated.size, validated.scheduling, validated.spec.hold, tuple(after))

    def _upstreams(self, after: Iterable[Dependency]) -> list[upstream_outputs.UpstreamJob]:
        upstreams = []
        for kind, upstream, _ in after:
            step = self._steps.get(upstream)
            program = (
                self._commit_loop.store.programs.get(upstream) if step is None else self._validated_jobs[step]
            ).program
            entry = self._queries.job(upstream) if step is None else None
            if program.files and program.files.outputs and (entry is None or entry.user == self._user):
                upstreams.append(upstream_outputs.UpstreamJob(upstream, kind is After.EACH, program, step))
        return upstreams

    def _upstream(self, name: str) -> tuple[Target, int]:
        """Finds the step, job or task that a dependency names, and the size of its job."""
        if name and name in self._validated_jobs:
            return Target(self.ids[name]), self._validated_jobs[name].size
        if name and "" not in self._validated_jobs and not name.replace(".", "").isdecimal():
            raise InvalidError(f"there is no step {quote_short(name)}", nearest(name, self._validated_jobs))
        entry = self._queries.job((target := resolve(self._commit_loop.store, name)).job)
        assert entry
        return target, entry.job.size
