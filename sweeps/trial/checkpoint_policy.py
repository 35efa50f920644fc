"""Decides when a trial saves a checkpoint, and stops saving once a checkpoint would be incomplete."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path

from sweeps.errors import CheckpointWriteError, convert_write_errors
from sweeps.protocol.job import EpochReport
from sweeps.tasks.context import SaveFunction

MAX_SAVE_TIME_FRACTION = 0.05  # of the training time since the previous save
NEGLIGIBLE_SAVE_SECONDS = 0.05  # a faster save is always due
ASSUMED_BYTES_PER_SECOND = 5e8  # until a save has been timed


class CheckpointPolicy:
    def __init__(self, staging_directory: Path | None) -> None:
        self._staging_directory = staging_directory
        self._last_path: Path | None = None
        self._save_seconds = 0.0
        self.save_function: SaveFunction | None = None  # None while no checkpoint can be saved
        self.unsaved_seconds = 0.0  # the duration of the epochs finished since the previous save

    def estimate_save_time(self, checkpoint_bytes: int) -> None:
        self._save_seconds = checkpoint_bytes / ASSUMED_BYTES_PER_SECOND

    def is_save_due(self, current_epoch_seconds: float) -> bool:
        budget_seconds = MAX_SAVE_TIME_FRACTION * (self.unsaved_seconds + current_epoch_seconds)
        return bool(self._staging_directory) and self._save_seconds <= max(NEGLIGIBLE_SAVE_SECONDS, budget_seconds)

    def has_staged_checkpoint(self) -> bool:
        """Return whether the driver has yet to move the previous checkpoint out of the staging directory."""
        return bool(self._last_path and self._last_path.exists())

    def save_checkpoint(
        self,
        report: EpochReport,
        save_weights: Callable[[EpochReport], None],
        find_unsaved_state: Callable[[], list[str]],
    ) -> None:
        """Save the best weights and a checkpoint. Add its name to `report`, or the reason why there is none."""
        if not self._staging_directory:
            return
        start_time = time.monotonic()
        save_weights(report)
        if self.save_function and (names := find_unsaved_state()):
            self.save_function = None
            report.no_checkpoint_reason = describe_unsaved_state(names)
        if self.save_function:
            path = self._staging_directory / secrets.token_hex(8)
            try:
                with convert_write_errors(path):
                    self.save_function(path)
                self._last_path = path
                report.checkpoint_name = path.name
            except CheckpointWriteError:
                raise
            except Exception as error:  # state that cannot be serialized must not fail the trial
                self.save_function = None
                report.no_checkpoint_reason = f"its state cannot be saved ({error!s:.200})"
        self._save_seconds = time.monotonic() - start_time
        self.unsaved_seconds = 0.0


def describe_unsaved_state(names: list[str]) -> str:
    return (
        f"a checkpoint would lack {', '.join(names[:8])}. Pass every object that changes to trial.epochs(...), "
        "keep plain values in trial.state, and create models and parameter groups before the loop"
    )
