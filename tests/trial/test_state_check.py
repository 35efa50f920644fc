"""Digests of state that Python 3.14 does not expose through pickle."""

import copy
import dataclasses
import itertools

import pytest

from sweeps.trial.digests import Digester


class CountSubclass(itertools.count):
    pass


# Equal elements, so that only the position distinguishes the states.
ITERATOR_FACTORIES = {
    "accumulate": lambda: itertools.accumulate([0] * 9),
    "batched": lambda: itertools.batched([0] * 20, 2),
    "chain": lambda: itertools.chain([0], [0], [0] * 9),
    "combinations": lambda: itertools.combinations([[] for _ in range(5)], 2),
    "combinations_with_replacement": lambda: itertools.combinations_with_replacement(range(4), 2),
    "compress": lambda: itertools.compress(itertools.repeat(0), itertools.cycle([1, 1, 0] * 9)),
    "count": itertools.count,
    "count of floats": lambda: itertools.count(0.5, 0.25),
    "count subclass": CountSubclass,
    "cycle": lambda: itertools.cycle([0] * 4),
    "dropwhile": lambda: itertools.dropwhile(bool, [0] * 9),
    "enumerate of repeat": lambda: enumerate(itertools.repeat(0)),
    "filterfalse": lambda: itertools.filterfalse(None, [0] * 9),
    "groupby": lambda: itertools.groupby([0, 1] * 9),
    "islice": lambda: itertools.islice(itertools.repeat(0), 9),
    "pairwise": lambda: itertools.pairwise([0] * 9),
    "permutations": lambda: itertools.permutations(range(4)),
    "product": lambda: itertools.product(range(3), repeat=2),
    "repeat": lambda: itertools.repeat(0, 9),
    "starmap": lambda: itertools.starmap(max, [(0, 0)] * 9),
    "takewhile": lambda: itertools.takewhile(bool, [1] * 9),
    "tee": lambda: itertools.tee([0] * 9)[0],
    "zip_longest": lambda: itertools.zip_longest([0] * 9, [0]),
}


def compute_digest(obj):
    return Digester({}, lambda module_name: module_name == __name__)(obj)


@pytest.mark.parametrize("name", ITERATOR_FACTORIES)
def test_iterator_digest_changes_exactly_when_the_iterator_advances(name):
    iterator = ITERATOR_FACTORIES[name]()
    for _ in range(7):
        previous_digest = compute_digest(iterator)
        assert compute_digest(iterator) == previous_digest
        next(iterator)
        assert compute_digest(iterator) != previous_digest


def test_every_itertools_type_is_covered():
    assert {name for name in dir(itertools) if not name.startswith("_")} <= set(ITERATOR_FACTORIES)


def test_iterator_digest_covers_its_elements():
    element = []
    previous_digest = compute_digest(iterator := itertools.repeat(element))
    element.append(1)
    assert compute_digest(iterator) != previous_digest


@pytest.mark.parametrize(
    "create_iterator",
    [
        lambda: itertools.product([0, 0, 0], [0]),
        lambda: itertools.permutations([0, 0, 0]),
        lambda: itertools.chain(0 for _ in range(9)),
    ],
)
def test_undeterminable_position_is_never_reported_as_unchanged(create_iterator):
    next(iterator := create_iterator())
    previous_digest = compute_digest(iterator)
    next(iterator)
    assert compute_digest(iterator) != previous_digest


def test_class_digest_ignores_interpreter_caches_but_not_attributes():
    @dataclasses.dataclass
    class Settings:
        width: int = 1

    previous_digest = compute_digest(Settings)
    copy.copy(Settings())  # Caches __slotnames__ in the class.
    assert compute_digest(Settings) == previous_digest
    Settings.width = 2
    assert compute_digest(Settings) != previous_digest
