"""Compares the wall-clock time and test accuracy of labsweep and its peers, run in turn on the same cores.

    python benchmarks/compare.py empty --trials 200
    python benchmarks/compare.py softmax fashion --data FASHION_MNIST
    python benchmarks/compare.py tutorial cifar --data CIFAR10

`empty`, `softmax` and `tutorial` give every side the same model, space, trial count and maximum epoch. `fashion` and
`cifar` are the built-in tasks with their defaults; `cifar` is compared with the peers' `tutorial`. Images are decoded
before timing starts. The side `ours-plain` trains as the peers do: full epochs, without weight averaging.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from journals import compute_utilization

import sweeps
from labsweep.data_modules import cifar10, fashion_mnist
from labsweep.models import tasks
from sweeps.classification.evaluation import predict_split
from sweeps.classification.metrics import compute_scores
from sweeps.classification.splits import Split
from sweeps.commands.export import export

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
SWEEP = str(Path(sys.executable).with_name("sweep"))
SIDES = ["ours", "ours-plain", "optuna", "stock-reuse", "stock"]
DATA_MODULES = {"softmax": fashion_mnist, "fashion": fashion_mnist, "tutorial": cifar10, "cifar": cifar10}
PLAIN_TRAINING_FLAGS = ["--set", "first_share=1", "--set", "average=false"]
BUILT_IN_TASKS = ("fashion", "cifar")


def write_arrays(data: sweeps.Data, path: Path) -> None:
    """Write the decoded images for every side, with 20% of the training data held out for validation."""
    assert data.test
    inputs = np.concatenate([data.train.read_inputs(), data.val.read_inputs()])
    labels = np.concatenate([data.train.labels, data.val.labels])
    train, val = Split.from_store(inputs, labels).split_holdout(0.2)
    splits = {"train": train, "val": val, "test": data.test}
    arrays = {f"{name}_images": split.read_inputs() for name, split in splits.items()}
    arrays |= {f"{name}_labels": split.labels for name, split in splits.items()}
    np.savez(path, allow_pickle=False, mean=data.info.mean, std=data.info.std, **arrays)


def measure_seconds(working_directory: Path, *command: object) -> float:
    start_time = time.monotonic()
    result = subprocess.run(list(map(str, command)), cwd=working_directory, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr[-3000:]}")
    return time.monotonic() - start_time


def format_result(seconds: float, epoch_count: int, accuracy: float | None) -> str:
    return f"{seconds:7.1f} s  {epoch_count:4} epochs" + (f"  test {accuracy:.4f}" if accuracy else "")


def run_peer(
    side: str, workload: str, data_path: Path, trial_count: int, seed: int, directory: Path
) -> tuple[float, dict[str, Any]]:
    """Return the seconds that peers.py takes, and its result."""
    arguments = (side, workload, data_path, trial_count, seed, directory)
    seconds = measure_seconds(directory, sys.executable, BENCHMARK_DIRECTORY / "peers.py", *arguments)
    return seconds, json.loads((directory / "result.json").read_text())


def run_labsweep(
    workload: str,
    data_path: Path | None,
    trial_count: int,
    seed: int,
    directory: Path,
    gpu_count: int = 0,
    is_plain: bool = False,
) -> str:
    """Run a sweep in `directory`, and return its line of the results."""
    task: list[object]
    if workload == "empty":
        task = [BENCHMARK_DIRECTORY / "empty_task.py"]
    elif workload in BUILT_IN_TASKS:
        task = [workload, "--keep", 8, *(["--data", data_path] if data_path else [])]  # retains the baseline's weights
    else:
        space_path = directory / "metric.yaml"
        space_path.write_text("metric: {name: val_loss}")
        arrays_path = directory.with_name(f"{workload}.npz")
        task = [f"{BENCHMARK_DIRECTORY / 'our_tasks.py'}:{workload}", "--data", arrays_path, "--space", space_path]
    out = directory / "out"
    options = ["--trials", trial_count, "--seed", seed, "--wandb", "offline", "--gpus", gpu_count, "--out", out]
    seconds = measure_seconds(directory, SWEEP, *task, *options, *(PLAIN_TRAINING_FLAGS if is_plain else ()))
    summary = sweeps.show(out)
    assert summary.best
    line = format_result(seconds, summary.epochs_run, summary.best.test["accuracy"] if summary.best.test else None)
    if workload in BUILT_IN_TASKS:
        line += f"  validation {summary.best.value:.4f}  training {compute_utilization(out):.0%} of the time"
        line += f"; baseline: test {compute_baseline_accuracy(workload, data_path, summary):.4f}"
        line += f"  validation {summary.trials[0].best_value:.4f}"
    return line


def compute_baseline_accuracy(workload: str, data_path: Path | None, summary: sweeps.Summary) -> float:
    """Evaluate trial 0 on the test split. The sweep itself evaluates only its best trial there."""
    assert summary.dir
    data = DATA_MODULES[workload].load(data_path)
    weights = safetensors.torch.load_file(export(summary.dir, trial=0))
    predictor, _ = getattr(tasks, workload).create_exporter().build_model(summary.trials[0].params, data, weights, 1)
    return compute_scores(predict_split(predictor, data.test, data.info), torch.tensor(data.test.labels))["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=["empty", *DATA_MODULES])
    parser.add_argument("--data", type=lambda text: Path(text).absolute())
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--keep-in", type=lambda text: Path(text).absolute(), help="a new directory for the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp:
        root = arguments.keep_in or Path(temp)
        root.mkdir(exist_ok=True)
        for workload in set(arguments.workloads) - {"empty"}:
            write_arrays(DATA_MODULES[workload].load(arguments.data), root / f"{workload}.npz")
        for seed, workload, side in itertools.product(arguments.seeds, arguments.workloads, arguments.sides):
            if (side != "ours" and workload in BUILT_IN_TASKS) or (side, workload) == ("ours-plain", "empty"):
                continue
            directory = root / f"{workload}-{side}-{seed}"
            directory.mkdir()
            if side.startswith("ours"):
                line = run_labsweep(
                    workload, arguments.data, arguments.trials, seed, directory, is_plain=side == "ours-plain"
                )
            else:
                seconds, result = run_peer(side, workload, root / f"{workload}.npz", arguments.trials, seed, directory)
                line = format_result(seconds, result["epochs"], result["accuracy"])
            print(f"seed {seed}  {workload:9}{side:12}{line}", flush=True)


if __name__ == "__main__":
    main()
