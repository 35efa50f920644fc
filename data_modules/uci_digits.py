"""UCI's handwritten digits (Alpaydin and Kaynak, 1998; CC BY 4.0), from the copy inside scikit-learn."""

import importlib.metadata

import numpy as np

from sweeps import Data


def load() -> Data:
    # Read the file directly, because importing scikit-learn takes longer than several trials.
    path = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), delimiter=",")
    images = (table[:, :-1] * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8)
    return Data.of((images, table[:, -1]))
