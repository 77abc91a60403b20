"""Pages through logs and searches them, first on files alone and then on a site."""

import asyncio
import random
from pathlib import Path

import pytest

from dibs.server.logs import ordered_log
from dibs.server.logs.ordered_log import Cursor, OrderedLog
from dibs.server.logs.viewer import pages, search
from dibs.system.capped_logs import PIECE
from dibs.system.home import STREAMS, TIMES
from tests.support import releases
from tests.support.fleet import worker_pid
from tests.support.live_site import gate, kill, until
from tests.support.log_files import ENDED, Files, composed
from tests.support.tiers import by_tier

each_seed = pytest.mark.parametrize("seed", range(by_tier(check=2, test=3, soak=30)))


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_LINES", 9)
    monkeypatch.setattr(pages, "PAGE_BYTES", 40)
    monkeypatch.setattr(ordered_log, "_JOINED_RECORDS", 4)


async def opened(files, streams=STREAMS):
    log = OrderedLog(files, ENDED, "ada", streams)
    await log.measure(Cursor(), ordered=True, timed=False)
    return pages.PagedLog(log, False, "")


def around(files, share, streams=STREAMS):
    """Opens the log at a share, or else at its end, pages to both ends, and returns all the rows."""

    async def read():
        log = await opened(files, streams)
        start = None if share is None else await log.log.seek(share)
        found = [await (log.page_after(start, False) if start else log.page_before(None, False))]
        while found[0].offset:
            found.insert(0, await log.page_before(Cursor.parse(found[0].start), False))
        while found[-1].offset + found[-1].length < log.size:
            found.append(await log.page_after(Cursor.parse(found[-1].end), False))
        assert sum(page.length for page in found) == log.size
        return composed((page.rows, page.advance) for page in found)

    return asyncio.run(read())


def matches(files, text):
    async def find_all():
        log, found, after = await opened(files), [], "0-0-0-0"
        while after:
            answer = await search.find(log, Cursor.parse(after), text)
            found, after = found + answer.matches, answer.next
        return found

    return asyncio.run(find_all())


@each_seed
def test_the_pages_from_any_place_make_up_the_whole_log_in_order(seed, small_pages):
    files = Files(block=160).write_at_random(dice := random.Random(seed), 25)
    for streams, share in ((STREAMS, None), (STREAMS, 0), (STREAMS, dice.random()), (["stderr"], 0.5)):
        whole = bytes(byte for _, byte, _ in files.written(streams)).decode()
        assert around(files, share, streams) == whole.splitlines()


def test_a_log_without_times_and_a_capped_log_are_paged_too(small_pages):
    files = Files()
    files.append("stdout", b"out\n" * 20)
    files.append("stderr", b"err\n" * 30)
    for share in (None, 0, 0.5, 1):
        assert around(files, share) == ["out"] * 20 + ["err"] * 30
    Path("stdout").unlink(), Path("stderr").unlink()
    files = Files(most_bytes=256)
    for number in range(200):
        files.write("stdout", b"%07d\n" % number)
    for share in (None, 0):
        rows = around(files, share)
        assert rows[:17] == [f"{number:07}" for number in range(16)] + [""] and "cut here" in rows[17]
        assert rows[18:] == [f"{number:07}" for number in range(200 - len(rows[18:]), 200)]


def test_a_page_reads_little_of_a_huge_log():
    files = Files(block=2**18)
    with open("stdout", "wb") as sparse:
        sparse.seek(50 * 2**30)
        sparse.write(b"\nlast\n")
    Path("stderr").write_bytes(b"first\n")
    records = (PIECE.pack(1, 2 * 1000 * number) for number in range(50_000))
    Path(TIMES).write_bytes(PIECE.pack(1, 1) + b"".join(records))

    async def read():
        log = await opened(files)
        return await log.page_after(Cursor(), True), await log.page_before(None, True)

    first, last = asyncio.run(read())
    assert (first.rows[0].spans[0].text, last.rows[-1].spans[0].text) == ("first", "last")
    assert first.length == last.length == pages.PAGE_BYTES and files.bytes_read < 8 * 2**20


