"""Detection and removal of examples that occur in more than one split."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeps.classification.datasets import LazyDataset
from sweeps.classification.deduplication import DuplicateIds, compute_checksums, find_duplicates
from sweeps.classification.splits import IntArray, Split, deduplicate_pairs

HOLDOUT_NAMES = {"val": "validation", "test": "test"}
CHUNK_ELEMENT_COUNT = 2**18
SPLIT_COUNT = 3
MIN_IMAGE_SIZE = 8  # for a 2-D input to count as a grayscale image
MIN_DIFFERING_COLUMNS = 32  # rows that typically differ in this many columns are not equal by chance


def remove_leaks(splits: Mapping[str, Split], duplicate_ids: DuplicateIds | None) -> tuple[dict[str, Split], list[str]]:
    """Set each split's `groups`, and remove the held-out images that also occur in training.

    Returns the splits, without any that became too small, and notes for the user.
    """
    if duplicate_ids is None:
        return dict(splits), []
    exact_ids, near_ids = duplicate_ids
    train_ids = duplicate_ids[:, : len(splits["train"])]
    is_in_scene = np.isin(near_ids, _find_static_scenes(train_ids, splits["train"].labels))
    groups = np.where(is_in_scene, near_ids.max(initial=0) + 1 + exact_ids, near_ids)
    split_groups = np.split(groups, np.cumsum([len(split) for split in splits.values()])[:-1])
    grouped = {key: replace(splits[key], groups=ids) for key, ids in zip(splits, split_groups, strict=True)}
    notes = []
    if is_in_scene.any():
        notes.append(
            f"{is_in_scene.sum():,} images are nearly identical to much of their class, like frames from a fixed "
            "camera. Only exact duplicates among them stay in one split, so the scores may not apply to other scenes."
        )
    train = grouped["train"]
    for key, split_name in HOLDOUT_NAMES.items():
        if key not in grouped:
            continue
        is_leaked = np.isin(np.asarray(grouped[key].groups), np.asarray(train.groups))
        if not is_leaked.any():
            continue
        finding = f"{is_leaked.sum():,} of the {len(is_leaked):,} {split_name} images also occur in training"
        remaining = grouped[key].select_rows(~is_leaked)
        if _is_too_small(remaining, grouped[key], train):
            del grouped[key]
            notes.append(f"{finding}, so a {split_name} split is held out from the training images instead.")
        else:
            grouped[key] = remaining
            notes.append(f"{finding}, and are excluded from the scores.")
    if len(grouped) < SPLIT_COUNT and (count := len(train) - len(train.drop_duplicates())):
        notes.append(f"{count:,} of {len(train):,} images are duplicates. Each stays in the split of its original.")
    return grouped, notes


def _is_too_small(remaining: Split, original: Split, train: Split) -> bool:
    """Whether a held-out split has lost a class or most of its rows, and `train` can supply a better one."""
    min_row_count = min(len(original) / 2, train.holdout_fraction * len(train))
    labels, group_counts = np.unique(deduplicate_pairs(train.find_originals(), train.labels)[1], return_counts=True)
    lost_labels = np.setdiff1d(original.labels, remaining.labels)
    can_restore_class = bool(np.isin(lost_labels, labels[group_counts >= SPLIT_COUNT]).any())
    return not len(remaining) or len(remaining) < min_row_count or can_restore_class


def _find_static_scenes(duplicate_ids: DuplicateIds, labels: IntArray) -> IntArray:
    """Return the near-duplicate groups that exceed 1 / SPLIT_COUNT of a class, not counting exact duplicates.

    These are frames of one scene. Keeping them together would leave a split without that class.
    """
    exact_ids, near_ids = duplicate_ids
    id_count = int(duplicate_ids.max(initial=0)) + 1
    near_by_exact = np.zeros(id_count, np.int64)
    near_by_exact[exact_ids] = near_ids
    images, image_labels = deduplicate_pairs(exact_ids, labels)
    pair_codes, sizes = np.unique(image_labels * id_count + near_by_exact[images], return_counts=True)
    group_labels, groups = np.divmod(pair_codes, id_count)
    return groups[(sizes > 1) & (SPLIT_COUNT * sizes > np.bincount(image_labels)[group_labels])]


def count_shared_rows(val: Split, test: Split) -> int:
    """Count the test rows that also occur in `val`. Without groups rows may match by chance, so all must match."""
    if val.groups is not None and test.groups is not None:
        return int(np.isin(test.groups, val.groups).sum())
    if len(val) != len(test):
        return 0
    return len(test) if np.array_equal(np.sort(_hash_rows([val])), np.sort(_hash_rows([test]))) else 0


def _iter_chunks(splits: Iterable[Split]) -> Iterator[NDArray[Any]]:
    for split in splits:
        store = split.store
        chunk_size = 1 + CHUNK_ELEMENT_COUNT // math.prod(store.shape[1:])
        for start in range(0, len(split), chunk_size):
            rows = split.rows[start : start + chunk_size]
            yield store.read_with_fixed_seed(rows) if isinstance(store, LazyDataset) else np.asarray(store[rows])


def _hash_rows(splits: Iterable[Split]) -> NDArray[np.uint64]:
    return np.concatenate([compute_checksums(chunk) for chunk in _iter_chunks(splits)])


def _to_images(rows: NDArray[Any]) -> NDArray[Any] | None:
    """Return `rows` as (N, H, W, C), or None if they are not shaped like images."""
    if rows.ndim == 3 and rows.dtype.kind == "f" and min(rows.shape[1:]) >= MIN_IMAGE_SIZE:
        return rows[..., None]
    if rows.ndim == 4 and rows.dtype != np.uint8 and rows.shape[1] <= 4:
        return rows.transpose(0, 2, 3, 1)
    return rows if rows.ndim == 4 and (rows.dtype == np.uint8 or rows.shape[3] <= 4) else None


def find_split_duplicates(splits: Mapping[str, Split]) -> DuplicateIds | None:
    """Group the rows of all `splits`. Returns None for narrow tables and token IDs, whose rows can match by chance."""
    train = splits["train"]
    if not len(train):
        return None
    sample = np.concatenate(list(_iter_chunks([train.select_rows(slice(None, None, 1 + len(train) // 100))])))
    if _to_images(sample) is not None:
        images = (np.asarray(_to_images(chunk)) for chunk in _iter_chunks(splits.values()))
        return find_duplicates(images, float(sample.min()), float(sample.max()))
    # The column count is not a valid test: a one-hot table has many columns, but its rows differ in few.
    counts = (sample[1:] != sample[:-1]).sum(axis=tuple(range(1, sample.ndim)))
    if sample.dtype.kind == "i" or not counts.any() or np.median(counts[counts > 0]) < MIN_DIFFERING_COLUMNS:
        return None
    return np.stack([np.unique(_hash_rows(splits.values()), return_inverse=True)[1]] * 2)
