"""Bugs in the task, transient failures, deadlines and stop requests, on the simulated executor."""

import contextlib
import math
import random

import pytest
from simulation import FaultyExecutor, Simulation, compute_quadratic_loss, make_failure

from sweeps import Choice, Float
from sweeps.errors import TrialsFailedError
from sweeps.protocol.job import JobResult, make_crash_result
from sweeps.protocol.messages import WorkerDown, WorkerUp

TWO_WORKERS = [None, None]


@pytest.mark.parametrize("workers", [1, 2, 8])
@pytest.mark.parametrize("bad_epoch", [1, 2, 5, 27])
def test_an_error_that_every_trial_meets_stops_the_sweep_early_and_a_retry_recovers_it(bad_epoch, workers):
    sweep = Simulation(40, epochs=27)
    with pytest.raises(TrialsFailedError) as error:
        sweep.run_sweep(
            FaultyExecutor(gpu_ids=[None] * workers, fault=lambda job, epoch, _: epoch == bad_epoch and make_failure())
        )
    assert str(error.value).count("Traceback") == 1
    failed = sweep.get_trials_in_state("failed")
    assert len(failed) <= max(5, workers + 1) and sweep.study.epochs_run < 40 * 27 / 3
    assert set(failed) <= set(sweep.scheduler.get_retained_trials())
    study = sweep.run_sweep(retried=failed)
    assert (len(study.trials), sweep.get_trials_in_state("failed"), study.rank_trials()[0].state) == (
        40,
        [],
        "complete",
    )


@pytest.mark.parametrize("bad_epoch", [1, 4])
@pytest.mark.parametrize("is_bad", [lambda p: p["x"] < 0.7, lambda p: p["kind"] != "c", lambda p: p["x"] > 0.2])
def test_an_error_in_one_region_fails_only_those_trials(is_bad, bad_epoch):
    finished = 0
    for seed in range(10):
        sweep = Simulation(20, {"x": Float(0, 1), "kind": Choice(["a", "b", "c"]), "y": Float(0, 1)}, seed=seed)
        fault = lambda job, epoch, _: epoch == bad_epoch and is_bad(job.params) and make_failure()  # noqa: E731
        with contextlib.suppress(TrialsFailedError):  # the few probes can miss a small healthy region
            study = sweep.run_sweep(FaultyExecutor(gpu_ids=TWO_WORKERS, fault=fault))
            finished += len(study.trials) == 20 and study.rank_trials()[0].state == "complete"
    assert finished >= 8


def test_a_running_trial_in_its_first_epoch_prevents_the_abort():
    sweep = Simulation(12)
    study = sweep.run_sweep(
        FaultyExecutor(gpu_ids=TWO_WORKERS, fault=lambda job, epoch, _: 500 if job.trial == 0 else make_failure())
    )
    assert study.rank_trials()[0].number == 0 and len(study.trials) == 12


@pytest.mark.parametrize(
    ("faults", "state"),
    [
        ([make_failure("OSError: stale", "transient")] * 2, "complete"),
        ([make_failure("OSError: stale", "transient")] * 3, "failed"),
        ([make_crash_result("It died")] * 2, "complete"),
        ([make_crash_result("It died")] * 3, "failed"),
        ([1e9], "complete"),
        ([1e9] * 2, "failed"),
        ([make_failure()], "failed"),
    ],
)
def test_a_transient_failure_is_retried_before_the_trial_fails(faults, state):
    faults = list(faults)
    executor = FaultyExecutor(
        gpu_ids=TWO_WORKERS, fault=lambda job, epoch, _: (job.trial, epoch) == (0, 8) and faults and faults.pop()
    )
    study = Simulation(6, {"x": Float(0, 1, default=0.3)}).run_sweep(executor)
    assert (study.trials[0].state, faults) == (state, [])
    assert executor.now < 1500


