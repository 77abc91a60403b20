"""Checks every example in the tables of docs/reference/values.md."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from dibs.model.errors import InvalidError
from dibs.model.jobs.ids import Indices, parse_array
from dibs.model.text import cron, units
from dibs.model.text.parse_time import parse_moment, parse_past_moment
from dibs.model.text.timestamps import next_firing, zone_named
from tests.support.manual import DOCS

BERLIN = ZoneInfo("Europe/Berlin")
TODAY = datetime(2027, 2, 25, 12, tzinfo=BERLIN)
NOW = round(TODAY.timestamp() * 1000)


def shown(moment):
    return datetime.fromtimestamp(moment / 1000, BERLIN).isoformat(" ")[:-6].removesuffix(":00")


def indices(text):
    found = Indices(parse_array(text))
    return ", ".join(str(found[position]) for position in range(len(found)))


def two_runs(text):
    assert cron.check(text) == []
    first = next_firing(text, BERLIN.key, NOW)
    return f"{shown(first)}, {shown(next_firing(text, BERLIN.key, first))}"


READERS = {
    "Durations": lambda text: f"{units.parse_duration(text) / 1000:.10g} seconds",
    "Sizes": lambda text: f"{units.parse_size(text)} bytes",
    "CPUs and GPUs": lambda text: f"{units.parse_thousandths(text) / 1000:g}",
    "Named resources": lambda text: (
        f"{units.format_amount('scratch', units.parse_count_or_size(text))} of it"
    ),
    "Array indices": indices,
    "Times": lambda text: shown(parse_moment(text, NOW, BERLIN)),
    "Times in the past": lambda text: shown(parse_past_moment(text, NOW, BERLIN)),
    "Time zones": lambda text: "UTC" + TODAY.astimezone(zone_named(text)).isoformat()[-6:],
    "Cron lines": two_runs,
}
SECTIONS = dict(part.split("\n", 1) for part in (DOCS / "reference/values.md").read_text().split("\n## ")[1:])


@pytest.mark.parametrize("title", SECTIONS)
def test_each_spelling_means_what_the_page_says(title):
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", SECTIONS[title], re.MULTILINE)
    assert len(rows) == SECTIONS[title].count("\n| ") - 1 > 0
    for spellings, meaning in rows:
        for text in re.findall("`([^`]+)`", spellings):
            if meaning.startswith("refused: "):
                with pytest.raises(InvalidError, match=re.escape(meaning.removeprefix("refused: "))):
                    READERS[title](text)
            else:
                assert (text, READERS[title](text)) == (text, meaning)
