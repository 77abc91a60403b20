"""Changing one key of config.toml."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from dibs import InvalidError
from dibs.config import edit, load
from dibs.system.home import Home

FILE = """\
# The lab's limits.
default-time   = "1h"  # agreed in May

[kinds.seal]  # big
max-per-worker = 1
"""


@pytest.fixture
def file():
    Home().create()
    (path := Path(Home().config)).write_text(FILE)
    return path


def change(key, value):
    edit.change(Home(), edit.parse_key(key), value, partial(load.from_config, flags={}))


def test_comments_layout_and_spellings_stay(file):
    change("default_time", "12h")
    change("kinds.seal.max_per_worker", "2")
    assert file.read_text() == FILE.replace("1h", "12h").replace("= 1\n", "= 2\n")
    change("require-time", "true")
    change("default_time", None)
    assert load.read_config(str(file)) == {"require_time": True, "kinds": {"seal": {"max-per-worker": 2}}}
    assert file.read_text().startswith("# The lab's limits.\n") and "# big\n" in file.read_text()


@pytest.mark.parametrize(
    ("key", "typed", "stored"),
    [
        ("cpu", "8", 8),
        ("name", "8", "8"),
        ("gpu_ids", "0,1", "0,1"),
        ("listen", "[::1]:7420", "[::1]:7420"),
        ("accept", '["a", "b"]', ["a", "b"]),
        ("label.cuda.version", "12.10", {"cuda.version": "12.10"}),
        ("label.my-room", "007", {"my-room": "007"}),
        ("site_resource", "{ licence = 2 }", {"licence": 2}),
        ("selector", '"a"\nfleet = true', '"a"\nfleet = true'),
    ],
)
def test_a_value_is_stored_as_it_was_meant(file, key, typed, stored):
    before = load.read_config(str(file))
    change(key, typed)
    assert load.read_config(str(file)) == before | {key.partition(".")[0]: stored}
    assert file.read_text().endswith("\n")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("default_tim", "1h", "unknown key 'default_tim'.*did you mean 'default_time'"),
        ("default_tim", None, "unknown key"),
        ("default_time", "soon", "default_time: "),
        ("default_time.x", "1", "default_time is not a table"),
        ("kinds..mem", "1GiB", "cannot be a key"),
        ("kinds.seal.mme", "1GiB", "kinds.seal: unknown key 'mme'"),
        ("fleet", "true", "need an address"),
        ("name", "a" * 70_000, "longer than"),
        ("name", "\udcff", "not UTF-8"),
        ("accept", "[" * 5000, "accept"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refused_change_leaves_the_file_alone(file, key, value, cause):
    with pytest.raises(InvalidError, match=cause):
        change(key, value)
    assert file.read_text() == FILE


def test_a_typo_in_the_file_can_be_removed_and_blocks_other_changes(file):
    file.write_text("cpus = 2\n")
    with pytest.raises(InvalidError, match=r"config\.toml: unknown key 'cpus'"):
        change("mem", "1GiB")
    change("cpus", None)
    assert file.read_text() == ""


def test_a_link_its_permissions_and_windows_lines_stay(file):
    (target := Path("kept.toml").absolute()).write_bytes(b"# a\r\ncpu = 1\r\n")
    target.chmod(0o640)
    file.unlink()
    file.symlink_to(target)
    change("cpu", "2")
    assert file.is_symlink() and target.read_bytes() == b"# a\r\ncpu = 2\r\n"
    assert target.stat().st_mode & 0o777 == 0o640


def test_changes_at_the_same_time_are_all_kept(file):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: change(f"label.l{number}", "x"), range(16)))
    assert len(load.read_config(str(file))["label"]) == 16


def test_a_duration_needs_no_quotes_and_none_has_any_case():
    text = "default_time = 01:30:00\nkeep_logs = 'None'\nkeep_events = '1 year'"
    written = "default_time = '90m'\nkeep_logs = 'none'\nkeep_events = '365d'"
    assert load.from_config(load.parse_config(text), {}) == load.from_config(load.parse_config(written), {})


def test_a_key_is_added_to_a_file_that_ends_in_a_dotted_key_and_no_line_break(file):
    file.write_text("kinds.seal.max_per_worker = 2")
    change("require_time", "true")
    assert load.read_config(str(file)) == {"require_time": True, "kinds": {"seal": {"max_per_worker": 2}}}
