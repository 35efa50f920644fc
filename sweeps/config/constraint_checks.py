"""Reads a sweep's constraints, and refuses those that name no parameter or that no configuration satisfies."""

import itertools
import random
from collections.abc import Collection, Sequence

from sweeps.config.validation import validate_option
from sweeps.errors import InputError, suggest_name
from sweeps.space.space import Space
from sweeps.storage.codec import decode_space
from sweeps.storage.config import SweepConfig
from sweeps.tasks.task import Task

MIN_SAMPLE_COUNT = 200  # evaluated even if one is feasible, to find type errors
MAX_SAMPLE_COUNT = 10_000
MAX_ENUMERATED_COUNT = 100_000


def get_task_constraints(task: Task) -> list[str]:
    return list(validate_option("where", task.constraints, "The task's `where`"))


def decode_constrained_space(config: SweepConfig) -> Space:
    return decode_space(config.space).with_constraints(config.constraints, config.task_space)


def check_constraints(expressions: Sequence[str], space: Space, declared_names: Collection[str]) -> None:
    """Raise InputError unless a configuration of `space` satisfies all `expressions`.

    Args:
        declared_names: The task's parameters, some of which an option may have removed from `space`.
    """
    if not expressions:
        return
    from sweeps.search.axes import Axes  # imports NumPy, which is slow

    known_names = {*space.variants, *declared_names}
    space = space.with_constraints(expressions, known_names)
    for constraint in space.constraints:
        for name in sorted(constraint.names - known_names):
            raise InputError(
                f"The constraint {constraint.expression!r:.100} names '{name}', which is not a parameter. "
                f"{suggest_name(name, sorted(known_names))} Put text in quotes, and bound a metric with --require."
            )
    subspace = space.select_parameters({name for constraint in space.constraints for name in constraint.names})
    axes, rng = Axes(subspace), random.Random(0)
    samples = (
        subspace.sample_params(lambda _, variant: axes.get_axis(variant).get_value(rng.random()))
        for _ in range(MAX_SAMPLE_COUNT)
    )
    points = Space(subspace.variants).iter_grid(lambda variant: axes.get_axis(variant).get_value(rng.random()))
    is_satisfiable = False
    for index, params in enumerate(itertools.chain(samples, itertools.islice(points, MAX_ENUMERATED_COUNT))):
        is_satisfiable |= all(constraint.is_satisfied(params, checks_types=True) for constraint in space.constraints)
        if is_satisfiable and index >= MIN_SAMPLE_COUNT:
            return
    ranges = "; ".join(f"{name}: {variants[0]!s:.60}" for name, variants in subspace.variants.items())
    raise InputError(
        f"No configuration satisfies {' and '.join(map(repr, expressions))}, among {MAX_SAMPLE_COUNT:,} random ones"
        f"{f' ({ranges})' if ranges else ''}. Relax the constraint, or change the ranges."
    )
