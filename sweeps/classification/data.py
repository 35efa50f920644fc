"""Labeled data for the built-in loop, with the splits that all trials share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from sweeps.classification import format_v1
from sweeps.classification.datasets import convert_inputs, convert_labels, read_dataset
from sweeps.classification.deduplication import DuplicateIds
from sweeps.classification.leakage import HOLDOUT_NAMES, count_shared_rows, find_split_duplicates, remove_leaks
from sweeps.classification.splits import Split
from sweeps.classification.transforms import TransformStep, serialize_transform
from sweeps.errors import InputError
from sweeps.system.seeding import use_fixed_seeds

MAX_CLASS_COUNT = 100_000
IMBALANCE_RATIO = 3  # of the largest class to the smallest


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """What is needed to build a network and preprocess its input. The field names are part of the data fingerprint."""

    shape: tuple[int, ...]  # of one network input: (C, H, W) for images
    dtype: str
    classes: list[str]
    is_image: bool = False  # stored as uint8; a Predictor takes them scaled to [0, 1]
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Data:
    """The training, validation and test splits of a classification task. Create one with `Data.of`."""

    train: Split
    val: Split
    test: Split | None  # None in trials
    info: DataInfo
    is_test_from_train: bool = False  # external weights may then have been trained on `test`
    initial_weights: dict[str, torch.Tensor] | None = None
    pixel_range: list[float] | None = None  # black and white levels of image files with more than 8 bits
    transform_steps: list[TransformStep] | None = None  # set if the inputs came from an ImageFolder
    notes: list[str] = field(default_factory=list)
    final_epoch: int | None = None  # set if `train` includes `val`, which then cannot select the best epoch
    load_format_v1: Callable[[], "Data"] | None = None

    @classmethod
    def of(cls, train: Any, *, val: Any = None, test: Any = None, classes: Sequence[str] | None = None) -> Self:
        """Create data from your own splits.

        Args:
            train: A pair (inputs, labels) of tensors or arrays, or a Dataset of (input, label) items.
            val: The validation split, in the same form. By default it is held out from `train`.
            test: The test split, in the same form. By default it is held out from `train`.
            classes: The class names in label order. By default `train.classes`, or else the labels themselves.
        """
        sources = {name: x for name, x in {"train": train, "val": val, "test": test}.items() if x is not None}
        pairs = {
            name: source if isinstance(source, tuple | list) and len(source) == 2 else read_dataset(source)
            for name, source in sources.items()
        }
        labels, class_names = _encode_labels(
            {name: convert_labels(name, pair[1], len(pair[0])) for name, pair in pairs.items()},
            classes if classes is not None else getattr(train, "classes", None),
        )
        splits = {name: Split.from_store(convert_inputs(name, pair[0]), labels[name]) for name, pair in pairs.items()}
        data = cls.from_splits(splits, class_names)
        return replace(data, transform_steps=serialize_transform([*sources.values()][-1]))

    @classmethod
    def from_splits(
        cls,
        splits: Mapping[str, Split],
        classes: list[str],
        *,
        is_test_from_train: bool = False,
        find_duplicates: Callable[[Mapping[str, Split]], DuplicateIds | None] = find_split_duplicates,
    ) -> Self:
        """Complete `splits`, which holds "train" and optionally "val" and "test", in that order.

        `find_duplicates` returns the duplicate IDs of the rows of all the splits. A caller can pass one with a cache.
        """
        if len(shapes := {split.store.shape[1:] for split in splits.values()}) > 1:
            raise InputError(f"The splits' inputs differ in shape: {sorted(shapes)}. Give them the same shape.")

        def split_by_group() -> "Data":
            with use_fixed_seeds():
                grouped, notes = remove_leaks(splits, find_duplicates(splits))
                notes += _describe_holdout_overlap(grouped)
                is_test_replaced = "test" in splits and "test" not in grouped
                data = cls._fill_splits(grouped, classes, is_test_from_train or is_test_replaced)
            return replace(data, notes=notes + _describe_unscored_classes(data))

        return format_v1.split_data(partial(cls._fill_splits, splits, classes, is_test_from_train), split_by_group)

    @classmethod
    def _fill_splits(cls, splits: Mapping[str, Split], classes: list[str], is_test_from_train: bool) -> Self:
        train, val, test = splits["train"], splits.get("val"), splits.get("test")
        fraction = train.holdout_fraction
        if test is None:
            train, test = train.split_holdout(fraction)
        if val is None:
            train, val = train.split_holdout(fraction)
        if len(classes) < 2 or len(train) < 2 or not len(val) or not len(test):
            raise InputError(
                f"Too little data: {len(classes)} classes, with {len(train)} examples for training, {len(val)} "
                f"for validation and {len(test)} for testing. Provide at least two classes with three examples each; "
                "duplicates of an image count as one."
            )
        # Scores must not depend on a Dataset's random transforms, so held-out rows are read only once.
        val, test = val.freeze_inputs(), test.freeze_inputs()
        info = _compute_info(train, classes)
        return cls(train=train, val=val, test=test, info=info, is_test_from_train=is_test_from_train)

    def fingerprint(self) -> object:
        """Return the value that is hashed to detect changed data on resume. Its keys and their order are fixed."""
        return {
            "train": self.train,
            "val": self.val,
            "test": self.test,
            "info": self.info,
            "test_is_ours": self.is_test_from_train,
            "initial_weights": self.initial_weights,
        }

    def describe_imbalance(self) -> str | None:
        """Describe the largest and the smallest training class, or return None if the classes are balanced."""
        labels, counts = np.unique(self.train.labels, return_counts=True)
        if counts.max() < IMBALANCE_RATIO * counts.min():
            return None
        largest, smallest = (self.info.classes[labels[index]] for index in (counts.argmax(), counts.argmin()))
        return f"{counts.max():,} training examples of '{largest}' against {counts.min():,} of '{smallest}'"

    def split_val_from_test(self) -> Self:
        """Validate on half of the test split, because external weights may have been trained on `val`."""
        assert self.test
        if self.is_test_from_train:
            raise InputError(
                "The --init weights may have been trained on any of these images, so none can be used to score them. "
                "Move the images into train/, and put images that the weights have never seen in test/."
            )
        test, val = self.test.split_holdout(0.5)
        if not len(val):
            raise InputError("--init needs a class with at least two test examples. Add test examples.")
        return replace(self, val=val, test=test)


def _encode_labels(
    labels: dict[str, NDArray[Any]], classes: Sequence[Any] | None
) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """Return each split's labels as class indices, and the class names."""
    all_labels = np.concatenate(list(labels.values()))
    if all_labels.dtype.kind != "i":
        classes = list(classes) if classes is not None else sorted(set(map(str, all_labels)))
        index_by_name = {name: index for index, name in enumerate(classes)}
        labels = {split: np.array([index_by_name.get(str(x), -1) for x in labels[split]]) for split in labels}
        all_labels = np.concatenate(list(labels.values()))
    class_count = min(len(classes) if classes is not None else int(all_labels.max()) + 1, MAX_CLASS_COUNT)
    if all_labels.min() < 0 or all_labels.max() >= class_count:
        raise InputError(
            f"Labels must be class names, or integers from 0 to {class_count - 1}, "
            f"but range from {all_labels.min()} to {all_labels.max()}."
        )
    return labels, [str(name) for name in (classes if classes is not None else range(class_count))]


