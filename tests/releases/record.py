"""Makes a home with a little of everything, and what dibs says of it: `python -m tests.releases.record N`.

Run it once for each new format N of the store. The archive holds the names of the host and the account,
and the paths of the Python that ran it. Its key and token are of no use anywhere else.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.fleet import Fleet

WORKER = ("--cpu", "2", "--mem", "1GiB", "--disk", "1GiB", "--gpu-ids", "0", "--shared", "--no-isolation")
CACHED = (
    "--cache",
    "--input",
    "in.txt",
    "--output",
    "out.txt",
    "--shell",
    "tr a-z A-Z < in.txt | tee out.txt",
)
_KEPT = ("dibs.db", "config.toml", "server.json", "last-start.json", "logs", "files")
_LISTS = (("book", "ls", "--all"), ("lease", "ls", "--all"), ("quota", "ls"), ("group", "ls"))


def fill(fleet, site, ada):
    Path("in.txt").write_text("café\n")
    Path("rows.csv").write_text("sample,reads\na,1\nb,2\n")
    Path("job.sh").write_text("#!/bin/sh\n#SBATCH -J batch -n 2 -o /dev/null\nsrun true\n")
    ada.dibs("run", *CACHED)
    ada.dibs("run", *CACHED)
    ada.dibs("run", "--retries", "1", "--shell", "echo oh >&2; exit 3", status=3)
    ada.dibs("wait", ada.submit("--each-row", "rows.csv", "--key", "once", "--cwd", "/", "echo", "{sample}"))
    ada.dibs("cancel", ada.submit("--hold", "--gpu", "0.5", "--require", "rack=b", "true"))
    batch = ada.submit("--hold", "--sbatch", "job.sh", "--cwd", "/")
    held = ada.submit("--hold", "--name", "held", "--cwd", "/", "--env", "WORD=kept", "printenv", "WORD")
    ada.submit(
        "--name", "next", "--after", held, "--array", "1-3", "--cwd", "/", "--time", "1m", "echo", "{}"
    )
    ada.submit("--hold", "--cron", "0 9 * * mon", "--after-any", batch, "true")
    with ada.client.lease(cpu=1) as lease, lease.executor() as pool:
        assert pool.submit(abs, -1).result() == 1
    ada.dibs("book", "add", "--gpu", "1", "--at", "2099-01-01T09:00Z", "--for", "4h", "--name", "later")
    site.dibs("quota", "set", "ada", "--gpu", "1")
    site.dibs("quota", "set", "--default", "--cpu", "2", "--max-time", "2d")
    site.dibs("group", "set", "vision", "--members", "ada", "--weight", "2", "--guarantee", "cpu=1")
    site.dibs("cancel", ada.submit("--hold", "--group", "vision", "true"), "--reason", "not needed")
    later = ("--at", "2099-01-01T09:00Z", "--requeue-on", "timeout", "--mem", "64MiB", "--mem-up-to", "1GiB")
    ada.submit(
        *later, "--grid", "lr=1e-3,1e-4", "--name", "lr-{lr}", "--log-file", "/dev/null", "echo", "{lr}"
    )
    array = ada.submit("--hold", "--sbatch", "job.sh", "--array", "2,5", "--cwd", "/")
    ada.submit("--after-failure", f"{array}.5", "--deadline", "2099-01-01T09:00Z", "--notify", "none", "true")
    ada.dibs("run", "--cwd", "/", "sleep", "8")  # That is long enough to leave a history of use.
    far = fleet.server("--name", "far", name="far")
    far.dibs("peer", "add", "lab", "--join", fleet.token("peer", "far"))
    far.dibs("book", "add", "--site", "lab", "--cpu", "1", "--at", "2099-02-01T09:00Z", "--for", "1h")
    far.dibs("server", "stop")


def answers(site):
    """By the command that gives each."""
    jobs = [("show", job["id"]) for job in site.json("ls", "--all")]
    return {" ".join(command): site.json(*command) for command in (*jobs, *_LISTS)}


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def main(number):
    archive = Path(__file__).resolve().with_name(f"format-{number}.tar.gz")
    os.environ.clear()
    os.environ.update(PATH="/usr/bin:/bin", LANG="C.UTF-8", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        os.chdir(folder)
        fleet = Fleet(folder)
        try:
            site = fleet.home("home")
            site.home.mkdir()
            (site.home / "config.toml").write_text('default_time = "12h"\nlabel = { rack = "b" }\n')
            fleet.server("--name", "lab", *WORKER, site=site, worker=True)
            fill(fleet, site, ada := fleet.person("ada"))
            Path("said.json").write_text(
                json.dumps({"token": ada.env["DIBS_TOKEN"], "answers": answers(site)})
            )
            site.dibs("server", "stop")
        finally:
            fleet.close()
        with tarfile.open(archive, "x:gz") as tar:
            for path in ("said.json", *(f"home/{name}" for name in _KEPT)):
                tar.add(path, filter=anonymous)


if __name__ == "__main__":
    main(int(sys.argv[1]))
