import contextlib
import math
import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import LINE_SPACE, OBJECTIVE, FaultyExecutor, Simulation, compute_quadratic_loss, make_failure

from sweeps import Choice, Float, Int
from sweeps.errors import TrialsFailedError
from sweeps.protocol.job import EpochReport, Failure, JobResult, make_crash_result
from sweeps.search.rungs import compute_rung_epochs, learn_rung_epochs
from sweeps.space.objective import Objective
from sweeps.storage.codec import decode_event
from sweeps.storage.events import JobStarted, TrialProgressed
from sweeps.storage.state import Study


def run_search(loss, trials, *arguments, **options):
    return Simulation(trials, *arguments, **options).run_sweep(FaultyExecutor(loss))


def make_loss_by_arrival(losses):
    arrivals = {}
    return lambda params, _: losses(arrivals.setdefault(params["x"], len(arrivals)))


def get_complete_trials(study):
    return [trial.number for trial in study.trials if trial.state == "complete"]


def test_rungs():
    assert compute_rung_epochs(1, 3, 27) == [1, 3, 9, 27]
    assert compute_rung_epochs(2, 4, 10) == [2, 8, 10]
    assert compute_rung_epochs(5, 3, 5) == [5]


def test_ties_go_to_the_lower_validation_loss():
    objective = Objective("accuracy", "maximize")
    epochs = [{"accuracy": 0.9, "val_loss": 0.4}, {"accuracy": 0.9, "val_loss": 0.3}, {"accuracy": 0.8, "val_loss": 0}]
    assert min(epochs, key=lambda metrics: objective.compute_epoch_key(metrics, 1)) is epochs[1]


def test_the_better_of_two_is_promoted_while_rank_reliability_is_zero():
    (sweep := Simulation(9)).run_sweep(FaultyExecutor(make_loss_by_arrival(lambda arrival: abs(arrival - 1))))
    assert [(job["trial"], job["stop"]) for job in sweep.jobs[:4]] == [(0, 1), (1, 1), (1, 3), (2, 1)]


def compute_warm_up_loss(params, epoch):
    """The higher `x`, the better in the first epoch; after that, 0.3 is best."""
    return 2 - params["x"] if epoch == 1 else (params["x"] - 0.3) ** 2 + 1 / epoch


def compute_noisy_first_loss(params, epoch):
    return 2 + random.Random(str(params)).random() if epoch == 1 else compute_quadratic_loss(params, epoch)


@pytest.mark.parametrize(
    ("loss", "reliability", "past_each_rung"),
    [(compute_quadratic_loss, 1, [18, 6, 2]), (compute_warm_up_loss, 0, [54, 18, 6])],
)
def test_more_trials_are_promoted_if_the_first_rung_is_unreliable(loss, reliability, past_each_rung):
    (sweep := Simulation(54, epochs=81, method="random")).run_sweep(FaultyExecutor(loss))
    assert sweep.scheduler.bracket.rank_reliability[0] == reliability
    for rung, quota in zip(sweep.scheduler.bracket.rungs, past_each_rung, strict=False):
        assert {number for _, number in rung.entries[:quota]} <= rung.promoted
        assert len(rung.promoted) <= 1.5 * quota + 1


def test_the_sampler_follows_later_rungs_if_the_first_is_noise():
    late = [
        abs(trial.params["x"] - 0.3)
        for seed in range(4)
        for trial in run_search(compute_noisy_first_loss, 90, epochs=27, seed=seed).trials[-15:]
    ]
    assert statistics.median(late) < 0.12  # random search gives 0.25


def test_idle_workers_run_speculative_promotions_or_are_released():
    runs = {workers: Simulation(40, epochs=50) for workers in (2, 8)}
    for workers, sweep in runs.items():
        sweep.run_sweep(FaultyExecutor(gpu_ids=[None] * workers), is_cluster=True)
    assert len(get_complete_trials(runs[2].study)) <= 2 and len(get_complete_trials(runs[8].study)) >= 4
    executor = runs[8].executor
    reserved_seconds = sum(executor.release_times.get(worker, executor.now) for worker in executor.gpu_ids)
    assert executor.now < 65 < runs[2].executor.now and runs[8].study.epochs_run / reserved_seconds > 0.85
    assert all(trial.epochs_trained == len(trial.history) for trial in runs[8].study.trials)


