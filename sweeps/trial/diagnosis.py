"""Converts an exception in a trial to a `Failure`, and classifies its cause."""

import re
import traceback
from pathlib import Path

from sweeps.errors import CheckpointWriteError, ProgramError, TrialUsageError
from sweeps.protocol.job import Failure, FailureCause
from sweeps.redaction import redact_text
from sweeps.tasks.loader import format_user_error

# torch has no exception class for most of these errors. The first matching cause applies.
MESSAGE_PATTERNS: dict[FailureCause, tuple[str, ...]] = {
    "gpu_memory": (
        "CUDA out of memory",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "[CUDA]: out of memory",  # Triton
        "CUDA_ERROR_OUT_OF_MEMORY",
        "cudaErrorMemoryAllocation",
        "_ALLOC_FAILED",  # cuBLAS, cuSOLVER, cuSPARSE, cuFFT and cuDNN 8
        "DEVICE_ALLOCATION_FAILED",  # cuDNN 9
        "'out of memory'",  # NCCL
        "Failed to CUDA calloc",
    ),
    "torch_build": (
        "no kernel image is available",
        "driver on your system is too old",
        "driver version is insufficient",
        "Torch not compiled with CUDA",
        "Found no NVIDIA driver",
    ),
    "gpu": (
        "busy or unavailable",
        "uncorrectable ECC",
        "uncorrectable NVLink",
        "unspecified launch failure",
        "launch timed out",
        # A faulty GPU and a faulty kernel both cause these four. The retry policy distinguishes them.
        "illegal memory access",
        "illegal instruction was encountered",
        "misaligned address",
        "STATUS_EXECUTION_FAILED",
        "CUDA unknown error",
        "CUDA error: unknown error",
        "CUDA driver initialization failed",
        "No CUDA GPUs are available",
    ),
    "transient": ("is killed by signal", "exited unexpectedly", "can't allocate memory"),  # DataLoader, host memory
}
EXCEPTION_TYPES: dict[FailureCause, tuple[type, ...]] = {
    "usage": (TrialUsageError,),
    "disk": (CheckpointWriteError,),
    "transient": (OSError, MemoryError),
}
KILLED_STATUSES = (-9, -11, 137, 139)  # SIGKILL and SIGSEGV, directly or through a shell
MAX_ERROR_LENGTH = 1000


def describe_failure(error: BaseException) -> Failure:
    """Return the message, traceback and cause of `error`. The traceback omits the frames that run the trial."""
    if isinstance(error, ProgramError):
        return _describe_program_failure(error)
    exception = traceback.TracebackException.from_exception(error)
    exception.stack[:] = [frame for frame in exception.stack if not _is_runtime_file(frame.filename)] or exception.stack
    message = format_user_error(error) if isinstance(error, TrialUsageError) else f"{type(error).__name__}: {error}"
    cause = next((cause for cause, classes in EXCEPTION_TYPES.items() if isinstance(error, classes)), None)
    locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in exception.stack]
    return Failure(
        error=redact_text(message)[:MAX_ERROR_LENGTH],
        cause=cause or _classify_message(f"{error}\n{error.__cause__ or ''}"),
        traceback=redact_text("".join(exception.format())),
        signature=" ".join([type(error).__name__, *locations]),
    )


def _is_runtime_file(filename: str) -> bool:
    """Return whether the file loads or runs trials. The methods of `Trial`, which the user calls, do not count."""
    path = Path(filename)
    is_runtime_package = path.parent.name in ("trial", "tasks", "worker", "protocol", "system")
    return is_runtime_package and path.parent.parent == Path(__file__).parents[1] and path.name != "trial.py"


def _classify_message(message: str) -> FailureCause | None:
    return next((cause for cause, texts in MESSAGE_PATTERNS.items() if any(text in message for text in texts)), None)


def _describe_program_failure(error: ProgramError) -> Failure:
    message = str(error)[:MAX_ERROR_LENGTH]
    locations = re.findall(r'File ".*", line \d+', error.output)
    is_transient = error.status in KILLED_STATUSES or re.search(r"\b(OS|Memory|Connection\w*)Error\b", message)
    return Failure(
        error=message,
        cause=_classify_message(error.output) or ("transient" if is_transient else None),
        traceback=f"{error.output}\n",
        signature=" ".join(locations) or re.sub(r"[\d.e+-]*\d", "", message),  # numbers may be parameter values
    )
