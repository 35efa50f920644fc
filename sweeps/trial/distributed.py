"""Runs a trial as several ranks. Rank 0 is the trial process; it forks ranks 1..N-1, the followers.

Followers wait for a command from rank 0 between epochs, so that a paused trial is in no collective operation.
"""

import contextlib
import datetime
import inspect
import os
import secrets
import shutil
import signal
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, override

import psutil
import torch
from torch.distributed import distributed_c10d

from sweeps.errors import TrialExit
from sweeps.protocol.job import EpochReport, Job, JobResult, JobStatus, make_crash_result
from sweeps.system.processes import run_exit_handlers
from sweeps.tasks.context import SaveFunction, TrialContext
from sweeps.tasks.task import Task, Unit
from sweeps.trial.checkpoint import Checkpoint
from sweeps.trial.checkpoint_policy import describe_unsaved_state
from sweeps.trial.diagnosis import describe_failure
from sweeps.trial.frames import get_user_frames, get_variables
from sweeps.trial.host import Followers
from sweeps.trial.loop import create_trial
from sweeps.trial.recovery import Recovery
from sweeps.trial.rendezvous import get_rank_variables, reserve_port
from sweeps.trial.rng_state import seed_everything
from sweeps.trial.state_check import StateCheck

PEER_DETECTION_SECONDS = 2  # for a rank to detect that another has exited
UNWIND_TIMEOUT_SECONDS = 8  # for a rank's `finally` blocks after an exception
JOIN_TIMEOUT_SECONDS = 100  # for the followers to finish after rank 0 has completed
# If only rank 0 reports, the followers spend a pause in a collective operation. The driver detects real hangs.
COLLECTIVE_TIMEOUT = datetime.timedelta(days=20)


