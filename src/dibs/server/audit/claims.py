"""Describes changes to leases, bookings and downtime for the audit log, and notifies their owners."""

from collections.abc import Sequence

from dibs.core.events import EndClaims
from dibs.model.access.audit import AuditEntry
from dibs.model.jobs.marks import attributed
from dibs.model.records import Claim, display_name
from dibs.model.resources import DEVICE, KIND, describe, device_ids
from dibs.model.states import LIVE_CLAIM, Kind
from dibs.model.text.escaping import listed
from dibs.model.text.timestamps import rfc3339
from dibs.server.engine.commit_loop import CommitLoop

_PAST_TENSE = {
    "move": "moved",
    "extend": "extended",
    "resize": "resized",
    "cancel": "cancelled",
    "release": "released",
}


def _detail(claim: Claim) -> str:
    amounts = () if claim.kind is Kind.DOWNTIME else claim.grant or claim.shape.least
    totals = (describe(name, amount) for name, amount in amounts if not name.startswith((DEVICE, KIND)))
    parts = [claim.name, *totals, claim.worker and f"on {display_name(claim.worker)}"]
    if gpus := device_ids(amounts):
        parts.append(f"{'GPUs' if len(gpus) > 1 else 'GPU'} {','.join(gpus)}")
    if claim.kind is not Kind.LEASE:
        parts.append(f"from {rfc3339(claim.start)[:19]}Z to {rfc3339(claim.end)[:19]}Z")
    return ", ".join(filter(None, parts))


def audit_claims(
    commit_loop: CommitLoop, actor: str, verb: str, claims: Sequence[Claim], more: str | None = None
) -> None:
    """Records one change to claims that belong together, such as a series, as an entry for the first."""
    if not claims:
        return
    first, others = claims[0], [claim.id for claim in claims[1:]]
    parts = (_detail(first), others and f"with {listed(first.kind, others)}", more)
    detail = "; ".join(part for part in parts if part)
    commit_loop.audit(
        AuditEntry(commit_loop.now, actor, f"{first.kind}.{verb}", str(first.id), first.user, detail)
    )
    if actor != first.user:
        names = listed(first.kind, [claim.id for claim in claims])
        commit_loop.notify(first.user, f"{names}: {attributed(_PAST_TENSE[verb], actor)}")


def end_claims(commit_loop: CommitLoop, actor: str, ids: Sequence[int]) -> None:
    """Releases a lease or cancels bookings, and records that unless all had ended. Call it inside a step."""
    claims = filter(None, map(commit_loop.view.claims.get, dict.fromkeys(ids)))
    live = [claim for claim in claims if claim.state in LIVE_CLAIM]
    commit_loop.apply(EndClaims(ids))
    audit_claims(commit_loop, actor, "release" if live and live[0].kind is Kind.LEASE else "cancel", live)
