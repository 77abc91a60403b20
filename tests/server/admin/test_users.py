"""Revoking by user, and what a personal server does on a machine that a site already serves."""

import pytest

import dibs
from dibs.system.home import account_name


def test_revoking_a_user_ends_all_their_tokens_but_not_their_jobs(fleet):
    admin = fleet.leader = fleet.home("server").start("--listen", "127.0.0.1:0", "--no-worker")

    def token(role, user):
        with admin.http() as http:
            return http.post("/v1/tokens", json={"role": role, "user": user}).json()

    def listed():
        with admin.http() as http:
            return {one["user"]: one for one in http.get("/v1/users").json()}

    made = [token(*one) for one in (("user", "ada"), ("admin", "ada"), ("worker", "ada"), ("user", "bob"))]
    with dibs.Client(token=made[0]["token"]) as ada, dibs.Client(token=made[1]["token"]) as as_admin:
        ada.submit(["true"], wait_for_worker=True)
        assert [listed()["ada"][field] for field in ("role", "access", "queued")] == ["admin", ["token"], 1]
        said = admin.dibs("token", "revoke", "--user", "ada").stderr
        assert "Revoked ada's access, and 2 tokens" in said
        assert f"dibs token revoke {made[2]['id']} ends them" in said
        for client in (ada, as_admin):
            with pytest.raises(dibs.DibsError, match="not valid"):
                client.workers()
    after = listed()
    assert [after["ada"][field] for field in ("access", "revoked_by", "queued")] == [[], account_name(), 1]
    assert after["bob"]["tokens"] == [made[3]["id"]]
    assert token("user", "ada")["notes"] == ["ada had been revoked, and is allowed back"]
    assert listed()["ada"]["revoked_at"] is None
    with admin.http() as http:
        for name, words in (("adda", "did you mean 'ada'"), (account_name(), "shut out"), ("a\0", "be used")):
            assert words in http.post("/v1/users/revoke", json={"user": name}).text


def test_a_personal_server_says_that_it_started_and_leaves_a_joined_workers_gpus_alone(fleet):
    fleet.server()
    fleet.worker("w", "--gpu-ids", "0,1")
    member = fleet.home("member", CUDA_VISIBLE_DEVICES="0,1,2")
    assert member.dibs("ls").stderr.splitlines()[:3] == [
        "note: started a personal server; dibs server stop stops it",
        f"note: a site already serves this machine, under the account {account_name()}; to use that site, "
        "set DIBS_HOME to its home, or run dibs login TOKEN",
        "note: your personal server leaves that site's GPUs alone",
    ]
    assert [gpu["id"] for gpu in member.client.workers()[0]["devices"]] == ["2"]
