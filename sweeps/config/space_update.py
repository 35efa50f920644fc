"""Updating the space of a resumed sweep, after its task was edited or with `--space`."""

from pathlib import Path
from typing import Any

from sweeps import console
from sweeps.config.builders import encode_ranges
from sweeps.config.constraint_checks import check_constraints, get_task_constraints
from sweeps.config.schedule import check_epoch_limit
from sweeps.config.space_overrides import apply_sweep_file, extract_epochs, get_grid_names
from sweeps.config.sweep_file import SweepFile, read_sweep_file
from sweeps.errors import InputError
from sweeps.protocol.messages import get_package_version
from sweeps.space.parameters import Parameter
from sweeps.space.space import Space, describe_conditions
from sweeps.storage.codec import decode_space, encode_space
from sweeps.storage.config import SweepConfig
from sweeps.tasks.loader import is_builtin_task
from sweeps.tasks.task import Task


def compute_space_changes(config: SweepConfig, task: Task, path: Path | None) -> dict[str, Any]:
    """Return the fields of `config` that change, given the current `task` and the `--space` file at `path`."""
    if [task.objective.metric, task.objective.goal] != config.task_objective:
        metric, goal = config.task_objective
        raise InputError(
            f"The task's metric has changed: it was '{goal} {metric}' and is now "
            f"'{task.objective.goal} {task.objective.metric}'. "
            "Undo the change to resume, or start a new sweep that learns from this one with --from."
        )
    old_space = space = decode_space(config.space)
    changes: dict[str, Any] = {}
    # A release may retune the built-in tasks. Their older sweeps keep the recorded space.
    if config.versions["labsweep"] == get_package_version() or not is_builtin_task(config.entry_point):
        task_space = task.build_space(config.profile)
        space = _apply_task_edits(space, config.task_space, task_space)
        changes["task_space"] = encode_ranges(task_space)
    sweep_file = read_sweep_file(path) if path else SweepFile()
    if path:
        if (sweep_file.metric or config.metric, sweep_file.goal or config.goal) != (config.metric, config.goal):
            raise InputError(
                f"{path.name} has another metric than the sweep, which is to {config.goal} {config.metric}."
            )
        if not sweep_file.parameters and not sweep_file.constraints:
            raise InputError(f"{path.name} has no `parameters`. List the ranges to change.")
        space = _apply_new_ranges(space, sweep_file, task, config)
        if config.fixed_names is not None:
            changes["fixed_names"] = list(dict.fromkeys([*config.fixed_names, *sweep_file.parameters]))
    if config.grid:  # it covers all parameters of a program, but of a Python task only those that a file lists
        added_names = space.variants.keys() - old_space.variants.keys() if task.accepts_new_parameters() else ()
        names = {*config.grid, *sweep_file.parameters, *added_names}
        parameters = {name: variants[0] for name, variants in space.variants.items() if name in names}
        changes["grid"] = get_grid_names(SweepFile(path=path or Path(config.task), parameters=parameters), space)
    if config.unit == "epoch":
        check_epoch_limit(config.epochs, space, config.task)
    for name in old_space.variants | space.variants:
        before, after = _describe_variants(old_space, name), _describe_variants(space, name)
        if before != after:
            console.log_info(f"{name} was {before}, and is now {after}.")
    changes["space"] = encode_space(space)
    changes["task_constraints"] = get_task_constraints(task)
    kept = [expression for expression in config.constraints if expression not in config.task_constraints]
    constraints = [*changes["task_constraints"], *kept, *sweep_file.constraints]
    changes["constraints"] = list(dict.fromkeys(constraints))
    if (changes["space"], changes["constraints"]) != (config.space, config.constraints):
        check_constraints(changes["constraints"], space, changes.get("task_space", config.task_space))
    return {name: value for name, value in changes.items() if value != getattr(config, name)}


def _apply_task_edits(space: Space, old_ranges: dict[str, Any], task_space: Space) -> Space:
    """Apply the task's changes since `old_ranges`, except to ranges that `--set` or `--space` has overridden."""
    new_ranges, sweep_ranges = encode_ranges(task_space), encode_ranges(space)
    variants = dict(space.variants)
    for name in old_ranges | new_ranges:
        if name not in new_ranges:
            variants.pop(name, None)
        elif old_ranges.get(name) == new_ranges[name]:
            continue
        elif name not in old_ranges or all(variant in old_ranges[name] for variant in sweep_ranges.get(name, [])):
            variants[name] = task_space.variants[name]
        else:
            console.log_info(
                f"The task's range for {name} has changed, but this sweep has its own. --space changes that."
            )
    return Space(variants).drop_unreachable()


def _apply_new_ranges(space: Space, sweep_file: SweepFile, task: Task, config: SweepConfig) -> Space:
    task_space = task.add_optional_parameters(sweep_file.parameters).build_space(config.profile)
    sweep_file = extract_epochs(sweep_file, Space(task_space.variants | space.variants))
    if sweep_file.options.get("epochs", config.epochs) != config.epochs and config.unit == "epoch":
        raise InputError(
            f"{sweep_file.path}: a sweep's epochs cannot change. `sweep retrain --epochs` trains a trial longer."
        )
    overrides = sweep_file.parameters
    full_space = Space((overrides if task.accepts_new_parameters() else {}) | task_space.variants | space.variants)
    # The file may widen a pinned parent. That restores the parent's range and the parameters that depend on it.
    task_variants = [variant for variants in task_space.variants.values() for variant in variants]
    parents = overrides.keys() & {parent for variant in task_variants for parent in variant.conditions}
    base = {name: variants for name, variants in full_space.variants.items() if name in overrides or parents}
    base |= {name: _restore_unreachable_variants(space, task_space, name) for name in space.variants}
    base |= {name: task_space.variants[name] for name in parents}
    updated_space, messages = apply_sweep_file(sweep_file, Space(base), full_space)
    for message in sweep_file.notes + messages:
        console.log_info(message)
    # Unlike in a new sweep, the old range remains in effect where the `when` of the new one does not hold.
    variants = dict(updated_space.variants)
    for name in (name for name, override in overrides.items() if override.when and name in space.variants):
        conditions = [variant.conditions for variant in variants.get(name, [])]
        variants[name] = variants.get(name, []) + [old for old in base[name] if old.conditions not in conditions]
    return Space(variants).drop_unreachable()


def _restore_unreachable_variants(space: Space, task_space: Space, name: str) -> list[Parameter]:
    """Return the sweep's variants of `name`, followed by the task's variants that are unreachable in `space`."""
    conditions = [variant.conditions for variant in space.variants[name]]
    return space.variants[name] + [
        variant
        for variant in task_space.variants.get(name, [])
        if variant.conditions not in conditions and not space.can_activate(variant)
    ]


def _describe_variants(space: Space, name: str) -> str:
    descriptions = (
        f"{variant} when {describe_conditions([variant])}" if variant.when else str(variant)
        for variant in space.variants.get(name, [])
    )
    return "; ".join(descriptions) or "absent"
