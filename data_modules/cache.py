"""The cache that all sweeps share. Each entry is created once, under a lock, and appears atomically."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from sweeps.config.options import expand_path


def get_cache_directory() -> Path:
    return expand_path(os.environ.get("LABSWEEP_CACHE") or platformdirs.user_cache_dir("labsweep"))


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def ensure_cached(name: str, create: Callable[[Path], object]) -> Path:
    """Return the path of the entry `name`. If it is missing, `create` writes that file or directory at a given path."""
    path = get_cache_directory() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = path.with_name(f".{path.name}.partial")
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            try:
                create(staging_directory / path.name)
                (staging_directory / path.name).rename(path)
            finally:
                shutil.rmtree(staging_directory)
    return path
