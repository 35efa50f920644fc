"""The training script that same_code.py gives to every tool. It uses no tuning library."""

import argparse
import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 27


class ShiftedImages(TensorDataset):
    """Shifts each image sideways by up to one pixel."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        image, label = super().__getitem__(index)
        return image.roll(int(torch.randint(-1, 2, ()))), label


def build_model(recipe: str, dropout: float, width: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Linear(784, width)]
    if recipe == "cnn":
        channels = width // 8
        layers = [nn.Unflatten(1, (1, 28, 28))]
        for inputs, outputs in ((1, channels), (channels, 2 * channels)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(2 * channels * 7 * 7, width)]
    return nn.Sequential(
        *layers, nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def iter_batches(recipe: str, images: torch.Tensor, labels: torch.Tensor, batch_size: int) -> Iterable:
    if recipe == "loader":
        return DataLoader(ShiftedImages(images, labels), batch_size, shuffle=True, num_workers=1)
    return ((images[indices], labels[indices]) for indices in torch.randperm(len(labels)).split(batch_size))


def train(
    data: Path, recipe: str, lr: float, weight_decay: float, dropout: float, width: int, batch_size: int
) -> Iterator[float]:
    """Yield each epoch's validation loss. `recipe` is "mlp", "cnn", or "loader" for the MLP behind a DataLoader."""
    images, labels, val_images, val_labels = torch.load(data, mmap=True)
    model = build_model(recipe, dropout, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        model.train()
        for inputs, targets in iter_batches(recipe, images, labels, batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            logits = torch.cat([model.eval()(inputs) for inputs in val_images.split(500)])
            loss = nn.functional.cross_entropy(logits, val_labels).item()
        yield loss


if __name__ == "__main__":
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork")  # the default imports torch again for the DataLoader's worker
    parser = argparse.ArgumentParser()
    for name, value_type in {"data": Path, "recipe": str, "lr": float, "weight_decay": float, "dropout": float}.items():
        parser.add_argument(f"--{name}", type=value_type)
    for name in ("width", "batch_size"):
        parser.add_argument(f"--{name}", type=int)
    for val_loss in train(**vars(parser.parse_args())):
        print(f"val_loss {val_loss}", flush=True)
