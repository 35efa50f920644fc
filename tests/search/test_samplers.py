"""Optuna's samplers, driven by the real scheduler on the simulated executor."""

import math
import random
import statistics

import optuna
import pytest
from simulation import FaultyExecutor, Simulation

from sweeps import Choice, Float, Int
from sweeps.config.options import SAMPLER_CLASS_NAMES
from sweeps.errors import SweepError
from sweeps.search.study_view import compute_losses

MIXED_SPACE = {
    "x": Float(0, 1),
    "lr": Float(1e-4, 1, log=True),
    "width": Int(1, 9, step=3),
    "kind": Choice(["a", [1, 2], None]),
    "momentum": [Float(0, 1, step=0.3, when={"kind": "a"}), Float(5, 6, when={"kind": None})],
    "weighted": Choice([1, 2], probabilities=[1, 3]),
    "constant": 7,
}


class RecordingSampler(optuna.samplers.RandomSampler):
    def __init__(self):
        super().__init__(seed=0)
        self.finished_numbers = []

    def before_trial(self, study, trial):
        self.trials, self.direction = study.trials[:-1], study.direction

    def after_trial(self, study, trial, state, values):
        self.finished_numbers.append(trial.number)


def create_simulation(algorithm, *arguments, **options):
    simulation = Simulation(*arguments, **options)
    simulation.sampling["algorithm"] = algorithm
    return simulation


def list_values(study, name="x"):
    return [trial.params[name] for trial in study.trials]


@pytest.mark.parametrize("name", SAMPLER_CLASS_NAMES)
def test_each_sampler_suggests_valid_configurations(name):
    simulation = create_simulation(name, 13, MIXED_SPACE)
    study = simulation.run_sweep(FaultyExecutor(gpu_ids=(None, None)))
    assert len(set(list_values(study))) == 13
    for params in (trial.params for trial in study.trials):
        nearest = simulation.space.sample_params(lambda name, variant: variant.get_nearest_value(params[name]))  # noqa: B023
        assert params == nearest


@pytest.mark.parametrize("name", ["tpe", "cmaes", "nsga2", "random"])
def test_a_discrete_space_is_exhausted_without_repetition(name):
    simulation = create_simulation(name, 40, {"x": Choice([0.1, 0.3, 0.5]), "n": Int(1, 5)})
    study = simulation.run_sweep()
    assert (len(study.trials), len(study.tried_configs), simulation.reason) == (15, 15, "space")


def test_tpe_learns_from_paused_trials_and_avoids_a_region_that_diverges():
    def compute_loss(params, epoch):
        return math.nan if params["x"] > 0.5 else (params["x"] - 0.3) ** 2 + 1 / epoch

    values = list_values(create_simulation("tpe", 60).run_sweep(FaultyExecutor(compute_loss)))[20:]
    assert sum(value > 0.5 for value in values) <= 10  # 20 for a random search
    assert statistics.median(abs(value - 0.3) for value in values) < 0.1


def test_a_sampler_sees_every_result_in_the_order_of_the_standings():
    def compute_loss(params, epoch):  # it rises, so that raw last values would rank the pruned trials first
        return math.nan if params["x"] > 0.8 else params["x"] + epoch

    sampler = RecordingSampler()
    study = create_simulation(sampler, 25).run_sweep(FaultyExecutor(compute_loss))
    assert {"paused", "diverged"} <= {trial.state for trial in study.trials[:24]}
    assert [trial.params["x"] for trial in sampler.trials] == list_values(study)[:24]
    assert {trial.state.name for trial in sampler.trials} == {"COMPLETE"}
    values = [trial.value for trial in sorted(sampler.trials, key=lambda trial: trial.params["x"])]
    assert values == sorted(values) and values[0] < values[-1]
    assert sampler.finished_numbers == list(range(24))


def test_losses_are_finite_and_follow_the_standings():
    rng = random.Random(0)
    for _ in range(200):
        standings = [
            (math.inf,) if rng.random() < 0.2 else (-rng.randrange(3), rng.choice([0, 0, 1]), rng.randrange(-5, 5), 0)
            for _ in range(rng.randrange(12))
        ]
        losses = compute_losses((standing, number) for number, standing in enumerate(standings))
        assert len(losses) == len(standings) and all(map(math.isfinite, losses.values()))
        assert all((standings[a] < standings[b]) == (losses[a] < losses[b]) for a in losses for b in losses)
    assert compute_losses([((0, 0, 3.5, 0), 0), ((0, 0, -1.0, 0), 1)]) == {0: 3.5, 1: -1.0}


@pytest.mark.parametrize("create_sampler", [lambda: "tpe", lambda: optuna.samplers.RandomSampler(seed=1)])
def test_a_resumed_sampler_does_not_repeat_its_first_suggestions(create_sampler):
    simulation = create_simulation(create_sampler(), 8, {"x": Float(0, 1), "y": Float(0, 1)})
    simulation.run_sweep()
    simulation.sampling["algorithm"], simulation.trials = create_sampler(), 16
    simulation.space = type(simulation.space)({"x": Float(0, 1), "y": Float(2, 3)})  # no whole configuration repeats
    assert len(set(list_values(simulation.run_sweep()))) == 16


@pytest.mark.parametrize("name", ["cmaes", "nsga2"])
def test_a_resume_restores_the_generations_of_a_sampler(name):
    def run_sessions(*trial_counts):
        simulation = create_simulation(name, 0, {"x": Float(0, 1), "y": Float(0, 1)}, epochs=1)
        for simulation.trials in trial_counts:
            simulation.run_sweep()
        return simulation.study

    study = run_sessions(15, 55, 60)
    assert list_values(study) == list_values(run_sessions(60))
    assert any(key.endswith("generation") and value for key, value in study.trials[-1].sampler_state["trial"].items())


def test_a_grid_sampler_covers_its_grid_and_nothing_else():
    grid = [0.1, 0.2, 0.4, 0.7, 0.9]
    simulation = create_simulation(optuna.samplers.GridSampler({"x": grid}), 20, {"x": Float(0, 1, default=0.4)})
    study = simulation.run_sweep(FaultyExecutor(gpu_ids=(None, None, None)))
    assert (sorted(list_values(study)), simulation.reason) == (grid, "space")


def test_the_error_of_a_sampler_names_it():
    with pytest.raises(SweepError, match="GridSampler failed: ValueError: The parameter name, x, is not found"):
        create_simulation(optuna.samplers.GridSampler({"y": [1]}), 3).run_sweep()
