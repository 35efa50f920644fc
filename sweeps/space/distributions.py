"""Conversion of W&B's distribution specifications to parameters."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from sweeps.errors import InputError, suggest_name
from sweeps.space.parameters import Choice, Float, Int, Parameter, Range
from sweeps.space.values import is_number, parse_literal

_CONTINUOUS_KEYS = {
    **dict.fromkeys(
        ["uniform", "log_uniform", "log_uniform_values", "inv_log_uniform", "inv_log_uniform_values"], ("min", "max")
    ),
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_KEYS_BY_DISTRIBUTION: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": ("min", "max"),
    **_CONTINUOUS_KEYS,
    **{f"q_{name}": (*keys, "q") for name, keys in _CONTINUOUS_KEYS.items()},
}
ARGUMENT_KEYS = tuple(dict.fromkeys(key for keys in _KEYS_BY_DISTRIBUTION.values() for key in keys))
_DEFAULTS = {"mu": 0, "sigma": 1, "a": 1, "b": 1, "q": 1}
NORMAL_TRUNCATION_SIGMAS = 5  # excludes one sample in two million
MAX_EXPONENT = 600


def parse_keyword(value: Any, keywords: Collection[str]) -> Any:
    """Return `value` in lower case, or raise InputError if that is not among `keywords`."""
    keyword = str(value).lower()
    if keyword not in keywords:
        raise InputError(f"'{value}' is not supported. {suggest_name(keyword, keywords)}")
    return keyword


def read_number(entry: Mapping[str, Any], key: str) -> Any:
    """Return `entry[key]`, or W&B's default for `key`, as a finite number."""
    if key not in entry and key not in _DEFAULTS:
        raise InputError(f"`{key}` is missing. Give `value`, `values`, or `min` and `max`.")
    number = parse_literal(entry.get(key, _DEFAULTS.get(key)))
    if not is_number(number) or not abs(number) < 1e300:
        raise InputError(f"`{key}` must be a number, but got {entry[key]!r:.60}.")
    return number


def read_parameter(entry: Mapping[str, Any]) -> Parameter:
    """Convert one entry of a sweep file's `parameters`."""
    distribution = parse_keyword(entry.get("distribution") or _infer_distribution(entry), _KEYS_BY_DISTRIBUTION)
    for key in ARGUMENT_KEYS:
        if key in entry and key not in _KEYS_BY_DISTRIBUTION[distribution]:
            owner = next(name for name, keys in _KEYS_BY_DISTRIBUTION.items() if key in keys)
            raise InputError(f"has both {distribution} and `{key}`, which belongs to {owner}; keep one.")
    if "value" in entry:
        return Choice([entry["value"]])
    if not distribution.startswith(("constant", "categorical")):
        return _read_range(entry, distribution)
    if not isinstance(entry.get("values"), list):
        raise InputError("give `value`, or `values` as a list such as [1, 2].")
    weights = entry.get("probabilities")
    if isinstance(weights, list):
        weights = list(map(parse_literal, weights))
    return Choice(entry["values"], probabilities=weights)


def _infer_distribution(entry: Mapping[str, Any]) -> str:
    if "value" in entry or "values" in entry:
        return "constant" if "value" in entry else "categorical"
    return "int_uniform" if isinstance(read_number(entry, "min") + read_number(entry, "max"), int) else "uniform"


def _read_range(entry: Mapping[str, Any], distribution: str) -> Range:
    family = distribution.removeprefix("q_")
    first, second = (read_number(entry, key) for key in _KEYS_BY_DISTRIBUTION[family])
    low, high, prior = first, second, None
    if family == "beta":
        if min(first, second) <= 0:
            raise InputError(f"`a` and `b` must be above zero, but got {first:g} and {second:g}.")
        low, high, prior = 0, 1, [family, first, second]
    elif family.endswith("normal"):
        if second < 0:
            raise InputError(f"`sigma` cannot be negative, but got {second:g}.")
        low, high = first - NORMAL_TRUNCATION_SIGMAS * second, first + NORMAL_TRUNCATION_SIGMAS * second
        prior = [family, first, second] if second else None
    elif family == "inv_log_uniform":
        low, high = -second, -first
    log = "log" in family
    if log and not family.endswith("_values"):
        if max(abs(low), abs(high)) > MAX_EXPONENT:
            raise InputError(f"{distribution} takes exponents of e. For values, use log_uniform_values.")
        low, high = math.exp(low), math.exp(high)
    if family == distribution:
        return (Int if family == "int_uniform" else Float)(low, high, log=log, prior=prior)
    step = read_number(entry, "q")
    Float(low, high, log=log, step=step)  # validates the bounds before they are rounded
    if prior and log:  # the upper tail of a log-normal has more steps than a float can count
        high = min(high, step * 1e14)
    if not abs(high / step) + abs(low / step) < 1e15:
        raise InputError(f"q ({step:g}) is too small for these bounds; leave it out.")
    multiples = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    if multiples[0] > multiples[1] or "min" not in entry:  # W&B rounds each sample, even to a value out of bounds
        multiples = round(low / step), round(high / step)
    low, high = (float(f"{multiple * step:.15g}") for multiple in multiples)
    return (Int if isinstance(step, int) else Float)(low, high, log=log and low > 0, step=step, prior=prior)
