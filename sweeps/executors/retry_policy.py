"""Decides the journal's outcome for each job, and so whether a failure counts against the trial or its GPU."""

from collections import Counter, defaultdict
from dataclasses import replace

from sweeps.errors import InputError, SweepError
from sweeps.executors.devices import GPU_FAILURE_LIMIT, HEADROOM, Gpu
from sweeps.executors.worker_pool import Process, WorkerPool
from sweeps.protocol.job import EpochReport, Failure, JobResult
from sweeps.storage.events import Outcome
from sweeps.storage.state import Study, TrialRecord

MAX_RETRIES = 2  # since the trial's last new epoch
MAX_TIMEOUT_RETRIES = 1  # each attempt costs a whole timeout
LAST_RETRY_DELAY_SECONDS = 5  # gives a transient fault time to clear
GPU_START_TIMEOUT_SECONDS = 600  # after this, a GPU that has had no worker is no longer expected
# The default trial timeout is the first of these until an epoch has ended, and then a multiple of the slowest epoch.
INITIAL_TIMEOUT_SECONDS, MIN_TIMEOUT_SECONDS = 4 * 3600, 600
TIMEOUT_EPOCH_COUNT = 30


class RetryPolicy:
    """Maps each `JobResult` to an `Outcome`. The scheduler retries a trial whose outcome leaves it pending."""

    def __init__(self, study: Study, pool: WorkerPool, trial_timeout_seconds: float | None) -> None:
        self._study = study
        self._pool = pool
        self._trial_timeout_seconds = trial_timeout_seconds
        self._max_epoch_seconds = max((e["seconds"] for trial in study.trials for e in trial.history), default=None)
        self._gpu_failures: dict[int, Counter[Gpu]] = defaultdict(Counter)  # by trial, since its last new epoch

    @property
    def timeout_seconds(self) -> float:
        """How long a running job may send no message."""
        if self._trial_timeout_seconds:
            return self._trial_timeout_seconds
        if self._max_epoch_seconds is None:
            return INITIAL_TIMEOUT_SECONDS
        return max(MIN_TIMEOUT_SECONDS, TIMEOUT_EPOCH_COUNT * self._max_epoch_seconds)

    def record_progress(self, trial: TrialRecord, report: EpochReport) -> None:
        """Call before `report` is applied to `trial`."""
        if report.epochs:
            self._max_epoch_seconds = max(self._max_epoch_seconds or 0, *(epoch["seconds"] for epoch in report.epochs))
            if report.epochs[-1]["epoch"] > trial.max_epoch:
                self._gpu_failures.pop(trial.number, None)

    def get_retry_delay(self, trial: TrialRecord) -> float:
        """Return the seconds by which to delay the trial's next job."""
        return LAST_RETRY_DELAY_SECONDS if self._count_failures(trial) == MAX_RETRIES else 0

    def _count_failures(self, trial: TrialRecord) -> int:
        return trial.retry_count + sum(self._gpu_failures.get(trial.number, {}).values())

    def decide_outcome(
        self, trial: TrialRecord, process: Process, result: JobResult, now: float
    ) -> tuple[Outcome, Failure | None]:
        """Return the outcome to record and the failure that explains it. This may quarantine the job's GPU.

        Raises:
            SweepError: The disk is full, or the task uses the API wrongly. Nothing is recorded, so resume retries it.
        """
        status, failure = result.status, result.failure
        if process.state == "cancelling" and not (failure and failure.cause == "timeout"):
            traceback = failure.traceback if failure else None
            if process.stop_reason and status in ("paused", "cancelled", "failed"):
                return "stopped", Failure(process.stop_reason, traceback=traceback)
            if status == "failed":  # a consequence of the cancellation
                return "cancelled", Failure("", traceback=traceback)
        if status != "failed" or not failure:
            return status, failure
        if failure.cause == "disk":
            raise SweepError(
                f"Trial {trial.number} failed to save its files: {failure.error}. "
                "Free disk space, then resume the sweep."
            )
        if failure.cause == "usage" and not result.report.epochs and not any(t.score for t in self._study.trials):
            raise InputError(failure.error)
        outcome = self._classify_failure(trial, process, failure, now)
        if outcome == "failed" and failure.cause == "crash":
            count = self._count_failures(trial) + (0 if process.owner.gpu else 1)  # `_gpu_failures` includes this one
            error = f"{failure.error}, {count} times in a row: a crash in native code, or out of memory."
            failure = replace(failure, error=error, signature="crash")
        return outcome, failure

    def _classify_failure(self, trial: TrialRecord, process: Process, failure: Failure, now: float) -> Outcome:
        max_retries = MAX_TIMEOUT_RETRIES if failure.cause == "timeout" else MAX_RETRIES
        if gpu := process.owner.gpu:
            if failure.cause == "gpu_memory" and process.reports_gpu_memory:
                return self._classify_out_of_memory(trial, process, gpu, now)
            if failure.cause == "gpu_memory" and not process.needs_whole_gpu and self._pool.get_processes(gpu):
                return "crowded"  # a program that has exited reports no memory
            if failure.cause in ("gpu", "torch_build", "gpu_memory", "crash", "timeout"):
                return self._classify_gpu_failure(trial, gpu, failure, max_retries, now)
        is_retryable = failure.cause in ("crash", "timeout", "transient")
        return "lost" if is_retryable and trial.retry_count < max_retries else "failed"

    def _classify_out_of_memory(self, trial: TrialRecord, process: Process, gpu: Gpu, now: float) -> Outcome:
        pool = self._pool
        # A running trial's memory is attributed to other jobs until its first epoch has been reported.
        if gpu.is_full and all(other.has_trained for other in pool.get_processes(gpu, "running")):
            if not gpu.peaks:  # no trial has been measured, so this one may just be large
                pool.postponed_trials.add(trial.number)
            gpu.required_bytes = HEADROOM * gpu.available_bytes
            gpu.start_quarantine(f"other jobs hold {1 - gpu.available_bytes / gpu.total_bytes:.0%} of its memory", now)
            return "cancelled"
        if not process.needs_whole_gpu:
            return "crowded"
        avoided = pool.avoided_gpus[trial.number]
        avoided.add(gpu)
        avoided.update(other for other in pool.gpus if other.max_available_bytes < HEADROOM * gpu.available_bytes)
        return "cancelled" if any(not other.quarantine_reason for other in set(pool.gpus) - avoided) else "failed"

    def _classify_gpu_failure(
        self, trial: TrialRecord, gpu: Gpu, failure: Failure, max_retries: int, now: float
    ) -> Outcome:
        """Classify a failure that either the GPU or the trial may have caused, and probe or quarantine the GPU.

        Only failures on trusted GPUs count against `max_retries`, unless no GPU is left that could distinguish the two.
        """
        pool, failure_counts = self._pool, self._gpu_failures[trial.number]
        failure_counts[gpu] += 1
        pool.avoided_gpus[trial.number].add(gpu)
        gpu.failed_trials.add(trial.number)
        expects_more_gpus = pool.unstarted_gpu_count > 0 and now < GPU_START_TIMEOUT_SECONDS
        unbroken = [other for other in pool.gpus if other.broken_since is None]
        has_alternative = expects_more_gpus or any(g.is_trusted or g not in failure_counts for g in unbroken)
        is_gpu_suspected = has_alternative and not gpu.is_trusted
        # If every GPU fails, the task's code is the likelier cause, and a quarantine would only delay the error.
        has_healthy_gpu = expects_more_gpus or any(other.is_trusted or not other.failed_trials for other in unbroken)
        fails_many_trials = has_healthy_gpu and len(gpu.failed_trials) >= GPU_FAILURE_LIMIT
        is_failing = fails_many_trials or failure_counts[gpu] >= GPU_FAILURE_LIMIT
        if is_gpu_suspected and is_failing and not gpu.quarantine_reason:
            gpu.start_quarantine(f"trials keep failing on it ({failure.error})", now)
        elif gpu.next_probe_time is None:
            gpu.next_probe_time = now
        if is_gpu_suspected and failure_counts[gpu] > 1:
            pool.postponed_trials.add(trial.number)  # so that other trials can show whether the GPU works

        def is_caused_by_trial(other: Gpu) -> bool:
            is_only_failing_trial = other.has_trained and failure_counts[other] > 1 and len(other.failed_trials) == 1
            return other.is_trusted or not has_alternative or is_only_failing_trial

        failure_count = sum(count for other, count in failure_counts.items() if is_caused_by_trial(other))
        return "failed" if failure_count > max_retries else "cancelled"
