"""Runs in the trial's process: reads a program's output and its hooks' messages, and suspends it at a rung."""

import contextlib
import json
import multiprocessing.util
import os
import select
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from sweeps.credentials import KEYWORD_PATTERN, find_secrets
from sweeps.errors import ProgramError, TrialUsageError
from sweeps.programs.event_files import find_event_files
from sweeps.programs.message_router import MessageRouter
from sweeps.programs.metric_pattern import find_required_text
from sweeps.programs.metric_sources import MetricReport
from sweeps.programs.program_output import ProgramOutput
from sweeps.programs.site.labsweep_hooks.connection import ACKNOWLEDGEMENT, RELEASE_REQUEST
from sweeps.programs.site.labsweep_hooks.observers import MONITOR_VARIABLE
from sweeps.programs.wandb_environment import WandbEnvironment
from sweeps.redaction import get_registered_redactor, register_secrets
from sweeps.space.objective import Objective
from sweeps.tasks.trial import Trial

EXIT_TIMEOUT_SECONDS = 3
MESSAGE_TIMEOUT_SECONDS = 0.5  # from a line of output to the message about it, which only Python's streams send
RELEASE_TIMEOUT_SECONDS = 30


class ProgramProcess(Protocol):
    returncode: Any

    def poll(self) -> int | None: ...


@contextlib.contextmanager
def open_monitor(
    trial: Trial,
    *,
    objective: Objective,
    pattern: str | None,
    config: Mapping[str, Any],
    project_directory: Path,
    working_directory: Path,
    on_report: Callable[[], None] = lambda: None,
) -> Iterator["ProgramMonitor"]:
    """Create the socket and the temporary files for one run of a program.

    Args:
        trial: receives the reports.
        objective: that of the sweep. Its metric is empty if it has none.
        pattern: `metric.pattern`, if the metric is read from the output.
        config: the parameters, for `wandb.config`.
        project_directory: the user's project, which may have W&B settings.
        working_directory: where the program runs.
        on_report: called before each report of the metric, and so before any pause.
    """
    with (
        tempfile.TemporaryDirectory(dir=multiprocessing.util.get_temp_dir(), ignore_cleanup_errors=True) as directory,
        socket.create_server(socket_path := f"{directory}/s", family=socket.AF_UNIX) as listener,
    ):
        client = WandbEnvironment(trial.context.tracking, trial.number, config, project_directory, Path(directory))
        hook_settings = {
            "socket_path": socket_path,
            "wandb": client.hook_settings,
            "pattern": pattern,
            "required_text": find_required_text(pattern or ""),
            "credential_pattern": KEYWORD_PATTERN.pattern,
            "inherited_variables": [*os.environ, *client.variables],
        }
        (settings_path := Path(directory, "hooks.json")).write_text(json.dumps(hook_settings), encoding="utf-8")
        yield ProgramMonitor(trial, objective, pattern, listener, client, settings_path, working_directory, on_report)


