"""What the trials on one file system have in common: the snapshot, and small records about paths."""

import contextlib
import hashlib
import itertools
import json
import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from sweeps.programs.files.layout import ProjectLayout
from sweeps.programs.files.snapshot import Snapshot, capture_project, refresh_tree

RECORD_DIRECTORY_NAME = "file-records"  # in the sweep directory
OUTPUTS_RECORD, MAX_OUTPUTS = "outputs", 1000


def _replace_file(path: Path, content: bytes) -> None:
    """Atomic for readers. It omits the fsync of `write_atomically`, since a system call may be waiting for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (temporary_path := path.with_suffix(".new")).write_bytes(content)
    temporary_path.replace(path)


def copy_output_record(source_sweep_directory: Path, sweep_directory: Path) -> None:
    """Have a sweep that repeats another's trials omit the same files from its snapshots."""
    name = Path(RECORD_DIRECTORY_NAME, f"{OUTPUTS_RECORD}.json")
    if (source_sweep_directory / name).is_file():
        _replace_file(sweep_directory / name, (source_sweep_directory / name).read_bytes())


def hash_path(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


class Store:
    """Hold `lock` in order to use the snapshot or to write a record.

    Args:
        session_directory: exists while the driver runs. A resumed sweep therefore takes a new snapshot.
        record_directory: lasts as long as the sweep, and is created for the first record.
    """

    def __init__(self, layout: ProjectLayout, session_directory: Path, record_directory: Path) -> None:
        self._layout, self._record_directory = layout, record_directory
        self._snapshot_path = session_directory / f"snapshot-{hash_path(layout.root)}"
        self.lock = filelock.FileLock(session_directory / "store.lock", poll_interval=0.005)

    def load_snapshot(self) -> Snapshot:
        """The first call of a session captures the project."""
        with contextlib.suppress(FileNotFoundError):
            return pickle.loads(self._snapshot_path.read_bytes())
        snapshot = capture_project(self._layout)
        for name in self.read_record(OUTPUTS_RECORD):
            if snapshot.get(path := os.path.join(self._layout.root, name)) is not None:
                del snapshot[path]
        _replace_file(self._snapshot_path, pickle.dumps(snapshot))
        return snapshot

    def record_outputs(self, paths: Iterable[str]) -> None:
        """Keep the files that trials create out of later snapshots, in case a plain run leaves them in the project."""
        outputs, layout = self.read_record(OUTPUTS_RECORD), self._layout
        own_paths = (path for path in paths if not layout.find_shared_root(path) and not os.path.lexists(path))
        names = (os.path.relpath(path, layout.root) for path in own_paths)
        if new_names := list(itertools.islice(itertools.filterfalse(outputs.get, names), MAX_OUTPUTS - len(outputs))):
            self.write_record(OUTPUTS_RECORD, outputs | dict.fromkeys(new_names, True))

    def refresh_snapshot(self, paths: Iterable[str]) -> None:
        """Capture again the shared paths that contain the files `paths`."""
        snapshot = self.load_snapshot()
        for root in {self._layout.find_shared_root(path) or path for path in paths}:
            snapshot = refresh_tree(snapshot, root, self._layout)
        _replace_file(self._snapshot_path, pickle.dumps(snapshot))

    def read_record(self, name: str) -> dict[str, Any]:
        """Return an empty dictionary for a record that is missing, or that a power failure has truncated."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((self._record_directory / f"{name}.json").read_bytes())
        return {}

    def write_record(self, name: str, record: dict[str, Any]) -> None:
        _replace_file(self._record_directory / f"{name}.json", json.dumps(record).encode())

    def update_record(self, name: str, entries: dict[str, Any]) -> None:
        self.write_record(name, self.read_record(name) | entries)

    def remove_record(self, name: str) -> None:
        (self._record_directory / f"{name}.json").unlink(missing_ok=True)
