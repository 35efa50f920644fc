"""The lab's synthetic points for logistic regression."""

import numpy as np

from sweeps import Data


def load() -> Data:
    rng = np.random.RandomState(0)
    points = rng.normal(size=(1000, 2))
    logits = points @ [2.0, -3.4] + 4.2 + rng.normal(scale=0.01, size=len(points))
    return Data.of((points, logits > logits.mean()), classes=["below", "above"])
