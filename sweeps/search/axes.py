"""Encodes configurations as numbers. Each range of each parameter is an axis, on which a value has a position."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeps.search.surrogate import Points
from sweeps.space.parameters import Choice, Parameter, Range
from sweeps.space.space import Params, Space
from sweeps.space.values import is_number, to_canonical_json


class Axis:
    """A uniform position in [0, 1] corresponds to a value drawn from the parameter's distribution."""

    def __init__(self, name: str, key: str, parameter: Parameter) -> None:
        self.name, self.key, self.parameter = name, key, parameter
        self.is_ordered = not isinstance(parameter, Choice) or parameter.is_numeric
        if isinstance(parameter, Choice):
            self.values = sorted(parameter.values) if parameter.is_numeric else list(parameter.values)
            self._indices = {to_canonical_json(value): index for index, value in enumerate(self.values)}
        elif isinstance(parameter, Range):
            margin = (parameter.step or parameter.is_integer) / 2  # makes the bounds as likely as other values
            low = max(parameter.low - margin, parameter.low / 2 if parameter.log else -math.inf)
            self._low, self._high = map(math.log if parameter.log else float, (low, parameter.high + margin))

    def get_value(self, position: float) -> Any:
        if self.parameter.is_weighted:
            return self.parameter.compute_quantile(position)
        if not isinstance(self.parameter, Range):
            return self.values[min(int(position * len(self.values)), len(self.values) - 1)]
        value = self._low + position * (self._high - self._low)
        return self.parameter.get_nearest_value(math.exp(value) if self.parameter.log else value)

    def get_position(self, value: Any) -> float | None:
        """Return the position of `value`, which is outside [0, 1] if it is out of range, or None if it is invalid."""
        parameter = self.parameter
        if isinstance(parameter, Range):
            if not is_number(value) or (parameter.log and value <= 0):
                return None
            if parameter.is_weighted:
                return parameter.compute_cdf(value)
            return ((math.log(value) if parameter.log else value) - self._low) / (self._high - self._low or 1)
        if self.is_ordered and is_number(value):
            value = parameter.get_nearest_value(value)
        if (index := self._indices.get(to_canonical_json(value))) is None:
            return None
        return parameter.compute_cdf(value) if parameter.is_weighted else (index + 0.5) / len(self.values)

    def compute_distance(self, position: float, other: float | None) -> float:
        return abs(position - other) if self.is_ordered and other is not None else float(position != other)


class Axes:
    def __init__(self, space: Space) -> None:
        self.space = space
        self._variant_axes: dict[int, Axis] = {}
        for name, variants in space.variants.items():
            domains = [variant.get_domain() for variant in variants]
            for variant in variants:  # variants with equal domains share an axis, and so their observations
                first = variants[index := domains.index(variant.get_domain())]
                self._variant_axes[id(variant)] = self._variant_axes.get(id(first)) or Axis(
                    name, f"{name}/{index}", first
                )
        searched_names = space.get_searched_names()
        self.searched = [axis for axis in dict.fromkeys(self._variant_axes.values()) if axis.name in searched_names]

    def get_axis(self, variant: Parameter) -> Axis:
        return self._variant_axes[id(variant)]

    def get_positions(self, params: Params) -> dict[Axis, float]:
        """Return the position on each active axis. A missing parameter has its default value."""
        positions = {}
        for name in self.space.variants:
            variant = self.space.get_active_variant(name, params)
            if (
                variant
                and (position := self.get_axis(variant).get_position(params.get(name, variant.default))) is not None
            ):
                positions[self.get_axis(variant)] = position
        return positions

    def make_points(self, positions: Sequence[dict[Axis, float]]) -> Points:
        """On an inactive axis, a point is at 0.5 or, if the axis is unordered, in a separate category."""
        rows = [[each.get(axis, 0.5 if axis.is_ordered else -1) for axis in self.searched] for each in positions]
        is_ordered = np.array([axis.is_ordered for axis in self.searched], bool)
        return Points(np.array(rows, float).reshape(len(positions), len(is_ordered)), is_ordered)
