"""The lab's three-convolution network. With the default sizes, it loads the lab's saved weights."""

from labsweep.models.layers import PlainCnn, require_positive
from labsweep.models.spaces import AUGMENT, DROPOUT
from sweeps import Choice, Model


class ConvNet(PlainCnn):
    def __init__(
        self,
        shape: tuple[int, ...] = (3, 32, 32),
        classes: int = 10,
        width: int = 15,
        depth: int = 3,
        kernel: int = 3,
        dropout: float = 0.0,
    ) -> None:
        require_positive(width=width, depth=depth, kernel=kernel)
        # By default 15, 75 and 375 channels. The second kernel is larger than the others by 1.
        convolutions = [(width * 5 ** min(layer, 2), kernel + (layer == 1)) for layer in range(depth)]
        super().__init__(shape, classes, convolutions, [400, 120, 84], dropout)


MODEL = Model(
    ConvNet,
    space={
        "width": Choice([10, 15, 20], default=15),
        "depth": Choice([2, 3], default=3),
        "kernel": Choice([2, 3], default=3),
        "dropout": DROPOUT,
        "augment": AUGMENT,
    },
    scaling="symmetric",
)
