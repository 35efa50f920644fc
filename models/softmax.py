"""Softmax regression, with dropout on the input."""

import math

import torch
from torch import nn

from labsweep.models.layers import Dropout
from labsweep.models.spaces import AUGMENT, DROPOUT
from sweeps import Model


class Softmax(nn.Module):
    def __init__(self, shape: tuple[int, ...] = (1, 28, 28), classes: int = 10, dropout: float = 0.2) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.fc = nn.Linear(math.prod(shape), classes)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.fc(self.dropout(inputs.flatten(1)))


MODEL = Model(
    Softmax,
    space={"dropout": DROPOUT, "augment": AUGMENT},
    baseline={"augment": "none", "label_smoothing": 0.0},
)
