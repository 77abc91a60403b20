"""Runs a peer's attempts here, each as an ordinary job inside the peer's booking or lease."""

from typing import Any

from msgspec.structs import asdict, replace

from dibs.core.events import Cancel, Target, UpdateJob
from dibs.model import limits
from dibs.model.access.tokens import JOB_TOKEN_VARIABLE
from dibs.model.errors import BusyError, InvalidError
from dibs.model.jobs.options import PROCESS_OPTIONS_FOR_PEERS
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.protocol import peer_messages
from dibs.model.protocol.peer_messages import (
    AttemptProgress,
    OutputChunk,
    ReadOutput,
    RemoteAttempt,
    RemoteOutcome,
    RunAttempt,
)
from dibs.model.records import Claim, Outcome
from dibs.model.states import ENDED, LIVE_CLAIM, Kind, Reason, encode_reason
from dibs.model.text.escaping import check_packed
from dibs.server.api.principal import Principal
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.files.store import FileStore
from dibs.server.files.submitted_trees import read_trees
from dibs.server.jobs import submit
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.logs.replication import LogReplicator
from dibs.server.peers.inbound.bookings import Rights
from dibs.system.home import TIMES

THEIRS = ("DIBS_JOB_ID", "DIBS_TASK_INDEX", "DIBS_ITEM", "DIBS_ATTEMPT")
"""The variables that keep the values which the coordinating site gave them."""


class PeerJobs:
    """Starts, stops and reports on the attempts of one peer. Repeating a request has no further effect."""

    def __init__(
        self, commit_loop: CommitLoop, files: FileStore, replicator: LogReplicator, rights: Rights
    ) -> None:
        self._commit_loop = commit_loop
        self._files = files
        self._replicator = replicator
        self._token = rights.token
        self._caller = Principal(rights.user, admin=False)
        self._peer_table = commit_loop.store.peers

    def _recorded_job(self, asked: RunAttempt | ReadOutput) -> tuple[int | None] | None:
        return self._peer_table.remote_attempt_job(self._token, asked.ref, peer_messages.key_text(asked.key))

    async def run(self, asked: RunAttempt) -> AttemptProgress:
        commit_loop = self._commit_loop
        if (booking := self._booking(asked)) and asked.errand and not self._recorded_job(asked):
            workflow = Workflow({"": job_spec(asked.errand, booking, asked.limit_ms)})
            validated = submit.validated_jobs(commit_loop, self._caller, workflow)[""]
            variables = {name: text for name, text in asked.errand.variables.items() if name in THEIRS}
            check_packed("\n".join(variables.values()))
            # Only the coordinator can requeue the task, so the job gets no token for this site.
            validated.program = replace(validated.program, variables=variables | {JOB_TOKEN_VARIABLE: ""})
            digests = await read_trees(commit_loop, self._files, self._caller.user, [validated])
            try:
                await commit_loop.transact(lambda: self._begin(asked, validated))
            finally:
                self._files.unpin(digests)
        if self._change(asked) or (asked.stop and booking and not self._recorded_job(asked)):
            await commit_loop.transact(lambda: self._apply_change(asked))
        return self._progress(asked)

    def _booking(self, asked: RunAttempt) -> Claim | None:
        lent = self._peer_table.peer_booking(self._token, asked.ref)
        claim = self._commit_loop.view.claims.get((lent and lent.booking) or 0)
        # A job in a booking that has no worker would take CPUs that are not lent.
        return claim if claim and claim.state in LIVE_CLAIM and claim.shape.needs_worker else None

    def _begin(self, asked: RunAttempt, validated: ValidatedJob) -> None:
        if not self._recorded_job(asked):
            job = submit.Submission(self._commit_loop, self._caller, {"": validated}).commit(audited=False)[
                ""
            ]
            self._peer_table.add_remote_attempt_job(
                self._token, asked.ref, peer_messages.key_text(asked.key), job
            )

    def _change(self, asked: RunAttempt) -> Cancel | UpdateJob | None:
        view, (job,) = self._commit_loop.view, self._recorded_job(asked) or (None,)
        if not job or not (task_ranges := view.task_ranges(target := Target(job))):
            return None
        run = view.run_of(task_ranges[0])
        if asked.stop or self._outcome(job):  # The coordinator decides whether there is a second attempt.
            if (
                run
                and run.attempt.stop is Reason.CANCELLED
                and not (asked.force and run.ends_at > self._commit_loop.now)
            ):
                return None
            return Cancel([target], force=asked.force)
        spec = task_ranges[0].spec
        limit_ms = asked.limit_ms and min(asked.limit_ms, spec.admin_limit_ms or limits.DURATION_MS)
        if limit_ms and limit_ms != spec.limit_ms:
            return UpdateJob(target, limit_ms=limit_ms)
        return None

    def _apply_change(self, asked: RunAttempt) -> None:
        if not self._recorded_job(asked):
            self._peer_table.add_remote_attempt_job(
                self._token, asked.ref, peer_messages.key_text(asked.key), None
            )
        elif change := self._change(asked):
            try:
                self._commit_loop.apply(change)
            except BusyError:  # The limit is past the booking's end, which stops the job anyway.
                return

    def _outcome(self, job: int) -> Outcome | None:
        attempt = self._commit_loop.store.queries.attempt((job, 0, 1))
        return attempt.outcome if attempt else None

    def _progress(self, asked: RunAttempt) -> AttemptProgress:
        queries = self._commit_loop.store.queries
        if (known := self._recorded_job(asked)) is None:
            return AttemptProgress(False, None if self._booking(asked) else RemoteOutcome(Reason.EXPIRED))
        if (job := known[0]) is None:
            return AttemptProgress(False, RemoteOutcome(Reason.CANCELLED))
        if (entry := queries.job(job)) is None:
            return AttemptProgress(
                True, RemoteOutcome(Reason.LOST, detail="the job has been pruned at the peer")
            )
        if entry.state not in ENDED:
            return AttemptProgress(True)
        if (outcome := self._outcome(job)) is None:
            unstarted = queries.task_range(job, 0).outcome
            return AttemptProgress(True, RemoteOutcome((unstarted and unstarted.reason) or Reason.CANCELLED))
        fields: dict[str, Any] = {
            name: getattr(outcome, name, None) for name in RemoteOutcome.__struct_fields__
        }
        fields["reason"], fields["exact_reason"] = encode_reason(outcome.reason)
        return AttemptProgress(
            True, replace(RemoteOutcome(**fields), detail=outcome.detail and outcome.detail[:1000])
        )

    async def output(self, asked: ReadOutput) -> OutputChunk:
        (job,) = self._recorded_job(asked) or (None,)
        if not job or (attempt := self._commit_loop.store.queries.attempt((job, 0, 1))) is None:
            return OutputChunk(b"", 0)
        stream = TIMES if asked.times else "stderr" if asked.stderr else "stdout"
        size = await self._replicator.catch_up(attempt, self._caller.user, stream)
        async for start, data in self._replicator.read(attempt, self._caller.user, stream, asked.offset):
            if start == asked.offset or asked.can_skip:
                return OutputChunk(data, max(size, start + len(data)), start - asked.offset, asked.times)
            break
        return OutputChunk(b"", size, times=asked.times)


