"""The driver's view of each host and GPU: its memory and, for a GPU, its health."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

from sweeps import console
from sweeps.executors.gpu_throughput import ThroughputModel
from sweeps.protocol.messages import MemoryUsage

HEADROOM = 1.25  # the factor by which a trial's memory may exceed its expected peak
RECENT_TRIAL_COUNT = 9
GPU_FAILURE_LIMIT = 3  # failures on one GPU with no epoch completed on it in between
MIN_QUARANTINE_SECONDS, MAX_QUARANTINE_SECONDS = 30, 600


class PeakMemoryHistory(dict[int | None, int]):
    """Peak bytes by trial number, in the order of their latest measurement."""

    def record_peak(self, trial: int, peak_bytes: int) -> None:
        self[trial] = max(peak_bytes, self.pop(trial, 0))

    @property
    def recent_peaks(self) -> list[int]:
        return list(itertools.islice(reversed(self.values()), RECENT_TRIAL_COUNT))

    def estimate_peak(self, trial: int | None = None) -> float:
        """Return the trial's measured peak, or else the recent median, which ignores a single large trial."""
        return self[trial] if trial in self else statistics.median_low(self.recent_peaks or [math.inf])


@dataclass(eq=False)
class Device:
    name: str
    peaks: PeakMemoryHistory  # shared by all hosts, or by all GPUs
    allocated_bytes: dict[int, int] = field(default_factory=dict)  # by process id
    available_bytes: float = math.inf  # free, or allocated by this sweep
    max_available_bytes: float = 0
    total_bytes: float = math.inf
    share_fraction: float = 1  # this sweep's part of the device, if other sweeps run on the machine

    def record_memory(self, memory: MemoryUsage, process_id: int | None = None, unreported_bytes: float = 0) -> None:
        """A decrease of up to `unreported_bytes`, which starting jobs may have allocated, is not taken as foreign."""
        if process_id is not None:
            self.allocated_bytes[process_id] = memory.allocated_bytes
        self.total_bytes = memory.total_bytes
        known_bytes = memory.free_bytes + sum(self.allocated_bytes.values())
        estimate = max(known_bytes, min(self.available_bytes, known_bytes + unreported_bytes))
        self.available_bytes = min(memory.total_bytes, estimate)
        self.max_available_bytes = max(self.max_available_bytes, self.available_bytes)

    def compute_paused_budget(self, running_count: int) -> float:
        """Return the bytes that paused trials may hold: at most half, since the next trial may be the largest yet."""
        if not self.share_fraction:
            return -1  # evicts even a process that has reported no memory
        running_bytes = HEADROOM * max(self.peaks.recent_peaks, default=0) * running_count
        share_bytes = min(self.available_bytes, self.share_fraction * self.total_bytes)
        return max(0, min(share_bytes / 2, self.available_bytes - running_bytes))


@dataclass(eq=False)
class Gpu(Device):
    gpu_id: str = ""  # as its workers report it
    next_probe_time: float | None = 0.0  # the GPU accepts no jobs until a probe resets this to None
    quarantine_reason: str | None = None
    quarantine_count: int = 0  # since an epoch last completed on it
    is_unsupported: bool = False  # by the installed build of torch
    is_exclusive: bool = False
    failed_trials: set[int] = field(default_factory=set)  # since an epoch last completed on it
    has_trained: bool = False
    broken_since: float | None = None  # when its probes started to fail, other than because it was occupied
    required_bytes: float = 0  # the `available_bytes` that ends a quarantine for lack of memory
    throughput: ThroughputModel = field(default_factory=ThroughputModel)

    @property
    def is_full(self) -> bool:
        """Whether other jobs hold most of its memory, and the rest is too little for a typical trial."""
        return self.available_bytes < min(self.total_bytes / 2, HEADROOM * self.peaks.estimate_peak())

    @property
    def is_trusted(self) -> bool:
        """Whether a failure on this GPU is evidence against the trial."""
        return self.has_trained and self.broken_since is None and len(self.failed_trials) < GPU_FAILURE_LIMIT

    def record_progress(self) -> None:
        self.quarantine_count = 0
        self.has_trained = True
        self.failed_trials.clear()

    def start_quarantine(self, reason: str, now: float) -> None:
        """Accept no jobs until a probe succeeds. The delay before that probe doubles with each quarantine."""
        if not self.quarantine_count and not self.is_unsupported:
            console.log_warning(f"{self.name} is quarantined, and will be probed again: {reason}.")
        delay_seconds = min(MIN_QUARANTINE_SECONDS * 2 ** min(self.quarantine_count, 10), MAX_QUARANTINE_SECONDS)
        self.next_probe_time = math.inf if self.is_unsupported else now + delay_seconds
        self.quarantine_reason = self.quarantine_reason or reason
        self.quarantine_count += 1

    def end_quarantine(self) -> None:
        self.next_probe_time = self.quarantine_reason = None
        self.required_bytes = 0
