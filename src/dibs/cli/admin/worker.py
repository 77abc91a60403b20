"""`dibs worker`."""

from __future__ import annotations

import os
import signal
from typing import TYPE_CHECKING, Any

import click

import dibs
from dibs.cli.common import connect, foreground_option, json_option, setup_options, together, with_tables
from dibs.cli.render import output, phrases
from dibs.client.http import requests, upgrade
from dibs.model.errors import BusyError
from dibs.model.text.escaping import plural
from dibs.system import daemon
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.http.answers import WorkerJson

_name_argument = click.argument("name")
_start_options = together(
    click.option(
        "--join", metavar="TOKEN", help="The site's token for workers. - reads it from standard input."
    ),
    click.option("--name", metavar="NAME", help="What to call it.  [default: the machine's]"),
    setup_options,
)


@click.group()
def worker() -> None:
    """Join a machine to a site, and look after the workers.

    \b
    Example:
      dibs worker ls
    """


@worker.command("ls")
@json_option
def list_workers(as_json: bool) -> None:
    """List the workers, with what each has free of its total.

    \b
    Example:
      dibs worker ls --json
    """
    workers = connect().call(requests.workers())
    if as_json:
        output.as_json(workers)
        return
    names = list(dict.fromkeys(name for one in workers for name, total in one["total"].items() if total))
    output.table(
        ("NAME", "STATE", "RUNNING", *(f"FREE {name.upper()}" for name in names), "LABELS", "NOTE"),
        (
            (w["name"], w["state"], w["running"], *(_free(w, name) for name in names), _labels(w), _note(w))
            for w in workers
        ),
    )


def _free(one: WorkerJson, name: str) -> str | None:
    if not one["total"].get(name):
        return None
    return f"{phrases.amount(name, one['free'][name])}/{phrases.amount(name, one['total'][name])}"


def _labels(one: WorkerJson) -> str:
    return ",".join(f"{key}={value}" for key, value in one["labels"].items() if key not in ("name", "os"))


def _note(one: WorkerJson) -> str:
    only = f"only for {', '.join(one['users'])}" if one["door"] and one["users"] else None
    lent = one["allocation"]
    until = lent and lent["ends_at"] and f"borrowed until {phrases.local_time(lent['ends_at'])}"
    other = None if one.get("version") in (None, dibs.__version__) else f"runs dibs {one['version']}"
    return "; ".join(filter(None, (one["status"], only, until, other)))


@worker.command()
@_start_options
@foreground_option
def start(foreground: bool, **flags: Any) -> None:
    """Join this machine to a site, and return once it serves. It needs only outbound connections.

    The credential and the flags are remembered, so a later start needs neither. A worker that still runs an
    older dibs is restarted, and its jobs go on.

    \b
    Examples:
      dibs worker start --join dibs1_... --label rack=b
      dibs worker start
    """
    from dibs.cli.admin import worker_join

    home, name = worker_join.prepare(Home(), with_tables(flags))
    if daemon.holder(home.worker_lock):
        if foreground:
            raise BusyError(f"the worker {name} is already running")
        if upgrade.older_version(home.worker_lock):
            upgrade.restart("worker", home, home.worker_lock, home.worker_log)
        else:
            output.note(f"The worker {name} was already running")
    elif foreground:
        argv = daemon.argv("dibs.worker", home, daemon.FOREGROUND)
        os.execve(argv[0], argv, daemon.clean_environment())
    else:
        daemon.start(daemon.argv("dibs.worker", home, daemon.BACKGROUND), home.worker_log)
        output.note(f"The worker {name} has joined")


@worker.command()
@click.option("--cancel-jobs", is_flag=True, help="Cancel its jobs first, and wait until they have gone.")
def stop(cancel_jobs: bool) -> None:
    """Stop this machine's worker. Its jobs go on, and are lost unless it is back within the site's timeout.

    \b
    Example:
      dibs worker stop --cancel-jobs
    """
    from dibs.cli.admin import worker_join

    home = Home(Home().joined)
    if daemon.stop(home.worker_lock, signal.SIGUSR1 if cancel_jobs else signal.SIGTERM):
        if running := worker_join.running(home):
            output.note(
                f"note: {plural(running, 'task')} will go on running; start the worker again to keep them"
            )
    elif cancel_jobs and worker_join.running(home):
        daemon.start(daemon.argv("dibs.worker", home, daemon.CANCELLING), home.worker_log)
        daemon.stop(home.worker_lock, 0)
    else:
        output.note("No worker that has joined a site is running here")


@worker.command()
@_start_options
def install(**flags: Any) -> None:
    """Start the worker, or the attendant of `attach`, at boot: by a systemd user unit, or else by cron.

    It is also started now. Every start gets this shell's PATH, and its variables for proxies, GPUs,
    containers and the like.

    \b
    Example:
      dibs worker install --join dibs1_...
    """
    from dibs.cli.admin import boot, worker_attach, worker_join

    attendants, flags = worker_attach.homes(Home()), with_tables(flags)
    if flags or not attendants or os.path.exists(Home(Home().joined).setup):
        boot.install("dibs.worker", worker_join.prepare(Home(), flags)[0])
    for home in attendants:
        boot.install(worker_attach.MODULE, home)


@worker.command()
def uninstall() -> None:
    """Start the worker at boot no more. If it is running, it goes on.

    \b
    Example:
      dibs worker uninstall
    """
    from dibs.cli.admin import boot, worker_attach

    removed = [boot.uninstall(worker_attach.MODULE, home) for home in worker_attach.homes(Home())]
    if not (boot.uninstall("dibs.worker", Home(Home().joined)) or any(removed)):
        output.note("Nothing was installed")


@worker.command()
def attach() -> None:
    """Run your jobs on this machine under your own account, though its worker runs under another.

    \b
    Example:
      dibs login dibs1_... && dibs worker attach
    """
    from dibs.cli.admin import worker_attach

    worker_attach.attach(connect(may_start=False))


@worker.command()
def detach() -> None:
    """Start no more of your jobs under your own account here. Those that run go on.

    \b
    Example:
      dibs worker detach
    """
    from dibs.cli.admin import worker_attach

    worker_attach.detach(Home())


@worker.command()
@_name_argument
def drain(name: str) -> None:
    """Give a worker no new jobs, leases or bookings. Those that it has go on. For admins.

    \b
    Example:
      dibs worker drain atlas
    """
    if running := connect().call(requests.drain_worker(name))["running"]:
        output.note(f"note: {name} is still running {plural(running, 'task')}")


@worker.command()
@_name_argument
def undrain(name: str) -> None:
    """Give a drained worker work again. For admins.

    \b
    Example:
      dibs worker undrain atlas
    """
    connect().call(requests.undrain_worker(name))


@worker.command()
@_name_argument
@click.option("--force", is_flag=True, help="Even while it runs jobs. They go back to the queue.")
def remove(name: str, force: bool) -> None:
    """Forget a worker and revoke its credential. Its bookings are moved where they can be. For admins.

    \b
    Example:
      dibs worker remove atlas
    """
    if requeued := connect().call(requests.remove_worker(name, force))["count"]:
        output.note(f"note: {plural(requeued, 'task')} went back to the queue")
