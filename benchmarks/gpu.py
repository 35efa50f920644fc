"""Runs every check and benchmark that needs a GPU.

    python benchmarks/gpu.py [--data CIFAR10]

Checks that training on CUDA gives the CPU's results and that a paused trial resumes correctly there, then
compares the throughput with a DataLoader loop's. With --data it also times `sweep cifar --gpus 1 --trials 40`,
which is the only part that needs Ray and Optuna.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from throughput import CASES, compare_all_models, make_learnable_data

import sweeps
from labsweep.data_modules import cifar10
from sweeps.executors.inline import InlineExecutor
from sweeps.protocol.job import EpochReport, Job
from sweeps.protocol.messages import Message, ProcessMessage
from sweeps.space.space import Params


def train_trial(task: sweeps.Task, params: Params, data: Any, device: torch.device, stops: list[int]) -> dict[str, Any]:
    """Train one trial, restoring it from a checkpoint after each epoch in `stops`. Return its last metrics."""
    reports: list[EpochReport] = []

    def collect_report(worker: str, message: Message) -> None:
        if isinstance(message, ProcessMessage):
            reports.append(message.report)

    with tempfile.TemporaryDirectory() as directory:
        executor = InlineExecutor(task, data, device, thread_count=4, staging_directory=Path(directory))
        executor.poll_messages(collect_report, 0)  # the first message is WorkerUp
        for start_epoch, stop_epoch in itertools.pairwise([0, *stops]):
            checkpoints = [f"{directory}/{report.checkpoint_name}" for report in reports if report.checkpoint_name]
            job = Job(
                trial=0,
                params=params,
                seed=0,
                start_epoch=start_epoch,
                stop_epoch=stop_epoch,
                last_epoch=3,
                checkpoint_path=checkpoints[-1] if start_epoch else None,
                thread_count=4,
            )
            executor.start_job("", job)
            executor.poll_messages(collect_report, 0)
    return [epoch for report in reports for epoch in report.epochs][-1]["metrics"]


def check_saved_tensors(device: torch.device) -> None:
    @sweeps.task(space={}, metric="loss", goal="minimize", epochs=3)
    def accumulate_noise(trial: sweeps.Trial) -> None:
        for _ in trial.epochs(model=torch.nn.Linear(1, 1).to(device)):
            trial.state["sum"] = trial.state.get("sum", 0) + torch.rand(4, device=device)
            trial.report(loss=trial.state["sum"].sum())

    np.testing.assert_equal(*(train_trial(accumulate_noise, {}, None, device, stops) for stops in ([3], [1, 3])))


def check_against_cpu(device: torch.device) -> None:
    for task, model, shape, pinned_params in CASES:
        fixed_params = {"model": model, "first_share": 1.0} | {
            name: pinned_params[name] for name in pinned_params.keys() & {"lean"}
        }
        data = make_learnable_data(shape, 3000)
        space = task.select_model(model).add_optional_parameters(fixed_params).build_space("cpu")
        params = space.pin_values(fixed_params).get_baseline()
        runs = ((torch.device("cpu"), [3]), (device, [3]), (device, [1, 3]))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            losses = [train_trial(task, params, data, run_device, stops)["val_loss"] for run_device, stops in runs]
        print(f"{model:9} validation loss on the CPU, the device, and the device with a pause: {np.round(losses, 4)}")
        assert losses[0] < 2, "the loss did not decrease, so equal losses would prove nothing"
        np.testing.assert_allclose(losses[1], losses[0], rtol=0.1, atol=0.05)
        np.testing.assert_allclose(losses[2], losses[1], rtol=1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=lambda text: Path(text).absolute())
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu tests this script without a GPU")
    arguments = parser.parse_args()
    is_cuda = arguments.device.type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch finds no GPU.")
    check_saved_tensors(arguments.device)
    check_against_cpu(arguments.device)
    compare_all_models(arguments.device)
    if arguments.data:
        from compare import run_labsweep

        cifar10.load(arguments.data)  # decodes the images before timing starts
        with tempfile.TemporaryDirectory() as directory:
            print("cifar", run_labsweep("cifar", arguments.data, 40, 0, Path(directory), gpu_count=int(is_cuda)))


if __name__ == "__main__":
    main()
