"""Derives the space of an Optuna objective from the `suggest_*` calls of its trials.

The result is only the sampler's model of the space. Where it is wrong, a trial ignores a value that it does not ask
for, and draws one that it lacks.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from sweeps.space.parameters import Choice, Int, Parameter, merge_variants
from sweeps.space.space import Params, Space
from sweeps.space.values import make_lookup_key
from sweeps.storage.state import Study, TrialRecord

EXAMINED_TRIAL_COUNT = 200  # the most recent trials, from which conditions are inferred
MAX_PARENT_SPAN = 20  # a wider integer range would separate any two small sets of trials by chance


class SpaceLearner:
    """`fixed_names` are the parameters whose value or range the user has set."""

    def __init__(self, fixed_names: Collection[str]) -> None:
        self._fixed_names = set(fixed_names)
        self._ranges: dict[str, Parameter] = {}  # of this session, so that a resume follows an edited objective

    def record_range(self, name: str, parameter: Parameter) -> None:
        known = self._ranges.get(name, parameter)
        self._ranges[name] = known if known == parameter else merge_variants([known, parameter])

    def update_space(self, space: Space, study: Study, trial: TrialRecord) -> Space | None:
        """Return a new space if `trial`, whose job has ended, contradicts `space`."""
        ranges = {name: parameter for name, parameter in self._ranges.items() if name not in self._fixed_names}
        if all(
            name in space.variants
            and space.variants[name][0].get_domain() == parameter.get_domain()
            and (not trial.history or space.variants[name][0].is_active(trial.params) == (name in trial.params))
            for name, parameter in ranges.items()
        ):
            return None
        configs = [other.used_params for other in [*study.trials[-EXAMINED_TRIAL_COUNT:], trial] if other.history]
        variants = dict(space.variants)
        parents: list[str] = []
        for name, parameter in self._ranges.items():
            if name in ranges:
                variants[name] = [replace(parameter, when=_infer_conditions(name, parents, configs))]
            if isinstance(parameter, Choice) or (
                isinstance(parameter, Int) and parameter.high - parameter.low <= MAX_PARENT_SPAN
            ):
                parents.append(name)
        updated = Space(variants)
        updated.constraints = space.constraints
        return updated if variants != space.variants else None


def _infer_conditions(name: str, parents: list[str], configs: list[Params]) -> Mapping[str, list[Any]] | None:
    """Return a `when` on few `parents` that holds in exactly those `configs` that have `name`, if there is one."""
    positives, negatives = [each for each in configs if name in each], [each for each in configs if name not in each]
    allowed = {
        parent: {make_lookup_key(each[parent]): each[parent] for each in positives}
        for parent in parents
        if positives and all(parent in each for each in positives)
    }

    def filter_negatives(parent: str) -> list[Params]:
        return [each for each in negatives if parent in each and make_lookup_key(each[parent]) in allowed[parent]]

    conditions = {}
    while negatives and allowed:
        parent = min(allowed, key=lambda parent: (len(filter_negatives(parent)), len(allowed[parent])))
        negatives = filter_negatives(parent)
        conditions[parent] = sorted(allowed.pop(parent).values(), key=repr)
    return None if negatives else conditions or None
