"""Detects trials that exchange results through a path outside their workspaces, which cannot be made private."""

import secrets
from pathlib import Path

from sweeps.programs.files.store import Store, hash_path

MAX_RECORDED_FILES = 1000  # for one attempt, which may unpack a data set


class ExternalFiles:
    """One attempt's view. Each written path has a record of its last writer and of the other trials that read it.

    A file that one trial wrote before its first report is an input, such as a download. Any other is an output, and a
    trial that reads another's output has an invalid score. The methods return such trials.
    """

    def __init__(self, trial_number: int, store: Store, start_time: float) -> None:
        self._trial_number, self._store, self._attempt = trial_number, store, secrets.token_hex(4)
        self._start_time, self._written_paths = start_time, set[str]()

    def is_recorded(self, path: str) -> bool:
        """Whether a trial of this sweep has written `path`."""
        return bool(self._store.read_record(f"external/{hash_path(path)}"))

    def record_read(self, path: str) -> set[int]:
        if not self.is_recorded(path) or not Path(path).is_file() or not Path(path).stat().st_size:
            return set()
        with self._store.lock:
            record = self._store.read_record(name := f"external/{hash_path(path)}")
            if not record or record["attempt"] == self._attempt:
                return set()
            if record["is_output"]:
                return {self._trial_number}
            self._store.update_record(name, {"readers": sorted({*record["readers"], self._trial_number})})
        return set()

    def record_write(self, path: str, *, has_reported: bool) -> set[int]:
        if path not in self._written_paths and len(self._written_paths) >= MAX_RECORDED_FILES and not has_reported:
            return set()
        with self._store.lock:
            if not self._written_paths:  # so that a resumed sweep does not take these files for the user's
                self._store.write_record("sweep", {"start_time": self._start_time})
            self._written_paths.add(path)
            previous = self._store.read_record(name := f"external/{hash_path(path)}")
            is_output = has_reported or bool(
                previous and (previous["is_output"] or previous["readers"] or previous["trial"] != self._trial_number)
            )
            record = {"trial": self._trial_number, "attempt": self._attempt, "is_output": is_output, "readers": []}
            self._store.write_record(name, record)
        return set(previous.get("readers", ()))

    def record_removal(self, path: str) -> None:
        self._written_paths.discard(path)
        self._store.remove_record(f"external/{hash_path(path)}")