@pytest.mark.parametrize("trials", [1, 2, 5])
def test_the_best_trial_completes_with_any_trial_budget(trials):
    assert len(run_search(compute_quadratic_loss, trials, epochs=27).rank_trials()[0].history) == 27


def test_a_target_ends_the_search_and_its_trial_completes():
    best_trial = (study := run_search(compute_quadratic_loss, 50, target=1.1)).rank_trials()[0]
    assert len(study.trials) < 5 and len(best_trial.history) == 9 and best_trial.history[0]["metrics"]["loss"] <= 1.1


def test_the_baseline_comes_first_and_is_trained_in_full_even_if_it_is_worst():
    study = run_search(compute_quadratic_loss, 9, {"x": Float(0, 1, default=1)})
    assert (study.trials[0].params, len(study.trials[0].history)) == ({"x": 1}, 9)
    assert study.rank_trials()[0].number != 0


@pytest.mark.parametrize(("default", "complete_count"), [(0.3, 2), (1, 5)])
def test_only_the_best_of_the_trials_worse_than_the_baseline_completes(default, complete_count):
    assert (
        len(get_complete_trials(run_search(compute_quadratic_loss, 13, {"x": Float(0, 1, default=default)}, epochs=3)))
        == complete_count
    )


def test_the_second_best_trial_completes_if_the_best_fails_late():
    finalists = []

    def fail_first_finalist(job, epoch, gpu_id):
        if epoch == 9:
            finalists.append(job.trial)
        return epoch == 9 and job.trial == finalists[0] and make_failure()

    study = Simulation(9).run_sweep(FaultyExecutor(fault=fail_first_finalist))
    others = [trial for trial in study.trials if trial.state != "failed"]
    assert len(others) == 8 and study.rank_trials()[0] is min(others, key=lambda trial: abs(trial.params["x"] - 0.3))
    assert study.rank_trials()[0].state == "complete"


def test_the_quota_bounds_completions_if_each_new_trial_is_the_best():
    study = run_search(make_loss_by_arrival(lambda arrival: -arrival), 12, epochs=4, eta=4)
    assert len(get_complete_trials(study)) <= 12 / 4 * 5 / 3 and get_complete_trials(study)[-1] == 11


def test_training_again_is_a_revision_only_if_the_results_differ():
    study = Study(OBJECTIVE, 9)

    def train(start, *losses):
        study.apply_event(JobStarted(trial=0, params={}, is_baseline=False, worker="", start=start, stop=9))
        epochs = [{"epoch": e, "metrics": {"loss": x}, "seconds": 1} for e, x in enumerate(losses, start + 1)]
        study.apply_event(TrialProgressed(trial=0, epochs=epochs, has_checkpoint=True, outcome="lost"))
        return study.trials[0].revision, len(study.trials[0].history)

    assert train(0, 5, 4, 3, 2) == (0, 4)
    assert train(0, 5, 4) == (0, 4)
    assert train(0, 5, 4.1) == (1, 2)
    assert train(2, 3.1, 2.1, 1.1) == (1, 5)
    assert train(0, 5.2) == (2, 1)


@pytest.mark.parametrize("seed", range(6))
def test_the_last_promotion_waits_for_deferred_promotions_at_lower_rungs(seed):
    def noise(params, epoch):
        return params["x"] + random.Random(f"{params}{epoch}").random() / 4 - epoch / 4

    study = (sweep := Simulation(25, epochs=11, eta=5, seed=seed, method="random")).run_sweep(FaultyExecutor(noise))
    assert get_complete_trials(study) == [sweep.scheduler.bracket.rungs[-1].entries[0][1]]


def test_only_a_good_baseline_is_refined():
    def loss(params, epoch):
        return sum((value - 0.3) ** 2 for value in params.values()) + 1 / epoch

    def get_copied_fraction(default, seed):
        space = {f"x{axis}": Float(0, 1, default=default) for axis in range(10)}
        trials = run_search(loss, 8, space, seed=seed).trials
        return statistics.mean(value == default for trial in trials[4:] for value in trial.params.values())

    assert 0.45 < statistics.mean(get_copied_fraction(0.32, seed) for seed in range(5)) < 0.75
    assert statistics.mean(get_copied_fraction(1.0, seed) for seed in range(5)) == 0


