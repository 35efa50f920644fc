"""Click options, generated from the option table."""

from collections.abc import Callable
from typing import Any

import click

from sweeps.config.options import OPTION_SPECS, IntegerRange, Options, ValueType, format_flag, get_option_names


def _parse_pins(context: click.Context, parameter: click.Parameter, assignments: tuple[str, ...]) -> dict[str, str]:
    pins: dict[str, str] = {}
    for assignment in assignments:
        name, separator, value = (part.strip() for part in assignment.partition("="))
        if not (name and separator):
            raise click.BadParameter(f"'{assignment}' is not NAME=VALUE, as in --set lr=1e-3.")
        if pins.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} is set to both {pins[name]} and {value}. Keep one.")
    return pins


def _get_click_settings(value_type: ValueType, default: Any) -> dict[str, Any]:
    match value_type:
        case IntegerRange():
            return {"type": int, "metavar": "N", "default": default}
        case tuple(choices):
            return {"type": click.Choice(choices, case_sensitive=False)}
        case "flag":
            return {"is_flag": True, "default": default}
        case "paths" | "strings" | "requirements":
            return {"multiple": True}
        case "pins":
            return {"multiple": True, "callback": _parse_pins}
    return {}


def add_options(command: str) -> Callable[[Any], Any]:
    """Return a decorator that adds every option of `command` to a click command."""

    def decorate_command(function: Any) -> Any:
        defaults = Options()
        for name in reversed(get_option_names(command)):
            spec = OPTION_SPECS[name]
            settings: dict[str, Any] = {"metavar": spec.metavar, "help": spec.command_help.get(command, spec.help)}
            settings |= _get_click_settings(spec.value_type, getattr(defaults, name))
            function = click.option(spec.flag or format_flag(name), name, **settings)(function)
        return function

    return decorate_command
