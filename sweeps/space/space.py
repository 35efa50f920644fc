"""A search space: named parameters, some of which are conditional on the values of others."""

import copy
import functools
import graphlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from sweeps.errors import InputError, suggest_name
from sweeps.space.constraints import Constraint
from sweeps.space.parameters import Choice, Constant, Parameter, Range
from sweeps.space.values import is_same_value

Params = dict[str, Any]
Method = Literal["bayes", "random", "grid"]
MAX_REJECTED_POINTS = 200_000  # consecutive; an enumeration then ends, since a space may have 10**20 points


def _flatten_declaration(declaration: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Parameter]]]:
    for key, entry in declaration.items():
        name = f"{prefix}{key}"
        if isinstance(entry, Mapping):
            yield from _flatten_declaration(entry, f"{name}.")
        elif isinstance(entry, Parameter):
            yield name, [entry]
        elif isinstance(entry, list | tuple) and entry and all(isinstance(item, Parameter) for item in entry):
            yield name, list(entry)
        elif isinstance(entry, list):
            raise InputError(
                f"The parameter '{name}' is a plain list. To search over it write sweeps.Choice({entry!r}); "
                "for one fixed value, write it as a tuple."
            )
        else:
            yield name, [Constant([entry])]


def expand_dotted_names(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `{"a.b": 1}` to `{"a": {"b": 1}}`. If `a` is itself a key of `flat`, `a.b` is not expanded."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *groups, leaf = name.split(".")
        if any(".".join(groups[:length]) in flat for length in range(1, len(groups) + 1)):
            groups, leaf = [], name
        functools.reduce(lambda branch, group: branch.setdefault(group, {}), groups, tree)[leaf] = value
    return tree


def describe_conditions(variants: list[Parameter]) -> str:
    """Describe when any of `variants` is active, as in "model is cnn and optimizer is sgd or muon"."""
    descriptions = (
        " and ".join(f"{parent} is {' or '.join(map(str, values))}" for parent, values in variant.conditions.items())
        for variant in variants
    )
    return "; or ".join(dict.fromkeys(descriptions))


def make_inactive_error(name: str, variants: list[Parameter]) -> InputError:
    """Return the error for pinning a parameter none of whose `variants` is active."""
    return InputError(f"Cannot set {name}: it applies only when {describe_conditions(variants)}.")


class Space:
    """A mapping from names to variants. The active variant of a name is the first whose `when` holds.

    Args:
        declaration: For each name a parameter, a list of variants, a constant or a nested declaration.

    Attributes:
        constraints: Set by `with_constraints`. A copy with other variants has none.
    """

    constraints: tuple[Constraint, ...] = ()

    def __init__(self, declaration: Mapping[str, Any]) -> None:
        if not isinstance(declaration, Mapping):
            raise InputError(f"A space is a dictionary of parameters, but got {declaration!r}.")
        variants = dict(_flatten_declaration(declaration))
        parents = {name: [parent for variant in variants[name] for parent in variant.conditions] for name in variants}
        for name in variants:
            for parent in parents[name]:
                if parent not in variants:
                    hint = suggest_name(parent, variants)
                    raise InputError(f"'{name}' depends on '{parent}', which is not a parameter. {hint}")
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            raise InputError(f"These `when` conditions form a cycle: {' > '.join(error.args[1])}.") from None
        # In topological order, so that one pass evaluates every condition.
        self.variants: dict[str, list[Parameter]] = {name: variants[name] for name in order}

    @property
    def has_baseline(self) -> bool:
        return any(variant.default is not None for variants in self.variants.values() for variant in variants)

    def with_constraints(self, expressions: Iterable[str], other_names: Collection[str] = ()) -> Self:
        """Return a copy with these constraints. They may also contain `other_names`, which are never active."""
        constrained = copy.copy(self)
        constrained.constraints = tuple(Constraint(text, {*self.variants, *other_names}) for text in expressions)
        return constrained

    def is_feasible(self, params: Params) -> bool:
        """Return whether `params` satisfies every constraint."""
        return all(constraint.is_satisfied(params) for constraint in self.constraints)

    def select_parameters(self, names: Iterable[str]) -> Self:
        """Return a copy with the constraints, and with only `names` and the parameters that their conditions read."""
        selected = set(names)
        for name in reversed(self.variants):
            if name in selected:
                selected.update(parent for variant in self.variants[name] for parent in variant.conditions)
        subspace = type(self)({name: variants for name, variants in self.variants.items() if name in selected})
        subspace.constraints = self.constraints
        return subspace

    def _can_take_value(self, name: str, value: Any) -> bool:
        return any(is_same_value(variant.get_nearest_value(value), value) for variant in self.variants.get(name, []))

    def can_activate(self, variant: Parameter) -> bool:
        """Return whether each parent of `variant` can take one of the values in its `when`."""
        conditions = variant.conditions.items()
        return all(any(self._can_take_value(parent, value) for value in values) for parent, values in conditions)

    def check_conditions(self, *names: str) -> None:
        """Raise InputError if a `when` of `names` (by default, all) lists a value that the parent cannot take."""
        for name in names or self.variants:
            for parent, values in (item for variant in self.variants[name] for item in variant.conditions.items()):
                for value in values:
                    if not self._can_take_value(parent, value):
                        raise InputError(
                            f"'{name}' applies when {parent} is {value!r}, "
                            f"but {parent} takes: {self.variants[parent][0]}."
                        )

    def get_variants(self, name: str) -> list[Parameter]:
        """Return the variants of `name`, or raise InputError if it is unknown."""
        if name not in self.variants:
            raise InputError(f"There is no parameter '{name}'. {suggest_name(name, self.variants)}")
        return self.variants[name]

    def get_active_variant(self, name: str, params: Mapping[str, Any]) -> Parameter | None:
        return next((variant for variant in self.variants[name] if variant.is_active(params)), None)

    def get_missing_params(self, params: Params) -> Params:
        """Return the default, or None, of each active parameter that is absent from `params`."""
        return {
            name: variant.values[0] if isinstance(variant, Constant) else variant.default
            for name in self.variants
            if name not in params and (variant := self.get_active_variant(name, params))
        }

    def get_searched_names(self) -> list[str]:
        """Return the names whose value can differ between two trials."""
        return [
            name
            for name, variants in self.variants.items()
            if any(
                variant.get_domain() != variants[0].get_domain()
                or (isinstance(variant, Range) and variant.low < variant.high)
                or (isinstance(variant, Choice) and len(variant.values) > 1)
                for variant in variants
            )
        ]

    def drop_unreachable(self) -> Self:
        """Return a copy without the variants that can never be active."""
        reachable = type(self)({})
        for name, variants in self.variants.items():
            if reachable_variants := list(filter(reachable.can_activate, variants)):
                reachable.variants[name] = reachable_variants
        return reachable

    def replace_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which every variant of each name in `defaults` has that default."""
        changed = {
            name: [replace(variant, default=value) for variant in self.get_variants(name)]
            for name, value in defaults.items()
        }
        return type(self)(self.variants | changed)

    def pin_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which each name in `values` takes only that value, under its original conditions."""
        for name in values:
            self.get_variants(name)
        space = self
        for name in (name for name in self.variants if name in values):
            if name not in space.variants:
                raise make_inactive_error(name, self.variants[name])
            pinned_variants: list[Parameter] = []
            for variant in space.variants[name]:
                try:
                    pinned_variants.append(Choice([variant.coerce_value(values[name])], when=variant.when))
                except InputError as error:
                    condition = f" when {describe_conditions([variant])}" if pinned_variants else ""
                    raise InputError(f"Cannot set {name}={values[name]}{condition}. {error}") from None
            narrowed = type(self)({})  # the constructor could reorder the names, which changes seeded samples
            narrowed.variants = space.variants | {name: pinned_variants}
            space = narrowed.drop_unreachable()
        return space

    def sample_params(self, sample_value: Callable[[str, Parameter], Any]) -> Params:
        """Build one configuration by calling `sample_value(name, variant)` for each active parameter."""
        params: Params = {}
        for name in self.variants:
            if variant := self.get_active_variant(name, params):
                params[name] = sample_value(name, variant)
        return params

    def get_baseline(self) -> Params:
        """Return the configuration of defaults. A parameter without one takes its midpoint or first choice."""
        return self.sample_params(lambda _, variant: variant.get_nearest_value(variant.default))

    def iter_grid(self, sample_continuous: Callable[[Parameter], Any]) -> Iterator[Params]:
        """Yield every feasible configuration. `sample_continuous` supplies the one value of a continuous range."""
        names = list(self.variants)

        def extend_params(params: Params, index: int) -> Iterator[Params]:
            if index == len(names):
                yield params
            elif variant := self.get_active_variant(names[index], params):
                for value in variant.get_values() or [sample_continuous(variant)]:
                    yield from extend_params(params | {names[index]: value}, index + 1)
            else:
                yield from extend_params(params, index + 1)

        rejected_count = 0
        for params in extend_params({}, 0):
            rejected_count = 0 if self.is_feasible(params) else rejected_count + 1
            if not rejected_count:
                yield params
            elif rejected_count > MAX_REJECTED_POINTS:
                return
