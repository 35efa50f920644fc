"""Placement by GPU health and by memory, with faults injected into the simulated executor."""

import contextlib
import random
from collections import Counter
from dataclasses import replace

import pytest
from simulation import FaultyExecutor, Simulation, make_failure

from sweeps import InputError
from sweeps.errors import TrialsFailedError
from sweeps.protocol.job import JobResult, make_crash_result
from sweeps.protocol.messages import MemoryUsage, ProbeResult, ProcessMessage

TOTAL_BYTES = 100
CRASH = make_crash_result("died")
BUSY_ERROR = make_failure("CUDA-capable device(s) is/are busy or unavailable", "gpu")
ECC_ERROR = make_failure("ECC", "gpu")
OUT_OF_MEMORY = make_failure("CUDA out of memory", "gpu_memory")


class GpuMachine(FaultyExecutor):
    """Four workers per GPU. A trial allocates `trial_bytes(job)`, and half of that while it is paused.

    Other jobs allocate `foreign_bytes(gpu_id, now)`. `gpu_fault(gpu_id, now)` may return the result of every job.
    """

    def __init__(self, gpu_ids="ab", trial_bytes=lambda job: 10, foreign_bytes=lambda *_: 0, gpu_fault=lambda *_: None):
        super().__init__(gpu_ids=[gpu_id for gpu_id in gpu_ids for _ in range(4)], seconds=lambda epoch: 5)
        self.trial_bytes, self.foreign_bytes, self.gpu_fault = trial_bytes, foreign_bytes, gpu_fault
        self.is_exclusive = False
        self.allocated_bytes = {}  # by process id
        self.max_running = Counter()  # by GPU id, and whether 60 s have passed
        self.rejected_trials = []
        self.memory_at_failure = {}  # by process id

    def get_allocations(self, gpu_id):
        return [
            self.allocated_bytes[process_id]
            for process_id, (worker, _) in self.processes.items()
            if self.gpu_ids[worker] == gpu_id and process_id in self.allocated_bytes
        ]

    def measure_memory(self, gpu_id, allocated_bytes=0, peak_bytes=0):
        free_bytes = TOTAL_BYTES - self.foreign_bytes(gpu_id, self.now) - sum(self.get_allocations(gpu_id))
        return MemoryUsage(
            allocated_bytes=allocated_bytes, peak_bytes=peak_bytes, free_bytes=free_bytes, total_bytes=TOTAL_BYTES
        )

    def get_probe_result(self, worker):
        gpu_id = self.gpu_ids[worker]
        if (fault := self.gpu_fault(gpu_id, self.now)) and fault is not CRASH:
            return ProbeResult(failure=fault.failure)
        return ProbeResult(gpu_memory=self.measure_memory(gpu_id), is_exclusive=self.is_exclusive)

    def train_epoch(self, worker, job, epoch):
        gpu_id, required_bytes = self.gpu_ids[worker], self.trial_bytes(job)
        self.allocated_bytes.pop(job.process_id, None)
        if fault := self.gpu_fault(gpu_id, self.now):
            return fault, 0.1
        if self.is_exclusive and self.get_allocations(gpu_id):
            self.rejected_trials.append(job.trial)
            return BUSY_ERROR, 0.1
        if required_bytes > (memory := self.measure_memory(gpu_id)).free_bytes:
            self.rejected_trials.append(job.trial)
            self.memory_at_failure[job.process_id] = memory
            return OUT_OF_MEMORY, 0.1
        self.allocated_bytes[job.process_id] = required_bytes
        key = gpu_id, self.now > 60
        self.max_running[key] = max(self.max_running[key], sum(size >= 10 for size in self.get_allocations(gpu_id)))
        return super().train_epoch(worker, job, epoch)

    def poll_messages(self, handle_message, timeout_seconds):
        def add_gpu_memory(worker, message):
            is_from_process = isinstance(message, ProcessMessage)
            if is_from_process and message.payload is OUT_OF_MEMORY:
                message = replace(message, gpu_memory=self.memory_at_failure[message.process_id])
            elif is_from_process and message.report.epochs and message.process_id in self.allocated_bytes:
                size = peak_bytes = self.allocated_bytes[message.process_id]
                if isinstance(message.payload, JobResult) and message.payload.process_state == "paused":
                    size = self.allocated_bytes[message.process_id] = peak_bytes // 2
                message = replace(message, gpu_memory=self.measure_memory(self.gpu_ids[worker], size, peak_bytes))
            handle_message(worker, message)

        super().poll_messages(add_gpu_memory, timeout_seconds)


def run_to_completion(machine, trial_count=40, **options):
    simulation = Simulation(trial_count, method="random")
    study = simulation.run_sweep(machine, **options)
    assert len(study.trials) == trial_count and study.rank_trials()[0].state == "complete"
    return simulation


def count_jobs_by_gpu(simulation, start_time=0):
    return Counter(job["worker"][-1] for job in simulation.jobs if job["t"] >= start_time)


def test_each_gpu_starts_one_job_and_then_as_many_as_fit():
    machine = GpuMachine(foreign_bytes=lambda gpu_id, _: 60 if gpu_id == "b" else 0)
    simulation = run_to_completion(machine)
    assert [job["worker"][-1] for job in simulation.jobs if job["t"] == 0] == ["a", "b"]
    assert (machine.max_running["a", False], machine.max_running["b", False], machine.rejected_trials) == (4, 3, [])


def test_paused_trials_never_cause_out_of_memory():
    machine = GpuMachine(trial_bytes=lambda job: 38)
    assert run_to_completion(machine).get_trials_in_state("failed") == [] and machine.rejected_trials == []


