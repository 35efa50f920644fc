"""Several trials on one GPU, on the simulated executor with a model of the device."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
from simulation import FaultyExecutor, Simulation

from sweeps.executors.gpu_throughput import ThroughputModel
from sweeps.protocol.job import JobResult
from sweeps.protocol.messages import MemoryUsage, ProbeResult, ProcessMessage
from sweeps.system.memory import CUDA_CONTEXT_BYTES

GB = 2**30
TOTAL_BYTES = 80 * GB


class SharedGpu(FaultyExecutor):
    """One GPU, whose throughput rises up to `saturation_count` jobs. Trials differ in cost, and epochs by 10%.

    A trial allocates `running_gb`, or `paused_gb` at a rung. Its process needs `context_seconds` to start CUDA.
    """

    def __init__(self, worker_count=16, saturation_count=1, running_gb=2, paused_gb=1, context_seconds=0, **flags):
        super().__init__(gpu_ids=["a"] * worker_count)
        self.saturation_count, self.context_seconds = saturation_count, context_seconds
        self.running_bytes, self.paused_bytes = running_gb * GB, paused_gb * GB
        self.can_save, self.is_exclusive = flags.get("can_save", True), flags.get("is_exclusive", False)
        self.can_prepare_process = flags.get("can_prepare_process", False)
        self.allocated_bytes, self.context_times = {}, {}  # by process id
        self.running_ids = set()
        self.job_counts = []  # at the start of each epoch
        self.rng = random.Random(0)

    def measure_memory(self, allocated_bytes=0):
        free_bytes = TOTAL_BYTES - sum(self.allocated_bytes.values())
        assert free_bytes >= 0 and (len(self.allocated_bytes) <= 1 or not self.is_exclusive)
        peak_bytes = self.running_bytes if allocated_bytes else 0
        return MemoryUsage(
            allocated_bytes=allocated_bytes, peak_bytes=peak_bytes, free_bytes=free_bytes, total_bytes=TOTAL_BYTES
        )

    def get_probe_result(self, worker):
        return ProbeResult(gpu_memory=self.measure_memory(), is_exclusive=self.is_exclusive)

    def prepare_process(self, worker, process_id):
        self.context_times[process_id] = self.now + self.context_seconds
        self.allocated_bytes[process_id] = CUDA_CONTEXT_BYTES
        self.measure_memory()

    def train_epoch(self, worker, job, epoch):
        self.running_ids.add(job.process_id)
        self.allocated_bytes[job.process_id] = self.running_bytes
        self.measure_memory()
        self.job_counts.append(len(self.running_ids))
        payload, _ = super().train_epoch(worker, job, epoch)
        cost = random.Random(job.trial).uniform(1, 3) * self.rng.lognormvariate(0, 0.1)
        seconds = cost * max(1, len(self.running_ids) / self.saturation_count)
        getattr(payload, "report", payload).epochs[0]["seconds"] = seconds
        context_time = self.context_times.setdefault(job.process_id, self.now + self.context_seconds)
        return payload, seconds + max(0, context_time - self.now)

    def poll_messages(self, handle_message, timeout_seconds):
        def add_measurements(worker, message):
            if isinstance(message, ProcessMessage) and message.process_id in self.allocated_bytes:
                process_id, payload = message.process_id, message.payload
                if isinstance(payload, JobResult):
                    self.running_ids.discard(process_id)
                    self.allocated_bytes[process_id] = self.paused_bytes
                    payload = replace(payload, can_save=self.can_save)
                memory = self.measure_memory(self.allocated_bytes[process_id])
                message = ProcessMessage(process_id, payload, None, memory, self.can_prepare_process)
                if message.is_last:
                    del self.allocated_bytes[process_id]
            handle_message(worker, message)

        super().poll_messages(add_measurements, timeout_seconds)


def run_sweep(gpu, trial_count=40, seed=0, **tuner_options):
    study = Simulation(trial_count, epochs=27, method="random", seed=seed).run_sweep(gpu, **tuner_options)
    assert len(study.trials) == trial_count and study.rank_trials()[0].state == "complete"
    return study


@pytest.mark.parametrize(("saturation_count", "expected_count"), [(4, 4), (8, 8), (16, 16)])
def test_jobs_are_added_while_throughput_rises(saturation_count, expected_count):
    run_sweep(gpu := SharedGpu(saturation_count=saturation_count, paused_gb=0.1), 200)
    assert Counter(gpu.job_counts).most_common(1)[0][0] == expected_count


def test_memory_and_a_fixed_number_override_throughput():
    run_sweep(gpu := SharedGpu(saturation_count=16, running_gb=10, paused_gb=0.1), 200)
    assert max(gpu.job_counts) == 6
    run_sweep(gpu := SharedGpu(worker_count=12), 200, packs_by_memory=False)
    assert Counter(gpu.job_counts).most_common(1)[0][0] == 12


@pytest.mark.parametrize(("saturation_count", "expected"), [(1, (1, 1)), (2, (2, 2)), (3, (8, 2)), (8, (8, 4))])
def test_epochs_that_grow_by_design_are_not_taken_for_contention(saturation_count, expected):
    model = ThroughputModel()
    for trial, job_counts in enumerate([[1, 1, 1]] + 6 * [[1, 2, 4]]):
        for epoch, job_count in enumerate(job_counts, 1):
            seconds = (trial + 1) * 2**epoch * max(1, job_count / saturation_count)
            model.record_epochs(trial, [{"epoch": epoch, "seconds": seconds}], job_count)
    assert (model.job_limit, model.count_uncontended_jobs()) == expected


def test_no_speculative_trial_slows_the_finalists_on_a_saturated_gpu(monkeypatch):
    def measure_seconds():
        for seed, gpu in enumerate(gpus := [SharedGpu(worker_count=8) for _ in range(5)]):
            run_sweep(gpu, seed=seed)
        return sum(gpu.now for gpu in gpus)

    seconds = measure_seconds()
    monkeypatch.setattr(ThroughputModel, "count_uncontended_jobs", lambda _: math.inf)
    assert seconds < measure_seconds()


@pytest.mark.parametrize("trial_count", [9, 40, 120])
@pytest.mark.parametrize("options", [{"paused_gb": 7}, {"paused_gb": 47}, {"is_exclusive": True}])
def test_a_large_program_repeats_few_epochs(trial_count, options):
    trained_count = repeated_count = 0
    for seed in range(3):
        study = run_sweep(SharedGpu(4, running_gb=47, can_save=False, **options), trial_count, seed)
        trained_count += sum(trial.epochs_trained for trial in study.trials)
        repeated_count += sum(trial.epochs_trained - len(trial.history) for trial in study.trials)
        assert study.rank_trials()[0] is min(study.trials, key=lambda trial: abs(trial.params["x"] - 0.3))
    assert repeated_count < 0.05 * trained_count


@pytest.mark.parametrize(
    ("options", "is_faster"), [({"running_gb": 40}, True), ({"running_gb": 79}, False), ({"is_exclusive": True}, False)]
)
def test_the_next_context_starts_during_training_if_the_gpu_can_hold_it(options, is_faster):
    plain, prepared = (SharedGpu(1, context_seconds=1, can_prepare_process=flag, **options) for flag in (False, True))
    run_sweep(plain), run_sweep(prepared)
    assert plain.now - prepared.now >= 37 if is_faster else plain.now == prepared.now
