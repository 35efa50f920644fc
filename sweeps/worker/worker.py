"""A group of workers: it makes the task and its data available on its node, and executes the driver's commands."""

import contextlib
import hashlib
import os
import queue
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import filelock

from sweeps.errors import InputError, SweepError
from sweeps.protocol.channel import Channel
from sweeps.protocol.job import Job
from sweeps.protocol.messages import (
    Command,
    FatalError,
    PrepareProcess,
    ProbeGpu,
    SweepData,
    TaskSource,
    WorkerUp,
    get_package_version,
)
from sweeps.redaction import redact_text
from sweeps.system.files import get_file_version, write_atomically
from sweeps.system.gpus import MIG_REMEDY, PCI_DEVICE_ORDER, is_mig_device
from sweeps.system.memory import measure_host_memory
from sweeps.system.openmp import get_wait_variables
from sweeps.system.scratch import ScratchDirectory, get_socket_directory
from sweeps.worker.fork_server import ForkServer
from sweeps.worker.trial_handle import TrialHandle

HEARTBEAT_SECONDS = 1
REAL_HOME_VARIABLE = "LABSWEEP_REAL_HOME"  # set where we start Ray with another HOME
# The rank and size of a Slurm or MPI launch. Lightning and Accelerate would treat a trial as one of its ranks.
LAUNCHER_VARIABLE = re.compile(
    r"SLURM_(NTASKS|NPROCS|NTASKS_PER_NODE|PROCID|LOCALID)|MPI_LOCAL(RANKID|NRANKS)|OMPI_UNIVERSE_SIZE"
    r"|(PMI|PMIX|OMPI_COMM_WORLD|MV2_COMM_WORLD|JSM_NAMESPACE)_.*"
)


def remove_launcher_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not LAUNCHER_VARIABLE.fullmatch(name)}


def serve_driver(connections: Sequence[Connection], *, host: str, gpu_ids: str | None) -> None:
    """Execute commands until one of `connections` closes, then end every process that was started.

    Args:
        connections: One to the driver for each worker. The workers share a fork server.
        host: The name of this node, for messages.
        gpu_ids: The value of CUDA_VISIBLE_DEVICES for trials, or None to train on the CPU.
    """
    with contextlib.ExitStack() as cleanup:
        scratch_directory = cleanup.enter_context(ScratchDirectory()).path
        channels = [Channel(connection, scratch_directory) for connection in connections]
        handshake = host, get_package_version()  # a plain tuple, which every release can unpickle
        for channel in channels:
            cleanup.callback(channel.shut_down)
            channel.send_message(handshake)
        identity = WorkerUp(host=host, gpu_id=gpu_ids)
        _WorkerGroup(channels, identity, cleanup.enter_context(contextlib.ExitStack())).serve_until_closed()


def _locate_sources(source: TaskSource, copy_directory: Path) -> TaskSource:
    """Use the user's files if this node has identical ones. Otherwise write `source.sources` to `copy_directory`."""
    directory = copy_directory
    if source.root and source.file:
        root, file = Path(source.root), Path(source.file)
        if all(
            (root / name).is_file() and (source.environment or (root / name).read_bytes() == text)
            for name, text in source.sources.items()
        ):
            directory = root
        else:
            with filelock.FileLock(directory.with_suffix(".lock")):
                for name, text in source.sources.items():
                    if not (directory / name).exists():
                        write_atomically(directory / name, text)
                        (directory / name).chmod(0o755 if text.startswith(b"#!") else 0o644)
        if source.workdir == str(root) and file.suffix != ".py":  # a program runs in the directory of its code
            source = replace(source, workdir=str(directory))
        file = directory / file.relative_to(root) if file.is_relative_to(root) else file
        source = replace(source, root=str(directory), file=str(file))
    if not Path(source.workdir).is_dir():
        return replace(source, workdir=str(directory), python_path=[])
    if source.environment is None:  # a cluster node uses its own libraries
        return replace(source, python_path=[path for path in source.python_path if "-packages" not in path])
    return source


