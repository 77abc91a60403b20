"""Starts a server, worker or attendant at boot: by a systemd user unit, or else by cron."""

import os
import shlex
import subprocess
from contextlib import suppress
from hashlib import sha256

from dibs.cli import output
from dibs.model import daemon
from dibs.model.errors import DibsError, InvalidError
from dibs.model.home import Home, account_name

_UNIT = """\
[Unit]
Description=dibs {what}
StartLimitIntervalSec=0

[Service]
ExecStart={command}
Environment={path}
Restart=on-failure
RestartSec=2
# Status 3 means that the site has revoked this worker.
RestartPreventExitStatus=3
# Keepers, and the jobs that they hold, must outlive a restart.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _name(module: str, home: Home) -> str:
    return f"dibs-{module.rpartition('.')[2]}-{sha256(os.fsencode(home.path)).hexdigest()[:8]}"


def _unit_path(name: str) -> str:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return f"{folder}/systemd/user/{name}.service"


def _run(*argv: str, text: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, input=text or "", capture_output=True, text=True, errors="surrogateescape"
        )
    except OSError as error:
        return subprocess.CompletedProcess(argv, 127, "", f"{argv[0]}: {error.strerror}")


def _must(*argv: str, text: str | None = None) -> None:
    if (done := _run(*argv, text=text)).returncode:
        raise DibsError(f"{shlex.join(argv)} failed: {done.stderr.strip()}")


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def unit(module: str, home: Home) -> str:
    command = " ".join(
        _quoted(word).replace("$", "$$") for word in daemon.argv(module, home, daemon.FOREGROUND)
    )
    path = _quoted(f"PATH={os.environ.get('PATH', os.defpath)}")
    return _UNIT.format(what=module.rpartition(".")[2], command=command, path=path)


def install(module: str, home: Home) -> None:
    """It is also started now, unless it is running."""
    if "\n" in home.path + os.environ.get("PATH", ""):
        raise InvalidError("a line break in DIBS_HOME or PATH cannot go into a unit or a crontab")
    name = _name(module, home)
    lock, log = (
        (home.server_lock, home.server_log)
        if module == "dibs.server"
        else (home.worker_lock, home.worker_log)
    )
    if _run("systemctl", "--user", "show-environment").returncode == 0:
        os.makedirs(os.path.dirname(path := _unit_path(name)), exist_ok=True)
        with open(path, "w", errors="surrogateescape") as file:
            file.write(unit(module, home))
        _must("systemctl", "--user", "daemon-reload")
        _must("systemctl", "--user", "enable", *([] if daemon.holder(lock) else ["--now"]), f"{name}.service")
        output.note(f"Installed the systemd user unit {name}.service")
        if _run("loginctl", "enable-linger").returncode:
            output.note(
                f"note: to start it before you log in, root must run: loginctl enable-linger {account_name()}"
            )
        return
    words = [
        "env",
        f"PATH={os.environ.get('PATH', os.defpath)}",
        *daemon.argv(module, home, daemon.FOREGROUND),
    ]
    # A crontab's lines are short, and its % is special, so the command goes into a script.
    with open(script := f"{home.path}/{name}.sh", "w", errors="surrogateescape") as file:
        file.write(f"umask 077\ncd /\nexec {shlex.join(words)} >> {shlex.quote(log)} 2>&1\n")
    entry = f"@reboot /bin/sh {shlex.quote(script)} # {name}".replace("%", "\\%")
    _must("crontab", "-", text="".join(f"{line}\n" for line in [*_other_lines(name)[0], entry]))
    output.note("Installed an @reboot line in your crontab, as there is no systemd for your account")
    if not daemon.holder(lock):
        daemon.start(daemon.argv(module, home, daemon.BACKGROUND), log)


def _other_lines(name: str) -> tuple[list[str], bool]:
    """The crontab without that entry, and whether it had it."""
    listed = _run("crontab", "-l")
    if listed.returncode == 127:
        raise DibsError(
            "there is neither systemd for your account nor cron",
            "start it with --foreground from your own init",
        )
    if listed.returncode and "no crontab" not in listed.stderr and "No such file" not in listed.stderr:
        raise DibsError(f"cannot read your crontab: {listed.stderr.strip()}")
    lines = listed.stdout.removesuffix("\n").split("\n") if listed.stdout else []
    others = [line for line in lines if not line.endswith(f"# {name}")]
    return others, others != lines


def uninstall(module: str, home: Home) -> bool:
    """False if it was not installed."""
    name, found = _name(module, home), False
    if os.path.exists(path := _unit_path(name)):
        _run("systemctl", "--user", "disable", f"{name}.service")
        os.unlink(path)
        found = True
    with suppress(FileNotFoundError):
        os.unlink(f"{home.path}/{name}.sh")
        others, listed = _other_lines(name)
        if listed:
            _must("crontab", "-", text="".join(f"{line}\n" for line in others))
        found |= listed
    return found
