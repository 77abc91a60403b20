"""`install` and `uninstall`, with stand-ins for systemctl and crontab. `tests/vm` has the real ones."""

import os
import shlex
import signal
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import psutil
import pytest

from dibs.cli.admin.boot import cron, script, systemd, waiting
from dibs.cli.admin.boot.service import Service
from dibs.providers import slurm
from dibs.system import daemon
from dibs.system.home import Home
from tests.support.fleet import worker_pid
from tests.support.live_site import alive, kill, until
from tests.support.requirements import program

SECRET = "s3cret '\"\\ $HOME %h `id`\n second line é \udcff "
STAND_INS = {
    "systemctl": """
        echo "$@" >> calls
        case $2 in
            show-environment) [ -e has-systemd ] ;;
            enable) mkdir -p "${wants=$units/default.target.wants}"; ln -sf "$units/$3" "$wants" ;;
            restart)
                eval "env -i $(sed -n 's/^ExecStart=//p' "$units/$3") > /dev/null 2>&1 &"
                echo "MainPID=$!" > shown ;;
            show) cat shown ;;
        esac
    """,
    "loginctl": '[ "$1" = show-user ] && cat linger',
    "crontab": 'if [ "$1" = -l ]; then cat crontab; else cat > crontab; fi',
}
UNITS, CRONTAB = Path("config/systemd/user"), Path("crontab")


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    Path("bin").mkdir()
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/sh\ncd {tmp_path}; units={tmp_path / UNITS}\n{body}\n")
        Path("bin", name).chmod(0o755)
    CRONTAB.write_text("@daily true\n")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))


@pytest.fixture
def with_systemd():
    Path("has-systemd").touch()


def service_that_runs(monkeypatch, module, *command):
    home = Home("odd \"100%\" $HOME 'é'")
    home.create()
    monkeypatch.setattr(daemon, "argv", lambda *_: list(command))
    return Service(module, home)


def at_boot():
    """Runs the crontab's last line, as cron would."""
    command = CRONTAB.read_text().splitlines()[-1].removeprefix("@reboot ").replace("\\%", "%")
    return subprocess.Popen(["/bin/sh", "-c", command], env={"PATH": os.defpath})


def left_of_it(site):
    return [path for folder in (site.home, UNITS) for path in folder.rglob("dibs-*")]


def verify(text):
    Path("dibs-test.service").write_text(text)
    checked = subprocess.run(
        [program("systemd-analyze"), "verify", "./dibs-test.service"], capture_output=True, text=True
    )
    assert checked.returncode == 0 and "dibs-test" not in checked.stderr, checked.stderr


def test_the_unit_is_sound_and_leaves_keepers_alone():
    verify(text := systemd.unit(Service("dibs.server", Home('/odd "100%" $HOME\n\udcff')), "atlas"))
    assert "KillMode=process" in text.splitlines()
    assert r'ExecStart=/bin/sh "/odd \x22100%%\x22 $$HOME\x0a\xff/dibs-server-' in text


@pytest.mark.parametrize(
    ("module", "statuses"), [("dibs.server", ""), ("dibs.worker", "3"), ("dibs.worker.attendant", "")]
)
def test_only_a_revoked_worker_stays_down_after_a_failure(module, statuses):
    lines = systemd.unit(Service(module, Home()), "atlas").splitlines()
    assert {"Restart=on-failure", "StartLimitIntervalSec=0", f"RestartPreventExitStatus={statuses}"} <= {
        *lines
    }


