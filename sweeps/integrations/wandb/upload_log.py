"""wandb/published.jsonl: what each destination has received, so that a resumed sweep uploads only the rest."""

import json
import threading

from sweeps.storage.sweep_directory import SweepDirectory


class UploadLog:
    """An append-only mapping. Each line is `[destination, key, value]`, and the last value of a key applies."""

    def __init__(self, sweep: SweepDirectory, destination: str) -> None:
        self._path = sweep.path / "wandb" / "published.jsonl"
        self._destination = destination
        self._lock = threading.Lock()
        self.entries: dict[str, str] = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            try:
                entry_destination, key, value = json.loads(line)
            except ValueError:  # a truncated line only causes a repeated upload
                continue
            if entry_destination == destination:
                self.entries[key] = value

    def record_entry(self, key: str, value: str) -> None:
        with self._lock:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([self._destination, key, value]))
            self.entries[key] = value
