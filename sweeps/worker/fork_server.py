"""The fork server: a process that imports the task without initializing CUDA, and forks each trial process."""

import contextlib
import gc
import io
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

import psutil

from sweeps.errors import InputError, SweepError
from sweeps.protocol.channel import send_pickled
from sweeps.protocol.messages import SweepData, TaskSource
from sweeps.redaction import redact_text
from sweeps.system.memory import configure_allocator
from sweeps.system.processes import (
    enable_subreaper,
    exit_with_descendants,
    kill_descendants,
    set_socket_directory,
    wait_or_kill,
)
from sweeps.tasks.main_module import replace_main_module
from sweeps.trial.process import run_trial_process
from sweeps.worker.preload import Preload, preload_modules

IMPORT_ATTEMPTS = 3
REAP_INTERVAL_SECONDS = 0.002
IMPORT_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # OpenMP hangs in a child if its threads were started before the fork
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that torch.cuda.is_available() does not start CUDA
}


class ForkServer:
    """A worker group's handle on its fork server."""

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory, self._request_lock = scratch_directory, threading.Lock()
        self._process: psutil.Popen | None = None
        self._is_closed = False

    def start(self, source: TaskSource, environment: Mapping[str, str]) -> None:
        log_path, plan, exit_count = self._scratch_directory / "import.log", Preload(task=True), 0
        while plan:
            self._stop_server()
            self._connection, child_connection = Pipe()
            with child_connection, log_path.open("wb") as output:
                self._process = psutil.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        __name__,
                        str(child_connection.fileno()),
                        str(self._scratch_directory),
                    ],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[child_connection.fileno()],
                    cwd=source.workdir,
                    env={
                        "PYTHONHASHSEED": "0",
                        **environment,
                        **IMPORT_ENVIRONMENT,
                    },  # the same set order in every trial
                    start_new_session=True,
                )
            try:
                plan = self._send_request((source, plan))
            except (EOFError, ConnectionError):
                exit_count += 1  # it may have been killed from outside, so retry
                if self._is_closed or exit_count == IMPORT_ATTEMPTS:
                    output_text = redact_text(log_path.read_text(encoding="utf-8", errors="replace"))
                    raise SweepError(f"Python exited while importing it. {output_text[-500:]}") from None

    def send_sweep_data(self, sweep: SweepData, paths: Mapping[str, str], has_gpu: bool) -> None:
        send_pickled(self._connection, (sweep, paths, has_gpu))

    def fork_process(self, connection: Connection, output: int) -> int:
        return self._send_request(None, connection.fileno(), output)

    def reap_process(self, pid: int) -> int:
        """Kill a trial process and its descendants, and return its exit code. Until then `pid` is not reused."""
        while (exit_code := self._send_request(pid)) is None:  # a blocked server could not fork for other workers
            time.sleep(REAP_INTERVAL_SECONDS)
        return exit_code

    def _send_request(self, request: object, *descriptors: int) -> Any:
        with self._request_lock:
            send_pickled(self._connection, request)
            for descriptor in descriptors:
                send_handle(self._connection, descriptor, None)
            if isinstance(response := self._connection.recv(), Exception):
                raise response
        return response

    def close(self) -> None:
        self._is_closed = True
        self._stop_server()

    def _stop_server(self) -> None:
        if process := self._process:
            self._process = None
            process.stdin.close()
            wait_or_kill(process, timeout_seconds=3)


def _reap_process(pid: int, running_pids: set[int]) -> int | None:
    """Kill `pid`. If it has exited, remove it from `running_pids` and return its exit code."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    reaped_pid, wait_status = os.waitpid(pid, os.WNOHANG)
    if not reaped_pid:
        return None
    running_pids.remove(pid)
    if code := os.waitstatus_to_exitcode(wait_status):  # it could not kill its own children
        for orphan in psutil.Process().children():
            if orphan.pid not in running_pids:
                kill_descendants(orphan)
                orphan.kill()
    with contextlib.suppress(ChildProcessError):  # reap the orphans that were reparented to this process
        while (
            hasattr(os, "waitid")
            and (zombie := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT))
            and zombie.si_pid not in running_pids
        ):
            os.waitpid(zombie.si_pid, 0)
    return code


def _serve_requests(connection: Connection, scratch_directory: Path) -> None:
    enable_subreaper()
    configure_allocator()
    set_socket_directory(scratch_directory)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    del sys.argv[1:]  # the task's own argparse would reject our arguments
    # The task's definitions must not replace this module's. Lightning reads these attributes to start its ranks.
    vars(replace_main_module()).update(__spec__=__spec__, __file__=__file__)
    source, plan = connection.recv()
    sys.path[:] = dict.fromkeys([*source.python_path, *sys.path])
    try:
        load_task = preload_modules(source, plan)
    except Exception as error:
        connection.send(InputError(str(error) if isinstance(error, SweepError) else f"{type(error).__name__}: {error}"))
        return
    if isinstance(load_task, Preload):
        connection.send(load_task)
        return
    gc.freeze()  # so that garbage collection in a child does not copy the shared pages
    connection.send(None)
    sweep_arguments, children = connection.recv(), set[int]()
    while True:
        if pid := connection.recv():
            connection.send(_reap_process(pid, children))
            continue
        child_descriptor, output = recv_handle(connection), recv_handle(connection)
        sys.stdout.flush()
        if not (pid := os.fork()):
            connection.close()
            os.set_inheritable(child_descriptor, False)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            run_trial_process(Connection(child_descriptor), load_task, *sweep_arguments)
        os.close(child_descriptor)
        os.close(output)
        children.add(pid)
        connection.send(pid)


def main(descriptor: int, scratch_directory: Path) -> None:
    """Fork the server. This process supervises it, and kills all descendants when the worker or the server exits."""
    enable_subreaper()
    os.set_inheritable(descriptor, False)
    if server := os.fork():
        os.close(descriptor)
        threading.Thread(target=lambda: (os.waitpid(server, 0), exit_with_descendants()), daemon=True).start()
        sys.stdin.read()
        return
    with Path(os.devnull).open("rb") as null_file:
        os.dup2(null_file.fileno(), 0)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve_requests(Connection(descriptor), scratch_directory)


if __name__ == "__main__":
    if not sys.argv[1:]:  # Lightning starts its other ranks by running the main module again
        sys.exit("A Python task cannot start copies of itself. To train it on several devices, sweep with --ranks N.")
    try:
        main(int(sys.argv[1]), Path(sys.argv[2]))
    except BaseException:
        traceback.print_exc()
    finally:
        exit_with_descendants()
