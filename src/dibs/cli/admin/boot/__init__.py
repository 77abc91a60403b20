"""Starts a server, worker or user agent at boot, with a systemd user unit or else with cron.

Both run the same private script, which sets the variables that `install` saved and starts the process.
"""

from dibs.cli.admin.boot import cron, script, systemd, waiting
from dibs.cli.admin.boot.service import Service, sync_folder
from dibs.cli.render import output
from dibs.system import daemon
from dibs.system.home import Home


def install(module: str, home: Home) -> None:
    """Installs a service, starts it unless it is running, and returns once it is up."""
    service = Service(module, home)
    manager, other = (systemd, cron) if systemd.is_available() else (cron, systemd)
    kept, kept_before = script.variables(), script.kept_names(service)
    manager.install(service, kept)
    other.uninstall(service)
    sync_folder(home.path)
    output.note(f"Kept for every start: {', '.join(kept)}")
    if dropped := sorted(set(kept_before) - set(kept)):
        output.note(f"note: no longer kept, as this shell does not have them: {', '.join(dropped)}")
    if daemon.holder(service.lock):
        waiting.for_holder(service)
        output.note(f"The {service.what} is already running, and keeps the settings it started with")
    else:
        manager.start(service)
        output.note(f"The {service.what} has started")


def uninstall(module: str, home: Home) -> bool:
    """Uninstalls a service, and returns whether it was installed. A running process keeps running."""
    service = Service(module, home)
    return any([script.remove(service), systemd.uninstall(service), cron.uninstall(service)])
