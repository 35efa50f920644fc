"""Decides how `sweep confirm` gives each run a new seed."""

import re
from collections.abc import Iterable

from sweeps.errors import InputError
from sweeps.programs.definition import ProgramDefinition
from sweeps.programs.script_analysis import find_argument_names, find_fixed_seed, parse_sources
from sweeps.space.macros import SEED_MACRO, has_seed_macro
from sweeps.space.parameters import Choice
from sweeps.space.space import Params, Space
from sweeps.tasks.loader import FoundTask
from sweeps.tasks.task import Task


def is_seed_parameter(name: str) -> bool:
    """Return whether `name` suggests the seed of training. One such as `data.seed` must remain fixed."""
    is_seed = re.fullmatch(r"(.*\.)?((random|manual|rng)[_-]?)?seed(_everything)?", name.lower())
    return bool(is_seed) and not re.search("data|split|fold", name.lower())


def find_seed_params(trial_params: Iterable[Params], task_space: Space) -> Params:
    """Return the values that pass a new seed. `task_space` may have gained such a parameter since the trials ran."""
    return {
        name: SEED_MACRO
        for params in trial_params
        for name, value in params.items()
        if is_seed_parameter(name) and (value is None or type(value) is int)
    } | {
        name: variant.values[0]
        for name, (variant, *_) in task_space.variants.items()
        if isinstance(variant, Choice) and not variant.when and len(variant.values) == 1
        if has_seed_macro(variant.values)
    }


def check_seed_has_effect(found: FoundTask, params: Params) -> None:
    """Raise InputError if the task replaces the trial's seed with its own, and `params` cannot pass it another."""
    task = found.task
    if has_seed_macro(params):
        return
    if isinstance(task, ProgramDefinition) and not has_seed_macro(task.command):
        seeding_call = find_fixed_seed(modules := task.parse_scripts(found.root))
        name = min(filter(is_seed_parameter, find_argument_names(modules)), key=len, default=None)
        remedy = (
            f"{'Add' if name else 'Make it read its seed from --seed, and add'} "
            f'`{name or "seed"}: {{value: "{SEED_MACRO}"}}` to the sweep file\'s `parameters`, '
            f"or put {SEED_MACRO} in its `command`"
        )
    elif type(task) is Task:
        modules = parse_sources(source for name, source in found.sources.items() if name.endswith(".py"))
        seeding_call = find_fixed_seed(modules, task.name)
        remedy = "Remove that call, since each trial is already seeded, or pass it trial.context.seed"
    else:
        return
    if seeding_call:
        raise InputError(
            f"'{found.name}' sets its own seed, with {seeding_call:.80}, so new seeds would repeat the same results. "
            f"Nothing was trained. {remedy}. Then run this command again."
        )
