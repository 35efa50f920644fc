"""Uploads what a trial's program has logged: its own run, and any further runs, such as one for each fold."""

import collections
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from sweeps.integrations.wandb.logged_rows import RowReader
from sweeps.integrations.wandb.replay import RunReplay
from sweeps.integrations.wandb.upload_log import UploadLog


class ProgramUpload:
    """Follows one trial's logged rows while its run is open.

    Args:
        run: the trial's open run.
        rows_path: the trial's logged rows.
        store_directory: the sweep's logged files, relative to the current directory.
        scratch_directory: for temporary files.
        upload_log: records how many rows each run has received, so that a promotion does not send files again.
    """

    def __init__(
        self, run: wandb.Run, rows_path: Path, store_directory: Path, scratch_directory: Path, upload_log: UploadLog
    ) -> None:
        self._run_id, self._reader, self._upload_log = run.id, RowReader(rows_path), upload_log
        self._directories = store_directory, scratch_directory
        self._replay = RunReplay(run, *self._directories)
        self._further_rows: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
        self._further_key_prefix = f"rows {run.id} run "
        self._start_marker, self._row_count = "", 0
        self._uploaded_marker, _, count = upload_log.entries.get(f"rows {run.id}", " 0").partition(" ")
        self._uploaded_row_count = int(count) if run.resumed else 0

    def replay_new_rows(self, *, is_final: bool) -> None:
        """`is_final` means that the run is about to finish."""
        for row in self._reader.read_new_rows():
            if "first" in row:
                self._start_marker, self._row_count = row["first"], 0
                self._further_rows.clear()
            self._row_count += 1
            if "run" in row:
                self._further_rows[row["run"]].append(row)
                continue
            is_uploaded = self._start_marker == self._uploaded_marker and self._row_count <= self._uploaded_row_count
            self._replay.replay_row(row, is_uploaded=is_uploaded)
        if is_final:
            self._replay.commit_summary()

    def finish_run(self, exit_code: int, timeout_seconds: int) -> None:
        """Finish the run, and record its row count if every upload succeeded. `timeout_seconds` is per artifact."""
        self._replay.finish_run(exit_code, timeout_seconds)
        if self._row_count:
            self._upload_log.record_entry(f"rows {self._run_id}", f"{self._start_marker} {self._row_count}")

    def list_uploaded_further_runs(self) -> list[int]:
        """Return the indices of the further runs that the destination has received."""
        keys = list(self._upload_log.entries)  # other threads add entries
        return [
            int(key.removeprefix(self._further_key_prefix)) for key in keys if key.startswith(self._further_key_prefix)
        ]

    def upload_further_runs(self, start_run: Callable[..., wandb.Run | None], timeout_seconds: int) -> list[Path]:
        """Send each further run that has new rows, and return the client's directories of those runs.

        Args:
            start_run: takes a run's index and its name, group and job type. Returns None if it has been deleted.
            timeout_seconds: for each artifact.
        """
        directories = []
        for index, rows in self._further_rows.items():
            key, version = f"{self._further_key_prefix}{index}", f"{self._start_marker} {len(rows)}"
            if self._upload_log.entries.get(key) == version:
                continue
            attributes = {name: value for row in rows for name, value in row.get("attributes", {}).items()}
            if run := start_run(index, **{name: attributes.get(name) for name in ("name", "group", "job_type")}):
                directories.append(Path(run.dir).parent)
                replay = RunReplay(run, *self._directories)
                for row in rows:
                    replay.replay_row(row)
                replay.commit_summary()
                replay.finish_run(max(row.get("exit_code", 0) for row in rows), timeout_seconds)
            self._upload_log.record_entry(key, version)
        return directories
