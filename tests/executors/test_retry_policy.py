"""Whether a failure on a GPU counts against the trial, on the simulated executor."""

import random

import pytest
from simulation import FaultyExecutor, Simulation, make_failure

from sweeps.errors import SweepError, TrialsFailedError
from sweeps.protocol.job import make_crash_result
from sweeps.protocol.messages import MemoryUsage, ProbeResult, WorkerUp

FAULTS = {
    "ecc": make_failure("uncorrectable ECC error", "gpu"),
    "crash": make_crash_result("Its process was killed by SIGSEGV"),
    "no_context": make_failure("CUDA error: out of memory", "gpu_memory"),
    "hang": 1e9,
}


class GpuExecutor(FaultyExecutor):
    """Two workers for each GPU, which start after `start_delays[gpu]` seconds."""

    def __init__(self, fault, start_delays, get_probe_failure=lambda gpu: None):
        self.start_delays, self.get_probe_failure = start_delays, get_probe_failure
        super().__init__(gpu_ids=[*start_delays] * 2, fault=fault)

    def schedule_message(self, worker, message, delay_seconds=0):
        if isinstance(message, WorkerUp):
            delay_seconds = self.start_delays[message.gpu_id]
        super().schedule_message(worker, message, delay_seconds)

    def get_probe_result(self, worker):
        if result := self.get_probe_failure(self.gpu_ids[worker]):
            return ProbeResult(failure=result.failure)
        return ProbeResult(gpu_memory=MemoryUsage(allocated_bytes=0, peak_bytes=0, free_bytes=100, total_bytes=100))


@pytest.mark.parametrize("fault_name", FAULTS)
def test_no_trial_fails_when_one_of_two_gpus_always_fails(fault_name):
    for seed in range(40):
        rng = random.Random(seed)
        start_delays = {gpu: rng.choice([0, 0.5, 20, 200]) for gpu in "ab"}
        outage_end = rng.choice([0, 0, 400])  # of the good GPU, which another job occupies

        def get_probe_failure(gpu, outage_end=outage_end):
            is_busy = gpu == "a" and simulation.executor.now < outage_end  # noqa: B023
            return is_busy and make_failure("busy or unavailable", "gpu")

        executor = GpuExecutor(lambda job, _, gpu: gpu == "b" and FAULTS[fault_name], start_delays, get_probe_failure)
        simulation = Simulation(rng.choice([1, 3, 12]), method="random", seed=seed)
        study = simulation.run_sweep(executor, seconds=1e6, trial_timeout_seconds=60)
        assert (simulation.reason, simulation.get_trials_in_state("failed")) == ("trials", []), seed
        assert "lost" not in [event.get("outcome") for event in simulation.recorder.events]
        assert study.rank_trials()[0].state == "complete"


@pytest.mark.parametrize("fault_name", ["ecc", "crash"])
def test_a_trial_keeps_both_retries_after_a_gpus_fault(fault_name):
    own_faults = [FAULTS["crash"], FAULTS["crash"]]

    def inject_fault(job, epoch, gpu):
        return FAULTS[fault_name] if gpu == "b" else job.trial == 0 and own_faults and own_faults.pop()

    study = Simulation(8, method="random").run_sweep(GpuExecutor(inject_fault, {"b": 0, "a": 3}))
    assert own_faults == [] and study.trials[0].history and study.trials[0].state != "failed"


@pytest.mark.parametrize("gpus", ["a", "ab", "abcdefgh"])
@pytest.mark.parametrize("outage_seconds", [0, 100])
@pytest.mark.parametrize("fault_name", FAULTS)
def test_a_trial_that_fails_on_every_gpu_ends_as_failed(fault_name, outage_seconds, gpus):
    for trial_count, faulty_trial in ((12, 0), (12, 5), (12, 11), (2, 1)):
        outage_ends = dict.fromkeys(gpus, 0)

        def inject_fault(job, epoch, gpu, faulty_trial=faulty_trial, outage_ends=outage_ends):
            if job.trial == faulty_trial:
                outage_ends[gpu] = simulation.executor.now + outage_seconds  # noqa: B023
                return FAULTS[fault_name]
            return None

        def get_probe_failure(gpu, outage_ends=outage_ends):
            return simulation.executor.now < outage_ends[gpu] and FAULTS["ecc"]  # noqa: B023

        simulation = Simulation(trial_count, method="random")
        executor = GpuExecutor(inject_fault, dict.fromkeys(gpus, 0), get_probe_failure)
        simulation.run_sweep(executor, seconds=1e5, trial_timeout_seconds=60)
        assert (simulation.reason, simulation.get_trials_in_state("failed")) == ("trials", [faulty_trial])
        max_job_count = len(gpus) + 3 + (fault_name == "no_context")  # which is first retried alone
        assert sum(job["trial"] == faulty_trial for job in simulation.jobs) <= max_job_count


@pytest.mark.parametrize("gpus", ["a", "ab", "abcd"])
def test_a_crash_in_every_trial_stops_the_sweep_promptly(gpus):
    executor = GpuExecutor(lambda *_: FAULTS["crash"], dict.fromkeys(gpus, 0))
    with pytest.raises(TrialsFailedError, match="SIGSEGV"):
        Simulation(40).run_sweep(executor, seconds=1e5)
    assert executor.now < 120


@pytest.mark.parametrize("failure_time", [0, 5])
def test_a_sweep_whose_only_gpu_is_broken_warns_stops_and_can_be_resumed(failure_time, capsys):
    def get_failure(*_):
        return executor.now >= failure_time and FAULTS["ecc"]

    simulation, executor = Simulation(12), GpuExecutor(get_failure, {"a": 0}, get_failure)
    with pytest.raises(SweepError, match=r"Every GPU has failed its probe.*gpua: uncorrectable ECC"):
        simulation.run_sweep(executor, seconds=1e5)
    assert executor.now < 1000 and capsys.readouterr().err.count("Waiting for a usable GPU") >= 3
    assert len(simulation.run_sweep().trials) == 12 and simulation.get_trials_in_state("failed") == []


def test_a_program_that_runs_out_of_memory_beside_another_trial_is_retried_alone():
    def inject_fault(job, epoch, gpu):
        return job.trial == 3 and len(executor.processes) > 1 and make_failure("CUDA out of memory", "gpu_memory")

    executor = GpuExecutor(inject_fault, {"a": 0})
    trial = Simulation(8, method="random").run_sweep(executor).trials[3]
    assert trial.needs_whole_gpu and trial.history and trial.state != "failed"
