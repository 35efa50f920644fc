"""Records the tuner's events in memory. The subclass `Writer` also stores them in a sweep directory."""

from collections.abc import Callable, Collection
from typing import Any

from sweeps.protocol.job import EpochReport
from sweeps.storage.events import Event, Outcome, TrialProgressed
from sweeps.storage.state import Study, TrialRecord
from sweeps.tasks.tracking import TrackingConfig


class Recorder:
    """Applies events to `study`. `clock` returns the seconds since the sweep started."""

    def __init__(self, study: Study, clock: Callable[[], float]) -> None:
        self.study = study
        self.excluded_seconds = 0.0  # spent waiting for other sweeps
        self.clock: Callable[[], float] = lambda: clock() - self.excluded_seconds
        self._checkpoints: dict[int, str] = {}

    def record_event(self, event: Event) -> None:
        self.study.apply_event(event, self.clock())

    def record_progress(
        self, number: int, report: EpochReport, outcome: Outcome | None = None, error: str | None = None
    ) -> None:
        """Record a report of trial `number`, with the outcome of its job if that has ended."""
        if report.checkpoint_name:
            self._checkpoints[number] = report.checkpoint_name
        event = TrialProgressed(
            trial=number,
            epochs=report.epochs,
            has_checkpoint=bool(report.checkpoint_name),
            outcome=outcome,
            has_weights=bool(report.weights),
            weights_ambiguity=(report.weights and report.weights.ambiguity) or None,
            no_checkpoint_reason=report.no_checkpoint_reason,
            model_input=report.model_input,
            results=report.results,
            example_outcomes=report.example_outcomes,
            summary=report.summary,
            error=error,
        )
        self.record_event(event)

    def find_checkpoint(self, trial: TrialRecord) -> str | None:
        """Return the checkpoint from which `trial` can resume, if there is one."""
        return self._checkpoints.get(trial.number) if trial.checkpoint_epoch else None

    def retain_checkpoints(self, numbers: Collection[int]) -> None:
        """Delete the checkpoints of all trials other than `numbers`."""
        self._checkpoints = {number: self._checkpoints[number] for number in numbers if number in self._checkpoints}

    def get_files_directory(self, number: int) -> str | None:
        """Return the directory for the trial's own files, or None if they are not stored."""
        return None

    def unpack_archive(self, number: int, file_name: str) -> None:
        """Replace the trial's own files with an archive that a remote worker has sent."""

    def get_tracking_config(self) -> TrackingConfig:
        return TrackingConfig()

    def record_logged_rows(self, number: int, rows: list[dict[str, Any]], staged_names: list[str]) -> None:
        """Store the rows that a program has logged to W&B, and the staged files that they refer to."""

    def append_log(self, number: int, text: bytes) -> None:
        """Store a chunk of the trial's output."""

    def describe_debug_steps(self, number: int) -> str:
        """Return the lines that tell the user how to debug a failed trial."""
        return ""
