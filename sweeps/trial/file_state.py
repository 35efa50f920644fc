"""Detects a resumed trial that depends on a file which is not as its checkpoint left it.

A checkpoint holds a signature of each file in `trial.folder` and of each other file that the loop has written. On
resume, a file is *stale* if its signature differs: a killed process wrote it after the checkpoint, or the set-up wrote
it again. A stale file is harmless until it is read, and it stops being stale when it is overwritten.
"""

import os
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

MISSING, DIRECTORY, UNKNOWN = "missing", "directory", "unknown"
TIMESTAMP_RESOLUTION_NS = 10_000_000  # the longest kernel tick
SECOND_NS = 1_000_000_000


def compute_signature(path: str) -> str:
    """Return a string that differs after any later write to `path`, or UNKNOWN if its timestamp is too coarse."""
    try:
        status = Path(path).stat()
    except OSError:
        return MISSING
    if not stat.S_ISREG(status.st_mode):
        return DIRECTORY if stat.S_ISDIR(status.st_mode) else MISSING
    age_ns = time.time_ns() - status.st_ctime_ns
    if status.st_ctime_ns % SECOND_NS == 0 and age_ns < 2 * SECOND_NS:
        return UNKNOWN
    if 0 <= age_ns < TIMESTAMP_RESOLUTION_NS:  # a write in the same tick would get the same timestamp
        time.sleep((TIMESTAMP_RESOLUTION_NS - age_ns) / SECOND_NS)
    return f"{status.st_size}:{status.st_ctime_ns}"


class FileState:
    """The files of one trial. Every `path` argument is a real, absolute path."""

    def __init__(self, trial_directory: str | None) -> None:
        self._prefix = trial_directory and f"{os.path.realpath(trial_directory)}{os.sep}"
        self._is_in_loop = False
        self._initial_signatures: dict[str, str] = {}
        self._written_paths: set[str] = set()  # by the loop, in this process or before its checkpoint
        self._untimed_paths: set[str] = set()  # opened for update: a write through a memory map may set no timestamp
        self._stale_paths: set[str] = set()
        self._setup_reads: set[str] = set()
        self._setup_listings: set[str] = set()
        self._setup_overwrites: set[str] = set()

    @property
    def tracks_reads(self) -> bool:
        return not self._is_in_loop or bool(self._stale_paths)

    def record_read(self, path: str) -> str | None:
        """Return `path` if it is stale."""
        if not self._is_in_loop and path not in self._setup_overwrites:
            self._setup_reads.add(path)
        return path if path in self._stale_paths else None

    def record_listing(self, directory: str) -> str | None:
        """Return a stale entry of `directory`, if it has one."""
        if not self._is_in_loop and self._is_in_trial_directory(f"{directory}{os.sep}"):
            self._setup_listings.add(directory)
        return next((path for path in list(self._stale_paths) if str(Path(path).parent) == directory), None)

    def record_write(self, path: str, *, overwrites: bool, is_timed: bool = True) -> None:
        """With `overwrites`, the file's new state does not depend on its old content."""
        if self._is_in_loop:
            self._written_paths.add(path)
            if not is_timed:
                self._untimed_paths.add(path)
            if overwrites:
                self._stale_paths.discard(path)
        elif overwrites:
            self._setup_overwrites.add(path)

    def begin_loop(self, manifest: Mapping[str, Any] | None) -> str | None:
        """`manifest` is the restored checkpoint's. Return a path that makes resuming from it inexact, if any."""
        self._is_in_loop = True
        signatures = {self._decode_path(key): value for key, value in (manifest or {}).get("signatures", {}).items()}
        self._initial_signatures = self._scan_files({*signatures, *self._get_open_files()})
        if manifest is None:
            return None
        self._written_paths = set(map(self._decode_path, manifest["written"]))
        for path, signature in self._initial_signatures.items():
            is_restored = path in self._setup_overwrites and path not in self._written_paths
            is_tracked = path in signatures or self._is_in_trial_directory(path)
            if is_tracked and not is_restored and (signature == UNKNOWN or signature != signatures.get(path, MISSING)):
                self._stale_paths.add(path)
        for path in sorted(self._stale_paths | self._written_paths):
            # The first run's set-up did not see what the loop wrote later.
            if path in self._setup_reads or str(Path(path).parent) in self._setup_listings:
                return path
            if path in self._setup_overwrites and path in self._stale_paths and self._is_in_trial_directory(path):
                return path  # the set-up has erased the output of the earlier epochs
        return None

    def create_manifest(self) -> dict[str, Any]:
        signatures = self._update_written_paths(self._get_open_files())
        signatures |= dict.fromkeys(self._stale_paths | self._untimed_paths, UNKNOWN)
        tracked_paths = self._written_paths | set(filter(self._is_in_trial_directory, signatures))
        return {
            "signatures": {self._encode_path(path): signatures[path] for path in tracked_paths},
            "written": sorted(map(self._encode_path, self._written_paths)),
        }

    def find_open_state_files(self) -> list[str]:
        """Return the changed files that are open for reading, since a read from an open file cannot be observed."""
        open_files = self._get_open_files()
        self._update_written_paths(open_files)
        return sorted(path for path, is_readable in open_files.items() if is_readable and path in self._written_paths)

    def _update_written_paths(self, open_files: Mapping[str, bool]) -> dict[str, str]:
        """Add the files that changed without being opened in the loop, and return all current signatures."""
        signatures = self._scan_files({*self._initial_signatures, *self._written_paths.copy()})
        for path, signature in signatures.items():
            has_changed = signature == UNKNOWN or signature != self._initial_signatures.get(path, MISSING)
            if has_changed and (path in open_files or self._is_in_trial_directory(path)):
                self._written_paths.add(path)
        return signatures

    def _scan_files(self, paths: set[str]) -> dict[str, str]:
        if self._prefix:
            paths = paths | set(map(str, Path(self._prefix).rglob("*")))
        return {path: compute_signature(path) for path in paths}

    @staticmethod
    def _get_open_files() -> dict[str, bool]:
        """Map each file that this process has open, other than its standard streams, to whether it can read it."""
        files = psutil.Process().open_files()
        open_files: dict[str, bool] = {}
        for file in files:
            if file.fd > 2:
                is_readable = getattr(file, "flags", os.O_WRONLY) & os.O_ACCMODE != os.O_WRONLY
                open_files[file.path] = is_readable or open_files.get(file.path, False)
        return open_files

    def _is_in_trial_directory(self, path: str) -> bool:
        return bool(self._prefix and path.startswith(self._prefix))

    def _encode_path(self, path: str) -> str:
        """Paths in the trial's directory are stored relative to it, so that the sweep's directory can move."""
        return path.removeprefix(self._prefix or "")

    def _decode_path(self, key: str) -> str:
        return str(Path(self._prefix or "", key))
