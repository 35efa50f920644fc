"""Chooses the number of jobs on a GPU from how the same trial's epoch duration changes with that number."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from sweeps.executors.resources import INITIAL_TRIALS_PER_GPU
from sweeps.storage.events import Epoch

# An efficiency is d log(throughput) / d log(jobs): 1 if jobs do not slow each other, and 0 if the GPU is saturated.
MIN_EFFICIENCY = 0.3  # doubling the jobs raises throughput by 23%
UNCONTENDED_EFFICIENCY = 0.8
MIN_COUNT_RATIO = 1.5  # a smaller change in the number of jobs is lost in the noise
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 5, 15
PHASE_TRIAL_COUNT = 3  # timed at one job limit before the other is tried


class _Timing(NamedTuple):
    epoch: int
    seconds: float
    job_count: int


class _Samples(dict[int, deque[float]]):
    def add_sample(self, key: int, value: float) -> None:
        self.setdefault(key, deque(maxlen=MAX_SAMPLE_COUNT)).append(value)

    def compute_median(self, key: int, min_count: int = MIN_SAMPLE_COUNT) -> float | None:
        return statistics.median(self[key]) if len(self.get(key, ())) >= min_count else None


class ThroughputModel:
    """The efficiency of each doubling of one GPU's jobs. Trials differ in cost, so each is compared with itself."""

    def __init__(self) -> None:
        self._timings: dict[int, _Timing] = {}  # the latest of each trial
        self._log_growth = _Samples()  # by epoch: of its duration over the previous epoch's, at equal load
        self._efficiencies = _Samples()  # by the job count that the doubling leads to
        self._is_testing_doubling = False
        self._phase_trials: set[int] = set()  # timed since `_is_testing_doubling` changed
        self.job_limit = INITIAL_TRIALS_PER_GPU

    def record_epochs(self, trial: int, epochs: list[Epoch], job_count: int) -> None:
        """Record `epochs`, during which `job_count` jobs were running on the GPU."""
        for timing in (_Timing(epoch["epoch"], epoch["seconds"], job_count) for epoch in epochs if epoch["seconds"]):
            previous, self._timings[trial] = self._timings.get(trial), timing
            if not previous or previous.epoch >= timing.epoch:
                continue
            log_slowdown = math.log(timing.seconds / previous.seconds)
            low_count, high_count = sorted([previous.job_count, job_count])
            if low_count == high_count and timing.epoch == previous.epoch + 1:
                self._log_growth.add_sample(timing.epoch, log_slowdown)
            elif high_count >= MIN_COUNT_RATIO * low_count:
                for epoch in range(previous.epoch + 1, timing.epoch + 1):
                    log_slowdown -= self._log_growth.compute_median(epoch, min_count=1) or 0
                efficiency = 1 - log_slowdown / math.log(job_count / previous.job_count)
                self._efficiencies.add_sample(2 ** math.ceil(math.log2(low_count * high_count) / 2), efficiency)
        if MIN_COUNT_RATIO * self.job_limit / 2 <= job_count <= self.job_limit:
            self._phase_trials.add(trial)
        if len(self._phase_trials) == PHASE_TRIAL_COUNT:
            self._is_testing_doubling, self._phase_trials = not self._is_testing_doubling, set()
        self.job_limit = self._compute_job_limit()

    def _compute_job_limit(self) -> int:
        """Double the jobs while throughput rises. The limit alternates across a doubling until that is measured."""
        job_count = 1
        while True:
            if (efficiency := self._efficiencies.compute_median(2 * job_count)) is not None:
                if efficiency < MIN_EFFICIENCY:
                    return job_count
            elif job_count >= INITIAL_TRIALS_PER_GPU:
                return 2 * job_count if self._is_testing_doubling else job_count
            job_count *= 2

    def count_uncontended_jobs(self) -> int:
        """Return the most jobs that have been measured to run together at nearly full speed."""
        counts = (
            n for n in self._efficiencies if (self._efficiencies.compute_median(n) or 0) >= UNCONTENDED_EFFICIENCY
        )
        return max(counts, default=1)
