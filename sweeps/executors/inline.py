"""Runs each job in the calling process, so that breakpoints and tracebacks work. A trial exits instead of pausing."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

from sweeps.executors.base import Executor, MessageHandler
from sweeps.executors.resources import Resources
from sweeps.protocol.job import EpochReport, Job, JobResult
from sweeps.protocol.messages import CancelProcess, ProcessMessage, WorkerUp
from sweeps.storage.events import Epoch
from sweeps.tasks.task import Task
from sweeps.trial.loop import TrialLoop

WORKER_NAME = "debug"


@dataclasses.dataclass
class _InlineHost:
    staging_directory: Path | None
    send_payload: Callable[[EpochReport | JobResult], None]
    report_interval_seconds: float = 0

    def send_report(self, report: EpochReport) -> None:
        self.send_payload(report)

    def begin_epoch(self) -> None:
        return None

    def wait_for_job(self, result: JobResult) -> bool:
        self.send_payload(result)
        return True


class InlineExecutor(Executor):
    """Trains inside `poll_messages`, which raises the task's exceptions. `job_overrides` replace fields of each Job."""

    def __init__(
        self,
        task: Task,
        data: Any,
        device: torch.device,
        *,
        thread_count: int,
        staging_directory: Path | None,
        on_epoch: Callable[[Epoch], None] = lambda epoch: None,
        **job_overrides: Any,
    ) -> None:
        self.resources = Resources(worker_count=1, thread_count=thread_count)
        self._task, self._data, self._device = task, data, device
        self._staging_directory = staging_directory
        self._on_epoch = on_epoch
        self._job_overrides = job_overrides
        self._queue = collections.deque[Job | WorkerUp | ProcessMessage]([WorkerUp(host="", gpu_id=None)])

    def start_job(self, worker: str, job: Job) -> None:
        self._queue.append(dataclasses.replace(job, **self._job_overrides))

    def cancel_process(self, worker: str, command: CancelProcess) -> None:
        self._queue.append(ProcessMessage(command.process_id, JobResult("cancelled")))

    def poll_messages(self, handle_message: MessageHandler, timeout_seconds: float) -> None:
        item = self._queue.popleft() if self._queue else None
        if isinstance(item, Job):
            self._run_job(item, handle_message)
        elif item:
            handle_message(WORKER_NAME, item)

    def _run_job(self, job: Job, handle_message: MessageHandler) -> None:
        def send_payload(payload: EpochReport | JobResult) -> None:
            message = ProcessMessage(job.process_id, payload)
            handle_message(WORKER_NAME, message)
            for epoch in message.report.epochs:
                self._on_epoch(epoch)

        host = _InlineHost(self._staging_directory, send_payload)
        thread_count, dtype = torch.get_num_threads(), torch.get_default_dtype()
        try:
            with threadpoolctl.threadpool_limits():  # restores the limits on exit
                loop = TrialLoop(self._task, job, host, data=self._data, device=self._device)
                loop.train()
        finally:
            torch.set_num_threads(thread_count)
            torch.set_default_dtype(dtype)
        send_payload(loop.finish())
