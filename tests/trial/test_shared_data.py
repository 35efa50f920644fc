import threading

import numpy as np
import pandas
import pytest
import torch

from sweeps import InputError
from sweeps.protocol.shared_data import pack_data, unpack_data
from sweeps.tasks.fingerprint import compute_fingerprint


def make_data():
    np.save("mapped.npy", np.arange(12).reshape(4, 3))
    mapped = np.load("mapped.npy", mmap_mode="r")
    return {
        "tensors": [
            torch.arange(6.0).view(2, 3).T,
            torch.ones(2, dtype=torch.bfloat16),
            torch.tensor(True),
            torch.empty(0),
        ],
        "arrays": (np.arange(5)[::2], mapped, mapped[2:], np.array(["a", None])),
        "frame": pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]}),
        "words": {"left", "right"},
        "dataset": torch.utils.data.TensorDataset(torch.zeros(3)),
    }


def test_unpacked_data_is_equal_and_copy_on_write(tmp_path):
    shared_data = pack_data(data := make_data(), tmp_path / "data")
    paths = {name: name for name in shared_data.files}
    first = unpack_data(shared_data, paths)
    assert compute_fingerprint(first) == compute_fingerprint(data)
    assert first["arrays"][2].tolist() == [[6, 7, 8], [9, 10, 11]]
    first["tensors"][0].add_(1)
    assert (
        compute_fingerprint(first) != compute_fingerprint(data) == compute_fingerprint(unpack_data(shared_data, paths))
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data["dataset"].tensors[0].add_(1),
        lambda data: data["frame"].replace("y", "z", inplace=True),
        lambda data: data["words"].add("up"),
    ],
)
def test_fingerprint_detects_a_change(change):
    change(changed := make_data())
    assert compute_fingerprint(changed) != compute_fingerprint(make_data())


def test_fingerprint_is_a_stored_format():
    data = {key: value for key, value in make_data().items() if key != "frame"}
    assert compute_fingerprint(data) == "cdfe0c3504985935"


def test_unpicklable_data_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="cannot be sent to the workers"):
        pack_data(threading.Lock(), tmp_path / "data")
