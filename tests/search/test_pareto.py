"""Several objectives: the ordering, the promotions, and the selection of a trial after the sweep."""

import csv
import io
import json
import operator
import random
from pathlib import Path

import optuna
import pytest
from simulation import Simulation
from support import LOCAL, LOCAL_OPTIONS, run_cli, run_cli_json, write_task

import sweeps
from sweeps import Float
from sweeps.config.sweep_file import read_sweep_file
from sweeps.errors import InputError
from sweeps.executors.simulated import SimulatedExecutor
from sweeps.integrations.wandb.runs import TrialSnapshot
from sweeps.space.objective import Objective, Requirement
from sweeps.space.pareto import rank_points
from sweeps.storage.sweep_directory import SweepDirectory

SPACE = {"width": Float(0, 1), "rate": Float(0, 1)}
OBJECTIVE = Objective("loss", "minimize", other_goals=(("speed", "maximize"),))


def dominates(first, second):
    return first != second and all(map(operator.le, first, second))


def evaluate_epoch(params, epoch):
    loss = 1 - params["width"] + 4 * (params["rate"] - 0.3) ** 2 + 1 / epoch
    return {"loss": loss, "speed": 1 - params["width"]}, 1


def get_final_point(trial):
    metrics, _ = evaluate_epoch(trial.params, 27)
    return metrics["loss"], -metrics["speed"]


@pytest.mark.parametrize("dimension", [2, 3, 4])
def test_fronts_match_the_definition(dimension):
    rng = random.Random(dimension)
    remaining = {key: tuple(rng.randrange(6) for _ in range(dimension)) for key in range(80)}
    ranks, index = rank_points(remaining), 0
    while remaining:
        front = {key for key in remaining if not any(dominates(other, remaining[key]) for other in remaining.values())}
        assert front == {key for key in ranks if ranks[key][0] == index}
        remaining, index = {key: point for key, point in remaining.items() if key not in front}, index + 1


def test_extremes_and_isolated_points_lead_their_front():
    ranks = rank_points({x: (x, 10 - x) for x in (0, 1, 2, 6, 10)})
    assert sorted(ranks, key=ranks.get) == [0, 10, 6, 2, 1]


@pytest.mark.parametrize("algorithm", ["auto", "nsga2", "tpe"])
def test_the_front_is_trained_in_full_and_retained(algorithm):
    simulation = Simulation(14, SPACE, epochs=27, objective=OBJECTIVE)
    simulation.sampling["algorithm"] = algorithm
    simulation.run_sweep(SimulatedExecutor(evaluate_epoch, [None] * 2))
    simulation.trials = 20  # a resume
    study = simulation.run_sweep(SimulatedExecutor(evaluate_epoch, [None] * 2))
    points = {trial.number: get_final_point(trial) for trial in study.trials}
    expected = {number for number in points if not any(dominates(other, points[number]) for other in points.values())}
    assert 3 < len(expected) <= 12
    assert set(study.find_pareto_front()) == expected
    assert expected <= set(simulation.scheduler.get_retained_trials())
    assert study.rank_trials()[0].number == min(points, key=points.get)
    assert simulation.get_trials_in_state("paused")


def test_an_optuna_sampler_sees_every_objective():
    seen = []

    class RecordingSampler(optuna.samplers.RandomSampler):
        def after_trial(self, study, trial, state, values):
            seen.append(([direction.name for direction in study.directions], trial.params, values))

    simulation = Simulation(3, SPACE, epochs=1, objective=OBJECTIVE)
    simulation.sampling["algorithm"] = RecordingSampler(seed=0)
    simulation.run_sweep(SimulatedExecutor(evaluate_epoch))
    assert len(seen) == 2
    for directions, params, values in seen:
        assert (directions, values) == (["MINIMIZE", "MAXIMIZE"], list(evaluate_epoch(params, 1)[0].values()))


def test_no_trial_is_pruned_before_it_reports_every_objective():
    def evaluate_late_speed(params, epoch):
        metrics, seconds = evaluate_epoch(params, epoch)
        return ({"loss": metrics["loss"]} if epoch < 9 else metrics), seconds

    simulation = Simulation(12, SPACE, objective=OBJECTIVE)
    simulation.run_sweep(SimulatedExecutor(evaluate_late_speed))
    assert len(simulation.get_trials_in_state("complete")) == 12


def test_the_front_meets_the_requirements():
    objective = Objective("loss", "minimize", (Requirement("speed", ">", 0.5),), other_goals=OBJECTIVE.other_goals)
    study = Simulation(20, SPACE, objective=objective).run_sweep(SimulatedExecutor(evaluate_epoch))
    assert max(study.trials[number].params["width"] for number in study.find_pareto_front()) < 0.5


