"""Ranges that several networks share, so that the sampler's observations transfer between them."""

from typing import Any

from sweeps import ByDevice, Choice, Float
from sweeps.classification.recipe import RECIPE_SPACE
from sweeps.space.parameters import Constant

DROPOUT = Choice([0.0, 0.1, 0.2, 0.3], default=0.0)
AUGMENT = Choice(["flip+shift", "flip", "shift", "none"], default="flip+shift")
FIRST_SHARE = ByDevice(cpu=0.25, gpu=1.0)

# Batch-norm CNNs learn fastest with Muon on their filters.
MUON_SPACE: dict[str, Any] = {
    "optimizer": Choice(["muon", "adamw", "sgd"], default="muon"),
    # Muon's step size does not shrink with the gradient, so any other schedule finishes with lower accuracy.
    # The difference appears only after the last rung.
    "schedule": [Constant(["anneal"], when={"optimizer": "muon"}, default="anneal"), RECIPE_SPACE["schedule"]],
    "lr": [Float(0.02, 0.2, log=True, when={"optimizer": "muon"}, default=0.06), *RECIPE_SPACE["lr"]],
    "weight_decay": [
        Float(0.01, 0.3, log=True, when={"optimizer": "muon"}, default=0.05),
        *RECIPE_SPACE["weight_decay"],
    ],
}
