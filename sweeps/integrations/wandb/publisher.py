"""Synchronizes W&B with the journal: tracks which runs are stale, and uploads each in a thread pool."""

import re
import shutil
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import wandb

from sweeps.integrations.wandb.logged_rows import get_file_size
from sweeps.integrations.wandb.native_sweep import NativeSweep
from sweeps.integrations.wandb.runs import (
    REQUEST_TIMEOUT_SECONDS,
    SUPERSEDED,
    Destination,
    TrialRun,
    TrialSnapshot,
    is_deleted_run_error,
    make_further_id_prefix,
    make_run_id,
)
from sweeps.integrations.wandb.saved_view import save_view
from sweeps.integrations.wandb.upload_log import UploadLog
from sweeps.storage.sweep_directory import LOGGED_FILES, SweepDirectory
from sweeps.system.files import link_or_copy, write_atomically

UPLOAD_THREAD_COUNT = 12  # opening or closing an online run is I/O-bound
RETRY_INTERVAL_SECONDS = 60
MAX_NEW_RUN_IDS = 2  # a copy of the sweep directory may have no record of an earlier deletion


def _is_timeout_error(error: Exception) -> bool:
    """HTTP 409 means a deleted run, although the client retries it until the timeout."""
    message = str(error).lower()
    return bool(re.search("timed out|timeout|deadline exceeded", message)) and "http 409" not in message


