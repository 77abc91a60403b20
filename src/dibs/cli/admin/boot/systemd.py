"""Installs a service as a systemd user unit."""

import glob
import os
import re

from dibs.cli.admin.boot import script, waiting
from dibs.cli.admin.boot.service import RESTART_S, Service, must, run, sync_folder, unlink
from dibs.cli.render import output
from dibs.system import daemon
from dibs.system.home import account_name, read_saved, save

_SYSTEMCTL = ("systemctl", "--user")
_WANTS = "default.target.wants"
_KEEP_JOBS_RUNNING = """\
# Keepers, and the jobs that they hold, must outlive the process that started them.
KillMode=process
OOMPolicy=continue
"""
_UNIT = """\
[Unit]
Description=dibs {what}
# Other machines may share the folder that holds this unit.
{conditions}
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh {script}
Restart=on-failure
RestartSec={restart_s}
RestartPreventExitStatus={final_statuses}
{keep_jobs_running}
[Install]
WantedBy=default.target
"""
_UNINSTALLED_UNIT = """\
[Unit]
Description=dibs {what}, uninstalled
RefuseManualStart=yes

[Service]
ExecStart=/bin/sh -c :
{keep_jobs_running}"""


def is_available() -> bool:
    return run(*_SYSTEMCTL, "show-environment").returncode == 0


def is_installed(service: Service) -> bool:
    return os.path.exists(f"{_folder()}/{_unit_name(service)}")


def _unit_name(service: Service) -> str:
    return f"{service.name}.service"


def _folder() -> str:
    return f"{os.environ.get('XDG_CONFIG_HOME') or os.path.expanduser('~/.config')}/systemd/user"


def _runtime_folder() -> str:
    """Returns the folder of runtime units, which last until the user's systemd stops.

    A unit of the same name in `_folder()` takes precedence.
    """
    return f"{os.environ.get('XDG_RUNTIME_DIR') or f'/run/user/{os.getuid()}'}/systemd/user"


def _quoted(word: str) -> str:
    """Quotes a word for `ExecStart=`, which takes any byte as an escape but expands % and $ even in
    quotes.
    """
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\x%02x" % found[0][0], os.fsencode(word)).decode()
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'


def _conditions(host: str) -> str:
    """Returns the unit's lines that restrict it to one machine.

    They use the host name, because machines made from one image share a machine id. The short name matches
    too, because the name may still lack its domain early in a boot.
    """
    lines = []
    for name in dict.fromkeys((host, host.partition(".")[0])):
        pattern = glob.escape(name).replace("%", "%%")
        if re.fullmatch("[0-9a-fA-F-]{32,36}", name):  # systemd would mistake such a name for a machine id.
            pattern = f"[{name[0]}]{name[1:]}"
        lines.append(f"ConditionHost=|{pattern}")
    return "\n".join(lines)


def unit(service: Service, host: str) -> str:
    return _UNIT.format(
        what=service.what,
        conditions=_conditions(host),
        script=_quoted(service.script),
        restart_s=RESTART_S,
        final_statuses=" ".join(map(str, service.final_statuses)),
        keep_jobs_running=_KEEP_JOBS_RUNNING,
    )


def install(service: Service, kept: dict[str, str]) -> None:
    name, host = _unit_name(service), os.uname().nodename
    before = os.fsdecode(read_saved(path := f"{_folder()}/{name}") or b"")
    script.write(service, kept)
    os.makedirs(_folder(), exist_ok=True)
    save(path, os.fsencode(unit(service, host)))
    unlink(f"{_runtime_folder()}/{name}")
    must(*_SYSTEMCTL, "daemon-reload")
    must(*_SYSTEMCTL, "enable", name)
    sync_folder(f"{_folder()}/{_WANTS}")
    sync_folder(_folder())
    output.note(f"Installed the systemd user unit {name}, which starts only on {host}")
    if (other := re.search(r"^ConditionHost=\|(.*)", before, re.MULTILINE)) and _conditions(
        host
    ) not in before:
        output.note(f"note: it no longer starts on {other[1]}; give each machine a DIBS_HOME of its own")
    account = account_name()
    lingers = run("loginctl", "show-user", account, "--property=Linger").stdout.strip() == "Linger=yes"
    if not lingers and run("loginctl", "enable-linger").returncode:
        output.note(f"note: to start it before you log in, root must run: loginctl enable-linger {account}")


def _main_pid(service: Service) -> int | None:
    shown = run(*_SYSTEMCTL, "show", "--property=MainPID", _unit_name(service)).stdout
    return int(found[1]) if (found := re.match(r"MainPID=([1-9]\d*)", shown)) else None


def start(service: Service) -> None:
    log = waiting.Log(service.log)
    # Unlike `start`, this also ends the pause of a unit that has been failing.
    must(*_SYSTEMCTL, "restart", _unit_name(service))
    waiting.for_process(service, _main_pid(service), log)


def uninstall(service: Service) -> bool:
    """Removes the unit. This works without a running systemd, which a shell under `su` cannot reach."""
    name = _unit_name(service)
    if not os.path.exists(path := f"{_folder()}/{name}"):
        return False
    if (pid := _main_pid(service)) and pid == daemon.holder(service.lock):
        # A running unit whose file has gone gets systemd's defaults, which would kill its jobs when it stops.
        os.makedirs(_runtime_folder(), exist_ok=True)
        text = _UNINSTALLED_UNIT.format(what=service.what, keep_jobs_running=_KEEP_JOBS_RUNNING)
        save(f"{_runtime_folder()}/{name}", text.encode())
    else:
        run(*_SYSTEMCTL, "stop", name)  # The unit may be waiting to restart.
        run(*_SYSTEMCTL, "reset-failed", name)
    unlink(f"{_folder()}/{_WANTS}/{name}")
    unlink(path)
    run(*_SYSTEMCTL, "daemon-reload")
    return True
