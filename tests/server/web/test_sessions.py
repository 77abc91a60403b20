"""Who gets in, at the server's own address and at the relay."""

import os
import re
import signal
from pathlib import Path

import httpx
import pytest

from tests.support.fleet import nats_pid
from tests.support.live_site import kill, until


def sign_in(http, secret):
    http.headers["origin"] = str(http.base_url).rstrip("/")
    answer = http.post("/ui/session", json={"secret": secret})
    http.headers["dibs-key"] = answer.json().get("key", "")
    return answer


def relayed(link):
    url, code = link.split("#code=")
    return httpx.Client(base_url=url, trust_env=False, timeout=60), code


@pytest.mark.parametrize("place", ["server", "relay"])
def test_a_request_needs_both_halves_of_the_session_and_the_right_origin_and_host(lab, link_of, place):
    token = lab.ada.env["DIBS_TOKEN"]
    http, secret = (lab.https(), token) if place == "server" else relayed(link_of(lab.ada))
    page = http.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"] and "<main" in page.text
    assert http.get("/v1/jobs").status_code == 401
    assert http.post("/ui/session", json={"secret": secret}).status_code == 403
    assert sign_in(http, "é").status_code in (400, 403)
    assert http.post("/ui/session", content=b"[" * 100).status_code == 400
    cookie = sign_in(http, secret).headers["set-cookie"]
    assert (
        "HttpOnly; SameSite=Strict" in cookie and token not in cookie and token.encode().hex() not in cookie
    )
    assert http.get("/v1/whoami").json() == {"site": "lab", "role": "user", "user": "ada"}
    assert http.post("/v1/workers/atlas/drain").status_code == 403

    def submit(**headers):
        sent = {"cookie": cookie.partition(";")[0]} | {
            name.replace("_", "-"): headers[name] for name in headers
        }
        return http.post("/v1/jobs", json={"command": ["true"]}, headers=sent).status_code

    assert submit(dibs_key="") == submit(dibs_key="other") == submit(cookie="a=b") == 401
    assert (
        submit(origin="http://127.0.0.1:1")
        == submit(origin="null")
        == submit(sec_fetch_site="same-site")
        == 403
    )
    elsewhere = submit(host="other.invalid", origin=f"{http.base_url.scheme}://other.invalid")
    assert elsewhere == (401 if place == "server" else 403)
    assert lab.leader.client.jobs() == [] and submit() == 201
    for path in ("/ui/%2e%2e/v1/jobs", "/ui/%2e%2e/gate.py", "/ui/none.js"):
        assert http.get(path).status_code == 404
    http.delete("/ui/session")
    assert http.get("/v1/jobs").status_code == 401
    http.close()


def test_the_index_names_files_that_a_browser_may_keep_and_the_relay_passes_them_on(lab, link_of):
    http, _ = relayed(link_of(lab.ada))
    index = http.get("/")
    script = http.get(re.search(r'src="(/ui/\w+/main.js)"', index.text)[1])
    assert index.headers["cache-control"] == "no-cache" and "immutable" in script.headers["cache-control"]
    assert http.get("/ui/otherversion/main.js").status_code == 404
    http.close()


def test_only_people_sign_in_and_no_browser_may_use_the_socket(lab):
    assert "worker's" in sign_in(lab.https(), lab.invitation).text
    with lab.leader.http() as http:
        assert http.get("/v1/jobs", headers={"sec-fetch-site": "same-origin"}).status_code == 403


def test_the_browser_is_given_a_private_file_and_over_ssh_the_line_that_forwards(shared, monkeypatch):
    Path("browser").write_text('#!/bin/sh\necho "$1" > opened\n')
    Path("browser").chmod(0o755)
    monkeypatch.setenv("BROWSER", os.path.abspath("browser"))
    ui = shared.spawn("ui", "--port", "0", text=True)
    link = ui.stdout.readline().strip()
    opener = Path(until(lambda: Path("opened").exists() and Path("opened").read_text()).strip()[7:])
    assert link in opener.read_text() and opener.stat().st_mode & 0o077 == 0
    port = httpx.URL(link).port
    assert "cannot listen" in shared.dibs("ui", "--port", port, status=2).stderr
    ui.send_signal(signal.SIGINT)
    assert ui.wait(30) == 0 and not opener.exists()

    monkeypatch.delenv("BROWSER")
    monkeypatch.setenv("DISPLAY", "localhost:10")
    monkeypatch.setenv("SSH_CONNECTION", "1")
    ui = shared.spawn("ui", "--port", port, text=True)
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in ui.stderr.readline() + ui.stderr.readline()
    ui.terminate()


@pytest.mark.soak
def test_the_relay_follows_the_leader(fleet, postgres, link_of):
    store = ("--store", postgres.new_database())
    first = fleet.server(*store)
    second = fleet.server(*store, name="second")
    until(lambda: len(first.json("server", "status")["servers"]) == 2)
    http, code = relayed(link_of(fleet.person("ada")))
    sign_in(http, code)
    assert http.get("/v1/server").json()["pid"] == first.server_pid
    kill(first.server_pid, nats_pid(first))
    until(lambda: http.get("/v1/timeline").status_code == 200, 60)
    assert http.get("/v1/server").json()["pid"] == second.server_pid
    http.close()
