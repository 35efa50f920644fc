"""Seeds the random generators that a script uses without giving a seed."""

from __future__ import annotations

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

from .imports import call_when_imported, wrap_library_imports

# The names of each module's functions that seed its global generator, and get and set its state.
GENERATORS = {
    "random": ("seed", "getstate", "setstate"),
    "numpy.random": ("seed", "get_state", "set_state"),
    "torch": ("manual_seed", "get_rng_state", "set_rng_state"),
}

_entropy = random.Random()  # replaces the system's as the source of `numpy.random.default_rng()`
_fork_count = 0


def get_generator_functions(module: Any) -> list[Any]:
    return [getattr(module, name) for name in GENERATORS[module.__name__]]


def seed_generators(seed: int) -> None:
    """Seed each global generator now, or once its module is imported."""
    _entropy.seed(f"entropy {seed}")
    for name in GENERATORS:
        call_when_imported(name, lambda module: get_generator_functions(module)[0](seed))
    call_when_imported("numpy.random", lambda module: setattr(module.bit_generator, "randbits", _entropy.getrandbits))


def ignore_draws_by_imports() -> None:
    """Make the numbers independent of whether the libraries were imported before the seeding, as in a fork server.

    SciPy and scikit-learn, for example, draw some while they are imported. Once the script has used or seeded
    `random`, it behaves as in a plain run.
    """
    seeded_state = random.getstate()

    @contextlib.contextmanager
    def restore_states() -> Iterator[None]:
        is_unused, entropy_state = random.getstate() == seeded_state, _entropy.getstate()
        yield
        _entropy.setstate(entropy_state)
        if is_unused:
            random.setstate(seeded_state)

    wrap_library_imports(restore_states)


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(before=_count_fork, after_in_child=lambda: _entropy.seed(f"{_entropy.random()} {_fork_count}"))
