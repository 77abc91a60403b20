"""A worker can read a journal that a crash has cut short, or that a later version has written."""

from pathlib import Path

import pytest

from dibs.link.frames import frame
from dibs.model.protocol.worker_messages import Result
from dibs.model.records import Outcome
from dibs.worker.keeper import journal
from dibs.worker.keeper.journal import Begun
from tests.support.live_site import alive, gate, kill, pid_in, until

A, B = (1, 0, 1), (2, 0, 1)
ENDED = Result(A, 1, Outcome(2, exit_code=0))


def read(*records, tail=b""):
    Path("journal").write_bytes(b"".join(map(frame, records)) + tail)
    return journal.read("journal")


def test_a_torn_last_record_was_never_begun():
    contents = read(Begun(A, 1, (), 9), ENDED, tail=frame(Begun(B, 3, (), 9))[:-1])
    assert contents.results == {A: ENDED} and not contents.has(B) and contents.whole


def test_the_records_after_an_unknown_one_are_read():
    contents = read(Begun(A, 1, (), 9), {"type": "Paused", "key": A}, ENDED, begun := Begun(B, 3, (), 9))
    assert (contents.results, contents.unfinished, contents.whole) == ({A: ENDED}, begun, True)


def test_an_attempt_that_only_unknown_records_name_has_begun():
    contents = read({"type": "Later", "key": A}, {"type": "Later", "key": B})
    assert contents.results[A].outcome.reason == "lost" and contents.unfinished.key == B


@pytest.mark.parametrize("tail", [frame({"type": "Later"}), b"\0\0\0\1\xc1"])
def test_a_journal_with_a_record_of_no_attempt_is_not_whole(tail):
    assert not read(Begun(A, 1, (), 9), ENDED, tail=tail).whole


@pytest.mark.parametrize("ends_first", [False, True])
def test_a_job_whose_records_cannot_be_read_is_not_run_again_as_if_it_had_never_started(site, ends_first):
    job = site.sh(f"echo ran >> ledger; echo $$ > pid; {gate('go')}", lost_retries=0)
    pid = pid_in("pid")
    kill(site.server_pid, *site.processes("worker"))
    (path,) = (site.home / "keepers").glob("*.journal")
    if ends_first:
        Path("go").touch()
        until(lambda: not alive(pid) and not site.processes("worker.keeper"))
    with path.open("r+b") as file:
        later = file.read().replace(b"Begun", b"Later").replace(b"Result", b"Latest")
        file.seek(0)
        file.write(later)
    site.dibs("ls")
    Path("go").touch()
    assert job.wait().reason == ("lost" if ends_first else None) and Path("ledger").read_text() == "ran\n"
