"""Checks the settings of a server's or worker's next start, and warns of what that start would lose."""

import os
from contextlib import suppress

from dibs.cli.render import output
from dibs.client.http import autostart
from dibs.config import keys, load
from dibs.config.keys import Table
from dibs.config.load import LastStart
from dibs.config.settings import Settings, WorkerSettings
from dibs.model.errors import InvalidError
from dibs.server.process import preflight
from dibs.system.home import Home


def last_start(home: Home) -> LastStart:
    """Returns what the server last started with. A damaged file counts as none, as a start replaces it."""
    with suppress(InvalidError):
        return load.last_start(home) or LastStart()
    return LastStart()


def _settings_of(home: Home, start: LastStart) -> Settings:
    """Returns the settings that a start had. dibs 0.1.0 saved only its flags, so the file stands in."""
    with suppress(InvalidError):
        config = load.read_config(home.config) if start.config is None else start.config
        return load.from_config(config, start.flags)
    return Settings()


def check_file(home: Home, config: Table, path: str = "", only_key: str | None = None) -> list[str]:
    """Checks the keys of a file with the server's flags, and returns what a restart with them would lose.

    With `only_key`, the machine is examined only if that key needs a restart.
    """
    last = last_start(home)
    new = load.from_config(config, last.flags, path)
    running = _settings_of(home, last) if autostart.is_serving(home) else None
    if only_key is not None and not keys.needs_restart(only_key):
        if only_key in ("selector", "kinds"):
            preflight.check_selectors(new, running)
        return []
    if not (running and running.worker == new.worker):
        check_sandbox(home, new)
    preflight.check(home, new, running)
    return server_losses(home, new, last.visible_devices)


def check_sandbox(home: Home, settings: Settings) -> None:
    if settings.worker.shared and settings.worker.isolation:
        from dibs.worker.keeper import sandbox

        sandbox.prepare(home)


def server_losses(home: Home, new: Settings, visible_devices: str | None) -> list[str]:
    """Describes what the site would lose if its server started with `new` in place of its last settings."""
    if not os.path.exists(home.flags):
        return []
    last = last_start(home)
    old = _settings_of(home, last)
    losses = load.site_losses(old, new)
    if new.no_worker and not old.no_worker:
        losses.append("stops the built-in worker, so this machine runs no jobs")
    elif not old.no_worker:
        losses += gpu_losses(old.worker, last.visible_devices, new.worker, visible_devices)
    return losses


def gpu_losses(
    old: WorkerSettings, old_visible: str | None, new: WorkerSettings, new_visible: str | None
) -> list[str]:
    """Describes the GPUs that a worker would stop offering. The `visible` are its CUDA_VISIBLE_DEVICES."""
    if (old.size.gpu_ids, old_visible) == (new.size.gpu_ids, new_visible):
        return []
    from dibs.worker.machine.gpus.inventory import Gpus

    before, after = Gpus(old.size, old_visible), Gpus(new.size, new_visible)
    # One GPU may be named by its index at one start, and by its UUID at the next.
    kept = {after.uuids.get(one.id, one.id) for one in after.devices}
    if not (lost := [one.id for one in before.devices if before.uuids.get(one.id, one.id) not in kept]):
        return []
    cause = ""
    if new.size.gpu_ids is None and old.size.gpu_ids is not None:
        cause = f", since it lacks --gpu-ids {','.join(old.size.gpu_ids)}"
    elif new.size.gpu_ids is None:
        cause = f", since CUDA_VISIBLE_DEVICES is {new_visible!r} in this shell"
    return [f"drops the worker's GPU{'s' * (len(lost) > 1)} {','.join(lost)}{cause}"]


def warn(losses: list[str]) -> None:
    for loss in losses:
        output.note(f"warning: a start with these settings {loss}")


def confirm(losses: list[str], yes: bool, hint: str | None = None) -> None:
    """Warns of what a start is about to lose. On a terminal, the start goes on only if the user agrees."""
    import click

    for loss in losses:
        output.note(f"warning: this start {loss}")
    if losses and hint:
        output.note(f"hint: {hint}")
    if losses and not yes and os.isatty(0) and os.isatty(2) and not click.confirm("Go on?", err=True):
        output.note("Nothing was changed")
        raise click.exceptions.Exit(1)
