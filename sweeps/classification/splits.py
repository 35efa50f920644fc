"""A subset of a data set's rows, and stratified splitting that keeps duplicates together."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sweeps.classification.datasets import ExtendedDataset, LazyDataset, Store

IntArray = NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    """Rows of a store, which may be a memory-mapped file. Images are stored as uint8, (N, H, W, C)."""

    store: Store
    rows: IntArray
    labels: IntArray
    groups: IntArray | None = None  # equal for duplicates; None if duplicates were not searched for

    @classmethod
    def from_store(cls, store: Store, labels: Any, groups: IntArray | None = None) -> Self:
        return cls(store, np.arange(len(labels)), np.asarray(labels, dtype=np.int64), groups)

    def __len__(self) -> int:
        return len(self.rows)

    def fingerprint(self) -> object:
        return {"store": self.store, "rows": self.rows, "labels": self.labels}

    def select_rows(self, index: Any) -> Self:
        groups = None if self.groups is None else self.groups[index]
        return type(self)(self.store, self.rows[index], self.labels[index], groups)

    def merge_with(self, other: "Split") -> Self:
        labels = np.concatenate([self.labels, other.labels])
        if other.store is self.store:
            return type(self)(self.store, np.concatenate([self.rows, other.rows]), labels)
        if not isinstance(self.store, LazyDataset):
            return self.from_store(np.concatenate([self.read_inputs(), other.read_inputs()]), labels)
        rows = np.concatenate([self.rows, np.arange(len(other)) + len(self.store)])
        return type(self)(ExtendedDataset(self.store, other.read_inputs()), rows, labels)

    def read_inputs(self) -> NDArray[Any]:
        return np.asarray(self.store[self.rows])

    def freeze_inputs(self) -> Self:
        """Replace a LazyDataset by one draw of its inputs."""
        if isinstance(self.store, LazyDataset):
            return self.from_store(self.read_inputs(), self.labels, self.groups)
        return self

    def find_originals(self) -> IntArray:
        """Return, for each example, the index of the first example in its group."""
        if self.groups is None:
            return np.arange(len(self))
        _, first_indices, groups = np.unique(self.groups, return_index=True, return_inverse=True)
        return first_indices[groups]

    def drop_duplicates(self) -> Self:
        return self.select_rows(np.unique(self.find_originals()))

    @property
    def holdout_fraction(self) -> float:
        return 0.1 if len(self) >= 10_000 else 0.2

    def split_holdout(self, fraction: float) -> tuple[Self, Self]:
        """Return the remainder and a stratified sample of the groups. It ignores --seed, so sweeps are comparable."""
        originals = self.find_originals()
        # NumPy guarantees that the stream of RandomState never changes.
        shuffled = np.random.RandomState(0).permutation(np.unique(originals))
        shuffled_indices = np.zeros(len(self), np.int64)
        shuffled_indices[shuffled] = np.arange(len(shuffled))
        example_groups = shuffled_indices[originals]
        groups, labels = deduplicate_pairs(example_groups, self.labels)
        is_held_out, is_assigned = np.zeros((2, len(shuffled)), dtype=bool)
        # Duplicates may have different labels, so the smallest class is assigned first.
        for members in sorted(np.split(groups, np.flatnonzero(np.diff(labels)) + 1), key=len):
            target_count = min(max(1, round(fraction * len(members))), len(members) - 1)
            missing_count = max(0, target_count - is_held_out[members].sum())
            is_held_out[members[~is_assigned[members]][:missing_count]] = True
            if target_count > 0 and not is_held_out[members].any():
                is_held_out[members[0]] = True
            is_assigned[members] = True
        return self.select_rows(~is_held_out[example_groups]), self.select_rows(is_held_out[example_groups])


def deduplicate_pairs(groups: IntArray, labels: IntArray) -> tuple[IntArray, IntArray]:
    """Return the unique (group, label) pairs, sorted by label and then by group."""
    group_count = int(groups.max(initial=0)) + 1
    labels, groups = np.divmod(np.unique(labels * group_count + groups), group_count)
    return groups, labels