class FollowerProcesses(Followers):
    """Starts the followers, and controls them from rank 0."""

    def __init__(
        self,
        task: Task,
        job: Job,
        data: Any,
        has_gpu: bool,
        staging_directory: Path | None,
        abort_process: Callable[[JobResult], NoReturn],
    ) -> None:
        """A background thread calls `abort_process` if a rank has failed and rank 0 is blocked."""
        self._abort_process = abort_process
        self._cleanup = contextlib.ExitStack()
        self._command_connections: dict[int, Connection] = {}
        self._processes: list[psutil.Process] = []
        self._first_error: JobResult | None = None
        self._monitor_finished, self._rank_0_finished = threading.Event(), threading.Event()
        checkpoint_directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=staging_directory)))
        jobs = [job] * job.rank_count
        if job.checkpoint_path:
            with tarfile.open(job.checkpoint_path) as archive:
                archive.extractall(checkpoint_directory, filter="data")
            jobs = [replace(job, checkpoint_path=str(checkpoint_directory / str(rank))) for rank in range(len(jobs))]
        elif job.output_directory:  # remove the files of an earlier attempt
            shutil.rmtree(job.output_directory, ignore_errors=True)
        self.rank_0_job = jobs[0]
        run_id = secrets.token_hex(8)
        result_readers: dict[Connection, tuple[int, int]] = {}
        os.environ |= self._cleanup.enter_context(reserve_port())
        distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = COLLECTIVE_TIMEOUT
        for rank in range(1, job.rank_count):
            parent_connection, child_connection = Pipe()
            result_reader, result_writer = Pipe(duplex=False)
            self._command_connections[rank] = parent_connection
            if not (pid := os.fork()):
                for connection in (result_reader, *self._command_connections.values(), *result_readers):
                    connection.close()
                os.environ |= get_rank_variables(rank, job.rank_count, run_id)
                device = torch.device("cuda", rank) if has_gpu else torch.device("cpu")
                _run_follower(task, jobs[rank], data, device, child_connection, result_writer)
            child_connection.close()
            result_writer.close()
            result_readers[result_reader] = rank, pid
            self._processes.append(psutil.Process(pid))
        os.environ |= get_rank_variables(0, job.rank_count, run_id)
        threading.Thread(target=self._watch_ranks, args=[result_readers], daemon=True).start()

    def _watch_ranks(self, result_readers: dict[Any, tuple[int, int]]) -> None:
        while result_readers and not self._first_error:
            ready_readers = wait(list(result_readers), 0.2)
            for reader, (rank, pid) in list(result_readers.items()):
                # A dead rank's children, such as DataLoader workers, may keep its pipe open.
                if reader in ready_readers or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    self._first_error = self._first_error or _read_error_result(rank, reader)
                    del result_readers[reader]
        self._monitor_finished.set()
        if self._first_error and not self._rank_0_finished.wait(PEER_DETECTION_SECONDS):
            self._abort_process(self._first_error)

    @override
    def start_step(self, unit: Unit) -> None:
        for connection in self._command_connections.values():
            with contextlib.suppress(OSError):  # the rank has exited, or never reports and so never reads
                os.set_blocking(connection.fileno(), False)
                connection.send(unit)

    @override
    def wrap_save_function(self, save_rank_0: SaveFunction) -> SaveFunction:
        def save_all_ranks(path: Path) -> None:
            with tempfile.TemporaryDirectory(dir=path.parent) as directory, tarfile.open(path, "w") as archive:
                for rank, connection in self._command_connections.items():
                    os.set_blocking(connection.fileno(), True)
                    connection.send(Path(directory, str(rank)))
                save_rank_0(Path(directory, "0"))
                for error in filter(None, [connection.recv() for connection in self._command_connections.values()]):
                    raise error
                for rank_path in Path(directory).iterdir():
                    archive.add(rank_path, rank_path.name)

        return save_all_ranks

    @override
    def exit_loop(self) -> None:
        self._close_connections()
        _watch_unwinding(lambda result: self._rank_0_finished.is_set() or self._abort_process(result))

    @override
    def stop_ranks(self) -> None:
        self._rank_0_finished.set()
        self._close_connections()
        timer = threading.Timer(2 * PEER_DETECTION_SECONDS, self._kill_ranks)  # for those in a collective operation
        timer.daemon = True
        timer.start()

    def join_ranks(self, status: JobStatus | None) -> JobResult | None:
        """Wait for the followers to exit. Return a follower's error if it takes precedence over rank 0's `status`."""
        self._rank_0_finished.set()
        earlier_error = None
        if status == "failed":  # a follower that failed first is the cause
            self._monitor_finished.wait(PEER_DETECTION_SECONDS / 4)
            earlier_error = self._first_error
        self._close_connections()
        self._monitor_finished.wait(JOIN_TIMEOUT_SECONDS if status == "complete" else PEER_DETECTION_SECONDS)
        self._cleanup.close()
        if status == "complete":
            return self._first_error
        return None if earlier_error and _is_peer_disconnection(earlier_error) else earlier_error

    def _close_connections(self) -> None:
        for connection in self._command_connections.values():
            connection.close()

    def _kill_ranks(self) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _watch_unwinding(send_result: Callable[[JobResult], object]) -> None:
    """Report the main thread's exception if its handler blocks, as a barrier in a `finally` block does."""

    def get_active_exception() -> BaseException | None:
        return sys._current_exceptions().get(threading.main_thread().ident or 0)

    def check_main_thread() -> None:
        time.sleep(PEER_DETECTION_SECONDS)
        error = get_active_exception()
        time.sleep(UNWIND_TIMEOUT_SECONDS)
        if isinstance(error, Exception) and error is get_active_exception():
            send_result(JobResult("failed", failure=describe_failure(error)))

    threading.Thread(target=check_main_thread, daemon=True).start()


def _is_peer_disconnection(result: JobResult) -> bool:
    error = result.failure.error if result.failure else ""
    return "closed by peer" in error or "reset by peer" in error


