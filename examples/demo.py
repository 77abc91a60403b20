"""Packs the Python standard library with dibs, in a home that is thrown away afterwards."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

DIBS = Path(sys.executable).with_name("dibs")


def dibs(*arguments: str, capture: bool = False) -> str:
    print(f"\n$ dibs {shlex.join(arguments)}", flush=True)
    output = subprocess.run(
        [DIBS, *arguments], check=True, stdout=subprocess.PIPE if capture else None, text=True
    )
    print(output.stdout or "", end="", flush=True)
    return output.stdout


def main() -> None:
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(
        path for path in library.rglob("*.py") if "site-packages" not in path.parts and path.is_file()
    )
    job_file = Path(__file__).with_name("pack.toml").read_text()
    with tempfile.TemporaryDirectory(prefix="dibs-demo-") as folder:
        os.chdir(folder)
        os.environ["DIBS_HOME"] = f"{folder}/home"
        Path("pack.toml").write_text(job_file)
        Path("files.txt").write_text("".join(f"{path}\n" for path in files))
        print(f"Compressing and checksumming the {len(files):,} files of Python's standard library.")
        try:
            pack, report = dibs("submit", "--file", "pack.toml", capture=True).split()
            dibs("ls")
            dibs("why", report)
            dibs("wait", pack, report)
            dibs("ls", "--all")
            dibs("logs", report)
        finally:
            dibs("server", "stop", "--cancel-jobs")


if __name__ == "__main__":
    main()
