"""Starting a server that serves builds, and `dibs bazelrc` for each kind of caller."""

import os
import socket
import sqlite3
import sys
from contextlib import closing

import pytest

from dibs.config import load
from dibs.model.errors import InvalidError
from dibs.server.process import preflight
from dibs.server.remote_execution.protocol import messages, methods
from dibs.system.home import Home
from tests.support.fleet import Fleet
from tests.support.live_site import kill, until
from tests.support.namespaces import Accounts
from tests.support.remote_execution import BuildClient, bazel_options, refusal

BUILDS = "--no-worker", "--remote-execution", "127.0.0.1:0"


def check(**keys):
    preflight.check(Home(), load.from_config(keys, {}), None)


def test_a_missing_extra_or_a_taken_port_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(InvalidError, match=f"cannot listen on {address}: Address already in use"):
            check(remote_execution=address)
        with pytest.raises(InvalidError, match="remote_execution: --listen has the port"):
            check(remote_execution=address, listen=address)
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(InvalidError, match="needs the bazel extra"):
        check(remote_execution="127.0.0.1:0")


@pytest.mark.soak
def test_a_personal_servers_lines_and_cache_outlast_a_crash_until_the_token_is_revoked(cold):
    lines = cold.start(*BUILDS).dibs("bazelrc").stdout
    client = BuildClient(bazel_options(lines))
    action, result = client.put(b"action"), messages.ActionResult(stdout_digest=client.put(b"output"))
    client.call(methods.UPDATE_ACTION_RESULT, action_digest=action, action_result=result)
    kill(cold.server_pid)
    assert cold.dibs("bazelrc").stdout == lines
    assert client.result(action) == result and client.read(result.stdout_digest) == b"output"
    cold.dibs("server", "restart")
    assert client.result(action) == result
    assert cold.http().get("/v1/jobs", headers=dict(client.headers)).status_code == 403
    (token,) = cold.json("token", "ls")
    assert token["role"] == "build" and "token.create" in cold.dibs("events").stdout
    cold.dibs("token", "revoke", token["id"])
    assert BuildClient.of(cold).result(action) == result
    refusal("UNAUTHENTICATED", lambda: client.missing(action))
    assert "stops serving builds" in cold.dibs("server", "restart", "--without", "remote-execution").stderr
    assert "--remote-execution" in cold.dibs("bazelrc", status=2).stderr


@pytest.mark.soak
def test_a_prune_removes_the_blobs_that_no_build_has_used_for_30_days(cold):
    client = BuildClient.of(cold.start(*BUILDS))
    unused, used = client.put(b"unused"), client.put(b"used")
    cold.dibs("server", "stop")
    with closing(sqlite3.connect(cold.home / "dibs.db")) as database, database:
        database.execute("UPDATE blobs SET used_at = used_at - 31 * 86400000")
    cold.start()
    assert client.missing(used) == []
    cold.dibs("prune")
    assert client.missing(unused, used) == [unused]


@pytest.mark.soak
def test_a_member_gets_their_own_token_and_a_standby_takes_the_cache_over(fleet, postgres, tmp_path):
    flags = *BUILDS[1:], "--store", postgres.new_database(), "--file-store", tmp_path / "files"
    leader, standby = fleet.server(*flags), fleet.server(*flags, name="standby")
    ada = fleet.person("ada")
    client = BuildClient.of(ada)
    assert client.token == ada.env["DIBS_TOKEN"]
    action, result = client.put(b"action"), messages.ActionResult(stdout_digest=client.put(b"output"))
    client.call(methods.UPDATE_ACTION_RESULT, action_digest=action, action_result=result)
    ada.dibs("ls")
    leader.dibs("prune", "--older-than", "0s")
    leader.dibs("server", "stop")
    until(lambda: standby.dibs("ls", status=None).returncode == 0)
    after = BuildClient.of(ada)
    assert after.options["remote_executor"] != client.options["remote_executor"]
    assert after.result(action) == result


@pytest.mark.soak
def test_a_local_user_gets_a_token_for_builds_until_an_admin_shuts_them_out():
    accounts = Accounts()
    fleet = Fleet(accounts.folder)
    try:
        svc, ada = (fleet.home(f"{name}/state", accounts.prefix(name)) for name in ("svc", "ada"))
        svc.start("--local-users", *BUILDS)
        client = BuildClient.of(ada)
        digest = client.put(os.urandom(8))
        assert BuildClient.of(svc).missing(digest) == [digest] and BuildClient.of(ada).missing(digest) == []
        svc.dibs("user", "revoke", "ada")
        refusal("UNAUTHENTICATED", lambda: client.missing(digest))
        ada.dibs("bazelrc", status=3)
    finally:
        fleet.close()
        accounts.close()
