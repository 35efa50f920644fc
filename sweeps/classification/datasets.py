"""Conversion of tensors, arrays and torch Datasets to the stores and labels of a split."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from sweeps import console
from sweeps.errors import InputError
from sweeps.system.seeding import use_fixed_seeds

MAX_IN_MEMORY_BYTES = 4 * 2**30


def _get_input(item: Any) -> NDArray[Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"A Dataset's items must be pairs (input, label), but one is a {type(item).__name__}.")
    array = np.asarray(item[0].detach().cpu() if isinstance(item[0], torch.Tensor) else item[0])
    return array.astype(np.float32) if array.dtype == np.float64 else array


def to_stored_layout(array: NDArray[Any]) -> NDArray[Any]:
    """Return one uint8 image as (H, W, C), and any other input unchanged."""
    if array.dtype != np.uint8:
        return array
    if array.ndim == 3 and array.shape[0] < array.shape[2]:
        return array.transpose(1, 2, 0)
    return array[..., None] if array.ndim == 2 else array


class LazyDataset:
    """An array-like view of a Dataset that is read in every epoch, as it has random transforms or is too large."""

    def __init__(self, dataset: Any, example: NDArray[Any], checksum: list[float]) -> None:
        self.dataset = dataset
        self.shape = (len(dataset), *to_stored_layout(example).shape)
        self.dtype = example.dtype
        self.checksum = checksum

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        return np.stack([to_stored_layout(_get_input(self.dataset[int(row)])) for row in rows])

    def read_with_fixed_seed(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """Apply the same random transform to every row, so that duplicates stay equal."""
        inputs = []
        for row in rows[:, None]:
            with use_fixed_seeds():
                inputs.append(self[row])
        return np.concatenate(inputs)

    def fingerprint(self) -> object:
        return self.shape, self.checksum


class ExtendedDataset(LazyDataset):
    """A LazyDataset followed by in-memory rows."""

    def __init__(self, base: LazyDataset, extra: NDArray[Any]) -> None:
        self._base, self._extra = base, extra
        self.shape = (len(base) + len(extra), *base.shape[1:])
        self.dtype, self.checksum = base.dtype, base.checksum

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        count = len(self._base)
        return np.concatenate([self._base[row] if row < count else self._extra[row - count] for row in rows[:, None]])


Store = NDArray[Any] | LazyDataset


def read_dataset(dataset: Any) -> tuple[Store, list[Any]]:
    """Return the inputs and labels. The inputs are in memory if they are deterministic and small enough."""
    if isinstance(dataset, IterableDataset):
        dataset = list(dataset)
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError(f"Expected a pair (inputs, labels) or a non-empty Dataset, got {type(dataset).__name__}.")
    first = _get_input(dataset[0])
    is_in_memory = first.nbytes * len(dataset) <= MAX_IN_MEMORY_BYTES
    inputs = np.empty((len(dataset) if is_in_memory else 0, *first.shape), first.dtype)
    labels, sums = [], []
    with console.show_progress(f"Reading {len(dataset):,} examples", len(dataset)) as advance:
        for index in range(len(dataset)):
            item = dataset[index]
            array = _get_input(item)
            if array.shape != first.shape:
                raise InputError(
                    f"Item {index} of the Dataset has shape {array.shape}, but item 0 has shape {first.shape}. "
                    "Add a transform that gives all items the same shape."
                )
            if is_in_memory:
                inputs[index] = array
            labels.append(item[1].item() if hasattr(item[1], "item") else item[1])
            sums.append(float(array.sum()))
            advance(1)
    # Storing one draw of a random transform would silently disable the user's augmentation.
    probes = np.linspace(0, len(dataset) - 1, 200).astype(int).tolist()
    if is_in_memory and all(np.array_equal(_get_input(dataset[i]), inputs[i], equal_nan=True) for i in probes):
        return inputs, labels
    return LazyDataset(dataset, first, sums), labels


def _to_array(values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() else values).numpy()
    return values if isinstance(values, np.ndarray) else np.asarray(values)


def convert_labels(split_name: str, values: Any, input_count: int) -> NDArray[Any]:
    """Validate a split's labels, and return them as strings or int64."""
    labels = _to_array(values)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != (input_count,) or not input_count:
        raise InputError(
            f"The {split_name} data has {input_count} inputs and labels of shape {labels.shape}. "
            "Provide one label for each input."
        )
    if labels.dtype.kind in "OSUT":
        return labels.astype(str)
    if not np.array_equal(labels, np.round(labels)):
        raise InputError(f"The {split_name} labels are not integers. For regression, use @sweeps.task.")
    return labels.astype(np.int64)


def convert_inputs(split_name: str, inputs: Any) -> Store:
    """Validate a split's inputs, and return them as (N, H, W, C) uint8 images, int64 indices or float32 values."""
    if isinstance(inputs, LazyDataset):
        return inputs
    array = _to_array(inputs)
    if array.dtype.kind not in "buif" or array.ndim < 2:
        raise InputError(
            f"The {split_name} inputs must be numeric with one row per example, "
            f"got {array.dtype} of shape {array.shape}."
        )
    if array.dtype == np.uint8 and array.ndim == 3:
        return array[..., None]
    if array.dtype == np.uint8 and array.ndim == 4:
        is_channels_first = array.shape[1] < array.shape[3]
        return np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if is_channels_first else array
    if array.dtype.kind == "i":
        return array.astype(np.int64, copy=False)
    array = array.astype(np.float32, copy=False)
    if not np.isfinite(array.sum(dtype=np.float64)):
        raise InputError(f"The {split_name} inputs contain NaN or infinity. Replace those values.")
    return array
