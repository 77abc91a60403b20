"""What each release sent, journalled and hashed means the same to this version."""

import json
from pathlib import Path

import pytest
from msgspec import inspect, msgpack

import dibs
from dibs.model.protocol.worker_messages import Message
from tests.releases import golden
from tests.releases.test_stored import within

RELEASES = {path.stem.removeprefix("golden-"): path for path in Path(__file__).parent.glob("golden-*.json")}


def recorded(version):
    return json.loads(RELEASES[version].read_text())


@pytest.mark.parametrize("version", sorted(RELEASES))
def test_every_released_message_is_read_and_written_with_its_tag_and_all_its_fields(version):
    for channel, samples in recorded(version)["messages"].items():
        for tag, text in samples.items():
            data = bytes.fromhex(text)
            again = msgpack.encode(msgpack.decode(data, type=golden.CHANNELS[channel]))
            assert within(msgpack.decode(data), msgpack.decode(again)) == msgpack.decode(data), (channel, tag)


def test_this_versions_messages_have_been_recorded():
    assert golden.encoded_messages() == recorded(dibs.__version__)["messages"], golden.__doc__


def test_every_message_has_a_tag_and_belongs_to_a_recorded_channel():
    described = map(inspect.type_info, golden.CHANNELS.values())
    known = {kind.cls for one in described for kind in getattr(one, "types", [one])}
    assert set(Message.__subclasses__()) <= known
    assert all(kind.__struct_config__.tag for kind in Message.__subclasses__())
    assert Message.__struct_config__.tag is None, "a subclass would be tagged by its name"


def test_keys_and_cached_results_have_the_digests_that_every_release_gave_them(fleet):
    found = golden.digests(fleet)
    for version in RELEASES:
        assert within(recorded(version)["digests"], found) == recorded(version)["digests"], version
