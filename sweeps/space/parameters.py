"""The parameter types of a search space."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

from sweeps.errors import InputError, suggest_name
from sweeps.space.macros import INTEGER_MACROS
from sweeps.space.values import (
    is_number,
    is_same_value,
    make_lookup_key,
    normalize_value,
    parse_literal,
    to_canonical_json,
)


@dataclass(frozen=True)
class Parameter:
    """Base class of the parameter types.

    Args:
        when: The values of other parameters under which this one is active, as in `{"optimizer": "sgd"}`.
        default: The value in the baseline configuration.
    """

    _: KW_ONLY
    when: Mapping[str, Any] | None = None
    default: Any = None

    @functools.cached_property
    def conditions(self) -> dict[str, list[Any]]:
        """`when`, with a list of values for each parent. The result is cached, so callers must not mutate it."""
        when = normalize_value(dict(self.when or {}))
        return {parent: values if isinstance(values, list) else [values] for parent, values in when.items()}

    @property
    def is_weighted(self) -> bool:
        """Whether the distribution is non-uniform. `compute_quantile` and `compute_cdf` require this."""
        raise NotImplementedError

    def is_active(self, params: Mapping[str, Any]) -> bool:
        """Return whether `params` satisfies `when`."""
        return not self.when or all(
            parent in params and any(is_same_value(params[parent], value) for value in values)
            for parent, values in self.conditions.items()
        )

    def get_domain(self) -> dict[str, Any]:
        """Return the type and the fields other than `when` and `default`, for comparison."""
        names = (field.name for field in fields(self) if field.name not in ("when", "default"))
        return {"type": type(self).__name__} | {name: getattr(self, name) for name in names}

    def compute_quantile(self, probability: float) -> Any:
        raise NotImplementedError

    def compute_cdf(self, value: Any) -> float:
        raise NotImplementedError

    def get_values(self) -> Iterable[Any] | None:
        """Return every value, or None for a continuous range."""
        raise NotImplementedError

    def get_nearest_value(self, value: Any) -> Any:
        """Return the allowed value closest to `value`. For None, return the midpoint or the first choice."""
        raise NotImplementedError

    def coerce_value(self, value: Any) -> Any:
        """Convert a user's value to this parameter's type. A number may lie outside the searched range."""
        raise NotImplementedError


@dataclass(frozen=True)
class Range(Parameter):
    """Base class of `Float` and `Int`."""

    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    prior: Sequence[Any] | None = None  # ["normal", mu, sigma], ["log_normal", mu, sigma] or ["beta", a, b]
    is_integer: ClassVar[bool]

    def __post_init__(self) -> None:
        for name in ("low", "high") if self.step is None else ("low", "high", "step"):
            object.__setattr__(self, name, self._cast_number(getattr(self, name)))
        if self.low > self.high:
            raise InputError(f"The bounds {self.low:g} and {self.high:g} are reversed; put the lower first.")
        if self.log and self.low <= 0:
            raise InputError(f"The lower bound of a log range must be above zero, but got {self.low:g}.")
        if self.step is not None and self.step <= 0:
            raise InputError(f"The step must be above zero, but got {self.step:g}.")
        if not math.isfinite((self.high - self.low) / (self.step or 1)):
            raise InputError(f"The range {self} is too wide to sample from; narrow it.")

    def _cast_number(self, value: Any) -> Any:
        if not is_number(value) or not abs(value) < 1e308 or (self.is_integer and value != int(value)):
            raise InputError(f"Expected {'an integer' if self.is_integer else 'a finite number'}, but got {value!r}.")
        return int(value) if self.is_integer else float(value)

    def _get_value_at(self, step_index: int) -> Any:
        value = self.low + step_index * (self.step or 1)
        return value if self.is_integer else float(f"{value:.12g}")  # 0.3, not 0.30000000000000004

    @property
    def _step_count(self) -> int:
        return math.floor((self.high - self.low) / (self.step or 1) + 1e-9)

    @property
    def is_weighted(self) -> bool:
        return self.prior is not None

    def compute_quantile(self, probability: float) -> Any:
        return self.get_nearest_value(float(_make_distribution(*self.prior or ()).ppf(probability)))

    def compute_cdf(self, value: Any) -> float:
        return float(_make_distribution(*self.prior or ()).cdf(value))

    def get_values(self) -> Iterable[Any] | None:
        if self.step is None and not self.is_integer and self.low < self.high:
            return None
        return map(self._get_value_at, range(self._step_count + 1))

    def get_nearest_value(self, value: Any) -> Any:
        if not is_number(value):
            if self.prior:
                return self.compute_quantile(0.5)
            value = math.sqrt(self.low) * math.sqrt(self.high) if self.log else self.low / 2 + self.high / 2
        value = min(max(value, self.low), self.high)
        if self.get_values() is None:
            return float(value)
        return self._get_value_at(min(round((value - self.low) / (self.step or 1)), self._step_count))

    def coerce_value(self, value: Any) -> Any:
        if value in INTEGER_MACROS:
            return value
        number = self._cast_number(parse_literal(value))
        if number < 0 and self.log:
            raise InputError(
                f"Expected a number that is not negative, as the range is logarithmic, but got {number:g}."
            )
        return number

    def __str__(self) -> str:
        parts = ["{}({:g}, {:g})".format(*self.prior) if self.prior else f"{self.low:g} to {self.high:g}"]
        if self.is_integer:
            parts.append("integer")
        if self.log:
            parts.append("log")
        if self.step:
            parts.append(f"step {self.step:g}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Float(Range):
    """A floating-point parameter. `Parameter` describes `when` and `default`.

    Args:
        low, high: The bounds, both inclusive.
        log: Sample uniformly in the logarithm.
        step: Restrict the values to `low + k * step`.
    """

    is_integer = False


@dataclass(frozen=True)
class Int(Range):
    """An integer parameter, with the same arguments as `Float`."""

    is_integer = True


@dataclass(frozen=True)
class Choice(Parameter):
    """A categorical parameter. `Parameter` describes `when` and `default`.

    Args:
        values: The choices, as JSON values. Duplicates are merged.
        probabilities: The relative weight of each value. By default all are equal.
    """

    values: Sequence[Any]
    _: KW_ONLY
    probabilities: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.values, str) or not isinstance(self.values, Iterable):
            raise InputError(f"A Choice takes a list of values, but got {self.values!r}.")
        # The iteration order of a set differs between processes, and resume compares spaces.
        values = sorted(self.values, key=repr) if isinstance(self.values, set) else list(self.values)
        if not values:
            raise InputError("A choice needs at least one value.")
        weights = [1.0] * len(values) if self.probabilities is None else self.probabilities
        if not (
            isinstance(weights, list | tuple)
            and len(weights) == len(values)
            and all(is_number(weight) and 0 <= weight < 1e300 for weight in weights)
            and sum(weights)
        ):
            raise InputError(
                f"`probabilities` must be {len(values)} numbers from 0 to 1, one for each value, "
                f"but got {weights!r:.60}."
            )
        merged: dict[str, tuple[Any, float]] = {}
        for value, weight in zip(normalize_value(values), weights, strict=True):
            if weight:
                key = to_canonical_json(value)
                merged[key] = value, weight + merged.get(key, (None, 0))[1]
        object.__setattr__(self, "values", [value for value, _ in merged.values()])
        if self.probabilities is not None:
            object.__setattr__(self, "probabilities", [weight for _, weight in merged.values()])

    @property
    def is_weighted(self) -> bool:
        return self.probabilities is not None

    @functools.cached_property
    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    @functools.cached_property
    def _cdf_edges(self) -> list[float]:
        """`values[i]` covers the cumulative probabilities from edge `i` to edge `i + 1`."""
        totals = list(itertools.accumulate(self.probabilities or (), initial=0.0))
        return [total / totals[-1] for total in totals]

    @functools.cached_property
    def _indices(self) -> dict[Any, int]:
        """The first index of each value, by `make_lookup_key`."""
        return {make_lookup_key(value): index for index, value in reversed(list(enumerate(self.values)))}

    @functools.cached_property
    def _number_range(self) -> Range | None:
        numbers = list(filter(is_number, self.values))
        return _make_spanning_range(numbers) if numbers else None

    def compute_quantile(self, probability: float) -> Any:
        return self.values[bisect.bisect(self._cdf_edges, probability, 1, len(self.values)) - 1]

    def compute_cdf(self, value: Any) -> float:
        index = self._indices[make_lookup_key(value)]
        return sum(self._cdf_edges[index : index + 2]) / 2

    def get_values(self) -> Iterable[Any]:
        return self.values

    def get_nearest_value(self, value: Any) -> Any:
        index = self._indices.get(make_lookup_key(normalize_value(value)))
        if index is None and self.is_numeric and is_number(value):
            return min(self.values, key=lambda choice: abs(choice - value))
        return self.values[index or 0]

    def coerce_value(self, value: Any) -> Any:
        parsed = parse_literal(value)
        for candidate in (normalize_value(value), parsed):
            if (index := self._indices.get(make_lookup_key(candidate))) is not None:
                return self.values[index]
        if isinstance(value, bool):  # YAML parses an unquoted `no` or `off` as False
            for choice in self.values:
                if parse_literal(choice) is value:
                    return choice
        if value in INTEGER_MACROS or (is_number(parsed) and any(macro in self.values for macro in INTEGER_MACROS)):
            return parsed
        if (self.is_numeric or is_number(parsed)) and self._number_range:
            return self._number_range.coerce_value(parsed)
        if isinstance(parsed, bool | list) and isinstance(self.values[0], type(parsed)):
            return parsed
        raise InputError(f"'{value}' is not one of its values. {suggest_name(str(value), map(str, self.values))}")

    def __str__(self) -> str:
        return " | ".join(map(str, self.values))


@dataclass(frozen=True)
class Constant(Choice):
    """A value that is not searched. `--set` may replace it with any value of the same type."""

    def coerce_value(self, value: Any) -> Any:
        if isinstance(self.values[0], str) and self.values[0] not in INTEGER_MACROS:
            return str(value)
        return normalize_value(parse_literal(value)) if self.values[0] is None else super().coerce_value(value)


@functools.cache
def _make_distribution(family: str, first: float, second: float) -> Any:
    from scipy import stats  # slow to import, and seldom needed

    if family == "log_normal":
        return stats.lognorm(second, scale=math.exp(first))
    return (stats.beta if family == "beta" else stats.norm)(first, second)


def _make_spanning_range(numbers: Sequence[float], log: bool = False) -> Range:
    range_type = Int if all(isinstance(number, int) for number in numbers) else Float
    return range_type(min(numbers), max(numbers), log=log and min(numbers) > 0)


def merge_variants(variants: Sequence[Parameter]) -> Choice | Range:
    """Return one parameter that spans all `variants`, for tools that do not support conditions."""
    values = [value for variant in variants if isinstance(variant, Choice) for value in variant.values]
    ranges = [variant for variant in variants if isinstance(variant, Range)]
    if not ranges:
        return Choice(values)
    bounds = [bound for variant in ranges for bound in (variant.low, variant.high)]
    return _make_spanning_range([*filter(is_number, values), *bounds], log=all(variant.log for variant in ranges))
