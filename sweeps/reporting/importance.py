"""Parameter importance, measured at the common rung, which every trial reaches.

A Gaussian process is fitted to the scores by forward selection: a parameter is added only if its Bayes factor is large.
The importances are that model's total Sobol indices over the search space. They therefore do not depend on where the
sampler concentrated, and a categorical parameter is credited with the effect of the parameters conditional on it.
"""

import functools
import math
import random
from collections.abc import Container

import numpy as np

from sweeps.search.axes import Axes
from sweeps.search.ranking import compute_normal_scores
from sweeps.search.surrogate import Points, Surrogate, Vector
from sweeps.space.space import Params
from sweeps.storage.codec import decode_space
from sweeps.storage.sweep_directory import SweepDirectory

MIN_TRIAL_COUNT = 12
MAX_TRIAL_COUNT = 100  # a larger sweep is subsampled
MIN_LOG_BAYES_FACTOR = 4
MAX_SELECTION_STEPS = 6
SOBOL_SAMPLE_COUNT = 200
OUTLIER_IQR_MULTIPLE = 3  # Tukey's outer fence (1977)


def get_common_rung_losses(sweep: SweepDirectory) -> dict[int, float]:
    """Return each trial's score at the common rung, where lower is better, or infinity if it diverged before it."""
    study, rung = sweep.study, sweep.common_rung
    losses = {}
    for trial in study.config_trials:
        if study.has_reached(trial, rung) and (score := study.get_rung_score(trial, rung)):
            losses[trial.number] = score.value
        elif trial.state == "diverged":
            losses[trial.number] = math.inf
    return losses


def get_min_trial_count(searched_names: list[str]) -> int:
    """Return the number of scored trials that `compute_importances` requires."""
    return max(MIN_TRIAL_COUNT, len(searched_names) + 2)


def compute_importances(sweep: SweepDirectory) -> dict[str, float] | None:
    """Return each significant parameter's fraction of the explained variance, or None if there are too few trials."""
    losses = get_common_rung_losses(sweep)
    space = decode_space(sweep.config.space)
    if sum(map(math.isfinite, losses.values())) < get_min_trial_count(space.get_searched_names()):
        return None
    trial_numbers = list(losses)[:: math.ceil(len(losses) / MAX_TRIAL_COUNT)]
    axes = Axes(space)
    points = axes.make_points([axes.get_positions(sweep.study.trials[number].params) for number in trial_numbers])
    targets = _standardize_losses(np.array([losses[number] for number in trial_numbers]))
    names = _select_parameters(axes, points, targets) if targets.any() else []
    return _compute_total_effects(axes, points, targets, names) if names else {}


def _standardize_losses(losses: Vector) -> Vector:
    """Outliers are clipped first, since one of them could account for all of the variance."""
    finite_losses = losses[np.isfinite(losses)]
    q1, q3 = np.quantile(finite_losses, [0.25, 0.75])
    upper_fence = q3 + OUTLIER_IQR_MULTIPLE * (q3 - q1) if q3 > q1 else math.inf
    losses = np.minimum(losses, min(finite_losses.max(), upper_fence))
    losses = losses / (np.abs(losses).max() or 1)
    return (losses - losses.mean()) / (losses.std() or 1)


def _select_columns(axes: Axes, points: Points, names: Container[str]) -> Points:
    mask = [axis.name in names for axis in axes.searched]
    return Points(points.positions[:, mask], points.is_ordered[mask])


def _select_parameters(axes: Axes, points: Points, targets: Vector) -> list[str]:
    """A parameter is selected with its ancestors, or being active would count as an effect of its own."""
    searched_names = axes.space.get_searched_names()
    rank_targets = np.array(compute_normal_scores(list(targets)))
    selected: list[str] = []

    def list_ancestors(name: str) -> list[str]:
        conditions = (parent for variant in axes.space.variants[name] for parent in variant.conditions)
        parents = [parent for parent in conditions if parent in searched_names]
        return [ancestor for parent in parents for ancestor in (*list_ancestors(parent), parent)]

    @functools.cache
    def compute_log_likelihood(names: frozenset[str], use_ranks: bool) -> float:
        inputs = _select_columns(axes, points, names)
        outputs = rank_targets if use_ranks else targets
        return Surrogate.fit(inputs, outputs).compute_log_likelihood(inputs, outputs) if names else -len(outputs) / 2

    def compute_gain(name: str, use_ranks: bool = False) -> float:
        with_ancestors = frozenset(selected + list_ancestors(name))
        baseline = max(compute_log_likelihood(names, use_ranks) for names in (frozenset(selected), with_ancestors))
        return compute_log_likelihood(with_ancestors | {name}, use_ranks) - baseline

    for _ in range(MAX_SELECTION_STEPS):
        gains = {name: compute_gain(name) for name in searched_names if name not in selected}
        for name in sorted(gains, key=gains.__getitem__, reverse=True):
            # Almost any parameter can fit a few outliers, so the ranks must show the effect too.
            if gains[name] >= MIN_LOG_BAYES_FACTOR and compute_gain(name, use_ranks=True) > 0:
                selected = list(dict.fromkeys([*selected, *list_ancestors(name), name]))
                break
        else:
            break
    return selected


def _compute_total_effects(axes: Axes, points: Points, targets: Vector, names: list[str]) -> dict[str, float]:
    """Jansen's estimator: the mean squared change in the prediction when one parameter is resampled."""
    train_points = _select_columns(axes, points, names)
    surrogate = Surrogate.fit(train_points, targets)
    rng = random.Random(0)

    def to_params(sample: dict[str, float]) -> Params:
        return axes.space.sample_params(lambda name, variant: axes.get_axis(variant).get_value(sample.get(name, 0.5)))

    def predict_losses(samples: list[dict[str, float]]) -> Vector:
        query_points = axes.make_points([axes.get_positions(to_params(sample)) for sample in samples])
        return surrogate.predict_mean(train_points, targets, _select_columns(axes, query_points, names))

    samples = [{name: rng.random() for name in names} for _ in range(SOBOL_SAMPLE_COUNT)]
    predictions = predict_losses(samples)
    effects = {
        name: np.mean((predict_losses([sample | {name: rng.random()} for sample in samples]) - predictions) ** 2)
        for name in names
    }
    return {name: float(effect / sum(effects.values())) for name, effect in effects.items() if effect}
