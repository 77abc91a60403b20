import shutil

import psutil
import pytest

from tests.support.live_site import LiveSite, until
from tests.support.tiers import soak_only


@pytest.mark.parametrize("where", ["one page of history", *soak_only("header", "every other page")])
def test_a_damaged_store_is_left_untouched_and_a_backup_restores(site, tmp_path, where):
    site.client.submit(["true"], array="1-300").wait()
    held = site.submit("--hold", "echo", "kept")
    site.dibs("backup", "backup.db")
    site.dibs("server", "stop")
    store = site.home / "dibs.db"
    content = bytearray(store.read_bytes())
    pages = range(0, len(content), 4096)
    for page in {"header": pages[:1], "every other page": pages[1::2], "one page of history": pages[-2:-1]}[
        where
    ]:
        content[page : page + 4096] = b"\xa5" * 4096
    store.write_bytes(content)
    refused = site.dibs("server", "start", status=3)
    assert "damaged" in refused.stderr and "backup" in refused.stderr and store.read_bytes() == content

    restored = LiveSite(tmp_path / "restored")
    restored.home.mkdir()
    shutil.copy("backup.db", restored.home / "dibs.db")
    try:
        assert restored.client.job(held).unhold().wait(30).logs() == "kept\n"
    finally:
        restored.close()


@pytest.mark.soak
def test_a_reader_of_logs_that_stalls_holds_up_nothing(site):
    server = psutil.Process(site.server_pid)
    before = server.memory_info().rss
    job = site.sh("head -c 300M /dev/zero")
    reader = site.spawn("logs", "-f", job.id)
    assert reader.stdout.read(1) == b"\0" and job.wait(60).state == "succeeded"
    assert site.client.submit(["true"], array="1-50").wait(30).state == "succeeded"
    assert server.memory_info().rss - before < 50e6
    site.dibs("server", "stop")
    until(lambda: not site.processes("server"))
