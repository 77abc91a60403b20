"""Real systemd and cron start what was installed, and a power cut loses nothing that was acknowledged."""

import re
import shlex
from dataclasses import dataclass
from itertools import islice

import pytest

from tests.vm.image import UID, USER
from tests.vm.machine import Machine

pytestmark = pytest.mark.timeout(3600)

ADDRESS = "192.0.2.1"
"""The server's. The machine has it only once a test has added it, as if its network came up late."""
SECRET = "s3cret '\"\\ $HOME %h `id`\n second line é \udcff "
VARIABLES = {"AWS_SECRET_ACCESS_KEY": SECRET, "PGPASSFILE": "/home/ada/pass", "CUDA_VISIBLE_DEVICES": ""}
WORKER = {"DIBS_HOME": "/home/ada/worker"}
SUBMIT_FOR_EVER = """
import itertools, dibs
client = dibs.Client()
for number in itertools.count():
    print(client.submit(["true"], name=f"cut-{number}").id, f"cut-{number}", flush=True)
"""


@dataclass
class Site:
    """A server with a fleet and one worker that has joined it, by the names of their units."""

    machine: Machine
    server: str
    worker: str

    def add_address(self):
        self.machine.run(f"ip address replace {ADDRESS}/32 dev lo", user="root")

    def await_fleet(self):
        self.machine.await_server()
        self.machine.until("dibs worker ls | grep -E '^w +ready'")

    def reboot(self):
        self.machine.close()
        self.machine.boot()


def unit_in(done):
    return re.search(r"dibs-\w+-\w{8}\.service", done.stderr)[0]


def environment_of(machine, pid):
    pairs = machine.run(f"cat /proc/{pid}/environ", user="root").stdout.split("\0")[:-1]
    return dict(pair.split("=", 1) for pair in pairs)


def hold_a_job(machine, name, **options):
    """It runs until there is a file of that name."""
    script = f"touch {name}.began; until [ -e {name} ]; do sleep 1; done"
    job = machine.output(f"dibs submit --shell '{script}'", **options)
    machine.until(f"test -e {name}.began")
    return job


def assert_ends_well_at_its_first_attempt(machine, job, **options):
    machine.run(f"dibs wait {job}", **options)
    assert len(machine.json(f"dibs show {job} --json", **options)["attempts"]) == 1


@pytest.fixture(scope="module")
def site(machine):
    """It was installed in an earlier boot, which ended without warning."""
    site = Site(machine, "", "")
    site.add_address()
    installed = machine.run(f"dibs server install --listen {ADDRESS}:7420 --fleet --no-worker", env=VARIABLES)
    site.server = unit_in(installed)
    join = f"dibs worker install --join {installed.stdout.split()[-1]} --name w --cpu 2"
    site.worker = unit_in(machine.run(join, env=VARIABLES | WORKER))
    site.reboot()
    machine.until(f"grep 'cannot listen on {ADDRESS}' ~/.local/state/dibs/atlas/server.log")
    machine.until("grep 'cannot reach the server' ~/worker/joined/worker.log")
    site.add_address()
    site.await_fleet()
    return site


def test_systemd_starts_a_server_and_a_worker_whose_network_comes_late(machine, site):
    assert machine.output("loginctl list-sessions --no-legend") == ""
    assert machine.unit(site.server, "MainPID") == str(machine.json("dibs server status --json")["pid"])
    assert machine.unit(site.worker, "MainPID") == str(machine.json("dibs worker ls --json")[0]["pid"])
    assert int(machine.unit(site.server, "NRestarts")) > 0
    assert machine.output("dibs run --shell 'id -un; echo $DIBS_WORKER'").split() == [USER, "w"]


def test_the_kept_variables_arrive_unchanged_and_stay_private(machine, site):
    for unit in (site.server, site.worker):
        assert environment_of(machine, machine.unit(unit, "MainPID")).items() >= VARIABLES.items()
        assert "s3cret" not in machine.output(f"systemctl --user show {unit}; systemctl --user cat {unit}")
    assert "s3cret" not in machine.output("cat /proc/[0-9]*/cmdline || true; journalctl", user="root")
    assert machine.output("grep -rlZ s3cret ~ | xargs -0 stat -c %a").split() == ["600", "600"]


def test_a_running_job_outlives_a_restart_of_both_units(machine, site):
    job = hold_a_job(machine, "restarted")
    before = {machine.unit(unit, "MainPID") for unit in (site.server, site.worker)}
    machine.run(f"systemctl --user restart {site.server} {site.worker}")
    site.await_fleet()
    assert before.isdisjoint(machine.unit(unit, "MainPID") for unit in (site.server, site.worker))
    machine.run("touch restarted")
    assert_ends_well_at_its_first_attempt(machine, job)


