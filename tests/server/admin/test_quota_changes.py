"""A stored quota is written back exactly, so that a form never shows a value that was rounded."""

import random

import pytest

from dibs.model.errors import ChangedError
from dibs.model.records import Group, Quota
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import exact_duration, exact_size, parse_duration, parse_size
from dibs.server.admin.quota_changes import CheckedRemoval, applied, as_change, check_version, version_of


@pytest.mark.parametrize("text", ["0B", "512MiB", "1.5GiB", "64GiB", "1.5GB", "500MB", "2TiB", "1234567891B"])
def test_a_size_is_written_as_it_was_typed(text):
    assert exact_size(parse_size(text)) == text


def test_any_quota_is_set_again_by_its_own_change():
    rng, default = random.Random(1), Quota(most=(("gpu", 1000),))
    for _ in range(200):
        amount = rng.choice((1, 1000, 1024)) * rng.randrange(2 ** rng.randrange(1, 51))
        length_ms = 1 + amount % 10**12
        assert parse_duration(exact_duration(length_ms)) == length_ms
        most = (("cpu", amount), ("fpga", amount), ("gpu", NEVER), ("mem", amount))
        quota = Quota(most, 0.25, 0, (("max_grace", NEVER), ("max_time", length_ms)))
        assert applied(Quota(), as_change(quota), default) == quota


def test_a_version_tells_apart_what_is_unset_and_what_has_changed():
    before, after = Group("vision"), Group("vision", ("ada",))
    assert version_of(None) == version_of(Quota()) == "none"
    check_version("the group", before, CheckedRemoval(version_of(before)))
    check_version("the group", after, CheckedRemoval())
    for stored, seen in ((after, before), (None, before), (before, None)):
        with pytest.raises(ChangedError):
            check_version("the group", stored, CheckedRemoval(version_of(seen)))