def test_an_objective_that_no_trial_reports_stops_the_sweep():
    objective = Objective("loss", "minimize", other_goals=(("speeed", "maximize"),))
    with pytest.raises(InputError, match=r"`metrics` names 'speeed'.*Did you mean 'speed'"):
        Simulation(9, SPACE, objective=objective).run_sweep(SimulatedExecutor(evaluate_epoch))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metrics: [a, b]", "expected a list such as"),
        ("metrics: [{name: a}]", "a name and a goal"),
        ("metrics: [{name: a, goal: maximize}, {name: a, goal: minimize}]", "listed twice"),
        ("metric: {name: a}\nmetrics: [{name: a, goal: maximize}]", "both `metric` and `metrics`"),
    ],
)
def test_invalid_metrics_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_sweep_file(write_task(tmp_path, text, "sweep.yaml"))


@pytest.mark.parametrize("goal", ["minimize, maximize", ["minimize", "maximize"]])
def test_each_value_of_an_optuna_objective_has_a_goal(goal):
    summary = sweeps.debug(lambda trial: (trial.suggest_int("x", 1, 9), 7), goal=goal)
    assert (summary.goals, summary.pareto) == ({"value_0": "minimize", "value_1": "maximize"}, [0])


def test_an_unknown_goal_is_refused():
    with pytest.raises(InputError, match=r"--goal.*upward"):
        sweeps.debug(lambda trial: (1, 2), goal="minimize,upward")


TASK = """
import torch, sweeps

@sweeps.task(
    space={"width": sweeps.Choice([1, 2, 3, 4, 5]), "penalty": sweeps.Choice([0, 9])},
    metrics=[{"name": "loss", "goal": "minimize"}, {"name": "size", "goal": "minimize"}],
    epochs=3,
)
def train(trial):
    model = torch.nn.Linear(1, trial.params["width"])
    trial.report(size=trial.params["width"])
    for epoch in trial.epochs(model=model):
        trial.report(loss=1 / trial.params["width"] + trial.params["penalty"] + 1 / epoch)
"""


@pytest.mark.slow
def test_a_trial_of_the_front_is_selected_after_the_sweep(tmp_path):
    summary = sweeps.run(write_task(tmp_path, TASK), trials=10, keep=1, seed=0, out="out", **LOCAL_OPTIONS)
    front = summary.pareto
    assert [summary.trials[number].params for number in front] == [{"width": w, "penalty": 0} for w in (5, 4, 3, 2, 1)]
    assert summary.best.trial == front[0]
    assert '"pareto-0"' in Path("out/report.html").read_text()
    rows = csv.DictReader(io.StringIO(run_cli("show", "out", "--csv").stdout))
    assert {int(row["number"]) for row in rows if row["pareto"].lower() == "true"} == set(front)
    sweep = SweepDirectory("out")
    assert TrialSnapshot.from_record(sweep, sweep.get_trial(front[1])).extra_scores == {"best_size": 4, "pareto": True}

    assert f"Best trial: {front[3]} " in run_cli("show", "out", "--require", "size<3").stdout
    exported = Path(run_cli("export", "out", "--require", "size<=1").stdout.strip())
    assert json.loads(exported.with_suffix(".json").read_text())["trial"] == front[4]
    with pytest.raises(InputError, match="size ranges from 1 to 5"):
        sweeps.resume("out", require="size<1")
    resumed = sweeps.resume("out", require="size<4")
    assert (resumed.best.trial, resumed.pareto, resumed.epochs_run) == (front[2], front, summary.epochs_run)
    assert json.loads(Path("out/best/model.json").read_text())["trial"] == sweeps.show("out").best.trial == front[2]
    assert sweeps.show("out", require="size<9").best.trial == front[0]


@pytest.mark.slow
def test_a_program_has_several_objectives(tmp_path):
    script = """
    import wandb
    with wandb.init() as run:
        run.log({"accuracy": -abs(run.config.x - 2)})
        run.summary["cost"] = run.config.x
    """
    sweep_file = """
    program: train.py
    method: grid
    metrics: [{name: accuracy, goal: maximize}, {name: cost, goal: minimize}]
    parameters: {x: {values: [1, 2, 3]}}
    """
    write_task(tmp_path, script, "train.py")
    summary = run_cli_json(write_task(tmp_path, sweep_file, "sweep.yaml"), *LOCAL)
    assert [summary["trials"][number]["params"]["x"] for number in summary["pareto"]] == [2, 1]
