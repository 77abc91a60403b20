"""Compares what is read of random logs, forwards and backwards, with what was written."""

import random
import re
from contextlib import closing

import pytest
from msgspec.structs import replace

from dibs.model.records import Outcome
from dibs.server.logs.ordered_log import Cursor
from dibs.system.capped_logs import LogWriter, log_size
from dibs.system.home import STREAMS
from tests.support.log_files import ENDED, Files
from tests.support.tiers import by_tier

MARK = re.compile(rb"\n\[dibs: [^]]* cut here[^]]*\]\n")
each_seed = pytest.mark.parametrize("seed", range(by_tier(check=5, test=10, soak=300)))


def text(shown):
    return bytes(byte for _, byte, _ in shown)


def last_lines(data, count):
    return b"".join(data.splitlines(keepends=True)[-count:] if count else [])


@each_seed
def test_output_comes_in_order_with_its_times_from_any_cursor(seed):
    files = Files().write_at_random(dice := random.Random(seed), 60)
    for streams in (STREAMS, ["stdout"], ["stderr"]):
        assert files.shown(streams) == files.written(streams) and not files.log.lacks_records
    for timed in (True, False):
        cursor, shown = Cursor(), []
        while more := files.shown(cursor=cursor, timed=timed, most=dice.randint(1, 9)):
            shown, cursor = shown + more, Cursor.parse(str(cursor))
        assert shown == files.written() if timed else text(shown) == text(files.written())


@each_seed
def test_a_follower_keeps_the_order_while_the_job_writes_between_its_questions(seed):
    files, dice, cursor, shown = Files(), random.Random(seed), Cursor(), []
    files.write("stdout", b"first\n")

    async def size(attempt, user, name):
        files.write_at_random(dice, dice.randint(0, 2) * (attempt is not ENDED))
        return log_size(name)

    files.size = size
    for attempt in [replace(ENDED, outcome=None)] * 8 + [ENDED]:
        shown += files.shown(cursor=cursor, timed=bool(seed % 2), attempt=attempt)
    assert shown == files.written() if seed % 2 else text(shown) == text(files.written())


@each_seed
def test_a_tail_is_that_of_the_whole_and_scrolls_back_to_the_start(seed):
    files = Files().write_at_random(random.Random(seed), 40)
    for streams in (STREAMS, ["stderr"]):
        whole = files.written(streams)
        for count in (0, 1, 7, 10**6):
            kept = len(last_lines(text(whole), count))
            assert files.shown(streams, tail=count) == whole[len(whole) - kept :]
        shown, before = [], None
        while more := files.shown(streams, tail=25, before=before, timed=False):
            shown, before = more + shown, files.start
        assert text(shown) == text(whole)


@each_seed
def test_a_capped_log_gives_all_that_it_kept_once_and_no_false_time(seed):
    files = Files(most_bytes=1024).write_at_random(random.Random(seed), 250)
    shown = files.shown()
    assert files.log.lacks_records and shown[-10:] == files.written()[-10:]
    for stream in STREAMS:
        whole, alone = text(files.written([stream])), files.shown([stream], timed=False)
        start, end = MARK.split(text(alone))
        assert whole.startswith(start) and whole.endswith(end) and len(start) == 512
        assert MARK.sub(b"", text(one for one in shown if one[0] == stream)) == start + end
        timed = [one for one in shown if one[0] == stream][-len(end) :]
        assert all(
            one[2] in (None, true[2])
            for one, true in zip(timed, files.written([stream])[-len(end) :], strict=True)
        )
        assert text(files.shown([stream], tail=3)) == last_lines(whole, 3)
        assert text(files.shown([stream], tail=10**6, timed=False)) == text(alone)
        lines = len(end.splitlines()) + 2
        assert text(files.shown([stream], tail=lines, timed=False)).count(b"[dibs:") == 1


def test_a_tail_reads_little_of_a_huge_log_even_across_a_cut():
    files = Files(block=2**18)
    with open("stdout", "wb") as sparse:
        sparse.seek(50 * 2**30)
        sparse.write(b"\none\ntwo\n")
    assert text(files.shown(["stdout"], tail=2, timed=False)) == b"one\ntwo\n" and files.bytes_read < 2**17
    with closing(LogWriter("stderr", "stderr", 1024)) as capped:
        capped.write(b"a\nb\n")
        capped.skip_to(2**40)
        capped.write(b"c\n")
    assert MARK.split(text(files.shown(["stderr"], tail=2, timed=False))) == [b"b\n", b"c\n"]


def test_a_log_with_no_times_has_its_streams_in_turn_and_a_time_only_if_that_is_sure():
    files = Files()
    files.append("stderr", b"e\n")
    assert {at for *_, at in files.shown()} == {None} and files.log.lacks_records
    assert {at for *_, at in files.shown(attempt=replace(ENDED, outcome=Outcome(1050)))} == {1000}
    assert not files.log.lacks_records
    files.append("stdout", b"1\n2\n")
    assert text(files.shown(timed=False)) == b"1\n2\ne\n" and files.log.lacks_records
    assert text(files.shown(tail=2)) == b"2\ne\n"


def test_a_log_that_is_deleted_after_it_was_measured_ends_early():
    class Deleted(Files):
        async def read(self, attempt, user, name, offset):
            async for block in super().read(attempt, user, name, offset):
                if name != "stdout":
                    yield block

    files = Deleted()
    for stream in 2 * STREAMS:
        files.write(stream, b"x")
    assert files.shown() == files.written(["stderr"])
