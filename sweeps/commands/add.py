"""`sweep add`: queues a configuration that the user specifies."""

import os
from collections.abc import Mapping
from typing import Any

from sweeps.config.constraint_checks import decode_constrained_space
from sweeps.config.schedule import is_epoch_parameter
from sweeps.errors import InputError
from sweeps.redaction import redact_output_and_errors
from sweeps.reporting.formatting import format_params
from sweeps.space.space import Params, Space, make_inactive_error
from sweeps.space.values import is_number
from sweeps.storage.codec import decode_space
from sweeps.storage.config import SweepConfig
from sweeps.storage.request_queue import write_request
from sweeps.storage.sweep_directory import SweepDirectory


@redact_output_and_errors()
def add(folder: str | os.PathLike[str], *, set: Mapping[str, Any]) -> Params:
    """Queue the best configuration so far with some values changed, and return it.

    It is trained in full: next, if the sweep is running, and otherwise when the sweep is resumed.

    Args:
        folder: The sweep directory.
        set: The new value of each parameter to change.
    """
    if not set:
        raise InputError("Name the configuration's values, as in --set lr=1e-3.")
    sweep = SweepDirectory(folder)
    config = sweep.config
    params = apply_param_changes(config, next((trial.unexpanded_params for trial in sweep.rank_trials()), {}), set)
    for name in filter(is_epoch_parameter, set if config.unit == "epoch" else ()):
        if is_number(params[name]) and params[name] > config.epochs:
            raise InputError(
                f"This sweep's trials end at epoch {config.epochs}. `sweep retrain --epochs` trains longer."
            )
    for constraint in decode_constrained_space(config).constraints:
        if not constraint.is_satisfied(params):
            values = format_params({name: value for name, value in params.items() if name in constraint.names})
            raise InputError(
                f"{values} violates the sweep's constraint {constraint.expression!r}. Set other values, or train it "
                "outside the sweep with `sweep retrain --set`."
            )
    write_request(sweep.path, params)
    return params


def apply_param_changes(config: SweepConfig, params: Params, changes: Mapping[str, Any]) -> Params:
    """Return `params` with `changes`. A parameter that becomes active, or changes its range, takes its default."""
    space = decode_space(config.space)
    try:
        pinned = space.pin_values(changes)
    except InputError:  # the sweep may have narrowed a choice of the task
        declared = decode_space(config.task_space).variants
        merged = {name: space.variants.get(name, []) + declared.get(name, []) for name in space.variants | declared}
        space = Space(merged | {name: declared[name] for name in changes if name in declared})
        pinned = space.pin_values(changes)
    result: Params = {}
    for name in pinned.variants:
        if variant := pinned.get_active_variant(name, result):
            has_same_range = space.get_active_variant(name, params) is space.get_active_variant(name, result)
            is_unchanged = name in params and name not in changes and has_same_range
            result[name] = params[name] if is_unchanged else variant.get_nearest_value(variant.default)
    if inactive := [name for name in changes if name not in result]:
        raise make_inactive_error(inactive[0], space.get_variants(inactive[0]))
    return result
