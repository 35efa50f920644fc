"""Macros that stand for a value of the trial, in a parameter's value or in a program's command."""

from collections.abc import Mapping
from typing import Any

SEED_MACRO, REPEAT_MACRO = INTEGER_MACROS = "${seed}", "${repeat}"


def expand_macros(value: Any, macros: Mapping[str, Any]) -> Any:
    """Replace the keys of `macros` in a JSON value. A string that equals a macro takes the type of its value."""
    if isinstance(value, dict):
        return {key: expand_macros(item, macros) for key, item in value.items()}
    if isinstance(value, list):
        return [expand_macros(item, macros) for item in value]
    if isinstance(value, str):
        if value in macros:
            return macros[value]
        for macro, replacement in macros.items():
            value = value.replace(macro, str(replacement))
    return value


def has_seed_macro(value: Any) -> bool:
    return SEED_MACRO in str(value)
