"""Real PyTorch Lightning, on two workers with CPUs."""

import os
from pathlib import Path

import pytest

from dibs.integrations.slurm import main
from dibs.system import slurm_launchers
from tests.support.environments import environment
from tests.support.live_site import until

TRAIN = """
import os, time
from pathlib import Path

import pytorch_lightning as lightning
import torch

restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_start(self):
        self.first_step = self.global_step

    def training_step(self, batch, index):
        if not restarts and self.global_step >= 3:
            Path(f"training.{self.global_rank}").touch()
            # Lightning's handler waits for all ranks, so it hangs if one is exchanging gradients just then.
            while not self.trainer.received_sigterm:
                time.sleep(0.05)
        return ((self.layer(batch) - 2 * batch) ** 2).mean()


model = Line()
trainer = lightning.Trainer(accelerator="cpu", num_nodes=2, devices=1, strategy="ddp", max_steps=200)
trainer.fit(model, torch.utils.data.DataLoader(torch.linspace(-1, 1, 64).unsqueeze(1), batch_size=8))
weight = model.layer.weight.item()
facts = os.environ["DIBS_WORKER"], trainer.world_size, restarts, model.first_step >= 3, weight
Path(f"done.{trainer.global_rank}").write_text(" ".join(map(str, facts)))
"""
SCRIPT = """#!/bin/bash
#SBATCH --nodes=2 --exclude=node3 --ntasks-per-node=1 --time=30 --signal=SIGUSR1@90
#SBATCH --output=out --open-mode=append
export GLOO_SOCKET_IFNAME=lo
srun {python} train.py
"""


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_lightning_trains_on_two_nodes_and_requeues_itself_when_it_is_warned(apart, tmp_path):
    Path("train.py").write_text(TRAIN)
    Path("job.sh").write_text(SCRIPT.format(python=environment("lightning") / "bin/python"))
    slurm_launchers.write(str(tmp_path), main.COMMANDS)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = apart.client.job(apart.dibs("submit", "--sbatch", "job.sh", env=path).stdout.strip())
    until(lambda: len(list(Path().glob("training.*"))) == 2 or job.refresh().state == "failed", 240)
    assert job.refresh().state == "running", Path("out").read_text()

    # The limit is raised again in good time, so that the second attempt gets no warning.
    apart.dibs("update", job.id, "--time", "91s")
    until(lambda: "SIGUSR1" in Path("out").read_text() or "auto-requeue signal" in Path("out").read_text())
    apart.dibs("update", job.id, "--time", "30m")
    assert job.wait(timeout="300s").state == "succeeded", Path("out").read_text()
    first, second = (Path(f"done.{rank}").read_text().split() for rank in (0, 1))
    assert {first[0], second[0]} == {"node1", "node2"} and first[1:4] == ["2", "1", "True"]
    assert first[1:] == second[1:] and float(first[4]) == pytest.approx(2, abs=0.01)
