"""The interfaces through which the trial loop reaches the driver and the trial's other ranks."""

from pathlib import Path
from typing import Protocol

from sweeps.protocol.job import EpochReport, Job, JobResult
from sweeps.tasks.context import SaveFunction
from sweeps.tasks.task import Unit


class TrialHost(Protocol):
    """The process in which a trial runs."""

    staging_directory: Path | None  # None disables saving
    report_interval_seconds: float  # shorter epochs are sent in batches

    def send_report(self, report: EpochReport) -> None: ...

    def begin_epoch(self) -> int | None:
        """Return a new thread count, if the driver has sent one. Raise TrialExit if it has cancelled the trial."""

    def wait_for_job(self, result: JobResult) -> Job | bool:
        """Send `result` and block. Return the next job or, on cancellation, whether to save before exiting."""


class Followers:
    """Ranks 1..N-1 of a trial, as rank 0 controls them. This base class is for a trial with one rank."""

    def start_step(self, unit: Unit) -> None:
        """Let them start the next epoch, or return from their current report."""

    def wrap_save_function(self, save_rank_0: SaveFunction) -> SaveFunction:
        """Return a function that saves the state of every rank."""
        return save_rank_0

    def exit_loop(self) -> None:
        """Called when `break` or an exception ends the epoch loop of rank 0."""

    def stop_ranks(self) -> None:
        """Called when the job ends before the task's function returns."""
