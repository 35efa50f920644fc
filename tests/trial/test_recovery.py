"""A resumed trial equals an uninterrupted one wherever its state is, and repeats no epoch if it only writes outputs."""

import contextlib
import ctypes
import importlib
import io
import multiprocessing
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import LOCAL, run_cli, run_cli_json, write_task
from trial_harness import get_epoch_metrics, get_history, get_no_checkpoint_reasons, train_with_kill

import sweeps
from sweeps.trial.checkpoint import Checkpoint

LIBRARY_SOURCE = """
_call_count = 0
LOOKUP_TABLE = {"scale": 2}

class Registry:
    entries = []
    def add_entry(self):
        self.entries.append(1)
        return len(self.entries)

def increment_global():
    global _call_count
    _call_count += 1
    return _call_count

def _make_counter():
    count = 0
    def increment():
        nonlocal count
        count += 1
        return count
    return increment

increment_closure = _make_counter()

def scale_value(value):
    return LOOKUP_TABLE["scale"] * value
"""


@pytest.fixture
def import_library(tmp_path, monkeypatch):
    """Return a function that imports a library from site-packages with fresh globals, as a new process does."""
    monkeypatch.syspath_prepend(write_task(tmp_path / "site-packages", LIBRARY_SOURCE, "counters.py").parent)

    def import_module():
        sys.modules.pop("counters", None)
        return importlib.import_module("counters")

    return import_module


def append_line(path):
    with path.open("a") as file:
        file.write("x\n")


def make_hidden_counter(kind, directory, library, cleanup):
    """Return (increment, read) for a counter that no checkpoint holds."""
    path = directory / "counter"
    match kind:
        case "appended file":
            return lambda: append_line(path), lambda: len(path.read_text())
        case "file size":
            return lambda: append_line(path), lambda: path.stat().st_size
        case "directory listing":

            def count_files():
                return len(list(directory.iterdir()))

            return lambda: (directory / str(count_files())).touch(), count_files
        case "os.listdir()" | "os.scandir()" | "os.listdir(descriptor)":
            cleanup.enter_context(contextlib.chdir(directory))
            cleanup.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            arguments = [descriptor] if "descriptor" in kind else []

            def count_entries():
                return len(list((os.scandir if "scandir" in kind else os.listdir)(*arguments)))

            return lambda: Path(str(count_entries())).touch(), count_entries
        case "file reset by the setup" | "file outside the trial directory":
            path = path if kind == "file reset by the setup" else Path("counter")
            path.write_text("0")
            return lambda: path.write_text(str(int(path.read_text()) + 1)), lambda: int(path.read_text())
        case "torch.save outside the trial directory":
            torch.save(0, "counter.pt")
            return lambda: torch.save(torch.load("counter.pt") + 1, "counter.pt"), lambda: torch.load("counter.pt")
        case "safetensors":
            safetensors.torch.save_file({"count": torch.zeros(1)}, "counter")

            def read_count():
                return safetensors.torch.load_file("counter")["count"].clone()

            return lambda: safetensors.torch.save_file({"count": read_count() + 1}, "counter"), read_count
        case "open file":
            file = cleanup.enter_context(path.open("w+"))
            return lambda: file.write("x"), file.tell
        case "memmap":
            array = np.memmap(path, np.float32, "w+", shape=100_000)
            return lambda: np.add.at(array, 7, 1), lambda: array[7]
        case "memmap opened in the loop":
            if not path.exists():
                np.zeros(9, np.uint8).tofile(path)
            return lambda: np.add.at(np.memmap(path), 7, 1), lambda: np.memmap(path)[7]
        case "memory stream":
            stream = io.StringIO()
            return lambda: stream.write("x"), stream.tell
        case "database":
            database = cleanup.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
            database.execute("create table rows (x)")
            insert, count = "insert into rows values (1)", "select count(*) from rows"
            return lambda: database.execute(insert), lambda: next(database.execute(count))[0]
        case "library global":
            return lambda: library.increment_global(), lambda: library.increment_global()
        case "library closure":
            return lambda: library.increment_closure(), lambda: library.increment_closure()
        case "library class":
            return lambda: library.Registry().add_entry(), lambda: library.Registry().add_entry()
        case "native library":
            (libc := ctypes.CDLL(None)).srand(1)
            return lambda: libc.rand(), lambda: libc.rand()
        case "subprocess":
            path.write_text("")
            command = ["sh", "-c", 'echo >> "$0"; wc -l < "$0"', path]
            return lambda: subprocess.check_output(command), lambda: int(subprocess.check_output(command))
        case "manager process":
            counts = cleanup.enter_context(multiprocessing.get_context("fork").Manager()).dict(count=0)
            return lambda: counts.update(count=counts["count"] + 1), lambda: counts["count"]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    "kind",
    [
        "appended file",
        "file size",
        "directory listing",
        "os.listdir()",
        "os.scandir()",
        "os.listdir(descriptor)",
        "file reset by the setup",
        "file outside the trial directory",
        "torch.save outside the trial directory",
        "safetensors",
        "open file",
        "memmap",
        "memmap opened in the loop",
        "memory stream",
        "database",
        "library global",
        "library closure",
        "library class",
        "native library",
        "subprocess",
        "manager process",
    ],
)
def test_killed_trial_is_exact_when_hidden_state_first_affects_a_later_epoch(kind, import_library):
    def train(trial, maybe_kill):
        with contextlib.ExitStack() as cleanup:
            increment, read = make_hidden_counter(kind, trial.folder, import_library(), cleanup)
            del cleanup
            for epoch in trial.epochs():
                increment()
                maybe_kill(epoch)
                trial.report(loss=read() if epoch == 6 else 0)

    messages = train_with_kill(train, kill_epoch=3)
    assert get_history(messages) == get_epoch_metrics(train_with_kill(train, kill_epoch=None))
    assert get_no_checkpoint_reasons(messages)


