"""Parsing, normalization and comparison of parameter values, which are JSON values."""

import contextlib
import json
import numbers
from typing import Any

from sweeps.errors import InputError

_LITERALS = {
    "true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None,
}  # fmt: skip


def is_number(value: Any) -> bool:
    """Return whether `value` is a real number other than a boolean."""
    return isinstance(value, (int, float, numbers.Real)) and not isinstance(value, bool)


def is_same_value(first: Any, second: Any) -> bool:
    """Compare like `==`, except that True and False differ from 1 and 0."""
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def make_lookup_key(value: Any) -> Any:
    """Return a hashable key for a JSON value. Two keys are equal where `is_same_value` holds."""

    def freeze_value(inner: Any) -> Any:
        if isinstance(inner, dict):
            return frozenset((key, freeze_value(item)) for key, item in inner.items())
        return tuple(map(freeze_value, inner)) if isinstance(inner, list) else inner

    return isinstance(value, bool), freeze_value(value)


def to_canonical_json(value: Any) -> str:
    """Serialize `value` with sorted keys, so that equal configurations give equal strings."""
    return repr(value) if type(value) in (int, float) else json.dumps(value, sort_keys=True)  # repr is much faster


def normalize_value(value: Any) -> Any:
    """Round-trip `value` through JSON, so that a trial gets the same value before and after a resume."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            "A parameter's value must be a string, a finite number, a boolean, None or a list of these, "
            f"but got {value!r}. Use names, and look the objects up in your task."
        ) from None


def to_json_value(value: Any) -> Any:
    """Like `normalize_value`, but a part that JSON cannot represent becomes text."""
    try:
        text = json.dumps(value, default=lambda part: part.tolist() if hasattr(part, "tolist") else repr(part))
    except (TypeError, ValueError):  # a key that is not a string, or a cycle
        return repr(value)
    return json.loads(text, parse_constant=str)


def parse_literal(value: Any) -> Any:
    """Parse a string as a boolean, None, a number or JSON if it is one. Normalize a value of any other type."""
    if not isinstance(value, str):
        return normalize_value(value)
    if value.lower() in _LITERALS:
        return _LITERALS[value.lower()]
    for parser in (int, float, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return parser(value)
    return value
