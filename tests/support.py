"""Helpers that run the `sweep` command and inspect its results, and a small task for it."""

import json
import math
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

# The hub client reads this on import, which may come during collection and so before any fixture.
os.environ["HF_HUB_OFFLINE"] = "1"

ROOT = Path(__file__).parents[1]
SWEEP = str(Path(sys.executable).with_name("sweep"))
LOCAL = ("--executor", "local", "--wandb", "off")  # for tests that need neither Ray nor W&B
LOCAL_OPTIONS = {"executor": "local", "wandb": "off"}

# The loss depends on a counter that only a checkpoint restores, so a lost or repeated step changes it.
COUNTER_TASK = """
import os, time
import sweeps

class Counter:
    steps = 0
    def state_dict(self): return {"steps": self.steps}
    def load_state_dict(self, state): self.steps = state["steps"]

def inject_fault(trial, epoch):
    pass

@sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=9)
def train(trial):
    counter = Counter()
    for epoch in trial.epochs(counter=counter):
        with open(os.environ.get("EPOCH_LOG", os.devnull), "a") as epoch_log:
            print(trial.number, epoch, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"] or "-", file=epoch_log)
        time.sleep(float(os.environ.get("EPOCH_SECONDS", 0)))
        inject_fault(trial, epoch)
        counter.steps += 1
        trial.report(loss=(trial.params["x"] - 0.3) ** 2 + 1 / counter.steps)
"""


def make_faulty_task(body):
    """Return the source of COUNTER_TASK with `body` run in every epoch. It can use `trial` and `epoch`."""
    return COUNTER_TASK.replace("    pass\n", textwrap.indent(textwrap.dedent(body), "    ") + "\n")


def write_task(directory, source, name="task.py"):
    path = Path(directory, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def start_cli(*arguments, env=None, prefix=(), **options):
    """Start `sweep` in a new session. A value of None in `env` unsets that variable."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    environment = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
    # Under nohup, the command would inherit an ignored SIGHUP.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    command = [*prefix, SWEEP, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, start_new_session=True, **options)


def wait_for_exit(process, status=0, timeout=120, input=None):
    """Assert that `process` exits with `status`, and return its output."""
    try:
        stdout, stderr = process.communicate(input, timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def run_cli(*arguments, status=0, timeout=120, **options):
    return wait_for_exit(start_cli(*arguments, **options), status, timeout)


def run_cli_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def wait_until(condition, timeout_seconds=90):
    """Poll `condition`, and return its first true result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def read_events(directory, event_type=None):
    """Return the complete records of a sweep's journal, optionally only those of `event_type`."""
    journal = Path(directory, "journal.jsonl")
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    return [event for event in map(json.loads, lines) if event_type in (None, event["event"])]


def count_recorded_epochs(directory):
    return sum(len(event["epochs"]) for event in read_events(directory, "progress"))


def read_epoch_log(path):
    """Return (trial, epoch, pid, GPU) for each epoch that COUNTER_TASK started with EPOCH_LOG=`path`."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [(int(trial), int(epoch), int(pid), gpu) for trial, epoch, pid, gpu in map(str.split, lines)]


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def filter_running(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))


def check_counter_sweep(summary, trial_count):
    """Assert the invariants of a finished sweep of COUNTER_TASK, which hold after any fault or interruption."""
    assert summary["state"] == "finished"
    assert [trial["number"] for trial in summary["trials"]] == list(range(trial_count))
    assert len({trial["params"]["x"] for trial in summary["trials"]}) == trial_count
    assert summary["epochs_run"] == sum(len(trial["history"]) for trial in summary["trials"])
    for trial in summary["trials"]:
        base = (trial["params"]["x"] - 0.3) ** 2
        assert trial["history"] == [{"epoch": e, "loss": base + 1 / e} for e in range(1, len(trial["history"]) + 1)]
    valid = [trial for trial in summary["trials"] if trial["state"] in ("complete", "pruned") and not trial["error"]]
    best = min(valid, key=lambda trial: abs(trial["params"]["x"] - 0.3))
    assert (summary["best"]["trial"], best["state"]) == (best["number"], "complete")
    assert math.isclose(summary["best"]["value"], best["history"][-1]["loss"])
    assert json.loads(Path(summary["dir"], "best/model.json").read_text())["trial"] == best["number"]


def needs_model(name):
    """Return a mark that skips a test unless the pretrained model `name` is cached."""
    cache_directory = os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface"
    is_cached = Path(cache_directory, "hub", f"models--{name.replace('/', '--')}").is_dir()
    return pytest.mark.skipif(not is_cached, reason=f"needs {name}, which `make test-models` downloads")
