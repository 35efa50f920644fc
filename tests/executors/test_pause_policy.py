"""A pause or a concurrent trial must not change a result, on the simulated executor."""

import random
from dataclasses import replace

import pytest
from simulation import FaultyExecutor, Simulation, compute_quadratic_loss, make_failure

from sweeps.errors import TrialsFailedError
from sweeps.protocol.job import JobResult
from sweeps.storage.codec import decode_event
from sweeps.storage.state import Study

EPOCH_COUNT, BUDGET_SECONDS = 27, 20
EXPECTED_MODES = {
    "budget": "stopping",
    "timeout": "stopping",
    "late_timeout": "stopping",
    "port": "serial",
    "port_os_error": "serial",
    "custom_message": "serial",
    "blocking_lock": "serial",
}
CONFLICTS = {
    "port": make_failure("DistNetworkError: EADDRINUSE"),
    "port_os_error": make_failure("OSError: Address already in use", "transient"),
    "custom_message": make_failure("The program exited with status 1: try later"),
}


class ProgramExecutor(FaultyExecutor):
    """Simulates a program that has the given `hazard`. An epoch takes 1 s."""

    def __init__(self, hazard=None, worker_count=1, get_length=lambda job: EPOCH_COUNT, **options):
        super().__init__(gpu_ids=[None] * worker_count, **options)
        self.hazard, self.get_length = hazard, get_length
        self.start_times, self.failing_epochs, self.blocked_jobs, self.owner = {}, {}, {}, None

    def start_job(self, worker, job):
        start_time = self.start_times.setdefault(job.process_id, self.now)
        if self.hazard in ("timeout", "late_timeout") and self.now - start_time - job.start_epoch > 2:
            self.failing_epochs.setdefault(job.process_id, job.start_epoch + (1 if self.hazard == "timeout" else 4))
        if self.owner not in self.processes:
            self.owner = job.process_id
        if self.hazard == "blocking_lock" and self.owner != job.process_id:
            self.processes[job.process_id] = self.blocked_jobs[job.process_id] = worker, job
        else:
            super().start_job(worker, job)

    def cancel_process(self, worker, command):
        self.blocked_jobs.pop(command.process_id, None)
        super().cancel_process(worker, command)

    def poll_messages(self, handle_message, timeout_seconds):
        super().poll_messages(handle_message, timeout_seconds)
        if self.blocked_jobs and self.owner not in self.processes:
            self.start_job(*self.blocked_jobs.pop(next(iter(self.blocked_jobs))))

    def train_epoch(self, worker, job, epoch):
        if self.hazard in CONFLICTS and self.owner != job.process_id:
            return CONFLICTS[self.hazard], 0.1
        if self.failing_epochs.get(job.process_id) == epoch:
            return make_failure("RuntimeError: Timed out waiting for recv"), 0.1
        is_expired = self.hazard == "budget" and self.now - self.start_times[job.process_id] > BUDGET_SECONDS - 0.01
        if is_expired or epoch > self.get_length(job):
            return JobResult("complete"), 0
        payload, seconds = super().train_epoch(worker, job, epoch)
        if isinstance(payload, JobResult) and self.hazard in ("blocking_lock", "private_lock"):
            path = "/lock" if self.hazard == "blocking_lock" else f"/lock-{job.trial}"
            payload = replace(payload, locked_paths=frozenset([path]))
        return payload, seconds


def run_simulation(executor, trial_count=30, seed=0):
    simulation = Simulation(trial_count, epochs=EPOCH_COUNT, method="random", seed=seed)
    simulation.run_sweep(executor, seconds=1e6)
    assert simulation.reason == "trials"
    return simulation


def get_modes(simulation):
    return [event["mode"] for event in simulation.recorder.events if event["event"] == "mode"]


def get_restarted_trials(simulation):
    return [event["trial"] for event in simulation.recorder.events if event.get("outcome") == "restart"]


def count_trained_epochs(simulation):
    return sum(trial.epochs_trained for trial in simulation.study.trials)


