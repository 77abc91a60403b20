"""The limits on an action's inputs, which a few small blobs can exceed."""

import pytest

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.server.remote_execution.execution import input_tree
from dibs.server.remote_execution.protocol import messages as m


def folder_of(names, below):
    return m.Directory(directories=[m.DirectoryNode(name=one, digest={"hash": below}) for one in names])


def test_a_folder_counts_at_each_path_that_it_has(monkeypatch):
    monkeypatch.setattr(limits, "ACTION_INPUTS", 1000)
    folders = {str(level): folder_of("ab", str(level + 1)) for level in range(60)}
    with pytest.raises(InvalidError, match="more than 1,000 files, folders and links"):
        list(input_tree._entries(folders, "0"))


def test_a_link_and_a_folder_cannot_have_one_name():
    root = folder_of("a", "empty")
    root.symlinks.add(name="a", target=".")
    with pytest.raises(InvalidError, match="two inputs have the path 'a'"):
        list(input_tree._entries({"root": root}, "root"))
