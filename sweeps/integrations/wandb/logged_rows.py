"""Reads logs/trial-N.wandb.jsonl, which has what a trial's program logged to W&B."""

import fnmatch
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sweeps.programs.history import flatten_numbers
from sweeps.programs.logged_files import get_stored_file, iter_file_rows
from sweeps.redaction import get_redactor

DEFAULT_AXIS = "Step"
MAX_SAMPLED_ROWS = 10_000


class RowReader:
    def __init__(self, path: Path) -> None:
        self._path, self._first_line, self._offset = path, b"", 0

    def read_new_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows that have been added, or all rows if the program has started again."""
        redactor = get_redactor()  # earlier releases stored secrets
        with self._path.open("rb") as file:
            if (first_line := file.readline()) != self._first_line:
                self._first_line, self._offset = first_line, 0
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    yield redactor.redact_values(json.loads(line))


def get_file_size(path: Path) -> int:
    """Return 0 for a file that does not exist."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def count_file_bytes(rows_path: Path, store_directory: Path) -> int:
    """Return the size of the stored files that the rows at `rows_path` refer to; 0 if there are no rows."""
    rows = iter_file_rows(rows_path)
    entries = (entry for row in rows for entry in (row["artifact"]["entries"] if "artifact" in row else [row]))
    paths = {get_stored_file(store_directory, entry["sha256"]) for entry in entries if "sha256" in entry}
    return sum(path.stat().st_size for path in paths if path)


def find_axes(rows_paths: Iterable[Path]) -> dict[str, str]:
    """Return the x axis for each number in the histories: its `step_metric` if that is logged, else W&B's step."""
    names: dict[str, None] = {}
    step_metrics: dict[str, str] = {}  # by name or glob
    for path in filter(Path.exists, rows_paths):
        for row in itertools.islice(RowReader(path).read_new_rows(), MAX_SAMPLED_ROWS):
            if "run" not in row:
                names |= {name: None for name, _ in flatten_numbers(row.get("log", {}))}
                if (definition := row.get("define_metric", {})).get("step_metric"):
                    step_metrics[definition["name"]] = definition["step_metric"]

    def get_axis(name: str) -> str:
        matches = (axis for glob, axis in step_metrics.items() if fnmatch.fnmatchcase(name, glob))
        axis = step_metrics.get(name) or next(matches, DEFAULT_AXIS)
        return axis if axis in names else DEFAULT_AXIS

    return {name: get_axis(name) for name in names if name not in step_metrics.values()}
