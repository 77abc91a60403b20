"""Jobs that have passed every check and have their ids, in the form in which they wait to be stored."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from dibs.core.events import Submit
from dibs.model.access.audit import AuditEntry
from dibs.model.jobs.program import Program
from dibs.model.records import Dependency, JobRecord, SchedulingSpec, TaskRange
from dibs.model.states import After
from dibs.model.text.escaping import plural
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs.validate import ValidatedJob


class NewJob(Struct, array_like=True, gc=False):
    """One job. Its scheduling spec and its environment are positions in the lists of `NewJobs`."""

    id: int
    name: str
    program: Program
    spec: int
    environment: int
    size: int
    held: bool
    after: tuple[Dependency, ...]
    trees: Sequence[str]
    webhook: str | None
    key: tuple[str, bytes] | None
    """The job's `--key`, with the digest of its spec."""
    detail: str
    """What the audit log says of the job."""


class NewJobs(Struct, tag=True):
    """A submission, or one piece of it. It is stored, so it may gain fields with defaults and no more."""

    user: str
    specs: list[SchedulingSpec]
    environments: list[bytes]
    jobs: list[NewJob]
    submitted_at: int | None = None
    """The time that all the pieces of one submission give their jobs."""

    @classmethod
    def of(
        cls, user: str, new: Iterable[tuple[JobRecord, ValidatedJob]], submitted_at: int | None = None
    ) -> "NewJobs":
        specs, environments, jobs = dict[SchedulingSpec, int](), dict[bytes, int](), []
        for record, one in new:
            spec = one.spec
            job = NewJob(
                record.id,
                one.name,
                one.program,
                specs.setdefault(one.scheduling, len(specs)),
                environments.setdefault(one.environment, len(environments)),
                one.size,
                spec.hold,
                record.after,
                list(filter(None, (spec.input_tree, spec.snapshot_tree))) if one.digests else (),
                spec.webhook,
                None if spec.key is None else (spec.key, one.digest()),
                _described(one),
            )
            jobs.append(job)
        return cls(user, list(specs), list(environments), jobs, submitted_at)

    def enter(self, commit_loop: CommitLoop, event: Submit, audited: bool = True) -> None:
        """Gives the jobs to the scheduler, which may refuse them, and writes all but their items."""
        store, user, jobs, now = commit_loop.store, self.user, self.jobs, commit_loop.now
        effects = commit_loop.decide(event)
        store.add_jobs(
            user,
            self.submitted_at or now,
            [(record, job.name) for record, job in zip(event.jobs, jobs, strict=True)],
        )
        store.programs.add([(job.id, job.program, self.environments[job.environment]) for job in jobs])
        for job in jobs:
            if job.trees:
                store.files.add_trees(job.id, job.trees)
            if job.webhook is not None:
                store.outbox.add_webhook(job.id, job.webhook)
            if job.key:
                store.add_key(job.id, user, *job.key)
        commit_loop.record(effects)
        logged = jobs if audited else ()
        commit_loop.audit(*(AuditEntry(now, user, "job.submit", str(j.id), user, j.detail) for j in logged))

    def carry_out_piece(self, commit_loop: CommitLoop) -> None:
        """Stores the jobs of a piece. Nothing is refused, since the submission has been accepted."""
        jobs, live = self.jobs, commit_loop.view.jobs
        records = [record_of(job.id, job.size, self.specs[job.spec], job.held, job.after) for job in jobs]
        own = range(jobs[0].id, jobs[-1].id + 1)
        earlier = (one for job in jobs for one in job.after if one.upstream not in own)
        # A live job has no ending, unless single tasks of it are waited for.
        ended = (
            one
            for one in earlier
            if one.upstream not in live or one.kind is After.EACH or one.position is not None
        )
        self.enter(commit_loop, Submit(records, commit_loop.store.queries.endings(ended), accepted=True))


def record_of(
    job: int, size: int, spec: SchedulingSpec, held: bool, after: tuple[Dependency, ...]
) -> JobRecord:
    return JobRecord(
        job, TaskRange(job, 0, size, spec, held=held, unmet=(1 << len(after)) - 1), after, waiting=size
    )


def _described(job: ValidatedJob) -> str:
    """Describes a new job by its name and size. The command is left out, since it may hold a secret."""
    tasks = plural(job.size, "task") if job.size > 1 else None
    size = "function calls" if job.program.calls else tasks
    source = job.spec.copy_of and f"a copy of {job.spec.copy_of.strip()}"
    return ", ".join(filter(None, (job.name, size, source))) if size or source else job.name
