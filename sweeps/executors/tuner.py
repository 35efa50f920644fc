"""The loop of every sweep, debug run and replay: the scheduler selects jobs, and an executor runs them."""

import contextlib
import math
import sys
from collections.abc import Callable
from dataclasses import replace

from sweeps.errors import InputError, SweepError
from sweeps.executors import gpu_health
from sweeps.executors.base import Executor
from sweeps.executors.notifier import Notifier
from sweeps.executors.pause_policy import PausePolicy
from sweeps.executors.retry_policy import RetryPolicy
from sweeps.executors.space_detection import SpaceDetector
from sweeps.executors.task_checks import check_common_failure, check_required_metrics
from sweeps.executors.thread_allocation import rebalance_threads
from sweeps.executors.time_limit import TrialTimeLimit
from sweeps.executors.unit_detection import UnitDetector
from sweeps.executors.worker_pool import Process, Worker, WorkerPool
from sweeps.protocol.job import EpochReport, Failure, Invalidation, Job, JobResult, make_crash_result
from sweeps.protocol.messages import (
    MemoryUsage,
    Message,
    Notice,
    ProcessMessage,
    TrialArchive,
    TrialOutput,
    WorkerDown,
    WorkerUp,
)
from sweeps.search.scheduler import Assignment, Scheduler
from sweeps.storage.events import JobStarted, WorkersChanged
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import TrialRecord
from sweeps.tasks.task import Unit

# The time that a cancelled trial has to save and to run its `finally` blocks.
HUNG_GRACE_SECONDS = 2
SHORT_GRACE_SECONDS = 6
STOP_GRACE_SECONDS = 30
LONG_GRACE_SECONDS = 300


