"""--ranks, with real DistributedDataParallel on gloo."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import LOCAL, run_cli, run_cli_json, write_task

import sweeps

DDP = """
import os, signal, torch, sweeps
from pathlib import Path
from torch import distributed as dist

@sweeps.task(space={"lr": sweeps.Float(0.01, 0.3)}, metric="loss", goal="minimize", epochs=4, eta=2)
def train(trial):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    assert (rank, dist.get_world_size()) == (int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), trial.params["lr"], momentum=0.5)
    split = torch.randperm(99)
    dist.broadcast(rank_0_split := split.clone(), 0)
    assert torch.equal(split, rank_0_split)
    sampler = torch.utils.data.DistributedSampler(split)
    if rank == 0:
        trial.report(loss=0)  # not an epoch, and the other rank must not count it
    try:
        for epoch in trial.epochs(model=model, optimizer=optimizer):
            with open("trained", "a") as file:
                print(trial.number, rank, epoch, file=file)
            if (rank, epoch) == (1, 3) and os.environ.get("FAULT") and not Path("failed_trial.txt").exists():
                Path("failed_trial.txt").write_text(str(trial.number))
                if os.environ["FAULT"] == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
            if (rank, epoch, os.environ.get("FAULT")) == (1, 3, "error"):  # in each attempt, as a retry checks it
                1 / (Path("failed_trial.txt").read_text() != str(trial.number))
            inputs = torch.randn(16, 3)  # each rank draws its own, so each has a state to restore
            sampler.set_epoch(epoch)
            optimizer.zero_grad()
            (loss := (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()).backward()
            optimizer.step()
            dist.all_reduce(loss := loss.detach())
            trial.report(loss=loss if rank == 0 else -1)
    finally:
        dist.barrier()
        dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_pause_and_recover_together_and_export_without_a_prefix():
    write_task(".", DDP)
    options = ("task.py", "--ranks", 2, "--trials", 3, "--seed", 0, *LOCAL)
    expected = run_cli_json(*options, "--out", "expected")
    Path("trained").unlink()
    recovered = run_cli_json(*options, "--out", "recovered", env={"FAULT": "kill"})
    assert [trial["history"] for trial in recovered["trials"]] == [trial["history"] for trial in expected["trials"]]
    assert {trial["state"] for trial in expected["trials"]} == {"complete", "pruned"} and expected["best"]["value"] > 0
    trained = [line.split() for line in Path("trained").read_text().splitlines()]
    number = Path("failed_trial.txt").read_text()
    epochs = "".join(epoch for trial, rank, epoch in trained if (trial, rank) == (number, "1"))
    assert epochs in ("12334", "123234")  # the second epoch is saved only if the save is cheap relative to it
    weights = safetensors.torch.load_file("recovered/best/model.safetensors")
    assert weights.keys() == {"weight", "bias"}
    torch.testing.assert_close(sweeps.load("recovered")(torch.eye(3)), weights["weight"].T + weights["bias"])


@pytest.mark.slow
def test_error_on_one_rank_fails_only_its_trial_on_ray():
    write_task(".", DDP)
    Path("sitecustomize.py").write_text("import joblib; joblib.cpu_count = lambda: 4")  # two trials at once
    env = {"FAULT": "error", "PYTHONPATH": Path.cwd()}
    summary = run_cli_json("task.py", "--ranks", 2, "--trials", 6, "--wandb", "off", "--out", "out", env=env)
    assert [trial["error"] for trial in summary["trials"] if trial["error"]] == [
        "Rank 1: ZeroDivisionError: division by zero"
    ]
    assert "only rank" in run_cli("debug", "out", "--trial", 0).stderr


@pytest.mark.slow
def test_concurrent_torchrun_programs_get_distinct_ports():
    Path("train.py").write_text(
        "import os, sys, time, torch.distributed as dist\n"
        "dist.init_process_group('gloo'); time.sleep(3); dist.barrier()\n"
        "if dist.get_rank() == 0: print('port', os.environ['MASTER_PORT'])"
    )
    Path("sweep.yaml").write_text(
        "{command: [torchrun, --nproc-per-node=2, train.py, '${args}'], parameters: {x: {values: [1, 2]}},"
        " metric: {name: port, pattern: 'port (\\d+)'}}"
    )
    ports = {trial["best_value"] for trial in run_cli_json("sweep.yaml", "--trials", 2, *LOCAL)["trials"]}
    assert len(ports - {None}) == 2


FOLLOWER_STATE_TASK = """
import os, signal, time, torch, sweeps
from pathlib import Path
from torch import distributed as dist

@sweeps.task(space={"storage": sweeps.Choice(["variable", "file"])}, metric="count", goal="minimize", epochs=4)
def train(trial):
    dist.init_process_group("gloo")
    storage, count, path = trial.params["storage"], 0, trial.folder / "count"
    for epoch in trial.epochs():
        time.sleep(0.9)  # long enough for a checkpoint after each epoch
        if dist.get_rank() == 1:
            count += storage == "variable"
            with path.open("a") as file:
                file.write("x")
            if epoch == 3 and not Path(storage).exists():
                Path(storage).touch()
                os.kill(os.getpid(), signal.SIGKILL)
        total = torch.tensor(dist.get_rank() and (count or len(path.read_text())))
        dist.all_reduce(total)
        trial.report(count=total)
"""


@pytest.mark.slow
def test_unlisted_state_on_rank_1_survives_a_kill():
    summary = run_cli_json(write_task(".", FOLLOWER_STATE_TASK), "--ranks", 2, "--trials", 2, "--no-early-stop", *LOCAL)
    assert [[epoch["count"] for epoch in trial["history"]] for trial in summary["trials"]] == [[1, 2, 3, 4]] * 2
    assert Path("variable").exists() and Path("file").exists()
