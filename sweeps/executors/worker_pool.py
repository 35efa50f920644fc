"""Assigns jobs to workers, tracks the state of each trial process, and evicts paused trials to free memory.

A worker runs one job at a time. A paused trial holds only memory, so any free worker on its host and GPU can resume it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from sweeps.executors.base import Executor
from sweeps.executors.devices import HEADROOM, Device, Gpu, PeakMemoryHistory
from sweeps.executors.resources import INITIAL_TRIALS_PER_GPU, Resources
from sweeps.protocol.job import Job, JobResult
from sweeps.protocol.messages import CancelProcess, ProcessMessage, WorkerUp
from sweeps.system.memory import CUDA_CONTEXT_BYTES

EVICTION_GRACE_SECONDS = 600  # a checkpoint may take gigabytes
# "queued": it has a job, and waits for memory. "idle": it has no trial, and can be reused.
ProcessState = Literal["queued", "running", "paused", "idle", "probing", "cancelling"]


@dataclass(eq=False)
class Worker:
    name: str
    label: str
    host: Device
    gpu: Gpu | None
    process: "Process | None" = None  # whose job occupies it
    is_enabled: bool = True  # False while it exceeds the sweep's share

    @property
    def device(self) -> Device:
        return self.gpu or self.host

    @property
    def devices(self) -> list[Device]:
        return [self.host, self.gpu] if self.gpu else [self.host]


@dataclass(eq=False)
class Process:
    id: int
    owner: Worker  # which forks it and relays its messages
    state: ProcessState = "queued"
    is_started: bool = False
    trial: int | None = None
    job: Job | None = None  # until the journal has its outcome
    slot: Worker | None = None  # which its job occupies
    has_trained: bool = False  # an epoch of this job, so its memory use is known
    reports_gpu_memory: bool = False  # in its latest message
    gpu_job_count: int | None = None  # at its latest report of epochs, or its resumption; None while it warms up
    can_save: bool = True  # at its latest pause
    needs_whole_gpu: bool = False
    earliest_start_time: float = 0.0
    last_message_time: float = 0.0
    thread_count: int = 0
    stop_reason: str | None = None  # set if the user stopped its trial


class WorkerPool:
    """The workers and their processes. Only this class changes `Process.state`."""

    def __init__(self, executor: Executor, *, packs_by_memory: bool, is_cluster: bool) -> None:
        self._executor = executor
        self._packs_by_memory = packs_by_memory
        self._is_cluster = is_cluster
        self.workers: dict[str, Worker] = {}
        self.processes: dict[int, Process] = {}
        self.retained_trials: list[int] = []  # that may still be resumed, likeliest first
        self.avoided_gpus: dict[int, set[Gpu]] = defaultdict(set)  # by trial
        self.postponed_trials: set[int] = set()  # that run only if no other trial can
        self._hosts: dict[str, Device] = {}
        self._gpus: dict[tuple[str, str], Gpu] = {}
        self._host_peaks, self._gpu_peaks = PeakMemoryHistory(), PeakMemoryHistory()
        self._process_ids = itertools.count(1)
        self._can_prepare_process = False
        self._unprepared_workers: dict[Gpu, Worker] = {}  # the last to start a trial, on GPUs that need an idle process

    @property
    def resources(self) -> Resources:
        return self._executor.resources

    @property
    def gpus(self) -> list[Gpu]:
        """The GPUs that have workers, except those that the sweep has left to other sweeps."""
        gpus = dict.fromkeys(worker.gpu for worker in self.workers.values() if worker.gpu)
        return [gpu for gpu in gpus if gpu.share_fraction or gpu.quarantine_reason or self.get_processes(gpu)]

    @property
    def unstarted_gpu_count(self) -> int:
        """The number of requested GPUs on which no worker has started yet."""
        return max(0, self.resources.gpu_count - len(self._gpus) * max(1, int(self.resources.gpus)))

    def add_worker(self, name: str, message: WorkerUp) -> None:
        host = self._hosts.setdefault(message.host, Device(message.host, self._host_peaks))
        location, gpu = message.host if self._is_cluster else "", None
        if message.gpu_id:
            location = f"{location} gpu{message.gpu_id}".strip()
            gpu = self._gpus.setdefault((message.host, message.gpu_id), Gpu(location, self._gpu_peaks))
            gpu.gpu_id = message.gpu_id
        self.workers[name] = Worker(name, f"{name} {location}".strip(), host, gpu)

    def find_process(self, trial: int) -> Process | None:
        return next((process for process in self.processes.values() if process.trial == trial), None)

    def get_processes(self, device: Device, *states: ProcessState) -> list[Process]:
        """Return the processes on `device` that are in one of `states`, or in any state if none is given."""
        return [p for p in self.processes.values() if device in p.owner.devices and (not states or p.state in states)]

    def get_free_workers(self) -> list[Worker]:
        """Return one worker for each host or GPU that can take a job, the least loaded first."""
        job_counts: dict[Device, int] = defaultdict(int)
        free_workers: dict[Device, Worker] = {}
        for worker in self.workers.values():
            if worker.process:
                job_counts[worker.device] += 1
            elif worker.is_enabled:
                free_workers.setdefault(worker.device, worker)
        usable = [worker for worker in free_workers.values() if not worker.gpu or self._can_accept_job(worker.gpu)]
        return sorted(usable, key=lambda worker: job_counts[worker.device])

    def _can_accept_job(self, gpu: Gpu) -> bool:
        return gpu.next_probe_time is None and not self.get_processes(gpu, "queued") and self._can_fit(gpu)

    def _compute_job_limit(self, gpu: Gpu) -> float:
        """More than the initial number of jobs must both raise throughput and fit in the host's memory."""
        host = next(worker.host for worker in self.workers.values() if worker.gpu is gpu)
        host_limit = host.available_bytes / max(1, HEADROOM * host.peaks.estimate_peak() * len(self.gpus))
        return min(gpu.throughput.job_limit, max(INITIAL_TRIALS_PER_GPU, host_limit))

    def _can_fit(self, gpu: Gpu, trial: int | None = None, needs_whole_gpu: bool = False) -> bool:
        if not (running := self.get_processes(gpu, "running")):
            return True
        if needs_whole_gpu or gpu.is_exclusive or any(process.needs_whole_gpu for process in running):
            return False
        required_bytes = HEADROOM * sum(map(gpu.peaks.estimate_peak, [trial, *(process.trial for process in running)]))
        fits_memory = math.isfinite(required_bytes) and required_bytes <= gpu.available_bytes
        return not self._packs_by_memory or (fits_memory and len(running) + 1 <= self._compute_job_limit(gpu))

    def get_blocked_trials(self, worker: Worker) -> set[int]:
        """Return the trials whose process is ending or on another device, or that should avoid the worker's GPU."""
        processes = self.processes.values()
        blocked = {p.trial for p in processes if p.state == "cancelling" or p.owner.device is not worker.device}
        if self.avoided_gpus:
            usable = {gpu for gpu in self.gpus if not gpu.quarantine_reason}
            trusted = {gpu for gpu in usable if gpu.is_trusted}
            blocked |= {
                trial
                for trial, avoided in self.avoided_gpus.items()
                if worker.gpu in avoided and (usable - avoided or (trusted and worker.gpu not in trusted))
            } - {process.trial for process in processes}  # a paused process cannot move
        return {trial for trial in blocked if trial is not None}

    def queue_job(self, worker: Worker, job: Job, *, needs_whole_gpu: bool, earliest_start_time: float) -> None:
        """Assign `job` to its trial's paused process, an idle one, or a new one, for `dispatch_queued_jobs`."""
        self.postponed_trials.discard(job.trial)
        process = self.find_process(job.trial) or next(iter(self.get_processes(worker.device, "idle")), None)
        if process and process.owner.is_enabled and not process.owner.process:
            worker = process.owner  # so that one trial depends on only one worker
        process = process or Process(next(self._process_ids), worker)
        self.processes[process.id] = worker.process = process
        process.state = "queued"
        process.trial, process.job, process.slot = job.trial, job, worker
        process.needs_whole_gpu = needs_whole_gpu and worker.gpu is not None
        process.earliest_start_time = earliest_start_time
        process.thread_count = job.thread_count

    def dispatch_queued_jobs(self, now: float) -> list[Process]:
        """Evict the paused trials that do not fit, start each queued job that has enough memory, and return those."""
        dispatched = []
        devices = (*self._hosts.values(), *self._gpus.values())
        full_devices = {device for device in devices if self._evict_paused_trials(device)}
        for process in [p for p in self.processes.values() if p.state == "queued" and p.earliest_start_time <= now]:
            owner = process.owner
            fits_gpu = not owner.gpu or self._can_fit(owner.gpu, process.trial, process.needs_whole_gpu)
            if process.job and fits_gpu and full_devices.isdisjoint(owner.devices):
                send_job = self._executor.resume_job if process.is_started else self._executor.start_job
                process.state = "running"
                process.is_started, process.has_trained = True, False
                process.last_message_time = now
                send_job(owner.name, replace(process.job, process_id=process.id, thread_count=process.thread_count))
                dispatched.append(process)
                if owner.gpu and process.gpu_job_count is None:
                    self._unprepared_workers[owner.gpu] = owner
                elif owner.gpu:
                    process.gpu_job_count = len(self.get_processes(owner.gpu, "running"))
        return dispatched

    def prepare_processes(self) -> None:
        """Start the next trial's process on each GPU that has memory for it, so that CUDA starts during training."""
        while self._can_prepare_process and self._unprepared_workers:
            gpu, owner = self._unprepared_workers.popitem()
            is_available = owner.name in self.workers and gpu.next_probe_time is None and not gpu.is_exclusive
            active = self.get_processes(gpu, "queued", "running")
            if not is_available or self.get_processes(gpu, "idle") or any(each.needs_whole_gpu for each in active):
                continue
            used_bytes = sum(gpu.allocated_bytes.get(p.id, 0) for p in self.get_processes(gpu, "paused", "cancelling"))
            if used_bytes + CUDA_CONTEXT_BYTES <= gpu.compute_paused_budget(max(1, len(active))):
                process = Process(next(self._process_ids), owner, "idle", is_started=True)
                self.processes[process.id], gpu.allocated_bytes[process.id] = process, CUDA_CONTEXT_BYTES
                self._executor.prepare_process(owner.name, process.id)

    def find_unsustainable_pause(self) -> Process | None:
        """Return a paused process that the next job would evict, and that would then lose its progress."""
        if all(process.can_save for process in self.processes.values()):
            return None
        free_devices = {device for worker in self.get_free_workers() for device in worker.devices}
        for device in (*self._hosts.values(), *self._gpus.values()):
            active_count = len(self.get_processes(device, "queued", "running"))
            budget_bytes = device.compute_paused_budget(active_count + (device in free_devices))
            if isinstance(device, Gpu) and device.is_exclusive:
                budget_bytes = -1
            for process in self._iter_excess_processes(device, budget_bytes):
                if process.state == "paused" and not process.can_save:
                    return process
        return None

    def _iter_excess_processes(self, device: Device, budget_bytes: float) -> Iterator[Process]:
        """Yield the idle and retained processes that exceed `budget_bytes`, after the likeliest to be resumed."""
        ranks = {trial: rank for rank, trial in enumerate([None, *self.retained_trials])}  # None for an idle process
        retained = [process for process in self.get_processes(device, "paused", "idle") if process.trial in ranks]
        used_bytes = 0
        for process in sorted(retained, key=lambda process: ranks[process.trial]):
            used_bytes += device.allocated_bytes.get(process.id, 0)
            if used_bytes > budget_bytes:
                yield process

    def _evict_paused_trials(self, device: Device) -> bool:
        """Return whether jobs on `device` must wait for processes to exit."""
        if not (inactive := self.get_processes(device, "paused", "idle", "cancelling")):
            return False
        active = self.get_processes(device, "queued", "running")
        budget_bytes = device.compute_paused_budget(len(active))
        if isinstance(device, Gpu):
            is_claimed = device.is_exclusive and (active or device.next_probe_time is not None)
            if device.quarantine_reason or is_claimed or any(process.needs_whole_gpu for process in active):
                budget_bytes = -1  # evicts even a process that has reported no memory
        if active or budget_bytes < 0:  # otherwise no process needs the memory, and a paused trial may be promoted next
            for process in self._iter_excess_processes(device, budget_bytes):
                self.evict_process(process)
        retained = {None, *self.retained_trials}
        for process in [process for process in inactive if process.trial not in retained]:
            self.evict_process(process)
        return sum(device.allocated_bytes.get(process.id, 0) for process in inactive) > budget_bytes

    def start_probe(self, gpu: Gpu) -> None:
        owner = next(worker for worker in self.workers.values() if worker.gpu is gpu)
        process = Process(next(self._process_ids), owner, "probing", is_started=True)
        self.processes[process.id] = process
        self._executor.probe_gpu(owner.name, process.id)

    def set_thread_count(self, process: Process, thread_count: int) -> None:
        process.thread_count = thread_count
        if process.state == "running":
            self._executor.set_thread_count(process.owner.name, process.id, thread_count)

    def resize_workers(self, candidate_trials: set[int] | None, *, has_idle_worker: bool) -> None:
        """Request the workers that `candidate_trials` need. Release spare ones, and those beyond the cluster's share.

        None means that new trials can start.
        """
        demand = None if candidate_trials is None else max(1, len(candidate_trials))
        self._executor.set_worker_demand(demand)
        for index, worker in enumerate(list(self.workers.values())):
            worker.is_enabled = index < (self._executor.worker_limit or math.inf)
            if not worker.is_enabled and not worker.process:
                self._release_worker(worker)
        if candidate_trials is not None and demand and has_idle_worker:
            needed = {process.owner for process in self.processes.values() if process.trial in candidate_trials}
            spare = [worker for worker in self.workers.values() if not worker.process and worker not in needed]
            for worker in spare[: max(0, len(self.workers) - demand)]:
                self._release_worker(worker)

    def _release_worker(self, worker: Worker) -> None:
        """Evict the worker's paused and idle processes, or release it if it has no process left."""
        owned = [process for process in self.processes.values() if process.owner is worker]
        for process in owned:
            if not process.job:
                self.evict_process(process)
        if not owned:
            del self.workers[worker.name]
            self._executor.release_worker(worker.name)

    def evict_process(self, process: Process) -> None:
        """End `process`. If it is paused and its trial is retained, it saves first."""
        self.cancel_process(process, EVICTION_GRACE_SECONDS, should_save=process.trial in self.retained_trials)

    def cancel_process(self, process: Process, grace_seconds: float, *, should_save: bool = False) -> None:
        if not process.is_started:
            self.remove_process(process)
        elif process.state != "cancelling":
            command = CancelProcess(
                process_id=process.id,
                grace_seconds=grace_seconds,
                should_save=should_save,
                should_interrupt=process.state == "running",
            )
            self._executor.cancel_process(process.owner.name, command)
            process.state = "cancelling"

    def record_message(self, process: Process, message: ProcessMessage, now: float) -> None:
        """Update the state of `process` and the memory of its devices."""
        process.last_message_time = now
        process.reports_gpu_memory = message.gpu_memory is not None
        has_epochs = bool(message.report.epochs)
        for device, memory in zip(process.owner.devices, (message.host_memory, message.gpu_memory), strict=False):
            if memory:
                device.record_memory(memory, process.id, self._estimate_unreported_bytes(device, process))
            if has_epochs and process.trial is not None:
                device.peaks.record_peak(process.trial, memory.peak_bytes if memory else 0)
        process.has_trained |= has_epochs
        if has_epochs and (gpu := process.owner.gpu):
            gpu.record_progress()
            self._can_prepare_process = message.can_prepare_process
            job_count = len(self.get_processes(gpu, "running"))
            if job_count == process.gpu_job_count and process.trial is not None and process.state == "running":
                gpu.throughput.record_epochs(process.trial, message.report.epochs, job_count)
            process.gpu_job_count = job_count
        if message.is_last:
            self.remove_process(process)
        elif isinstance(message.payload, JobResult) and process.state != "cancelling":
            _free_slot(process)
            if message.payload.process_state == "paused":
                process.state, process.can_save = "paused", message.payload.can_save
            else:
                process.state, process.trial, process.gpu_job_count = "idle", None, None

    def _estimate_unreported_bytes(self, device: Device, sender: Process) -> float:
        starting = (p for p in self.get_processes(device, "running") if not p.has_trained and p is not sender)
        growth = (device.peaks.estimate_peak(p.trial) - device.allocated_bytes.get(p.id, 0) for p in starting)
        return sum(max(0, size) for size in growth if math.isfinite(size))

    def remove_process(self, process: Process) -> None:
        _free_slot(process)
        del self.processes[process.id]
        for device in process.owner.devices:
            device.allocated_bytes.pop(process.id, None)

    def iter_deadlines(self) -> Iterator[float]:
        """Yield the times at which a queued job or a probe becomes due."""
        yield from (process.earliest_start_time for process in self.processes.values() if process.state == "queued")
        yield from (gpu.next_probe_time for gpu in self._gpus.values() if gpu.next_probe_time is not None)


def _free_slot(process: Process) -> None:
    if process.slot:
        process.slot.process = None
    process.slot = None
