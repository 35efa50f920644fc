"""Seeds and folds: which configurations are repeated, and how their means are ranked and shown."""

import json
import statistics
from collections import Counter
from pathlib import Path

import pytest
from simulation import FaultyExecutor, Simulation, make_failure
from support import LOCAL, LOCAL_OPTIONS, run_cli, run_cli_json, write_task

import sweeps
from sweeps import Float
from sweeps.errors import InputError
from sweeps.integrations.wandb.runs import TrialSnapshot
from sweeps.storage.codec import decode_event
from sweeps.storage.state import Study
from sweeps.storage.sweep_directory import SweepDirectory

SPACE = {"x": Float(0, 1), "fold": "${repeat}", "seed": "${seed}"}


def compute_loss(params, epoch):
    """Later folds are much harder, so a mean over fewer folds is lower. Fold 0 has another optimum."""
    return (params["x"] - (0.3 if params["fold"] else 0.35)) ** 2 + params["fold"] + 1 / epoch


def compute_mean_loss(trial, epoch=1):
    return statistics.fmean(compute_loss(trial.params | {"fold": fold}, epoch) for fold in range(5))


def make_simulation(trial_count, epochs=1):
    simulation = Simulation(trial_count, SPACE, epochs=epochs, method="random")
    simulation.study.repeat_count = 5
    return simulation


def count_repeats(study):
    return Counter(len(trial.further_trials) + 1 for trial in study.config_trials)


@pytest.mark.parametrize("worker_count", [1, 3, 16])
def test_repeats_are_halved_and_the_best_mean_gets_all(worker_count):
    simulation = make_simulation(24)
    study = simulation.run_sweep(FaultyExecutor(compute_loss, [None] * worker_count))
    assert count_repeats(study) == {1: 12, 2: 6, 4: 3, 5: 3}
    best = study.rank_trials()[0]
    assert best is min(study.config_trials, key=compute_mean_loss)
    assert best.value == pytest.approx(compute_mean_loss(best))
    assert best.number not in simulation.recorder.deleted_trials
    seeds = {(trial.params["fold"], trial.params["seed"]) for trial in study.trials}
    assert len(seeds) == len({seed for _, seed in seeds}) == 5


def test_epochs_are_still_pruned_in_the_first_repeat():
    simulation = make_simulation(18, epochs=9)
    study = simulation.run_sweep(FaultyExecutor(compute_loss))
    assert count_repeats(study)[5] == 3
    assert len(simulation.get_trials_in_state("paused")) >= 9
    assert study.rank_trials()[0].value == pytest.approx(compute_mean_loss(study.rank_trials()[0], 9))


@pytest.mark.parametrize("trial_count", [5, 13, 20, 26])
def test_a_resume_continues_the_repeats(trial_count):
    def interrupt():
        if len(simulation.study.trials) >= trial_count:
            raise KeyboardInterrupt

    expected = make_simulation(12).run_sweep(FaultyExecutor(compute_loss))
    simulation = make_simulation(12)
    with pytest.raises(KeyboardInterrupt):
        simulation.run_sweep(FaultyExecutor(compute_loss), on_iteration=interrupt)
    simulation.study = simulation.recorder.study = Study(expected.objective, 1, repeat_count=5)
    for record in simulation.recorder.events:
        simulation.study.apply_event(decode_event(record))
    study = simulation.run_sweep(FaultyExecutor(compute_loss))
    assert [(t.params, t.value) for t in study.trials] == [(t.params, t.value) for t in expected.trials]


@pytest.mark.parametrize("seconds", [12, 60])
def test_the_best_has_every_repeat_within_a_time_limit(seconds):
    study = make_simulation(None).run_sweep(FaultyExecutor(compute_loss, [None] * 2), seconds=seconds)
    assert len(study.get_repeat_losses(study.rank_trials()[0])) == 5
    assert count_repeats(study)[1]


