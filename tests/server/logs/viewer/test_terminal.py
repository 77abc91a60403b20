"""What a log's bytes become on the page, wherever its pages are cut."""

import asyncio
import random

import pyte
import pytest

from dibs.server.logs.viewer.schemas import Span
from dibs.server.logs.viewer.terminal import emulate, show_raw
from tests.support.log_files import composed
from tests.support.tiers import by_tier

NESTED = b"epoch 1/2\n\rbatch 1/9\x1b[A" + b"".join(b"\n\rbatch %d/9\x1b[A" % step for step in range(2, 10))


def shown(data, page_bytes=10**9, lead_bytes=60, raw=False):
    async def page(start):
        lead, body = data[max(0, start - lead_bytes) : start], data[start : start + page_bytes]
        pieces = [("stdout", lead)], [("stdout", body)]
        return (not raw and await emulate(*pieces, start <= lead_bytes)) or await show_raw(*pieces)

    async def pages():
        return [await page(start) for start in range(0, len(data), page_bytes)]

    return composed(asyncio.run(pages()))


def emulated(*pieces):
    return asyncio.run(emulate([], list(pieces), True))


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (b"".join(b"\r%3d%%" % step for step in range(101)) + b"\ndone\n", ["100%", "done"]),
        (b"get   0%" + b"".join(b"\b\b\b\b%3d%%" % step for step in range(101)), ["get 100%"]),
        (b"top\n" + NESTED, ["top", "epoch 1/2", "batch 9/9"]),
        (NESTED + b"\n\r         \x1b[A\repoch 2/2\nend", ["epoch 2/2", "end      "]),
        (b"0123456789" * 40 + b"\r\nnext", ["0123456789" * 40, "next"]),
        (b"a long line\r\x1b[Kshort\n\na\tb", ["short", "", "a       b"]),
        ("⚠️ 日本語 e\u0301 👩\u200d🔬 end".encode(), ["⚠️ 日本語 e\u0301 👩\u200d🔬 end"]),
        ("日本語\rab".encode(), ["ab本語"]),
        (b"a\x00\x01\x07b\xff\xe2\x80\xaec", ["ab\ufffdc"]),
        (b"\x1b]0;title\x07a\x1b]0;never ended\nb\x1b[?25lc\x1b[1;2;3Ad", ["a", "bcd"]),
        (b"kept\n\x1b[H\x1b[2J\x1b[3Jone\ntwo\x1b[H1", ["kept", "1ne", "two"]),
        (b"a\nb\nc\n\x1b[2F\x1b[Jd\x1b7xx\x1b8y", ["a", "dyx", "", ""]),
    ],
)
def test_output_looks_as_in_a_terminal_wherever_the_pages_are_cut(data, rows):
    for page_bytes in by_tier(check=(10**9, 7), test=(10**9, 7, 50), soak=(10**9, 1, 2, 3, 7, 50)):
        assert shown(data, page_bytes) == rows


@pytest.mark.parametrize("seed", range(by_tier(check=5, test=10, soak=100)))
def test_random_output_looks_as_on_the_screen_of_pyte(seed):
    dice, moves = random.Random(seed), [b"\r", b"\n", b"\n", b"\b", b"\t", b"\x1b[K", b"\x1b[1K", b"\x1b[2K"]
    moves += [b"\n\x1b[A", b"\x1b[2C", b"\x1b[3D", b"\x1b[5G", b"\x1b[31m", b"a", b"bcd", "é█".encode()] * 2
    data = b"".join(dice.choices(moves, k=150))
    screen = pyte.Screen(600, 80)
    screen.set_mode(pyte.modes.LNM)
    pyte.ByteStream(screen).feed(data)
    ours = shown(data, dice.randint(1, 99), lead_bytes=len(data))
    assert "\n".join(map(str.rstrip, ours)).rstrip() == "\n".join(map(str.rstrip, screen.display)).rstrip()


def test_a_bar_on_stderr_shares_no_row_with_stdout_and_each_stream_is_parsed_apart():
    pieces = [("stdout", b"result caf\xc3"), ("stderr", b"\r 50%\x1b["), ("stderr", b"0m\r100%\n")]
    assert composed([emulated(*pieces, ("stdout", b"\xa9"))]) == ["result caf", "100%", "é"]
    pieces = [("stderr", b"\router bar\n\rinner\x1b[A"), ("stdout", b"ok"), ("stdout", b"!\n")]
    assert composed([emulated(*pieces)]) == ["outer bar", "ok!"]


def test_colours_and_styles_go_on_from_the_lead():
    page = b"a\x1b[0;4;48;5;196mb\x1b[0;38;2;1;2;3mc\x1b[38;2;999;0;0md\x1b[0;7;92me"
    (change,), _ = asyncio.run(emulate([("stdout", b"\x1b[1;31m\n")], [("stdout", page)], True))
    assert change.spans == [
        Span("a", "#cd0000", bold=True),
        Span("b", background="#ff0000", underline=True),
        Span("c", "#010203"),
        Span("d"),
        Span("e", background="#00ff00"),
    ]


@pytest.mark.parametrize(
    "unit",
    [b"\fx", b"\x1b[9999Cx\n", b"\x1b[9999Bx", b"\x1b[9999C\x1b[1K", b"\x1b[2J\x1b[99Hx", "\x1b[²m".encode()],
)
def test_output_that_asks_for_much_with_few_bytes_is_not_emulated(unit):
    assert emulated(("stdout", unit * 20_000)) is None


@pytest.mark.parametrize("seed", range(by_tier(check=3, test=5, soak=50)))
def test_no_bytes_break_the_emulation_or_get_a_control_character_through(seed):
    dice = random.Random(seed)
    parts = [
        b"\x1b[",
        b"\x1b[",
        b"\x1b",
        b";",
        b"?",
        b"1",
        b"2",
        b"38",
        *(bytes([one]) for one in b"mHJKrhl78"),
    ]
    data = b"".join(dice.choice(parts) if dice.random() < 0.8 else dice.randbytes(1) for _ in range(4000))
    for raw in (False, True):
        assert not any(char < " " and char != "\t" for row in shown(data, raw=raw) for char in row)


def test_the_raw_view_shows_every_byte():
    data = b"\x1b[1mcaf\xc3\xa9\r\x08\xff\xe2\x80\xae\n\nend"
    for page_bytes in (99, 1):
        assert shown(data, page_bytes, raw=True) == ["␛[1mcafé␍␈\\xff\\u202e", "", "end"]
