"""A large message that is decoded in pieces gives what it would give whole."""

import asyncio
import random

import pytest
from google.protobuf.message import DecodeError

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.server.remote_execution.protocol import decoding
from dibs.server.remote_execution.protocol.messages import BlobDigest, Directory, FileNode, Tree

UNKNOWN_FIELDS = b"\x78\x81\x01" + b"\x71" + bytes(8) + b"\x6d" + bytes(4)


def folder(files):
    digest = BlobDigest(hash="a" * 64, size_bytes=2**40)
    return Directory(files=[FileNode(name=f"file-{n}", digest=digest) for n in range(files)])


def decode(content):
    return asyncio.run(decoding.decode(Tree, content))


@pytest.fixture
def content(monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", 200)
    tree = Tree(root=folder(9), children=[folder(files) for files in (0, 1, 7, 2, 2, 5, 1)])
    return tree.SerializeToString() + UNKNOWN_FIELDS + Tree(root=folder(4)).SerializeToString()


def test_pieces_are_merged_in_their_order(content):
    assert decode(content) == Tree.FromString(content)


def test_a_damaged_message_is_refused_or_read_as_it_is_whole(content):
    rng = random.Random(1)
    for _ in range(300):
        at = rng.randrange(len(content))
        damaged = content[:at] + rng.choice([b"", rng.randbytes(1) + content[at + 1 :]])
        try:
            whole = Tree.FromString(damaged)
        except DecodeError:
            with pytest.raises(DecodeError):
                decode(damaged)
        else:
            assert decode(damaged) == whole


def test_a_flood_of_empty_items_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "BUILD_MESSAGE_FIELDS", 1000)
    with pytest.raises(InvalidError, match="more than 1,000 fields"):
        decode(b"\x12\x00" * decoding.PIECE_BYTES)
