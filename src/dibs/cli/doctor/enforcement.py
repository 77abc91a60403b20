"""Reports what each worker enforces, and recommends `--enforce` for those that lack it."""

from collections.abc import Iterator

from dibs.cli.doctor.findings import Finding, ok, warning
from dibs.cli.render import phrases
from dibs.client.http.answers import WorkerJson
from dibs.model.text.escaping import plural

_MOST_NAMED = 5
_REMEDY = "once that is corrected, restart the worker; until then its jobs run without this"


def check(workers: list[WorkerJson]) -> Iterator[Finding]:
    """A borrowed worker is left out, since its provider confines it."""
    counting = []
    for worker in (one for one in workers if one["online"] and not one["allocation"]):
        name = worker["name"]
        if enforced := worker.get("enforces"):
            yield ok("enforce", f"the worker {name} enforces {', '.join(enforced)}")
        else:
            counting.append(name)
        for why, names in phrases.not_enforced(worker).items():
            yield warning("enforce", f"the worker {name} does not enforce {names}: {why}", _REMEDY)
    if counting:
        who = ", ".join(counting) if len(counting) <= _MOST_NAMED else plural(len(counting), "worker")
        advice = "on a machine that people share, start the server or worker with --enforce"
        yield ok("enforce", f"jobs on {who} can use CPUs and GPUs that they were not granted; {advice}")
