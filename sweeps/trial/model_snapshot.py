"""Serializes the scored module without its weights, so that the export need not run the task's set-up again.

The snapshot holds what a state dict lacks: the layers, their plain attributes and hooks, and the user's classes with
the globals that they read. It refers to nothing in this package, so later releases can load it.
"""

import contextlib
import functools
import importlib.util
import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from sweeps.redaction import get_redactor
from sweeps.tasks.sources import is_library
from sweeps.trial.digests import is_logging_module

MAX_SNAPSHOT_BYTES = 64 * 2**20  # a larger snapshot holds a data set, and would be copied at every best epoch
_TRAINING_ONLY_TYPES = (DataLoader, Dataset, torch.optim.Optimizer, io.IOBase)
_AS_NONE = (type(None), ())


class _BoundedBuffer(io.BytesIO):
    def check_capacity(self, byte_count: int) -> None:
        if self.tell() + byte_count > MAX_SNAPSHOT_BYTES:
            raise pickle.PicklingError(f"the snapshot exceeds {MAX_SNAPSHOT_BYTES} bytes")

    def write(self, data: Any) -> int:
        self.check_capacity(memoryview(data).nbytes)
        return super().write(data)


class _EmptyTensor:
    """Unpickles as an uninitialized CPU tensor with the shape and dtype of `tensor`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._factory = functools.partial(torch.empty, tuple(tensor.shape), dtype=tensor.dtype, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._factory, ()


class _ModulePickler(cloudpickle.Pickler):
    """Moves tensors to the CPU. Stores None for objects that inference does not use or that cannot be pickled."""

    def __init__(self, buffer: _BoundedBuffer, module: nn.Module, hook: object) -> None:
        super().__init__(buffer, protocol=5)
        self._buffer, self._hook = buffer, hook
        self._weights = {id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, torch.device):
            return torch.device, ("cpu",)
        if isinstance(obj, _EmptyTensor) or obj is self._hook:
            return NotImplemented
        module_name = type(obj).__module__
        if isinstance(obj, _TRAINING_ONLY_TYPES) or (is_logging_module(module_name) and is_library(module_name)):
            return _AS_NONE
        if isinstance(obj, type | types.FunctionType) or type(obj) in self.dispatch_table:
            return super().reducer_override(obj)
        try:
            return obj.__reduce_ex__(self.proto)
        except Exception:  # a lock or a generator, or a parametrized layer, which refuses __getstate__
            return (object.__new__, (type(obj),), vars(obj)) if isinstance(obj, nn.Module) else _AS_NONE

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if id(tensor) not in self._weights:
            self._buffer.check_capacity(tensor.numel() * tensor.element_size())
            return tensor.detach().to("cpu", copy=True).__reduce_ex__(self.proto)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter, (_EmptyTensor(tensor), tensor.requires_grad)
        return _EmptyTensor(tensor).__reduce__()


class _ModuleUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        """Creates new classes. Given its tracking id, cloudpickle would overwrite the methods of the caller's class."""
        obj = super().find_class(module_name, name)
        if module_name.startswith("cloudpickle") and name == "_make_skeleton_class":
            return lambda *arguments: obj(*arguments[:-2], None, arguments[-1])
        return obj


@contextlib.contextmanager
def _pickle_user_code_by_value(module: nn.Module) -> Iterator[None]:
    names = {base.__module__ for layer_type in set(map(type, module.modules())) for base in layer_type.__mro__}
    with contextlib.ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value():
            if not is_library(name) and not name.startswith("labsweep.") and sys.modules[name].__name__ == name:
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def serialize_module(module: nn.Module, hook: object = None) -> bytes | None:
    """Return the snapshot of `module`, or None if it cannot be pickled within MAX_SNAPSHOT_BYTES or holds a secret.

    `hook` is the module's ModelObserver, which pickles as a no-op.
    """
    buffer = _BoundedBuffer()
    buffer.write(importlib.util.MAGIC_NUMBER)
    try:
        with _pickle_user_code_by_value(module):
            _ModulePickler(buffer, module, hook).dump(module)
    except Exception:
        return None
    return None if get_redactor().contains_secret(buffer.getvalue()) else buffer.getvalue()


def deserialize_module(snapshot: bytes) -> nn.Module:
    """Return the module of `snapshot` on the CPU. Its weights are uninitialized.

    Raises:
        pickle.UnpicklingError: If the snapshot holds bytecode of another Python version.
    """
    buffer = io.BytesIO(snapshot)
    if buffer.read(len(importlib.util.MAGIC_NUMBER)) != importlib.util.MAGIC_NUMBER:
        raise pickle.UnpicklingError("the snapshot was written by another Python version")
    return _ModuleUnpickler(buffer).load()