def test_losing_a_worker_loses_no_results_of_its_paused_trials(capsys):
    sweep, executor = Simulation(12), FaultyExecutor(gpu_ids=TWO_WORKERS)
    executor.schedule_message("w1", WorkerDown("gone"), 4.5)
    executor.gpu_ids["w3"] = None
    executor.schedule_message("w3", WorkerUp(host="", gpu_id=None), 7)
    study = sweep.run_sweep(executor)
    assert sweep.get_trials_in_state("failed") == [] and study.rank_trials()[0].state == "complete"
    assert {job["worker"] for job in sweep.jobs if job["t"] > 4.5} == {"w2", "w3"}
    assert all(
        e["metrics"]["loss"] == compute_quadratic_loss(t.params, e["epoch"]) for t in study.trials for e in t.history
    )


def test_the_reason_for_a_restart_is_printed_once(capsys):
    class Unlisted(FaultyExecutor):
        def train_epoch(self, worker, job, epoch):
            payload, seconds = super().train_epoch(worker, job, epoch)
            getattr(payload, "report", payload).no_checkpoint_reason = "a checkpoint would lack step"
            return JobResult(payload.status, payload.report) if isinstance(payload, JobResult) else payload, seconds

    assert Simulation(9).run_sweep(Unlisted()).rank_trials()[0].state == "complete"
    assert capsys.readouterr().err.count("trains again from epoch 1, since a checkpoint would lack step") == 1


def test_the_best_trial_ranks_first_if_the_deadline_interrupts_it():
    def loss(params, epoch):
        return (0.1 if params["wide"] else 1) * (1 + 1 / epoch)

    sweep = Simulation(12, {"wide": Choice([False, True], default=False), "x": Float(0, 1, default=0.5)})
    executor = FaultyExecutor(loss, TWO_WORKERS, lambda job, epoch, _: 10 if job.params["wide"] and epoch > 3 else 0.05)
    best_trial = sweep.run_sweep(executor, seconds=45).rank_trials()[0]
    assert (best_trial.params["wide"], best_trial.state, sweep.reason) == (True, "pending", "time")
    assert best_trial.number in sweep.scheduler.get_retained_trials() and not executor.processes
    assert sweep.run_sweep(seconds=math.inf).trials[best_trial.number].state == "complete"


def test_a_stopped_trial_is_kept_and_the_sampler_still_follows_it():
    def count_copied_values(stops):
        def request_stop():
            if stops and len(sweep.study.trials[:1] and sweep.study.trials[0].history) == 4:
                sweep.tuner.stop_trial(0, "Stopped.")

        sweep = Simulation(8, {f"x{axis}": Float(0, 1, default=0.3) for axis in range(8)})
        study = sweep.run_sweep(
            FaultyExecutor(lambda p, e: sum(abs(x - 0.3) for x in p.values()) + 0.1 / e), on_iteration=request_stop
        )
        assert (study.trials[0].state, study.rank_trials()[0].number) == ("stopped" if stops else "complete", 0)
        assert 0 in sweep.scheduler.get_retained_trials()
        return sum(value == 0.3 for trial in study.trials[4:] for value in trial.params.values())

    assert count_copied_values(stops=True) >= count_copied_values(stops=False) / 2 > 4


def test_a_nondeterministic_trial_that_always_crashes_at_one_epoch_fails():
    executor = FaultyExecutor(
        lambda *_: random.random(), fault=lambda job, epoch, _: epoch == 9 and make_crash_result("It died")
    )
    with contextlib.suppress(TrialsFailedError):
        (sweep := Simulation(1)).run_sweep(executor, seconds=500)
    assert sweep.get_trials_in_state("failed") == [0]


def test_retrying_failed_trials_does_not_abort_a_working_sweep():
    def region(job, epoch, _):
        return job.params["x"] > 0.6 and make_failure()

    (sweep := Simulation(20, method="random")).run_sweep(FaultyExecutor(fault=region))
    failed = sweep.get_trials_in_state("failed")
    sweep.run_sweep(FaultyExecutor(fault=region), retried=failed)
    assert len(failed) > 2 and sweep.get_trials_in_state("failed") == failed
