"""Validation of option values against the option table.

This uses pydantic's validator directly, because importing `pydantic.TypeAdapter` takes five times as long.
"""

import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from sweeps.config.options import (
    OPTION_SPECS,
    IntegerRange,
    Options,
    ValueType,
    expand_path,
    format_flag,
    get_option_names,
)
from sweeps.errors import InputError, suggest_name
from sweeps.space.objective import Requirement

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_DURATION_TERM = r"(\d+(?:\.\d+)?|\.\d+) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?) ?"


def _parse_duration(duration: Any) -> Any:
    """Convert `90s`, `1h30m`, `1.5 hours` or `1:30:00` to seconds. Return any other value unchanged."""
    text = str(duration).strip().lower()
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if not re.fullmatch(f"(?:{_DURATION_TERM})+", text):
        return duration
    return sum(float(amount) * _SECONDS_PER_UNIT[unit[0]] for amount, unit in re.findall(_DURATION_TERM, text))


def _convert_numpy_integer(value: Any) -> Any:
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def _wrap_single_item(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _build_schema(value_type: ValueType) -> tuple[Any, str]:
    """Return the validation schema of `value_type`, and its description for error messages."""
    from pydantic_core import core_schema as schema

    before, after = schema.no_info_before_validator_function, schema.no_info_after_validator_function
    path = after(expand_path, schema.is_instance_schema((str, os.PathLike)))
    match value_type:
        case IntegerRange(low, high):
            integer = schema.int_schema(ge=low, le=high, strict=True)
            return before(_convert_numpy_integer, integer), f"an integer from {low} to {high:,}"
        case tuple(choices):
            return schema.literal_schema(list(choices)), f"one of {', '.join(choices)}"
        case "duration":
            seconds = schema.float_schema(gt=0, allow_inf_nan=False)
            return before(_parse_duration, seconds), "a duration such as 90s, 30m or 1h30m"
        case "path":
            return path, "a path"
        case "paths":
            items = schema.list_schema(
                schema.union_schema([schema.str_schema(pattern="://"), path], mode="left_to_right")
            )
            return before(_wrap_single_item, after(tuple, items)), "a path or a list of paths"
        case "strings":
            items = schema.list_schema(schema.is_instance_schema(str))
            return before(_wrap_single_item, after(tuple, items)), "a string or a list of strings"
        case "requirements":
            items = schema.list_schema(after(lambda item: Requirement.from_string(str(item)), schema.any_schema()))
            return before(_wrap_single_item, after(tuple, items)), "a string or a list of strings"
        case "pins":
            return schema.dict_schema(schema.str_schema()), "a dictionary from parameter names to values"
        case "flag":
            return schema.bool_schema(), "True or False"
        case _:  # str_schema would reject the surrogates that stand for undecodable bytes in a command line
            return after(str, schema.is_instance_schema((str, int, os.PathLike))), "a string"


def validate_value(value: Any, value_type: ValueType, label: str) -> Any:
    """Return `value` converted to `value_type`, or raise an InputError whose message starts with `label`."""
    from pydantic_core import SchemaValidator, ValidationError

    schema, description = _build_schema(value_type)
    try:
        return SchemaValidator(schema).validate_python(value)
    except ValidationError:
        hint = f" {suggest_name(str(value), value_type)}" if isinstance(value_type, tuple) else ""
        raise InputError(f"{label} must be {description}, but got {value!r}.{hint}") from None


def validate_option(name: str, value: Any, label: str | None = None) -> Any:
    """Validate a value of the option `name`. Pass `label` if it comes from a task or a sweep file."""
    if name == "sampler" and not isinstance(value, str):
        from optuna.samplers import BaseSampler

        if isinstance(value, BaseSampler):
            return value
    return validate_value(value, OPTION_SPECS[name].value_type, label or format_flag(name))


def validate_epoch_count(value: Any, label: str) -> int:
    """Validate a number of epochs to train. Unlike `--epochs`, it cannot be 0."""
    return int(validate_option("min_epochs", value, label))


def validate_options(values: Mapping[str, Any], command: str = "run") -> Options:
    """Validate the keyword arguments of `command`. A value of None is the same as omitting the option."""
    names = get_option_names(command)
    for name in values:
        if name not in OPTION_SPECS:
            raise InputError(f"Unknown option '{name}'. {suggest_name(name, names)}")
        if name not in names:
            commands = ", ".join(OPTION_SPECS[name].commands)
            message = f"'{name}' is not an option of {command}. It is an option of {commands}."
            raise InputError(message.replace("debug_trial", "debug --trial"))
    return Options(**{name: validate_option(name, value) for name, value in values.items() if value is not None})
