"""Installs a service as an `@reboot` line in the crontab, for an account that has no systemd.

A crontab belongs to one machine, so the line needs no check of the host name.
"""

import os
import shlex
import shutil
import signal

from dibs.cli.admin.boot import script
from dibs.cli.admin.boot.service import RESTART_S, Service, must, run, unlink
from dibs.cli.render import output
from dibs.model.errors import DibsError, InvalidError
from dibs.system import daemon
from dibs.system.home import save

_STOPPED = (0, *(128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)))
"""The exit statuses that systemd treats as a deliberate stop. The restart loop does the same."""
_LOOP = """\
# Written by dibs. It starts the {what} again after each failure, until that is uninstalled.
cd /
exec > /dev/null 2>&1
while [ -e {script} ]; do
    /bin/sh {script}
    case $? in {final_statuses}) exit ;; esac
    sleep {restart_s}
done
"""


def _loop_path(service: Service) -> str:
    return f"{service.home.path}/{service.name}.sh"


def install(service: Service, kept: dict[str, str]) -> None:
    if "\n" in service.home.path:
        raise InvalidError("a line break in DIBS_HOME cannot go into a crontab", "choose another folder")
    others, _ = _other_lines(service)
    script.write(service, kept)
    loop = _LOOP.format(
        what=service.what,
        script=shlex.quote(service.script),
        final_statuses="|".join(map(str, sorted([*_STOPPED, *service.final_statuses]))),
        restart_s=RESTART_S,
    )
    save(_loop_path(service), os.fsencode(loop))
    entry = f"@reboot /bin/sh {shlex.quote(_loop_path(service))} # {service.name}"
    _write([*others, entry.replace("%", "\\%")])
    output.note("Installed an @reboot line in your crontab, as there is no systemd for your account")


def start(service: Service) -> None:
    daemon.start(daemon.argv(service.module, service.home, daemon.BACKGROUND), service.log)


def uninstall(service: Service) -> bool:
    if not os.path.exists(_loop_path(service)):
        return False
    if shutil.which("crontab"):
        others, listed = _other_lines(service)
        if listed:
            _write(others)
    return unlink(_loop_path(service))


def _write(lines: list[str]) -> None:
    must("crontab", "-", text="".join(f"{line}\n" for line in lines))


def _other_lines(service: Service) -> tuple[list[str], bool]:
    """Returns the crontab's lines without the service's entry, and whether the entry was there."""
    listed = run("crontab", "-l")
    if listed.returncode == 127:
        raise DibsError(
            "there is neither systemd for your account nor cron",
            "start it with --foreground from your own init",
        )
    if listed.returncode and "no crontab" not in listed.stderr and "No such file" not in listed.stderr:
        raise DibsError(f"cannot read your crontab: {listed.stderr.strip()}")
    lines = listed.stdout.removesuffix("\n").split("\n") if listed.stdout else []
    others = [line for line in lines if not line.endswith(f"# {service.name}")]
    return others, others != lines