def test_a_search_sees_through_case_colours_and_pieces_and_goes_on_where_it_stopped(monkeypatch):
    files = Files()
    for stream, data in (
        ("stdout", "no\n\x1b[1;31mÜB\x1b[0mung 1, übung\n(a.*"),
        ("stderr", "\rübung 2\rüb"),
        ("stdout", ")\n"),
        ("stderr", "UNG 3\n"),
    ):
        files.write(stream, data.encode())
    for most, turn_ms in ((100, 1000), (1, 1000), (100, -1)):
        monkeypatch.setattr(search, "MOST_MATCHES", most)
        monkeypatch.setattr(search, "_TURN_MS", turn_ms)
        found = matches(files, "Übung")
        assert [one.line for one in found] == ["ÜBung 1, übung", "übung 2", "übUNG 3"]
    assert found[0].offset == len("no\n\x1b[1;31mÜB\x1b[0mung".encode())
    assert [one.line for one in matches(files, "a.*)")] == ["(a.*)"] and not matches(files, "a.*x")


def test_each_attempt_has_its_pages_and_bad_requests_are_refused(shared):
    job = shared.sh("echo try $DIBS_ATTEMPT; [ $DIBS_ATTEMPT = 2 ]", retries=1).wait()
    array, http = shared.sh("true", array="1-2", hold=True), shared.http()
    for query, text in (("", "try 2"), ("?attempt=1&at=0", "try 1")):
        assert http.get(f"/v1/jobs/{job.id}/logs/page{query}").json()["rows"][0]["spans"] == [{"text": text}]
    for path, status, words in (
        (f"{job.id}/logs/page?attempt=3", 404, "no attempt 3"),
        (f"{job.id}/logs/page?at=nan", 400, "at"),
        (f"{job.id}/logs/page?at=0&before=0-0-0-0", 400, "only one of"),
        (f"{job.id}/logs/page?after=end", 400, "not a cursor"),
        (f"{job.id}/logs/search?text={'x' * 257}", 400, "256"),
        (f"{job.id}/logs/search?text=a%0Ab", 400, "one line"),
        (f"{array.id}/logs/page", 400, "each has its own log"),
        (f"{array.id}.1/logs/search?text=x", 404, "has not run"),
    ):
        answer = http.get(f"/v1/jobs/{path}")
        assert (answer.status_code, words in answer.json()["message"]) == (status, True), path
    beyond = http.get(f"/v1/jobs/{job.id}/logs/page?after=0-0-999-999-999").json()
    assert (beyond["rows"], beyond["length"], beyond["size"]) == ([], 0, 6)


@pytest.mark.soak
def test_a_capped_log_is_read_from_its_worker_then_from_the_copy_until_it_expires(fleet):
    server, worker = fleet.server("--max-log-size", "64KiB"), fleet.worker("far")
    job, http = server.sh(f"seq 300000; echo warning >&2; {gate('go')}"), server.http()

    def get(route, **query):
        return http.get(f"/v1/jobs/{job.id}/logs/{route}", params=query).json()

    until(lambda: get("search", text="WARNING").get("matches"))
    assert get("page")["growing"] and get("page", stream="stdout")["rows"][-1]["spans"] == [
        {"text": "300000"}
    ]
    assert "cut here" in get("search", text="dibs:")["matches"][0]["line"]
    Path("go").touch()
    job.wait()
    until(lambda: not (worker.home / "joined" / "logs" / job.id).exists())
    kill(worker_pid(worker))
    assert not get("page")["growing"] and get("page", at=0)["rows"][0]["spans"] == [{"text": "1"}]
    server.dibs("config", "set", "keep_logs", "1s")
    server.dibs("server", "restart")
    until(lambda: "have expired" in get("page").get("message", ""))


@pytest.mark.soak
def test_a_log_of_the_first_release_has_its_streams_in_turn_and_says_so(cold, tmp_path):
    installed = releases.Installation("installed", releases.unpack("0.1.0", tmp_path / "old"))
    cold.env |= installed.env
    job_id = cold.start("--cpu", "2").submit("--shell", r"printf '\r1%%\r100%%' >&2; printf result")
    cold.dibs("wait", job_id)
    installed.upgrade()
    cold.dibs("ls")
    page = cold.http().get(f"/v1/jobs/{job_id}/logs/page").json()
    assert [row["spans"][0]["text"] for row in page["rows"]] == ["result", "100%"] and page["unordered"]
