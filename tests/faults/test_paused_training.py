"""A real PyTorch run gives the same weights if it is paused, and its server and worker are killed."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.environments import environment
from tests.support.live_site import kill, until
from tests.support.pauses import await_phase

# It stays in each epoch until the test has made that epoch's file, so that every fault hits the training.
TRAIN = """
import hashlib, os, sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_num_threads(2)
inputs = torch.randn(2048, 64)
data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), 16, shuffle=True, num_workers=2)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 1))
optimiser = torch.optim.Adam(model.parameters())
for epoch in range(int(sys.argv[2])):
    open(f"{sys.argv[1]}.{epoch}.began", "w").close()
    for x, y in data:
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
    while sys.argv[1] == "paused" and not os.path.exists(f"{epoch}.over"):
        model(inputs[:0])
print(hashlib.sha256(str([one.tolist() for one in model.parameters()]).encode()).hexdigest())
"""
EPOCHS = 8


@pytest.mark.soak
def test_the_weights_are_identical_with_and_without_pauses_and_kills(site):
    def train(name):
        return site.client.submit(
            [f"{environment('lightning')}/bin/python", "-c", TRAIN, name, EPOCHS], cpu=2
        )

    def change(verb, victim):
        """Kills a process just after the change is stored, and so at some step of carrying it out."""
        pids = {"server": [site.server_pid], "worker": [until(lambda: site.worker_pid)], None: []}[victim]
        with site.http() as http, ThreadPoolExecutor(1) as thread:
            thread.submit(http.post, f"/v1/jobs/{verb}", json={"ids": [job.id]})
            while bool((job.refresh().info["pause"] or {}).get("by")) != (verb == "pause"):
                pass
            kill(*pids)
        site.dibs("ls")

    plain, rng = train("plain").wait(300), random.Random(0)
    job = train("paused")
    for epoch in range(EPOCHS):
        until(Path(f"paused.{epoch}.began").exists, 120)
        time.sleep(rng.uniform(0, 0.2))
        victims = [None, "server", "worker"]
        change("pause", victims[epoch % 3])
        await_phase(job, "paused")
        change("resume", victims[epoch // 3])
        await_phase(job, None)
        Path(f"{epoch}.over").touch()
    assert (job.wait(300).state, len(job.info["attempts"])) == ("succeeded", 1)
    assert job.logs() == plain.logs() and len(plain.logs()) == 65
