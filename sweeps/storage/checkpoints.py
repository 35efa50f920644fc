"""The trials' checkpoint files. Their names include the epoch, so the journal determines which are valid."""

import shutil
from collections.abc import Collection
from pathlib import Path

from sweeps.storage.state import TrialRecord


class Checkpoints:
    def __init__(self, sweep_directory: Path) -> None:
        self.root = sweep_directory / "checkpoints"

    def get_state_path(self, trial: int, epoch: int) -> Path:
        return self.root / str(trial) / f"state-{epoch}.pt"

    def get_weights_path(self, trial: int, epoch: int) -> Path:
        return self.root / str(trial) / f"weights-{epoch}.safetensors"

    def get_model_path(self, trial: int, epoch: int) -> Path:
        return self.root / str(trial) / f"model-{epoch}.pt"

    def get_files_directory(self, trial: int) -> Path:
        return self.root / str(trial) / "files"

    def find_best_weights(self, trial: TrialRecord) -> Path | None:
        """Return the weights file of the trial's best epoch, if it exists."""
        path = self.get_weights_path(trial.number, trial.best["epoch"]) if trial.best else None
        return path if path and path.is_file() else None

    def retain_files(self, trial: int, paths: Collection[Path]) -> None:
        """Delete the trial's checkpoint files other than `paths`."""
        for path in set((self.root / str(trial)).glob("*")) - {*paths, self.get_files_directory(trial)}:
            path.unlink()

    def retain_trials(self, trials: Collection[int]) -> None:
        """Delete the directories of all trials other than `trials`."""
        for directory in self.root.glob("*"):
            if directory.name.isdigit() and int(directory.name) not in trials:
                # After a crash, a state file without its weights would be resumed. The reverse is harmless.
                for state_path in directory.glob("state-*"):
                    state_path.unlink()
                shutil.rmtree(directory, ignore_errors=True)  # an exiting trial may still write there
