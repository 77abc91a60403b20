"""Quotas, groups and time limits, through the commands of an admin and a member."""

import pytest

from tests.support.fleet import Fleet


@pytest.mark.soak
def test_an_admin_sets_quotas_and_groups_and_a_member_is_held_to_them(tmp_path):
    fleet = Fleet(tmp_path)
    try:
        site = fleet.leader = fleet.home("server")
        flags = ("--listen", "127.0.0.1:0", "--shared", "--no-isolation", "--max-booking-length", "1h")
        site.dibs("server", "start", "--cpu", "4", "--mem", "4GiB", "--gpu-ids", "0,1", *flags)
        ada = fleet.person("ada")
        check_quotas(site, ada)
        check_groups(site, ada)
        before = site.json("group", "ls"), site.json("quota", "ls")
        site.dibs("server", "restart")
        assert (site.json("group", "ls"), site.json("quota", "ls")) == before
    finally:
        fleet.close()


def refusal(site, *words):
    done = site.dibs(*words, status=None)
    assert done.returncode and "Traceback" not in done.stderr
    return done.stderr


def check_quotas(site, ada):
    assert "has never seen adda" in site.dibs("quota", "set", "adda", "--weight", "9").stderr
    assert "adda" not in [one["user"] for one in site.json("usage")["users"]]
    site.dibs("quota", "rm", "adda")
    assert "has no quota" in refusal(site, "quota", "rm", "adda")
    assert "--max-time: must be more than 0" in refusal(site, "quota", "set", "ada", "--max-time", "0")

    site.dibs("quota", "set", "--default", "--gpu", "1", "--mem", "2GiB", "--max-time", "1h")
    site.dibs("quota", "set", "ada", "--gpu", "none", "--max-booking-length", "none", "--max-grace", "0")
    default, own = site.json("quota", "ls")
    assert (default["user"], default["time_limits_s"]) == (
        "*",
        {"max_time": 3600, "max_booking_length": 3600},
    )
    assert (own["limits"], own["time_limits_s"]) == ({"mem": 2**31}, {"max_time": 3600, "max_grace": 0})
    submitted = ada.dibs("submit", "--hold", "true")
    assert "time limit of 1h, which is the default quota's max_time" in submitted.stderr
    job = ada.json("show", submitted.stdout.strip())
    assert (job["time_s"], job["needs"]["mem"]) == (3600, 2**30)
    ada.dibs("cancel", job["id"])
    assert "max_time of 1h" in refusal(ada, "retry", job["id"], "--time", "2h")
    assert "max_booking_length is 1h" in refusal(site, "book", "add", "--at", "+1d", "--for", "2h")


def check_groups(site, ada):
    assert "needs the role admin" in refusal(ada, "group", "set", "mine", "--members", "ada")
    assert "its quota is 1 GPU" in refusal(site, "group", "set", "one", "--gpu", "1", "--guarantee", "gpu=2")
    site.dibs("group", "set", "one", "--members", "ada", "--guarantee", "gpu=2")
    assert (
        "cannot all be kept"
        in site.dibs("group", "set", "two", "--members", "ada", "--guarantee", "gpu=1").stderr
    )
    assert [one["groups"] for one in site.json("user", "ls") if one["user"] == "ada"] == [["one", "two"]]
    assert "ada is in several groups: one, two" in refusal(ada, "submit", "true")
    assert ada.json("show", ada.submit("--hold", "--group", "two", "true"))["group"] == "two"
    ada.env["DIBS_GROUP"] = "one"
    assert ada.json("show", ada.submit("--hold", "true"))["group"] == "one"
    ada.dibs("book", "add", "--gpu", "1", "--for", "2h", "--group", "one")
    site.dibs("group", "rm", "two")
    (group,) = ada.json("group", "ls")
    assert (group["name"], group["used"]) == ("one", {"cpu": 1, "gpu": 1, "mem": 2**30})
