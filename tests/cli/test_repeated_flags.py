import pytest

from dibs.cli.main import cli
from dibs.cli.repeated_flags import note_repeats


@pytest.mark.parametrize(
    ("line", "repeated"),
    [
        ("submit --array 1-2 --cpu 1 --array=5 true", ["--array"]),
        ("run --env A=1 --env B=1 --env A=2 --after 1 --after 2 --hold --hold true", ["--env A"]),
        ("lease take --cpu 1 --cpu 2", ["--cpu"]),
        ("submit --time 1h train --time 2h", []),
        ("rerun 1 --cpu 1 -- train --cpu 2", []),
        ("submit --cpu 1 --cpu 2 --no-such-flag", []),
    ],
)
def test_a_value_that_a_later_one_replaces_gets_a_note(line, repeated, capsys):
    note_repeats(cli, line.split())
    notes = capsys.readouterr().err.splitlines()
    assert notes == [f"note: {words} is given 2 times; only the last counts" for words in repeated]
