"""Logistic regression: one logit, trained with binary cross-entropy."""

from torch import nn

from sweeps import Choice, Model


class Logistic(nn.Linear):
    def __init__(self, shape: tuple[int, ...] = (2,)) -> None:
        super().__init__(shape[0], 1)


MODEL = Model(
    Logistic,
    space={"batch_size": Choice([10, 20, 50])},
    baseline={"optimizer": "sgd", "batch_size": 10, "label_smoothing": 0.0},
)
