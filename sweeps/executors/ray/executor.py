"""The executor whose workers Ray Tune reserves, schedules and restarts.

Ray runs in a child process, the bridge. If Ray hangs, exits, prints, changes the environment or handles
signals there, the driver can still record, report and stop.
"""

import pickle
import queue
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from typing import Any
from urllib.parse import urlsplit

import psutil

from sweeps import console
from sweeps.errors import InputError, SweepError
from sweeps.executors.base import MessageHandler
from sweeps.executors.connected import ConnectedExecutor
from sweeps.executors.resources import Capacity, Resources, allocate_resources
from sweeps.protocol.channel import Channel
from sweeps.protocol.messages import FatalError, Notice, WorkerLimit
from sweeps.storage.config import RunConfig
from sweeps.system import slurm
from sweeps.system.files import write_atomically
from sweeps.system.processes import kill_session, wait_or_kill

CONNECT_TIMEOUT_SECONDS = 8
HEAD_TIMEOUT_SECONDS = 45
NOTICE_DELAY_SECONDS = 12
REQUEST_FILE_NAME = "request"  # beside the driver's socket: the WorkerRequest for a private Ray, and for its restarts


@dataclass(frozen=True)
class ConnectRequest:
    """The first message to the bridge. If neither field has an address, the bridge starts a private Ray."""

    run_config: RunConfig
    slurm_head_address: str | None  # at which to start a head for the allocation's nodes


@dataclass(frozen=True)
class WorkerRequest:
    resources: Resources
    gpu_ids: list[str]  # for a private Ray


def check_address(address: str) -> None:
    """Raise InputError if `address` is unreachable. Ray would retry it for many minutes."""
    if address == "auto":
        return
    if "://" in address:
        raise InputError(
            f"--address {address} is for Ray's client or its job server. Run the sweep on one of the "
            "cluster's nodes, with the HOST:PORT that `ray start --head` printed."
        )
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Ray cluster at {address}: {error}. Give the HOST:PORT that `ray start --head` printed."
        ) from None


class RayTuneExecutor(ConnectedExecutor):
    """Starts the bridge on construction, so that Ray starts while the driver imports the task."""

    def __init__(self, run_config: RunConfig) -> None:
        if run_config.address:
            check_address(run_config.address)
        super().__init__(run_config)
        is_on_slurm = not run_config.address and slurm.has_other_nodes()
        self.is_cluster = is_on_slurm or bool(run_config.address)
        request = ConnectRequest(run_config, slurm.find_head_address() if is_on_slurm else None)
        parent_connection, child_connection = Pipe()
        arguments = [str(child_connection.fileno()), str(self._socket_directory), self._socket_path]
        with child_connection, (self.scratch_directory / "ray.log").open("wb") as log:
            self._bridge = psutil.Popen(
                [sys.executable, "-P", "-m", "sweeps.executors.ray.bridge", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,  # only the driver receives the terminal's signals
            )
        self._channel = Channel(parent_connection)
        self._channel.send_message(request)
        self._last_heartbeat_time: float | None = None
        self._last_notice_time = -1.0
        self._max_worker_count = sys.maxsize
        self._other_accounts: list[str] = []
        self._bridge_monitor = threading.Thread(target=self._read_bridge_messages, daemon=True)
        self._bridge_monitor.start()

    def _read_bridge_messages(self) -> None:
        for message in self._channel.iter_messages():
            self._inbox.put(("", message))
        self._inbox.put(("", FatalError("Ray has stopped, or its head node has.")))
        wait_or_kill(self._bridge, timeout_seconds=4)
        kill_session(self._bridge.pid)  # Ray's agents outlive a bridge that was killed

    def get_capacity(self) -> Capacity:
        if not self.is_cluster:
            return super().get_capacity()
        address = self._run_config.address
        error = f"No Ray cluster answered at {address} in {HEAD_TIMEOUT_SECONDS} s. Check the address and the token."
        while True:
            try:
                _, message = self._inbox.get(timeout=HEAD_TIMEOUT_SECONDS if address else None)
            except queue.Empty:
                raise InputError(error) from None
            if isinstance(message, Capacity):
                return message
            if not isinstance(message, Notice):
                raise InputError(message.reason)
            console.log_info(message.text)
            error = "The cluster's head has stopped answering."

    def get_trial_environment(self) -> dict[str, str] | None:
        return None if self.is_cluster else super().get_trial_environment()

    def start_workers(self, resources: Resources) -> None:
        self.resources = resources
        self._request_workers(min(resources.worker_count, self._max_worker_count))

    def _request_workers(self, worker_count: int) -> None:
        request = WorkerRequest(replace(self.resources, worker_count=worker_count), self._gpu_ids)
        if self.is_cluster:
            self._channel.send_message(request)
        else:
            write_atomically(self._socket_directory / REQUEST_FILE_NAME, pickle.dumps(request))

    def set_worker_demand(self, worker_count: int | None) -> None:
        if (max_worker_count := worker_count or sys.maxsize) != self._max_worker_count:
            self._max_worker_count = max_worker_count
            self.start_workers(self.resources)

    def poll_messages(self, handle_message: MessageHandler, timeout_seconds: float) -> None:
        super().poll_messages(handle_message, timeout_seconds)
        if self._last_heartbeat_time is not None and self.now - self._last_heartbeat_time > HEAD_TIMEOUT_SECONDS:
            raise SweepError(f"Ray's head has not answered for {HEAD_TIMEOUT_SECONDS} s.")
        is_waiting = not self.has_workers and self.now - self._last_worker_time > NOTICE_DELAY_SECONDS
        if self.is_cluster and is_waiting and self._last_notice_time < self._last_worker_time:
            self._last_notice_time = self.now
            cpus, gpus = self.resources.cpus, self.resources.gpus
            demand = f"{cpus:g} CPU and {gpus:g} GPU" if gpus else f"{cpus:g} CPU"
            text = f"Waiting for the cluster to have {demand} free; `ray status` shows what is in use."
            if self._other_accounts:
                text += f" It runs sweeps of {', '.join(self._other_accounts)}."
            handle_message("", Notice(text))

    def _dispatch_message(self, handle_message: MessageHandler, worker: str, message: Any) -> None:
        if isinstance(message, WorkerLimit):
            self.worker_limit, self._other_accounts = message.worker_count, message.other_accounts
            return
        if not isinstance(message, Capacity):
            super()._dispatch_message(handle_message, worker, message)
            return
        self._last_heartbeat_time = self.now
        if self.is_cluster:
            resources = allocate_resources(self._run_config, message, self.resources)
            if resources != self.resources:
                self.start_workers(resources)

    def close(self) -> None:
        """End the bridge and all of its descendants, which hold no state that needs saving."""
        super().close()
        self._channel.shut_down()
        self._bridge_monitor.join()
