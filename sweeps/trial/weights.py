"""Selects, copies and writes the weights of a trial's models."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from sweeps.errors import CheckpointWriteError

COMPILED_ATTRIBUTE = "_orig_mod"  # under which torch.compile stores the module that it wraps
MAX_DENSE_ELEMENTS = 2**27  # a larger sparse tensor is omitted instead of being made dense
Weights = dict[str, torch.Tensor]


def unwrap_model(model: Any) -> Any:
    """Remove the wrappers of torch.compile and data parallelism, which add a prefix to the names of the weights."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap_model(model.module)
    inner = getattr(model, "_modules", {}).get(COMPILED_ATTRIBUTE)
    return model if inner is None else unwrap_model(inner)


def select_models(objects: Mapping[str, Any], only_name: str | None) -> dict[str, nn.Module]:
    """Return the modules among `objects` that have weights, restricted to `only_name` if it is given."""
    return {
        name: obj
        for name, obj in objects.items()
        if isinstance(obj, nn.Module) and only_name in (None, name) and obj.state_dict()
    }


def combine_models(objects: Mapping[str, Any], only_name: str | None) -> nn.Module | None:
    """Return the module to export: the one result of `select_models`, or a ModuleDict of several."""
    modules = {name: unwrap_model(model) for name, model in select_models(objects, only_name).items()}
    return nn.ModuleDict(modules) if len(modules) > 1 else next(iter(modules.values()), None)


def _allocate_like(tensor: torch.Tensor) -> torch.Tensor:
    """Allocate through NumPy, which requests huge pages. The first write to them is much faster."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    buffer = np.empty(tensor.numel() * tensor.element_size(), np.uint8)
    return torch.from_numpy(buffer).view(tensor.dtype).view(tensor.shape)


def copy_weights(weights: Mapping[str, Any], buffers: Weights) -> Weights:
    """Return dense CPU copies of `weights`. Matching tensors are removed from `buffers` and reused, which is faster."""
    copies = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        try:
            if tensor.is_quantized or (tensor.layout != torch.strided and tensor.numel() <= MAX_DENSE_ELEMENTS):
                tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            if tensor.layout != torch.strided or tensor.is_meta or tensor.dtype == torch.complex128:
                raise TypeError("safetensors does not support its type")
            buffer = buffers.pop(name, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                with torch.inference_mode(False):
                    buffer = _allocate_like(tensor)
            copies[name] = buffer.copy_(tensor.detach())
        except (RuntimeError, TypeError, ValueError) as error:
            if "CUDA" in str(error) or "memory" in str(error):
                raise
            print(f"labsweep: '{name}' is omitted from the saved weights ({error}).")
    return copies


def write_weights_file(weights: Weights, path: Path) -> None:
    """Write a safetensors file, or raise CheckpointWriteError."""
    try:
        safetensors.torch.save_file(weights, path)
    except safetensors.SafetensorError as error:  # only its message contains the errno
        match = re.search(r"os error (\d+)", str(error))
        error_number = int(match[1]) if match else errno.EIO
        raise CheckpointWriteError(error_number, os.strerror(error_number), str(path.parent)) from error
