"""Whether a task's steps are epochs or reports is detected while its first trials run."""

import math
from pathlib import Path

import pytest
import torch
from support import LOCAL, read_events, run_cli, run_cli_json, write_task
from trial_harness import get_epoch_metrics, get_pause_epochs, train_in_jobs

import sweeps

make_task = sweeps.task(space={}, metric="loss", goal="minimize", epochs=5)


@pytest.mark.parametrize("initial_loss", [0, math.inf])
@pytest.mark.parametrize("stops", [[2], [1, 2]])
def test_report_before_the_loop_is_not_an_epoch(stops, initial_loss):
    @make_task
    def train(trial):
        trial.report(loss=initial_loss)
        for epoch in trial.epochs():
            trial.report(loss=epoch)

    messages = train_in_jobs(train, {}, stops)
    assert get_epoch_metrics(messages) == [(1, {"loss": 1}), (2, {"loss": 2})]
    assert get_pause_epochs(messages) == stops[:-1]
    assert (messages[0].report.unit, messages[0].report.results) == ("epoch", {"loss": None if initial_loss else 0})


def test_report_before_the_loop_does_not_affect_the_kept_model():
    @make_task
    def train(trial):
        trial.keep(model := torch.nn.Linear(3, 1))
        trial.report(loss=0)
        for epoch in trial.epochs(model=model):
            model(torch.ones(2, 3))
            trial.report(loss=abs(epoch - 2) + 1)

    reports = [message.report for message in train_in_jobs(train, {}, [3])]
    assert [report.weights.epoch for report in reports if report.weights] == [2]
    assert [report.model_input for report in reports if report.model_input] == [{"shape": [3], "dtype": "float32"}]


def test_first_pause_is_at_the_second_report_while_the_unit_is_unknown():
    train = make_task(lambda trial: [trial.report(loss=loss) for loss in range(5)])
    assert get_pause_epochs(train_in_jobs(train, {}, [1, 1], last_epoch=5)) == [2, 1]


@pytest.mark.parametrize(("losses", "location"), [([math.nan], "every report"), ([1, math.nan, 1], "report 2")])
def test_nan_diverges_in_a_task_without_a_loop(losses, location):
    messages = train_in_jobs(make_task(lambda trial: [trial.report(loss=loss) for loss in losses]), {}, [5])
    assert (messages[-1].status, messages[-1].failure.error) == ("diverged", f"loss was nan at {location}")


def test_variable_named_like_the_trial_does_not_determine_the_unit():
    source = """
        import argparse, sweeps

        @sweeps.task(space={"epochs": sweeps.Int(2, 5)}, metric="loss", goal="minimize")
        def train(trial):
            trial_options = argparse.Namespace(**trial.params)
            for step in range(trial_options.epochs):
                trial.report(loss=-step)
    """
    summary = run_cli_json(write_task(".", source), "--trials", 3, "--seed", 0, *LOCAL)
    assert (summary["state"], summary["unit"]) == ("finished", "report")
    assert summary["best"]["epoch"] == summary["best"]["params"]["epochs"]


LOOP_TASK = """
import sweeps

@sweeps.task(space={{"x": sweeps.Float(0, 1)}}, metric="loss", goal="minimize", {arguments})
def train(trial):
    for _ in range({initial_report_count}):
        trial.report(loss=-trial.params["x"])
    for epoch in trial.epochs():
        trial.report(loss=trial.params["x"] + 1 / epoch)
"""


@pytest.mark.parametrize("initial_report_count", [1, 3])
def test_sweep_ranks_no_trial_by_its_reports_before_the_loop(initial_report_count):
    path = write_task(".", LOOP_TASK.format(arguments="epochs=9", initial_report_count=initial_report_count))
    summary = run_cli_json(path, "--trials", 6, "--seed", 0, "--out", "out", *LOCAL)
    assert summary["unit"] == "epoch" and len(read_events("out", "unit")) == 1
    assert {trial["state"] for trial in summary["trials"]} == {"complete", "pruned"}
    for trial in summary["trials"]:
        losses = [epoch["loss"] for epoch in trial["history"]]
        assert losses and losses == [trial["params"]["x"] + 1 / epoch for epoch in range(1, len(losses) + 1)]


@pytest.mark.parametrize("command", ["run", "debug"])
def test_loop_without_an_epoch_count_is_an_input_error(command):
    path = write_task(".", LOOP_TASK.format(arguments="", initial_report_count=0))
    arguments = ("debug", path) if command == "debug" else (path, *LOCAL)
    stderr = run_cli(*arguments, "--out", "out", status=2).stderr
    assert "calls trial.epochs" in stderr and "--epochs N" in stderr and "Traceback" not in stderr
    assert not Path("out/journal.jsonl").exists()
