"""Ranks the finalists of `sweep confirm` by their results with new seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence

from sweeps.space.objective import Goal, get_goal_sign
from sweeps.storage.events import Finalist

SIGNIFICANCE = 0.05


def rank_finalists(values: Mapping[int, list[float | None]], goal: Goal) -> list[Finalist]:
    """Return the finalists, best mean first. A value of None is a run without a result; its finalist has no mean."""
    finalists: list[Finalist] = []
    for trial, runs in values.items():
        valid = [value for value in runs if value is not None]
        mean = statistics.mean(valid) if len(valid) == len(runs) else None
        deviation = statistics.stdev(valid) if mean is not None and len(valid) > 1 else None
        finalists.append({"trial": trial, "values": runs, "mean": mean, "sd": deviation, "within_noise": False})
    finalists.sort(key=lambda each: (each["values"].count(None), get_goal_sign(goal) * (each["mean"] or 0)))
    for other in finalists[1:]:
        other["within_noise"] = _is_within_noise(finalists[0], other)
    if has_identical_runs(finalists):
        finalists[0]["within_noise"] = None
    return finalists


def has_identical_runs(finalists: Sequence[Finalist]) -> bool:
    """Return whether the seed changed the result of no finalist."""
    return {finalist["sd"] for finalist in finalists} - {None} == {0}


def is_paired_difference_noise(differences: Sequence[float]) -> bool:
    """Apply the paired t-test to two or more differences."""
    from scipy import stats  # slow to import

    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return bool(
        abs(statistics.fmean(differences)) <= stats.t.isf(SIGNIFICANCE / 2, len(differences) - 1) * standard_error
    )


def _is_within_noise(best: Finalist, other: Finalist) -> bool | None:
    """Apply Welch's t-test. Return None if neither has any variance, since the noise is then unknown."""
    from scipy import stats  # slow to import

    if best["mean"] is None or other["mean"] is None:
        return best["mean"] is None
    if best["sd"] is None:
        return True
    if best["sd"] == other["sd"] == 0:
        return None
    runs = len(best["values"])
    test = stats.ttest_ind_from_stats(best["mean"], best["sd"], runs, other["mean"], other["sd"], runs, equal_var=False)
    return bool(test.pvalue > SIGNIFICANCE)
