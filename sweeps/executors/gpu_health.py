"""Probes GPUs before they take jobs and after failures, and stops the sweep if none is usable."""

from sweeps import console
from sweeps.errors import InputError, SweepError
from sweeps.executors.devices import Gpu
from sweeps.executors.worker_pool import WorkerPool
from sweeps.protocol.job import Failure, JobResult
from sweeps.protocol.messages import ProbeResult, ProcessMessage

BROKEN_GPU_TIMEOUT_SECONDS = 900


def start_due_probes(pool: WorkerPool, now: float) -> None:
    """Probe each GPU whose `next_probe_time` has passed. An exclusive GPU must first have no process."""
    for gpu in pool.gpus:
        if gpu.next_probe_time is not None and gpu.next_probe_time <= now:
            blocking = pool.get_processes(gpu) if gpu.is_exclusive else pool.get_processes(gpu, "probing")
            if not blocking:
                pool.start_probe(gpu)


def record_probe(pool: WorkerPool, gpu: Gpu, message: ProcessMessage, now: float) -> None:
    """Start or end the quarantine of `gpu`, given the last message of its probe process."""
    result = message.payload
    if not isinstance(result, ProbeResult):  # the process crashed, or failed before the probe
        failure = result.failure if isinstance(result, JobResult) else None
        result = ProbeResult(failure=failure or Failure("its probe did not answer"), gpu_memory=message.gpu_memory)
    failure, was_quarantined = result.failure, gpu.quarantine_reason is not None
    if memory := result.gpu_memory:
        gpu.record_memory(memory)
        gpu.available_bytes = min(gpu.total_bytes, gpu.available_bytes + memory.allocated_bytes)
    gpu.is_exclusive |= result.is_exclusive
    gpu.is_unsupported = failure is not None and failure.cause == "torch_build"
    if not failure or failure.cause == "gpu_memory" or "busy or unavailable" in failure.error:
        gpu.broken_since = None
    elif gpu.broken_since is None:
        gpu.broken_since = now

    if failure:
        gpu.start_quarantine(failure.error, now)
    elif gpu.available_bytes < gpu.required_bytes and gpu.peaks:
        gpu.start_quarantine("its memory is still full", now)
    else:
        gpu.end_quarantine()
    if failure and gpu.is_unsupported:
        _report_unsupported_gpus(pool, failure.error)
    if was_quarantined:
        check_gpu_availability(pool, now)


def _report_unsupported_gpus(pool: WorkerPool, error: str) -> None:
    names = [gpu.name for gpu in pool.gpus if gpu.is_unsupported]
    if len(names) >= max(pool.resources.gpu_count, len(pool.gpus)):
        raise InputError(f"No GPU can be used. {names[0]}: {error}")
    console.log_warning(f"{', '.join(names)} will not be used: {error}")


def check_gpu_availability(pool: WorkerPool, now: float) -> None:
    """Warn if every GPU is quarantined, and raise SweepError if all have been broken for too long."""
    gpus = pool.gpus
    if not gpus or not all(gpu.quarantine_reason for gpu in gpus):
        return
    reasons = "; ".join(f"{gpu.name}: {gpu.quarantine_reason}" for gpu in gpus)
    if all(gpu.broken_since is not None and gpu.broken_since <= now - BROKEN_GPU_TIMEOUT_SECONDS for gpu in gpus):
        raise SweepError(
            f"Every GPU has failed its probe for {BROKEN_GPU_TIMEOUT_SECONDS} s ({reasons}). "
            "Check the GPUs with nvidia-smi."
        )
    console.log_warning(f"Waiting for a usable GPU ({reasons}).")
