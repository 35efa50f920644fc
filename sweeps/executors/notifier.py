"""Prints messages about individual trials, up to a limit for each kind."""

from collections import Counter

from sweeps import console
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import TrialRecord

MAX_PRINTED_FAILURES = 10


class Notifier:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counts: Counter[str] = Counter()

    def _count_message(self, kind: str) -> int:
        self._counts[kind] += 1
        return self._counts[kind]

    def log_invalidation(self, reason: str) -> None:
        if self._count_message(reason) == 1:
            console.log_info(reason)

    def log_warning(self, text: str) -> None:
        if self._count_message("warning") == 1:
            console.log_warning(text)

    def log_restart(self, trial: TrialRecord, start_epoch: int) -> None:
        """Explain why `trial` repeats epochs, if the cause is a checkpoint that could not be saved."""
        reason = trial.no_checkpoint_reason
        if reason and start_epoch < trial.current_epoch and self._count_message("restart") == 1:
            console.log_info(f"Trial {trial.number} trains again from epoch {start_epoch + 1}, since {reason}.")

    def log_failure(self, trial: TrialRecord, error: str) -> None:
        if (failure_count := self._count_message("failure")) <= MAX_PRINTED_FAILURES:
            text = f"Trial {trial.number} failed: {error}{self._recorder.describe_debug_steps(trial.number)}"
            if failure_count == MAX_PRINTED_FAILURES:
                text += "\nLater failures are listed by `sweep show`."
            console.log_info(text, "red")
