"""Images in one directory per class, optionally below train, val and test directories."""

import contextlib
import itertools
import json
import os
import statistics
import unicodedata
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from labsweep.data_modules.archives import extract_if_archive
from labsweep.data_modules.cache import compute_cache_key, ensure_cached
from sweeps import Data, InputError, console
from sweeps.classification import format_v1
from sweeps.classification.deduplication import DuplicateIds, find_duplicates
from sweeps.classification.high_bit_depth import estimate_pixel_range, read_raw_levels, summarize_levels
from sweeps.classification.images import DECODE_ERRORS, describe_decode_error, is_hidden, iter_image_paths, read_image
from sweeps.classification.leakage import CHUNK_ELEMENT_COUNT
from sweeps.classification.splits import Split
from sweeps.executors.resources import count_usable_cores

SPLIT_ALIASES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
MAX_DEFAULT_IMAGE_SIZE = 64
DECODE_BATCH_SIZE = 128
RANGE_SAMPLE_SIZE = 5_000
CACHE_VERSION = 2  # increment when the results of duplicate detection, range estimation or rescaling change


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_hidden(path.name))


def has_images(directory: Path) -> bool:
    return next(iter_image_paths(directory), None) is not None


def _find_split_directories(root: Path) -> list[tuple[str, Path]]:
    directories = list(filter(has_images, _list_subdirectories(root)))
    splits = [(SPLIT_ALIASES[path.name.lower()], path) for path in directories if path.name.lower() in SPLIT_ALIASES]
    # "train" may also be a class, next to "bus" and "car". It is a split only if it has class directories.
    if any(name == "train" and any(map(has_images, _list_subdirectories(path))) for name, path in splits):
        for directory in set(directories) - {path for _, path in splits}:
            console.log_warning(f"{directory} is skipped: it is not named train, val or test.")
        return splits
    if len(directories) == 1 and _list_subdirectories(directories[0]):  # an archive's top-level directory
        return _find_split_directories(directories[0])
    return [("train", root)]


def _count_unlabeled_images(directory: Path) -> int:
    """Count the images directly in `directory`, which `iter_image_paths` yields before those of any subdirectory."""
    return sum(1 for _ in itertools.takewhile(lambda path: Path(path).parent == directory, iter_image_paths(directory)))


def _list_images(root: Path) -> list[tuple[str, str, str]]:
    """Return (split name, class name, path) for each image."""
    images: list[tuple[str, str, str]] = []
    class_names: dict[str, str] = {}  # by their case-folded form, so that test/Cat matches train/cat
    for split, directory in sorted(_find_split_directories(root), key=lambda pair: pair[0] != "train"):
        for class_directory in _list_subdirectories(directory):
            name = unicodedata.normalize("NFC", console.escape_control_characters(class_directory.name))
            if split != "train" and name not in class_names.values():
                name = class_names.get(name.casefold(), name)
            class_names[name if name.casefold() in class_names else name.casefold()] = name
            images += [(split, name, path) for path in iter_image_paths(class_directory)]
        if unlabeled_count := _count_unlabeled_images(directory):
            console.log_warning(f"{unlabeled_count} images in {directory} are in no class directory, and are skipped.")
    if len({name for split, name, _ in images if split == "train"}) < 2:
        raise InputError(
            f"{root} does not contain images of two or more classes. Put each class in its own directory, "
            "as in cats/1.jpg and dogs/2.jpg, optionally inside train/, val/ and test/."
        )
    return images


