"""Checks that a GPU works, by running a kernel on it."""

import contextlib
import re
from dataclasses import replace

import pynvml

from sweeps.protocol.messages import ProbeResult
from sweeps.system import gpus
from sweeps.system.memory import measure_gpu_memory
from sweeps.trial.diagnosis import describe_failure


def probe_gpu() -> ProbeResult:
    """Multiply matrices on each visible GPU. This creates a CUDA context, so call it in a child process."""
    import torch

    if not torch.cuda.device_count() and not any(gpus.DEVICE_FILES.glob("nvidia[0-9]*")):
        return ProbeResult()  # the cluster declares a GPU that does not exist
    try:
        for index in range(max(1, torch.cuda.device_count())):
            ones = torch.ones(64, 64, device=f"cuda:{index}")
            if (ones @ ones).sum().item() != 64**3:
                raise RuntimeError("it computed a wrong matrix product")
    except (RuntimeError, AssertionError) as error:
        failure = describe_failure(error)
        message = re.split(r"\n|\. ", str(error))[0].strip()
        if failure.cause == "torch_build":
            message = f"torch {torch.__version__} cannot run on it ({message}). {gpus.recommend_torch_build()}"
        return ProbeResult(failure=replace(failure, error=message))
    is_exclusive = False
    with contextlib.suppress(pynvml.NVMLError), gpus.open_nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        is_exclusive = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return ProbeResult(gpu_memory=measure_gpu_memory(), is_exclusive=is_exclusive)
