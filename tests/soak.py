"""Kills the driver, a worker, a fork server or a trial at random times, then checks each finished sweep.

    python tests/soak.py [--kills 50] [--seed 0]

The default run takes several minutes. The slow tests include a short one.
"""

import argparse
import json
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from support import (
    COUNTER_TASK,
    check_counter_sweep,
    filter_running,
    list_descendants,
    read_events,
    start_cli,
    wait_until,
    write_task,
)

from sweeps.storage.sweep_directory import contains_sweep

TRIAL_COUNT = 40
# With a model, kills also occur during checkpoint writes and the export. Even trials do not pass their counter.
TASK = "import torch\n" + COUNTER_TASK.replace(
    "counter=counter", "counter=counter if trial.number % 2 else None, model=torch.nn.Linear(400, 400)"
)
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def wait_for_kill_time(driver, directory, rng):
    if rng.random() < 0.25:  # during start-up, but not before the driver has installed its signal handlers
        wait_until(lambda: driver.poll() is not None or list_descendants(driver))
        time.sleep(rng.uniform(0, 6))
    else:
        event_count = len(read_events(directory)) + rng.randint(2, 40)
        wait_until(lambda: len(read_events(directory)) >= event_count or driver.poll() is not None, 120)
        time.sleep(rng.uniform(0, 0.3))


def kill_random_process(driver, rng):
    """Return "worker", or the name of the signal sent to `driver`, or None if the target had already exited."""
    try:
        children = list_descendants(driver)
        tune_workers = [child for child in children if child.name().startswith("ray::") and child.children()]
        workers = tune_workers + [child for worker in tune_workers for child in worker.children(recursive=True)]
        if workers and rng.random() < 0.5:
            rng.choice(workers).kill()
            return "worker"
    except psutil.NoSuchProcess:
        return None
    if driver.poll() is not None:
        return None
    signal_number = rng.choice(SIGNALS)
    driver.send_signal(signal_number)
    _, stderr = driver.communicate(timeout=15)
    assert "Traceback" not in stderr, stderr
    assert driver.returncode in (0, 130, -signal_number), stderr
    wait_until(lambda: not filter_running(children), 10)
    return signal_number.name


def start_driver(task, directory, rng):
    if contains_sweep(directory):
        arguments = ("resume", directory)
    else:
        seed = rng.getrandbits(30)
        arguments = (task, "--trials", TRIAL_COUNT, "--out", directory, "--seed", seed, "--wandb", "offline")
    return start_cli(*arguments, "--json", env={"EPOCH_SECONDS": 0.05, "CUDA_VISIBLE_DEVICES": ""})


def run_sweep_with_kills(task, directory, rng, max_kill_count):
    """Run one sweep to its end and check it. Return the number of kills of each type."""
    kill_counts = Counter()
    driver = start_driver(task, directory, rng)
    try:
        while kill_counts.total() < max_kill_count:
            wait_for_kill_time(driver, directory, rng)
            if driver.poll() is not None:
                break
            if kill_type := kill_random_process(driver, rng):
                kill_counts[kill_type] += 1
                if kill_type != "worker":
                    driver = start_driver(task, directory, rng)
        stdout, stderr = driver.communicate(timeout=300)
    finally:
        driver.kill()
    assert driver.returncode == 0, stderr
    summary = json.loads(stdout)
    check_counter_sweep(summary, TRIAL_COUNT)
    assert not any(trial["error"] for trial in summary["trials"])
    assert len(list(directory.glob("wandb/offline-run-*"))) == TRIAL_COUNT
    assert (directory / "report.html").exists() and len(list(directory.glob("checkpoints/*"))) == 3
    return kill_counts


def run_soak(directory, kill_count, seed):
    """Run sweeps in `directory` until `kill_count` processes have been killed. Return the count of each type."""
    rng = random.Random(seed)
    task = write_task(directory, TASK)
    kill_counts, sweep_count = Counter(), 0
    while (remaining_count := kill_count - kill_counts.total()) > 0:
        sweep_count += 1
        kill_counts += run_sweep_with_kills(task, Path(directory, f"sweep-{sweep_count}"), rng, remaining_count)
        print(f"sweep {sweep_count} passed; kills so far: {dict(kill_counts)}", flush=True)
    return kill_counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        kill_counts = run_soak(directory, arguments.kills, arguments.seed)
    assert arguments.kills < 20 or kill_counts["worker"], "no Ray worker process was found"


if __name__ == "__main__":
    main()
