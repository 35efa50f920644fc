"""Determines at run time whether a task's steps are epochs or reports."""

from collections.abc import Callable, Iterable

from sweeps.protocol.job import EpochReport
from sweeps.storage.events import UnitDetected
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import TrialRecord
from sweeps.tasks.task import Unit


class UnitDetector:
    """If `unit` is None, steps count as reports until some trial calls `trial.epochs`, and as epochs from then on."""

    def __init__(self, recorder: Recorder, unit: Unit | None, check_epoch_limit: Callable[[], None]) -> None:
        self._recorder = recorder
        self._unit = unit
        self._check_epoch_limit = check_epoch_limit

    @property
    def job_unit(self) -> Unit | None:
        """The unit for a new job: None only until the first step has been recorded."""
        return self._unit or ("report" if self._recorder.study.epochs_run else None)

    def detect_unit(self, report: EpochReport) -> None:
        """Call before `report` is recorded."""
        if self._unit is None and report.unit == "epoch":
            self._check_epoch_limit()
            self._unit = "epoch"
            self._recorder.record_event(UnitDetected(unit="epoch"))
            self._requeue_paused_trials(self._recorder.study.trials)

    def check_pause(self, trial: TrialRecord, report: EpochReport) -> None:
        """Call after the last `report` of a job is recorded."""
        if self._unit == "epoch" and report.unit == "report":
            self._requeue_paused_trials([trial])

    def _requeue_paused_trials(self, trials: Iterable[TrialRecord]) -> None:
        """These paused at a report that precedes their epoch loop. Their epochs will overwrite those steps."""
        for trial in trials:
            if trial.state == "paused":
                self._recorder.record_progress(trial.number, EpochReport(), "restart")
