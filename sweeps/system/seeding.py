"""Seeds the task's code that runs outside a trial, without importing torch or NumPy."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sweeps.programs.site.labsweep_hooks.imports import call_when_imported
from sweeps.programs.site.labsweep_hooks.seeding import GENERATORS, get_generator_functions


@contextlib.contextmanager
def use_fixed_seeds() -> Iterator[None]:
    """Seed the global generators with 0, also those imported later, and restore their states on exit."""

    def seed_module(module: Any) -> None:
        seed, get_state, set_state = get_generator_functions(module)
        cleanup.callback(set_state, get_state())
        (module.default_generator.manual_seed if module.__name__ == "torch" else seed)(0)  # not a GPU's

    with contextlib.ExitStack() as cleanup:
        for name in GENERATORS:
            cleanup.callback(call_when_imported(name, seed_module))
        yield
