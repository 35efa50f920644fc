"""Decides whether a trial may save a checkpoint, and whether it may continue from the one that it has restored."""

import pickle
import types
from pathlib import Path

from sweeps.trial.checkpoint import Checkpoint
from sweeps.trial.side_effects import SideEffectMonitor
from sweeps.trial.state_check import StateCheck


class Recovery:
    def __init__(self, trial_directory: str | None, entry_code: types.CodeType, *, verifies: bool) -> None:
        """Without `verifies`, the checkpoint is assumed to hold all of the trial's state."""
        self._monitor = SideEffectMonitor(trial_directory, entry_code) if verifies else None
        self._checkpoint: Checkpoint | None = None
        self._check: StateCheck | None = None
        self._manifest: dict[str, object] | None = None
        self._restart_reason: str | None = None

    @property
    def verifies(self) -> bool:
        return self._monitor is not None

    def monitor_setup(self) -> None:
        """Call before the task's function, if it will restore a checkpoint."""
        if self._monitor:
            self._monitor.start()

    def load_checkpoint(self, checkpoint: Checkpoint, path: str | None) -> None:
        """Restore `checkpoint` from `path`, if there is one. `get_restart_reason` reports a failure."""
        self._checkpoint = checkpoint
        if not path:
            return
        try:
            self._manifest = checkpoint.restore_state(path)
        except (RuntimeError, LookupError, ValueError, EOFError, pickle.UnpicklingError) as error:
            if "CUDA" in str(error):
                raise
            self._restart_reason = f"its checkpoint cannot be loaded ({type(error).__name__}: {error!s:.200})"
            return
        if self._monitor and self._manifest is None:
            self._restart_reason = "its checkpoint was saved without a check for state in files and libraries"

    def begin_loop(self, check: StateCheck) -> None:
        assert self._monitor
        self._check = check
        self._monitor.begin_loop(self._manifest, check.watch_function)

    def save_checkpoint(self, path: Path) -> None:
        assert self._checkpoint
        self._checkpoint.file_manifest = self._monitor.create_manifest() if self._monitor else None
        self._checkpoint.save_state(path)

    def find_unsaved_state(self) -> list[str]:
        """Name the state that a checkpoint saved now would lack, or might."""
        if not self._check or not self._monitor:
            return []
        return self._check.find_unsaved_state() + self._monitor.find_opaque_state()

    def get_restart_reason(self) -> str | None:
        """Return why the trial must train again from its seed, if it must."""
        return self._restart_reason or (self._monitor.get_restart_reason() if self._monitor else None)

    def close(self) -> None:
        """Stop monitoring, and release the frames of the task's function."""
        self._checkpoint = self._check = None
        if self._monitor:
            self._monitor.stop()
