"""Short trials of a script that imports torch and torchvision: a sweep, against a new Python for each trial.

    python benchmarks/programs.py [--trials 100]
    python benchmarks/programs.py --working-directory

A new Python for each trial is what `wandb agent` starts. Both sides use every core, train every trial in full and give
the script the real W&B client in offline mode, which spares the agent's side the server's round trips.

With --working-directory, it instead times the creation of a trial's working directory, for a project with 2,000 source
files beside a data set of a million files.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sweeps.executors.resources import count_usable_cores
from sweeps.programs.files.fill_lock import FillLock
from sweeps.programs.files.isolation import IsolationConfig, open_trial_files
from sweeps.programs.files.layout import ProjectLayout

SCRIPT = """
import argparse
import torch, torchvision, wandb

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
wandb.init(config=(args := parser.parse_args()))
torch.manual_seed(0)
images = torchvision.transforms.functional.normalize(torch.rand(256, 1, 8, 8), [0.5], [0.3]).flatten(1)
model = torch.nn.Linear(64, 2)
optimizer = torch.optim.SGD(model.parameters(), args.lr)
for epoch in range(3):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), (images[:, 0] > 0).long())
    loss.backward()
    optimizer.step()
    wandb.log({"loss": loss.item()})
"""
SWEEP_FILE = "{program: train.py, metric: {name: loss}, parameters: {lr: {min: 0.001, max: 1.0}}}"
SWEEP_OPTIONS = (["--wandb=off"], ["--wandb=offline"], ["--wandb=off", "--executor=local"])


def time_commands(commands: list[list[str]], project: Path, variables: dict[str, str]) -> float:
    """Run the commands, one for each core at a time, and return the seconds that they took in all."""
    options = {"cwd": project, "env": os.environ | variables, "check": True, "capture_output": True}
    start_time = time.monotonic()
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        list(pool.map(lambda command: subprocess.run(command, **options), commands))
    return time.monotonic() - start_time


def compare_with_agent(project: Path, trial_count: int) -> None:
    (project / "train.py").write_text(SCRIPT)
    (project / "sweep.yaml").write_text(SWEEP_FILE)
    scripts = [[sys.executable, "train.py", f"--lr={random.uniform(0.001, 1)}"] for _ in range(trial_count)]
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}
    agent_seconds = time_commands(scripts, project, variables)
    print(f"{'a new Python for each':35} {agent_seconds:6.1f} s")
    sweep = [str(Path(sys.executable).with_name("sweep")), "sweep.yaml", f"--trials={trial_count}", "--no-early-stop"]
    for options in SWEEP_OPTIONS:
        seconds = time_commands([sweep + options], project, {})
        print(f"sweep {' '.join(options):29} {seconds:6.1f} s, {agent_seconds / seconds:.1f} times as fast")


def time_working_directory(project: Path) -> None:
    for index in range(2000):
        (package := project / f"src/package{index // 20}").mkdir(parents=True, exist_ok=True)
        (package / f"module{index}.py").write_text(SCRIPT * 8)
    for class_index in range(1000):
        (directory := project / f"images/train/{class_index}").mkdir(parents=True)
        (directory / "0.jpg").touch()
        for index in range(1, 1000):
            os.link(directory / "0.jpg", directory / f"{index}.jpg")  # A million inodes would take minutes.
    (session_directory := project.with_name("session")).mkdir()
    durations = []
    for trial_number in range(11):
        config = IsolationConfig(
            trial_number=trial_number,
            layout=ProjectLayout(root=str(project)),
            sources={},
            session_directory=session_directory,
            record_directory=session_directory,
            output_directory=session_directory / "output",
            start_time=time.time(),
        )
        start_time = time.monotonic()
        with open_trial_files(config, FillLock(session_directory)):
            durations.append(time.monotonic() - start_time)
    print(f"first trial, with the snapshot  {durations[0]:.2f} s")
    print(
        f"10 further trials               {statistics.median(durations[1:]):.2f} s, at most {max(durations[1:]):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--working-directory", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        (project := Path(directory, "project").resolve()).mkdir()
        if arguments.working_directory:
            time_working_directory(project)
        else:
            compare_with_agent(project, arguments.trials)


if __name__ == "__main__":
    main()
