"""Every parser gives a value or names the mistake, whatever a sound input is turned into."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dibs.client.readers import item_lists, job_files
from dibs.config import load
from dibs.model import file_trees, labels
from dibs.model.access import tokens
from dibs.model.errors import InvalidError
from dibs.model.jobs import placeholders
from dibs.model.text.timestamps import next_firing
from dibs.server.logs.ordered_log import Cursor
from dibs.sim import traces
from dibs.system import sheets
from dibs.system.home import Home


def in_file(name, read):
    def parse(content):
        Path(name).write_bytes(content)
        return read(name)

    return parse


def as_text(parse):
    return lambda content: parse(content.decode(errors="replace"))


def workflow(path):
    return job_files.workflow(path, {})


CONFIG = b"""cpu = 4\nmem = "4GiB"\ngpu_ids = [0, 1]\nlisten = "127.0.0.1:0"\nfleet = true\nlabel = { a = 1 }
resource = { licence = 2 }\nmax_queued_needs = { gpu = 1 }\n[kinds.a]
cpu = "1..2"\nrequire = "a>=1"
[providers.p]\ntype = "slurm"\ncpu = 1\nmem = "1GiB"\ntime = "1h"\nmax_allocations = 1
options = ["--qos=a"]"""
PARSERS = {
    "condition": (as_text(labels.condition), b"gpu_mem >= 40GiB"),
    "token": (
        as_text(tokens.parse_token),
        tokens.ParsedToken(b"f" * 32, b"s" * 24, ("a:1",)).token().encode(),
    ),
    "address": (as_text(tokens.split_address), b"[::1]:7420"),
    "cron": (
        as_text(lambda text: next_firing(text, "Europe/Berlin", 1_800_000_000_000)),
        b"*/5 2-4 1,15 * mon",
    ),
    "cursor": (as_text(Cursor.parse), b"0-1-20-0"),
    "script": (
        as_text(lambda text: placeholders.fill_script(text, {"": "a b"})),
        b"a \"{}\" $(b '{}') `c` <<E\n{}\nE",
    ),
    "tree": (
        file_trees.decode,
        file_trees.encode(
            [file_trees.Entry("a/b", 0o644, "0" * 64, 1), file_trees.Entry("c", 0, target="a")]
        ),
    ),
    "list": (in_file("list", item_lists.read_lines), b"a\r\n\nb c\n"),
    "csv trace": (
        in_file("t.csv", traces.read),
        b"job,submit,run,cpu,mem,gpu,limit\na,0,1e2,1,1GiB,0.5,1h\n",
    ),
    "sacct": (
        in_file("t.txt", traces.read),
        b"JobID|Submit|Elapsed|AllocTRES\n1|2026-01-05T10:00:00|01:00|cpu=2,mem=1G,node=2\n",
    ),
    "sheet": (in_file("sheet.csv", sheets.read_rows), b'sep=;\na;b\n1;"2\n3"\n'),
    "toml": (
        in_file("a.toml", workflow),
        b'[defaults]\ncpu = 1\n[steps.a]\ncommand = "a b"\nenv = { A = 1 }\nafter = []',
    ),
    "yaml": (
        in_file("a.yaml", workflow),
        b"x-a: &a {cpu: 1}\nsteps:\n  a:\n    <<: *a\n    command: [a, b]\n    input: c",
    ),
    "json": (
        in_file("a.json", workflow),
        b'{"steps": {"a": {"command": ["a"], "resource": {"b": 1}, "hold": true}}}',
    ),
    "config": (in_file("config.toml", lambda path: load.settings(Home("."), {})), CONFIG),
    "trace": (in_file("a.swf", traces.read), b"; MaxProcs: 4\n1 0 0 5 2 -1 -1 2 9 -1 1 1 1 -1 -1 -1 -1 -1\n"),
}
ODD = [
    b"",
    b"\0",
    b"\xff\xfe",
    b"\n",
    b'"',
    b"'",
    b"[",
    b"{}",
    b"[]",
    b"-1",
    b"1e999",
    b"nan",
    b"9" * 5000,
    b"true",
    b"=",
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(ODD) | st.binary(max_size=3)), max_size=3
)


@pytest.mark.filterwarnings("ignore::UnicodeWarning", "ignore:these columns")
@pytest.mark.parametrize("name", PARSERS)
@settings(deadline=5000, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(EDITS)
def test_no_edit_breaks_a_parser(name, edits):
    parse, content = PARSERS[name]
    assert parse(content) is not None
    for where, cut, put in edits:
        place = int(where * len(content))
        content = content[:place] + put + content[place + cut :]
    with suppress(InvalidError):
        assert parse(content) is not None
