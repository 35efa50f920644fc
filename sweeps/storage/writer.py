"""The driver's write access to a sweep directory. Nothing else changes its journal or checkpoints."""

import collections
import contextlib
import json
import secrets
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from sweeps.protocol.job import EpochReport
from sweeps.redaction import StreamRedactor, get_redactor
from sweeps.storage.codec import encode_event
from sweeps.storage.config import RunConfig, SweepConfig
from sweeps.storage.events import Event, Outcome, SweepCreated
from sweeps.storage.journal import JournalWriter
from sweeps.storage.output_directory import check_unused
from sweeps.storage.recorder import Recorder
from sweeps.storage.request_queue import list_requests, read_request
from sweeps.storage.state import TrialRecord
from sweeps.storage.sweep_directory import (
    INITIAL_WEIGHTS_NAME,
    JOURNAL_NAME,
    LOGGED_FILES,
    SweepDirectory,
    format_command,
    format_path,
)
from sweeps.system.files import PARTIAL_SUFFIX, write_atomically
from sweeps.tasks.tracking import TrackingConfig

MAX_LOG_BYTES = 5_000_000


class Writer(Recorder):
    """A recorder that holds the journal's lock. `start_time` is the monotonic time at which `clock` was zero."""

    def __init__(self, journal: JournalWriter, sweep: SweepDirectory, start_time: float) -> None:
        super().__init__(sweep.study, lambda: time.monotonic() - start_time)
        self._journal = journal
        self.sweep = sweep
        self.checkpoints = sweep.checkpoints
        self._log_redactors: dict[int, StreamRedactor] = collections.defaultdict(StreamRedactor)
        sweep.stop_request_path.unlink(missing_ok=True)
        for stale_directory in sweep.path.glob(f".{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        # The name is random, so that the surviving trials of a killed driver cannot write there.
        self.staging_directory = sweep.path / f".{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
        self.staging_directory.mkdir()

    @classmethod
    def create(
        cls,
        directory: Path,
        config: SweepConfig,
        run_config: RunConfig,
        initial_weights: bytes | None,
        start_time: float,
    ) -> Self:
        """Create a sweep in `directory`, which must be new or empty."""
        check_unused(directory)
        directory.mkdir(parents=True, exist_ok=True)
        journal = JournalWriter(directory / JOURNAL_NAME)
        try:
            check_unused(directory)  # another driver may have used it before we took the lock
            if initial_weights:
                write_atomically(directory / INITIAL_WEIGHTS_NAME, initial_weights)
            record = encode_event(SweepCreated(config=config, run_config=run_config))
            journal.append_record(record, time.monotonic() - start_time, 0)
            return cls(journal, SweepDirectory(directory), start_time)
        except BaseException:
            journal.close()
            raise

    @classmethod
    def reopen(cls, sweep: SweepDirectory, start_time: float) -> Self:
        """Lock an existing sweep. Its clock continues from its last event."""
        journal = JournalWriter(sweep.reader.path)
        try:
            sweep.refresh()
            return cls(journal, sweep, start_time - sweep.clock)
        except BaseException:
            journal.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            for number in list(self._log_redactors):
                self._flush_log(number)
        shutil.rmtree(self.staging_directory, ignore_errors=True)
        self._journal.close()

    def record_event(self, event: Event) -> None:
        """Append `event` and read it back, so that a running and a resumed sweep share one code path."""
        self.sweep.refresh()
        self._journal.append_record(encode_event(event), self.clock(), self.sweep.reader.offset)
        self.sweep.refresh()

    def import_requests(self) -> int:
        """Move the requests of `sweep add` into the journal, and return the number of new ones."""
        previous_count = len(self.study.request_ids)
        for path in list_requests(self.sweep.path):
            if path.stem not in self.study.request_ids:
                self.record_event(read_request(path))
            path.unlink()
        return len(self.study.request_ids) - previous_count

    def delete_directory(self) -> None:
        """Delete the directory of a sweep that has no results."""
        assert not self.study.epochs_run
        shutil.rmtree(self.sweep.path)

    def record_progress(
        self, number: int, report: EpochReport, outcome: Outcome | None = None, error: str | None = None
    ) -> None:
        """Move the report's files, append its event, then delete old files. A crash between steps loses nothing."""
        trial = self.study.trials[number]
        if weights := report.weights:
            self._move_staged_file(weights.file_name, self.checkpoints.get_weights_path(number, weights.epoch))
            self._move_staged_file(weights.model_file_name, self.checkpoints.get_model_path(number, weights.epoch))
        if report.checkpoint_name:
            epoch = report.epochs[-1]["epoch"] if report.epochs else trial.current_epoch
            self._move_staged_file(report.checkpoint_name, self.checkpoints.get_state_path(number, epoch))
        if outcome not in (None, "paused"):
            self._flush_log(number)
        revision = trial.revision
        super().record_progress(number, report, outcome, error)
        if report.file_names or trial.revision != revision:
            self._delete_obsolete_files(trial)

    def _move_staged_file(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.staging_directory / name).replace(path)

    def _delete_obsolete_files(self, trial: TrialRecord) -> None:
        paths = [self.checkpoints.get_state_path(trial.number, trial.checkpoint_epoch)]
        # A resumed trial may give other results, and its best epoch may then be one before the checkpoint.
        for last_epoch in {trial.checkpoint_epoch, trial.current_epoch, len(trial.history)}:
            if best := self.study.get_best_epoch(trial, last_epoch)[0]:
                paths.append(self.checkpoints.get_weights_path(trial.number, best["epoch"]))
                paths.append(self.checkpoints.get_model_path(trial.number, best["epoch"]))
        self.checkpoints.retain_files(trial.number, paths)

    def find_checkpoint(self, trial: TrialRecord) -> str | None:
        path = self.checkpoints.get_state_path(trial.number, trial.checkpoint_epoch)
        return str(path) if path.is_file() else None

    def retain_checkpoints(self, numbers: Collection[int]) -> None:
        self.checkpoints.retain_trials(numbers)

    def get_files_directory(self, number: int) -> str:
        return str(self.checkpoints.get_files_directory(number))

    def unpack_archive(self, number: int, file_name: str) -> None:
        directory = self.checkpoints.get_files_directory(number)
        shutil.rmtree(directory, ignore_errors=True)
        shutil.unpack_archive(self.staging_directory / file_name, directory, "tar", filter="data")
        (self.staging_directory / file_name).unlink()

    def get_tracking_config(self) -> TrackingConfig:
        options = self.sweep.run_config
        return TrackingConfig(
            sweep_id=self.sweep.config.id, mode=options.wandb, project=options.project, entity=options.entity
        )

    def record_logged_rows(self, number: int, rows: list[dict[str, Any]], staged_names: list[str]) -> None:
        for name in staged_names:  # DIGEST.SUFFIX
            (self.sweep.path / LOGGED_FILES).mkdir(parents=True, exist_ok=True)
            (self.staging_directory / name).replace(self.sweep.path / LOGGED_FILES / Path(name).stem)
        path = self.sweep.get_logged_rows_path(number)
        if rows[0].get("first"):
            path.unlink(missing_ok=True)
        with self.sweep.open_raw_log(path.name) as file:
            file.write("".join(f"{json.dumps(row)}\n" for row in get_redactor().redact_values(rows)).encode())

    def describe_debug_steps(self, number: int) -> str:
        command = format_command("debug", self.sweep.path, "--trial", number)
        return f"\n  log: {format_path(self.sweep.get_log_path(number))}\n  repeat it: {command}"

    def append_log(self, number: int, text: bytes) -> None:
        self._write_log(number, self._log_redactors[number].redact_chunk(text))

    def _flush_log(self, number: int) -> None:
        if (redactor := self._log_redactors.pop(number, None)) and (text := redactor.flush()):
            self._write_log(number, text)

    def _write_log(self, number: int, text: bytes) -> None:
        path = self.sweep.get_log_path(number)
        with self.sweep.open_raw_log(path.name) as file:
            file.write(text)
        if path.stat().st_size > MAX_LOG_BYTES:  # keep the end, which has any error
            write_atomically(path, b"[earlier output dropped]\n" + path.read_bytes()[-MAX_LOG_BYTES // 2 :])
