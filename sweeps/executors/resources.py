"""The available cores and GPUs, and their division among workers."""

import math
import platform
from dataclasses import dataclass, replace

from sweeps import console
from sweeps.errors import InputError, InsufficientResourcesError
from sweeps.storage.config import RunConfig
from sweeps.system import slurm
from sweeps.system.leases import get_lease_directory, read_leases

# A GPU starts with the first number of trials, and gets up to the second while its measured throughput rises.
INITIAL_TRIALS_PER_GPU, MAX_TRIALS_PER_GPU = 4, 16


@dataclass(frozen=True)
class Capacity:
    """The totals of a machine or a cluster."""

    cpu_count: int
    gpu_count: int
    max_gpus_per_node: int | None = None
    max_cpus_per_node: int | None = None
    is_cluster: bool = False


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The number of workers, and the CPUs and GPUs that each one reserves."""

    worker_count: int
    cpus: float = 1
    gpus: float = 0
    rank_count: int = 1
    thread_count: int = 1  # per rank

    @property
    def gpu_count(self) -> int:
        return round(self.worker_count * self.gpus)


def count_usable_cores() -> int:
    """Count the cores that this process's affinity, cgroup quota and Slurm allocation allow."""
    import joblib

    return int(min(joblib.cpu_count(), slurm.get_allocated_cores()))


def is_cpu_only(requested_gpu_count: int | None) -> bool:
    """Return whether --gpus is 0, or is unset in a Slurm job that has no GPUs."""
    return requested_gpu_count == 0 or (requested_gpu_count is None and slurm.has_no_gpus())


def get_usable_gpus(run_config: RunConfig) -> list[str]:
    """Return the GPU ids to train on: those that the fewest sweeps claim first, then by descending free memory.

    Raises InputError if torch cannot use them.
    """
    from sweeps.system.gpus import MIG_REMEDY, get_gpu_uuids, is_mig_device, list_visible_gpus, recommend_torch_build

    if is_cpu_only(run_config.gpus):
        return []
    if gpu_ids := list_visible_gpus():
        import torch

        if not torch.cuda.is_available():
            build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
            raise InputError(
                f"torch {torch.__version__}, {build}, cannot use this machine's GPUs. {recommend_torch_build()}"
            )
    elif (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        console.log_info("Training is on the CPU: labsweep supports CUDA GPUs, but not Apple's.")
    if run_config.gpus_for_each_trial > 1 and (mig_ids := list(filter(is_mig_device, gpu_ids))):
        gpu_ids = [gpu_id for gpu_id in gpu_ids if gpu_id not in mig_ids]
        if len(gpu_ids) < (required_count := max(run_config.gpus_for_each_trial, run_config.gpus or 0)):
            raise InputError(
                f"The sweep needs {required_count} whole GPUs, but this machine has {len(gpu_ids)}, "
                f"and {len(mig_ids)} MIG devices. {MIG_REMEDY}"
            )
    check_resource_request(run_config, Capacity(run_config.cpus or 1, len(gpu_ids)))
    if len(gpu_ids) > 1 and (leases := read_leases(get_lease_directory())):
        uuids = get_gpu_uuids(gpu_ids)
        gpu_ids.sort(key=lambda gpu_id: sum(uuids[gpu_id] in lease.gpus.ids for lease in leases))
    return gpu_ids[: run_config.gpus]


def check_resource_request(run_config: RunConfig, capacity: Capacity) -> None:
    """Raise InputError if --gpus, --cpus, --gpus-per-trial or --ranks exceeds `capacity`."""
    location = "the cluster" if capacity.is_cluster else "this machine"
    if run_config.gpus and run_config.gpus > capacity.gpu_count:
        raise InsufficientResourcesError("gpus", run_config.gpus, capacity.gpu_count, location)
    if run_config.cpus and run_config.cpus > capacity.cpu_count:
        raise InsufficientResourcesError("cpus", run_config.cpus, capacity.cpu_count, location)
    gpu_count = count_requested_gpus(run_config, capacity)
    node_gpu_count = min(gpu_count, capacity.max_gpus_per_node or gpu_count)
    if (gpu_count or run_config.gpus_per_trial) and run_config.gpus_for_each_trial > node_gpu_count:
        option = "--gpus-per-trial" if run_config.gpus_per_trial else "--ranks"
        remedy = "Lower it" if run_config.gpus_per_trial else "Lower it, or run the ranks on the CPU with --gpus 0"
        raise InputError(
            f"{option} {run_config.gpus_for_each_trial} needs that many GPUs on one node, "
            f"but the sweep has at most {node_gpu_count} on one. {remedy}."
        )


def count_requested_gpus(run_config: RunConfig, capacity: Capacity) -> int:
    """Return --gpus, which defaults to all of them."""
    return capacity.gpu_count if run_config.gpus is None else run_config.gpus


def allocate_resources(run_config: RunConfig, capacity: Capacity, previous: Resources | None = None) -> Resources:
    """Divide `capacity` among workers. If `previous` is given, only its `worker_count` changes."""
    trial_count = run_config.trials or math.inf
    trial_gpus, rank_count = run_config.gpus_for_each_trial, run_config.ranks
    cpu_count = max(1, min(run_config.cpus or capacity.cpu_count, capacity.cpu_count))
    gpu_count = int(min(count_requested_gpus(run_config, capacity), capacity.gpu_count, trial_count * trial_gpus))
    if previous:
        max_count = gpu_count / previous.gpus if previous.gpus else trial_count
        return replace(previous, worker_count=max(1, int(min(cpu_count / previous.cpus, max_count) + 1e-6)))
    if gpu_count and trial_gpus > 1:
        worker_count = gpu_count // trial_gpus
        cpus = _truncate_fraction(min(trial_gpus, cpu_count / worker_count, capacity.max_cpus_per_node or trial_gpus))
        return Resources(worker_count=worker_count, cpus=int(cpus) or cpus, gpus=trial_gpus, rank_count=rank_count)
    max_concurrent_trials = max(8, trial_count / 4)  # if every trial ran at once, the sampler would have no results
    if gpu_count:
        # A GPU trial keeps one core busy. Ray fills GPUs one at a time, so each gets the same number of workers;
        # the pool then uses as many of them as the GPU's memory and throughput allow.
        limit = INITIAL_TRIALS_PER_GPU  # on a cluster, an unused worker would still cost a core and a fork server
        while not capacity.is_cluster and 2 * limit <= min(MAX_TRIALS_PER_GPU, max_concurrent_trials / gpu_count):
            limit *= 2
        workers_per_gpu = run_config.trials_per_gpu or max(
            1, min(cpu_count // gpu_count, limit, math.ceil(min(trial_count, 1e9) / gpu_count))
        )
        worker_count = gpu_count * workers_per_gpu
        cpus = _truncate_fraction(min(1, cpu_count / worker_count))
        return Resources(worker_count=worker_count, cpus=cpus, gpus=_truncate_fraction(1 / workers_per_gpu))
    slot_count = max(1, cpu_count // rank_count)
    if capacity.is_cluster:  # one core per rank fits nodes of any size
        cpus = min(cpu_count, rank_count, capacity.max_cpus_per_node or cpu_count)
        return Resources(worker_count=int(min(slot_count, trial_count)), cpus=cpus, rank_count=rank_count)
    worker_count = int(min(slot_count, trial_count, max_concurrent_trials))  # the spare cores become threads
    return Resources(worker_count=worker_count, rank_count=rank_count, thread_count=slot_count // worker_count)


def _truncate_fraction(fraction: float) -> float:
    return math.floor(fraction * 10_000) / 10_000  # Ray's precision
