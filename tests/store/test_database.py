import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from dibs.model.errors import StoreError
from dibs.store.db.connect import open_database


def pragma(connection, name):
    return connection.execute(f"PRAGMA {name}").fetchone()[0]


def test_commits_are_synchronous(tmp_path):
    with closing(open_database(str(tmp_path / "db"))) as connection:
        assert (pragma(connection, "journal_mode"), pragma(connection, "synchronous")) == ("wal", 2)


@pytest.mark.parametrize("kind", ["damaged", "not a store of dibs"])
def test_a_file_that_is_not_a_sound_store_is_refused_untouched(tmp_path, kind):
    if kind == "damaged":
        Path("db").write_bytes(b"garbage" * 1000)
    else:
        with closing(sqlite3.connect("db")) as other:
            other.execute("CREATE TABLE theirs (a)")
    before = Path("db").read_bytes()
    with pytest.raises(StoreError, match=kind):
        open_database(str(tmp_path / "db"))
    assert Path("db").read_bytes() == before


def test_a_network_file_system_is_refused_with_the_remedy(tmp_path, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4"),
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    with pytest.raises(StoreError, match=r"network file system \(nfs4\).*set DIBS_HOME"):
        open_database(str(tmp_path / "db"))
    assert not Path("db").exists()
