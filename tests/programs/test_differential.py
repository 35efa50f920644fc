"""Each trial of a pausing sweep gives what a plain run with its parameters gives, for generated scripts."""

import os
import random
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from file_operations import PRELUDE, generate_file_operations
from support import LOCAL, read_events, run_cli_json
from wandb_operations import PLAIN_RUN_ENVIRONMENT, generate_wandb_operations

SWEEP_FILE = """
program: train.py
method: grid
metric: {name: loss, goal: minimize}
early_terminate: {type: hyperband, min_iter: 1, max_iter: 3}
parameters:
  x: {values: [0.5, 0.25, 0.75]}
"""
SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEED_COUNT", 4)))


def generate_project(seed, directory):
    rng = random.Random(seed)
    files, tracking = generate_file_operations(rng), generate_wandb_operations(rng)
    epoch_lines = [*files.epoch, "loss = x + 1 / epoch + total / 1e6", "print('expected', loss)", *tracking.report]
    loop = "for epoch in range(1, 4):\n" + textwrap.indent("\n".join(epoch_lines), "    ")
    script = "\n".join([PRELUDE, "total = 0", *tracking.setup, *files.setup, loop, *tracking.teardown])
    directory.mkdir(parents=True)
    for name, text in (files.initial_files | {"train.py": script, "sweep.yaml": SWEEP_FILE}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_plainly(template, directory, x):
    """Return the losses of a run in a new copy of `template`."""
    shutil.copytree(template, directory)
    environment = os.environ | PLAIN_RUN_ENVIRONMENT | {"WANDB_DIR": str(directory.parent)}
    command = [sys.executable, "train.py", f"--x={x}"]
    output = subprocess.check_output(command, cwd=directory / "project", env=environment, text=True)
    return [float(value) for value in re.findall(r"^expected (\S+)", output, re.MULTILINE)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_swept_trials_equal_plain_runs(tmp_path, seed):
    generate_project(seed, (template := tmp_path / "template") / "project")
    initial_files, swept = read_files(template), shutil.copytree(template, tmp_path / "swept")
    options = ("--cpus", 1 + seed % 2, "--out", tmp_path / "sweep", *LOCAL)
    summary = run_cli_json("sweep.yaml", *options, cwd=swept / "project")

    assert "paused" in [event["outcome"] for event in read_events(tmp_path / "sweep", "progress")]
    assert [trial["error"] for trial in summary["trials"]] == [None] * 3
    assert summary["best"]["params"] == {"x": 0.25}
    for trial in summary["trials"]:
        expected_losses = run_plainly(template, tmp_path / f"plain-{trial['number']}", trial["params"]["x"])
        losses = [report["loss"] for report in trial["history"]]
        assert losses and losses == expected_losses[: None if trial["state"] == "complete" else len(losses)]

    assert read_files(swept) == initial_files
    plain_directory = tmp_path / f"plain-{summary['best']['trial']}"
    kept_files = read_files(tmp_path / "sweep/best/files")
    for path, content in read_files(plain_directory).items():
        if path.name.startswith("file-") and content != initial_files.get(path):
            kept_path = path.relative_to("project") if path.parts[0] == "project" else Path("_parent", path)
            is_comparable = not content.startswith((b"PK", b"\x89HDF"))  # These formats hold an id or a time.
            assert kept_path in kept_files and (kept_files[kept_path] == content or not is_comparable)
