"""A change to many bookings, in the form in which its pieces are stored."""

from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.core.events import Book, EndClaims
from dibs.model.records import Claim
from dibs.model.states import ClaimState
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import split
from dibs.server.jobs.bulk.pieces import PIECE

Action = Literal["confirm", "cancel"]


class ChangedBookings(Struct, tag=True):
    """One piece. It is stored, so it may gain fields with defaults and nothing else."""

    action: Action
    bookings: list[int]

    def carry_out_piece(self, commit_loop: CommitLoop) -> None:
        """Passes over the bookings that have ended since the change was accepted."""
        if self.action == "cancel":
            commit_loop.apply(EndClaims(self.bookings))
            return
        live = filter(None, map(commit_loop.view.claims.get, self.bookings))
        held = (one for one in live if one.state is ClaimState.TENTATIVE)
        commit_loop.apply(Book([replace(one, state=ClaimState.CONFIRMED, expires_at=0) for one in held]))


def store_change(commit_loop: CommitLoop, action: Action, bookings: list[Claim]) -> None:
    """Stores the pieces of a change. Call it inside a step.

    The bookings that start soonest go first. But a workflow is cancelled from its end, or the failure of an
    early step would end the later ones.
    """
    backwards = action == "cancel" and any(one.step for one in bookings)
    ids = [one.id for one in sorted(bookings, key=lambda one: one.start, reverse=backwards)]
    commit_loop.store.pending_changes.add(
        json.encode(ChangedBookings(action, some)) for some in split(ids, PIECE)
    )
