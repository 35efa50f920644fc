"""Each reader accepts a valid file, and either reads a mutated one or raises an error that prints as one message."""

import contextlib
import gzip
import io
import itertools
import json
import lzma
import pickle
import shutil
import string
import struct
import tarfile
import tracemalloc
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from support import ROOT

import sweeps
from labsweep.data_modules import cifar10, fashion_mnist
from labsweep.data_modules.archives import extract_if_archive
from sweeps.classification.images import DECODE_ERRORS, read_image
from sweeps.classification.initial_weights import read_weights
from sweeps.config.validation import validate_options

pytestmark = pytest.mark.usefixtures("empty_cache")
EXPORT_DIRECTORY = ROOT / "tests/storage/digits-0.1.0/best"
METADATA = json.loads((EXPORT_DIRECTORY / "model.json").read_bytes())
WEIGHTS = {"fc.weight": torch.ones(2, 2)}
IDX = struct.pack(">4I", 0x803, 2, 2, 2) + bytes(range(8))
# Marks the bytes of a file that its reader must ignore: a comment, or padding. torch.save pads with this letter.
FILLER = "Z" * 12
FILE_NUMBERS = itertools.count()
DETERMINISTIC = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


@dataclass
class Sample:
    """A valid file, the result of reading it, and the exceptions with which its reader may reject a damaged copy."""

    content: bytes
    read: Callable[[Path], object]
    expected: object
    errors: tuple[type[Exception], ...] = (sweeps.InputError, OSError)


def capture_bytes(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def compress_with_gzip(content):
    buffer = io.BytesIO()
    with gzip.GzipFile(FILLER, "wb", fileobj=buffer, mtime=0) as file:  # the header stores this file name
        file.write(content)
    return buffer.getvalue()


def write_zip(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("cats/1.txt"), "cat" * 20, zipfile.ZIP_DEFLATED)
        archive.comment = FILLER.encode()


def write_tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("cats/1.txt"))


def read_idx(path):
    return fashion_mnist.read_idx(path, 3).tolist()


def read_cifar_batch(path):
    images, labels = cifar10._read_batch(path)
    return images.shape, np.unique(images).tolist(), labels.tolist()


def read_archive(path):
    directory = extract_if_archive(path)
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def read_weight_values(path):
    return {name: tensor.tolist() for name, tensor in read_weights(path)[0].items()}


def read_metadata(path):
    weights_path = shutil.copy(EXPORT_DIRECTORY / "model.safetensors", path.with_suffix(".safetensors"))
    return read_weights(weights_path)[1], sweeps.load(weights_path).classes


def read_thresholded_image(path):
    """The threshold removes the error of lossy compression."""
    pixels = read_image(path, (3, 8, 8))
    assert pixels.shape == (8, 8, 3)
    return (pixels > 127).tolist()


def make_image_sample(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = capture_bytes(lambda buffer: Image.new("RGB", (6, 4), "red").save(buffer, image_format, exif=exif))
    return Sample(content + FILLER.encode(), read_thresholded_image, [[[True, False, False]] * 8] * 8, DECODE_ERRORS)


IDX_VALUES = [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
WEIGHT_VALUES = {"fc.weight": [[1, 1], [1, 1]]}
CIFAR_BATCH = {"batch_label": FILLER, "labels": [1], "data": np.full((1, 3072), 7, np.uint8)}
SAMPLES = {
    ".idx": Sample(IDX, read_idx, IDX_VALUES),
    ".idx.gz": Sample(compress_with_gzip(IDX), read_idx, IDX_VALUES),
    ".batch": Sample(pickle.dumps(CIFAR_BATCH, 2), read_cifar_batch, ((1, 3, 32, 32), [7], [1])),
    ".zip": Sample(capture_bytes(write_zip), read_archive, {"cats/1.txt": b"cat" * 20}),
    ".tar.gz": Sample(compress_with_gzip(capture_bytes(write_tar)), read_archive, {"cats/1.txt": b""}),
    ".tar.xz": Sample(lzma.compress(capture_bytes(write_tar)), read_archive, {"cats/1.txt": b""}),
    ".pth": Sample(capture_bytes(lambda buffer: torch.save(WEIGHTS, buffer)), read_weight_values, WEIGHT_VALUES),
    ".safetensors": Sample(safetensors.torch.save(WEIGHTS, {"comment": FILLER}), read_weight_values, WEIGHT_VALUES),
    ".json": Sample(
        json.dumps(METADATA | {"comment": FILLER}, indent=2).encode(),
        read_metadata,
        (METADATA["params"], list(string.digits)),
    ),
    **{f".{name}": make_image_sample(name) for name in ("jpeg", "png", "tiff", "webp")},
}


def read_content(suffix, content):
    path = Path(f"{next(FILE_NUMBERS)}{suffix}")  # a new name, since extracted archives are cached by path
    path.write_bytes(content)
    return SAMPLES[suffix].read(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", SAMPLES)
def test_a_valid_file_is_read_and_its_first_half_is_rejected(suffix):
    sample = SAMPLES[suffix]
    assert read_content(suffix, sample.content) == sample.expected
    with pytest.raises(sample.errors):
        read_content(suffix, sample.content[: len(sample.content) // 2])


@pytest.mark.parametrize("suffix", sorted(SAMPLES.keys() - {".idx", ".tar.xz"}))  # these have no ignored bytes
@settings(DETERMINISTIC, max_examples=10)
@given(replacement=st.text(string.ascii_lowercase + string.digits, min_size=len(FILLER), max_size=len(FILLER)))
def test_a_harmless_mutation_does_not_change_the_result(suffix, replacement):
    sample = SAMPLES[suffix]
    content = sample.content.replace(FILLER.encode(), replacement.encode())
    assert content != sample.content
    assert read_content(suffix, content) == sample.expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", SAMPLES)
@settings(DETERMINISTIC, max_examples=100)
@given(edits=st.lists(st.tuples(st.integers(-150, 250), st.binary(max_size=2)), min_size=1, max_size=3))
def test_a_random_mutation_raises_no_unexpected_exception(suffix, edits):
    sample = SAMPLES[suffix]
    assert read_content(suffix, sample.content) == sample.expected  # earlier damaged files must have no lasting effect
    content = bytearray(sample.content)
    for position, replacement in edits:
        index = position % len(content)
        content[index : index + max(1, len(replacement))] = replacement
    with contextlib.suppress(*sample.errors):
        read_content(suffix, content)


@pytest.mark.parametrize("content", [["cat", "dog"], {"params": 61706}])
def test_other_json_beside_the_weights_is_not_read_as_model_metadata(content):
    torch.save(WEIGHTS, "model.pth")
    Path("model.json").write_text(json.dumps(content))
    assert read_weights(Path("model.pth"))[1] == {}


def test_the_size_in_an_idx_header_is_not_allocated():
    Path("images").write_bytes(struct.pack(">4I", 0x803, 5_000_000, 28, 28))
    tracemalloc.start()
    with pytest.raises(sweeps.InputError, match="not a complete IDX file"):
        fashion_mnist.read_idx(Path("images"), 3)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 50e6


def test_a_tilde_before_an_unknown_user_is_part_of_the_path():
    assert validate_options({"out": "~no-such-user-9"}).out == Path("~no-such-user-9").absolute()
