"""A log keeps its start and its end within its size, and every kept byte stays at its offset."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from dibs.model.protocol.worker_messages import Start
from dibs.model.records import Outcome
from dibs.system.capped_logs import LogReader, LogWriter, remove_attempts
from dibs.worker.keeper.log_files import PIECE, LogFiles

MOST = 1024


def kept(path):
    """Returns the runs of bytes that a log has, by their offsets."""
    runs, offset, first = {}, 0, 0
    with LogReader(path) as log:
        while (piece := log.read(offset, 100))[1]:
            first = first if piece[0] == offset else piece[0]
            runs[first], offset = runs.get(first, b"") + piece[1], piece[0] + len(piece[1])
    return runs


def append(writer, data):
    while data:
        data = data[writer.write(data) :]


@given(
    st.lists(st.tuples(st.integers(1, 3 * MOST) | st.integers(1, 300), st.booleans()), min_size=1, max_size=8)
)
def test_the_start_and_the_end_are_kept_however_the_output_arrives(writes):
    with tempfile.TemporaryDirectory() as folder:
        path, written = f"{folder}/1/0.1.stdout", b""
        writer = LogWriter(path, "stdout", MOST)
        for size, reopened in writes:
            if reopened:
                writer.close()
                writer = LogWriter(path, "stdout", MOST).resume()
            append(writer, data := os.urandom(size))
            written += data
            runs = kept(path)
            assert sum(file.stat().st_size for file in Path(folder, "1").iterdir()) <= MOST + 16
            if len(written) <= MOST:
                assert runs == {0: written}
            else:
                assert runs == {0: written[: MOST // 2], max(runs): written[max(runs) :]}
                assert len(written) - max(runs) > MOST // 4
        writer.close()
        remove_attempts(folder, [(1, 0, 1)], finished=[1])
        assert os.listdir(folder) == []


def test_a_copy_that_falls_behind_twice_has_one_gap():
    with closing(LogWriter("1/log", "stdout", MOST)) as copy:
        for offset, data in ((0, b"start"), (2000, b"middle"), (9000, b"end")):
            copy.skip_to(offset)
            append(copy, data)
    assert kept("1/log") == {0: b"start", 9000: b"end"}


def test_the_times_of_the_output_are_limited_too_and_still_point_at_their_pieces():
    logs = LogFiles(".", Start((1, 0, 1), (), [], "/", b"", {}, 0, 0, max_log_bytes=MOST), attached=False)
    for number in range(1000):
        logs.add(number % 2, b"%04d" % number)
    assert logs.close(Outcome(0), stopped=False) == Outcome(0, stdout_bytes=2000, stderr_bytes=2000)
    records = b"".join(kept("1/0.1.times").values())
    assert len(records) <= MOST // 4
    numbers = []
    for _, place in PIECE.iter_unpack(records):
        with LogReader(f"1/0.1.{('stdout', 'stderr')[place % 2]}") as log:
            numbers.append(int(log.read(place // 2, 4)[1]))
    assert numbers == [*range(8), *range(992, 1000)]
