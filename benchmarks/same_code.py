"""Compares the sweep engines alone: every side sweeps the same training code, in turn on the same cores.

    python benchmarks/same_code.py --data FASHION_MNIST --workloads loop script

`loop` and `cnn` call plain_script.py's training function. `script` and `loader` run the file unchanged and read its
output. labsweep runs first, and its time is that of the whole command. Each peer then searches for a multiple of that
time, with no limit on its trials. The result is the time at which its lowest validation loss, as a mean over the
seeds, reaches labsweep's.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import spaces
import torch
from compare import BENCHMARK_DIRECTORY, SWEEP, measure_seconds
from plain_script import EPOCHS

import sweeps
from labsweep.data_modules import fashion_mnist

Curve = list[tuple[float, float]]  # of seconds and losses

TIME_FACTORS = {"optuna": 2.5, "stock-reuse": 4.5}
PEER_TRIAL_COUNT = 100_000
RESULT_FORMAT = "{:6.1f} s {:5.0f} epochs  loss {:.4f}"
TASK = f"""
import sweeps
from plain_script import train

@sweeps.task(metric="val_loss", goal="minimize", epochs={EPOCHS})
def loop(trial):
    losses = train(**trial.params)
    for _ in trial.epochs():
        trial.report(val_loss=next(losses))
"""


def run_labsweep(
    workload: str, data_path: Path, trial_count: int, seed: int, directory: Path
) -> tuple[float, int, float]:
    """Return the seconds, the number of epochs and the lowest validation loss."""
    parameters = {
        name: {"values": domain}
        if isinstance(domain, list)
        else {"min": domain[0], "max": domain[1], "distribution": "log_uniform_values"}
        for name, domain in spaces.SPACES[workload].items()
    }
    recipe, is_program = spaces.SAME_CODE[workload]
    constants = {"data": {"value": str(data_path)}, "recipe": {"value": recipe}}
    sweep_file: dict[str, object] = {"parameters": parameters | constants}
    if is_program:
        sweep_file |= {"program": "plain_script.py", "metric": {"name": "val_loss", "pattern": r"val_loss (\S+)"}}
    (directory / "sweep.yaml").write_text(json.dumps(sweep_file))
    (directory / "task.py").write_text(TASK)
    (directory / "plain_script.py").write_bytes((BENCHMARK_DIRECTORY / "plain_script.py").read_bytes())
    task = ["sweep.yaml"] if is_program else ["task.py", "--space", "sweep.yaml"]
    options = ["--trials", trial_count, "--seed", seed, "--wandb", "offline", "--out", "out"]
    seconds = measure_seconds(directory, SWEEP, *task, *options)
    summary = sweeps.show(directory / "out")
    assert summary.best
    return seconds, summary.epochs_run, summary.best.value


def run_timed_peer(side: str, workload: str, data_path: Path, seconds: float, seed: int, directory: Path) -> Curve:
    """Return the elapsed time and the loss of each epoch that ends within `seconds` of the command's start."""
    start_time = time.time()
    (losses_path := directory / "losses.txt").touch()
    arguments = side, workload, data_path, PEER_TRIAL_COUNT, seed, directory, start_time + seconds
    measure_seconds(directory, sys.executable, BENCHMARK_DIRECTORY / "peers.py", *arguments)
    rows = (map(float, line.split()) for line in losses_path.read_text().splitlines())
    return [(end - start_time, loss) for end, loss in rows if end <= start_time + seconds and math.isfinite(loss)]


def compute_mean_curve(curves: list[Curve]) -> Curve:
    """Return the mean over `curves` of the lowest loss so far, at the time of each of their epochs."""
    lowest_losses, mean_curve = [math.inf] * len(curves), []
    for seconds, loss, index in sorted((*point, index) for index, curve in enumerate(curves) for point in curve):
        lowest_losses[index] = min(lowest_losses[index], loss)
        mean_curve.append((seconds, statistics.fmean(lowest_losses)))
    return mean_curve


def compare_sides(workload: str, data_path: Path, arguments: argparse.Namespace) -> None:
    def create_directory(side: str, seed: int) -> Path:
        (directory := data_path.with_name(f"{workload}-{side}-{seed}")).mkdir()
        return directory

    def print_result(label: str, side: str, text: str) -> None:
        print(f"{label:8}{workload:7}{side:12}{text}", flush=True)

    runs = []
    for seed in arguments.seeds:
        runs.append(run_labsweep(workload, data_path, arguments.trials, seed, create_directory("ours", seed)))
        print_result(f"seed {seed}", "ours", RESULT_FORMAT.format(*runs[-1]))
    our_seconds, epoch_count, our_loss = map(statistics.fmean, zip(*runs, strict=True))
    print_result("mean", "ours", RESULT_FORMAT.format(our_seconds, epoch_count, our_loss))
    for side in arguments.peers:
        max_seconds, curves = (arguments.time_factor or TIME_FACTORS[side]) * our_seconds, []
        for seed in arguments.seeds:
            curves.append(run_timed_peer(side, workload, data_path, max_seconds, seed, create_directory(side, seed)))
            lowest_loss = min((loss for _, loss in curves[-1]), default=math.inf)
            print_result(f"seed {seed}", side, RESULT_FORMAT.format(max_seconds, len(curves[-1]), lowest_loss))
        seconds = next((seconds for seconds, loss in compute_mean_curve(curves) if loss <= our_loss), None)
        prefix, seconds = ("over ", max_seconds) if seconds is None else ("", seconds)
        print_result("mean", side, f"needs {prefix}{seconds:.1f} s for our loss: {prefix}{seconds / our_seconds:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=spaces.SAME_CODE, default=["loop", "script"])
    parser.add_argument("--peers", nargs="*", choices=TIME_FACTORS, default=list(TIME_FACTORS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13, 14, 15])
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--images", type=int, default=30_000, help="the most in each split")
    parser.add_argument("--time-factor", type=float, help=f"a peer's time over ours; by default {TIME_FACTORS}")
    arguments = parser.parse_args()
    data = fashion_mnist.load(arguments.data)
    with tempfile.TemporaryDirectory() as temp:
        tensors = []
        for split in (data.train, data.val):
            inputs, labels = split.read_inputs()[: arguments.images], split.labels[: arguments.images]
            tensors += [torch.tensor(inputs).flatten(1) / 255, torch.tensor(labels).long()]
        torch.save(tensors, data_path := Path(temp, "data.pt"))
        for workload in arguments.workloads:
            compare_sides(workload, data_path, arguments)


if __name__ == "__main__":
    main()
