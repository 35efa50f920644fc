"""Samples from Optuna's TPE, fitted to paused trials as well as complete ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from sweeps.search.axes import Axis
from sweeps.search.study_view import STUDY_NAME, ViewStorage


def _get_distribution(axis: Axis) -> BaseDistribution:
    return FloatDistribution(0, 1) if axis.is_ordered else CategoricalDistribution(range(len(axis.values)))


def _encode_position(axis: Axis, position: float) -> float:
    return min(max(position, 0), 1) if axis.is_ordered else axis.values.index(axis.get_value(position))


def create_tpe_trial(
    ranked: Sequence[dict[Axis, float]], running: Sequence[dict[Axis, float]], seed: int
) -> Callable[[Axis], Any]:
    """Return a function that samples a new trial's value on an axis. Call both inside `suppress_optuna_output`.

    The study is temporary and its values are ranks, since Optuna cannot revise a trial's value after a promotion.
    """
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=True, group=True)
    storage = ViewStorage("minimize")  # `Study.add_trial` would validate and copy each trial, which is slow
    get_distribution = functools.cache(_get_distribution)
    for rank, positions in enumerate([*ranked, *running, {}]):
        frozen_trial = storage.put_trial(rank)
        frozen_trial.params = {axis.key: _encode_position(axis, position) for axis, position in positions.items()}
        frozen_trial.distributions = {axis.key: get_distribution(axis) for axis in positions}
        if rank < len(ranked):
            frozen_trial.state, frozen_trial.value = optuna.trial.TrialState.COMPLETE, rank
    trial = optuna.Trial(optuna.Study(STUDY_NAME, storage, sampler), frozen_trial.number)

    def sample_axis(axis: Axis) -> Any:
        if axis.is_ordered:
            return axis.get_value(trial.suggest_float(axis.key, 0, 1))
        return axis.values[trial.suggest_categorical(axis.key, list(range(len(axis.values))))]

    return sample_axis
