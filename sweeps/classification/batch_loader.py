"""Vectorized batch loading: rows are gathered, augmented and normalized in chunks of many batches."""

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sweeps.classification.data import Data, DataInfo
from sweeps.classification.datasets import LazyDataset, Store
from sweeps.classification.predictor import Predictor
from sweeps.classification.recipe import Recipe
from sweeps.classification.splits import IntArray, Split
from sweeps.trial.rng_state import seed_everything

# A chunk fits in a CPU's cache, or is large enough to amortize a GPU's kernel launches.
CHUNK_ELEMENT_COUNTS = {"cpu": 2**20, "cuda": 2**25}
# Each trial on a GPU has its own copy of a store, so a larger store stays in host memory.
MAX_GPU_MEMORY_FRACTION = 0.1
DATALOADER_WORKER_COUNTS = {"cpu": 2, "cuda": 4}

_device_cache: dict[int, Tensor] = {}  # keyed by id(store); an entry is removed when its store is collected


def _can_upload(store: Store, device: torch.device) -> bool:
    if device.type != "cuda" or not isinstance(store, np.ndarray):
        return False
    return store.nbytes <= MAX_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory


def _upload_store(store: Store, device: torch.device) -> Tensor:
    if id(store) not in _device_cache:
        _device_cache[id(store)] = torch.tensor(store, device=device)
        weakref.finalize(store, _device_cache.pop, id(store), None)
    return _device_cache[id(store)]


def clear_device_cache() -> None:
    """Call this in a process that outlives its sweep, where a store may be modified in place."""
    _device_cache.clear()


def _to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy from pinned memory, because a copy from pageable memory synchronizes with the GPU."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


class _SeededChunks(Dataset[Any]):
    """Each chunk has its own seed, so its random transforms do not depend on which DataLoader worker reads it."""

    def __init__(self, store: LazyDataset, chunks: list[IntArray], seed: int) -> None:
        self._store, self._chunks, self._seed = store, chunks, seed

    def __len__(self) -> int:
        return len(self._chunks)

    def __getitem__(self, index: int) -> Any:
        seed_everything(self._seed + index)
        return self._store[self._chunks[index]]


