"""Workers that look results up instead of training, on a simulated clock. For replays and tests."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from sweeps.executors.base import Executor, MessageHandler
from sweeps.executors.resources import Resources
from sweeps.protocol.job import EpochReport, Failure, Job, JobResult
from sweeps.protocol.messages import CancelProcess, Message, ProbeResult, ProcessMessage, WorkerUp
from sweeps.space.space import Params
from sweeps.storage.curve import get_progress
from sweeps.storage.events import Epoch

Curve = Callable[[Params, int], tuple[Mapping[str, float], float]]  # returns an epoch's metrics and seconds


class SimulatedExecutor(Executor):
    """Has one worker for each of `gpu_ids`. To inject faults, override `train_epoch` and `get_probe_result`."""

    def __init__(self, curve: Curve, gpu_ids: Sequence[str | None] = (None,)) -> None:
        self.curve = curve
        self.gpu_ids = {f"w{number}": gpu_id for number, gpu_id in enumerate(gpu_ids, 1)}
        self.resources = Resources(worker_count=len(gpu_ids), gpus=len(set(gpu_ids) - {None}) / len(gpu_ids))
        self.processes: dict[int, tuple[str, Job]] = {}  # the worker and latest job of each live process
        self.release_times: dict[str, float] = {}  # by worker
        self._message_heap: list[tuple[float, int, str, Message]] = []
        self._sequence_numbers = itertools.count()
        for worker, gpu_id in self.gpu_ids.items():
            self.schedule_message(worker, WorkerUp(host="", gpu_id=gpu_id))

    def make_report(self, job: Job, epoch: int) -> tuple[EpochReport, float]:
        """Return the report of one epoch, and its duration in seconds."""
        metrics, seconds = self.curve(job.params, epoch)
        epochs = [Epoch(epoch=epoch, metrics=dict(metrics), seconds=seconds, threads=job.thread_count)]
        if "step" in metrics:
            epochs[0]["step"] = metrics["step"]
        return EpochReport(epochs=epochs), seconds

    def train_epoch(self, worker: str, job: Job, epoch: int) -> tuple[EpochReport | JobResult, float]:
        """Return what the process sends after `epoch`, and the epoch's duration. A JobResult ends the job."""
        report, seconds = self.make_report(job, epoch)
        if not all(map(math.isfinite, report.epochs[0]["metrics"].values())):
            return JobResult("diverged", failure=Failure(f"not finite at epoch {epoch}")), seconds
        if get_progress(report.epochs[0], job.axis) >= job.last_epoch:
            return JobResult("complete", report), seconds
        if job.should_pause(report.epochs[0]):
            return JobResult("paused", report, process_state="paused"), seconds
        return report, seconds

    def get_probe_result(self, worker: str) -> ProbeResult:
        return ProbeResult()

    def schedule_message(self, worker: str, message: Message, delay_seconds: float = 0) -> None:
        heapq.heappush(self._message_heap, (self.now + delay_seconds, next(self._sequence_numbers), worker, message))

    def start_job(self, worker: str, job: Job) -> None:
        self.processes[job.process_id] = worker, job
        self._start_epoch(worker, job, job.start_epoch + 1)

    def _start_epoch(self, worker: str, job: Job, epoch: int) -> None:
        payload, seconds = self.train_epoch(worker, job, epoch)
        self.schedule_message(worker, ProcessMessage(job.process_id, payload), seconds)

    def cancel_process(self, worker: str, command: CancelProcess) -> None:
        self._message_heap = sorted(
            entry for entry in self._message_heap if getattr(entry[-1], "process_id", None) != command.process_id
        )
        self.schedule_message(worker, ProcessMessage(command.process_id, JobResult("cancelled")))

    def probe_gpu(self, worker: str, process_id: int) -> None:
        self.schedule_message(worker, ProcessMessage(process_id, self.get_probe_result(worker)))

    def prepare_process(self, worker: str, process_id: int) -> None:
        """Do nothing, since a simulated process starts in no time."""

    def release_worker(self, worker: str) -> None:
        self.release_times[worker] = self.now

    def poll_messages(self, handle_message: MessageHandler, timeout_seconds: float) -> None:
        if not self._message_heap and math.isinf(timeout_seconds):
            raise RuntimeError("Deadlock: the tuner polls without a timeout, and no message is scheduled.")
        if not self._message_heap or self._message_heap[0][0] - self.now > timeout_seconds:
            self.now += timeout_seconds
            return
        self.now, _, worker, message = heapq.heappop(self._message_heap)
        if isinstance(message, ProcessMessage) and message.process_id in self.processes:
            if isinstance(message.payload, EpochReport):
                self._start_epoch(*self.processes[message.process_id], message.payload.epochs[-1]["epoch"] + 1)
            elif message.is_last:
                del self.processes[message.process_id]
        handle_message(worker, message)
