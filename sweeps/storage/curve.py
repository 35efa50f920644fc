"""Reduces a trial's learning curve to its score, and maps its reports to a common measure of progress."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from sweeps.space.objective import TIE_BREAKER, Objective, Score
from sweeps.storage.events import Epoch, StepAxis

MIN_WINDOWS_PER_CURVE = 5


class ScoredEpoch(NamedTuple):
    epoch: Epoch
    key: Score  # by which the objective has selected `epoch`
    score: Score  # of the curve


class Curve:
    """The score of each prefix of a trial's history. `values` has the metric's finite values, negated to minimize."""

    def __init__(self, objective: Objective, history: Sequence[Epoch] = ()) -> None:
        self._objective = objective
        self._prefixes: list[ScoredEpoch | None] = [None]
        self._total = 0.0
        self.values: list[float] = []
        for epoch in history:
            self.append_epoch(epoch)

    def append_epoch(self, epoch: Epoch) -> None:
        objective, best = self._objective, self._prefixes[-1]
        if epoch["metrics"].get(objective.metric) is not None:
            self.values.append(objective.sign * epoch["metrics"][objective.metric])
            self._total += self.values[-1]
            key = objective.compute_epoch_key(epoch["metrics"], epoch["epoch"])
            if objective.window > 1:
                key = key._replace(value=statistics.fmean(self.values[-objective.window :]))
            # The mean of an incomplete window is noisier, so it never competes with a later one.
            if not best or key < best.key or len(self.values) <= objective.window:
                best = ScoredEpoch(epoch, key, key)
            if objective.summary == "mean":
                best = best._replace(score=best.key._replace(value=self._total / len(self.values)))
            elif objective.summary not in (None, "best"):
                value = objective.sign * best.epoch["metrics"][objective.metric]
                best = best._replace(score=best.key._replace(value=value))
            elif objective.summary is None and TIE_BREAKER not in best.epoch["metrics"]:
                best = best._replace(score=best.key._replace(tie_breaker=key.value))  # a capped return may collapse
        self._prefixes.append(best)

    def get_best(self, epoch_count: int = -1) -> ScoredEpoch | None:
        """Return the result of the first `epoch_count` epochs, or by default of all."""
        return self._prefixes[min(epoch_count, len(self._prefixes) - 1)]


def limit_window(window: int, curve: Curve) -> int:
    """Return the window for a complete curve. A longer one would mix the start of its training into its score."""
    return max(1, min(window, len(curve.values) // MIN_WINDOWS_PER_CURVE))


def measure_noise(values: Sequence[float]) -> float:
    """Return the root mean square of the increases before the minimum of `values` and the decreases after it.

    That is 0 for a smooth curve, also one that overfits, and about the standard deviation for independent noise.
    """
    turn = values.index(min(values)) if values else 0
    changes = (later - earlier for earlier, later in itertools.pairwise(values))
    reversals = [max(0.0, change if index < turn else -change) for index, change in enumerate(changes)]
    return math.hypot(*reversals) / math.sqrt(len(reversals) or 1)


def get_progress(epoch: Epoch, axis: StepAxis | None) -> float:
    """Return the position of `epoch` in the unit of the rungs. Without an axis, that is its number."""
    if not axis or "step" not in epoch:
        return epoch["epoch"]
    return round(1 + (epoch["step"] - axis["first_step"]) / axis["interval"], 6)


def choose_step_axis(histories: Sequence[Sequence[Epoch]], last_rung: int, *, is_required: bool) -> StepAxis | None:
    """Return the axis on which the complete trials with these `histories` have the most equal lengths.

    None stands for the number of reports. Steps are no measure of progress if, for example, the batch size is searched
    and each trial reports once in each epoch. If the lengths do not decide, irregular intervals select the steps.

    Args:
        histories: Those of the complete trials.
        last_rung: The length of the first of them on the axis, unless it has fewer reports.
        is_required: Whether the user has named the step.
    """
    stepped = [
        history for history in histories if history and history[0].get("step", math.inf) < history[-1].get("step", 0)
    ]
    if not stepped:
        return None
    first_step = stepped[0][0]["step"]
    interval_count = max(1, min(last_rung, len(stepped[0])) - 1)
    axis = StepAxis(first_step=first_step, interval=(stepped[0][-1]["step"] - first_step) / interval_count)
    counts, lengths = [len(each) for each in stepped], [get_progress(each[-1], axis) for each in stepped]
    count_range, length_range = max(counts) - min(counts), max(lengths) - min(lengths)
    if is_required or abs(count_range - length_range) >= 1:
        return axis if is_required or length_range < count_range else None
    return axis if any(abs(get_progress(epoch, axis) - epoch["epoch"]) > 1 for epoch in stepped[0]) else None
