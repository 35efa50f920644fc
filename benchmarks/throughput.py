"""Compares the images per second of the built-in loop and a DataLoader loop, on one CPU core, with the same network,
batch size and optimizer.

    python benchmarks/throughput.py

Needs no data and no Ray: the images are random bytes.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import workloads
from torch import nn
from torch.utils.data import DataLoader

import sweeps
from labsweep.models import tasks
from sweeps.classification.loop import Trainer
from sweeps.classification.recipe import Recipe
from sweeps.classification.task import Classifier
from sweeps.space.space import Params

CASES: list[tuple[Classifier, str, tuple[int, ...], Params]] = [
    (tasks.fashion, "softmax", (28, 28, 1), {"batch_size": 64, "dropout": 0.2}),
    (tasks.cifar, "lenet", (32, 32, 3), {"batch_size": 128}),
    (tasks.cifar, "convnet", (32, 32, 3), {"batch_size": 128}),
    (tasks.cifar, "quicknet", (32, 32, 3), {"batch_size": 256, "first_crop": 1.0, "lean": False}),
    (tasks.cifar, "quicknet", (32, 32, 3), {"batch_size": 128, "first_crop": 1.0, "lean": True}),
]
PLAIN_PARAMS = {"optimizer": "adamw", "augment": "none", "average": False, "first_share": 1.0}
CUDA_LOADER_OPTIONS: dict[str, Any] = {"num_workers": 4, "pin_memory": True, "persistent_workers": True}
REPEAT_COUNT = 5


def make_learnable_data(shape: tuple[int, ...], image_count: int) -> sweeps.Data:
    rng = np.random.RandomState(0)
    labels = np.arange(image_count) % 10
    patterns = rng.randint(0, 40, (10, *shape), np.uint8)
    tints = rng.randint(0, 100, (10, 1, 1, shape[-1]), np.uint8)  # invariant to shifts and flips
    images = rng.randint(0, 116, (image_count, *shape), np.uint8) + (patterns + tints)[labels]
    return sweeps.Data.of((images, labels))


def measure_throughput(train_epoch: Callable[[], object], image_count: int, device: torch.device) -> float:
    """Return the images per second of one epoch."""
    start_time = time.perf_counter()
    train_epoch()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return image_count / (time.perf_counter() - start_time)


def compare_loops(
    task: Classifier, model: str, shape: tuple[int, ...], pinned_params: Params, device: torch.device
) -> None:
    is_cuda = device.type == "cuda"
    data = make_learnable_data(shape, 50_000 if is_cuda or model == "softmax" else 4_000)
    space = task.add_optional_parameters(PLAIN_PARAMS).build_space("gpu" if is_cuda else "cpu")
    params = space.pin_values({"model": model, **PLAIN_PARAMS, **pinned_params}).get_baseline()
    predictor, peer_predictor = (task.get_model(model).build_predictor(params, data.info) for _ in range(2))
    trainer = Trainer(predictor, data, Recipe.from_params(params), 1, device)
    network = peer_predictor.network.to(device)
    if model == "softmax":
        network.dropout = nn.Dropout(params["dropout"])  # the peer uses torch's implementation
    optimizer = torch.optim.AdamW(network.parameters(), params["lr"])
    dataset = workloads.ImageDataset(data.train.read_inputs(), data.train.labels, data.info.mean, data.info.std)
    loader = DataLoader(dataset, params["batch_size"], shuffle=True, **(CUDA_LOADER_OPTIONS if is_cuda else {}))
    loops = (lambda: trainer.train_epoch(1), lambda: workloads.train_epoch(network, optimizer, loader, device.type))
    _warm_up, *rates = (
        [measure_throughput(loop, len(data.train), device) for loop in loops] for _ in range(1 + REPEAT_COUNT)
    )
    ratios = [rate / peer_rate for rate, peer_rate in rates]
    rate, peer_rate = map(statistics.median, zip(*rates, strict=True))
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    label = f"{model}, lean" if params.get("lean") else model
    print(f"{label:14} ours {rate:9,.0f}  DataLoader {peer_rate:9,.0f}  {rate / peer_rate:.1f}x ({spread})")


def compare_all_models(device: torch.device) -> None:
    torch.set_num_threads(1)
    for case in CASES:
        compare_loops(*case, device)


if __name__ == "__main__":
    compare_all_models(torch.device("cpu"))