def test_a_baseline_that_diverged_is_not_copied():
    trials = run_search(lambda *_: math.nan, 8, {f"x{axis}": Float(0, 1, default=0.5) for axis in range(5)}).trials
    assert [value for trial in trials[1:] for value in trial.params.values() if value == 0.5] == []


def test_trials_that_exit_early_use_no_promotion():
    def exit_early(job, *_):
        epochs = [{"epoch": 1, "metrics": {"loss": 5}, "seconds": 1, "threads": 1}]
        return 0 < job.trial < 6 and JobResult("complete", EpochReport(epochs=epochs))

    study = Simulation(9, epochs=3).run_sweep(
        FaultyExecutor(make_loss_by_arrival(lambda arrival: arrival != 0), fault=exit_early)
    )
    assert [trial.number for trial in study.trials if len(trial.history) == 3] == [0, 6, 7, 8]


def test_a_worker_warming_up_does_not_make_later_epochs_look_cheap():
    slow_start = FaultyExecutor(
        lambda params, _: -params["x"], fault=lambda job, epoch, _: 21 * ((job.trial, epoch) == (0, 1))
    )
    study = Simulation(2, {"x": Float(0, 1, default=1)}).run_sweep(slow_start)
    assert study.estimate_seconds(study.trials[1], 1, 9) == 8


def test_the_sampler_learns_from_paused_trials():
    def loss(params, epoch):
        return (params["x"] - 0.3) ** 2 + (math.log10(params["lr"]) + 3) ** 2 / 16 + 1 / epoch

    early, late = [], []
    for seed in range(5):
        trials = run_search(loss, 40, LINE_SPACE | {"lr": Float(1e-5, 0.1, log=True)}, epochs=27, seed=seed).trials
        assert sum(trial.state == "paused" for trial in trials) > 30
        early += [loss(trial.params, math.inf) for trial in trials[:5]]
        late += [loss(trial.params, math.inf) for trial in trials[-10:]]
    assert statistics.median(late) < statistics.median(early) / 4


def test_the_sampler_learns_in_a_large_space_too():
    def loss(params, epoch):
        return sum((value - 0.3) ** 2 for value in params.values()) + 1 / epoch

    early, late = [], []
    for seed in range(5):
        trials = run_search(loss, 40, {f"x{axis}": Float(0, 1) for axis in range(7)}, seed=seed).trials
        early += [loss(trial.params, math.inf) for trial in trials[:10]]
        late += [loss(trial.params, math.inf) for trial in trials[-10:]]
    assert statistics.median(late) < statistics.median(early) / 3


def test_the_sampler_avoids_a_region_that_diverges():
    late = []
    for seed in range(5):
        study = run_search(lambda params, _: math.nan if params["x"] > 0.4 else 1.0, 40, seed=seed)
        late += [trial.state == "diverged" for trial in study.trials[20:]]
    assert statistics.mean(late) < 0.3  # random search gives 0.6


@pytest.mark.parametrize("method", ["bayes", "random", "grid"])
def test_a_finite_space_is_covered_once_and_ends_the_sweep(method):
    space = {"x": Choice([0, 1]), "depth": Int(1, 3, when={"x": 1}), "rate": Float(0, 0.4, step=0.1)}
    study = (sweep := Simulation(100, space, method=method, grid=space)).run_sweep()
    assert (len(study.tried_configs), len(study.trials), sweep.reason) == (20, 20, "space")


@pytest.mark.parametrize("seconds", [32, 60, 200])
def test_the_best_trial_completes_under_a_time_limit(seconds):
    study = Simulation(None, epochs=27).run_sweep(seconds=seconds)
    assert seconds - 45 <= study.epochs_run <= seconds
    assert len(study.rank_trials()[0].history) == 27


@pytest.mark.parametrize("seconds", [500, 700, 1500])
def test_a_time_limit_allows_for_epochs_that_grow_longer(seconds):
    executor = FaultyExecutor(seconds=lambda epoch: 2 * epoch)
    best_trial = (
        study := Simulation(None, {"x": Float(0, 1, default=1)}, epochs=12, eta=4).run_sweep(executor, seconds)
    ).rank_trials()[0]
    assert seconds - 250 <= executor.now < seconds
    assert (best_trial.is_baseline, len(best_trial.history)) == (False, 12)
    paused = next(trial for trial in study.trials if len(trial.history) == 1)
    assert study.estimate_seconds(paused, 4, 12) == pytest.approx(sum(2 * epoch for epoch in range(5, 13)))


