"""The interface between the tuner and an executor."""

import abc
from collections.abc import Callable

from sweeps.executors.resources import Resources
from sweeps.protocol.job import Job
from sweeps.protocol.messages import CancelProcess, Message

MessageHandler = Callable[[str, Message], None]  # called with the worker's name and its message


class Executor(abc.ABC):
    """Runs jobs in trial processes. Commands do not block; their results arrive through `poll_messages`.

    start_job ──> running ──JobResult──> paused or idle ──cancel_process──> exited
                  │     ^───resume_job─────────┘                              ^
                  └──────────────JobResult, or cancel_process─────────────────┘
    """

    resources: Resources
    worker_limit: int | None = None  # the sweep's share of a cluster, if that is less than it requests
    now: float = 0.0  # in seconds. It excludes time for which the driver was suspended, so Ctrl-Z causes no timeout.

    @abc.abstractmethod
    def start_job(self, worker: str, job: Job) -> None:
        """Run `job` in a new process, identified by `job.process_id`."""

    def resume_job(self, worker: str, job: Job) -> None:
        """Run `job` in the existing process `job.process_id`, which is paused or idle."""
        self.start_job(worker, job)

    @abc.abstractmethod
    def cancel_process(self, worker: str, command: CancelProcess) -> None:
        """End a process in any state. It answers with a last `JobResult`."""

    def set_thread_count(self, worker: str, process_id: int, thread_count: int) -> None:  # noqa: B027
        """Change a running process's thread count from its next epoch, if the executor supports that."""

    def probe_gpu(self, worker: str, process_id: int) -> None:
        """Test the worker's GPU in a new process, which answers with a `ProbeResult`."""
        raise NotImplementedError

    def prepare_process(self, worker: str, process_id: int) -> None:
        """Start an idle process, which creates its CUDA context while it waits for `resume_job`."""
        raise NotImplementedError

    def set_worker_demand(self, worker_count: int | None) -> None:  # noqa: B027
        """Ask a cluster for at most `worker_count` workers from now on, or for all of `resources` if it is None."""

    def release_worker(self, worker: str) -> None:
        """Return a worker that has no processes to the cluster. It is replaced only if the demand requires that."""
        raise NotImplementedError

    @abc.abstractmethod
    def poll_messages(self, handle_message: MessageHandler, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for a message, and pass it to `handle_message`."""
