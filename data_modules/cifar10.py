"""CIFAR-10 (Krizhevsky, 2009): the publisher's archive, its extracted batches, or class directories."""

import pickle
from pathlib import Path
from typing import Any, override

import numpy as np

from labsweep.data_modules import image_folders
from labsweep.data_modules.archives import extract_if_archive, find_file
from labsweep.data_modules.downloads import download_files
from sweeps import Data, InputError

URL = "https://www.cs.toronto.edu/~kriz"
ARCHIVE = "cifar-10-python.tar.gz"
MD5 = "c58f30108f718f92721af3b95e74349a"
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class _ArrayUnpickler(pickle.Unpickler):
    """Loads only NumPy arrays, because an untrusted pickle can call any function."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        is_array = module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer")
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it calls {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _read_batch(path: Path) -> tuple[Any, Any]:
    try:
        if path.suffix == ".bin":
            table = np.fromfile(path, np.uint8).reshape(-1, 3073)
            pixels, labels = table[:, 1:], table[:, 0]
        else:
            with path.open("rb") as file:
                batch = _ArrayUnpickler(file, encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            pixels, labels = batch["data"], batch["labels"]
        return np.asarray(pixels, np.uint8).reshape(len(labels), 3, 32, 32), np.asarray(labels, np.int64)
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Extract {ARCHIVE} again.") from None
    except Exception as error:  # unpickling corrupt bytes can raise any exception
        raise InputError(f"{path} is not a CIFAR-10 batch ({error}). Extract {ARCHIVE} again.") from None


def load(path: Path | None = None) -> Data:
    """Load CIFAR-10 from the directory or archive at `path`, or else download it."""
    directory = extract_if_archive(path or download_files("cifar10", URL, {ARCHIVE: MD5}))
    batch_path = find_file(directory, "data_batch_1") or find_file(directory, "data_batch_1.bin")
    if batch_path is None:
        archive_path = find_file(directory, "cifar*.tar*") or find_file(directory, "cifar*.zip")
        if archive_path and not image_folders.has_images(directory):
            return load(archive_path)
        return image_folders.read_class_directories(directory, (3, 32, 32))
    batches = [_read_batch(batch_path.with_stem(f"data_batch_{number}")) for number in range(1, 6)]
    train = tuple(np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    return Data.of(train, test=_read_batch(batch_path.with_stem("test_batch")), classes=CLASSES)
