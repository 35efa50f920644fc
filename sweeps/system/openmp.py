"""Limits how long idle OpenMP threads spin.

By default they spin for milliseconds. If another process occupies a core, a spinning thread delays the one that it
waits for, in every parallel operation.
"""

from collections.abc import Mapping

# libgomp prefers its own variable. Its short spin still saves a wake-up between consecutive operations.
WAIT_VARIABLES = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "1000"}


def get_wait_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to `environment` before torch loads: none if the user has set one of them."""
    return {} if WAIT_VARIABLES.keys() & environment.keys() else WAIT_VARIABLES