def _read_error_result(rank: int, reader: Connection) -> JobResult | None:
    with contextlib.suppress(EOFError):
        if reader.poll():
            result = reader.recv()
            if result and result.failure:
                return replace(result, failure=replace(result.failure, error=f"Rank {rank}: {result.failure.error}"))
            return result
    return make_crash_result(f"Rank {rank} exited unexpectedly")


class _FollowerContext(TrialContext):
    def __init__(
        self, task: Task, job: Job, data: Any, device: torch.device, commands: Connection, result_writer: Connection
    ) -> None:
        super().__init__(job.last_epoch, Path(job.output_directory) if job.output_directory else None)
        self._job, self._commands, self._result_writer = job, commands, result_writer
        self.seed, self.thread_count = job.seed, job.thread_count
        self._metric = task.objective.metric
        self._counts_reports = job.unit != "epoch"
        self._may_start_epoch = False
        self.trial = create_trial(job, data, device, self)
        self.recovery = Recovery(job.output_directory, _run_follower.__code__, verifies=True)
        if job.checkpoint_path:
            self.recovery.monitor_setup()

    @override
    def iter_epochs(self, stateful_objects: dict[str, Any]) -> Iterator[int]:
        self._counts_reports = False
        frames = get_user_frames(inspect.currentframe(), _run_follower.__code__)
        # All ranks had one seed so far, so that they split the data identically. Dropout and noise must differ.
        seed_everything((self.seed + int(os.environ["RANK"])) % 2**32)
        checkpoint = Checkpoint(stateful_objects, get_variables(frames), self.trial.state, self.trial.device)
        self.recovery.load_checkpoint(checkpoint, self._job.checkpoint_path)
        self.recovery.begin_loop(StateCheck(checkpoint.saved_objects, frames, None, self.trial))
        for epoch in range(self._job.start_epoch + 1 if self._job.checkpoint_path else 1, self._job.last_epoch + 1):
            while not self._may_start_epoch:  # skips the commands for reports that only rank 0 made
                self._wait_for_step()
            self._may_start_epoch = False
            try:
                yield epoch
            except GeneratorExit:
                _watch_unwinding(self._result_writer.send)
                raise

    @override
    def report_metrics(self, metrics: dict[str, Any], save_checkpoint: SaveFunction | None = None) -> None:
        if self._counts_reports and self._metric in metrics and not self._may_start_epoch:
            self._wait_for_step()

    @override
    def get_output_directory(self) -> Path:
        path = super().get_output_directory()
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _wait_for_step(self) -> None:
        """Block until rank 0 calls `start_step`. Meanwhile, save a checkpoint to each path that it sends."""
        if self.recovery.get_restart_reason():
            raise TrialExit
        try:
            while isinstance(command := self._commands.recv(), Path):
                try:
                    if names := self.recovery.find_unsaved_state():
                        raise RuntimeError(describe_unsaved_state(names))
                    self.recovery.save_checkpoint(command)
                    self._commands.send(None)
                except Exception as error:
                    self._commands.send(RuntimeError(f"on rank {os.environ['RANK']}: {error}"))
        except (EOFError, ConnectionError):
            raise TrialExit from None
        self._may_start_epoch = command == "epoch"


def _run_follower(
    task: Task, job: Job, data: Any, device: torch.device, commands: Connection, result_writer: Connection
) -> NoReturn:
    """Run the task's function, and send None or the error's `JobResult` to `result_writer`."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        context = _FollowerContext(task, job, data, device, commands, result_writer)
        error_result = None
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            torch.set_num_threads(job.thread_count)
            seed_everything(job.seed)
            task.function(context.trial)
        except TrialExit:
            pass
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                error_result = JobResult("failed", failure=describe_failure(error))
        if reason := context.recovery.get_restart_reason():
            error_result = JobResult("restart", EpochReport(no_checkpoint_reason=reason))
        if not error_result:
            run_exit_handlers()
        result_writer.send(error_result)
        if error_result:
            time.sleep(PEER_DETECTION_SECONDS / 10)  # so that it arrives before the errors that this exit causes
    finally:
        os._exit(0)
