"""A worker's handle on one trial process. It forwards commands to the process, and messages and output from it."""

import contextlib
import math
import os
import shutil
import signal
import threading
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path

from sweeps.protocol.channel import Channel, send_pickled
from sweeps.protocol.job import Job, JobResult, make_crash_result
from sweeps.protocol.messages import (
    CancelProcess,
    Command,
    ProbeGpu,
    ProcessMessage,
    TrialArchive,
    TrialOutput,
    redact_message,
)
from sweeps.redaction import StreamRedactor, get_redactor
from sweeps.worker.fork_server import ForkServer

OUTPUT_INTERVAL_SECONDS = 0.2
MAX_OUTPUT_BYTES = 2**20  # in each interval; earlier output is dropped
EXIT_TIMEOUT_SECONDS = 120  # for a probe, and for a trial's exit handlers


class TrialHandle:
    """Forks a trial process. The files that it saves in `local_staging_directory` are sent to the driver."""

    def __init__(
        self, process_id: int, server: ForkServer, channel: Channel, local_staging_directory: Path | None
    ) -> None:
        self._process_id, self._server, self._channel = process_id, server, channel
        self._staging_directory = local_staging_directory
        self._connection, child_connection = Pipe()
        self._output_descriptor, child_output = os.pipe()
        with child_connection, os.fdopen(child_output, "wb"):
            self._pid = server.fork_process(child_connection, child_output)
        os.set_blocking(self._output_descriptor, False)
        self._trial: int | None = None
        self._output = bytearray()
        self._last_output_time = 0.0
        self._is_output_truncated = False
        self._redactor = StreamRedactor()
        self._kill_deadline = math.inf
        self._exit_lock = threading.Lock()  # the pid may be reused once `has_exited` is set
        self.has_exited = False
        self.fetched_checkpoint: Path | None = None
        self.local_output_directory: Path | None = None  # set if the driver cannot access it

    def send_command(self, command: Command) -> None:
        if isinstance(command, Job):
            self._trial = command.trial
        with self._exit_lock, contextlib.suppress(OSError):
            if not self.has_exited:
                send_pickled(self._connection, command)
                if isinstance(command, CancelProcess) and command.should_interrupt:
                    os.kill(self._pid, signal.SIGTERM)
        if isinstance(command, CancelProcess):
            self._kill_deadline = time.monotonic() + command.grace_seconds
        elif isinstance(command, ProbeGpu):
            self._kill_deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS

    def forward_until_exit(self) -> None:
        """Forward messages and output. The last message is sent after the exit, when the process's memory is free."""
        last_message = None
        sources: list[Connection | int] = [self._connection, self._output_descriptor]
        with contextlib.suppress(EOFError, ConnectionError):
            while time.monotonic() < self._kill_deadline:
                ready = wait(sources, OUTPUT_INTERVAL_SECONDS)
                if self._output_descriptor in ready and not self._read_output():
                    sources.remove(self._output_descriptor)
                if time.monotonic() - self._last_output_time > OUTPUT_INTERVAL_SECONDS:
                    self._send_output()
                if self._connection in ready:
                    message = self._connection.recv()
                    if message.is_last:
                        last_message = message
                        self._kill_deadline = min(self._kill_deadline, time.monotonic() + EXIT_TIMEOUT_SECONDS)
                    else:
                        self._forward_message(message)
        with self._exit_lock:
            self.has_exited = True
        code = self._server.reap_process(self._pid)
        error = f"Its process exited with status {code}"
        if -code in set(signal.Signals):
            error = f"Its process was killed by {signal.Signals(-code).name}"
        self._forward_message(last_message or ProcessMessage(self._process_id, make_crash_result(error)))
        self._connection.close()
        os.close(self._output_descriptor)

    def _read_output(self) -> bool:
        """Return False at the end of the pipe."""
        with contextlib.suppress(BlockingIOError):
            chunk = os.read(self._output_descriptor, MAX_OUTPUT_BYTES)
            self._output += chunk
            self._is_output_truncated |= len(self._output) > MAX_OUTPUT_BYTES
            del self._output[:-MAX_OUTPUT_BYTES]
            return bool(chunk)
        return True

    def _send_output(self, *, is_final: bool = False) -> None:
        """Output is redacted here, since a secret may exist only in this node's environment."""
        if self._trial is None or not (self._output or is_final):
            return
        text = bytes(self._output)
        if self._is_output_truncated:
            self._redactor, text = StreamRedactor(), get_redactor().strip_partial_secret(text)
        if text := self._redactor.redact_chunk(text, is_final=is_final):
            self._channel.send_message(TrialOutput(self._trial, text))
        self._output.clear()
        self._last_output_time, self._is_output_truncated = time.monotonic(), False

    def _forward_message(self, message: ProcessMessage) -> None:
        payload = message.payload
        is_final = isinstance(payload, JobResult) and payload.process_state != "paused"
        self._read_output()
        self._send_output(is_final=is_final)
        if self.fetched_checkpoint and (message.report.epochs or isinstance(payload, JobResult)):
            self.fetched_checkpoint.unlink()
            self.fetched_checkpoint = None
        if is_final and (directory := self.local_output_directory) and directory.exists():
            archive = Path(shutil.make_archive(f"{directory}-{self._process_id}", "tar", directory))
            shutil.rmtree(directory)
            self._send_with_files(ProcessMessage(self._process_id, TrialArchive(archive.name)))
        self._send_with_files(redact_message(message))

    def _send_with_files(self, message: ProcessMessage) -> None:
        if self._staging_directory:
            for name in message.file_names:
                self._channel.send_file(self._staging_directory / name, name)
                (self._staging_directory / name).unlink()
        self._channel.send_message(message)
