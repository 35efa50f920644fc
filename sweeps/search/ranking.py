"""Transformations of scores that are invariant to the metric's scale."""

import bisect
import contextlib
import math
import statistics
from collections.abc import Sequence
from typing import Any

from sweeps.space.objective import Score

WORST_SCORE = Score(math.inf, math.inf, math.inf)


def compute_normal_scores(keys: Sequence[Any]) -> list[float]:
    """Return the normal quantile of each key's rank. The lowest key has the highest score, and ties are equal."""
    ordered, normal = sorted(keys), statistics.NormalDist()
    doubled_ranks = (bisect.bisect_left(ordered, key) + bisect.bisect_right(ordered, key) for key in keys)
    return [-normal.inv_cdf(rank / (2 * len(keys))) for rank in doubled_ranks]


def compute_rank_correlation(first: Sequence[Any], second: Sequence[Any]) -> float:
    with contextlib.suppress(statistics.StatisticsError):  # fewer than two values, or all equal
        return statistics.correlation(compute_normal_scores(first), compute_normal_scores(second))
    return 0.0


def compute_utilities(scores: Sequence[Score]) -> list[float]:
    """Return each score's standardized improvement over the median. Scores below the median count as equal."""
    median = sorted(scores)[len(scores) // 2]
    if median.violation:  # most trials have failed or violate a requirement, so there is no median value
        return compute_normal_scores(scores)
    gains = [median.value / 2 - score.value / 2 if score < median else 0.0 for score in scores]
    if not (max_gain := max(gains)):
        return compute_normal_scores(scores)
    gains = [gain / max_gain for gain in gains]
    mean = statistics.fmean(gains)
    deviation = math.sqrt(statistics.fmean((gain - mean) ** 2 for gain in gains))
    return [(gain - mean) / deviation for gain in gains]