def test_worst_paused_trials_save_and_are_evicted_from_host_memory():
    class SmallHost(FaultyExecutor):
        def schedule_message(self, worker, message, delay_seconds=0):
            if isinstance(message, ProcessMessage) and message.report.epochs:
                free_bytes = 100 - 15 * len(self.processes)
                memory = MemoryUsage(allocated_bytes=15, peak_bytes=20, free_bytes=free_bytes, total_bytes=100)
                message = replace(message, host_memory=memory)
            super().schedule_message(worker, message, delay_seconds)

        def start_job(self, worker, job):
            super().start_job(worker, job)
            process_counts.append(len(self.processes))

        def cancel_process(self, worker, command):
            if simulation.study.active:
                evictions.append(command)
            super().cancel_process(worker, command)

    process_counts, evictions = [], []
    simulation = Simulation(12, method="random")
    best_trial = simulation.run_sweep(SmallHost()).rank_trials()[0]
    assert max(process_counts) == 4 and all(command.should_save for command in evictions) and len(evictions) > 5
    assert best_trial.epochs_trained == 9


@pytest.mark.parametrize(
    "options",
    [
        {"foreign_bytes": lambda gpu_id, now: 97 if gpu_id == "b" and now < 100 else 0},
        {"foreign_bytes": lambda gpu_id, now: 97 if gpu_id == "b" and 12 < now < 100 else 0},
        {"gpu_fault": lambda gpu_id, now: gpu_id == "b" and now < 100 and make_failure("busy", "gpu")},
        {"gpu_fault": lambda gpu_id, now: gpu_id == "b" and 12 < now < 100 and ECC_ERROR},
        {"gpu_fault": lambda gpu_id, now: gpu_id == "b" and now < 100 and CRASH},
    ],
)
def test_full_busy_or_failing_gpu_is_quarantined_with_one_warning_and_reused(options, capsys):
    simulation = run_to_completion(GpuMachine(**options), 200)
    assert simulation.get_trials_in_state("failed") == [] and capsys.readouterr().err.count("gpub is quarantined") == 1
    later_job_count = count_jobs_by_gpu(simulation, 100)["b"]
    assert count_jobs_by_gpu(simulation)["b"] - later_job_count < 16 and later_job_count > 10


def test_sweep_waits_for_its_only_gpu():
    simulation = run_to_completion(GpuMachine("a", foreign_bytes=lambda _, now: 97 if 20 < now < 5000 else 0))
    assert simulation.get_trials_in_state("failed") == [] and simulation.executor.now > 5000


def test_unsupported_gpu_is_skipped_and_sweep_stops_if_all_are_unsupported(capsys):
    no_kernel = make_failure("no kernel image. Reinstall torch as cu126", "torch_build")
    simulation = run_to_completion(GpuMachine(gpu_fault=lambda gpu_id, _: gpu_id == "b" and no_kernel))
    assert set(count_jobs_by_gpu(simulation)) == {"a"} and capsys.readouterr().err.count("cu126") == 1
    simulation = Simulation(40)
    with pytest.raises(InputError, match="cu126"):
        simulation.run_sweep(GpuMachine(gpu_fault=lambda *_: no_kernel))
    assert simulation.study.trials == []


@pytest.mark.parametrize("packs_by_memory", [True, False])
def test_exclusive_gpu_runs_one_process(packs_by_memory):
    machine = GpuMachine()
    machine.is_exclusive = True
    simulation = run_to_completion(machine, packs_by_memory=packs_by_memory)
    assert simulation.get_trials_in_state("failed") == [] and machine.rejected_trials == []


def test_large_trial_gets_a_whole_gpu_without_reducing_the_packing_of_others():
    machine = GpuMachine(trial_bytes=lambda job: {5: 95, 9: 150}.get(job.trial, 10))
    simulation = run_to_completion(machine, 120)
    assert simulation.get_trials_in_state("failed") == [9] and machine.rejected_trials.count(5) == 1
    assert simulation.study.trials[5].history and machine.max_running["a", True] == machine.max_running["b", True] == 4


def test_trial_too_large_for_one_gpu_moves_to_one_with_more_memory():
    machine = GpuMachine(
        trial_bytes=lambda job: 80 if job.trial % 5 == 4 else 10,
        foreign_bytes=lambda gpu_id, _: 40 if gpu_id == "b" else 0,
    )
    assert run_to_completion(machine).get_trials_in_state("failed") == []


def test_oversized_first_trial_does_not_block_a_shared_gpu():
    machine = GpuMachine("a", trial_bytes=lambda job: 50 if job.trial == 0 else 5, foreign_bytes=lambda *_: 60)
    assert run_to_completion(machine).get_trials_in_state("failed") == [0] and machine.now < 1000


@pytest.mark.parametrize("seed", range(20))
def test_sweep_terminates_under_random_gpu_outages(seed):
    rng = random.Random(seed)
    outages = [(rng.choice("ab"), start := rng.uniform(0, 150), start + rng.uniform(1, 90)) for _ in range(4)]
    fault = CRASH if seed % 2 else ECC_ERROR

    def inject_fault(gpu_id, now):
        return any(gpu_id == broken_id and start < now < end for broken_id, start, end in outages) and fault

    def choose_trial_bytes(job):
        return random.Random(job.trial).choice([10, 10, 30, 70])

    machine = GpuMachine(gpu_fault=inject_fault, trial_bytes=choose_trial_bytes)
    machine.is_exclusive = seed % 5 == 0
    with contextlib.suppress(TrialsFailedError):
        Simulation(30, method="random").run_sweep(machine, seconds=1e5)
    assert machine.now < 1e4 and not machine.get_allocations("a") and not machine.get_allocations("b")
