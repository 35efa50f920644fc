"""The commands that the driver sends to a worker, and the messages that it receives."""

import importlib.metadata
from dataclasses import dataclass, replace
from typing import Any

from sweeps.protocol.job import EpochReport, Failure, Job, JobResult
from sweeps.redaction import get_redactor
from sweeps.space.objective import Objective
from sweeps.system.memory import MemoryUsage


def get_package_version() -> str:
    """Return the installed version of labsweep."""
    return importlib.metadata.version("labsweep")


@dataclass(frozen=True, kw_only=True)
class TaskSource:
    """How to load the task. It is sent before `SweepData`, so that task and data load concurrently."""

    registered: str | None
    file: str | None
    root: str | None
    attribute: str | None
    pickled: bytes | None
    sources: dict[str, bytes]
    format: int
    workdir: str
    python_path: list[str]
    environment: dict[str, str] | None  # the driver's; None on a cluster, so that it never leaves its machine


@dataclass(frozen=True)
class SharedData:
    """The first of `files` holds the pickle's buffers and then the pickle. The others are memory-mapped arrays."""

    files: dict[str, tuple[int, int] | None]  # each path's size and modification time
    spans: list[tuple[int, int]]  # byte ranges in the first file


@dataclass(frozen=True, kw_only=True)
class SweepData:
    data: SharedData
    objective: Objective
    staging_directory: str


@dataclass(frozen=True)
class SetThreadCount:
    process_id: int
    thread_count: int


@dataclass(frozen=True, kw_only=True)
class CancelProcess:
    """End a trial process, running its `finally` blocks. It is killed after `grace_seconds`."""

    process_id: int
    grace_seconds: float
    should_save: bool = False  # a paused trial saves a checkpoint first
    should_interrupt: bool = False  # the process is running a job


@dataclass(frozen=True)
class ProbeGpu:
    """Run a kernel on the worker's GPU, in a new process that answers with a `ProbeResult`."""

    process_id: int


@dataclass(frozen=True)
class PrepareProcess:
    """Start a process that creates a CUDA context, and is then idle. It sends no answer."""

    process_id: int


Command = Job | SetThreadCount | CancelProcess | ProbeGpu | PrepareProcess


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    failure: Failure | None = None
    gpu_memory: MemoryUsage | None = None
    is_exclusive: bool = False  # the GPU's compute mode allows one process at a time


@dataclass(frozen=True)
class TrialArchive:
    """A tar file of a remote trial's output directory, named relative to the staging directory."""

    file_name: str


@dataclass(frozen=True)
class ProcessMessage:
    """A payload from or about one process, with that process's memory usage when it was sent."""

    process_id: int
    payload: EpochReport | JobResult | ProbeResult | TrialArchive
    host_memory: MemoryUsage | None = None
    gpu_memory: MemoryUsage | None = None
    can_prepare_process: bool = False  # a CUDA context that existed before the trial would have served it equally

    @property
    def report(self) -> EpochReport:
        """The progress in `payload`, which is empty for a probe or an archive."""
        if isinstance(self.payload, JobResult):
            return self.payload.report
        return self.payload if isinstance(self.payload, EpochReport) else EpochReport()

    @property
    def file_names(self) -> list[str]:
        return [self.payload.file_name] if isinstance(self.payload, TrialArchive) else self.report.file_names

    @property
    def is_last(self) -> bool:
        """Whether the process exits after this message."""
        if isinstance(self.payload, JobResult):
            return self.payload.process_state == "exited"
        return isinstance(self.payload, ProbeResult)


# The fields that may quote a trial's output, and those that contain such fields.
_TEXT_FIELDS = {"error", "traceback", "signature", "warning", "ambiguity", "no_checkpoint_reason", "logged_rows"}
_NESTED_FIELDS = {"payload", "report", "failure", "weights"}


def redact_message(message: Any) -> Any:
    """Return a copy of a `ProcessMessage`, or of one of its parts, with secrets removed from its text."""
    fields = {name: value for name, value in vars(message).items() if value}
    texts = {name: get_redactor().redact_values(fields[name]) for name in _TEXT_FIELDS & fields.keys()}
    parts = {name: redact_message(fields[name]) for name in _NESTED_FIELDS & fields.keys()}
    return replace(message, **texts, **parts)


@dataclass(frozen=True, kw_only=True)
class WorkerUp:
    host: str
    gpu_id: str | None  # comma-separated if the worker has several GPUs


@dataclass(frozen=True)
class WorkerDown:
    reason: str


@dataclass(frozen=True)
class TrialOutput:
    trial: int
    text: bytes


@dataclass(frozen=True)
class Notice:
    """A status line that names what the sweep is waiting for."""

    text: str


@dataclass(frozen=True)
class WorkerLimit:
    """From the bridge: the sweep's share of a cluster, or None if it may have every worker that it requests."""

    worker_count: int | None
    other_accounts: list[str]  # that have sweeps on the cluster


@dataclass(frozen=True)
class FatalError:
    """An error that stops the sweep, since neither a retry nor another worker can avoid it."""

    reason: str
    is_input_error: bool = False


Message = WorkerUp | WorkerDown | ProcessMessage | TrialOutput | MemoryUsage | Notice