def test_a_unit_of_the_first_release_starts_a_server_again_whose_database_was_away(tmp_path):
    """That unit has this command, and takes the statuses 0 and 3 as final."""
    (home := Home()).create()
    Path(home.config).write_text(f'store = "postgresql:///dibs?host={tmp_path}"')
    command = [sys.executable, "-P", "-m", "dibs.server", home.path, "foreground"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 75, ended.stderr


@pytest.mark.parametrize(
    ("host", "patterns"),
    [
        ("atlas", ["atlas"]),
        ("atlas.lab.example", ["atlas.lab.example", "atlas"]),
        ("a*%h", ["a[*]%%h"]),
        ("f" * 32, ["[f]" + "f" * 31]),
    ],
)
def test_the_unit_names_its_host(host, patterns):
    lines = systemd.unit(Service("dibs.worker", Home()), host).splitlines()
    assert [line for line in lines if line.startswith("Condition")] == [
        f"ConditionHost=|{p}" for p in patterns
    ]


def test_what_dibs_and_its_tools_read_is_kept_and_nothing_of_the_session(monkeypatch):
    read = """
        PATH LD_LIBRARY_PATH PYTHONPATH TMPDIR TZ LANG LC_ALL https_proxy NO_PROXY SSL_CERT_FILE
        REQUESTS_CA_BUNDLE PGPASSFILE PGPASSWORD AWS_ALLOW_HTTP OTEL_EXPORTER_OTLP_HEADERS
        CUDA_VISIBLE_DEVICES CONTAINERS_CONF CONTAINER_HOST DOCKER_HOST REGISTRY_AUTH_FILE XDG_DATA_HOME
    """
    others = "DIBS_TOKEN DIBS_HTTP_PROXY SLURM_JOB_ID SSH_AUTH_SOCK XDG_RUNTIME_DIR GITHUB_TOKEN AWS_;id"
    wanted = dict.fromkeys([*read.split(), *slurm._KEPT_VARIABLES], "")
    monkeypatch.setattr(os, "environ", wanted | dict.fromkeys(others.split(), "x"))
    kept = script.variables()
    assert kept.items() >= wanted.items() and kept.keys().isdisjoint(others.split())


@pytest.mark.parametrize("shell", ["/bin/sh", "bash"])
def test_any_value_reaches_the_process_unchanged(shell, monkeypatch):
    service = service_that_runs(monkeypatch, "dibs.server", program("env"), "-0")
    kept = {"AWS_SECRET_ACCESS_KEY": SECRET, "PGPASSWORD": os.fsdecode(bytes(range(1, 256))), "TZ": ""}
    script.write(service, kept)
    subprocess.run([shell, service.script], env={}, check=True)
    given = os.fsdecode(Path(service.log).read_bytes()).split("\0")
    assert {f"{name}={value}" for name, value in kept.items()} <= set(given)


@pytest.mark.parametrize(
    ("module", "endings"),
    [
        ("dibs.server", ["exit 75", "exit 3", "exit 2", "kill -KILL $$", "exit 0"]),
        ("dibs.worker", ["exit 1", "exit 3"]),
        ("dibs.worker.attendant", ["exit 1", "kill -TERM $$"]),
        ("dibs.server", ["exit 1", "rm odd*/*.start.sh; exit 1"]),
    ],
)
def test_cron_starts_it_again_until_it_is_stopped_revoked_or_uninstalled(module, endings, monkeypatch):
    Path("endings").write_text("".join(f"{ending}\n" for ending in [*endings, "exit 0"]))
    one_try = f'cd {os.getcwd()}; ending=$(head -n 1 endings); sed -i 1d endings; eval "$ending"'
    monkeypatch.setattr(cron, "RESTART_S", 0)
    cron.install(service_that_runs(monkeypatch, module, "/bin/sh", "-c", one_try), {})
    at_boot().wait(30)
    assert Path("endings").read_text() == "exit 0\n"


@pytest.mark.soak
def test_cron_brings_a_worker_back_as_it_was(fleet):
    fleet.server()
    site = fleet.home("w", AWS_SECRET_ACCESS_KEY=SECRET)
    for _ in range(2):
        site.dibs("worker", "install", "--join", fleet.invitation, "--name", "w", "--cpu", "3")
    own, entry = CRONTAB.read_text().splitlines()
    assert own == "@daily true" and entry.startswith("@reboot ") and fleet.invitation not in entry
    site.dibs("worker", "stop")
    fleet.await_state("w", "offline")
    loop = at_boot()
    fleet.await_state("w", "ready")
    assert fleet.leader.client.workers()[0]["total"]["cpu"] == 3
    pid = worker_pid(site)
    assert psutil.Process(pid).environ()["AWS_SECRET_ACCESS_KEY"] == SECRET
    site.dibs("worker", "uninstall")
    assert alive(pid) and CRONTAB.read_text() == "@daily true\n" and not left_of_it(site)
    os.kill(pid, signal.SIGTERM)
    assert loop.wait(30) == 0


def test_install_returns_once_the_server_serves_and_says_what_it_kept(cold, with_systemd):
    said = cold.dibs("server", "install", env={"AWS_SECRET_ACCESS_KEY": SECRET}).stderr
    assert (cold.home / "api.sock").exists()
    pid = cold.server_pid
    assert psutil.Process(pid).environ()["AWS_SECRET_ACCESS_KEY"] == SECRET
    assert "AWS_SECRET_ACCESS_KEY" in said and "s3cret" not in said and "enable-linger" in said
    (holder,) = {path for path in left_of_it(cold) if b"s3cret" in path.read_bytes()}
    assert holder.parent == cold.home and holder.stat().st_mode & 0o777 == 0o600

    Path("linger").write_text("Linger=yes\n")
    (unit,) = UNITS.glob("*.service")
    unit.write_text(systemd.unit(Service("dibs.server", Home()), "elsewhere"))
    said = cold.dibs("server", "install").stderr
    assert "does not have them: AWS_SECRET_ACCESS_KEY" in said and "enable-linger" not in said
    assert "no longer starts on elsewhere" in said

    cold.dibs("server", "uninstall")
    assert cold.server_pid == pid and not left_of_it(cold) and "stop" not in Path("calls").read_text()
    verify(text := Path("run/systemd/user", unit.name).read_text())
    assert "KillMode=process" in text and "Restart" not in text


@pytest.mark.soak
def test_a_typo_does_not_keep_the_server_down_at_boot_and_a_restart_stays_supervised(cold):
    cold.dibs("config", "set", "policy", "fifo")
    cold.dibs("server", "install", "--no-worker")
    (file := cold.home / "config.toml").write_text('polcy = "easy"\n')
    assert "server start will fail until this is corrected" in cold.dibs("server", "stop").stderr
    loop = at_boot()
    until((cold.home / "api.sock").exists)
    assert cold.json("server", "status")["policy"] == "fifo"
    assert "unknown key 'polcy'" in (cold.home / "server.log").read_text()
    file.write_text('name = "lab"\n')
    cold.dibs("server", "restart")
    assert cold.json("server", "status")["name"] == "lab"
    assert loop.pid in [parent.pid for parent in psutil.Process(cold.server_pid).parents()]
    cold.dibs("server", "stop")
    assert loop.wait(30) == 0


@pytest.mark.soak
def test_a_restart_starts_a_stopped_server_through_its_unit_and_keeps_the_process(cold, with_systemd):
    cold.dibs("server", "install", "--no-worker")
    cold.dibs("server", "stop")
    cold.dibs("server", "restart")
    cold.dibs("server", "restart", "--name", "lab")
    assert Path("shown").read_text() == f"MainPID={cold.server_pid}\n"
    assert cold.json("server", "status")["name"] == "lab" and not cold.processes("worker")


def test_install_says_why_the_server_did_not_start(cold, with_systemd):
    cold.home.mkdir()
    (cold.home / "dibs.db").mkdir()
    said = cold.dibs("server", "install", status=1).stderr
    assert "the server ended while starting" in said and "dibs.db" in said and "dibs server uninstall" in said
    cold.dibs("server", "uninstall")
    assert "--user stop dibs-server-" in Path("calls").read_text() and not left_of_it(cold)


@pytest.mark.soak
def test_install_returns_once_the_worker_has_joined_or_says_that_it_was_revoked(fleet, with_systemd):
    fleet.server()
    site = fleet.home("w")
    said = site.dibs("worker", "install", "--join", fleet.invitation, "--name", "w").stderr
    assert fleet.states() == {"w": "ready"} and "not joined" not in said
    kill(worker_pid(site))
    fleet.leader.dibs("worker", "remove", "w")
    assert "start it with --join TOKEN" in site.dibs("worker", "install", status=1).stderr


def test_install_says_why_a_worker_has_not_joined_yet(monkeypatch, capsys):
    (home := Home()).create()
    service = Service("dibs.worker", home)
    Path(service.log).write_text('{"level": "info", "message": "joined as w"}\n')
    log = waiting.Log(service.log)
    with open(service.log, "a") as file:
        file.write('{"level": "warning", "message": "cannot reach the server"}\n')
    monkeypatch.setattr(daemon, "holder", lambda _: os.getpid())
    monkeypatch.setattr(waiting, "_JOIN_S", 0)
    waiting.for_process(service, os.getpid(), log)
    assert "keeps trying: cannot reach the server" in capsys.readouterr().err


def test_installing_one_way_removes_the_other():
    (home := Home()).create()
    install = "from dibs.cli.admin import boot; from dibs.system import daemon, home; here = home.Home(); "
    install += "daemon.lock(here.worker_lock, 0, ''); boot.install('dibs.worker.attendant', here)"
    for has_systemd in (False, True, False):
        if has_systemd:
            Path("has-systemd").touch()
        subprocess.run([sys.executable, "-c", install], check=True)
        assert bool(list(UNITS.rglob("dibs-attendant-*"))) == has_systemd
        assert (home.path in CRONTAB.read_text()) != has_systemd
        Path("has-systemd").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("what", "folder"), [("server", ""), ("worker", "joined"), ("attendant", "attached/w")]
)
def test_uninstall_finds_what_the_first_release_installed(what, folder, cold):
    (home := cold.home / folder).mkdir(parents=True)
    name = f"dibs-{what}-{sha256(bytes(home)).hexdigest()[:8]}"
    (wants := UNITS / "default.target.wants").mkdir(parents=True)
    for path in (UNITS / f"{name}.service", home / f"{name}.sh", home / "worker.json"):
        path.touch()
    (wants / f"{name}.service").symlink_to(f"../{name}.service")
    CRONTAB.write_text(f"@reboot /bin/sh {shlex.quote(f'{home}/{name}.sh')} # {name}\n@daily true\n")
    uninstall = ("server" if what == "server" else "worker", "uninstall")
    assert cold.dibs(*uninstall).stderr == ""
    assert not left_of_it(cold) and CRONTAB.read_text() == "@daily true\n"
    assert cold.dibs(*uninstall).stderr == "Nothing was installed\n"