def _write_pixel_range(paths: list[str], output_path: Path) -> None:
    """Write, as JSON, the range that the images with more than 8 bits use."""

    def summarize_image(path: str) -> list[float] | None:
        with contextlib.suppress(*DECODE_ERRORS):
            if (levels := read_raw_levels(path)) is not None:
                return summarize_levels(levels)
        return None

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        summaries = list(filter(None, pool.map(summarize_image, paths[:: 1 + len(paths) // RANGE_SAMPLE_SIZE])))
    output_path.write_text(json.dumps(estimate_pixel_range(summaries)), encoding="utf-8")


def _decode_images(paths: list[str], shape: tuple[int, ...], pixel_range: list[float] | None, directory: Path) -> None:
    """Write pixels.npy to `directory`, and unreadable.json with the error of each row that is left empty."""
    channels, height, width = shape
    directory.mkdir()
    pixels = np.lib.format.open_memmap(directory / "pixels.npy", "w+", np.uint8, (len(paths), height, width, channels))
    with (directory / "pixels.npy").open("r+b") as file:
        # Allocate the blocks now, so that a full disk raises OSError instead of SIGBUS in a mapped write.
        file.seek(pixels.offset)
        for start in range(0, pixels.nbytes, 2**24):
            file.write(bytes(min(2**24, pixels.nbytes - start)))
    errors: dict[int, str] = {}

    def decode_batch(start: int) -> int:
        batch = paths[start : start + DECODE_BATCH_SIZE]
        for row, path in enumerate(batch, start):
            try:
                pixels[row] = read_image(path, shape, pixel_range)
            except DECODE_ERRORS as error:
                errors[row] = describe_decode_error(error)
        return len(batch)

    with console.show_progress(f"Decoding {len(paths):,} images", len(paths)) as advance:
        pool = ThreadPoolExecutor(count_usable_cores())
        try:
            for count in pool.map(decode_batch, range(0, len(paths), DECODE_BATCH_SIZE)):
                advance(count)
        finally:
            pool.shutdown(cancel_futures=True)
    pixels.flush()
    (directory / "unreadable.json").write_text(json.dumps(sorted(errors.items())), encoding="utf-8")


def _infer_image_shape(paths: list[str]) -> tuple[int, int, int]:
    sizes = []
    for path in paths[:: max(1, len(paths) // 100)]:
        with contextlib.suppress(*DECODE_ERRORS), Image.open(path) as image:
            sizes.append(min(image.size))
    size = max(8, min(statistics.median_low(sizes or [0]), MAX_DEFAULT_IMAGE_SIZE))
    return 3, size, size


def _get_file_version(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)  # noqa: PTH116 - creating Path objects would double the time for a large directory
    except OSError:  # a broken symlink, which decoding reports
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _find_cached_duplicates(key: str, pixels: np.ndarray, splits: Mapping[str, Split]) -> DuplicateIds:
    chunks = np.array_split(pixels, min(len(pixels), 1 + pixels.size // CHUNK_ELEMENT_COUNT))
    path = ensure_cached(f"copies/{key}-{CACHE_VERSION}.npy", lambda path: np.save(path, find_duplicates(chunks)))
    return np.load(path)[:, np.concatenate([split.rows for split in splits.values()])]


def _read_images(root: Path, shape: tuple[int, ...] | None, *, rescale: bool) -> Data:
    split_names, class_names, paths = map(list, zip(*_list_images(root), strict=True))
    shape = shape or _infer_image_shape(paths)
    key_parts: list[object] = [shape, paths, [_get_file_version(path) for path in paths]]
    pixel_range, notes = None, []
    if rescale:
        train_paths = [path for name, path in zip(split_names, paths, strict=True) if name == "train"]
        entry_name = f"ranges/{compute_cache_key(*key_parts, CACHE_VERSION)}.json"
        pixel_range = json.loads(ensure_cached(entry_name, partial(_write_pixel_range, train_paths)).read_bytes())
    if pixel_range:
        key_parts += [*pixel_range, CACHE_VERSION]
        notes.append("Images of more than 8 bits are scaled from {:g} to {:g}, the range in use.".format(*pixel_range))

    key = compute_cache_key(*key_parts)
    decoded_directory = ensure_cached(f"decoded/{key}", partial(_decode_images, paths, shape, pixel_range))
    pixels = np.load(decoded_directory / "pixels.npy", mmap_mode="r")
    is_readable = np.ones(len(paths), dtype=bool)
    for row, reason in json.loads((decoded_directory / "unreadable.json").read_bytes()):
        is_readable[row] = False
        console.log_warning(f"Cannot read {paths[row]} ({reason}); it is skipped.")

    classes, labels = np.unique(class_names, return_inverse=True)
    splits = {
        name: Split.from_store(pixels, labels).select_rows(is_readable & (np.array(split_names) == name))
        for name in ("train", "val", "test")
        if name in split_names
    }
    for label in np.setdiff1d(labels, splits["train"].labels):
        console.log_warning(f"The class '{classes[label]}' has no training images, so it cannot be learned.")
    find_ids = partial(_find_cached_duplicates, key, pixels)
    data = Data.from_splits(splits, classes.tolist(), is_test_from_train="test" not in splits, find_duplicates=find_ids)
    return replace(data, pixel_range=pixel_range, notes=notes + data.notes)


def read_class_directories(root: Path, shape: tuple[int, ...] | None) -> Data:
    """Read the images below `root` resized to `shape`, (C, H, W); by default RGB squares of their median size."""
    return format_v1.read_images(partial(_read_images, root, shape))


def load(path: Path, image_size: int | None = None) -> Data:
    """Load the class directories in the directory or archive at `path`."""
    return read_class_directories(extract_if_archive(Path(path)), (3, image_size, image_size) if image_size else None)
