"""Optuna objectives: their import, their trial object, and whole sweeps."""

import copy
import dataclasses
import math

import optuna
import pytest
import torch
from simulation import Simulation
from support import LOCAL_OPTIONS, write_task

import sweeps
from sweeps.executors.inline import InlineExecutor
from sweeps.space.space import Space
from sweeps.tasks.loader import find_task
from sweeps.tasks.optuna_task import OptunaTask

STUDY = """
import optuna

optuna.delete_study(study_name="kept", storage="sqlite:///study.db")
study = optuna.create_study(study_name="new", storage="sqlite:///study.db", direction="maximize")

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    if trial.suggest_categorical("kind", ["plain", "shifted"]) == "shifted":
        x += trial.suggest_int("shift", 1, 3)
    trial.set_user_attr("owner", {"number": trial.number})
    for step in range(9):
        trial.report(100 - x + step, step)  # on another scale than the returned value
        if trial.should_prune():
            raise optuna.TrialPruned
    return -x

study.optimize(objective, n_trials=5)
print(study.best_params)
"""


def run_inline(objective, trial_count=1, pins=None, seed=0, **sampling):
    """Run the real tuner and trial loop in this process, without rungs."""
    simulation = Simulation(trial_count, pins or {}, epochs=100, seed=seed)
    simulation.sampling |= {"fixed_names": list(pins or ()), **sampling}
    simulation.rungs, simulation.study.unit = [100], "report"
    task = dataclasses.replace(OptunaTask.from_function(objective), objective=simulation.study.objective)
    executor = InlineExecutor(task, None, torch.device("cpu"), thread_count=1, staging_directory=None)
    simulation.run_sweep(executor, unit="report")
    return simulation


def test_the_file_runs_no_study_and_leaves_its_storage_unchanged(tmp_path):
    optuna.create_study(study_name="kept", storage="sqlite:///study.db")
    path = write_task(tmp_path, STUDY, "study.py")
    for target in (f"{path}:objective", path):
        assert find_task(target).task.objective_function.__name__ == "objective"
    assert optuna.get_all_study_names("sqlite:///study.db") == ["kept"]
    study = optuna.create_study()
    study.optimize(lambda trial: 1, n_trials=1)  # Optuna works again after the import
    assert study.best_value == 1


def test_the_space_is_learned_with_its_conditions():
    def objective(trial):
        depth = trial.suggest_int("depth", 1, 3)
        widths = [trial.suggest_int(f"width_{index}", 4, 128, log=True) for index in range(depth)]
        uses_momentum = trial.suggest_categorical("optimizer", ["sgd", "adam"]) == "sgd" and depth > 1
        return sum(widths) + (trial.suggest_float("momentum", 0, 1, step=0.25) if uses_momentum else 0)

    simulation = run_inline(objective, 40, algorithm="random")
    assert simulation.scheduler.sampler.space.variants == Space({
        "depth": sweeps.Int(1, 3),
        "optimizer": sweeps.Choice(["sgd", "adam"]),
        "width_0": sweeps.Int(4, 128, log=True),
        "width_1": sweeps.Int(4, 128, log=True, when={"depth": [2, 3]}),
        "width_2": sweeps.Int(4, 128, log=True, when={"depth": [3]}),
        "momentum": sweeps.Float(0, 1, step=0.25, when={"depth": [2, 3], "optimizer": ["sgd"]}),
    }).variants  # fmt: skip
    for trial in simulation.study.trials:
        plain_trial = optuna.trial.FixedTrial(trial.params)
        assert (trial.value, trial.params) == (objective(plain_trial), plain_trial.params)


@pytest.mark.parametrize("algorithm", ["tpe", "cmaes"])
def test_a_range_that_depends_on_another_value_is_respected_and_the_search_improves(algorithm):
    def objective(trial):
        high = trial.suggest_float("high", 0, 1)
        return (high - 0.7) ** 2 + (trial.suggest_float("low", 0, high) - 0.2) ** 2

    trials = run_inline(objective, 40, algorithm=algorithm).study.trials
    assert all(0 <= trial.params["low"] <= trial.params["high"] for trial in trials)
    assert sum(trial.value for trial in trials[-10:]) / 10 < 0.08


def test_a_finite_space_is_exhausted():
    def objective(trial):
        return trial.suggest_int("n", 1, 3) if trial.suggest_categorical("uses_n", [False, True]) else 0

    simulation = run_inline(objective, 20)
    assert ({trial.value for trial in simulation.study.trials}, simulation.reason) == ({0, 1, 2, 3}, "space")
    assert len(simulation.study.trials) <= 6  # one may repeat while the condition is unknown


def test_a_grid_advances_past_a_parameter_that_a_trial_does_not_ask_for():
    def objective(trial):
        return trial.suggest_int("n", 1, 9) if trial.suggest_categorical("uses_n", [False, True]) else 0

    grid = {"uses_n": sweeps.Choice([False, True]), "n": sweeps.Choice([1, 2])}
    trials = run_inline(objective, 4, pins=grid, method="grid", grid=list(grid)).study.trials
    assert {trial.value for trial in trials} == {0, 1, 2}


