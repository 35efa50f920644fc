"""The lab's LeNet. With the default sizes, it loads the lab's saved weights."""

from labsweep.models.layers import PlainCnn, require_positive
from labsweep.models.spaces import AUGMENT, DROPOUT
from sweeps import Choice, Model


class LeNet(PlainCnn):
    def __init__(
        self,
        shape: tuple[int, ...] = (3, 32, 32),
        classes: int = 10,
        width: int = 6,
        depth: int = 2,
        kernel: int = 5,
        hidden1: int = 120,
        hidden2: int = 84,
        dropout: float = 0.0,
    ) -> None:
        require_positive(width=width, depth=depth, kernel=kernel, hidden1=hidden1, hidden2=hidden2)
        channels = [width] + [width * 8 // 3 * layer for layer in range(1, depth)]  # 6, 16, 32, ...
        super().__init__(shape, classes, [(count, kernel) for count in channels], [hidden1, hidden2], dropout)


MODEL = Model(
    LeNet,
    space={
        "width": Choice([6, 12, 24], default=6),
        "depth": Choice([2, 3], default=2),
        "kernel": Choice([3, 5], default=5),
        "hidden1": 120,
        "hidden2": 84,
        "dropout": DROPOUT,
        "augment": AUGMENT,
    },
    scaling="symmetric",
)