def _process_options(remote_attempt: RemoteAttempt) -> dict[str, Any]:
    """Writes the parsed process options back as fields of a `JobSpec`, so that this site checks them too."""
    return {
        option.name: f"{value}ms" if option.field.endswith("_ms") else value
        for option in PROCESS_OPTIONS_FOR_PEERS
        if (value := getattr(remote_attempt, option.field)) is not None
    }


def job_spec(remote_attempt: RemoteAttempt, claim: Claim, limit_ms: int | None) -> JobSpec:
    """Builds the spec of the job that runs a peer's attempt here."""
    files = remote_attempt.files
    if files.snapshot is None:
        raise InvalidError("the attempt has no tree of files")
    return JobSpec(
        **asdict(remote_attempt.needs),
        **_process_options(remote_attempt),
        command=remote_attempt.argv,
        env=remote_attempt.env,
        clean_env=True,
        stdin=remote_attempt.stdin,
        booking=None if claim.kind is Kind.LEASE else str(claim.id),
        lease=str(claim.id) if claim.kind is Kind.LEASE else None,
        time=limit_ms and f"{limit_ms}ms",
        grace=f"{remote_attempt.grace_ms}ms",
        signal=remote_attempt.warning and f"{remote_attempt.warning[0]}@{remote_attempt.warning[1]}ms",
        lost_retries=0,
        snapshot=True,
        snapshot_tree=files.snapshot,
        subfolder=files.subfolder,
        prepare=files.prepare,
        output=list(files.outputs),
        image=files.image,
        image_id=files.image_id,
        entrypoint=files.entrypoint,
    )