class _WorkerGroup:
    """Each worker has its own channel, so that one trial's files do not delay another's messages."""

    def __init__(self, channels: list[Channel], identity: WorkerUp, cleanup: contextlib.ExitStack) -> None:
        self._channels, self._identity, self._cleanup = channels, identity, cleanup
        self._main_channel = channels[0]  # carries the task, its data and fatal errors
        assert self._main_channel.download_directory
        self._scratch_directory = self._main_channel.download_directory
        self._server = ForkServer(cleanup.enter_context(ScratchDirectory(parent=get_socket_directory())).path)
        self._is_closed = threading.Event()
        cleanup.callback(self._server.close)
        cleanup.callback(self._is_closed.set)
        self._handles: dict[int, TrialHandle] = {}
        self._local_staging_directory: Path | None = None  # set if the driver's is not accessible
        self._node_directory: str | None = None  # likewise
        self._commands: queue.SimpleQueue[tuple[Channel, TaskSource | SweepData | Command] | None] = queue.SimpleQueue()
        cleanup.callback(self._commands.put, None)

    def serve_until_closed(self) -> None:
        self._start_thread(self._execute_commands)
        for channel in self._channels:
            self._start_thread(self._read_commands, channel)
            self._start_thread(self._send_heartbeats, channel)
        self._is_closed.wait()

    @contextlib.contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):  # the fork server has exited; the executor starts another group
            self._is_closed.set()
        except (SweepError, OSError) as error:
            reason = redact_text(f"A worker on {self._identity.host} cannot run the task. {error}")
            self._main_channel.send_message(FatalError(reason, is_input_error=isinstance(error, InputError)))

    def _start_thread(self, target: Callable[..., None], *arguments: object) -> None:
        threading.Thread(target=self._report_errors()(target), args=arguments, daemon=True).start()

    def _send_heartbeats(self, channel: Channel) -> None:
        while not self._is_closed.wait(HEARTBEAT_SECONDS):
            channel.send_message(measure_host_memory())

    def _read_commands(self, channel: Channel) -> None:
        try:
            with self._report_errors():
                for command in channel.iter_messages():
                    if channel is self._main_channel or not isinstance(command, TaskSource | SweepData):
                        self._commands.put((channel, command))
        finally:
            self._is_closed.set()

    def _execute_commands(self) -> None:
        while (item := self._commands.get()) and not self._is_closed.is_set():
            channel, command = item
            if isinstance(command, TaskSource):
                self._load_task(command)
            elif isinstance(command, SweepData):
                self._load_data(command)
            else:
                self._forward_command(channel, command)

    def _load_task(self, source: TaskSource) -> None:
        if len(gpu_ids := (self._identity.gpu_id or "").split(",")) > 1 and any(map(is_mig_device, gpu_ids)):
            raise InputError(f"Its GPUs ({self._identity.gpu_id}) include a MIG device. {MIG_REMEDY}")
        environment = remove_launcher_variables(source.environment or {**PCI_DEVICE_ORDER, **os.environ})
        environment |= get_wait_variables(environment)
        environment["CUDA_VISIBLE_DEVICES"] = self._identity.gpu_id or ""
        if REAL_HOME_VARIABLE in environment:
            environment["HOME"] = environment.pop(REAL_HOME_VARIABLE)
        parent_directory = self._scratch_directory
        if source.file and not source.file.endswith(".py"):  # a program's workers share a copy, with its downloads
            parent_directory = self._open_node_directory((source.root, source.sources))
        (copy_directory := parent_directory / "task").mkdir(exist_ok=True)
        self._server.start(_locate_sources(source, copy_directory), environment)

    def _open_node_directory(self, key: object) -> Path:
        """Return a temporary directory that the workers on this node share if they give an equal `key`."""
        return self._cleanup.enter_context(ScratchDirectory(hashlib.sha256(ascii(key).encode()).hexdigest()[:8])).path

    def _load_data(self, sweep: SweepData) -> None:
        paths = {path: path for path, version in sweep.data.files.items() if get_file_version(path) == version}
        if missing_paths := [path for path in sweep.data.files if path not in paths]:
            directory = self._open_node_directory(sweep.data.files)
            with filelock.FileLock(directory / "lock"):
                for index, path in enumerate(missing_paths):
                    paths[path] = str(copy := directory / f"data-{index}")
                    if not copy.exists():
                        shutil.move(self._main_channel.fetch_file(path), copy)
        if not os.access(sweep.staging_directory, os.W_OK):
            self._local_staging_directory = self._scratch_directory
            self._node_directory = str(self._open_node_directory(sweep.staging_directory))
            sweep = replace(sweep, staging_directory=str(self._scratch_directory))
        self._server.send_sweep_data(sweep, paths, has_gpu=self._identity.gpu_id is not None)
        for channel in self._channels:
            channel.send_message(self._identity)

    def _forward_command(self, channel: Channel, command: Command) -> None:
        process_id = command.process_id
        if isinstance(command, ProbeGpu | PrepareProcess) or (isinstance(command, Job) and not command.has_process):
            self._handles = {key: handle for key, handle in self._handles.items() if not handle.has_exited}
            self._handles[process_id] = TrialHandle(process_id, self._server, channel, self._local_staging_directory)
            self._start_thread(self._handles[process_id].forward_until_exit)
        if not (handle := self._handles.get(process_id)):
            return
        if isinstance(command, Job) and self._local_staging_directory:
            handle.local_output_directory = self._scratch_directory / f"files-{command.trial}"
            output_directory = str(handle.local_output_directory)
            command = replace(
                command, output_directory=output_directory, is_remote=True, node_directory=self._node_directory
            )
            if command.checkpoint_path:
                handle.fetched_checkpoint = channel.fetch_file(command.checkpoint_path)
                command = replace(command, checkpoint_path=str(handle.fetched_checkpoint))
        handle.send_command(command)
