"""A PostgreSQL server of the test's own, on a Unix socket."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import psycopg

from tests.support.requirements import program


class Postgres:
    def __init__(self):
        # It refuses to run as root, and its account could not reach into pytest's folders.
        self._account = (
            {"user": "postgres", "group": "postgres", "extra_groups": []} if not os.geteuid() else {}
        )
        initdb, self._numbers = program("initdb"), count()
        self._folder = tempfile.mkdtemp(prefix="dibs-test-")
        if self._account:
            shutil.chown(self._folder, "postgres", "postgres")
        self._run(initdb, "-D", "data", "-U", "dibs", "-A", "trust", "-E", "UTF8", "--no-sync", "--no-locale")
        self.start()

    def _run(self, *command):
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, **self._account)

    def start(self):
        options = f"-c listen_addresses= -k {self._folder}"
        self._run(program("pg_ctl"), "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def crash(self):
        self._run(program("pg_ctl"), "stop", "-w", "-D", "data", "-m", "immediate")

    @contextmanager
    def frozen(self):
        """Stops every process of this server with SIGSTOP, until the block ends."""
        main = psutil.Process(int(Path(self._folder, "data", "postmaster.pid").read_text().split()[0]))
        main.suspend()
        processes = [main, *main.children()]
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def url(self, database):
        return f"postgresql://dibs:hunter2@/{database}?host={self._folder}"

    def new_database(self):
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)
