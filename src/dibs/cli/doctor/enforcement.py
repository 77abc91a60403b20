"""Reports what each worker enforces, and recommends `--enforce` for those that lack it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

from dibs.cli.doctor.findings import Finding, ok, warning
from dibs.cli.doctor.machine import LocalSetup
from dibs.cli.render import phrases
from dibs.client.http.answers import WorkerJson
from dibs.model.text.escaping import plural
from dibs.system import daemon
from dibs.system.home import read_saved

_MOST_NAMED = 5
_REMEDY = "once that is corrected, restart the worker; until then its jobs run without this"


def on_site(workers: list[WorkerJson]) -> Iterator[Finding]:
    """Checks the workers that are online. A borrowed worker is left out, since its provider confines it."""
    counting = []
    for worker in (one for one in workers if one["online"] and not one["allocation"]):
        if worker.get("enforces"):
            yield from _describe(worker["name"], worker["enforces"], worker["not_enforced"])
        else:
            counting.append(worker["name"])
    if counting:
        yield _recommend(
            ", ".join(counting) if len(counting) <= _MOST_NAMED else plural(len(counting), "worker")
        )


def on_this_machine(here: LocalSetup) -> Iterator[Finding]:
    """Checks what the site cannot be asked about: a worker that has joined, and a server that is stopped."""
    if here.worker and not here.worker.enforce:
        yield _recommend(here.worker.name)
    elif here.worker and daemon.holder(here.joined.worker_lock):
        with suppress(ValueError):  # The worker is still starting.
            found = json.loads(read_saved(here.joined.enforcement) or b"")
            enforced = [name for name in found if not found[name]]
            yield from _describe(
                here.worker.name, enforced, {name: why for name, why in found.items() if why}
            )
    settings, stopped = here.settings, not daemon.holder(here.home.server_lock)
    if settings and stopped and not (settings.no_worker or settings.worker.enforce):
        yield _recommend("this machine")


def _describe(worker: str, enforced: list[str], not_enforced: Mapping[str, str]) -> Iterator[Finding]:
    yield ok("enforce", f"the worker {worker} enforces {', '.join(enforced)}")
    for why, names in phrases.by_reason(not_enforced).items():
        yield warning("enforce", f"the worker {worker} does not enforce {names}: {why}", _REMEDY)


def _recommend(where: str) -> Finding:
    advice = "on a machine that people share, start the server or worker with --enforce"
    return ok("enforce", f"jobs on {where} can use CPUs and GPUs that they were not granted; {advice}")
