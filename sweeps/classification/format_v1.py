"""Data as sweeps of format 1 loaded it, which they need in order to resume with the same fingerprint.

Format 1 splits by row without detecting duplicates, and does not rescale images of more than 8 bits. A `Data` may be
built before the sweep's format is known, so it carries `load_format_v1`, a function that builds it again in format 1.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sweeps.storage.format_v1 import is_format_v1, use_format
from sweeps.system.seeding import use_fixed_seeds
from sweeps.trial.rng_state import get_global_generators

DataLike = Any  # a `Data`; its module imports this one


def split_data(split_by_row: Callable[[], DataLike], split_by_group: Callable[[], DataLike]) -> DataLike:
    """Call `split_by_row` in format 1, and `split_by_group` in later formats."""
    if is_format_v1():
        return split_by_row()
    data = split_by_group()
    states = {name: rng.state_dict() for name, rng in get_global_generators(torch.device("cpu")).items()}
    return replace(data, load_format_v1=partial(_split_with_rng_states, split_by_row, states))


def _split_with_rng_states(split_by_row: Callable[[], DataLike], states: dict[str, Any]) -> DataLike:
    """Format 1 drew the random transforms of held-out rows from the RNG states that the user's code had left."""
    with use_fixed_seeds():
        for name, rng in get_global_generators(torch.device("cpu")).items():
            rng.load_state_dict(states[name])
        return split_by_row()


def read_images(read: Callable[..., DataLike]) -> DataLike:
    """Call `read(rescale=False)` in format 1, and `read(rescale=True)` in later formats."""
    if is_format_v1():
        return read(rescale=False)
    return replace(read(rescale=True), load_format_v1=partial(_read_images_from, Path.cwd(), read))


def _read_images_from(working_directory: Path, read: Callable[..., DataLike]) -> DataLike:
    with use_format(1), contextlib.chdir(working_directory):
        return read_images(read)


def convert_data(data: DataLike) -> DataLike:
    """Build `data` again if format 1 is in use and `data` was built in a later format."""
    return data.load_format_v1() if is_format_v1() and data.load_format_v1 else data
