"""Stores a sweep's data in files that all workers on a machine memory-map, so that it is in memory only once."""

import io
import mmap
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, override

import numpy as np

from sweeps.errors import InputError
from sweeps.protocol.messages import SharedData
from sweeps.system.files import get_file_version
from sweeps.tasks.main_module import DefinitionPickler, bind_definitions

ALIGNMENT_BYTES = 64


class _DataPickler(DefinitionPickler):
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.mapped_paths: list[str] = []

    @override
    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        # A slice of a memmap inherits `filename` and `offset`, which then misdescribe it; its `base` is not an mmap.
        if isinstance(obj, np.memmap) and isinstance(obj.base, mmap.mmap) and obj.mode == "r" and obj.filename:
            self.mapped_paths.append(os.fspath(obj.filename))
            return self.mapped_paths[-1], obj.dtype, obj.offset, obj.shape, "C" if obj.flags.c_contiguous else "F"
        return None

    @override
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(obj) is torch.Tensor and obj.layout == torch.strided and obj.numel():
            # torch's pickling copies the data, whereas NumPy's uses an out-of-band buffer.
            flat = obj.detach().cpu().contiguous().view(-1).view(torch.uint8)
            return _rebuild_tensor, (flat.numpy(), obj.dtype, tuple(obj.shape))
        return super().reducer_override(obj)


def _rebuild_tensor(raw: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(raw).view(dtype).view(shape)


def pack_data(data: Any, path: Path) -> SharedData:
    """Pickle `data` to `path`. Read-only memmaps in it are referenced, not copied."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = io.BytesIO()
    pickler = _DataPickler(pickled, buffers)
    try:
        pickler.dump_with_definitions(data)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"The task's data cannot be sent to the workers ({error}). "
            "Return arrays, tensors or plain objects from its data function, and open files inside the trial."
        ) from None
    spans = []
    with path.open("wb") as file:
        for part in [*(buffer.raw() for buffer in buffers), pickled.getbuffer()]:
            file.write(bytes(-file.tell() % ALIGNMENT_BYTES))
            spans.append((file.tell(), file.tell() + file.write(part)))
    return SharedData({name: get_file_version(name) for name in [str(path), *pickler.mapped_paths]}, spans)


def unpack_data(shared_data: SharedData, local_paths: Mapping[str, str]) -> Any:
    """Map the data copy-on-write, which isolates trials. `local_paths` gives each of its files on this machine."""

    class DataUnpickler(pickle.Unpickler):
        @override
        def persistent_load(self, reference: tuple[Any, ...]) -> Any:
            name, dtype, offset, shape, order = reference
            # Read-only, since the kernel refuses a copy-on-write mapping that exceeds its memory.
            return np.memmap(local_paths[name], dtype, "r", offset, shape, order)

    with Path(local_paths[next(iter(shared_data.files))]).open("rb") as file:
        mapping = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    *buffers, pickled = (mapping[start:end] for start, end in shared_data.spans)
    data, definitions = DataUnpickler(io.BytesIO(pickled), buffers=buffers).load()
    bind_definitions(definitions)
    return data
