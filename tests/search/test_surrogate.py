import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps import Choice, Float, Int
from sweeps.search.axes import Axes
from sweeps.search.ranking import WORST_SCORE, compute_rank_correlation, compute_utilities
from sweeps.search.surrogate import Surrogate
from sweeps.space.objective import Score
from sweeps.space.space import Space

SPACE = Space(
    {
        "rate": Float(1e-4, 1, log=True),
        "depth": Int(1, 9),
        "width": Choice([64, 8, 32]),
        "kind": Choice(["a", "b", "c"]),
        "decay": Float(0, 1, when={"kind": "a"}),
    }
)


def sample_params(axes, seed):
    rng = random.Random(seed)
    return SPACE.sample_params(lambda _, variant: axes.get_axis(variant).get_value(rng.random()))


def test_values_and_positions_round_trip():
    axes = Axes(SPACE)
    for params in (sample_params(axes, seed) for seed in range(50)):
        assert {axis.name: axis.get_value(at) for axis, at in axes.get_positions(params).items()} == pytest.approx(
            params
        )


def test_the_surrogate_finds_the_axes_that_matter_and_forecasts_new_points():
    axes = Axes(SPACE)
    trials = [sample_params(axes, seed) for seed in range(80)]
    truth = np.array([math.log10(params["rate"]) + 2 * (params["kind"] == "b") for params in trials])
    targets = (truth - truth.mean()) / truth.std()
    known, new = (axes.make_points(list(map(axes.get_positions, part))) for part in (trials[:40], trials[40:]))
    surrogate = Surrogate.fit(known, targets[:40])
    assert np.abs(surrogate.predict_mean(known, targets[:40], new) - targets[40:]).mean() < 0.15
    scales = dict(zip((axis.name for axis in axes.searched), surrogate.length_scales, strict=True))
    assert max(scales["rate"], scales["kind"]) < min(scales["depth"], scales["width"])
    assert surrogate.predict_deviation(known, known).mean() < surrogate.predict_deviation(known, new).mean()


@settings(max_examples=200, derandomize=True, database=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.none(), min_size=2, max_size=12))
def test_utilities_are_finite_and_monotonic_in_the_score(values):
    scores = [WORST_SCORE if value is None else Score(0, value, math.inf) for value in values]
    in_order = [utility for _, utility in sorted(zip(scores, compute_utilities(scores), strict=True))]
    assert all(map(math.isfinite, in_order)) and in_order == sorted(in_order, reverse=True)


def test_rank_correlation_ignores_scale_and_is_zero_without_an_order():
    assert compute_rank_correlation([1, 2, 3], [1, 10, 1e9]) == pytest.approx(1)
    assert compute_rank_correlation([1, 2, 3], [3, 2, 1]) == pytest.approx(-1)
    assert compute_rank_correlation([1, 2, 3], [5, 5, 5]) == compute_rank_correlation([], []) == 0
