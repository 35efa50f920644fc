"""Chooses the window over which a sweep's curves are smoothed."""

import itertools
import math
import statistics

import numpy as np

from sweeps.search.rungs import Leaderboard
from sweeps.storage.curve import MIN_WINDOWS_PER_CURVE, limit_window, measure_noise
from sweeps.storage.state import Study, TrialRecord

MAX_WINDOW = 128
# As fractions of the leading trial's margin over its own start or over the worst tenth of the trials: the most noise
# in a clean curve, and in a smoothed one.
MAX_CLEAN_NOISE, MAX_SMOOTHED_NOISE = 0.08, 0.04


class WindowSelector:
    """Ranks the trials under each window that their curves are long enough for: 1, 2, 4, ..., MAX_WINDOW."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._leaderboards = {2**power: Leaderboard() for power in range(MAX_WINDOW.bit_length())}
        self._applied_change_count, self._max_window = 0, 1

    def select_window(self) -> int:
        """Return the smallest window that suppresses the noise of each trial that leads under it or a smaller one."""
        self._refresh()
        unsmoothed, selected, relative_noise = self._leaderboards[1], 1, 0.0
        for window, entries in self._leaderboards.items():
            if not entries or window > self._max_window:
                break
            selected = window
            values = self._study.trials[entries[0].number].curve.values
            initial_value = statistics.median(values[: len(values) // MIN_WINDOWS_PER_CURVE + 1])
            margin = max(initial_value, unsmoothed[-1 - len(unsmoothed) // 10].score.value) - min(values)
            if noise := measure_noise(values):
                relative_noise = max(relative_noise, noise / margin if margin > 0 else math.inf)
            if relative_noise <= (MAX_CLEAN_NOISE if window == 1 else MAX_SMOOTHED_NOISE * math.sqrt(window)):
                break
        return selected

    def get_leading_trials(self, count: int) -> set[int]:
        """Return the best `count` complete trials under each window, since a later window may make one the best."""
        self._refresh()
        trials, leaders = self._study.trials, set[int]()
        for entries in self._leaderboards.values():
            complete = (number for _, number in entries if trials[number].state == "complete")
            leaders.update(itertools.islice(complete, count))
        return leaders

    def _refresh(self) -> None:
        for number in set(self._study.state_changes[self._applied_change_count :]):
            if (trial := self._study.trials[number]).state != "running":
                self._update_trial(trial)
        self._applied_change_count = len(self._study.state_changes)

    def _update_trial(self, trial: TrialRecord) -> None:
        values = trial.curve.values
        for window, entries in self._leaderboards.items():
            score, length = None, limit_window(window, trial.curve)
            if trial.score and self._study.is_eligible(trial) and (length == window or trial.state == "complete"):
                means = np.convolve(values, np.full(length, 1 / length), "valid")
                score = trial.score._replace(value=float(means.min()))
                self._max_window = max(self._max_window, length)
            entries.set_score(trial.number, score)