@pytest.mark.parametrize("seconds", [300, 400, 700])
def test_growing_epochs_are_allowed_for_without_a_baseline_too(seconds):
    executor = FaultyExecutor(seconds=lambda epoch: 2 * epoch)
    assert len(Simulation(None, epochs=12, eta=4).run_sweep(executor, seconds).rank_trials()[0].history) == 12
    assert executor.now < seconds


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    trials=st.integers(1, 14),
    workers=st.integers(1, 5),
    eta=st.integers(2, 4),
    epochs=st.integers(1, 12),
    baseline=st.sampled_from([None, 0.9]),
    seed=st.integers(0, 2**16),
)
def test_invariants_hold_under_any_order_failures_and_restarts(trials, workers, eta, epochs, baseline, seed):
    def noisy(params, epoch):
        return round(random.Random(f"{params}{epoch}").random(), 1)  # with many ties

    def fault(job, *_):
        faults = [
            make_failure(f"error {rng.random()}"),
            JobResult("diverged", failure=Failure("NaN")),
            make_crash_result("died"),
        ]
        return rng.choice(faults) if rng.random() < 0.08 else rng.uniform(0.1, 3)

    def exit_at_random():
        if rng.random() < 0.03:
            raise SystemExit

    rng, sweep = random.Random(seed), Simulation(trials, {"x": Float(0, 1, default=baseline)}, epochs, eta, seed)
    study, executor = sweep.study, None
    while not hasattr(sweep, "reason"):
        with contextlib.suppress(SystemExit, TrialsFailedError):
            sweep.run_sweep(executor := FaultyExecutor(noisy, [None] * workers, fault), on_iteration=exit_at_random)
        reread = Study(OBJECTIVE, epochs)  # a resumed driver makes the same decision
        for event in sweep.recorder.events:
            reread.apply_event(decode_event(event), event["t"])
        assert reread.trials == study.trials
        assert (
            sweep.scheduler.failure_detector.suspected_streak
            or sweep.make_scheduler(reread).select_next_job() == sweep.scheduler.select_next_job()
        )

    assert len(study.trials) == len(study.tried_configs) == trials and not study.active and not executor.processes
    assert study.epochs_run == sum(len(trial.history) for trial in study.trials)
    valid = [trial for trial in study.trials if trial.state in ("paused", "complete")]
    for trial in study.trials:
        assert [epoch["epoch"] for epoch in trial.history] == list(range(1, len(trial.history) + 1))
        assert trial not in valid or len(trial.history) in sweep.rungs
    for rung in sweep.scheduler.bracket.rungs:
        assert {number for _, number in rung.entries} <= {trial.number for trial in valid}
    if valid:
        best_trial = study.rank_trials()[0]
        assert len(best_trial.history) == epochs
        assert best_trial.score == min(trial.score for trial in valid)


def test_rungs_are_learnt_from_the_first_length_and_extended_by_a_much_longer_one():
    assert [learn_rung_epochs(None, length, None, 3) for length in (1, 14, 2700)] == [
        [1],
        [1, 3, 9, 14],
        [100, 300, 900, 2700],
    ]
    assert learn_rung_epochs(None, 14, 2, 3) == [2, 6, 14]
    assert learn_rung_epochs([1, 3], 5, None, 3) is None and learn_rung_epochs([1, 3], 20, None, 3) == [1, 3, 9, 20]


def test_trials_pause_only_at_epochs_that_report_the_metric():
    class EveryThird(FaultyExecutor):
        def train_epoch(self, worker, job, epoch):
            report, seconds = self.make_report(job, epoch)
            if epoch % 3:
                report.epochs[0]["metrics"] = {}
                return report, seconds
            if job.stop_epoch < epoch:
                return JobResult("paused", report, process_state="paused"), seconds
            return super().train_epoch(worker, job, epoch)

    study = Simulation(12, epochs=27).run_sweep(EveryThird())
    assert {len(trial.history) for trial in study.trials} == {3, 9, 27}
    assert study.rank_trials()[0] is min(study.trials, key=lambda trial: abs(trial.params["x"] - 0.3))
