"""The peers' training code: the usual DataLoader loop."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


def build_network(workload: str, params: dict[str, Any]) -> nn.Module:
    if workload == "softmax":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    hidden1, hidden2 = params["hidden1"], params["hidden2"]
    return nn.Sequential(
        *(
            nn.Conv2d(3, 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
        ),
        *(nn.Linear(400, hidden1), nn.ReLU(), nn.Linear(hidden1, hidden2), nn.ReLU(), nn.Linear(hidden2, 10)),
    )


class ImageDataset(Dataset):
    """In-memory images, transformed one at a time as in torchvision's CIFAR10 and FashionMNIST."""

    def __init__(self, images: Any, labels: Any, mean: Any, std: Any) -> None:
        self.images = images[..., 0] if images.shape[-1] == 1 else images
        self.labels = labels.tolist()
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def load_split(data_path: Path, split: str) -> ImageDataset:
    arrays = np.load(data_path)
    return ImageDataset(arrays[f"{split}_images"], arrays[f"{split}_labels"], arrays["mean"], arrays["std"])


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader, device: str = "cpu") -> None:
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()


@torch.no_grad()
def evaluate_model(model: nn.Module, dataset: ImageDataset) -> tuple[float, float]:
    """Return the loss and the accuracy."""
    model.eval()
    logits = torch.cat([model(images) for images, _ in DataLoader(dataset, 256)])
    labels = torch.tensor(dataset.labels)
    return nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()
