"""The `dibs worker` commands, which join a machine to a site and manage the workers."""

from __future__ import annotations

import os
import signal
from typing import TYPE_CHECKING, Any

import click

import dibs
from dibs.cli.admin.start.flags import foreground_option, with_tables, worker_options, yes_option
from dibs.cli.common import (
    connect,
    json_option,
    reason_option,
    together,
)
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
        "--join",
        metavar="TOKEN",
        help="The site's token for workers, which `dibs server start --fleet` prints. Give - to read "
        "it from standard input.",
    ),
    click.option("--name", metavar="NAME", help="The name of the worker.  [default: the machine's name]"),
    worker_options,
)


@click.group()
def worker() -> None:
    """Join a machine to a site, and manage the workers.

    \b
    Example:
      dibs worker ls
    """


@worker.command("ls")
@json_option
def list_workers(as_json: bool) -> None:
    """List the workers, with their free and total capacity.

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
    trouble = one.get("gpu_pause_trouble")
    pauses = "pauses GPU jobs" if one.get("pauses_gpus") else trouble and f"cannot pause GPU jobs: {trouble}"
    return "; ".join(filter(None, (one["status"], only, until, other, *_enforcement(one), pauses)))


def _enforcement(one: WorkerJson) -> list[str]:
    enforced = [f"enforces {', '.join(one['enforces'])}"] if one.get("enforces") else []
    left_out = phrases.by_reason(one.get("not_enforced", {}))
    return enforced + [f"not {names}: {why}" for why, names in left_out.items()]


@worker.command()
@_start_options
@foreground_option
@yes_option
def start(foreground: bool, yes: bool, **flags: Any) -> None:
    """Start a worker on this machine, and join a site.

    The command returns once the worker has joined. A worker needs only outbound connections.

    The credential and the flags are saved, so a later start needs neither. Any flag besides --join and
    --name replaces all those of the last start. A worker that still runs an older version of dibs is
    restarted, and its jobs keep running.

    \b
    Examples:
      dibs worker start --join dibs1_... --label rack=b
      dibs worker start
    """
    from dibs.cli.admin.start import worker_join

    home, name = worker_join.prepare(Home(), with_tables(flags), yes)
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
@click.option(
    "--cancel-jobs",
    is_flag=True,
    help="Cancel the worker's jobs first, and wait until their processes have ended.",
)
def stop(cancel_jobs: bool) -> None:
    """Stop this machine's worker.

    Its jobs keep running, but count as lost unless the worker is back within the server's
    --worker-timeout.

    \b
    Example:
      dibs worker stop --cancel-jobs
    """
    from dibs.cli.admin.start import worker_join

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
@yes_option
def install(yes: bool, **flags: Any) -> None:
    """Start this machine's worker at every boot.

    This installs a systemd user unit or, without systemd, a crontab line, and also starts the worker.
    After `dibs worker attach`, it does the same for your user agent.

    Every start gets this shell's PATH, and its variables for proxies, GPUs, containers and the like.

    \b
    Example:
      dibs worker install --join dibs1_...
    """
    from dibs.cli.admin import boot
    from dibs.cli.admin.start import worker_attach, worker_join

    user_agents, flags = worker_attach.homes(Home()), with_tables(flags)
    if flags or not user_agents or os.path.exists(Home(Home().joined).setup):
        boot.install("dibs.worker", worker_join.prepare(Home(), flags, yes)[0])
    for home in user_agents:
        boot.install(worker_attach.MODULE, home)


@worker.command()
def uninstall() -> None:
    """Undo `install`, so that the worker does not start at boot.

    A worker that is running keeps running.

    \b
    Example:
      dibs worker uninstall
    """
    from dibs.cli.admin import boot
    from dibs.cli.admin.start import worker_attach

    removed = [boot.uninstall(worker_attach.MODULE, home) for home in worker_attach.homes(Home())]
    if not (boot.uninstall("dibs.worker", Home(Home().joined)) or any(removed)):
        output.note("Nothing was installed")


@worker.command()
def attach() -> None:
    """Run your jobs on this machine under your own account.

    Use this where the worker runs under someone else's account. It starts a user agent, a small process of
    yours through which the worker starts your jobs.

    \b
    Example:
      dibs login dibs1_... && dibs worker attach
    """
    from dibs.cli.admin.start import worker_attach

    worker_attach.attach(connect(may_start=False, adopt=True))


@worker.command()
def detach() -> None:
    """Undo `dibs worker attach` on this machine.

    No more of your jobs start here under your own account. Running jobs keep running.

    \b
    Example:
      dibs worker detach
    """
    from dibs.cli.admin.start import worker_attach

    worker_attach.detach(Home())


@worker.command()
@_name_argument
@reason_option("Every user")
def drain(name: str, reason: str | None) -> None:
    """Give a worker no new work. For admins.

    A drained worker takes no new jobs, leases or bookings. It keeps those that it already has. Once they
    have ended it can be stopped, and is then not reported as a failure.

    \b
    Example:
      dibs worker drain atlas --reason "a new disk"
    """
    if running := connect().call(requests.drain_worker(name, reason))["running"]:
        output.note(f"note: {name} is still running {plural(running, 'task')}")


@worker.command()
@_name_argument
def undrain(name: str) -> None:
    """Let a drained worker take work again. For admins.

    \b
    Example:
      dibs worker undrain atlas
    """
    connect().call(requests.undrain_worker(name))


@worker.command()
@_name_argument
@click.option(
    "--force",
    is_flag=True,
    help="Remove the worker even while it runs jobs. Those jobs go back to the queue.",
)
def remove(name: str, force: bool) -> None:
    """Remove a worker from the site. For admins.

    The worker's credential is revoked, and its bookings move to other workers where they can.

    \b
    Example:
      dibs worker remove atlas
    """
    if requeued := connect().call(requests.remove_worker(name, force))["count"]:
        output.note(f"note: {plural(requeued, 'task')} went back to the queue")
