"""Actions under other accounts, in containers, and on workers that are too old for them."""

import pytest

from dibs.config.settings import Size, WorkerSettings
from dibs.model.protocol.worker_messages import Files, Start
from dibs.server.engine.start_message import too_old
from dibs.system.home import Home
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.users.protocol import Attach
from dibs.worker.users.run_as import RunAs
from tests.server.fleet import test_accounts
from tests.support.actions import Link, run
from tests.support.remote_execution import BuildClient
from tests.worker.containers import test_containers

lab, site = test_accounts.lab, test_containers.site
BUILDS = "--remote-execution", "127.0.0.1:0"


def test_neither_an_old_worker_nor_an_old_user_agent_gets_an_action(tmp_path):
    start = Start((1, 0, 1), (), ["true"], "/", b"{}", {}, 0, 0, user="ada", files=Files(action=True))
    assert "cannot run a build's actions" in too_old(start, "w", "0.1.0") and not too_old(start, "w", "0.2.0")
    run_as = RunAs(Home(tmp_path), WorkerSettings(name="w"), Gpus(Size(), ""), lambda: None)
    run_as._attached["ada"], run_as._agents["ada"] = (None, "/home/ada"), Attach("/home/ada")
    assert run_as.launch(start).detail == "ada's agent on w is too old for a build's actions"


@pytest.mark.soak
def test_an_action_runs_by_the_same_rules_under_every_account(lab):
    lab.leader.dibs("server", "restart", *BUILDS)
    lab.worker("root", site=lab.account("root", logs_in=False))
    lab.worker("attached", site=lab.account("svc"))
    lab.account("ada").dibs("worker", "attach")
    lab.worker("shared", "--shared", site=lab.account("bob"))
    client = BuildClient.of(lab.leader).with_token(lab.token("user", "ada"))
    for worker, account in (("root", "ada"), ("attached", "ada"), ("shared", "bob")):
        script = "(cat l; id -un; echo ${HOME-none}) >a/out; ln -s ../../x a/link"
        inputs, outputs = {"f": "in ", "l": Link("f")}, ["a/out", "a/link", "absent"]
        result = run(client, script, inputs=inputs, output_paths=outputs, platform={"name": worker}).result
        assert client.read(result.output_files[0].digest).decode() == f"in {account}\nnone\n"
        assert [one.target for one in result.output_symlinks] == ["../../x"]


@pytest.mark.soak
def test_an_action_runs_in_its_container_image(site):
    site.dibs("server", "restart", *BUILDS)
    client, platform = BuildClient.of(site), {"container-image": f"docker://{test_containers.IMAGE}"}
    options = {"inputs": {"d": {"in": "given "}}, "working_directory": "d", "output_paths": ["out"]}
    result = run(client, "(cat in /note; echo $A) >out", platform=platform, env={"A": "!"}, **options).result
    assert client.read(result.output_files[0].digest) == b"given first!\n"
