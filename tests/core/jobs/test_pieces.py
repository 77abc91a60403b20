"""A piece of a submission that has been accepted is entered whatever has happened since."""

import pytest

from dibs.core import events
from dibs.model.records import JobRecord, TaskRange
from dibs.model.states import Reason, State
from tests.support.fake_site import spec


@pytest.mark.parametrize("busy", [False, True])
def test_a_piece_whose_lease_has_ended_fails_as_the_earlier_pieces_did(site, busy):
    site.worker(cpu=1)
    site.lease("lease", cpu=1)
    if busy:
        site.submit("running", inside="lease")
    site.submit("earlier", inside="lease", start_at=site.now + 1000)
    site.release("lease")
    later = TaskRange(99, 0, 3, spec(claim=site.claims["lease"].id))
    site.jobs["later"], site.names[99] = JobRecord(99, later, waiting=3), "later"
    site.apply(events.Submit([site.jobs["later"]], accepted=True))
    assert (later.state, later.outcome.reason) == (State.FAILED, Reason.EXPIRED)
    assert later.outcome == site.task_range("earlier").outcome
    assert bool(site.core.tasks.by_claim) == busy
