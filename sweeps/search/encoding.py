"""Converts the values of a search space to those of Optuna's distributions, and back."""

from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sweeps.search.axes import Axes, Axis
from sweeps.space.parameters import Range
from sweeps.space.space import Params
from sweeps.space.values import to_canonical_json
from sweeps.storage.state import TrialRecord


def to_scalar(value: Any) -> Any:
    """Return a list or a dictionary as JSON text, since Optuna's categories are scalars."""
    return to_canonical_json(value) if isinstance(value, list | dict) else value


class Encoding:
    """One Optuna parameter for each searched axis.

    It has the parameter's own name and range, so that a sampler can refer to them. A name with several ranges becomes
    `name/0`, `name/1`, ... A parameter with a prior becomes its quantile, from 0 to 1.
    """

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        names = [axis.name for axis in axes.searched]
        self.names = {axis: axis.name if names.count(axis.name) == 1 else axis.key for axis in axes.searched}
        self.distributions = {name: _create_distribution(axis) for axis, name in self.names.items()}
        self._encoded_trials: dict[int, tuple[Params, dict[str, Any] | None]] = {}

    def encode_trial(self, trial: TrialRecord) -> dict[str, Any] | None:
        """Return `encode_params(trial.params)` from a cache."""
        if trial.number not in self._encoded_trials or self._encoded_trials[trial.number][0] is not trial.params:
            self._encoded_trials[trial.number] = trial.params, self.encode_params(trial.params)
        return self._encoded_trials[trial.number][1]

    def encode_params(self, params: Params) -> dict[str, Any] | None:
        """Return None if a value is not in the space. A missing one becomes the default or the midpoint."""
        encoded = {}
        params = self.axes.space.sample_params(
            lambda name, variant: params[name] if name in params else variant.get_nearest_value(variant.default)
        )
        for name, value in params.items():
            variant = self.axes.space.get_active_variant(name, params)
            if variant and (axis := self.axes.get_axis(variant)) in self.names:
                if (position := axis.get_position(value)) is None:
                    return None
                is_weighted = variant.is_weighted
                encoded[self.names[axis]] = position if is_weighted else to_scalar(variant.get_nearest_value(value))
        return encoded

    @staticmethod
    def decode_value(axis: Axis, encoded: Any) -> Any:
        if axis.parameter.is_weighted:
            return axis.get_value(encoded)
        if isinstance(encoded, str):
            return next(value for value in axis.values if to_scalar(value) == encoded)
        return axis.parameter.get_nearest_value(encoded) if isinstance(axis.parameter, Range) else encoded


def _create_distribution(axis: Axis) -> BaseDistribution:
    parameter = axis.parameter
    if parameter.is_weighted:
        return FloatDistribution(0, 1)
    if not isinstance(parameter, Range):
        return CategoricalDistribution(list(map(to_scalar, axis.values)))
    step = None if parameter.log else parameter.step  # Optuna cannot combine them, so `decode_value` rounds
    high = parameter.get_nearest_value(parameter.high)
    if parameter.is_integer:
        return IntDistribution(int(parameter.low), high, log=parameter.log, step=int(step or 1))
    return FloatDistribution(parameter.low, high, log=parameter.log, step=step)