def _describe_holdout_overlap(splits: Mapping[str, Split]) -> list[str]:
    if "val" not in splits or "test" not in splits or not (count := count_shared_rows(splits["val"], splits["test"])):
        return []
    return [
        f"{count:,} of the {len(splits['test']):,} test examples also occur in validation, which selects the best "
        "trial, so its test score may be too high. Provide only one of the two splits."
    ]


def _describe_unscored_classes(data: Data) -> list[str]:
    notes = []
    for key, split_name in HOLDOUT_NAMES.items():
        if len(missing := np.setdiff1d(data.train.labels, getattr(data, key).labels)):
            names = ", ".join(f"'{data.info.classes[label]}'" for label in missing[:3])
            if len(missing) > 3:
                names += f" and {len(missing) - 3:,} more classes"
            notes.append(f"The {split_name} split has no example of {names}, so its scores cover only the others.")
    return notes


def _compute_info(train: Split, classes: list[str]) -> DataInfo:
    store = train.store
    if store.dtype != np.uint8 or len(store.shape) != 4:
        return DataInfo(shape=store.shape[1:], dtype=str(store.dtype), classes=classes)
    _, height, width, channels = store.shape
    sample = train.select_rows(slice(None, None, max(1, len(train) * height * width // 8_000_000))).read_inputs()
    counts = np.stack([np.bincount(sample[..., channel].ravel(), minlength=256) for channel in range(channels)])
    frequencies = counts / counts.sum(axis=1, keepdims=True)
    levels = np.arange(256) / 255
    mean = frequencies @ levels
    std = np.sqrt(np.maximum(frequencies @ levels**2 - mean**2, 1e-4))
    return DataInfo(
        shape=(channels, height, width),
        dtype="float32",
        classes=classes,
        is_image=True,
        mean=mean.round(5).tolist(),
        std=std.round(5).tolist(),
    )
