"""The driver's side of executors whose workers connect to it, through a socket that only this user can open."""

import abc
import contextlib
import itertools
import os
import queue
import socket
import threading
import time
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from sweeps.errors import CheckpointWriteError, InputError, SweepError
from sweeps.executors.base import Executor, MessageHandler
from sweeps.executors.resources import Capacity, Resources, count_usable_cores, get_usable_gpus
from sweeps.protocol.channel import Channel
from sweeps.protocol.job import Job
from sweeps.protocol.messages import (
    CancelProcess,
    Command,
    FatalError,
    PrepareProcess,
    ProbeGpu,
    ProcessMessage,
    SetThreadCount,
    SweepData,
    TaskSource,
    WorkerDown,
    WorkerUp,
    get_package_version,
)
from sweeps.storage.config import RunConfig
from sweeps.system.gpus import get_device_order_variables, get_gpu_uuids
from sweeps.system.leases import DIRECTORY_VARIABLE, Claim, Lease, LeaseFile, list_core_ids
from sweeps.system.scratch import ScratchDirectory, get_socket_directory

POLL_SECONDS = 0.1
HEARTBEAT_TIMEOUT_SECONDS = 60  # a worker sends a heartbeat every second
START_TIMEOUT_SECONDS = 600
MAX_START_FAILURES = 3  # per worker, with no successful start in between
UNKNOWN_EXIT_REASON = "Its worker exited"


@dataclass
class _WorkerConnection:
    channel: Channel
    last_message_time: float
    outbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    is_up: bool = False

    def send_queued_messages(self) -> None:
        """Run in a thread, so that a frozen worker cannot block the driver."""
        while message := self.outbox.get():
            self.channel.send_message(message)


