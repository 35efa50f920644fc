"""Ends each trial that has trained for `--trial-time`."""

from sweeps.executors.worker_pool import Process, WorkerPool
from sweeps.protocol.job import EpochReport, Failure, JobResult
from sweeps.storage.events import Outcome
from sweeps.storage.state import Study, TrialRecord


class TrialTimeLimit:
    """A trial's training time is that of its recorded epochs, plus the time since the last of them was received.

    So it excludes pauses and the start of a worker, survives a resume, and counts a repeated epoch once.

    Args:
        seconds: The limit, or None.
        grace_seconds: The time that a cancelled trial has to save its weights.
    """

    def __init__(self, study: Study, pool: WorkerPool, seconds: float | None, grace_seconds: float) -> None:
        self._study, self._pool, self._grace_seconds = study, pool, grace_seconds
        self.seconds = seconds
        self._reason = f"Ended at the --trial-time of {seconds or 0:g} s."
        self._deadlines: dict[int, float] = {}  # by trial, for its current job

    def record_dispatch(self, process: Process, now: float) -> None:
        """A paused process continues at once. A new one may first wait for its fork server, so it reports its start."""
        assert process.job
        trial = self._study.trials[process.job.trial]
        self._deadlines.pop(trial.number, None)
        if process.job.start_epoch and not process.job.checkpoint_path:
            self.record_report(trial, EpochReport(), now)

    def record_report(self, trial: TrialRecord, report: EpochReport, now: float) -> None:
        """Call before `report` is applied to `trial`."""
        if self.seconds and (report.epochs or trial.number not in self._deadlines):
            epochs = trial.history[: trial.current_epoch] + report.epochs
            self._deadlines[trial.number] = now + self.seconds - sum(epoch["seconds"] for epoch in epochs)

    def cancel_expired_jobs(self, now: float) -> list[float]:
        """Return the deadlines of the running jobs."""
        deadlines = []
        for process in list(self._pool.processes.values()) if self.seconds else ():
            if process.state == "running" and process.trial in self._deadlines:
                deadlines.append(self._deadlines[process.trial])
                if deadlines[-1] <= now:
                    process.stop_reason = self._reason
                    self._pool.cancel_process(process, self._grace_seconds, should_save=True)
        return deadlines

    def review_outcome(
        self, trial: TrialRecord, result: JobResult, outcome: Outcome, failure: Failure | None
    ) -> tuple[Outcome, Failure | None]:
        """A trial that the limit has stopped is complete if it has a score, and otherwise has failed."""
        metric = self._study.objective.metric
        if outcome != "stopped" or not failure or failure.error != self._reason or not metric:
            return outcome, failure
        if any(metric in epoch["metrics"] for epoch in trial.history[: trial.current_epoch] + result.report.epochs):
            return outcome if result.status == "failed" else "complete", failure  # if killed, it may lack its weights
        if trial.score:  # from an earlier attempt, which was faster
            return outcome, failure
        error = f"It did not report '{metric}' within the --trial-time of {self.seconds:g} s. Allow more."
        return "failed", Failure(error, signature="trial time")