def test_outputs_and_stateless_library_calls_do_not_repeat_epochs(import_library):
    Path("input.txt").write_text("3")

    def train(trial, maybe_kill):
        model, library = torch.nn.Linear(1, 1), import_library()
        (trial.folder / "config.txt").write_text("2")
        with Path("outside.log").open("w") as log_file:
            for epoch in trial.epochs(model=model):
                torch.nn.init.normal_(model.weight)
                torch.save(model.state_dict(), trial.folder / "last.pt")
                (trial.folder / f"epoch-{epoch}").mkdir(exist_ok=True)
                append_line(trial.folder / "log.txt")
                print(epoch, file=log_file, flush=True)
                if epoch == 1:
                    torch.save(model.weight, trial.folder / "best.pt")
                maybe_kill(epoch)
                inputs = int(Path("input.txt").read_text()) + int((trial.folder / "config.txt").read_text())
                trial.report(loss=library.scale_value(model.weight * inputs))
        trial.report(best=torch.load(trial.folder / "best.pt"), last=torch.load(trial.folder / "last.pt")["weight"])

    messages, expected = train_with_kill(train, kill_epoch=3), train_with_kill(train, kill_epoch=None)
    assert get_no_checkpoint_reasons(messages) == []
    assert (get_epoch_metrics(messages), messages[-1].report.results) == (
        get_epoch_metrics(expected),
        expected[-1].report.results,
    )


def test_file_created_after_the_checkpoint_is_not_visible_to_the_repeated_epoch():
    def train(trial, maybe_kill):
        for epoch in trial.epochs():
            was_created = (trial.folder / "marker").exists()
            if epoch == 3:
                (trial.folder / "marker").touch()
            maybe_kill(epoch)
            trial.report(loss=was_created)

    assert [metrics["loss"] for _, metrics in get_history(train_with_kill(train, kill_epoch=3))] == [0, 0, 0, 1, 1, 1]


def test_log_that_the_setup_truncates_keeps_every_epoch():
    def train(trial, maybe_kill):
        with (trial.folder / "log.txt").open("w") as log_file:
            for epoch in trial.epochs():
                maybe_kill(epoch)
                log_file.write(str(epoch))
                log_file.flush()
                trial.report(loss=0)

    train_with_kill(train, kill_epoch=3)
    assert Path("trial-files/log.txt").read_text() == "123456"


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_stale_file_read_by_a_data_loader_worker_restarts_the_trial():
    def train(trial, maybe_kill):
        path = trial.folder / "counter"
        loader = torch.utils.data.DataLoader(
            [0], collate_fn=lambda _: len(path.read_text()), num_workers=1, multiprocessing_context="fork"
        )
        for epoch in trial.epochs():
            append_line(path)
            maybe_kill(epoch)
            trial.report(loss=sum(loader))

    messages = train_with_kill(train, kill_epoch=3)
    assert [metrics["loss"] for _, metrics in get_epoch_metrics(messages)] == [2, 4, 2, 4, 6, 8, 10, 12]
    assert "depends on the file" in get_no_checkpoint_reasons(messages)[0]


@pytest.mark.parametrize(("reuse_process", "expected_epochs"), [(False, [1, 2, *range(1, 7)]), (True, [*range(1, 7)])])
def test_checkpoint_without_a_file_manifest_resumes_only_with_reuse_process(
    reuse_process, expected_epochs, monkeypatch
):
    save = Checkpoint.save_state

    def save_as_format_2(checkpoint, path):
        save(checkpoint, path)
        contents = torch.load(path, weights_only=False)
        del contents["files"]
        torch.save(contents, path)

    def train(trial, maybe_kill):
        for epoch in trial.epochs():
            maybe_kill(epoch)
            trial.report(loss=torch.rand(1))

    monkeypatch.setattr(Checkpoint, "save_state", save_as_format_2)
    messages = train_with_kill(train, kill_epoch=3, reuse_process=reuse_process)
    assert [epoch for epoch, _ in get_epoch_metrics(messages)] == expected_epochs
    assert get_history(messages) == get_epoch_metrics(train_with_kill(train, kill_epoch=None))


REPORTING_TASK = """
import itertools, sweeps

@sweeps.task(space=SPACE, metric="loss", goal="minimize", epochs=4)
def train(trial):
    for step in STEPS:
        trial.report(loss=trial.params["x"] + 1 / step)
    trial.report(after_loop=1)
"""


def write_reporting_task(steps, extra_parameters=""):
    space = f'{{"x": sweeps.Float(0, 1), {extra_parameters}}}'
    return write_task(".", REPORTING_TASK.replace("STEPS", steps).replace("SPACE", space))


def test_epochs_bounds_a_task_that_reports_forever():
    path = write_reporting_task("itertools.count(1)")
    assert "raise `epochs` or remove it" in run_cli(path, "--trials", 3, "--out", "out", *LOCAL).stderr
    trials = run_cli_json("show", "out")["trials"]
    assert max(len(trial["history"]) for trial in trials) == 4
    assert {len(trial["history"]) for trial in trials if trial["state"] == "complete"} == {4}


@pytest.mark.parametrize(
    ("steps", "extra_parameters", "report_count"),
    [("range(1, 5)", "", 4), ("range(1, trial.params['epochs'] + 1)", "'epochs': 7", 7)],
)
def test_task_within_its_limit_runs_the_code_after_its_loop(steps, extra_parameters, report_count):
    (trial,) = sweeps.debug(write_reporting_task(steps, extra_parameters), out="out").trials
    assert (len(trial.history), trial.results) == (report_count, {"after_loop": 1})
