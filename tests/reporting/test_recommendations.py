"""Importances and recommendations, on objectives with known effects."""

import math
import random
import shlex
from dataclasses import replace

import pytest
from recorded import record_sweep

from sweeps import Choice, Float, Int
from sweeps.config.sweep_file import read_sweep_file
from sweeps.reporting import recommendations
from sweeps.reporting.importance import compute_importances
from sweeps.reporting.summary import summarize_sweep
from sweeps.storage.codec import decode_space
from sweeps.storage.sweep_directory import SweepDirectory

CONDITIONAL_SPACE = {
    "model": Choice(["big", "small", "tiny"]),
    "optimizer": Choice(["sgd", "adam"]),
    "lr": [Float(1e-3, 1, log=True, when={"optimizer": "sgd"}), Float(1e-5, 1e-2, log=True)],
    "decay": [Float(0.01, 0.3, when={"model": "big"}), Float(1e-5, 1e-3, log=True)],
    "width": Int(8, 64, when={"model": "big"}),
    "momentum": Float(0, 1, when={"optimizer": "sgd"}),
    "dropout": Float(0, 0.5),
}


def record_noisy_sweep(directory, loss, trials=40, seed=0, space=CONDITIONAL_SPACE):
    def compute_noisy_loss(params, epoch):
        return loss(params) + 1 / epoch + random.Random(str(params)).gauss(0, 0.03)

    return SweepDirectory(
        record_sweep(directory, trials, space=space, loss=compute_noisy_loss, seed=seed, fails=lambda _: False)
    )


@pytest.mark.parametrize("seed", range(3))
def test_importance_goes_to_a_choice_and_not_to_its_conditional_ranges(tmp_path, seed):
    def compute_loss(params):
        return (params["model"] != "big") + params["dropout"]  # variances of 0.222 and 0.021

    importances = compute_importances(record_noisy_sweep(tmp_path / "out", compute_loss, seed=seed))
    assert importances["model"] == pytest.approx(0.91, abs=0.07) and importances["dropout"] == pytest.approx(
        0.09, abs=0.05
    )
    assert all(importance < 0.03 for name, importance in importances.items() if name not in ("model", "dropout"))


def test_conditional_parameter_with_an_effect_is_important(tmp_path):
    importances = compute_importances(
        record_noisy_sweep(tmp_path / "out", lambda params: 2 * params.get("momentum", 0.5), trials=60)
    )
    assert importances["momentum"] > 0.4 and importances["momentum"] + importances["optimizer"] > 0.95


def test_noise_has_no_importance_and_widens_no_range(tmp_path):
    for seed in range(4):
        sweep = record_noisy_sweep(tmp_path / str(seed), lambda _: 0, seed=seed)
        assert compute_importances(sweep) == {}
        assert recommendations.recommend_next_steps(sweep, summarize_sweep(sweep), {})[-1].text.startswith(
            "No range needs widening"
        )


def test_importance_is_none_with_too_few_trials(tmp_path):
    sweep = record_noisy_sweep(tmp_path / "out", lambda params: params["dropout"], trials=8)
    assert (
        compute_importances(sweep) is None
        and "too few trials" in recommendations.recommend_next_steps(sweep, summarize_sweep(sweep), None)[-1].text
    )


def test_recommended_range_extends_past_the_edge_and_has_a_resume_command(tmp_path):
    sweep = SweepDirectory(record_sweep(tmp_path / "out", 40))
    summary, importances = summarize_sweep(sweep), compute_importances(sweep)
    ranges = recommendations.recommend_wider_ranges(summary, decode_space(sweep.config.space), importances)
    assert ranges == {"lr": Float(1e-4, 0.1, log=True, when={})}
    recommendations.write_wider_file(sweep.path, ranges)
    arguments = shlex.split(recommendations.recommend_next_steps(sweep, summary, importances)[-1].command)
    assert arguments == ["sweep", "resume", "out", "--space", "out/wider.yaml", "--trials", "60"]


@pytest.mark.parametrize(
    ("parameter", "best_value", "expected"),
    [
        (Float(0, 0.5), 0.01, None),
        (Float(0.5, 0.95), 0.94, Float(0.5, 0.975)),
        (Float(0.5, 1.0), 0.99, None),
        (Float(0.2, 0.9), 0.21, Float(0.1, 0.9)),
        (Int(1, 8), 1, None),
        (Int(4, 8), 8, Int(4, 10)),
        (Int(16, 256, log=True), 16, Int(4, 256, log=True)),
        (Choice([32, 64, 128]), 128, Choice([32, 64, 128, 256])),
        (Choice([0.0, 0.1, 0.2]), 0.2, Choice([0.0, 0.1, 0.2, 0.3])),
        (Choice([0.0, 0.1, 0.2]), 0.0, None),
        (Choice([1, 2, 3]), 1, None),
    ],
)
def test_range_is_widened_only_to_valid_values(tmp_path, parameter, best_value, expected):
    assert recommendations._widen_parameter(parameter, best_value) == expected
    if expected:
        recommendations.write_wider_file(tmp_path, {"p": expected})
        stored = read_sweep_file(tmp_path / "wider.yaml").parameters["p"]
        ignored_step = {"step": None}  # an Int may be read back with `step=1`, which has the same values
        assert stored.get_domain() | ignored_step == expected.get_domain() | ignored_step
        assert list(stored.get_values() or ()) == list(expected.get_values() or ())


def list_advice(sweep, **best_params):
    summary = summarize_sweep(sweep)
    summary = replace(summary, best=replace(summary.best, params=summary.best.params | best_params))
    steps = recommendations.recommend_next_steps(sweep, summary, compute_importances(sweep))
    return " ".join(step.text for step in steps)


@pytest.mark.parametrize(("parameter", "sign", "best_value"), [(Float(0, 1), -1, 0.997), (Int(1, 20), 1, 1)])
def test_an_edge_that_cannot_be_widened_is_reported(tmp_path, parameter, sign, best_value):
    sweep = record_noisy_sweep(tmp_path / "out", lambda params: sign * params["x"], trials=20, space={"x": parameter})
    advice = list_advice(sweep, x=best_value)
    assert f"x = {best_value} is at the edge of its range ({parameter})" in advice and "No range" not in advice


@pytest.mark.parametrize("has_effect", [False, True])
def test_a_parameter_that_only_causes_divergence_is_not_widened(tmp_path, has_effect):
    def compute_loss(params):
        return math.nan if params["x"] > 7 else params["x"] * has_effect

    sweep = record_noisy_sweep(tmp_path / "out", compute_loss, trials=100, space={"x": Float(2, 10)})
    summary = summarize_sweep(sweep)
    summary = replace(summary, best=replace(summary.best, params={"x": 2.1}))
    ranges = recommendations.recommend_wider_ranges(summary, decode_space(sweep.config.space), {"x": 1})
    assert any(trial.state == "diverged" for trial in summary.trials) and ("x" in ranges) == has_effect
