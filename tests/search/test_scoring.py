"""How curves are scored, and when a rung may prune."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import FaultyExecutor, Simulation, compute_quadratic_loss

from sweeps import Choice, Float
from sweeps.executors.simulated import SimulatedExecutor
from sweeps.protocol.job import JobResult
from sweeps.space.objective import Objective
from sweeps.storage.codec import decode_event
from sweeps.storage.curve import Curve, choose_step_axis, measure_noise
from sweeps.storage.events import JobStarted, SweepFinished, TrialProgressed
from sweeps.storage.state import Study


def make_history(values, steps=None):
    return [
        {"epoch": number, "metrics": {"loss": value}, **({"step": steps[number - 1]} if steps else {})}
        for number, value in enumerate(values, 1)
    ]


def sample_noise(params, epoch):
    return random.Random(f"{params}{epoch}").gauss(0, 1)


def get_pruned_lengths(study):
    return {len(trial.history) for trial in study.trials if trial.state == "paused"}


@pytest.mark.parametrize(
    ("fields", "epoch", "value"),
    [
        ({}, 3, 1),
        ({"summary": "best"}, 3, 1),
        ({"summary": "last"}, 6, 4),
        ({"summary": "mean"}, 6, 3.6),
        ({"summary": "worst"}, 4, 8),
        ({"summary": "first"}, 2, 3),
        ({"window": 2}, 3, 2),
        ({"window": 3}, 5, 11 / 3),
        ({"window": 9}, 6, 3.6),
    ],
)
def test_each_summary_selects_its_epoch_and_value(fields, epoch, value):
    best = Curve(Objective("loss", "minimize", **fields), make_history([None, 3, 1, 8, 2, 4])).get_best()
    assert (best.epoch["epoch"], best.score.value) == (epoch, pytest.approx(value))


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(-5, 5), min_size=1), st.sampled_from([None, "last", "mean", "worst"]), st.integers(1, 4))
def test_the_score_of_a_prefix_ignores_later_epochs(values, summary, window):
    objective = Objective("loss", "maximize", summary=summary, window=1 if summary else window)
    curve = Curve(objective, history := make_history(values))
    assert all(curve.get_best(count) == Curve(objective, history[:count]).get_best() for count in range(len(values)))


def test_noise_is_zero_for_a_curve_that_overfits_and_the_deviation_for_random_values():
    assert measure_noise([(epoch - 7) ** 2 for epoch in range(30)]) == 0
    assert measure_noise([3 * sample_noise(0, epoch) for epoch in range(3000)]) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_a_steady_trial_beats_the_luckiest_report_of_an_erratic_one(seed):
    def compute_loss(params, epoch):
        mean, deviation = (-150, 10) if params["x"] == 3 else (-60, 70)
        return mean * min(1, epoch / 60) + deviation * sample_noise((params, seed), epoch)

    sweep = Simulation(6, {"x": Choice(list(range(6)))}, epochs=100, seed=seed)
    sweep.rungs = [100]
    best_trial = sweep.run_sweep(FaultyExecutor(compute_loss)).rank_trials()[0]
    assert best_trial.params == {"x": 3} and best_trial.value == pytest.approx(-150, abs=15)
    assert best_trial.number not in sweep.recorder.deleted_trials


def test_a_clean_curve_is_not_smoothed_because_a_worse_trial_is_noisy():
    def compute_loss(params, epoch):
        return (epoch - 20) ** 2 / 400 + params["x"] + (params["x"] > 0.5) * (9 + 2 * sample_noise(params, epoch))

    sweep = Simulation(10, epochs=50, method="random")
    sweep.rungs = [50]
    best_trial = sweep.run_sweep(FaultyExecutor(compute_loss)).rank_trials()[0]
    assert (sweep.study.objective.window, best_trial.value) == (1, best_trial.params["x"])


def test_a_finished_sweep_keeps_its_window_when_it_is_resumed():
    (sweep := Simulation(5, epochs=50)).run_sweep(FaultyExecutor(sample_noise))
    sweep.recorder.record_event(SweepFinished(reason="trials"))
    sweep.trials = 10
    study = sweep.run_sweep(FaultyExecutor(lambda params, epoch: -9 - epoch))
    reread = Study(Objective("loss", "minimize"), 50)
    for event in sweep.recorder.events:
        reread.apply_event(decode_event(event), event["t"])
    assert reread.objective.window == study.objective.window == 8


@pytest.mark.parametrize("untrained_count", [1, 4])
@pytest.mark.parametrize("deviation", [0, 0.001])
@pytest.mark.parametrize("seed", range(4))
def test_the_first_rung_moves_past_the_untrained_reports(untrained_count, deviation, seed):
    def compute_loss(params, epoch):
        is_trained = epoch > untrained_count
        return compute_quadratic_loss(params, epoch) if is_trained else 4 + deviation * sample_noise(params, epoch)

    study = Simulation(27, epochs=81, method="random", seed=seed).run_sweep(FaultyExecutor(compute_loss))
    assert min(get_pruned_lengths(study)) == (3 if untrained_count == 1 else 9)
    assert study.rank_trials()[0] is min(study.trials, key=lambda trial: abs(trial.params["x"] - 0.3))


@pytest.mark.parametrize("compute_loss", [lambda params, epoch: 1 / epoch, sample_noise])
def test_trials_that_tie_or_differ_only_by_noise_all_complete(compute_loss):
    assert not get_pruned_lengths(Simulation(20, epochs=27).run_sweep(FaultyExecutor(compute_loss)))


def test_tied_trials_are_promoted_or_pruned_together():
    def compute_loss(params, epoch):
        return math.floor(params["x"] * 4) + 1 / epoch

    study = Simulation(30, epochs=27, method="random").run_sweep(FaultyExecutor(compute_loss))
    assert {trial.state for trial in study.trials if trial.params["x"] < 0.25} == {"complete"}
    assert {trial.state for trial in study.trials[10:] if trial.params["x"] > 0.5} == {"paused"}


@pytest.mark.parametrize(
    ("step_lists", "expected_interval"),
    [
        ([range(10, 101, 10)], None),  # regular reports
        ([[5, 10, 15, 20, 50]], 11.25),  # episodes of any length
        ([range(10, 101, 10), range(5, 101, 5)], 10),  # equal steps
        ([range(10, 101, 10), range(5, 51, 5)], None),  # equal epochs, with another batch size
        ([[5, 10, 15, 20, 50], [5, 10, 40, 90, 200]], None),  # equal episodes
    ],
)
def test_the_axis_is_the_one_on_which_complete_trials_are_equally_long(step_lists, expected_interval):
    histories = [make_history([0] * len(steps), steps) for steps in step_lists]
    axis = choose_step_axis(histories, 1_000_000, is_required=False)
    assert (axis and axis["interval"]) == expected_interval


@pytest.mark.parametrize("seed", range(4))
def test_trials_are_compared_at_equal_steps(seed):
    def report_step(params, epoch):
        step = epoch * (1 + 2 * params["x"])
        return {"loss": params["x"] + 1 / step, "step": step}, 1

    objective = Objective("loss", "minimize", step="step")
    sweep = Simulation(15, {"x": Float(0, 1, default=0.5)}, epochs=81, seed=seed, objective=objective)
    study = sweep.run_sweep(SimulatedExecutor(report_step))
    paused_trials = [trial for trial in study.trials if trial.state == "paused"]
    for trial in paused_trials:
        previous_step, step = ([0] + [epoch["step"] for epoch in trial.history])[-2:]
        assert previous_step < 2 * trial.stop_epoch <= step  # the baseline reports every 2 steps
    assert any(len(trial.history) != trial.stop_epoch for trial in paused_trials)


@pytest.mark.parametrize("seed", range(4))
def test_the_stable_scores_of_untrained_models_prune_nothing(seed):
    def compute_loss(params, epoch):
        return params["x"] + 1 / epoch if epoch > 3 else 2 + sample_noise(params, 0) / 100

    study = Simulation(30, epochs=27, method="random", seed=seed).run_sweep(FaultyExecutor(compute_loss))
    assert get_pruned_lengths(study) == {9}
    assert study.rank_trials()[0] is min(study.trials, key=lambda trial: trial.params["x"])


class UndefinedMetricExecutor(FaultyExecutor):
    """A loss of None is a NaN before the first finite value."""

    def train_epoch(self, worker, job, epoch):
        report, seconds = self.make_report(job, epoch)
        if report.epochs[0]["metrics"]["loss"] is not None:
            return super().train_epoch(worker, job, epoch)
        is_paused = job.should_pause(report.epochs[0])
        return JobResult("paused", report, process_state="paused") if is_paused else report, seconds


@pytest.mark.parametrize("recovers", [True, False])
def test_trials_with_an_undefined_metric_continue_if_one_has_recovered(recovers):
    def compute_loss(params, epoch):
        return None if params["x"] < 0.3 and (epoch < 3 or not recovers) else params["x"] + 1 / epoch

    study = Simulation(30, epochs=27, method="random").run_sweep(UndefinedMetricExecutor(compute_loss))
    lengths = sorted(len(trial.history) for trial in study.trials if trial.params["x"] < 0.3)
    assert (study.rank_trials()[0] is min(study.trials, key=lambda trial: trial.params["x"])) == recovers
    assert min(lengths) >= 3 if recovers else lengths[-2:] == [1, 3]


def test_only_a_final_score_reaches_the_target():
    objective = Objective("loss", "minimize", summary="last")
    (sweep := Simulation(9, target=0.5, objective=objective)).run_sweep(FaultyExecutor(lambda _, epoch: epoch / 9))
    assert sweep.reason == "trials"


def test_a_short_clean_curve_is_not_averaged_with_its_start():
    study = Study(Objective("loss", "minimize", window=16), 80)
    study.apply_event(JobStarted(trial=0, params={}, worker="", start=0, stop=80))
    epochs = [epoch | {"seconds": 1} for epoch in make_history([2, 0.8, 0.4, 0.3, 0.28, 0.27, 0.27, 0.27])]
    study.apply_event(TrialProgressed(trial=0, epochs=epochs, has_checkpoint=False, outcome="complete"))
    assert study.trials[0].value == 0.27


def test_a_trial_with_one_report_does_not_decide_the_axis():
    histories = [make_history([0], [5]), make_history([0, 0, 0], [10, 20, 30])]
    assert choose_step_axis(histories, 3, is_required=True) == {"first_step": 10, "interval": 10}


@pytest.mark.parametrize(("reverses", "expected"), [(True, [False, True, False]), (False, [False] * 3)])
def test_a_rung_is_reversed_only_if_its_leaders_consistently_fall_behind(reverses, expected):
    def compute_loss(params, epoch):
        if epoch > 3:
            return -params["x"] if reverses else sample_noise(params, 0) / 100
        return params["x"] + 1 / epoch

    (sweep := Simulation(81, epochs=27, method="random")).run_sweep(FaultyExecutor(compute_loss))
    assert [rung.is_reversed for rung in sweep.scheduler.bracket.rungs] == expected


def test_a_few_clean_curves_that_fan_out_are_pruned():
    sweep = Simulation(5, {"x": Choice([1, 2, 3, 4, 5])}, epochs=3)
    assert get_pruned_lengths(sweep.run_sweep(FaultyExecutor(lambda params, epoch: -params["x"] * epoch))) == {1}


def test_an_idle_worker_waits_for_the_first_evidence_on_a_rung():
    sweep = Simulation(3, {"x": Choice([0.3, 0.7, 1])}, epochs=3)
    study = sweep.run_sweep(FaultyExecutor(gpu_ids=[None] * 3))
    assert [trial.params["x"] for trial in study.trials if trial.state == "complete"] == [0.3]
