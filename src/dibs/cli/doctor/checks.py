"""Runs the checks of `dibs doctor`. Apart from running a test job, the checks change nothing."""

from collections.abc import Iterator

from dibs.cli.doctor import enforcement, gpus, machine, site
from dibs.cli.doctor.findings import CHECKS, Finding, guarded
from dibs.system import visible_gpus
from dibs.system.home import Home


def examine(home: Home) -> list[Finding]:
    found = dict.fromkeys(guarded("settings", _all(home), f"check who may read {home.path}"))
    return sorted(found, key=lambda finding: CHECKS.index(finding.check))


def _all(home: Home) -> Iterator[Finding]:
    here = machine.LocalSetup(home)
    yield from guarded("settings", here.read_settings(), f"correct {home.config}")
    yield from guarded("settings", here.read_worker(), "run dibs worker start --join TOKEN")
    yield from guarded("disk", machine.disk(here), "mount it, or set DIBS_HOME to another folder")
    if here.hosts_server:
        remedy = "check that PostgreSQL is running, and the URL of --store"
        remedy = remedy if here.settings and here.settings.store else f"check who may read {home.store}"
        yield from guarded("store", machine.store(here), remedy)
        yield from guarded("sockets", machine.sockets(here), f"see {home.server_log}")
        yield from guarded("nats", machine.nats(here), "install nats-server")
    if here.worker:
        yield from gpus.check(here.worker.size, here.worker.visible_devices)
    if here.hosts_server and here.settings and not here.settings.no_worker:
        last = here.last_start
        visible = last.visible_devices if last else visible_gpus.listed()
        yield from gpus.check(here.settings.worker.size, visible)
    yield from gpus.pausing_here(here)
    yield from enforcement.on_this_machine(here)
    yield from site.check(here)