def test_an_older_server_and_worker_are_restarted_through_their_units(machine, site):
    job = hold_a_job(machine, "upgraded")
    # This is how version 0.1.0 looks, which wrote no such file.
    machine.run("rm ~/.local/state/dibs/atlas/server.lock.version ~/worker/joined/worker.lock.version")
    for unit, what, env in ((site.server, "server", {}), (site.worker, "worker", WORKER)):
        before = machine.unit(unit, "MainPID")
        assert f"restarted the {what}" in machine.run(f"dibs {what} start", env=env).stderr
        assert machine.unit(unit, "MainPID") not in (before, "0")
    site.await_fleet()
    machine.run("touch upgraded")
    assert_ends_well_at_its_first_attempt(machine, job)


def test_nothing_starts_on_another_host_with_the_same_home(machine, site):
    def log_in_on(host):
        machine.run(f"echo {host} > /proc/sys/kernel/hostname; systemctl restart user@{UID}", user="root")
        machine.await_state("default.target", "active")
        fields = ("ConditionResult", "ActiveState")
        return {tuple(machine.unit(unit, field) for field in fields) for unit in (site.server, site.worker)}

    try:
        assert log_in_on("atlas2") == {("no", "inactive")}
    finally:
        assert log_in_on("atlas") == {("yes", "active")}
        site.await_fleet()


def test_a_power_cut_during_submits_loses_nothing_that_was_acknowledged(machine, site):
    interrupted = hold_a_job(machine, "powered")
    answers = machine.start(f"python -c {shlex.quote(SUBMIT_FOR_EVER)}")
    lines = [answer["line"] for answer in islice(answers, 100)]
    machine.cut_power()
    acknowledged = dict(line.split() for line in [*lines, *(answer["line"] for answer in answers)])
    assert len(acknowledged) >= 100
    site.reboot()
    site.add_address()
    site.await_fleet()
    machine.run(f"touch powered; dibs wait {interrupted} {' '.join(acknowledged)}")
    jobs = {job["id"]: (job["name"], job["state"]) for job in machine.json("dibs ls --all --json")}
    assert jobs.items() >= {job: (name, "succeeded") for job, name in acknowledged.items()}.items()
    attempts = machine.json(f"dibs show {interrupted} --json")["attempts"]
    assert [attempt["reason"] for attempt in attempts] == ["lost", None]


def test_a_personal_server_is_up_after_install_and_keeps_its_jobs_after_uninstall(machine):
    own = {"env": {"DIBS_HOME": "/home/ada/odd \"100%\" $HOME 'é' \\"}}
    machine.run('mkdir "$DIBS_HOME"; echo "cpus = 1" > "$DIBS_HOME/config.toml"', **own)
    failed = machine.run("dibs server install", status=None, **own)
    assert failed.returncode and "cpus" in failed.stderr
    machine.run('rm "$DIBS_HOME/config.toml"', **own)
    unit = unit_in(machine.run("dibs server install", **own))
    assert machine.unit(unit, "MainPID") == str(machine.json("dibs server status --json", **own)["pid"])
    job = hold_a_job(machine, "uninstalled", **own)
    machine.run("dibs server uninstall; systemctl --user daemon-reload; dibs server stop", **own)
    machine.await_state(unit, "inactive")
    assert machine.output(f'find ~ -name "{unit.removesuffix(".service")}*"') == ""
    machine.run("touch uninstalled")
    assert_ends_well_at_its_first_attempt(machine, job, **own)
    machine.run("dibs server stop", **own)


def test_cron_starts_a_server_at_boot_and_again_after_a_crash(machine, site):
    """Root has no systemd of its own here, since it does not linger."""
    own = {"user": "root", "env": {"DIBS_HOME": "/root/100% cron"} | VARIABLES}
    assert "@reboot" in machine.run("dibs server install --no-worker; sync", **own).stderr
    site.reboot()
    site.add_address()
    machine.await_server(**own)
    first = machine.json("dibs server status --json", **own)["pid"]
    assert environment_of(machine, first).items() >= VARIABLES.items()
    machine.run(f"kill -9 {first}", **own)
    machine.until(f"! test -e /proc/{first}")
    machine.await_server(**own)
    machine.run("dibs server stop", **own)
    machine.until("! grep -qa '100% cro[n]' /proc/[0-9]*/cmdline", user="root")
    assert machine.output("dibs server uninstall; crontab -l", **own) == ""
    site.await_fleet()


def test_a_revoked_worker_stays_down(machine, site):
    token = machine.output("dibs token create --role worker")
    own = {"env": {"DIBS_HOME": "/home/ada/revoked"}}
    unit = unit_in(machine.run(f"dibs worker install --join {token} --name gone", **own))
    machine.run("dibs worker remove gone")
    machine.await_state(unit, "failed")
    assert (machine.unit(unit, "ExecMainStatus"), machine.unit(unit, "NRestarts")) == ("3", "0")
    assert "--join" in machine.run("dibs worker install", status=1, **own).stderr
    machine.run("dibs worker uninstall", **own)
    assert machine.unit(unit, "LoadState") == "not-found"
