import os
import subprocess
import threading
from contextlib import closing
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from unittest.mock import Mock

import pytest

from dibs import BusyError, DibsError, InvalidError
from dibs.client.files import transfers
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model import file_trees
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.system import tree_io
from dibs.system.home import Home
from dibs.worker.files.cache import Cache
from tests.support.live_site import until
from tests.support.requirements import program


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, own_folder):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(path, text="", mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(mode)


def stored(site, content, folder="files"):
    digest = sha256(content).hexdigest()
    return site.home / folder / digest[:2] / digest


def test_inputs_are_laid_out_alone_with_their_modes_and_cannot_be_altered(shared, tmp_path):
    write("data/run.sh", "echo ran", 0o750)
    write(os.fsdecode(b"data/odd \xff"), "odd", 0o400)
    write("left-out")
    write(tmp_path / "outside/ref.fa", "ref")
    os.symlink("run.sh", "data/link")
    os.mkdir("data/empty")
    inputs = ["data", tmp_path / "outside/ref.fa"]
    script = (
        "find . -mindepth 1 -printf '%y %m %p\\n' | LC_ALL=C sort -k3; data/link; echo exit > data/run.sh"
    )
    for _ in range(2):
        assert shared.sh(script, input=inputs).wait().logs().splitlines()[2:] == [
            *("l 777 ./data/link", "f 400 ./data/odd \ufffd", "f 750 ./data/run.sh", "f 644 ./ref.fa", "ran")
        ]


def test_each_task_gets_its_own_inputs_and_stdin(shared):
    for name in "ab":
        write(f"in/{name}", name)
    job = shared.sh("ls in; cat", each_line=["a", "b"], input="in/{}", stdin="in/{}").wait()
    assert job.logs() == "a\nab\nb"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": "../secret"}, "leads outside"),
        ({"input": "escape"}, "link that leads outside"),
        ({"input": "holder"}, "link that leads outside"),
        ({"input": "missing"}, "no file or folder"),
        ({"input": "pipe"}, "not a file"),
        ({"input": "torn"}, "torn/link is a broken link"),
        ({"output": "../out"}, "leads outside"),
        ({"output": "/etc/passwd"}, "leads outside"),
        ({"output": "{}", "each_line": ["fine", "../out"]}, "task 2"),
        ({"input": "fine", "cwd": "/"}, "private folder"),
    ],
)
def test_a_path_that_cannot_be_taken_is_refused(shared, options, words):
    write("../secret")
    write("fine")
    os.mkdir("holder")
    os.mkfifo("pipe")
    os.mkdir("torn")
    os.symlink("../gone", "torn/link")
    os.symlink("../secret", "escape")
    os.symlink("../../secret", "holder/escape")
    with pytest.raises(InvalidError, match=words):
        shared.sh("true", **options)


@pytest.mark.parametrize(
    "entries",
    [
        [Entry("up", 0o777, target="..")],
        [Entry("here", 0o777, target="."), Entry("up", 0o777, target="here/..")],
        [Entry("there/file", 0o644, "0" * 64)],
    ],
)
def test_no_tree_can_write_or_point_outside_its_folder(entries):
    os.mkdir("folder")
    os.symlink("..", "folder/there")
    with pytest.raises(FileTroubleError, match="leads outside"):
        tree_io.lay_out("folder", entries, lambda entry, file: None)
    assert os.listdir() == ["folder"]
    with pytest.raises(InvalidError):
        file_trees.decode(file_trees.encode([Entry("a/../../b", 0o755)]))


def test_outputs_are_collected_however_it_ends_and_a_failed_folder_is_kept_until_pruned(site):
    write("in")
    assert site.dibs(
        "run", "--input", "in", "--output", "out", "--shell", "mkdir out; echo part > out/a; exit 3", status=3
    )
    assert Path("out/a").read_text() == "part\n"
    kept = Path(site.json("show", "1")["attempts"][0]["folder"])
    assert (kept / "in").exists()
    missing = site.sh("touch one", input="in", output=["one", "two"]).wait()
    assert (missing.reason, missing.info["detail"]) == ("output", "it did not make two")
    assert site.dibs("fetch", missing.id, "--to", "there").stdout == "there/one\n"
    escaping = site.sh("ln -s /etc/passwd out", input="in", output="out").wait()
    assert (
        escaping.reason == "output" and "left no outputs" in site.dibs("fetch", escaping.id, status=1).stderr
    )
    assert not os.path.exists(site.sh("pwd", input="in").wait().logs().strip())
    site.dibs("prune")
    assert not kept.exists() and site.json("queue")["file_store_used"] == 0


