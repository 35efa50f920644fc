"""Silences Optuna's log and warnings, which describe studies that the user never sees."""

import contextlib
import warnings
from collections.abc import Iterator

import optuna


@contextlib.contextmanager
def suppress_optuna_output() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
