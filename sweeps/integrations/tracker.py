"""The driver's interface to W&B. The client runs in a child process, so that it cannot block or crash a sweep."""

import contextlib
import json
import math
import queue
import subprocess
import sys
import threading
import time
from typing import IO, Any, Self

import psutil

from sweeps import console
from sweeps.errors import InputError, SweepError
from sweeps.storage.sweep_directory import SweepDirectory, contains_sweep, format_command
from sweeps.system.processes import wait_or_kill
from sweeps.system.scratch import ScratchDirectory

UPLOAD_TIMEOUT_SECONDS = 22  # for all uploads that remain at the end of a sweep
INTERRUPT_TIMEOUT_SECONDS = 4
HEARTBEAT_TIMEOUT_SECONDS = 25  # since the follower's last message


class Tracker:
    """A context manager that runs the W&B follower process for a sweep.

    Args:
        overrides: A `mode`, `project` or `entity` that replaces the sweep's own, for `sweep sync`.
    """

    def __init__(self, sweep: SweepDirectory, **overrides: str | None) -> None:
        self._sweep = sweep
        run_config = sweep.run_config
        self._options = {"mode": run_config.wandb, "project": run_config.project, "entity": run_config.entity}
        self._options |= {name: value for name, value in overrides.items() if value}
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._exit_stack = contextlib.ExitStack()
        self._process: psutil.Popen | None = None
        self._is_online = self._is_done = False
        self._last_message_time = time.monotonic()
        self.first_error: str | None = None

    def __enter__(self) -> Self:
        if self._options["mode"] != "off":
            scratch = self._exit_stack.enter_context(ScratchDirectory())
            paths = {"sweep_directory": str(self._sweep.path), "scratch_directory": str(scratch.path)}
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", "sweeps.integrations.wandb.follower", json.dumps(paths | self._options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            threading.Thread(target=self._read_messages, args=[self._process.stdout], daemon=True).start()
        return self

    def _read_messages(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                self._messages.put(json.loads(line))
        self._messages.put({"exited": True})

    def poll_stop_requests(self) -> list[int]:
        """Handle the follower's messages, and return the numbers of the trials whose Stop button was pressed."""
        trial_numbers = []
        while not self._messages.empty():
            message = self._messages.get()
            self._last_message_time = time.monotonic()
            self._is_online = message.get("online", self._is_online)
            trial_numbers += message.get("stop", [])
            if "info" in message:
                console.log_info(f"W&B: {message['info']}")
            if "error" in message or ("exited" in message and not self._is_done):
                self._record_error(message.get("error", "the upload process exited unexpectedly"))
            self._is_done |= "done" in message or "exited" in message
        return trial_numbers

    def _record_error(self, error: str) -> None:
        if not self.first_error and self._options["mode"] != "sync":  # sync_sweep raises it instead
            command = format_command("sync", self._sweep.path)
            console.log_warning(f"W&B: {error}. The sweep is not affected. To upload it later, run `{command}`.")
        self.first_error = self.first_error or error

    def finish_uploads(self, timeout_seconds: float, *, is_finished: bool, is_exiting: bool = False) -> None:
        """Wait for the follower to close the remaining runs.

        Args:
            timeout_seconds: The limit for online runs.
            is_finished: Whether to mark the native W&B sweep as finished.
            is_exiting: Whether the limit applies to offline runs too, and expires without a warning.
        """
        if not self._process or self._is_done:
            return
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"finished\n" if is_finished else b"stopped\n")
        start_time = self._last_message_time = time.monotonic()
        while not self._is_done:
            now = time.monotonic()
            is_expired = (self._is_online or is_exiting) and now - start_time > timeout_seconds
            if is_expired or now - self._last_message_time > HEARTBEAT_TIMEOUT_SECONDS:
                if not is_exiting:
                    self._record_error("the upload timed out")
                self._is_done = True
            time.sleep(0.01)
            self.poll_stop_requests()

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            if self._process:
                try:
                    self.finish_uploads(INTERRUPT_TIMEOUT_SECONDS, is_finished=False, is_exiting=True)
                finally:
                    self._process.stdin.close()
                    wait_or_kill(self._process, timeout_seconds=2)


def sync_sweep(sweep: SweepDirectory, project: str | None, entity: str | None) -> int:
    """Upload a sweep and its confirmation trials, with no total timeout. Return the number of trials."""
    if sweep.state == "running":
        raise InputError("This sweep is still running. Sync it when it has ended.")
    with Tracker(sweep, mode="sync", project=project, entity=entity) as tracker:
        tracker.finish_uploads(math.inf, is_finished=sweep.state == "finished")
    if tracker.first_error:
        raise SweepError(f"W&B: {tracker.first_error}. No data is lost. Fix the cause, then run this command again.")
    trial_count = len(sweep.study.trials)
    if contains_sweep(sweep.confirmation_directory):
        trial_count += sync_sweep(SweepDirectory(sweep.confirmation_directory), project, entity)
    return trial_count