@pytest.mark.parametrize("hazard", EXPECTED_MODES)
def test_every_trial_equals_a_plain_run_and_the_best_configuration_wins(hazard):
    length = BUDGET_SECONDS if hazard == "budget" else EPOCH_COUNT
    switch_count = 0
    for seed in range(25):
        rng = random.Random(seed)
        trial_count, worker_count = rng.choice([2, 3, 9, 40]), rng.choice([1, 2, 5])
        simulation = run_simulation(ProgramExecutor(hazard, worker_count), trial_count, seed)
        trials = simulation.study.trials
        assert {trial.state for trial in trials} <= {"paused", "complete"}, seed
        assert {len(trial.history) for trial in trials if trial.state == "complete"} == {length}, seed
        best = simulation.study.rank_trials()[0]
        assert best is min(trials, key=lambda trial: compute_quadratic_loss(trial.params, 1)), seed
        assert best.state == "complete" and get_modes(simulation) in ([], [EXPECTED_MODES[hazard]]), seed
        if trial_count == 40:
            assert count_trained_epochs(simulation) < 0.4 * trial_count * length, seed
            switch_count += len(get_modes(simulation))
    assert switch_count >= 3


@pytest.mark.parametrize("hazard", ["budget", "port"])
def test_the_mode_is_announced_once_and_survives_a_resume(hazard, capsys):
    simulation = run_simulation(ProgramExecutor(hazard, 2))
    records, restarted = simulation.recorder.events, get_restarted_trials(simulation)
    simulation.study = simulation.recorder.study = Study(simulation.study.objective, EPOCH_COUNT)
    for record in records:
        simulation.study.apply_event(decode_event(record))
    simulation.trials = 60
    assert len(simulation.run_sweep(ProgramExecutor(hazard, 2)).trials) == 60
    assert get_modes(simulation) == [EXPECTED_MODES[hazard]] and get_restarted_trials(simulation) == restarted
    assert capsys.readouterr().err.count("either continues or stops") == 1


@pytest.mark.parametrize("worker_count", [1, 4])
def test_short_trials_keep_their_length_at_a_bounded_cost(worker_count):
    def get_length(job):
        return 2 + job.seed % 24

    for seed in range(10):
        simulation = run_simulation(ProgramExecutor(None, worker_count, get_length), 60, seed)
        study = simulation.study
        complete = [trial for trial in study.trials if trial.state == "complete"]
        assert complete and all(len(trial.history) == 2 + trial.get_seed(seed) % 24 for trial in complete)
        assert get_modes(simulation) == []
        assert count_trained_epochs(simulation) <= 1.06 * study.epochs_run + EPOCH_COUNT


@pytest.mark.parametrize("worker_count", [1, 4])
@pytest.mark.parametrize("failing_epoch", [1, 2, 5])
def test_a_genuine_bug_is_reported_and_does_not_change_the_mode(failing_epoch, worker_count):
    def inject_fault(job, epoch, gpu_id):
        return epoch == failing_epoch and job.trial % 2 and make_failure()

    for seed in range(10):
        simulation = run_simulation(ProgramExecutor(None, worker_count, fault=inject_fault), seed=seed)
        odd_trials = simulation.study.trials[1::2]
        assert {(t.state, t.error) for t in odd_trials} <= {("paused", None), ("failed", "ValueError: no")}
        assert get_modes(simulation) == [] and len(get_restarted_trials(simulation)) <= worker_count


def test_a_bug_in_every_trial_still_stops_the_sweep():
    with pytest.raises(TrialsFailedError, match="ValueError: no"):
        run_simulation(ProgramExecutor(None, 4, fault=lambda *_: make_failure()))


def test_one_sporadic_failure_long_after_a_pause_does_not_change_the_mode():
    faults = [make_failure()]
    simulation = run_simulation(ProgramExecutor(fault=lambda job, epoch, _: epoch == 20 and faults and faults.pop()))
    assert not faults and len(get_restarted_trials(simulation)) == 1 and get_modes(simulation) == []


def test_a_slow_trial_beside_a_private_lock_does_not_change_the_mode():
    simulation = run_simulation(ProgramExecutor("private_lock", fault=lambda job, *_: job.trial == 1 and 50))
    assert get_modes(simulation) == [] and count_trained_epochs(simulation) <= simulation.study.epochs_run + 1
