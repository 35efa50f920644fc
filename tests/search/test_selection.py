"""Requirements, queued trials, earlier sweeps and the statistics of a confirmation, without processes."""

import math
import random
import statistics

import numpy as np
import pytest
import torch
from simulation import FaultyExecutor, Simulation, compute_quadratic_loss

from sweeps import Float, InputError
from sweeps.classification.metrics import compute_confidence_intervals, compute_outcomes
from sweeps.executors.simulated import SimulatedExecutor
from sweeps.search.confirmation import rank_finalists
from sweeps.space.objective import Objective, Requirement
from sweeps.storage.events import ConfirmationFinished, TrialQueued
from sweeps.storage.paired_comparison import is_significantly_different


class SizeReportingExecutor(SimulatedExecutor):
    """`size` is x, and is reported in each epoch, before the loop, or after it."""

    def __init__(self, when):
        super().__init__(lambda params, epoch: ({"loss": 1 / epoch - params["x"]}, 1))
        self.when = when

    def make_report(self, job, epoch):
        report, seconds = super().make_report(job, epoch)
        if self.when == "each epoch":
            report.epochs[0]["metrics"]["size"] = job.params["x"]
        elif epoch == {"before": 1, "after": job.last_epoch}[self.when]:
            report.results = {"size": job.params["x"]}
        return report, seconds


def make_simulation(text, trials=30, seed=0):
    sweep = Simulation(trials, seed=seed)
    sweep.study.objective = Objective("loss", "minimize", (Requirement.from_string(text),))
    return sweep


@pytest.mark.parametrize("when", ["each epoch", "before", "after"])
def test_the_best_trial_meets_the_requirement(when):
    study = make_simulation("size <= 0.4").run_sweep(SizeReportingExecutor(when))
    allowed = [trial.params["x"] for trial in study.trials if trial.params["x"] <= 0.4]
    assert (study.rank_trials()[0].params["x"], study.rank_trials()[0].state) == (max(allowed), "complete")
    assert all(trial.params["x"] <= 0.4 for trial in study.rank_trials())


@pytest.mark.parametrize("when", ["each epoch", "before"])
def test_a_requirement_steers_the_sampler_and_costs_no_long_training(when):
    studies = [make_simulation("size<0.3", seed=seed).run_sweep(SizeReportingExecutor(when)) for seed in range(4)]
    assert statistics.mean(t.params["x"] < 0.3 for study in studies for t in study.trials[10:]) > 0.6  # by chance, 0.3
    assert make_simulation("size<-1").run_sweep(SizeReportingExecutor(when)).epochs_run < 100


def test_a_misspelt_or_unreported_requirement_ends_the_sweep_early():
    for name, trials in (("sizes", 1), ("memory", 30)):
        with pytest.raises(InputError, match=f"'{name}', which no trial reports"):
            (sweep := make_simulation(f"{name}<1")).run_sweep(SizeReportingExecutor("each epoch"))
        assert len(sweep.study.trials) <= trials and len(sweep.get_trials_in_state("complete")) <= 1


def test_a_queued_trial_follows_the_baseline_and_trains_in_full():
    sweep = Simulation(4, {"x": Float(0, 1, default=0.3)})
    sweep.study.apply_event(TrialQueued(id="a", params={"x": 9}))
    trials = sweep.run_sweep().trials
    assert [(trial.params["x"], len(trial.history)) for trial in trials[:2]] == [(0.3, 9), (9, 9)] and len(trials) == 4


def test_a_related_sweep_helps_and_a_misleading_one_does_little_harm():
    space = {f"x{axis}": Float(0, 1) for axis in range(5)}

    def run(centre, seed, earlier=()):
        sweep = Simulation(24, space, seed=seed)
        sweep.sampling["warm_start_configs"] = earlier
        sweep.run_sweep(
            FaultyExecutor(lambda params, epoch: sum((x - centre) ** 2 for x in params.values()) + 1 / epoch)
        )
        return sweep

    def regret(source):
        runs = (
            run(0.25, seed, [run(source, -seed).scheduler.get_warm_start_configs()] if source else ())
            for seed in range(1, 6)
        )
        return statistics.mean(sweep.study.rank_trials()[0].score.value - 1 / 9 for sweep in runs)

    alone = regret(None)
    assert regret(0.27) < 0.7 * alone and regret(0.9) < 1.6 * alone


def test_finalists_are_ranked_by_mean_and_after_a_better_unconfirmed_trial():
    study = Simulation(12).run_sweep(FaultyExecutor(compute_quadratic_loss))
    first, second, third, fourth = (trial.number for trial in study.rank_trials()[:4])
    study.apply_event(ConfirmationFinished(finalists=rank_finalists({second: [2, 2.1], fourth: [1, 1.1]}, "minimize")))
    assert [trial.number for trial in study.rank_trials()[:4]] == [first, fourth, second, third]


def test_rank_finalists_sorts_by_mean_and_marks_insignificant_differences():
    runs = {1: [0.83, 0.84, 0.829], 2: [0.84, 0.835, 0.845], 3: [0.7, 0.71, 0.69], 4: [0.9, None, 0.9]}
    results = rank_finalists(runs, "maximize")
    assert [(each["trial"], each["within_noise"]) for each in results] == [
        (2, False),
        (1, True),
        (3, False),
        (4, False),
    ]
    assert (results[0]["mean"], results[0]["sd"], results[3]["mean"]) == (
        pytest.approx(0.84),
        pytest.approx(0.005),
        None,
    )
    assert rank_finalists({1: [0.1], 2: [0.9]}, "minimize")[1]["within_noise"]  # one seed gives no variance


def make_logits(is_right, labels):
    return torch.nn.functional.one_hot(torch.where(torch.tensor(is_right), labels, (labels + 1) % 3), 3).float()


@pytest.mark.parametrize(
    ("wins", "losses", "differ"), [(0, 0, False), (5, 0, False), (6, 0, True), (30, 20, False), (40, 20, True)]
)
def test_paired_accuracies_differ_where_the_exact_sign_test_says_so(wins, losses, differ):
    labels = torch.arange(1000) % 3
    first = [True] * wins + [False] * losses + [True] * (1000 - wins - losses)
    second = [False] * wins + [True] * losses + first[wins + losses :]
    pair = (compute_outcomes(make_logits(each, labels), labels)["val_accuracy"] for each in (first, second))
    assert is_significantly_different(*pair) == differ


def test_balanced_accuracy_weighs_the_rare_class_in_a_comparison():
    labels = torch.tensor([2] * 20 + [0] * 980)
    finds_rare, finds_common = [True] * 980 + [False] * 20, [False] * 20 + [True] * 980
    first, second = (compute_outcomes(make_logits(each, labels), labels) for each in (finds_rare, finds_common))
    assert [is_significantly_different(first[name], second[name]) for name in first] == [False, True]


def test_the_test_intervals_cover_the_truth_19_times_in_20():
    rng, labels = random.Random(0), torch.tensor([0] * 200 + [1] * 60 + [2] * 20)
    recalls = np.array([0.95, 0.8, 0.6])
    truths = {"accuracy": recalls[labels].mean(), "balanced_accuracy": recalls.mean()}
    found = [
        compute_confidence_intervals(make_logits([rng.random() < p for p in recalls[labels].tolist()], labels), labels)
        for _ in range(400)
    ]
    for name, truth in truths.items():
        assert math.isclose(
            statistics.fmean(low <= truth <= high for low, high in (x[name] for x in found)), 0.95, abs_tol=0.03
        )
