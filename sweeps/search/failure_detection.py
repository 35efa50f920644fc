"""Distinguishes a bug that fails every trial from an error in one region of the search space.

Two failures with the same signature, at an epoch that no trial has passed, are a suspected streak. The scheduler then
runs only probes: configurations far from the failing ones. A probe that passes the epoch ends the streak.
"""

from dataclasses import dataclass, field

from sweeps.storage.state import Study, TrialRecord

SUSPECTED_FAILURE_COUNT = 2
SUSPECTED_FAILURE_COUNT_AFTER_SUCCESS = 20  # at an epoch that trials have passed before
# The minimum and maximum number of failures that stop the sweep. Failures in later epochs cost more.
FIRST_EPOCH_FAILURE_LIMITS, LATER_FAILURE_LIMITS = (5, 10), (4, 7)
# A probe beyond this distance is in an untested region. Promoted trials, which fail later, lie closer together.
FIRST_EPOCH_MIN_DISTANCE, LATER_MIN_DISTANCE = 0.25, 0.2


@dataclass
class Streak:
    """Failures with one signature, with no trial passing their epoch in between."""

    traceback: str
    epoch: int = 0  # the latest at which one failed; the last epoch + 1 for an error after the loop
    trials: list[TrialRecord] = field(default_factory=list)


class FailureDetector:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._streaks: dict[str, Streak] = {}
        self._max_passed_epoch = 0
        for trial in study.trials:
            self.record_progress(trial)

    def record_failure(self, trial: TrialRecord, signature: str, traceback: str) -> None:
        # Until some trial completes an epoch, all failures form one streak.
        streak = self._streaks.setdefault(signature if self._max_passed_epoch else "", Streak(traceback))
        streak.trials.append(trial)
        streak.epoch = max(streak.epoch, trial.current_epoch + 1)

    def record_progress(self, trial: TrialRecord) -> None:
        passed_epoch = self._study.epochs + 1 if trial.state == "complete" else trial.current_epoch
        self._max_passed_epoch = max(self._max_passed_epoch, passed_epoch)
        self._streaks = {key: streak for key, streak in self._streaks.items() if streak.epoch > passed_epoch}

    @property
    def suspected_streak(self) -> Streak | None:
        for streak in self._streaks.values():
            was_passed = streak.epoch <= self._max_passed_epoch
            if len(streak.trials) >= (SUSPECTED_FAILURE_COUNT_AFTER_SUCCESS if was_passed else SUSPECTED_FAILURE_COUNT):
                return streak
        return None

    def get_failing_trials(self, streak: Streak) -> list[TrialRecord]:
        """Return the trials of `streak`, and the running trials that will reach its epoch."""
        epoch = min(streak.epoch, self._study.epochs)
        return streak.trials + [trial for trial in self._study.active.values() if trial.stop_epoch >= epoch]


def should_probe(streak: Streak, failing_count: int, distance: float) -> bool:
    """Return whether to run a probe at `distance` from `failing_count` failing trials."""
    min_count, max_count = FIRST_EPOCH_FAILURE_LIMITS if streak.epoch == 1 else LATER_FAILURE_LIMITS
    is_untested = distance > (FIRST_EPOCH_MIN_DISTANCE if streak.epoch == 1 else LATER_MIN_DISTANCE)
    return failing_count < (max_count if is_untested else min_count)