class ConnectedExecutor(Executor):
    is_cluster = False

    def __init__(self, run_config: RunConfig) -> None:
        self._run_config = run_config
        self._cleanup = contextlib.ExitStack()
        self.scratch_directory = self._cleanup.enter_context(ScratchDirectory()).path
        self._socket_directory = self._cleanup.enter_context(ScratchDirectory(parent=get_socket_directory())).path
        self._socket_path = str(self._socket_directory / "driver")
        listener = socket.create_server(self._socket_path, family=socket.AF_UNIX, backlog=4096)
        self._listener = self._cleanup.enter_context(listener)
        self._inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._connections: dict[str, _WorkerConnection] = {}
        self._connections_changed = threading.Condition()
        self._broadcasts: list[TaskSource | SweepData] = []
        self._gpu_ids: list[str] = []
        self.gpu_uuids: dict[str, str] = {}
        self.lease_file: LeaseFile | None = None  # None on a cluster
        self._last_poll_time = time.monotonic()
        self._last_worker_time = 0.0  # when a worker was last up
        self._start_failure_count = 0
        self._start_failure_reason = "No cause was reported."
        self._staging_directory: Path | None = None
        self._is_closed = False
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def get_capacity(self) -> Capacity:
        """Return the cores and GPUs that the sweep can use. Call it before `start_workers`."""
        self._gpu_ids = get_usable_gpus(self._run_config)
        self.gpu_uuids, core_count = get_gpu_uuids(self._gpu_ids), count_usable_cores()
        # The lease claims nothing yet, but makes a sweep that starts in the meantime prefer other GPUs.
        cores, gpus = Claim(list_core_ids(core_count)), Claim(tuple(self.gpu_uuids.values()))
        self.lease_file = LeaseFile(Lease(cores=cores, gpus=gpus))
        return Capacity(core_count, len(self._gpu_ids))

    @property
    def has_workers(self) -> bool:
        return bool(self._connections)

    @abc.abstractmethod
    def start_workers(self, resources: Resources) -> None:
        """Start workers, and replace any that exit."""

    def broadcast_message(self, message: TaskSource | SweepData) -> None:
        """Send `message` to every worker, including those that connect later."""
        with self._connections_changed:
            self._broadcasts.append(message)
            if isinstance(message, SweepData):
                self._staging_directory = Path(message.staging_directory)
            for connection in self._connections.values():
                connection.channel.download_directory = self._staging_directory
                connection.outbox.put(message)

    def get_trial_environment(self) -> dict[str, str] | None:
        """Return the environment variables of trials, or None if each uses those of its node."""
        lease_directory = self.scratch_directory / "leases"  # or a sweep inside a trial would wait for this one
        return {**os.environ, **get_device_order_variables(), DIRECTORY_VARIABLE: str(lease_directory)}

    def start_job(self, worker: str, job: Job) -> None:
        self._send_command(worker, job)

    def resume_job(self, worker: str, job: Job) -> None:
        self._send_command(worker, replace(job, has_process=True))

    def cancel_process(self, worker: str, command: CancelProcess) -> None:
        self._send_command(worker, command)

    def set_thread_count(self, worker: str, process_id: int, thread_count: int) -> None:
        self._send_command(worker, SetThreadCount(process_id, thread_count))

    def probe_gpu(self, worker: str, process_id: int) -> None:
        self._send_command(worker, ProbeGpu(process_id))

    def prepare_process(self, worker: str, process_id: int) -> None:
        self._send_command(worker, PrepareProcess(process_id))

    def _send_command(self, worker: str, command: Command) -> None:
        if connection := self._connections.get(worker):
            connection.outbox.put(command)

    def release_worker(self, worker: str) -> None:
        if connection := self._connections.get(worker):
            connection.channel.shut_down(socket.SHUT_WR)

    def poll_messages(self, handle_message: MessageHandler, timeout_seconds: float) -> None:
        worker, message = "", None
        with contextlib.suppress(queue.Empty):
            worker, message = self._inbox.get(timeout=max(0, min(timeout_seconds, POLL_SECONDS)))
        poll_time = time.monotonic()
        self.now += min(poll_time - self._last_poll_time, 1.0)  # a longer gap means that the driver was suspended
        self._last_poll_time = poll_time
        if message:
            self._dispatch_message(handle_message, worker, message)
        connections = list(self._connections.values())
        for connection in connections:
            if self.now - connection.last_message_time > HEARTBEAT_TIMEOUT_SECONDS:
                connection.channel.shut_down()
        if any(connection.is_up for connection in connections):
            self._last_worker_time = self.now
        elif not self.is_cluster and self.now - self._last_worker_time > START_TIMEOUT_SECONDS:
            raise SweepError(f"No worker started within {START_TIMEOUT_SECONDS} s. Check if importing the task hangs.")

    def _dispatch_message(self, handle_message: MessageHandler, worker: str, message: Any) -> None:
        if isinstance(message, OSError):
            raise message
        if isinstance(message, FatalError):
            raise (InputError if message.is_input_error else SweepError)(message.reason)
        if isinstance(message, WorkerDown) and not worker:  # it exited before it was up
            self._record_start_failure(message.reason)
            return
        if isinstance(message, WorkerUp):
            self._start_failure_count = 0
        handle_message(worker, message)

    def _record_start_failure(self, reason: str) -> None:
        self._start_failure_count += 1
        if reason != UNKNOWN_EXIT_REASON:
            self._start_failure_reason = reason
        if self._start_failure_count >= MAX_START_FAILURES * self.resources.worker_count:
            raise SweepError(f"Workers failed to start {self._start_failure_count} times. {self._start_failure_reason}")

    def _accept_connections(self) -> None:
        for name in (f"w{number}" for number in itertools.count(1)):
            try:
                client = Connection(self._listener.accept()[0].detach())
            except OSError:
                return
            with self._connections_changed:
                if self._is_closed:
                    return
                connection = _WorkerConnection(Channel(client, self._staging_directory), self.now)
                self._connections[name] = connection
                for message in self._broadcasts:
                    connection.outbox.put(message)
            threading.Thread(target=self._read_messages, args=[name, connection], daemon=True).start()
            threading.Thread(target=connection.send_queued_messages, daemon=True).start()

    def _read_messages(self, name: str, connection: _WorkerConnection) -> None:
        exit_reason = UNKNOWN_EXIT_REASON
        try:
            for message in connection.channel.iter_messages():
                if isinstance(message, WorkerDown):  # sent by the bridge, on behalf of a dead worker
                    exit_reason = message.reason
                    continue
                connection.last_message_time = self.now
                connection.is_up |= isinstance(message, WorkerUp)
                if isinstance(message, tuple):  # the handshake, in a form that every release can unpickle
                    self._check_version(name, *message)
                    continue
                for file_name in message.file_names if isinstance(message, ProcessMessage) else []:
                    with Path(self._staging_directory or "", file_name).open("rb") as file:
                        os.fsync(file.fileno())  # in this thread, so that neither a trial nor the tuner blocks
                self._inbox.put((name, message))
        except OSError as error:
            self._inbox.put((name, CheckpointWriteError(error.errno, error.strerror, str(self._staging_directory))))
        connection.outbox.put(None)
        connection.channel.shut_down()
        with self._connections_changed:
            del self._connections[name]
            self._connections_changed.notify_all()
        self._inbox.put((name if connection.is_up else "", WorkerDown(exit_reason)))

    def _check_version(self, name: str, host: str, version: str) -> None:
        if version != get_package_version():
            reason = f"{host} has labsweep {version}, but this machine has {get_package_version()}."
            self._inbox.put((name, FatalError(f"{reason} Install one version on every node.", is_input_error=True)))

    def close(self) -> None:
        """Disconnect the workers, which then end their processes and delete their files."""
        self._is_closed = True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as client:
            client.connect(self._socket_path)  # wakes `_accept_connections`
        self._listener.close()
        Path(self._socket_path).unlink(missing_ok=True)  # first, or the workers would connect again
        with self._connections_changed:
            for connection in self._connections.values():
                connection.channel.shut_down(socket.SHUT_WR)
            self._connections_changed.wait_for(lambda: not self._connections, timeout=3)
        if self.lease_file:
            self.lease_file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.close()