class ProgramMonitor:
    """Created by `open_monitor`. `environment` has the variables to add to the program's."""

    def __init__(
        self,
        trial: Trial,
        objective: Objective,
        pattern: str | None,
        listener: socket.socket,
        client: WandbEnvironment,
        settings_path: Path,
        working_directory: Path,
        on_report: Callable[[], None],
    ) -> None:
        self._trial, self._metric, self._listener, self._on_report = trial, objective.metric, listener, on_report
        self._working_directory = working_directory
        self._start_time = settings_path.stat().st_mtime  # by the clock that dates files
        self._earlier_processes = set(psutil.Process().children(recursive=True))
        self._connections: dict[socket.socket, bytearray] = {}  # each with its unacknowledged message
        self._output = ProgramOutput(pattern)
        self._router = MessageRouter(
            objective=objective,
            has_pattern=bool(pattern),
            environment=client,
            staging_directory=trial.context.staging_directory,
            write_row=self._write_row,
            send_report=self._send_report,
            warn=trial.context.log_warning,
        )
        self.environment = client.variables | {MONITOR_VARIABLE: str(settings_path)}

    def run(self, start_program: Callable[[int], ProgramProcess]) -> None:
        """Monitor a program until it exits or its trial ends. `start_program` gets the descriptor for its output.

        Raises:
            ProgramError: the exit status is not 0.
            TrialUsageError: the program never gave the metric.
        """
        self._output_descriptor, child_descriptor = os.pipe()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, self._output_descriptor)
            cleanup.callback(self._output.write_chunk, b"", is_final=True)
            with os.fdopen(child_descriptor, "wb"):
                self._program = start_program(child_descriptor)
            cleanup.callback(self._router.close_runs)
            cleanup.callback(self._terminate_program)
            self._trial.context.set_pause_context(self._suspend_processes)
            self._read_until_exit()
            self._router.report_remaining_rows()
            if exit_status := self._program.returncode:
                raise ProgramError(exit_status, self._output.format_tail())
            self._require_metric()
            if (value := self._router.selector.assigned_value) is not None:
                self._trial.context.record_final_value(value)

    def _require_metric(self) -> None:
        selector = self._router.selector
        if selector.has_reported or not self._metric:
            return
        if message := self._output.describe_missing_match():
            raise TrialUsageError(message)
        for directory in dict.fromkeys([self._trial.folder, self._working_directory]):
            self._router.report_event_files(find_event_files(directory, self._start_time))
            if selector.has_reported:
                return
        raise TrialUsageError(selector.describe_missing_metric())

    def _read_until_exit(self) -> None:
        sources: list[Any] = [self._output_descriptor, self._listener]
        while True:
            has_exited = self._program.poll() is not None
            waiting = self._get_waiting_connections()
            timeout = 0 if has_exited or waiting else 0.1 if self._output_descriptor in sources else 0.002
            ready = select.select([*sources, *self._connections], [], [], timeout)[0]
            if self._output_descriptor in ready:  # first, since an "output" message waits for it to be read
                if chunk := self._read_output():
                    self._report_matches(chunk)
                else:
                    sources.remove(self._output_descriptor)
            elif waiting:
                self._acknowledge_message(waiting[0])
            elif ready:
                self._read_socket(ready[0])
            elif has_exited:
                self._report_matches(b"\n")
                return

    def _read_output(self) -> bytes:
        self._output.write_chunk(chunk := os.read(self._output_descriptor, 2**16))
        return chunk

    def _report_matches(self, chunk: bytes) -> None:
        for value in self._output.find_values(chunk):
            self._router.add_output_value(value)
        if not self._metric:
            self._trial.report()  # the program may have no other heartbeat

    def _get_waiting_connections(self) -> list[socket.socket]:
        return [connection for connection, message in self._connections.items() if message.endswith(b"\n")]

    def _read_socket(self, connection: socket.socket) -> None:
        if connection is self._listener:
            self._connections[self._listener.accept()[0]] = bytearray()
            return
        received = b""
        with contextlib.suppress(ConnectionError):
            received = connection.recv(2**20)
        if not received:
            connection.close()
            del self._connections[connection]
            return
        self._connections[connection].extend(received)

    def _acknowledge_message(self, connection: socket.socket) -> None:
        self._handle_message(json.loads(buffer := self._connections[connection]))
        buffer.clear()
        with contextlib.suppress(OSError):
            connection.send(ACKNOWLEDGEMENT)

    def _handle_message(self, message: dict[str, Any]) -> None:
        if "environment" in message:
            register_secrets(find_secrets(message["environment"]))
        elif message["type"] != "output":
            self._router.handle_message(message)
            self._trial.report()  # a heartbeat, which also sends the recorded rows when they are due

    def _write_row(self, row: dict[str, Any], staged_names: Sequence[str]) -> None:
        self._trial.context.log_row(get_registered_redactor().redact_values(row), staged_names)

    def _send_report(self, report: MetricReport) -> None:
        if self._metric in report.values:
            self._on_report()
            self._trial.context.describe_next_report(step=report.step, summary=report.summary)
        self._trial.report(**report.values)

    def _get_processes(self) -> list[psutil.Process]:
        """Not just the process group: torchrun, for one, puts its workers in sessions of their own."""
        descendants = psutil.Process().children(recursive=True)
        return [process for process in descendants if process not in self._earlier_processes]

    def _release_gpu_memory(self) -> None:
        """Ask each process that is blocked on a message to free torch's cached GPU memory, and wait until it has."""
        while not self._get_waiting_connections() and self._program.poll() is None:
            if not (ready := select.select([self._listener, *self._connections], [], [], MESSAGE_TIMEOUT_SECONDS)[0]):
                return
            self._read_socket(ready[0])
        for connection in self._get_waiting_connections():
            with contextlib.suppress(OSError):
                connection.send(RELEASE_REQUEST)
                if select.select([connection], [], [], RELEASE_TIMEOUT_SECONDS)[0]:
                    connection.recv(len(RELEASE_REQUEST))

    @contextlib.contextmanager
    def _suspend_processes(self) -> Iterator[None]:
        if self._trial.device.type == "cuda":
            self._release_gpu_memory()
        _signal_processes(processes := self._get_processes(), psutil.Process.suspend)
        try:
            yield
        finally:
            _signal_processes(processes, psutil.Process.resume)

    def _terminate_program(self) -> None:
        awaits_acknowledgement = any(self._connections.values())  # it exits when the connection closes instead
        for connection in self._connections:
            connection.close()
        if self._program.poll() is None:
            if not awaits_acknowledgement:
                _signal_processes(self._get_processes(), psutil.Process.terminate)
            deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
            while self._program.poll() is None and time.monotonic() < deadline:
                if not (select.select([self._output_descriptor], [], [], 0.01)[0] and self._read_output()):
                    time.sleep(0.002)
        _signal_processes(self._get_processes(), psutil.Process.kill)


def _signal_processes(processes: list[psutil.Process], send_signal: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            send_signal(process)
