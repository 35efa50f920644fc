import functools
import gzip
import hashlib
import os
import pickle
import shutil
import struct
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from labsweep.data_modules import archives, cache, cifar10, downloads, fashion_mnist, two_classes, uci_digits
from sweeps import InputError
from sweeps.tasks.fingerprint import compute_fingerprint

pytestmark = pytest.mark.usefixtures("empty_cache")
RNG = np.random.RandomState(0)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            time.sleep(server.delay_seconds)
            super().do_GET()

    (directory := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        server.requests, server.delay_seconds, server.directory = [], 0.1, directory
        monkeypatch.setenv("LABSWEEP_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def write_cifar(directory):
    (batches := directory / "cifar-10-batches-py").mkdir(parents=True)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        pixels = RNG.randint(0, 256, (20, 3072), dtype=np.uint8)
        (batches / name).write_bytes(pickle.dumps({b"data": pixels, b"labels": [*range(10)] * 2}, protocol=2))
    with tarfile.open(directory / cifar10.ARCHIVE, "w:gz") as archive:
        archive.add(batches, batches.name)
    return batches, pixels


def write_idx(directory, opener=open, suffix=""):
    directory.mkdir(parents=True)
    for split in ("train", "t10k"):
        images, labels = np.random.RandomState(len(split)).randint(0, 256, (50, 28, 28)), np.arange(50) % 10
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            with opener(directory / f"{split}-{kind}-ubyte{suffix}", "wb") as file:
                file.write(struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape))
                file.write(array.astype(np.uint8).tobytes())
    return directory


def test_concurrent_loads_download_once(mirror, monkeypatch):
    write_cifar(mirror.directory)
    monkeypatch.setattr(cifar10, "MD5", hashlib.md5((mirror.directory / cifar10.ARCHIVE).read_bytes()).hexdigest())
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(lambda _: cifar10.load(), range(3)))
    assert mirror.requests == [f"/{cifar10.ARCHIVE}"]
    assert [(len(data.train), len(data.val), len(data.test)) for data in loaded] == [(80, 20, 20)] * 3


def test_downloaded_file_has_the_default_permissions(mirror):
    (source := mirror.directory / "file").write_bytes(b"content")
    directory = downloads.download_files("set", "", {"file": hashlib.md5(b"content").hexdigest()})
    assert (directory / "file").stat().st_mode == source.stat().st_mode


@pytest.mark.parametrize(
    ("fault", "message"), [("corrupt", "checksum does not match"), ("absent", "404"), ("slow", "timed out")]
)
def test_failed_download_leaves_no_file_and_lists_the_urls(mirror, monkeypatch, fault, message):
    if fault != "absent":
        (mirror.directory / cifar10.ARCHIVE).write_text("not it")
    if fault == "slow":
        monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.01)
    with pytest.raises(InputError, match=f"(?s){message}.*/{cifar10.ARCHIVE}\ninto .*cache/cifar10, or point --data"):
        cifar10.load()
    assert [path for path in cache.get_cache_directory().rglob("*") if path.is_file() and path.suffix != ".lock"] == []


def test_manual_download_into_the_directory_from_the_error_works():
    with pytest.raises(InputError, match="connection failed") as error:
        fashion_mnist.load()
    assert all(name in str(error.value) for name in fashion_mnist.MD5_BY_NAME)
    shutil.rmtree(directory := Path(str(error.value).split("into ")[1].split(", or")[0]))
    write_idx(directory, gzip.open, ".gz")
    assert fashion_mnist.load().info.classes[0] == "T-shirt/top"


def test_every_cifar_layout_gives_the_same_data(tmp_path):
    batches, test_pixels = write_cifar(tmp_path / "copy")
    datasets = [cifar10.load(path) for path in (batches, batches.parent, batches.parent / cifar10.ARCHIVE)]
    assert len(set(map(compute_fingerprint, datasets))) == 1
    assert datasets[0].test.read_inputs()[3, 1, 2].tolist() == test_pixels[3, [34, 1024 + 34, 2048 + 34]].tolist()


def test_cifar_batch_cannot_execute_code(tmp_path):
    class Executable:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    batches, _ = write_cifar(tmp_path)
    (batches / "data_batch_2").write_bytes(pickle.dumps(Executable()))
    with pytest.raises(InputError, match="data_batch_2 is not a CIFAR-10 batch"):
        cifar10.load(batches)
    assert not Path("executed").exists()


def test_idx_files_plain_or_gzipped(tmp_path):
    plain, zipped = write_idx(tmp_path / "a/FashionMNIST/raw"), write_idx(tmp_path / "b", gzip.open, ".gz")
    assert compute_fingerprint(fashion_mnist.load(tmp_path / "a")) == compute_fingerprint(fashion_mnist.load(zipped))
    for directory in (plain, zipped):
        file = next(directory.glob("train-images*"))
        file.write_bytes(file.read_bytes()[:-40])
        with pytest.raises(InputError, match="not a complete IDX file"):
            fashion_mnist.load(directory)


def test_corrupt_archive_or_path_traversal_is_rejected(tmp_path):
    Path("notes.tar").write_text("hello")
    with tarfile.open("escape.tar", "w") as archive:
        archive.add("notes.tar", "../../outside")
    for name in ("notes.tar", "escape.tar"):
        with pytest.raises(InputError, match="Cannot extract"):
            archives.extract_if_archive(tmp_path / name)


def test_tar_links_are_skipped(tmp_path):
    Path("file").write_text("content")
    Path("link").symlink_to("file")
    with tarfile.open("set.tar", "w") as archive:
        archive.add("file")
        archive.add("link")
    assert [path.name for path in archives.extract_if_archive(tmp_path / "set.tar").iterdir()] == ["file"]


@pytest.mark.parametrize("archive_format", ["tar", "zip"])
def test_archive_larger_than_the_free_space_is_rejected(tmp_path, monkeypatch, archive_format):
    path = Path(shutil.make_archive("set", archive_format, write_idx(tmp_path / "idx"))).absolute()
    usage = shutil.disk_usage(tmp_path)._replace(free=50_000)  # more than either image file, less than both
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="extracts to more than"):
        archives.extract_if_archive(path)


def test_digits_match_scikit_learn():
    data, reference = uci_digits.load(), load_digits()
    np.testing.assert_allclose(data.train.store[..., 0] / 255 * 16, reference.images, atol=0.04)
    np.testing.assert_array_equal(data.test.labels, reference.target[data.test.rows])


def test_logistic_points_match_the_lab_data():
    data = two_classes.load()
    assert (len(data.train) + len(data.val), len(data.test)) == (800, 200)
    assert ((data.train.read_inputs() @ [2, -3.4] > 0) == data.train.labels).mean() > 0.97


@pytest.mark.skipif(
    "FASHION_MNIST" not in os.environ, reason="set FASHION_MNIST to a directory with the four IDX files"
)
def test_real_fashion_mnist():
    data = fashion_mnist.load(Path(os.environ["FASHION_MNIST"]))
    assert len(data.train) + len(data.val) == 60_000 and 9_970 < len(data.test) < 10_000  # it has a few duplicates
    assert len(data.train.drop_duplicates()) + len(data.val.drop_duplicates()) > 59_900
    assert np.bincount(data.val.labels).tolist() == pytest.approx([600] * 10, abs=9)
    assert data.info.mean + data.info.std == pytest.approx([0.286, 0.353], abs=0.003)
