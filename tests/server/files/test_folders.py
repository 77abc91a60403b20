import os
import subprocess

import pytest

from dibs.model import file_trees
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.model.protocol.worker_messages import Files
from dibs.system import tree_io


def collect(script, *paths):
    subprocess.run(script, shell=True, check=True)
    entries, trouble = tree_io.collect(os.getcwd(), paths, lambda file, path: ("0" * 64, 0))
    return {entry.path: entry.target for entry in entries}, trouble


@pytest.mark.parametrize("odd", ["mkfifo out/b", "ln -s ../gone out/b", "ln -s /bin/sh out/b"])
def test_one_odd_file_is_named_and_does_not_lose_the_rest_of_its_folder(odd):
    entries, trouble = collect(f"mkdir out; touch out/a out/c; {odd}", "out")
    assert list(entries) == ["out", "out/a", "out/c"] and trouble.startswith("out/b is ")


def test_a_folder_may_link_to_another_only_if_that_is_named_too():
    assert "a/link is a link" in collect("mkdir a b; ln -s ../b a/link", "a")[1]
    assert collect("true", "a", "b") == ({"a": None, "a/link": "../b", "b": None}, None)


def compose(snapshot="", inputs="", passed=(), **rest):
    """Each tree is its own digest: `a/` is a folder, `a>b` a link, and `a` a file."""

    def entry(word):
        path, _, target = word.rstrip("/").partition(">")
        return Entry(path, 0o755, None if target or word.endswith("/") else "0" * 64, target=target or None)

    files = Files(snapshot=snapshot, inputs=inputs, passed=passed, **{"input_paths": ["."], **rest})
    return " ".join(
        one.path for one in file_trees.compose(files, lambda tree: list(map(entry, tree.split())))
    )


@pytest.mark.parametrize(
    ("layers", "result"),
    [
        ({"inputs": "out/ out/a out/old own", "passed": ["out/ out/a"]}, "out out/a own"),
        ({"snapshot": "out/old own", "passed": ["out/ out/a", "out/ out/b"]}, "out out/a out/b own"),
        ({"snapshot": "sub/out/old out/own", "passed": ["out"], "subfolder": "sub"}, "out/own sub/out"),
        ({"snapshot": "out/own", "passed": ["out/a"]}, "out/a out/own"),
        ({"snapshot": "out/old own", "replaced": ["out"]}, "own"),
        ({"snapshot": "was", "inputs": "was/file"}, "was was/file"),
        ({"snapshot": "was/folder", "inputs": "was"}, "was"),
        ({"snapshot": "last>v2 v2/a", "inputs": "last/b", "input_paths": ["last/b"]}, "last v2/a v2/b"),
        ({"snapshot": "loop>loop", "inputs": "loop/a"}, "loop loop/a"),
    ],
)
def test_each_layer_replaces_what_lies_under_it(layers, result):
    assert compose(**layers) == result


def test_an_input_that_another_job_was_to_make_is_not_taken_from_an_earlier_fetch():
    with pytest.raises(FileTroubleError, match="the input out is missing"):
        compose(inputs="out", input_paths=["out"], replaced=["out"])
