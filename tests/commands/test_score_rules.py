"""The score of real tasks and programs."""

import math
from pathlib import Path

import pytest
import torch
from support import LOCAL, read_events, run_cli, run_cli_json, write_task
from trial_harness import get_history, train_in_jobs

import sweeps
from sweeps.errors import InputError, TrialUsageError


def write_program(script, metric, values):
    write_task(".", script, "train.py")
    text = f"program: train.py\nmethod: grid\nmetric: {metric}\nparameters: {{x: {{values: {values}}}}}\n"
    return write_task(".", text, "sweep.yaml")


def make_task(values, has_loop=True, **options):
    @sweeps.task(metric="loss", goal="minimize", epochs=len(values), **options)
    def train(trial):
        model = torch.nn.Linear(1, 1)
        for index in (epoch - 1 for epoch in trial.epochs(model=model)) if has_loop else range(len(values)):
            trial.report(loss=values[index], examples=10 * index)

    return train


@pytest.mark.parametrize("has_loop", [True, False])
@pytest.mark.parametrize(
    ("values", "status", "history"),
    [
        ([math.nan, math.inf, 2], "complete", [None, None, 2]),
        ([math.nan, 2, math.nan], "diverged", [None, 2]),
        ([math.nan, math.nan], "diverged", [None, None]),
    ],
)
def test_only_a_nan_after_a_finite_value_or_throughout_is_a_divergence(values, status, history, has_loop):
    messages = train_in_jobs(make_task(values, has_loop), {}, [len(values)])
    assert (messages[-1].status, [metrics["loss"] for _, metrics in get_history(messages)]) == (status, history)


@pytest.mark.parametrize(("summary", "epoch"), [(None, 2), ("last", 3), ("mean", 3)])
def test_the_kept_weights_are_those_of_the_scored_epoch(summary, epoch):
    report = train_in_jobs(make_task([3, 1, 2], summary=summary), {}, [3])[-1].report
    assert report.weights.epoch == epoch


def test_kept_weights_turn_smoothing_off():
    for has_loop, expected in ((True, {"best"}), (False, set())):
        messages = train_in_jobs(make_task([3, 1], has_loop), {}, [2])
        assert {message.report.summary for message in messages} - {None} == expected


def test_an_unknown_summary_or_step_is_named():
    with pytest.raises(InputError, match="summary must be 'best', 'last' or 'mean', but is 'median'"):
        make_task([1], summary="median")
    with pytest.raises(TrialUsageError, match=r"without reporting 'example'.*examples"):
        train_in_jobs(make_task([1], step="example"), {}, [1])


@pytest.mark.parametrize(
    ("metric", "best_x", "value", "rule"),
    [
        ("{name: gain, goal: maximize}", 3, 7, "the final gain that it assigns"),
        ("{name: gain.mean, goal: maximize}", 1, 5, "its mean gain.mean over all reports"),
        ("{name: gain, goal: maximize, summary: last}", 2, 6, "the gain of its last report"),
    ],
)
def test_a_program_is_scored_as_it_or_its_sweep_file_asks(metric, best_x, value, rule):
    script = """
        import wandb
        with wandb.init() as run:
            for gain in {1: [5, 5], 2: [0, 6], 3: [9, 0]}[run.config.x]:
                run.log({"gain": gain})
            run.summary["gain"] = 4 + run.config.x
    """
    output = run_cli(write_program(script, metric, [1, 2, 3]), "--out", "out", "--no-early-stop", *LOCAL).stdout
    best = sweeps.show("out").best
    assert (best.params["x"], best.value) == (best_x, value) and f"A trial's score is {rule}" in output


def test_episodes_are_smoothed_and_compared_at_equal_steps():
    """The better policy has longer episodes, and so fewer reports."""
    script = """
        import random, wandb
        with wandb.init() as run:
            rng, step = random.Random(run.config.x), 0
            while step < 3000:
                step += rng.randint(1, 20 + 10 * run.config.x)
                run.log({"gain": 50 * run.config.x + rng.gauss(0, 200 - 25 * run.config.x)}, step=step)
    """
    program = write_program(script, "{name: gain, goal: maximize}", [1, 2, 3, 4, 5, 6])
    summary = run_cli_json(program, "--out", "out", "--cpus", 1, "--seed", 0, *LOCAL)
    assert summary["best"]["params"] == {"x": 6} and summary["best"]["value"] == pytest.approx(300, abs=60)
    assert "consecutive reports" in summary["score_rule"] and read_events(Path("out"), "axis")


def test_a_sweep_whose_trials_tie_claims_no_saving():
    program = write_program(
        "for step in range(4): print('loss', 4 - step)", r"{name: loss, pattern: 'loss (\d)'}", [1, 2, 3]
    )
    output = run_cli(program, "--out", "out", "--cpus", 1, *LOCAL).stdout
    assert "3 complete" in output and "Early stopping cannot be trusted" in output and "saved" not in output
    assert "Compute saved" not in Path("out/report.html").read_text()
