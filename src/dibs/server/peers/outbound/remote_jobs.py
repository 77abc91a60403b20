"""Adapts a job that is to run at a peer."""

from msgspec.structs import replace

from dibs.model.errors import InvalidError, nearest
from dibs.model.jobs import options
from dibs.model.protocol.worker_messages import Files
from dibs.model.records import Claim, display_name
from dibs.model.resources import KIND
from dibs.model.text.escaping import quote_short
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.files import validate as validate_files
from dibs.server.jobs import validate as validate_job
from dibs.server.jobs.validate import ValidatedJob

_REFUSED = [option for option in options.IN_SPEC if option.rules.at_peers is options.AtPeers.REFUSED]
_OF_THIS_SITE = ("SLURM_SUBMIT_DIR", "SLURM_SUBMIT_HOST")


def part_at(commit_loop: CommitLoop, claim_id: int | None, name: str) -> int:
    """Returns the id of a multi-site booking's site booking at the named site."""
    claim = commit_loop.store.queries.claim(claim_id or 0)
    if claim is None:
        raise InvalidError(
            f"--site needs a booking or lease at {quote_short(name)}",
            "give --booking or --lease, or use dibs book add --workflow",
        )
    multi_site = (
        commit_loop.store.peers.multi_site_booking(claim.joint) if claim.joint and not claim.step else None
    )
    parts = {part.site or commit_loop.name: part.claim for part in multi_site.parts} if multi_site else {}
    if found := (parts or {claim.site or commit_loop.name: claim.id}).get(name):
        return found
    raise InvalidError(f"{claim.kind} {claim.id} has no part at {quote_short(name)}", nearest(name, parts))


def portable(validated: ValidatedJob) -> ValidatedJob:
    """Gives a job a private folder and a clean environment, and refuses options that need this site.

    Another site shares no folder with this one, and must not see the submitter's environment.
    """
    spec, files = validated.spec, validated.program.files or Files()
    options.refuse(spec, _REFUSED, "cannot be used at another site, where a job has only a private folder")
    if spec.stdin and not files.private:
        raise InvalidError(
            "the file of --stdin has to be sent to the other site", "name that file with --input too"
        )
    program = replace(validated.program, files=replace(files, private=True))
    validate_files.check_paths(program, validated.items)
    given = {name: value for name, value in spec.env.items() if name not in _OF_THIS_SITE}
    environment = validate_job.environment_of(replace(spec, clean_env=True, env=given), {})
    return replace(
        validated,
        program=program,
        environment=environment,
        scheduling=replace(validated.scheduling, prepares=True),
    )


def in_proxy(validated: ValidatedJob, claim: Claim) -> ValidatedJob:
    """Fits a job to a proxy worker. The job prepares at the peer, which does not know this site's kinds."""
    shape = validated.scheduling.shape
    shape = replace(
        shape,
        amounts=tuple(pair for pair in shape.amounts if not pair[0].startswith(KIND)),
        worker=None if f"{claim.site}/{shape.worker}" == display_name(claim.worker or "") else shape.worker,
    )
    return replace(
        validated, scheduling=replace(validated.scheduling, shape=shape, prepares=False, prepare_shape=None)
    )
