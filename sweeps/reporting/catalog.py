"""The sweeps under a directory, for `sweep serve`. A journal is read again only when it changes."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from sweeps.console import escape_control_characters
from sweeps.reporting.importance import compute_importances
from sweeps.reporting.listing import build_sweep_row
from sweeps.reporting.summary import summarize_sweep
from sweeps.storage.events import SweepFinished
from sweeps.storage.journal import has_writer
from sweeps.storage.sweep_directory import JOURNAL_NAME, SweepDirectory, find_sweep_directories

IMPORTANCE_INTERVAL_SECONDS = 60  # for a running sweep, since the computation competes with its trials


class CatalogEntry:
    """One sweep. If it is unreadable, `row` is None and `error` gives the reason."""

    stop_request_path: Path

    def __init__(self, path: Path, root: Path) -> None:
        self.path = path
        self.name = escape_control_characters(path.name if path == root else path.relative_to(root))
        self.id = hashlib.sha256(os.fsencode(path)).hexdigest()[:12]  # so that no URL holds a path
        self.row: dict[str, str] | None = None
        self.error = self.created = ""
        self.version: tuple[int, ...] = ()
        self._lock = threading.RLock()
        self._running_sweep: SweepDirectory | None = None  # retained, so that only new events are read
        self._importances: dict[str, float] | None = None
        self._importance_time = 0.0

    @property
    def is_running(self) -> bool:
        return bool(self.row and self.row["state"] == "running")

    @property
    def can_stop(self) -> bool:
        return self.is_running and os.access(self.path, os.W_OK)

    @contextlib.contextmanager
    def open_sweep(self) -> Iterator[SweepDirectory]:
        """Yield the sweep, which no other thread uses in the meantime."""
        with self._lock:
            yield self._running_sweep or SweepDirectory(self.path)

    def refresh(self) -> None:
        with self._lock:
            try:
                status = (journal_path := self.path / JOURNAL_NAME).stat()
                version = status.st_ino, status.st_size, status.st_ctime_ns, has_writer(journal_path)
                if version == self.version:
                    return
                self.version, sweep, self._running_sweep = version, self._running_sweep, None
                if not sweep or not self._is_same_sweep(sweep):
                    sweep, self._importances = SweepDirectory(self.path), None
                self.row, self.created = build_sweep_row(summarize_sweep(sweep), sweep), sweep.config.created
                self.stop_request_path = sweep.stop_request_path
                self._running_sweep = sweep if self.is_running else None
            except Exception as error:  # one damaged sweep must not hide the others
                self.row, self.error = None, escape_control_characters(error)

    def _is_same_sweep(self, sweep: SweepDirectory) -> bool:
        """Return False if the directory was deleted and now holds a new sweep."""
        with sweep.reader.path.open("rb") as file:
            return f'"{sweep.config.id}"'.encode() in file.readline()

    def get_importances(self, sweep: SweepDirectory) -> dict[str, float] | None:
        if isinstance(sweep.end_event, SweepFinished) and sweep.end_event.has_importance:
            return sweep.end_event.importance
        if self._importances is None or time.monotonic() > self._importance_time + IMPORTANCE_INTERVAL_SECONDS:
            self._importances, self._importance_time = compute_importances(sweep), time.monotonic()
        return self._importances


class Catalog:
    """The sweeps that `sweep list` finds in `root`, except those that a symlink leads out of it."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._entries: dict[str, CatalogEntry] = {}

    def _is_inside_root(self, path: Path) -> bool:
        return (path / JOURNAL_NAME).resolve() == path / JOURNAL_NAME and path.is_relative_to(self.root)

    def list_entries(self) -> list[CatalogEntry]:
        """Search the root again. Running sweeps come first, then the newest."""
        paths = filter(self._is_inside_root, {path.resolve() for path in find_sweep_directories(self.root)})
        found = (CatalogEntry(path, self.root) for path in paths)
        self._entries = entries = {entry.id: self._entries.get(entry.id, entry) for entry in found}
        for entry in entries.values():
            entry.refresh()
        return sorted(entries.values(), key=lambda entry: (entry.is_running, entry.created, entry.name), reverse=True)

    def find_entry(self, sweep_id: str) -> CatalogEntry | None:
        entry = self._entries.get(sweep_id)
        if not entry or not self._is_inside_root(entry.path):
            return None
        entry.refresh()
        return entry
