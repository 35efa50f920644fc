"""`--trial-time`: what it counts, and what becomes of a trial that reaches it."""

from dataclasses import replace
from pathlib import Path

import pytest
from simulation import OBJECTIVE, FaultyExecutor, Simulation
from support import LOCAL_OPTIONS

import sweeps
from sweeps.protocol.job import EpochReport, JobResult
from sweeps.reporting.explanations import describe_caveats

REASON = "Ended at the --trial-time of 6.5 s."


def test_pauses_do_not_count_and_a_trial_at_the_limit_is_complete():
    study = Simulation(12).run_sweep(trial_time_seconds=6.5)
    best = study.rank_trials()[0]
    assert (best.state, best.error, len(best.history)) == ("complete", REASON, 6)
    assert {len(trial.history) for trial in study.trials} == {1, 3, 6}


def test_a_limit_that_no_trial_reaches_changes_nothing():
    limited, unlimited = Simulation(12), Simulation(12)
    limited.run_sweep(trial_time_seconds=9.5)
    unlimited.run_sweep()
    assert limited.recorder.events == unlimited.recorder.events


@pytest.mark.parametrize("interruption_seconds", [2.5, 5.5])
def test_a_resumed_trial_ends_at_the_same_epoch(interruption_seconds):
    simulation = Simulation(1)
    simulation.run_sweep(seconds=interruption_seconds, trial_time_seconds=6.5)
    (trial,) = simulation.run_sweep(trial_time_seconds=6.5).trials
    assert (trial.state, len(trial.history)) == ("complete", 6)


def test_the_sweeps_deadline_allows_for_trials_that_the_limit_shortens():
    study = Simulation(10, epochs=1_000).run_sweep(seconds=200, trial_time_seconds=6.5)
    assert len(study.trials) == 10


def run_with_slow_first_trial(objective, results):
    """Trial 0 has the best curve, and reaches the limit. The others report `results` after their loop."""

    def end_or_delay_epoch(job, epoch, _):
        if job.trial == 0:
            return 2
        return JobResult("complete", EpochReport(results=results)) if epoch == 5 else None

    simulation = Simulation(3, objective=objective)
    simulation.rungs, simulation.study.unit = [9], "report"
    executor = FaultyExecutor(lambda params, _: params != simulation.study.trials[0].params, fault=end_or_delay_epoch)
    simulation.run_sweep(executor, trial_time_seconds=6.5)
    assert [trial.error for trial in simulation.study.trials] == [REASON, None, None]
    return simulation


def test_a_trial_at_the_limit_ranks_below_those_with_a_final_value():
    simulation = run_with_slow_first_trial(OBJECTIVE, {"loss": 5})
    assert [trial.number for trial in simulation.study.rank_trials()] == [1, 2, 0]
    assert 1 not in simulation.recorder.deleted_trials


def test_a_trial_at_the_limit_may_lack_an_objective_that_is_reported_after_the_loop():
    simulation = run_with_slow_first_trial(replace(OBJECTIVE, other_goals=(("size", "minimize"),)), {"size": 1})
    assert simulation.study.find_pareto_front() == [1, 2]


SCRIPT = """
import sys, time
open("result.txt", "w").write("saved")
if sys.argv[1] == "--reports=True":
    print("loss 2\\nloss 1")
time.sleep(3600)
"""


@pytest.mark.slow
def test_a_blocked_program_is_ended_and_fails_only_without_a_score():
    Path("train.py").write_text(SCRIPT)
    Path("sweep.yaml").write_text(
        "{program: train.py, method: grid, metric: {pattern: 'loss (.+)'}, "
        "parameters: {reports: {values: [true, false]}}}"
    )
    summary = sweeps.run("sweep.yaml", trial_time="6.5s", early_stop=False, out="out", **LOCAL_OPTIONS)
    assert [(row["state"], row["metric"], row["error"]) for row in summary.rows()] == [
        ("complete", 1, REASON),
        ("failed", None, "It did not report 'metric' within the --trial-time of 6.5 s. Allow more."),
    ]
    assert Path("out/best/files/result.txt").read_text() == "saved"
    assert "1 trial ended at --trial-time, with the score until then." in describe_caveats(summary)