class Publisher:
    """Uploads a sweep's trials to `destination`.

    Args:
        send_message: Sends its keyword arguments to the driver.
        skip_uploaded: Whether to skip the runs that the upload log lists as up to date.
    """

    def __init__(
        self,
        sweep: SweepDirectory,
        destination: Destination,
        send_message: Callable[..., None],
        report_error: Callable[[BaseException], None],
        *,
        skip_uploaded: bool,
    ) -> None:
        self._sweep = sweep
        self._destination = destination
        self._send_message = send_message
        self._report_error = report_error
        self._skip_uploaded = skip_uploaded
        self._is_online = destination.mode == "online"
        self._thread_pool = ThreadPoolExecutor(UPLOAD_THREAD_COUNT if self._is_online else 1)
        # These six are keyed by trial number.
        self._stale_trials = set(range(len(sweep.study.trials)))
        self._open_runs: dict[int, TrialRun] = {}
        self._sweep_ids_at_open: dict[int, str | None] = {}
        self._uploads: dict[int, Future[None]] = {}
        self._logged_bytes: dict[int, int] = {}
        self._retry_times: dict[int, float] = {}
        self._pareto_front: set[int] = set()
        self._best_trial = sweep.export_event.trial if sweep.export_event else None
        self._view_version: tuple[int, ...] | None = None
        self._view_message = ""
        self._native_sweep: NativeSweep | None = None
        self._published_sweep_id: str | None = None  # the native sweep of the runs uploaded so far
        self._upload_log: UploadLog  # assigned by _connect_destination
        self._is_connected = False
        self._next_connect_time = 0.0

    def _connect_destination(self) -> None:
        if not self._is_online:
            self._upload_log = UploadLog(self._sweep, "offline")
            return
        api = wandb.Api(timeout=REQUEST_TIMEOUT_SECONDS)
        entity = self._destination.entity or api.default_entity
        self._destination = replace(self._destination, entity=entity)
        self._upload_log = UploadLog(self._sweep, f"{api.settings['base_url']}/{entity}/{self._destination.project}")
        self._published_sweep_id = self._upload_log.entries.get("sweep")
        self._native_sweep = NativeSweep(self._sweep, self._destination, self._upload_log, self._send_message)
        if self._sweep.state == "running":
            self._native_sweep.set_state(is_finished=False)

    def publish_changes(self, *, is_final: bool) -> None:
        """Read the journal and start the uploads that are due. `is_final` also closes running trials' runs."""
        sweep = self._sweep
        awaited_space = sweep.config.awaits_space
        sweep.refresh()
        if self._native_sweep and awaited_space and not sweep.config.awaits_space:
            self._native_sweep.create_if_missing()
        self._stale_trials |= sweep.changed_trials
        if sweep.changed_trials:
            front = set(sweep.study.find_pareto_front())
            self._stale_trials |= front ^ self._pareto_front
            self._pareto_front = front
        sweep.changed_trials.clear()
        if (export := sweep.export_event) and export.trial != self._best_trial:
            self._stale_trials |= {number for number in (export.trial, self._best_trial) if number is not None}
            self._best_trial = export.trial
        self._mark_trials_with_new_rows(list(self._open_runs))
        if not self._is_connected:
            if not is_final and time.monotonic() < self._next_connect_time:
                return
            self._next_connect_time = time.monotonic() + RETRY_INTERVAL_SECONDS
            self._connect_destination()
            self._is_connected = True
        self._collect_uploads()
        if self._native_sweep and self._native_sweep.id not in (None, self._published_sweep_id):
            self._published_sweep_id = self._native_sweep.id  # every run must be moved to the new sweep
            self._skip_uploaded = False
            self._stale_trials |= set(range(len(sweep.study.trials)))
        deferred_trials = {
            number for number, retry_time in self._retry_times.items() if is_final or time.monotonic() < retry_time
        }
        pending_trials = self._stale_trials | set(self._open_runs) if is_final else self._stale_trials
        for number in sorted(pending_trials - deferred_trials):
            self._submit_upload(number, is_final)
        self._update_view(is_final)
        if self._best_trial in self._uploads or (self._uploads and LOGGED_FILES.exists()):
            self._send_message(heartbeat=True)  # a large artifact can take longer than the heartbeat timeout

    def flush_runs(self, *, is_finished: bool) -> None:
        """Upload and close all runs, with one more attempt for each that has failed."""
        self._retry_times.clear()
        self._mark_trials_with_new_rows(list(self._logged_bytes))
        self.publish_changes(is_final=True)
        while self._uploads or self._stale_trials - set(self._retry_times):
            time.sleep(0.01)
            self.publish_changes(is_final=True)
        if is_finished and self._native_sweep:
            self._native_sweep.set_state(is_finished=True)

    def _mark_trials_with_new_rows(self, numbers: list[int]) -> None:
        for number in numbers:
            if get_file_size(self._sweep.get_logged_rows_path(number)) != self._logged_bytes[number]:
                self._stale_trials.add(number)

    def _collect_uploads(self) -> None:
        for number, upload in list(self._uploads.items()):
            if upload.done():
                del self._uploads[number]
                self._retry_times.pop(number, None)
                if error := upload.exception():
                    self._open_runs.pop(number, None)
                    self._stale_trials.add(number)
                    self._retry_times[number] = time.monotonic() + RETRY_INTERVAL_SECONDS
                    self._report_error(error)

    def _submit_upload(self, number: int, is_final: bool) -> None:
        trial = self._sweep.study.trials[number]
        keep_open = trial.state == "running" and not is_final
        if number in self._uploads or len(self._uploads) >= 2 * UPLOAD_THREAD_COUNT:
            return
        if keep_open and not self._is_online:  # an offline run cannot be reopened, so it is written after each job
            return
        if keep_open and self._sweep.config.fixed_names is not None and not trial.history:
            return  # an Optuna objective may not use every proposed value, and a run's config cannot lose a key
        self._stale_trials.discard(number)
        snapshot = TrialSnapshot.from_record(self._sweep, trial)
        self._logged_bytes[number] = snapshot.logged_bytes
        if trial.state == "running" and is_final:
            snapshot = replace(snapshot, trial=replace(snapshot.trial, state="paused"))
        is_uploaded = self._skip_uploaded and self._upload_log.entries.get(snapshot.key) == snapshot.version
        if number in self._open_runs or not is_uploaded:
            self._uploads[number] = self._thread_pool.submit(self._upload_trial, snapshot, keep_open)

    def _upload_trial(self, snapshot: TrialSnapshot, keep_open: bool) -> None:
        number = snapshot.trial.number
        for revision in range(snapshot.revision):
            self._mark_superseded(replace(snapshot, revision=revision))
        sweep_id = self._native_sweep.id if self._native_sweep else None
        # A run can join a native sweep only when it is opened.
        if number in self._open_runs and self._sweep_ids_at_open[number] != sweep_id:
            self._finish_run(snapshot)
        if number not in self._open_runs:
            self._sweep_ids_at_open[number] = sweep_id
            self._open_runs[number] = self._open_run(snapshot)
            if self._is_online:
                self._upload_log.record_entry(snapshot.key, "open")
        run = self._open_runs[number]
        run.log_snapshot(snapshot, is_final=not keep_open)
        if keep_open:
            return
        try:
            self._finish_run(snapshot)
        except TimeoutError:
            if not run.has_outgrown_timeout():
                raise
            self._upload_trial(snapshot, keep_open)  # opens the run again, with a timeout for all of its files
            return
        self._upload_log.record_entry(snapshot.key, snapshot.version)
        self._send_message(heartbeat=True)

    def _finish_run(self, snapshot: TrialSnapshot) -> None:
        for run_directory in self._open_runs.pop(snapshot.trial.number).finish_run(snapshot):
            if not self._is_online:
                self._store_offline_run(run_directory)
            shutil.rmtree(run_directory, ignore_errors=True)

    def _open_run(self, snapshot: TrialSnapshot) -> TrialRun:
        """A deleted run gets a new id. After any other rejection, retry once, and then without the native sweep."""
        native_sweep = self._native_sweep
        deletions_key = f"deletions {snapshot.key}"
        deletion_count = logged_deletion_count = int(self._upload_log.entries.get(deletions_key, 0))
        sweep_id = initial_sweep_id = native_sweep.id if native_sweep else None
        has_retried = False
        while True:
            try:
                run = TrialRun(
                    self._sweep,
                    snapshot,
                    self._destination,
                    deletion_count=deletion_count,
                    sweep_id=sweep_id,
                    on_stop=lambda: self._send_message(stop=[snapshot.trial.number]),
                    upload_log=self._upload_log,
                )
                break
            except wandb.Error as error:
                if not native_sweep or _is_timeout_error(error):
                    raise
                uses_initial_sweep = bool(sweep_id) and sweep_id == initial_sweep_id
                if uses_initial_sweep:
                    native_sweep.replace_if_deleted(sweep_id)
                if uses_initial_sweep and native_sweep.id != sweep_id:  # the sweep was deleted, but maybe not the run
                    sweep_id = native_sweep.id
                elif is_deleted_run_error(error) and deletion_count < logged_deletion_count + MAX_NEW_RUN_IDS:
                    deletion_count += 1
                elif not has_retried:
                    has_retried = True
                elif sweep_id:
                    sweep_id = None
                else:
                    raise
            self._send_message(heartbeat=True)
        if deletion_count != logged_deletion_count:
            self._upload_log.record_entry(deletions_key, str(deletion_count))
        return run

    def _mark_superseded(self, snapshot: TrialSnapshot) -> None:
        for run_id in (make_run_id(self._sweep, snapshot), f"{make_further_id_prefix(self._sweep, snapshot)}*"):
            pattern = self._get_offline_run_directory(run_id)
            for directory in pattern.parent.glob(pattern.name):
                shutil.rmtree(directory, ignore_errors=True)
        if self._is_online and self._upload_log.entries.get(snapshot.key, SUPERSEDED) != SUPERSEDED:
            run = self._open_runs.pop(snapshot.trial.number, None) or self._open_run(snapshot)
            run.finish_superseded()
            self._upload_log.record_entry(snapshot.key, SUPERSEDED)

    def _get_offline_run_directory(self, run_id: str) -> Path:
        """The name has the sweep's creation time, not the run's, so a promoted trial overwrites its earlier run."""
        timestamp = self._sweep.config.created.replace("-", "").replace(":", "").replace("T", "_")[:15]
        return self._sweep.path / "wandb" / f"offline-run-{timestamp}-{run_id}"

    def _store_offline_run(self, run_directory: Path) -> None:
        (run_file,) = run_directory.glob("run-*.wandb")
        target = self._get_offline_run_directory(run_file.stem.removeprefix("run-"))
        write_atomically(target / run_file.name, run_file.read_bytes())
        shutil.copytree(run_directory / "files", target / "files", copy_function=link_or_copy, dirs_exist_ok=True)

    def _update_view(self, is_final: bool) -> None:
        """Save the view at the start, once the metric names are known, and whenever the trial count changes."""
        trial_count = self._sweep.run_config.trials or (len(self._sweep.study.trials) if is_final else 0)
        # Without a metric, the first epoch is a whole trial. Until then, save each time the logged rows double in size.
        version: tuple[int, ...] = (
            trial_count,
            -1 if self._sweep.study.epochs_run else sum(self._logged_bytes.values()).bit_length(),
        )
        version += (len(self._sweep.config.space),)
        if not self._is_online or version == self._view_version:
            return
        try:
            message = url = save_view(self._sweep, self._destination, self._upload_log.entries.get("view"))
            self._upload_log.record_entry("view", url)
        except Exception:  # a failed view must not block the runs
            traceback.print_exc()
            message = "the runs are logged, but the view that compares them could not be saved; see logs/wandb.log."
        if message != self._view_message:
            self._send_message(info=message)
        self._view_version, self._view_message = version, message
