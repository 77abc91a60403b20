"""An attached user's jobs are confined too, although that user's own processes start them."""

import pytest

from dibs.config.settings import Size, WorkerSettings
from dibs.model.protocol.worker_messages import Start
from dibs.system.home import Home
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.users.protocol import Attach
from dibs.worker.users.run_as import RunAs
from tests.server.fleet import test_accounts
from tests.support import cuda
from tests.support.nvml import FakeNvml

lab = test_accounts.lab


@pytest.mark.soak
def test_an_attached_users_job_is_pinned_and_fenced(lab):
    gpus = cuda.add_gpus(lab.namespace, FakeNvml(lab.folder / "nvml")) | {"CUDA_VISIBLE_DEVICES": "0,1"}
    svc, ada = lab.account("svc"), lab.account("ada")
    svc.env |= gpus
    lab.worker("w", "--enforce", site=svc)
    ada.dibs("worker", "attach")
    done = ada.dibs("run", "--shell", "id -un; env -u OMP_NUM_THREADS nproc; cat /dev/nvidia0", status=1)
    assert done.stdout.split() == ["ada", "1"] and "denied" in done.stderr


@pytest.mark.soak
def test_a_user_agent_that_would_confine_nothing_gets_no_jobs(tmp_path):
    run_as = RunAs(Home(tmp_path), WorkerSettings(name="w", enforce=True), Gpus(Size(), ""), lambda: None)
    run_as._attached["ada"], run_as._agents["ada"] = (None, "/home/ada"), Attach("/home/ada")
    refusal = run_as.launch(Start((1, 0, 1), (), ["true"], "/", b"{}", {}, 0, 0, user="ada"))
    assert refusal.detail == "ada's agent on w is too old for --enforce"