class BatchLoader:
    def __init__(self, split: Split, info: DataInfo, device: torch.device) -> None:
        self.split, self.info, self.device = split, info, device
        self.labels = torch.tensor(split.labels, device=device)
        self._gpu_store = _upload_store(split.store, device) if _can_upload(split.store, device) else None
        element_count = CHUNK_ELEMENT_COUNTS["cpu" if isinstance(split.store, LazyDataset) else device.type]
        self._chunk_size = max(1, element_count // math.prod(info.shape))

    def _gather_inputs(self, indices: Tensor) -> Tensor:
        rows = self.split.rows[indices.numpy()]
        if self._gpu_store is not None:
            return self._gpu_store.index_select(0, _to_device(torch.from_numpy(rows), self.device))
        return _to_device(torch.from_numpy(np.ascontiguousarray(self.split.store[rows])), self.device)

    def _read_chunks(self, chunks: Sequence[Tensor]) -> Iterator[Tensor]:
        """DataLoader workers prefetch a LazyDataset while the network trains."""
        if not isinstance(self.split.store, LazyDataset):
            return map(self._gather_inputs, chunks)
        rows = [self.split.rows[indices.numpy()] for indices in chunks]
        loader = DataLoader(
            _SeededChunks(self.split.store, rows, seed=int(torch.randint(2**31, ()))),
            batch_size=None,
            num_workers=DATALOADER_WORKER_COUNTS[self.device.type],
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        return (_to_device(inputs, self.device) for inputs in loader)

    def iter_eval_batches(self) -> Iterator[Tensor]:
        """Yield all inputs in order, in the form that a Predictor takes."""
        for indices in torch.arange(len(self.split)).split(min(1 + self._chunk_size // 4, 2048)):
            inputs = self._gather_inputs(indices)
            yield to_float_images(inputs) if self.info.is_image else inputs

    def iter_train_chunks(
        self, order: Tensor, recipe: Recipe, predictor: Predictor, epoch: int, epoch_count: int, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (indices, inputs) in chunks of whole batches, augmented and normalized for `predictor.network`."""
        size = [recipe.compute_crop_size(length, epoch, epoch_count) for length in self.info.shape[1:]]
        should_augment = len(size) == 2 and (recipe.augment != "none" or tuple(size) != self.info.shape[1:])
        scale, offset = 1 / (255 * predictor.std), -predictor.mean / predictor.std
        if self.info.is_image:  # with full-size constants, addcmul makes one pass over contiguous memory
            scale, offset = (x.expand(1, -1, *size).permute(0, 2, 3, 1).contiguous() for x in (scale, offset))
        chunks = order.split(max(1, self._chunk_size // recipe.batch_size) * recipe.batch_size)
        for inputs, host_indices in zip(self._read_chunks(chunks), chunks, strict=True):
            indices = _to_device(host_indices, self.device)
            if should_augment:
                # Flipping each image in alternate epochs covers both orientations sooner than random flips do.
                flip_mask = (indices + epoch) % 2 == 0 if recipe.uses_flips else None
                channels_last = inputs if self.info.is_image else inputs.permute(0, 2, 3, 1)
                inputs = augment_images(channels_last, size, flip_mask, recipe.uses_shifts)
                inputs = inputs if self.info.is_image else inputs.permute(0, 3, 1, 2)
            if self.info.is_image:
                inputs = inputs.float()
                inputs = torch.addcmul(offset, inputs, scale, out=inputs).to(dtype).permute(0, 3, 1, 2)
            yield indices, inputs


def to_float_images(images: Tensor) -> Tensor:
    """Convert (N, H, W, C) uint8 images to (N, C, H, W) floats in [0, 1]."""
    return images.permute(0, 3, 1, 2).float().div_(255)


def _sample_windows(count: int, length: int, size: int, max_shift: int, device: torch.device) -> Tensor:
    """Return `count` runs of `size` consecutive indices with random starts, clamped to [0, length)."""
    starts = _to_device(torch.randint(-max_shift, length - size + max_shift + 1, (count, 1)), device)
    return (starts + torch.arange(size, device=device)).clamp(0, length - 1)


def augment_images(images: Tensor, size: list[int], flip_mask: Tensor | None, should_shift: bool) -> Tensor:
    """Crop (N, H, W, C) images to `size`, each at a random offset, and flip those selected by `flip_mask`."""
    count, height, width, channels = images.shape
    device = images.device
    max_shift = max(1, round(min(height, width) / 24)) if should_shift else 0
    rows = _sample_windows(count, height, size[0], max_shift, device)
    columns = _sample_windows(count, width, size[1], max_shift, device)
    if flip_mask is not None:
        columns = torch.where(flip_mask[:, None], columns.flip(1), columns)
    lines = images.reshape(count * height, width * channels)
    lines = lines.index_select(0, (rows + height * torch.arange(count, device=device)[:, None]).flatten())
    offsets = (columns[:, :, None] * channels + torch.arange(channels, device=device)).view(count, 1, -1)
    return lines.view(count, size[0], -1).gather(2, offsets.expand(-1, size[0], -1)).view(count, *size, channels)


@torch.no_grad()
def compute_logits(predictor: Predictor, loader: BatchLoader) -> Tensor:
    predictor.eval()
    return torch.cat([predictor(inputs) for inputs in loader.iter_eval_batches()]).float()


def sample_inputs(data: Data, count: int) -> Tensor:
    """Return up to `count` evenly spaced training inputs, in the form that a Predictor takes."""
    split = data.train.select_rows(slice(None, None, max(1, len(data.train) // count)))
    inputs = torch.from_numpy(split.read_inputs()[:count])
    return to_float_images(inputs) if data.info.is_image else inputs
