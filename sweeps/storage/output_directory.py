"""Chooses and validates the directory of a new sweep."""

import itertools
import time
from pathlib import Path

from sweeps.errors import InputError
from sweeps.storage.sweep_directory import (
    INITIAL_WEIGHTS_NAME,
    JOURNAL_NAME,
    contains_sweep,
    format_command,
    format_path,
)


def check_unused(directory: Path) -> None:
    """Raise InputError unless a new sweep can be created in `directory` without overwriting anything."""
    check_outside_ray_job(directory)
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--out {format_path(directory)} is a file. Name a new or empty directory.")
    if contains_sweep(directory):
        raise InputError(
            f"{format_path(directory)} already holds a sweep. Resume it with `{format_command('resume', directory)}`, "
            "or give another --out."
        )
    names = {path.name for path in directory.glob("*")}
    # A driver that was killed before its first record leaves an incomplete journal and no results.
    if JOURNAL_NAME in names and (directory / JOURNAL_NAME).read_bytes()[:17] in b'{"event":"created':
        names -= {JOURNAL_NAME, INITIAL_WEIGHTS_NAME}
    if names:
        raise InputError(f"--out {format_path(directory)} is not empty. Name a new or empty directory.")


def check_outside_ray_job(directory: Path) -> None:
    """Raise InputError if `directory` is in the temporary copy that `ray job submit --working-dir` makes."""
    if "runtime_resources/working_dir_files" in directory.resolve().as_posix():
        raise InputError(
            "The sweep directory would be inside this Ray job's working directory, which Ray deletes. "
            "Give --out an absolute path elsewhere on this node."
        )


def create_run_directory(name: str) -> Path:
    """Create and return `./runs/NAME-TIMESTAMP`, with a numeric suffix if that exists."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent = Path.cwd() / "runs"
    check_outside_ray_job(parent)
    parent.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        directory = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            directory.mkdir()
            break
        except FileExistsError:
            continue
    return directory
