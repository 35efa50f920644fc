"""Queries this machine's NVIDIA GPUs through NVML, which needs no CUDA context, and creates such a context."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import pynvml

from sweeps.errors import InputError
from sweeps.system.memory import MemoryUsage

DEVICE_FILES = Path("/dev")
PCI_DEVICE_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
MIG_REMEDY = (
    "--ranks and --gpus-per-trial above 1 need whole GPUs, because NCCL does not support MIG. "
    "Use one GPU for each trial, or list whole GPUs in CUDA_VISIBLE_DEVICES."
)


@contextlib.contextmanager
def open_nvml() -> Iterator[None]:
    """Raises NVMLError if there is no driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _iter_devices() -> Iterator[tuple[str, str, Any]]:
    """Yield (id, UUID, handle) for each GPU, or for each of its slices if it uses MIG."""
    for index in range(pynvml.nvmlDeviceGetCount()):
        slices = []
        with contextlib.suppress(pynvml.NVMLError):  # a GPU that has fallen off the bus
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            with contextlib.suppress(pynvml.NVMLError):  # MIG is not supported
                for slice_index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
                    with contextlib.suppress(pynvml.NVMLError):  # no slice at this index
                        slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slice_index))
            for handle in slices or [gpu]:
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                yield uuid if slices else str(index), uuid, handle


def _find_handles(name: str, devices: list[tuple[str, str, Any]]) -> list[Any]:
    return [handle for gpu_id, uuid, handle in devices if gpu_id == name or (len(name) > 4 and uuid.startswith(name))]


def list_visible_gpus() -> list[str]:
    """Return the ids for CUDA_VISIBLE_DEVICES, ordered by decreasing free memory."""
    free: dict[str, int] = {}
    if (visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return []
    try:
        with open_nvml():
            devices = list(_iter_devices())
            names = [name for name, _, _ in devices] if visible_ids is None else visible_ids.split(",")
            for name in map(str.strip, names):
                handles = _find_handles(name, devices)
                if not handles and not (name.isdigit() and int(name) < pynvml.nvmlDeviceGetCount()):
                    break  # as CUDA does
                free[name] = 0
                with contextlib.suppress(pynvml.NVMLError, IndexError):  # some devices do not report memory
                    free[name] = pynvml.nvmlDeviceGetMemoryInfo(handles[0]).free
    except pynvml.NVMLError as error:
        if any(DEVICE_FILES.glob("nvidia[0-9]*")):
            raise InputError(
                f"This machine has NVIDIA GPUs, but their driver does not respond ({error}). Fix it so that nvidia-smi "
                "works, which often needs a reboot. To train on the CPU instead, add --gpus 0."
            ) from None
    return sorted(free, key=lambda name: -free[name])


def get_gpu_uuids(gpu_ids: list[str]) -> dict[str, str]:
    """Return the UUID of each GPU, which is the same in every process. An id that NVML lacks maps to itself."""
    uuids = {gpu_id: gpu_id for gpu_id in gpu_ids}
    if gpu_ids:
        with contextlib.suppress(pynvml.NVMLError), open_nvml():
            devices = list(_iter_devices())
            for gpu_id in gpu_ids:
                for handle in _find_handles(gpu_id, devices)[:1]:
                    uuids[gpu_id] = pynvml.nvmlDeviceGetUUID(handle)
    return uuids


def get_device_order_variables() -> dict[str, str]:
    """Return the variables under which CUDA's indices equal NVML's, which this module and Slurm both use.

    A CUDA_VISIBLE_DEVICES that the user has set keeps the meaning that it has in a plain run.
    """
    is_user_selection = "CUDA_VISIBLE_DEVICES" in os.environ and (
        "SLURM_JOB_ID" not in os.environ or "CUDA_DEVICE_ORDER" in os.environ
    )
    return {} if is_user_selection else PCI_DEVICE_ORDER


def is_mig_device(gpu_id: str) -> bool:
    """Return whether `gpu_id` names a MIG slice, or a GPU in MIG mode, of which CUDA would use one slice."""
    if gpu_id.startswith("MIG-"):
        return True
    with contextlib.suppress(pynvml.NVMLError), open_nvml():
        is_index = gpu_id.isdigit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(int(gpu_id)) if is_index else pynvml.nvmlDeviceGetHandleByUUID(gpu_id)
        return bool(pynvml.nvmlDeviceGetMigMode(gpu)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def get_process_gpu_memory(pids: set[int], previous_peak_bytes: int) -> MemoryUsage | None:
    """Return the GPU memory of the processes in `pids`, on the first GPU that this process sees.

    In a PID namespace NVML reports the host's process ids, so any process may be the trial's. `allocated` is then the
    smallest process's memory and `peak` the largest's: both err towards fewer concurrent trials.
    """
    name = os.environ["CUDA_VISIBLE_DEVICES"].partition(",")[0]  # of several, the first usually holds the most
    with contextlib.suppress(pynvml.NVMLError), open_nvml():
        for gpu in _find_handles(name, list(_iter_devices()))[:1]:
            memory, processes = pynvml.nvmlDeviceGetMemoryInfo(gpu), pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            if own_bytes := [process.usedGpuMemory or 0 for process in processes if process.pid in pids]:
                allocated = peak = sum(own_bytes)
            elif processes and all(process.pid and psutil.pid_exists(process.pid) for process in processes):
                allocated = peak = 0
            else:
                process_bytes = [process.usedGpuMemory for process in processes if process.usedGpuMemory]
                allocated, peak = min(process_bytes, default=memory.used), max(process_bytes, default=memory.used)
            return MemoryUsage(
                allocated_bytes=allocated,
                peak_bytes=max(peak, previous_peak_bytes),
                free_bytes=memory.free,
                total_bytes=memory.total,
            )
    return None


def get_cuda_variables() -> dict[str, str]:
    """Return the variables that CUDA may read when it starts, except one that torch sets to CUDA's default."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    return {"CUDA_MODULE_LOADING": "LAZY"} | variables


def create_cuda_context() -> None:
    """Create the first GPU's primary context, which torch adopts. Errors are left for the trial to meet and report.

    This bypasses torch, whose allocator settings and generators must stay uninitialized, as in a new process.
    """
    with contextlib.suppress(OSError):
        cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        if cuda.cuInit(0) == 0 and cuda.cuDeviceGet(ctypes.byref(device), 0) == 0:
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)


def recommend_torch_build() -> str:
    """Return instructions to install the torch build for this machine's driver and oldest GPU."""
    build = "one for your driver and GPUs"
    with contextlib.suppress(pynvml.NVMLError, ValueError), open_nvml():
        driver = pynvml.nvmlSystemGetCudaDriverVersion()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        capabilities = sorted(tuple(pynvml.nvmlDeviceGetCudaComputeCapability(gpu)) for gpu in gpus)
        if driver < 12_000:
            return (
                f"The NVIDIA driver supports only CUDA {driver // 1000}. Upgrade it, or train on the CPU with --gpus 0."
            )
        is_old = min(capabilities) < (7, 5) or (driver < 13_000 and max(capabilities) < (10, 0))
        build = "the CUDA 12.6 build (cu126)" if is_old else "the CUDA 13.0 build (cu130)"
        if not is_old and driver < 13_000:
            build += ", with a driver for CUDA 13"
    return (
        f"Reinstall torch and torchvision as {build}; PyTorch's installation page gives the command. "
        "To train on the CPU instead, add --gpus 0."
    )
