"""Level 1: your network on the built-in training loop. Run: sweep examples/own_network.py"""

import math

from torch import nn

import sweeps
from labsweep.data_modules import uci_digits


def mlp(shape, classes, width, dropout):
    hidden = [nn.Linear(math.prod(shape), width), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, classes))


task = sweeps.classifier(
    mlp,
    space={"width": sweeps.Int(32, 256, log=True), "dropout": sweeps.Float(0, 0.4)},
    data=uci_digits.load,  # or (inputs, labels), or any torch Dataset
    epochs=18,
)
