"""The trial process: a fork that trains on its main thread, handles the driver's commands, and exits as Python does."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from sweeps.errors import TrialExit
from sweeps.protocol.job import EpochReport, Job, JobResult
from sweeps.protocol.messages import CancelProcess, PrepareProcess, ProbeGpu, ProcessMessage, SetThreadCount, SweepData
from sweeps.system import gpus, memory, processes
from sweeps.system.file_locks import find_locked_paths
from sweeps.tasks.task import Task
from sweeps.tasks.task_workers import WorkerSetup, configure_workers
from sweeps.trial.diagnosis import describe_failure


class TrialProcess:
    """The `TrialHost` of a trial that a worker has forked."""

    report_interval_seconds = 0.8

    def __init__(self, connection: Connection, process_id: int, staging_directory: Path) -> None:
        self._connection, self._process_id = connection, process_id
        self.staging_directory: Path | None = staging_directory
        self._inherited_bytes = memory.get_private_bytes()
        self._peak_gpu_bytes = 0
        self._cuda_variables = gpus.get_cuda_variables()
        self._needs_new_context = False  # for each trial, in this process and not in a fork of it
        self._send_lock = threading.Lock()
        self._is_cancelled = self._has_begun_training = False
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        os.register_at_fork(after_in_child=self._detach_child)

    def _detach_child(self) -> None:
        """Runs in each fork of the trial, such as a DataLoader worker."""
        self._connection.close()
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_sigterm(self, _: int, frame: types.FrameType | None) -> None:
        stack = (caller for caller, _ in traceback.walk_stack(frame))
        innermost = next((caller for caller in stack if caller.f_globals.get("__package__") == __package__), None)
        is_in_task_code = innermost and innermost.f_code.co_qualname == "TrialLoop.train"
        if self._is_cancelled or not is_in_task_code:  # the next epoch or pause reads the command instead
            return
        if not self._connection.poll():  # the worker sends CancelProcess first, so another process sent this signal
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        self._is_cancelled = True
        raise TrialExit

    def send_report(self, report: EpochReport | JobResult) -> None:
        descendants = processes.list_descendants()
        host_memory = memory.measure_host_memory(self._inherited_bytes, descendants)
        gpu_memory = memory.measure_gpu_memory()
        can_prepare = bool(gpu_memory) and self._needs_new_context and self._cuda_variables == gpus.get_cuda_variables()
        is_out_of_memory = isinstance(report, JobResult) and report.failure and report.failure.cause == "gpu_memory"
        if (descendants or is_out_of_memory) and not gpu_memory and os.environ.get("CUDA_VISIBLE_DEVICES"):
            gpu_memory = gpus.get_process_gpu_memory({process.pid for process in descendants}, self._peak_gpu_bytes)
            self._peak_gpu_bytes = gpu_memory.peak_bytes if gpu_memory else 0
        if isinstance(report, JobResult) and report.process_state == "paused":
            report = replace(report, locked_paths=find_locked_paths({os.getpid(), *(p.pid for p in descendants)}))
        with self._send_lock:
            self._connection.send(ProcessMessage(self._process_id, report, host_memory, gpu_memory, can_prepare))

    def _abort_process(self, result: JobResult) -> NoReturn:
        sys.stdout.flush()
        with self._send_lock:
            self._connection.send(ProcessMessage(self._process_id, result))
            os._exit(1)

    def begin_epoch(self) -> int | None:
        if not self._has_begun_training:
            self._has_begun_training = True
            self.send_report(EpochReport())  # restarts the trial timeout
        thread_count = None
        while self._connection.poll() or self._is_cancelled:
            command = None if self._is_cancelled else self._connection.recv()
            if not isinstance(command, SetThreadCount):
                self._is_cancelled = True
                raise TrialExit
            thread_count = command.thread_count
        return thread_count

    def wait_for_job(self, result: JobResult) -> Job | bool:
        memory.release_memory()
        self.send_report(result)
        with memory.raise_oom_score():
            while isinstance(command := self._connection.recv(), SetThreadCount):
                pass
        if isinstance(command, CancelProcess):
            self._is_cancelled = True
            return command.should_save
        return command

    def run_jobs(self, job: Job, task: Task, sweep: SweepData, paths: Mapping[str, str], has_gpu: bool) -> JobResult:
        """Run `job` and, with `task.reuse_process`, jobs of other trials. Return the last result, unsent."""
        import torch

        from sweeps.protocol.shared_data import unpack_data
        from sweeps.trial.loop import TrialLoop

        task = replace(task, objective=sweep.objective)
        data = unpack_data(sweep.data, paths)
        device = torch.device("cuda" if has_gpu else "cpu")
        self._needs_new_context = job.rank_count == 1 and not task.reuse_process
        followers = None
        if job.rank_count > 1:
            from sweeps.trial.distributed import FollowerProcesses

            task = replace(task, reuse_process=False)
            followers = FollowerProcesses(task, job, data, has_gpu, self.staging_directory, self._abort_process)
            job = followers.rank_0_job
            device = torch.device("cuda:0" if has_gpu else "cpu")
        start_method = multiprocessing.get_start_method(allow_none=True)
        while True:
            multiprocessing.set_start_method(start_method, force=True)  # An earlier trial may have selected one.
            loop = TrialLoop(task, job, self, data=data, device=device, followers=followers)
            error_result = None
            if job.reports_start:
                self.send_report(EpochReport())
            try:
                loop.train()
            except BaseException as error:
                if not (followers and loop.status):  # otherwise stopping the other ranks caused the error
                    error_result = JobResult("failed", failure=describe_failure(error))
            if followers:
                error_result = followers.join_ranks("failed" if error_result else loop.status) or error_result
            result = loop.finish(error_result)
            if not task.reuse_process or self._is_cancelled or result.status == "failed":
                return result
            del loop
            gc.collect()  # an optimizer and its model form a reference cycle
            reply = self.wait_for_job(replace(result, process_state="idle"))
            if not isinstance(reply, Job):
                return JobResult("cancelled")
            job = reply
            if torch.cuda.is_initialized():
                torch.cuda.reset_peak_memory_stats()


def run_trial_process(
    connection: Connection,
    load_task: Callable[[], tuple[Task, WorkerSetup]],
    sweep: SweepData,
    paths: Mapping[str, str],
    has_gpu: bool,
) -> NoReturn:
    """Serve the commands on `connection` in a new fork. `paths` maps each file of `sweep.data` to its local path."""
    exit_status = 1
    cleanup = contextlib.ExitStack()
    try:
        os.setsid()
        processes.enable_subreaper()
        processes.clear_exit_handlers()
        command = connection.recv()
        process = TrialProcess(connection, command.process_id, Path(sweep.staging_directory))
        if isinstance(command, PrepareProcess):
            gpus.create_cuda_context()
            command = connection.recv()
        try:
            if isinstance(command, CancelProcess):
                process.send_report(JobResult("cancelled"))
            elif isinstance(command, ProbeGpu):
                from sweeps.trial.gpu_probe import probe_gpu

                connection.send(ProcessMessage(command.process_id, probe_gpu()))
            else:
                task, worker_setup = load_task()
                cleanup.enter_context(configure_workers(worker_setup))
                result = process.run_jobs(command, task, sweep, paths, has_gpu)
                process.send_report(result)
                if result.status != "complete":
                    processes.terminate_joinable_workers()
        except Exception as error:
            process.send_report(JobResult("failed", failure=describe_failure(error)))
        processes.run_exit_handlers()
        cleanup.close()  # Not earlier: the exit handlers may still use a forkserver.
        exit_status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_status)