def test_a_snapshot_freezes_the_tree_less_what_git_ignores(shared):
    write(".gitignore", "*.big\n")
    write("model.big")
    write("lib/code", "old")
    write("run/own")
    os.symlink("/etc/passwd", "escape")
    for in_repository in (False, True):
        if in_repository:
            subprocess.run([program("git"), "init", "-q"], check=True)
        write("lib/code", "old")
        script = "cd ..; " * in_repository + "cat lib/code; echo; ls -A"
        done = shared.dibs(
            "submit", "--snapshot", "--hold", "--shell", script, cwd="run" if in_repository else "."
        )
        assert "model.big" in done.stderr and "escape" in done.stderr
        write("lib/code", "new")
        assert shared.client.job(done.stdout.strip()).unhold().wait().logs().split() == [
            "old",
            ".gitignore",
            "lib",
            "run",
        ]


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_a_damaged_file_is_never_used(site, size):
    Path("in").write_bytes(content := b"x" * size)

    def damage(folder):
        path = stored(site, content, folder)
        path.chmod(0o600)
        path.write_bytes(b"y" + content[1:])

    def submit(**options):
        return site.sh("head -c1 in; cp in out", input="in", output="out", **options)

    first = submit().wait()
    damage("cache")
    assert submit().wait().logs() == "x"
    held = submit(hold=True)
    damage("cache")
    damage("files")
    assert (held.unhold().wait().reason, held.logs()) == ("prepare", "") and "damaged" in held.info["detail"]
    assert submit().wait().logs() == "x"
    damage("files")
    with pytest.raises(DibsError, match="damaged"):
        first.fetch("there")
    assert not os.listdir("there")


def test_the_store_and_the_cache_keep_their_sizes_and_all_that_live_jobs_need(cold):
    site = cold.start("--file-store-size", "2500kB", "--cache-size", "1500kB")

    def submit(name, **options):
        Path(name).write_bytes(name.encode() * 1_000_000)
        return site.client.submit(["head", "-c1", name], input=name, **options)

    waiting = submit("a", hold=True)
    assert [submit(name).wait().logs() for name in "bcd"] == list("bcd")
    assert site.json("queue")["file_store_used"] < 2_500_000 and not stored(site, b"b" * 1_000_000).exists()
    assert sum(path.stat().st_size for path in (site.home / "cache").glob("??/*")) < 1_500_000
    submit("e", hold=True)
    with pytest.raises(BusyError, match="file store is full"):
        submit("f")
    assert waiting.unhold().wait().logs() == "a"


def test_an_input_is_sent_once_to_a_worker_and_nobody_else_can_use_it(fleet):
    server, worker = fleet.server(), fleet.worker("a", cpu=2)
    Path("in").write_bytes(content := os.urandom(100_000))
    cached = stored(worker, content, "joined/cache")
    assert server.sh("cmp in in", input="in", array="1-4").wait().state == "succeeded"
    inode = cached.stat().st_ino
    server.sh("true", input="in").wait()
    assert cached.stat().st_ino == inode
    other = fleet.https(fleet.token("user", "eve"))
    assert other.get(f"/v1/files/{cached.name}").status_code == 404
    assert other.post("/v1/files/download", json={"digests": [cached.name]}).json() == []
    tree = file_trees.encode([Entry("mine", 0o644, cached.name, len(content))])
    other.put(f"/v1/files/{sha256(tree).hexdigest()}", content=tree).raise_for_status()
    spec = {"command": ["cat", "mine"], "input": ["mine"], "input_tree": sha256(tree).hexdigest()}
    assert other.post("/v1/jobs", json=spec).status_code == 400
    assert other.put(f"/v1/files/{cached.name}", content=b"not that").status_code == 400


def test_small_files_reach_a_cache_in_batches_and_a_damaged_one_is_named(shared, tmp_path):
    contents = [os.urandom(10) for _ in range(100)] + [os.urandom(5 << 20)]
    entries = [
        Entry(f"f{number}", 0o644, sha256(one).hexdigest(), len(one)) for number, one in enumerate(contents)
    ]
    with closing(Connection(Home(str(shared.home)))) as connection:
        transfers.send(connection, {sha256(one).hexdigest(): (len(one), one) for one in contents})
        stored(shared, contents[0]).unlink()
        stored(shared, contents[0]).write_bytes(b"damaged")
        cache = Cache(str(tmp_path / "cache"), 1 << 30, spy := Mock(wraps=connection))
        for _ in range(2):
            cache.fetch_small(entries, stop := threading.Event())
        for entry, content in zip(entries[1:], contents[1:], strict=True):
            cache.copy(entry, copied := BytesIO(), stop)
            assert copied.getvalue() == content
        assert (spy.call.call_count, spy.download.call_count) == (2, 1)
        with pytest.raises(FileTroubleError, match="the stored copy of f0 is damaged"):
            cache.copy(entries[0], BytesIO(), stop)
        with pytest.raises(InvalidError, match="more than 4MiB in all"):
            connection.call(requests.download_files([entries[-1].digest]))


@pytest.mark.soak
def test_a_gang_prepares_on_every_worker(fleet):
    server = fleet.server()
    fleet.worker("a")
    fleet.worker("b")
    write("in", "x")
    job = server.sh(
        "cat in ready > out$RANK; mkdir out; mv out? out",
        nodes=2,
        input="in",
        prepare="echo y > ready",
        output="out",
    )
    assert [Path(path).read_text() for path in job.wait().fetch()] == ["xy\n"] * 2


def test_files_can_be_kept_in_s3(cold, s3):
    cold.env |= s3
    site = cold.start("--file-store", "s3://dibs/site")
    Path("in").write_bytes(content := os.urandom(12_000_000))
    site.dibs("run", "--input", "in", "--output", "out", "--shell", "cat in in > out")
    assert Path("out").read_bytes() == content * 2 and not list((site.home / "files").glob("??/*"))
    site.dibs("prune")
    until(lambda: site.json("queue")["file_store_used"] == 0)
