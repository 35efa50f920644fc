"""A small batch-norm CNN for grayscale images."""

import torch
from torch import nn

from labsweep.models.layers import Dropout, require_positive
from labsweep.models.quicknet import Stage
from labsweep.models.spaces import AUGMENT, DROPOUT, FIRST_SHARE, MUON_SPACE
from sweeps import ByDevice, Choice, Model


class SmallCnn(nn.Module):
    def __init__(
        self,
        shape: tuple[int, ...] = (1, 28, 28),
        classes: int = 10,
        width: int = 32,
        depth: int = 2,
        kernel: int = 3,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth, kernel=kernel)
        self.stages = nn.Sequential(Stage(shape[0], width, 1, kernel), Stage(width, 2 * width, depth, kernel))
        self.dropout = Dropout(dropout)
        with torch.no_grad():
            feature_count = self.stages.eval()(torch.zeros(1, *shape)).numel()
        self.stages.train()
        self.fc = nn.Linear(feature_count, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.fc(self.dropout(self.stages(images).flatten(1)))


MODEL = Model(
    SmallCnn,
    space={
        **MUON_SPACE,
        # Narrower networks rank higher at the rungs, but finish with lower accuracy.
        "width": ByDevice(cpu=Choice([32, 40], default=40), gpu=Choice([32, 64, 96], default=64)),
        "depth": Choice([1, 2, 3], default=2),
        "kernel": ByDevice(cpu=Choice([2, 3], default=3), gpu=Choice([3, 5], default=3)),
        "first_share": FIRST_SHARE,
        "dropout": DROPOUT,
        "augment": AUGMENT,
    },
    baseline={"label_smoothing": 0.1, "augment": "flip", "dropout": 0.2},
)