class Tuner:
    """Runs the scheduler's jobs on `executor`, and passes their progress to `recorder`.

    Args:
        deadline: When training must end, on the recorder's clock.
        trial_timeout_seconds: How long a job may send no report. By default it follows the slowest epoch.
        trial_time_seconds: The most training time for one trial.
        packs_by_memory: Whether measured memory and throughput limit the jobs on a GPU. If not, every worker is used.
        is_cluster: Whether to label workers by host, and to release those that are no longer needed.
        is_capped, report_limit: Passed on in each `Job`.
        unit: The unit of the task's steps, or None to detect it.
        check_epoch_limit: Called if the detected unit is "epoch".
    """

    def __init__(
        self,
        recorder: Recorder,
        scheduler: Scheduler,
        executor: Executor,
        *,
        deadline: float = math.inf,
        trial_timeout_seconds: float | None = None,
        trial_time_seconds: float | None = None,
        packs_by_memory: bool = True,
        is_cluster: bool = False,
        is_capped: bool = False,
        report_limit: int | None = None,
        unit: Unit | None = "epoch",
        check_epoch_limit: Callable[[], None] = lambda: None,
    ) -> None:
        self._recorder, self._study = recorder, recorder.study
        self._scheduler = scheduler
        self._executor = executor
        self._deadline = deadline
        self._is_cluster = is_cluster
        self._is_capped, self._report_limit = is_capped, report_limit
        self._pool = WorkerPool(executor, packs_by_memory=packs_by_memory, is_cluster=is_cluster)
        self._retry_policy = RetryPolicy(self._study, self._pool, trial_timeout_seconds)
        self._pause_policy = PausePolicy(recorder, self._pool)
        self._time_limit = TrialTimeLimit(self._study, self._pool, trial_time_seconds, STOP_GRACE_SECONDS)
        self._study.max_trial_seconds = trial_time_seconds or math.inf
        self._unit_detector = UnitDetector(recorder, unit, check_epoch_limit)
        self._space_detector = SpaceDetector(recorder, scheduler)
        self._notifier = Notifier(recorder)
        self.interrupt_grace_seconds: float = SHORT_GRACE_SECONDS

    @property
    def pool(self) -> WorkerPool:
        return self._pool

    @property
    def _max_speculative_trials(self) -> int:
        """The maximum number of trials promoted speculatively once no new trial can start.

        On a shared GPU they would slow the finalists, unless measurements show that they do not.
        """
        uncontended_count = sum(gpu.throughput.count_uncontended_jobs() for gpu in self._pool.gpus)
        return max(1, min(self._executor.resources.worker_count // 2, uncontended_count or sys.maxsize))

    def run_trials(self, on_iteration: Callable[[], None] = lambda: None) -> str:
        """Train until no job is left or the deadline passes, and return the finish reason."""
        executor, scheduler, pool = self._executor, self._scheduler, self._pool
        try:
            while (remaining_seconds := self._deadline - self._recorder.clock()) > 0:
                on_iteration()
                self._continue_or_stop_trials(remaining_seconds)
                has_idle_worker = self._queue_jobs(remaining_seconds)
                if not self._study.active and not scheduler.select_next_job(remaining_seconds):
                    check_common_failure(scheduler.failure_detector)
                    grace_seconds = min(LONG_GRACE_SECONDS, remaining_seconds + SHORT_GRACE_SECONDS)
                    self._cancel_all_processes(grace_seconds, scheduler.keep, on_iteration)
                    return scheduler.get_finish_reason()
                if not self._is_cluster:
                    rebalance_threads(self._study, pool, has_idle_worker=has_idle_worker)
                else:
                    candidates = scheduler.get_remaining_candidates(remaining_seconds, self._max_speculative_trials)
                    pool.resize_workers(candidates, has_idle_worker=has_idle_worker)
                gpu_health.start_due_probes(pool, executor.now)
                for process in pool.dispatch_queued_jobs(executor.now):
                    self._pause_policy.record_dispatch(process, executor.now)
                    self._time_limit.record_dispatch(process, executor.now)
                if self._study.mode != "serial":
                    pool.prepare_processes()
                stall_deadlines = self._pause_policy.evict_blocking_trials(executor.now)
                deadlines = (*pool.iter_deadlines(), *self._cancel_hung_jobs(), *stall_deadlines)
                deadlines += (*self._time_limit.cancel_expired_jobs(executor.now),)
                delays = (deadline - executor.now for deadline in deadlines if deadline > executor.now)
                executor.poll_messages(self._handle_message, min([remaining_seconds, *delays]))
        except (KeyboardInterrupt, SweepError):
            with contextlib.suppress(SweepError, OSError):
                self._cancel_all_processes(self.interrupt_grace_seconds, len(self._study.trials))
            raise
        self._cancel_all_processes(SHORT_GRACE_SECONDS, scheduler.keep)
        return "time"

    def stop_trial(self, number: int, reason: str) -> None:
        """End a trial at the user's request. Its weights and checkpoint are kept."""
        if process := self._pool.find_process(number):
            process.stop_reason = reason
            grace_seconds = LONG_GRACE_SECONDS if process.state == "paused" else STOP_GRACE_SECONDS
            self._pool.cancel_process(process, grace_seconds, should_save=True)
            if process.job and process.is_started:
                return  # its JobResult will be recorded as "stopped"
        if number < len(self._study.trials) and self._study.trials[number].state in ("running", "pending", "paused"):
            self._recorder.record_progress(number, EpochReport(), "stopped", reason)

    def _continue_or_stop_trials(self, remaining_seconds: float) -> None:
        """Give each trial that cannot stay paused its next job at once, or end its process."""
        pool, can_pause = self._pool, self._pause_policy.can_pause
        paused = (process for process in list(pool.processes.values()) if process.state == "paused")
        for process in iter(pool.find_unsustainable_pause, None) if can_pause else paused:
            assert process.trial is not None
            assignment = self._scheduler.select_continuation(self._study.trials[process.trial], remaining_seconds)
            free_workers = (w for w in pool.workers.values() if not w.process and w.device is process.owner.device)
            if assignment and (worker := next(free_workers, None)):
                self._queue_job(worker, assignment)
                continue
            pool.evict_process(process)
            if can_pause and not assignment:
                self._scheduler.pruned_trials.add(process.trial)  # a promotion would repeat all of its epochs

    def _queue_jobs(self, remaining_seconds: float) -> bool:
        """Give each free worker a job. Return whether a worker is left without one."""
        while workers := self._pool.get_free_workers():
            for worker in workers:
                if assignment := self._select_job(worker, remaining_seconds):
                    self._queue_job(worker, assignment)
                    break
            else:
                return True
        return False

    def _select_job(self, worker: Worker, remaining_seconds: float) -> Assignment | None:
        blocked, postponed = self._pool.get_blocked_trials(worker), self._pool.postponed_trials
        if self._pool.get_processes(worker.host):
            if worker.host in self._pause_policy.get_exclusive_hosts():
                return None
            blocked |= self._pause_policy.isolated_trials
        select_next_job = self._scheduler.select_next_job
        assignment = select_next_job(remaining_seconds, blocked | postponed, self._max_speculative_trials)
        if assignment is None and postponed:
            return select_next_job(remaining_seconds, blocked, self._max_speculative_trials)
        return assignment

    def _queue_job(self, worker: Worker, assignment: Assignment) -> None:
        study, sampler, number = self._study, self._scheduler.sampler, assignment.trial
        is_new = number == len(study.trials)
        start_epoch, checkpoint_path = (0, None) if is_new else self._find_resume_point(study.trials[number])
        stop_epoch = self._pause_policy.get_stop_epoch(number, assignment.stop)
        event = JobStarted(
            trial=number,
            start=start_epoch,
            stop=stop_epoch,
            worker=worker.label,
            params=assignment.params if is_new else None,
            is_baseline=assignment.is_baseline if is_new else None,
            request_id=assignment.request_id,
            sampler_state=sampler.get_state(assignment.params) if is_new else None,
            first_trial=assignment.first_trial,
        )
        self._recorder.record_event(event)
        trial = study.trials[number]
        job = Job(
            trial=number,
            params=trial.proposed_params | trial.params,
            tentative_names=self._space_detector.get_tentative_names(trial),
            seed=trial.get_seed(sampler.seed),
            repeat=trial.repeat,
            start_epoch=start_epoch,
            stop_epoch=stop_epoch,
            last_epoch=study.epochs,
            axis=study.axis,
            save_epoch=self._pause_policy.get_save_epoch(number),
            checkpoint_path=checkpoint_path,
            best_score=study.get_best_epoch(trial, start_epoch)[1],
            output_directory=self._recorder.get_files_directory(number),
            tracking=self._recorder.get_tracking_config(),
            is_capped=self._is_capped,
            reports_start=bool(self._time_limit.seconds),
            report_limit=self._report_limit,
            unit=self._unit_detector.job_unit,
            rank_count=self._executor.resources.rank_count,
            thread_count=self._executor.resources.thread_count,
            past_thread_counts=tuple(epoch["threads"] for epoch in trial.history),
        )
        start_time = self._executor.now + self._retry_policy.get_retry_delay(trial)
        self._pool.queue_job(worker, job, needs_whole_gpu=trial.needs_whole_gpu, earliest_start_time=start_time)

    def _find_resume_point(self, trial: TrialRecord) -> tuple[int, str | None]:
        """Return the epoch after which `trial` resumes, and the checkpoint to load if it has no process."""
        if self._pool.find_process(trial.number):
            return trial.current_epoch, None
        if trial.state == "paused" and not self._pause_policy.can_pause:
            return 0, None  # a checkpoint would reset the trial's clocks
        checkpoint_path = self._recorder.find_checkpoint(trial)
        start_epoch = trial.checkpoint_epoch if checkpoint_path else 0
        self._notifier.log_restart(trial, start_epoch)
        return start_epoch, checkpoint_path

    def _cancel_hung_jobs(self) -> list[float]:
        """Cancel the jobs that exceed the trial timeout, and return the deadline of every running job."""
        timeout_seconds, deadlines = self._retry_policy.timeout_seconds, []
        for process in [process for process in self._pool.processes.values() if process.state == "running"]:
            deadlines.append(process.last_message_time + timeout_seconds + 1)  # reports are batched for up to 1 s
            if process.job and deadlines[-1] <= self._executor.now:
                self._pool.cancel_process(process, HUNG_GRACE_SECONDS)
                error = f"No report for {timeout_seconds:g} s, so it was ended as hung. --trial-timeout sets the limit."
                result = JobResult("failed", failure=Failure(error, "timeout", signature="timeout"))
                self._finish_job(self._study.trials[process.job.trial], process, result)
                process.trial = None  # its worker may be frozen too, so the retry must not wait for its exit
        return deadlines

    def _handle_message(self, worker_name: str, message: Message) -> None:
        pool = self._pool
        match message:
            case ProcessMessage(process_id) if process_id in pool.processes:
                self._handle_process_message(pool.processes[process_id], message)
            case TrialOutput(trial, text):
                self._recorder.append_log(trial, text)
            case MemoryUsage() if worker_name in pool.workers:
                pool.workers[worker_name].host.record_memory(message)
            case WorkerUp():
                pool.add_worker(worker_name, message)
            case WorkerDown(reason) if worker := pool.workers.pop(worker_name, None):
                for process in [process for process in pool.processes.values() if process.owner is worker]:
                    self._handle_process_message(process, ProcessMessage(process.id, make_crash_result(reason)))
        if isinstance(message, WorkerUp | WorkerDown | Notice):
            labels = [worker.label for worker in pool.workers.values()]
            notice = message.text if isinstance(message, Notice) else None
            self._recorder.record_event(WorkersChanged(workers=labels, notice=notice))

    def _handle_process_message(self, process: Process, message: ProcessMessage) -> None:
        number, now = process.trial, self._executor.now
        if process.state == "probing" and process.owner.gpu:
            self._pool.remove_process(process)
            gpu_health.record_probe(self._pool, process.owner.gpu, message, now)
            return
        self._pause_policy.record_message(process, message, now)
        self._pool.record_message(process, message, now)
        if number is None:
            return
        trial, payload, report = self._study.trials[number], message.payload, message.report
        self._unit_detector.detect_unit(report)
        self._space_detector.record_report(trial, report)
        self._retry_policy.record_progress(trial, report)
        self._time_limit.record_report(trial, report, now)
        if report.warning:
            self._notifier.log_warning(report.warning)
        if report.logged_rows:
            self._recorder.record_logged_rows(number, report.logged_rows, report.logged_file_names)
        if isinstance(payload, TrialArchive):
            self._recorder.unpack_archive(number, payload.file_name)
        elif not process.job:  # a paused trial has exited, possibly after saving
            if report.file_names or report.no_checkpoint_reason:
                self._recorder.record_progress(number, replace(report, epochs=[]))
        elif isinstance(payload, JobResult):
            self._finish_job(trial, process, payload)
        elif report.epochs:
            self._recorder.record_progress(number, report)
            self._scheduler.failure_detector.record_progress(trial)
            check_required_metrics(self._study, trial)
        elif report.results:
            self._recorder.record_progress(number, report)
        if report.invalidation:
            self._invalidate_trials(number, report.invalidation)

    def _invalidate_trials(self, sender: int, invalidation: Invalidation) -> None:
        for number in [*invalidation.other_trials, *([sender] if invalidation.includes_sender else [])]:
            if process := self._pool.find_process(number):
                self._pool.cancel_process(process, HUNG_GRACE_SECONDS)
                process.job = None  # so that its remaining epochs are ignored
            self._recorder.record_progress(number, EpochReport(), "invalidated")
        if invalidation.is_fatal:
            raise InputError(invalidation.reason)
        self._notifier.log_invalidation(invalidation.reason)

    def _finish_job(self, trial: TrialRecord, process: Process, result: JobResult) -> None:
        recorder, scheduler = self._recorder, self._scheduler
        outcome, failure = self._retry_policy.decide_outcome(trial, process, result, self._executor.now)
        outcome = self._pause_policy.review_outcome(trial, result.report, outcome, failure)
        outcome, failure = self._time_limit.review_outcome(trial, result, outcome, failure)
        if failure and (failure.traceback or (failure.error and outcome in ("failed", "lost", "cancelled"))):
            log_text = failure.traceback or f"[{failure.error}]\n"
            recorder.append_log(trial.number, log_text.encode(errors="backslashreplace"))
        recorder.record_progress(trial.number, result.report, outcome, (failure and failure.error) or None)
        if result.report.epochs or outcome == "complete":
            scheduler.failure_detector.record_progress(trial)
        check_required_metrics(self._study, trial)
        process.job = None
        self._unit_detector.check_pause(trial, result.report)
        self._space_detector.update_space(trial)
        for event in scheduler.iter_rule_changes(trial):
            recorder.record_event(event)
        self._pool.retained_trials = scheduler.get_retained_trials()
        if self._study.objective.metric:  # without one, every trial's files are the sweep's result
            recorder.retain_checkpoints(set(self._pool.retained_trials))
        if failure and outcome == "failed":
            scheduler.failure_detector.record_failure(trial, failure.signature, failure.traceback or failure.error)
            self._notifier.log_failure(trial, failure.error)
        if result.status == "failed" and process.state != "cancelling":
            gpu_health.check_gpu_availability(self._pool, self._executor.now)

    def _cancel_all_processes(
        self, grace_seconds: float, saved_trial_count: int, on_iteration: Callable[[], None] = lambda: None
    ) -> None:
        """Cancel every process and wait for it. The best `saved_trial_count` trials save their state first."""
        pool, executor = self._pool, self._executor
        deadline = executor.now + grace_seconds + 1
        saved_trials = {trial.number for trial in self._study.rank_trials()[:saved_trial_count]}
        for process in list(pool.processes.values()):
            if process.state == "probing":
                pool.remove_process(process)
            else:
                pool.cancel_process(process, grace_seconds, should_save=process.trial in saved_trials)
        while executor.now < deadline and any(process.trial is not None for process in pool.processes.values()):
            on_iteration()
            executor.poll_messages(self._handle_message, deadline - executor.now)
