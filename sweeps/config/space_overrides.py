"""Overriding a task's ranges with those of a sweep file."""

import itertools
from dataclasses import fields, replace
from typing import Any

from sweeps.config.sweep_file import SweepFile, add_error_location
from sweeps.config.validation import validate_epoch_count
from sweeps.errors import InputError
from sweeps.space.parameters import Choice, Constant, Int, Parameter, Range
from sweeps.space.space import Space
from sweeps.space.values import parse_literal, to_canonical_json


def extract_epochs(sweep_file: SweepFile, space: Space) -> SweepFile:
    """Turn the constant parameter `epochs`, common in W&B files, into the option, unless `space` has that name."""
    if "epochs" not in sweep_file.parameters or "epochs" in space.variants:
        return sweep_file
    parameters = dict(sweep_file.parameters)
    parameter = parameters.pop("epochs")
    with add_error_location(f"{sweep_file.path}: parameters.epochs"):
        if not isinstance(parameter, Choice) or len(parameter.values) > 1:
            raise InputError("early stopping decides each trial's epochs. Give the maximum, as `value: N`.")
        epochs = validate_epoch_count(parse_literal(parameter.values[0]), "the value")
    return replace(sweep_file, parameters=parameters, options=sweep_file.options | {"epochs": epochs})


def apply_sweep_file(sweep_file: SweepFile, space: Space, full_space: Space) -> tuple[Space, list[str]]:
    """Replace ranges of `space` with the file's, under the conditions of both. Also return messages for the user.

    Args:
        space: The task's space after `--model` has narrowed it. Ranges for other models are skipped.
        full_space: The task's whole space, against which the file's names and conditions are checked.
    """
    unconditional = {
        name: [replace(variant, when=None) for variant in variants] for name, variants in full_space.variants.items()
    }
    for name in sweep_file.parameters.keys() & unconditional.keys():
        unconditional[name].append(replace(sweep_file.parameters[name], when=None))
    variants = dict(space.variants)
    messages = []
    for name in sorted(sweep_file.parameters, key=lambda name: name != "model"):
        with add_error_location(f"{sweep_file.path}: parameters.{name}"):
            full_space.get_variants(name)
            override = _restore_condition_strings(sweep_file.parameters[name], full_space)
            Space(unconditional | {name: override}).check_conditions(name)
            if name not in variants:
                continue
            overridden = [_override_variant(variant, override) for variant in variants[name]]
            if isinstance(override, Int) and any(_loses_fractions(variant, override) for variant in variants[name]):
                hint = f"For fractions, write `max: {override.high}.0`."
                messages.append(f"{sweep_file.path}: {name} takes integers only, as in W&B. {hint}")
            variants[name] = _drop_redundant_variants(overridden)
            if name == "model":
                variants = Space(variants).drop_unreachable().variants
    with add_error_location(sweep_file.path):
        return Space(variants).drop_unreachable(), messages


def _restore_condition_strings(parameter: Parameter, space: Space) -> Parameter:
    """Map booleans in `when` back to the parent's string choices, since YAML parses an unquoted `no` as False."""

    def restore_string(parent: str, value: Any) -> Any:
        if not isinstance(value, bool):
            return value
        variants = [variant for variant in space.variants.get(parent, []) if isinstance(variant, Choice)]
        choices = [choice for variant in variants for choice in variant.values]
        if any(choice is value for choice in choices):
            return value
        return next((choice for choice in choices if parse_literal(choice) is value), value)

    conditions = parameter.conditions.items()
    when = {parent: [restore_string(parent, value) for value in values] for parent, values in conditions}
    return replace(parameter, when=when)


def _override_variant(variant: Parameter, override: Parameter) -> Parameter:
    """Return `override` in the type of `variant`, under both conditions. The default of `override` comes first."""
    if isinstance(override, Choice):
        # The original spelling cannot be recovered: `yes` is now True, 1.10 is 1.1 and 010 is 8.
        non_strings = [value for value in override.values if not isinstance(value, str)]
        if non_strings and isinstance(variant, Constant) and isinstance(variant.coerce_value(non_strings[0]), str):
            value = to_canonical_json(non_strings[0])
            raise InputError(
                f"the task takes a string here, but YAML reads one value as {value:.60}. Put it in quotes."
            )
        override = replace(override, values=[variant.coerce_value(value) for value in override.values])
    elif isinstance(override, Range) and isinstance(_coerce_bounds(variant, override), int) and not override.is_integer:
        if not override.step or override.step % 1:
            raise InputError("the task takes integers here. Use int_uniform, or a q_ distribution.")
        override = Int(**{field.name: getattr(override, field.name) for field in fields(override)})
    conditions = dict(variant.conditions)
    for parent, values in override.conditions.items():
        conditions[parent] = [value for value in values if value in conditions.get(parent, values)]
    default = variant.default if override.default is None else variant.coerce_value(override.default)
    return replace(override, when=conditions, default=default)


def _coerce_bounds(variant: Parameter, override: Range) -> Any:
    """Check that `variant` accepts both bounds of `override`, and return the lower one in its type."""
    if override.prior:  # as in W&B, its tails may exceed what the task accepts, so only the median is checked
        return variant.coerce_value(abs(override.get_nearest_value(None)))
    low, _ = map(variant.coerce_value, (override.low, override.high))
    return low


def _loses_fractions(variant: Parameter, override: Int) -> bool:
    return not override.step and isinstance(_coerce_bounds(variant, override), float)


def _drop_redundant_variants(variants: list[Parameter]) -> list[Parameter]:
    """Drop each variant that is a special case of the next one, since its conditions would only enlarge a grid."""
    distinct = [
        variant
        for variant, successor in itertools.pairwise(variants)
        if (variant.get_domain(), variant.default) != (successor.get_domain(), successor.default)
        or not successor.conditions.items() <= variant.conditions.items()
    ]
    return distinct + variants[-1:]


def get_grid_names(sweep_file: SweepFile, space: Space) -> list[str]:
    """Return the file's parameters and their ancestors, or the whole space if the file lists no parameters."""
    names = space.select_parameters(sweep_file.parameters or space.variants).variants
    grid = [name for name in space.variants if name in names]
    for name in grid:
        if any(variant.get_values() is None for variant in space.variants[name]):
            raise InputError(f"{sweep_file.path}: a grid cannot cover '{name}', a continuous range. List its `values`.")
    return grid
