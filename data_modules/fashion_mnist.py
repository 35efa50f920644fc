"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): IDX files, plain or gzipped, or class directories."""

import gzip
import itertools
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from labsweep.data_modules import image_folders
from labsweep.data_modules.archives import extract_if_archive, find_file
from labsweep.data_modules.downloads import download_files
from sweeps import Data, InputError

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
MD5_BY_NAME = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
MAX_IDX_BYTES = 4 * 2**30
CHUNK_BYTES = 2**24


def read_idx(path: Path, dimension_count: int) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimension_count}I", file.read(4 + 4 * dimension_count))
            if magic != 0x800 + dimension_count or math.prod(shape) > MAX_IDX_BYTES:
                raise ValueError("its header does not describe a uint8 array of at most 4 GiB")
            # Reading in chunks bounds memory by the file's content, not by the size that its header declares.
            chunks = itertools.islice(iter(lambda: file.read(CHUNK_BYTES), b""), math.prod(shape) // CHUNK_BYTES + 1)
            return np.frombuffer(b"".join(chunks), np.uint8).reshape(shape)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise InputError(f"{path} is not a complete IDX file ({error}). Download it again.") from None


def _read_array(directory: Path, name: str, dimension_count: int) -> NDArray[np.uint8]:
    pattern = f"{name}[-.]idx{dimension_count}-ubyte"
    if path := find_file(directory, pattern) or find_file(directory, f"{pattern}.gz"):
        return read_idx(path, dimension_count)
    raise InputError(f"{directory} lacks {name}-idx{dimension_count}-ubyte.gz. It needs {', '.join(MD5_BY_NAME)}.")


def load(path: Path | None = None) -> Data:
    """Load Fashion-MNIST from the directory or archive at `path`, or else download it."""
    if path and path.is_file() and "-ubyte" in path.name:
        path = path.parent
    directory = extract_if_archive(path or download_files("fashion-mnist", URL, MD5_BY_NAME))
    if not find_file(directory, "*idx[13]-ubyte*"):
        return image_folders.read_class_directories(directory, (1, 28, 28))
    train = _read_array(directory, "train-images", 3), _read_array(directory, "train-labels", 1)
    test = _read_array(directory, "t10k-images", 3), _read_array(directory, "t10k-labels", 1)
    return Data.of(train, test=test, classes=CLASSES)
