"""A reason that is newer than a release reaches that release as the nearest one that it knows."""

import pytest

from dibs.model.protocol.worker_messages import Result
from dibs.model.records import Outcome
from dibs.model.states import Reason, decode_reason

RELEASED = {
    *("exit", "signal", "spawn", "timeout", "memory", "queue-timeout", "dependency", "prepare", "output"),
    *("lost", "expired", "sibling", "preempted", "cancelled", None),
}


@pytest.mark.parametrize("reason", [None, *Reason])
def test_every_reason_is_sent_as_a_released_one_and_arrives_as_itself(reason):
    result = Result((1, 0, 1), 0, Outcome(1, reason))
    assert result.encoded().outcome.reason in RELEASED
    assert result.encoded().decoded() == result


def test_a_reason_of_a_later_version_stays_the_nearest_one():
    assert decode_reason(Reason.MEMORY, "some-later-reason") is Reason.MEMORY
