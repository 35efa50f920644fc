"""Digests an object and everything that it references, to detect changes. A digest is valid in one process only."""

import ctypes
import functools
import gc
import inspect
import io
import itertools
import mmap
import os
import pickle
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, override

import numpy as np
import torch
from torch import nn

from sweeps.trial.weights import unwrap_model

# The state of these packages does not affect training.
LOG_PACKAGES = {"sweeps", "logging", "tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "matplotlib"}
SAMPLE_SIZE = 4096
MAX_WRITABLE_MAP_BYTES = 2**30  # a larger map may exceed memory, so it is never read in full
# Lightning sets these while it calls hooks and logs.
TRANSIENT_ATTRIBUTES = ("_current_fx_name", "_metric_attributes")
# Python 3.14 stores a class's annotations as a function whose closure holds the class dictionary and its caches.
ANNOTATION_FUNCTIONS = {"__annotate__", "__annotate_func__"}
COMBINATORIC_ITERATORS = (
    itertools.product,
    itertools.permutations,
    itertools.combinations,
    itertools.combinations_with_replacement,
)


def iter_named_globals(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((name, namespace[name]) for name in code.co_names if name in namespace and not name.startswith("__"))
    if "environ" in code.co_names:
        yield "os.environ", dict(os.environ)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from iter_named_globals(inner, namespace)


def is_logging_module(module_name: str) -> bool:
    return not LOG_PACKAGES.isdisjoint(module_name.split("."))


def _compute_sums(words: Any) -> list[Any]:
    """Return the row and column sums of `words` as a matrix. They detect both changed and permuted values."""
    matrix_size = len(words) - len(words) % SAMPLE_SIZE
    rows = words[:matrix_size].reshape(-1, SAMPLE_SIZE)
    return [rows.sum(0, dtype=words.dtype), rows.sum(1, dtype=words.dtype), words[matrix_size:]]


def _compute_checksum(values: Any) -> tuple[Any, ...]:
    if isinstance(values, np.ndarray):
        sample = values.flat[:: 1 + values.size // SAMPLE_SIZE].tobytes()
        is_map = isinstance(values, np.memmap) and values.mode is not None
        if is_map and values.flags.writeable and values.nbytes > MAX_WRITABLE_MAP_BYTES:
            raise ValueError(f"Cannot digest a writable memory map of {values.nbytes} bytes.")
        if (is_map and not values.flags.writeable) or values.size <= SAMPLE_SIZE:
            return values.shape, zlib.crc32(sample)
        words: Any = (
            values.view(f"u{values.itemsize}") if values.itemsize in (1, 2, 4, 8) else values.ravel().view(np.uint8)
        )
        return (
            values.shape,
            zlib.crc32(sample),
            [zlib.crc32(sums.tobytes()) for sums in _compute_sums(words.reshape(-1))],
        )
    if values.layout != torch.strided:
        return _compute_checksum(torch.ops.aten._values(values) if values.is_sparse else values.values())
    values = values.detach().int_repr() if values.is_quantized else values.detach()
    words = torch.view_as_real(values) if values.is_complex() else values
    words = words.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[words.element_size()])
    if words.is_cpu:
        return _compute_checksum(words.numpy())
    return tuple(_compute_checksum(sums.cpu()) for sums in _compute_sums(words.reshape(-1)))


def _read_itertools_state(iterator: Any, base_type: type) -> tuple[Any, ...]:
    """Return the C struct of `iterator`, which holds its counters and flags, and the objects that it references.

    Python 3.14 removed pickling from itertools, and no public interface exposes an iterator's position.

    Raises:
        ValueError: The position cannot be determined.
    """
    attributes = getattr(iterator, "__dict__", None)  # Read first: creating the dictionary changes the referents.
    struct_bytes = ctypes.string_at(id(iterator) + object.__basicsize__, base_type.__basicsize__ - object.__basicsize__)
    referents = gc.get_referents(iterator)
    if base_type is itertools.zip_longest:  # Its tuple of inputs has a NULL entry for each exhausted input.
        referents = [gc.get_referents(referent) if type(referent) is tuple else referent for referent in referents]
    if base_type not in COMBINATORIC_ITERATORS:
        return struct_bytes, referents, attributes
    # The indices are allocated outside the struct. The last result determines them if no pool repeats an object.
    if type(iterator) is not base_type:
        raise ValueError(f"Cannot locate the pools of the {base_type.__name__} subclass {type(iterator).__name__}.")
    pools, *last_results = (referent for referent in referents if type(referent) is tuple)
    pools = pools if base_type is itertools.product else (pools,)
    if last_results and any(len(set(map(id, pool))) < len(pool) for pool in pools):
        raise ValueError(f"Cannot determine the position of {base_type.__name__}() over repeated elements.")
    return struct_bytes, referents, [list(map(id, result)) for result in last_results]


class _CrcWriter:
    value = 0

    def write(self, data: bytes) -> None:
        self.value = zlib.crc32(data, self.value)


class _DigestPickler(pickle.Pickler):
    """Traverses built-in containers in C, and replaces each other object with the result of `describe`."""

    def __init__(self, writer: _CrcWriter, describe: Callable[[Any], Any]) -> None:
        super().__init__(writer, protocol=5)
        self._describe_object = describe

    @override
    def reducer_override(self, obj: Any) -> Any:
        return NotImplemented if obj is tuple else (tuple, (), (id(type(obj)), self._describe_object(obj)))


class Digester:
    def __init__(self, placeholders: Mapping[int, Any], is_user_module: Callable[[str], bool]) -> None:
        """An object whose id is in `placeholders` is digested as that entry, regardless of its contents."""
        self._placeholders, self._is_user_module = placeholders, functools.cache(is_user_module)
        self._checksums: dict[int, tuple[Any, Any]] = {}

    def __call__(self, obj: Any) -> object:
        """Return the digest of `obj`. If `obj` cannot be inspected, the result equals no other digest."""
        try:
            _DigestPickler(writer := _CrcWriter(), self._describe_object).dump(self._placeholders.get(id(obj), obj))
        except Exception:
            return object()
        return writer.value

    def _describe_object(self, obj: Any) -> Any:
        cls = type(obj)
        if id(obj) in self._placeholders and not issubclass(cls, nn.Module):
            return self._placeholders[id(obj)]
        if is_logging_module(cls.__module__) and not self._is_user_module(cls.__module__):
            return None
        if issubclass(cls, torch.Tensor) or (issubclass(cls, np.ndarray) and not obj.dtype.hasobject):
            if id(obj) not in self._checksums:
                self._checksums[id(obj)] = obj, _compute_checksum(obj)  # the reference prevents reuse of its id
            return self._checksums[id(obj)][1]
        if issubclass(cls, nn.Module):
            attributes = {name: value for name, value in vars(obj).items() if name not in TRANSIENT_ATTRIBUTES}
            if id(obj) in self._placeholders:
                del attributes["training"]
            # Exclude the ModelObserver, which is added and removed during training.
            hooks = attributes.pop("_forward_pre_hooks", {}).values()
            attributes["_forward_pre_hooks_with_kwargs"] = [
                hook for hook in hooks if not type(hook).__module__.startswith("sweeps.")
            ]
            return (cls, attributes) if (inner := unwrap_model(obj)) is obj else inner
        if issubclass(cls, type | types.ModuleType):
            if not self._is_user_module(obj.__module__ if issubclass(cls, type) else obj.__name__):
                return id(obj)
            members = {
                name: member
                for name, member in vars(obj).items()
                if not name.startswith("__") or (inspect.isfunction(member) and name not in ANNOTATION_FUNCTIONS)
            }
            return members, getattr(obj, "__bases__", None) if issubclass(cls, type) else None
        if issubclass(cls, property):
            return obj.fget, obj.fset
        if hasattr(cls, "cache_info") and self._is_user_module(obj.__module__ or ""):  # functools.cache
            return [referent for referent in gc.get_referents(obj) if not isinstance(referent, type)]
        if cls is types.FunctionType:
            return self._describe_function(obj)
        if cls in (types.MethodType, staticmethod, classmethod):
            return obj.__func__, getattr(obj, "__self__", None)
        if issubclass(cls, io.StringIO | io.BytesIO) and not obj.closed:
            return obj.getvalue(), obj.tell()
        if issubclass(cls, mmap.mmap) and not obj.closed:
            return _compute_checksum(np.frombuffer(obj, np.uint8)), obj.tell()
        if issubclass(cls, io.IOBase):  # a write-only stream cannot affect training
            return obj.tell() if not obj.closed and obj.readable() else None
        for base_type in cls.__mro__:
            if base_type.__module__ == "itertools":
                return _read_itertools_state(obj, base_type)
        return self._describe_instance(obj)

    def _describe_function(self, function: types.FunctionType) -> Any:
        if not self._is_user_module(function.__module__ or ""):
            return id(function.__code__), getattr(function, "__wrapped__", None)
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        named_globals = dict(iter_named_globals(function.__code__, function.__globals__))
        return (
            id(function.__code__),
            cells,
            named_globals,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
        )

    def _describe_instance(self, obj: Any) -> Any:
        """Use the pickled state. Add the attributes of a user's class, since its `__getstate__` may omit some."""
        attributes = getattr(obj, "__dict__", None)
        try:
            reduced = obj.__reduce_ex__(4)
        except Exception:
            if inspect.isgenerator(obj) and obj.gi_frame and is_logging_module(obj.gi_frame.f_globals["__name__"]):
                return None
            if attributes is None and isinstance(obj, Iterator):
                raise  # such as a generator, whose position cannot be read
            return attributes
        if isinstance(reduced, str):
            return getattr(obj, "__self__", id(obj))
        items = [list(iterator) for iterator in reduced[3:5] if iterator]
        return reduced[1:3], items, attributes if self._is_user_module(type(obj).__module__) else None
