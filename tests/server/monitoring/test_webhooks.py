import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dibs import InvalidError
from dibs.model.monitoring import webhook_urls
from tests.support.live_site import gate, kill, until

SECRET = "/hook/sesame?key=sesame"


def call(job):
    return job.refresh().info["webhook"]


def settled(job):
    return until(lambda: (found := call(job))["state"] in ("delivered", "failed") and found)


def bodies(receiver):
    return [json.loads(request.body) for request in receiver.requests]


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://hooks.example.org/a?b=c", True),
        ("HTTP://me:pw@Hooks.Example.org:80", True),
        ("https://a.b.example.net/", True),
        ("http://[::1]:8080/", True),
        ("https://hooks.example.org:8443/", False),
        ("http://hooks.example.org:443/", False),
        ("https://example.net/", False),
        ("https://notexample.net/", False),
        ("https://a.example.net:22/", False),
        ("https://hooks.example.org.other.test/", False),
        ("https://hooks.example.org@other.test/", False),
        ("https://other.test\\@hooks.example.org/", False),
        ("https://other.test#@hooks.example.org/", False),
        ("https://other.test?@hooks.example.org/", False),
        ("https://hooks.example.org/a\r\nb", False),
        ("https://hooks.example.org:99999/", False),
        ("file:///etc/hostname", False),
        ("", False),
    ],
)
def test_only_listed_hosts_pass(url, allowed):
    hosts = webhook_urls.parse_hosts("Hooks.example.org, *.example.net,[::1]:8080")
    if allowed:
        webhook_urls.check(url, hosts)
    else:
        with pytest.raises(InvalidError):
            webhook_urls.check(url, hosts)


def test_no_host_is_allowed_by_default(shared, cold, receiver):
    refusal = shared.dibs("submit", "--webhook", receiver.url + SECRET, "true", status=2).stderr
    assert f'add "{receiver.host}" to webhook_hosts' in refusal and "sesame" not in refusal
    wrong = cold.dibs("server", "start", "--webhook-hosts", receiver.url + SECRET, status=2).stderr
    assert "a URL is not a host" in wrong and "sesame" not in wrong


def test_each_ending_is_posted_and_the_url_stays_secret(fleet, receiver, bystander):
    proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), bystander.url)
    site = fleet.server(
        "--webhook-hosts", receiver.host, "--name", "lab", worker=True, no_proxy="", **proxies
    )
    url = receiver.url + SECRET
    job = site.client.job(site.submit("--webhook", url, "--name", "<b>", "--shell", "test -e go || exit 3"))
    assert settled(job) == {
        "host": receiver.host,
        "state": "delivered",
        "tries": 1,
        "detail": "it answered 200",
        "next_try_at": None,
    }
    assert f"{receiver.host}, delivered; it answered 200" in site.dibs("show", job.id).stdout
    Path("go").touch()
    site.dibs("retry", job.id)
    until(lambda: len(receiver.requests) == 2)
    first, second = bodies(receiver)
    assert first["text"] == f"Job {job.id} (&lt;b&gt;) at lab: failed (exit)" and first["id"] != second["id"]
    assert (first["job"]["exit_code"], second["job"]["state"]) == (3, "succeeded")
    assert second["job"] == {name: job.refresh().info[name] for name in second["job"]}
    assert (receiver.requests[0].path, receiver.requests[0].headers["webhook-id"]) == (SECRET, first["id"])

    Path("jobs.toml").write_text(f'[steps.a]\ncommand = "true"\narray = "1-20"\nwebhook = "{url}"\n')
    assert settled(site.client.job(site.submit("--file", "jobs.toml")))["state"] == "delivered"
    held = site.client.submit(["true"], hold=True, webhook=url)
    assert call(held)["state"] == "waiting" and settled(held.cancel())["state"] == "delivered"
    assert [(one["job"]["state"], one["job"]["tasks"]["succeeded"]) for one in bodies(receiver)[2:]] == [
        ("succeeded", 20),
        ("cancelled", 0),
    ]

    receiver.status, receiver.location = 307, bystander.url
    assert "redirects are not followed" in settled(site.client.submit(["true"], webhook=url))["detail"]
    receiver.status = 404
    assert settled(site.client.submit(["true"], webhook=url))["state"] == "failed"
    assert len(receiver.requests) == 6 and not bystander.requests
    assert fleet.https(fleet.token("user", "bob")).get(f"/v1/jobs/{job.id}").json()["webhook"] is None
    log = (site.home / "server.log").read_text()
    assert "gave up the webhook" in log and "sesame" not in log + json.dumps(job.info)


def test_a_call_outlasts_a_crash_and_a_prune_and_keeps_its_id(cold, receiver, bystander):
    site = cold.start("--cpu", "2", "--webhook-hosts", f"{receiver.host},{bystander.host}")
    receiver.statuses = [None, 503]
    job = site.sh("true", webhook=receiver.url)
    until(lambda: receiver.requests)
    assert site.json("prune", "--older-than", "0s")["count"] == 0
    barred = site.sh(gate("go"), webhook=bystander.url)
    kill(site.server_pid)
    Path("go").touch()
    site.start("--cpu", "2", "--webhook-hosts", receiver.host)
    assert (settled(job)["state"], call(job)["tries"]) == ("delivered", 2)
    assert len(receiver.requests) == 3 and len({request.body for request in receiver.requests}) == 1
    assert "does not allow" in settled(barred)["detail"] and not bystander.requests
    assert site.json("prune", "--older-than", "0s")["count"] == 2


@pytest.mark.soak
def test_tries_back_off_and_are_bounded(cold, receiver):
    site = cold.start()
    site.dibs("config", "set", "webhook_hosts", receiver.host)
    receiver.status = 500
    job = site.sh("true", webhook=receiver.url)
    pending = until(lambda: (found := call(job))["tries"] and found)
    assert pending["state"] == "pending" and pending["next_try_at"] > job.info["ended_at"]
    site.dibs("server", "stop")
    with closing(sqlite3.connect(site.home / "dibs.db")) as store, store:
        store.execute("UPDATE endings SET delivery = ?", [b'{"state": "pending", "tries": 9, "due_at": 1}'])
    receiver.close()
    site.start("--webhook-hosts", receiver.host)
    assert [settled(job)[name] for name in ("state", "tries", "detail")] == [
        "failed",
        10,
        "it cannot be reached",
    ]
