"""Counts each report of the sweep's metric as an epoch, until the task's function calls `trial.epochs`.

That call discards the reports that were counted. If the job's unit is already known to be "epoch", reports are counted
only after the function has returned without the call.
"""

from sweeps.protocol.job import Job
from sweeps.trial.epoch_recorder import EpochRecorder


class ReportCounter:
    def __init__(self, job: Job, recorder: EpochRecorder, *, is_unit_known: bool) -> None:
        self._recorder = recorder
        self._is_unit_known, self._is_capped = is_unit_known, job.is_capped
        self._limit = job.last_epoch if job.is_capped else job.report_limit
        self._deferred_reports: list[dict[str, float]] = []  # they become epochs unless `trial.epochs` is called

    @property
    def is_unit_undecided(self) -> bool:
        """Whether the only report so far may precede `trial.epochs`. It is then not sent, and cannot pause the job."""
        return not self._is_unit_known and self._recorder.finished_epoch + len(self._deferred_reports) <= 1

    def count_report(self, values: dict[str, float]) -> None:
        """Record `values` as an epoch, or end the job if they are one report more than its limit."""
        recorder = self._recorder
        self.count_deferred_reports()
        if self._limit and recorder.finished_epoch >= self._limit:
            if not self._is_capped:
                recorder.report.warning = (
                    f"Trials end after {self._limit} reports of '{recorder.objective.metric}', since the "
                    "task's `epochs` limits them. To allow more, raise `epochs` or remove it."
                )
            recorder.end_job("complete", None)
        recorder.record_as_epoch(values)

    def defer_report(self, values: dict[str, float]) -> None:
        self._deferred_reports.append(dict(values))

    def count_deferred_reports(self) -> None:
        for values in self._deferred_reports:
            self._recorder.report.results = {}
            self._recorder.record_as_epoch(values)
        self._deferred_reports.clear()

    def begin_framework_loop(self, *, is_bounded: bool) -> None:
        """Fix the unit as "report" for a framework that runs the loop."""
        self._is_unit_known = True
        if is_bounded and not self._is_capped:
            self._limit = None  # the framework may validate several times in each of the task's `epochs`

    def switch_to_epochs(self) -> None:
        """Fix the unit as "epoch", and turn the reports so far into results."""
        recorder = self._recorder
        self._is_unit_known = True
        recorder.unit, recorder.finished_epoch = "epoch", 0
        recorder.report.epochs.clear()
        recorder.report.results |= recorder.latest_metrics
