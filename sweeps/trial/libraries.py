"""Classifies the code that a training loop runs by where it can keep state."""

import functools
import importlib.machinery
import sys
import types
from typing import Any

import numpy as np
import torch

from sweeps.tasks.sources import is_library
from sweeps.trial.digests import is_logging_module

# These keep training state in the objects that the caller holds, in the global random generators and in
# `get_global_settings`. The globals of every other library are checked.
TRUSTED_PACKAGES = {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "triton", "sympy", "safetensors"),
    *("numpy", "scipy", "sklearn", "pandas", "pyarrow", "PIL", "psutil", "threadpoolctl"),
    *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
    *("transformers", "tokenizers", "accelerate", "datasets"),
}
# The parts of the standard library that reach another process, or state that Python cannot read.
OPAQUE_STANDARD_MODULES = {
    *("subprocess", "multiprocessing", "concurrent.futures.process", "socket", "ssl", "http", "xmlrpc"),
    *("urllib.request", "sqlite3", "dbm", "shelve", "ctypes", "decimal", "contextvars"),
}
OPAQUE_OS_FUNCTIONS = {"system", "popen", "fork", "posix_spawn", "posix_spawnp", "read", "pread", "putenv"}


def get_package_name(module_name: str) -> str:
    return module_name.partition(".")[0]


def is_standard_library(module_name: str) -> bool:
    return get_package_name(module_name) in sys.stdlib_module_names


def is_trusted_library(module_name: str) -> bool:
    is_listed = get_package_name(module_name) in TRUSTED_PACKAGES or is_logging_module(module_name)
    return is_standard_library(module_name) or (is_listed and is_library(module_name))


def is_opaque_standard_function(module_name: str, function_name: str) -> bool:
    if module_name in ("os", "posix"):
        return function_name in OPAQUE_OS_FUNCTIONS
    public_name = module_name.lstrip("_")
    return any(f"{public_name}.".startswith(f"{name}.") for name in OPAQUE_STANDARD_MODULES)


@functools.cache
def has_native_code(package_name: str) -> bool:
    """Return whether an extension module of the package is loaded."""
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    return any(
        str(getattr(module, "__dict__", {}).get("__file__")).endswith(suffixes)
        for name, module in list(sys.modules.items())
        if get_package_name(name) == package_name
    )


def identify_callable(function: Any) -> tuple[str, str]:
    """Return the names of its module and of itself. The module's name is empty if it is unknown."""
    if type(function) is types.MethodType:
        return identify_callable(function.__func__)
    if isinstance(function, types.BuiltinFunctionType):
        owner = function.__self__
        if function.__module__ or owner is None or isinstance(owner, types.ModuleType):
            return function.__module__ or getattr(owner, "__name__", ""), function.__name__
        return (owner if isinstance(owner, type) else type(owner)).__module__, function.__name__
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return function.__objclass__.__module__, function.__name__
    if isinstance(function, type | types.FunctionType) or type(function).__name__.startswith("cython_function"):
        return function.__module__ or "", function.__name__
    return type(function).__module__, type(function).__name__


def get_global_settings() -> tuple[Any, ...]:
    """Return the process-wide settings of torch and NumPy that can change a result."""
    cudnn = torch.backends.cudnn
    return (
        torch.get_default_dtype(),
        str(torch.get_default_device()),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        np.geterr(),
    )