def test_choices_reach_the_objective_as_its_own_objects():
    received = []

    def objective(trial):
        received.append(trial.suggest_categorical("choice", choices))
        assert isinstance(trial, optuna.Trial) and copy.deepcopy(trial).params == trial.params
        return 0

    choices = [torch.nn.ReLU, (1, 2), None, "none", lambda: 0, lambda: 1]
    with pytest.warns(UserWarning, match="categorical distribution"):
        trials = run_inline(objective, 9).study.trials
    labels = ["ReLU", [1, 2], None, "none", "<lambda>", "<lambda> #5"]
    assert [labels.index(trial.params["choice"]) for trial in trials] == list(map(choices.index, received))
    assert len(received) == len(set(received)) == 6


@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_pins_apply_also_outside_the_range():
    def objective(trial):
        return len(trial.suggest_categorical("mode", ["on", "off"])) + trial.suggest_float("x", 0, 1)

    (trial,) = run_inline(objective, pins={"x": 5, "mode": False}).study.trials  # --set parses `off` as False
    assert (trial.params, trial.value) == ({"mode": "off", "x": 5.0}, 8)
    with pytest.raises(ValueError, match="mode is set to 'auto', but the objective asks for on"):
        run_inline(objective, pins={"mode": "auto"})


def test_only_a_finite_feasible_returned_value_is_ranked():
    def objective(trial):
        trial.suggest_float("x", 0, 1)
        trial.report(-5, 0)
        if trial.number == 0:
            raise optuna.TrialPruned
        trial.set_constraint("size", 1 if trial.number == 1 else 0)
        return math.nan if trial.number == 2 else trial.number

    study = run_inline(objective, 5).study
    assert [trial.state for trial in study.trials] == ["pruned", "pruned", "diverged", "complete", "complete"]
    assert [trial.value for trial in study.rank_trials()] == [3, 4]


def test_a_finite_returned_value_counts_after_undefined_reports():
    def objective(trial):
        trial.report(math.nan, 0)
        return trial.suggest_int("x", 2, 2)

    assert [trial.value for trial in run_inline(objective).study.rank_trials()] == [2]


@pytest.mark.parametrize(("returned", "message"), [((1, 2), "returned 2 values"), (None, "must return a number")])
def test_an_unusable_returned_value_is_explained(returned, message):
    with pytest.raises(Exception, match=message):
        run_inline(lambda trial: returned)


def test_a_returned_tuple_gives_several_objectives(tmp_path):
    (tmp_path / "goals.yaml").write_text("metrics: [{name: value_0, goal: minimize}, {name: value_1, goal: maximize}]")
    summary = sweeps.debug(lambda trial: (trial.suggest_int("x", 1, 9), 7), space="goals.yaml", set={"x": 3})
    assert (summary.pareto, summary.trials[0].results) == ([0], {"value_0": 3, "value_1": 7})


def test_cmaes_with_several_goals_is_refused_before_a_trial_runs(tmp_path):
    with pytest.raises(sweeps.InputError, match="cmaes takes only one objective"):
        sweeps.run(lambda trial: (0, 0), goal="minimize,maximize", sampler="cmaes", **LOCAL_OPTIONS)
    assert not (tmp_path / "runs").exists()


def test_a_goal_is_required(tmp_path):
    with pytest.raises(sweeps.InputError, match="add --goal minimize or --goal maximize"):
        sweeps.run(lambda trial: 0, **LOCAL_OPTIONS)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_sweep_pauses_resumes_confirms_and_repeats_an_objective(tmp_path):
    target, directory = f"{write_task(tmp_path, STUDY, 'study.py')}:objective", tmp_path / "out"
    first = sweeps.run(target, goal="maximize", trials=8, seed=0, cpus=1, out=directory, **LOCAL_OPTIONS)
    assert first.rungs == [1, 3, 9] and first.epochs_run < 8 * 9
    summary = sweeps.resume(directory, trials=12)
    assert [trial.params for trial in summary.trials[:8]] == [trial.params for trial in first.trials]
    for trial in summary.trials:
        x = trial.params["x"] + trial.params.get("shift", 0)
        assert ("shift" in trial.params) == (trial.params["kind"] == "shifted")
        assert trial.history[0]["value"] == 100 - x and trial.user_attrs == {"owner": {"number": trial.number}}
        assert trial.state == "pruned" or trial.best_value == -x
    assert summary.best.value == max(trial.best_value for trial in summary.trials if trial.state == "complete")
    assert sweeps.debug(directory, trial=summary.best.trial).best.value == summary.best.value
    finalist = sweeps.confirm(directory, top=1, seeds=2).confirmed[0]
    assert finalist["values"] == [summary.best.value] * 2
    assert not (tmp_path / "study.db").exists()
