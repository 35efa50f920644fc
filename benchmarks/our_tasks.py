"""The training workloads as labsweep tasks: the peers' optimizer and space, with short early epochs."""

from pathlib import Path
from typing import Any

import numpy as np
import spaces

import sweeps
from labsweep.models.lenet import LeNet
from labsweep.models.softmax import Softmax

FIXED_PARAMS = {
    "optimizer": "sgd",
    "momentum": 0.9,
    "weight_decay": 0.0,
    "schedule": "constant",
    "label_smoothing": 0.0,
    "dropout": 0.0,
    "first_share": 0.25,
}


def load_data(path: Path) -> sweeps.Data:
    arrays = np.load(path)
    splits: Any = {name: (arrays[f"{name}_images"], arrays[f"{name}_labels"]) for name in ("train", "val", "test")}
    return sweeps.Data.of(**splits)


def _make_task(network: Any, workload: str) -> sweeps.Task:
    ranges = spaces.SPACES[workload].items()
    space = {name: sweeps.Choice(v) if isinstance(v, list) else sweeps.Float(*v, log=True) for name, v in ranges}
    return sweeps.classifier(network, data=load_data, space=FIXED_PARAMS | space, epochs=spaces.EPOCHS, eta=spaces.ETA)


softmax = _make_task(Softmax, "softmax")
tutorial = _make_task(LeNet, "tutorial")
