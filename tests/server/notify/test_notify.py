"""`dibs notify` on real sites, with a real SMTP server and a webhook's receiver on loopback."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.live_site import kill, until
from tests.support.receivers import Receiver

SECRET = "/hook/sesame"


@pytest.fixture
def hurried(tmp_path):
    """The variables under which a server hardly waits between messages. The waits have their own tests."""
    (folder := tmp_path / "patch").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'dibs.server' in sys.orig_argv:\n"
        "    from dibs.model import subscriptions\n"
        "    subscriptions._COLLECT_MS, subscriptions._GAPS_MS = 0, (0,)\n"
    )
    return {"PYTHONPATH": str(folder)}


def configure(site, smtp, *hooks):
    site.home.mkdir(mode=0o700, exist_ok=True)
    (site.home / "config.toml").write_text(
        f'name = "lab"\nsmtp_server = "{smtp.address}"\nsmtp_from = "dibs@lab.test"\n'
        f"webhook_hosts = {[hook.host for hook in hooks]}\n"
    )
    return site


def bodies(hook):
    """Each message once, since one that was sent just before a crash is sent again."""
    return list({(body := json.loads(one.body))["id"]: body for one in hook.requests}.values())


def reported(hook):
    found = (one for body in bodies(hook) for one in body["notifications"])
    return [(one["event"], (one.get("job") or one["booking"])["id"]) for one in found]


def mailed(smtp, address):
    return "".join(mail.get_content() for mail in smtp.mails if mail["to"] == address)


def test_bad_input_is_refused_and_stores_nothing(shared, hook):
    refusal = shared.dibs("notify", "set", "--email", "ada@lab.test", status=2).stderr
    assert "this site has no SMTP server" in refusal and "smtp_server" in refusal
    with shared.http() as http:
        for changes, cause in [
            ({"email": "ada"}, "is not an email address"),
            ({"webhook": hook.url + SECRET}, "this site does not allow calls to"),
            ({"on": ["ended", "begun"]}, "'begun' is not ended, failed or booking"),
            ({"on": []}, "is not ended, failed or booking"),
            ({"before": "8d"}, "must be from 1s to 7d"),
            ({"timezone": "Mars"}, "unknown time zone"),
            ({"on": ["ended"]}, "you have no address or webhook"),
            ({"user": "bob"}, "unknown key 'user'"),
        ]:
            answer = http.patch("/v1/notify", json=changes)
            assert answer.status_code == 400 and cause in answer.text and "sesame" not in answer.text
        assert http.post("/v1/notify/test").status_code == 400
        assert http.get("/v1/notify").json()["email"] is None and not hook.requests


def test_members_hear_of_their_own_jobs_whatever_happens_to_the_others(fleet, mail_server, hook, hurried):
    smtp = mail_server()
    with closing(Receiver()) as stuck:
        stuck.status = None
        site = configure(fleet.home("server", **hurried), smtp, hook, stuck)
        fleet.server("--cpu", "2", "--shared", "--no-isolation", site=site, worker=True)
        ada, bob = fleet.person("ada"), fleet.https(fleet.token("user", "bob"))
        shown = ada.dibs("notify", "set", "--email", "ada@lab.test", "--webhook", hook.url + SECRET).stdout
        assert hook.host in shown and "sesame" not in shown
        assert bob.get("/v1/notify").json()["email"] is None
        assert fleet.https(fleet.invitation).get("/v1/notify").status_code == 403
        bob.patch("/v1/notify", json={"webhook": stuck.url, "on": ["failed"]}).raise_for_status()
        for command in ("true", "false"):
            site.client.job(bob.post("/v1/jobs", json={"command": [command]}).json()["id"]).wait()
        assert until(lambda: bodies(stuck))[0]["counts"] == {"job.failed": 1}

        ada.dibs("run", "--cwd", "/", "false", status=1)
        failed = ada.sh("exit 3", name="@all <!here> [a](b)", cwd="/")
        until(lambda: smtp.mails and hook.requests)
        subject = rf"\[dibs lab\] Job {failed.id} \(@all <!here> \[a\]\(b\)\) failed after \S+: exit 3"
        assert re.fullmatch(subject, smtp.mails[0]["Subject"]) and smtp.mails[0]["To"] == "ada@lab.test"
        assert "(@\u200ball &lt;!here&gt; [a]\u200b(b)) failed" in bodies(hook)[0]["text"]
        array = ada.sh("test {} != 7", array="1-20", cwd="/")
        until(lambda: len(smtp.mails) == len(hook.requests) == 2)
        assert "19 succeeded, 1 failed; the first failure: exit 1" in smtp.mails[1]["Subject"]
        assert reported(hook) == [("job.failed", failed.id), ("job.failed", array.id)]

    smtp.refusals = ["550 no such user"]
    tried = ada.dibs("notify", "test", status=1)
    assert "refused the address: 550 no such user" in tried.stderr and hook.host in tried.stdout
    assert bodies(hook)[-1]["event"] == "test"
    events = ada.dibs("events").stdout
    assert "notify.set" in events and "sesame" not in events + (site.home / "server.log").read_text()
    assert ada.json("notify", "off", "--email")["webhook"]["address"] == hook.host
    held = ada.sh("true", hold=True)
    site.dibs("cancel", held.id, "--reason", "ask @all")
    until(lambda: reported(hook)[-1] == ("job.cancelled", held.id))
    assert bodies(hook)[-1]["text"].endswith("ask @\u200ball")
    booking = ada.dibs("book", "add", "--at", "+1h", "--for", "1h").stdout.strip()
    site.dibs("book", "cancel", booking)
    until(lambda: reported(hook)[-1] == ("booking.changed", booking))
    assert "has changed: cancelled by " in bodies(hook)[-1]["text"]
    assert len(smtp.mails) == 2 and bob.delete("/v1/notify").json()["webhook"] is None


@pytest.mark.soak
def test_500_jobs_make_one_short_mail_that_outlasts_a_dead_server_and_a_crash(cold, mail_server, hurried):
    smtp = mail_server()
    smtp.close()
    site = configure(cold, smtp).start(env=hurried)
    with site.http() as http:
        http.patch("/v1/notify", json={"email": "ada@lab.test"}).raise_for_status()
        first = site.sh("true")
        assert "Connection refused" in until(lambda: http.get("/v1/notify").json()["email"]["detail"])
        steps = {str(step): {"command": ["true"], "hold": True} for step in range(499)}
        jobs = http.post("/v1/workflows", json={"steps": steps}).json()["jobs"]
        http.post("/v1/jobs/cancel", json={"ids": [job["id"] for job in jobs.values()]}).raise_for_status()
        last = site.sh("false").wait()
    assert "501 notifications to send" in site.dibs("notify", "show").stdout
    kill(site.server_pid)
    smtp.start()
    site.start(env=hurried).dibs("notify", "set", "--email", "ada@home.test")
    until(lambda: len(smtp.mails) == 2)
    assert f"Job {first.id} " in smtp.mails[0]["Subject"]
    assert smtp.mails[1]["Subject"] == "[dibs lab] 1 job failed, 499 jobs cancelled"
    lines = smtp.mails[1].get_content().splitlines()
    assert lines[1].startswith(f"Job {last.id} ") and lines[12] == "... and 489 more jobs cancelled"


@pytest.mark.soak
def test_a_booking_is_announced_once_and_again_when_moved_or_displaced(cold, mail_server, hook, hurried):
    site = configure(cold, mail_server(), hook).start("--cpu", "2", env=hurried)
    site.dibs("notify", "set", "--webhook", hook.url, "--on", "booking", "--timezone", "Asia/Tokyo")

    def book(at, *flags):
        return site.dibs("book", "add", "--cpu", "2", "--at", at, "--for", "1m", *flags).stdout.strip()

    book("+1h")
    soon = book("+10m")
    assert re.search(rf"Booking {soon} opens on .*\(Asia/Tokyo\)", until(lambda: bodies(hook))[0]["text"])
    kill(site.server_pid)
    site.start("--cpu", "2", env=hurried)
    later = book("+902s")
    until(lambda: len(reported(hook)) == 2)
    start = site.json("book", "move", soon, "--at", "+5m")["start"]
    until(lambda: len(reported(hook)) == 3)
    assert bodies(hook)[-1]["notifications"][0]["booking"]["start"] == start
    urgent = book(start, "--preempt", "--priority", "1")
    until(lambda: len(reported(hook)) == 5)
    opening = [("booking.opening", one) for one in (soon, later, soon, urgent)]
    assert reported(hook) == [*opening[:3], ("booking.displaced", soon), opening[3]]
    assert any(f"was displaced: booking {urgent} took its capacity" in one["text"] for one in bodies(hook))


def test_of_a_cron_jobs_runs_only_the_first_of_a_row_of_failures_is_reported(
    cold, mail_server, hook, hurried
):
    patch = Path(hurried["PYTHONPATH"], "sitecustomize.py")
    patch.write_text(
        patch.read_text()
        + "    from dibs.model.text import timestamps\n"
        + "    timestamps.next_firing = lambda cron, zone, after: after + 50\n"
    )
    site = configure(cold, mail_server(), hook).start(env=hurried)
    site.dibs("notify", "set", "--webhook", hook.url)
    # With one retry, the runs are: passes at the second try, fails, fails, passes, fails, and one that stays.
    script = "echo >> n; case $(wc -l < n) in 2|7) ;; 10) exec sleep 300;; *) exit $(wc -l < n);; esac"
    job = site.sh(script, cron="* * * * *", retries=1)
    until(lambda: Path("n").exists() and len(Path("n").read_text()) == 10)
    job.cancel()
    until(lambda: ("job.cancelled", job.id) in reported(hook))
    failures = [one for body in bodies(hook) for one in body["notifications"]][:-1]
    assert [(one["event"], one["job"]["exit_code"]) for one in failures] == [
        ("cron.failed", 4),
        ("cron.failed", 9),
    ]


def test_a_job_chooses_its_own_events_and_address(cold, mail_server, hook, hurried):
    smtp = mail_server()
    configure(cold, smtp, hook).start("--cpu", "2", env=hurried)
    Path("job.sh").write_text(
        "#!/bin/sh\n#SBATCH -a 1-3 --mail-type=BEGIN,FAIL --mail-user=ada@lab.test\nfalse\n"
    )
    script = cold.submit("--sbatch", "job.sh")
    until(lambda: f"Job {script} (job.sh) failed" in mailed(smtp, "ada@lab.test"))
    assert mailed(smtp, "ada@lab.test").count(f"Job {script} (job.sh) started") == 1
    assert "you have no address" in cold.dibs("submit", "--hold", "--notify", "ended", "true").stderr

    cold.dibs("notify", "set", "--webhook", hook.url, "--on", "failed")
    cold.sh("false", notify="none").wait()
    cold.sh("true").wait()
    asked = cold.sh("true", notify="ended")
    assert until(lambda: reported(hook)) == [("job.succeeded", asked.id)]
