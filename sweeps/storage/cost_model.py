"""Estimates epoch durations, for tasks whose later epochs take more or less time than the first."""

import itertools
import operator


class CostModel:
    """The ratios between consecutive epoch durations, pooled over all trials. An unobserved ratio is 1."""

    def __init__(self) -> None:
        self._total_seconds: list[list[float]] = []  # of epochs (1, 2), (2, 3), ..., over the trials that have both
        self._costs: list[float] | None = None

    def record_epoch(self, epoch: int, previous_seconds: float, seconds: float) -> None:
        """Record one trial's durations of `epoch - 1` and `epoch`."""
        if len(self._total_seconds) < epoch - 1:
            self._total_seconds.append([0.0, 0.0])
        self._total_seconds[epoch - 2][0] += previous_seconds
        self._total_seconds[epoch - 2][1] += seconds
        self._costs = None

    def estimate_cost(self, start: int, stop: int) -> float:
        """Return the duration of epochs `start + 1` through `stop`, as a multiple of the first epoch's."""
        if self._costs is None:
            ratios = [after / before if before and after else 1.0 for before, after in self._total_seconds]
            ratios[:1] = [max(1.0, ratio) for ratio in ratios[:1]]  # the first epoch may include a worker's warm-up
            self._costs = list(itertools.accumulate(ratios, operator.mul, initial=1.0))
        unobserved_count = max(0, stop - max(start, len(self._costs)))
        return sum(self._costs[start:stop]) + unobserved_count * self._costs[-1]
