"""Measures labsweep's overhead: start-up, quick commands, and the driver's time and memory for each trial and job.

    python benchmarks/overheads.py [start-up] [scale] [dispatch] [large-state] [list]

`dispatch` runs on a loopback cluster that declares eight cores. To measure another installation, such as an earlier
release, set the environment variable SWEEP to its command.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from journals import compute_active_seconds, compute_utilization, read_epochs, read_events

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
EMPTY_TASK = BENCHMARK_DIRECTORY / "empty_task.py"
LARGE_TASK = BENCHMARK_DIRECTORY / "large_task.py"
LARGE_EPOCH_SECONDS = 2  # as in large_task.py
SWEEP = os.environ.get("SWEEP") or str(Path(sys.executable).with_name("sweep"))
sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))


def start_command(*arguments: object, env: dict[str, str] | None = None) -> psutil.Popen:
    command = [SWEEP, *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=os.environ | (env or {}))


def measure_command(*arguments: object, env: dict[str, str] | None = None) -> tuple[float, float]:
    """Return the seconds that `sweep` takes, and the driver's peak memory in MB."""
    start_time = time.monotonic()
    process = start_command(*arguments, env=env)
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.005 if time.monotonic() - start_time < 3 else 0.2)
    if process.returncode:
        sys.exit(f"failed: {process.args}")
    return time.monotonic() - start_time, peak_bytes / 1e6


def measure_start_up(root: Path) -> None:
    print(f"sweep --help: {statistics.median(measure_command('--help')[0] for _ in range(5)):.2f} s")
    seconds, _ = measure_command("digits", "--trials", 16, "--wandb", "offline", "--out", root / "digits")
    first_epoch_seconds = next(event["t"] for event in read_events(root / "digits", "progress") if event["epochs"])
    print(f"digits: first epoch after {first_epoch_seconds:.1f} s, done after {seconds:.1f} s")


def measure_scaling(root: Path) -> None:
    for trial_count in (200, 2000):
        directory = root / str(trial_count)
        options = ("--trials", trial_count, "--wandb", "offline", "--out", directory)
        seconds, peak_megabytes = measure_command(EMPTY_TASK, *options)
        trial_milliseconds = compute_active_seconds(directory) / trial_count * 1000
        print(
            f"{trial_count} empty trials: {seconds:.1f} s, {trial_milliseconds:.0f} ms a trial once started, "
            f"driver {peak_megabytes:.0f} MB"
        )
    print(f"show on 2000 trials: {statistics.median(measure_command('show', directory)[0] for _ in range(3)):.2f} s")


def measure_dispatch(root: Path) -> None:
    from clusters import start_loopback_cluster

    with start_loopback_cluster(cpu_count=8) as cluster_env:
        directory = root / "dispatch"
        measure_command(EMPTY_TASK, "--trials", 400, "--wandb", "off", "--out", directory, env=cluster_env)
        jobs_per_second = len(read_events(directory, "leg")) / compute_active_seconds(directory)
        print(f"8 workers, empty trials: {jobs_per_second:.0f} jobs a second")
        for trial_count, seed in [(100, 0), (100, 1), (100, 2), (300, 0)]:
            directory = root / f"sleeping-{trial_count}-{seed}"
            options = ("--trials", trial_count, "--seed", seed, "--epochs", 4, "--set", "sleep=0.5")
            measure_command(EMPTY_TASK, *options, "--wandb", "offline", "--out", directory, env=cluster_env)
            worker_count = len({job["worker"] for job in read_events(directory, "leg")})
            print(
                f"8 workers, {trial_count} sleeping trials: {worker_count} used, "
                f"training {compute_utilization(directory):.0%} of the time"
            )


def run_large_trial(root: Path, state_megabytes: int) -> tuple[float, float]:
    """Return the peak memory of all processes in MB, and the fraction of the trial's time spent outside its code."""
    directory = root / f"large-{state_megabytes}"
    options = ("--trials", 1, "--cpus", 1, "--wandb", "off", "--out", directory)
    process = start_command(LARGE_TASK, *options, env={"STATE_MB": str(state_megabytes)})
    peak_bytes = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in processes))
        time.sleep(0.25)
    epochs = read_epochs(directory)
    task_seconds = epochs[0]["metrics"]["setup_seconds"] + LARGE_EPOCH_SECONDS * len(epochs)
    return peak_bytes / 1e6, 1 - task_seconds / compute_active_seconds(directory)


def measure_large_state(root: Path) -> None:
    baseline_megabytes, _ = run_large_trial(root, 0)
    for state_megabytes in map(int, os.environ.get("STATE_MB", "300 2000").split()):
        peak_megabytes, overhead = run_large_trial(root, state_megabytes)
        copy_count = (peak_megabytes - baseline_megabytes) / state_megabytes - 1
        print(f"{state_megabytes} MB of state: {copy_count:.1f} further copies, {overhead:.1%} time overhead")


def measure_list(root: Path) -> None:
    from recorded import record_sweep

    original = record_sweep(root / "list" / "0", 40)
    for index in range(1, 200):
        shutil.copytree(original, original.with_name(str(index)))
    seconds = statistics.median(measure_command("list", original.parent)[0] for _ in range(3))
    print(f"list of 200 sweeps: {seconds:.2f} s")
    start_time = time.monotonic()
    with subprocess.Popen([SWEEP, "serve", original.parent], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline()
            print(f"serve on 200 sweeps: URL after {time.monotonic() - start_time:.2f} s")
            for request_number in range(1, 4):
                start_time = time.monotonic()
                urllib.request.urlopen(url).read()
                print(f"  request {request_number} of the list: {time.monotonic() - start_time:.3f} s")
        finally:
            server.terminate()


BENCHMARKS = {
    "start-up": measure_start_up,
    "scale": measure_scaling,
    "dispatch": measure_dispatch,
    "large-state": measure_large_state,
    "list": measure_list,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name](Path(temporary_directory))