def test_a_configuration_with_a_failed_repeat_is_not_the_best():
    best_x = make_simulation(12).run_sweep(FaultyExecutor(compute_loss)).rank_trials()[0].params["x"]

    def inject_fault(job, epoch, gpu_id):
        return make_failure() if (job.params["x"], job.repeat) == (best_x, 4) else None

    study = make_simulation(12).run_sweep(FaultyExecutor(compute_loss, fault=inject_fault))
    best = study.rank_trials()[0]
    assert best.params["x"] != best_x
    assert best.value == pytest.approx(compute_mean_loss(best))


TASK = """
import sweeps

@sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="score", goal="maximize")
def train(trial):
    (trial.folder / "repeat.txt").write_text(str(trial.repeat))
    trial.report(score=trial.params["x"] * (1 + trial.repeat) - trial.repeat)
"""


@pytest.mark.slow
def test_a_task_is_scored_by_its_mean(tmp_path):
    summary = sweeps.run(write_task(tmp_path, TASK), trials=4, repeats=3, keep=1, out="out", **LOCAL_OPTIONS)
    assert (summary.config_count, len(summary.trials)) == (4, 10)
    summary = sweeps.resume("out", trials=5)
    assert summary.config_count == 5
    x, best = max(trial.params["x"] for trial in summary.trials), summary.trials[summary.best.trial]
    assert best.repeat_values == pytest.approx([x, 2 * x - 1, 3 * x - 2])
    assert (summary.best.value, best.sd) == pytest.approx((2 * x - 1, 1 - x))
    assert summary.leads[0].judged_by == "repeats"
    assert Path("out/best/files/repeat.txt").read_text() == "0"
    assert summary.rows()[best.number].items() >= {"repeat_count": 3, "sd": best.sd}.items()
    for text in (run_cli("show", "out").stdout, Path("out/report.html").read_text()):
        assert "the mean of 3 of 3 repeats" in text
    sweep = SweepDirectory("out")
    assert TrialSnapshot.from_record(sweep, sweep.get_trial(best.number)).extra_scores["repeat_sd"] == best.sd
    last = summary.trials[sweep.get_trial(best.number).further_trials[-1]]
    assert run_cli_json("debug", "out", "--trial", last.number)["best"]["value"] == best.repeat_values[2]
    with pytest.raises(InputError, match="nothing to confirm"):
        sweeps.confirm("out")


@pytest.mark.slow
def test_an_optuna_objective_keeps_its_values_in_each_repeat(tmp_path):
    path = write_task(tmp_path, "def objective(trial):\n    return trial.suggest_float('x', 0, 1) + trial.repeat")
    summary = sweeps.run(f"{path}:objective", goal="minimize", trials=3, repeats=2, **LOCAL_OPTIONS)
    values = {trial.params["x"] for trial in summary.trials}
    assert (len(values), len(summary.trials)) == (3, 6)
    assert summary.best.value == pytest.approx(min(values) + 0.5)


@pytest.mark.slow
def test_a_program_gets_its_repeat(tmp_path):
    sweep_file = r"""
    program: train.py
    command: ["${interpreter}", "${program}", "${repeat}", "${args_json}"]
    method: grid
    metric: {name: loss, goal: minimize, pattern: 'loss (\S+)'}
    parameters: {x: {values: [1, 2, 3, 4]}, fold: {value: "${repeat}"}}
    """
    script = """
    import json, sys
    params = json.loads(sys.argv[2])
    print("loss", params["x"] + 10 * params["fold"] + 100 * int(sys.argv[1]))
    """
    write_task(tmp_path, script, "train.py")
    path = write_task(tmp_path, sweep_file, "sweep.yaml")
    summary = run_cli_json(path, "--repeats", 2, "--no-early-stop", *LOCAL)
    assert sorted(trial["repeat_values"] for trial in summary["trials"][:8] if trial["first_trial"] is None) == [
        [x, x + 110] for x in (1, 2, 3, 4)
    ]
    assert summary["best"]["value"] == 56
    assert json.loads(Path(summary["dir"], "best/model.json").read_text())["params"] == {"x": 1, "fold": 0}
