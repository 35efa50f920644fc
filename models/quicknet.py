"""A batch-norm network that reaches a high accuracy in a few short epochs."""

import itertools
import math
from dataclasses import replace

import torch
from torch import nn

from labsweep.models.layers import Dropout, require_positive
from labsweep.models.spaces import AUGMENT, DROPOUT, FIRST_SHARE, MUON_SPACE
from sweeps import ByDevice, Choice, Model

LEAN_FIRST_WIDTH = 32
LEAN_LOGIT_SCALE = 1 / 3


class WhiteningStem(nn.Module):
    """Decorrelates 2×2 patches. It is fitted once and never trained, so it needs no backward pass."""

    filters: torch.Tensor

    def __init__(self, channels: int, component_count: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.register_buffer("filters", torch.zeros(2 * component_count, channels, 2, 2))

    def fit_filters(self, images: torch.Tensor) -> None:
        patches = nn.functional.unfold(images, 2, stride=2).transpose(1, 2).flatten(0, 1).double()
        variances, components = torch.linalg.eigh(patches.T @ patches / len(patches))
        whitening = (components / (variances + 5e-4).sqrt()).T[-len(self.filters) // 2 :]  # largest variances
        # With both signs of each filter, the ReLU loses no information.
        self.filters.copy_(torch.cat([whitening, -whitening]).view_as(self.filters))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.conv2d(images, self.filters, stride=self.stride).relu()


class Stage(nn.Module):
    """Convolutions with batch norm and ReLU. It pools right after the first convolution, to reduce the later work."""

    def __init__(self, in_channels: int, channels: int, depth: int, kernel: int, *, is_padded: bool = True) -> None:
        super().__init__()
        padding = kernel // 2 if is_padded else 0
        self.convolutions = nn.ModuleList(
            nn.Conv2d(channels if layer else in_channels, channels, kernel, padding=padding, bias=False)
            for layer in range(depth)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(depth))
        for convolution in self.convolutions:
            weight = convolution.get_parameter("weight").detach()
            nn.init.dirac_(weight[: weight.shape[1]])  # identity initialization

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        for layer, (convolution, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            maps = convolution(maps)
            if layer == 0 and maps.shape[-1] > 2:
                maps = nn.functional.max_pool2d(maps, 2, ceil_mode=True)
            maps = norm(maps).relu()
        return maps


class QuickNet(nn.Module):
    """With `lean`, the first stage, which has the largest feature maps, is a single 2×2 convolution."""

    def __init__(
        self,
        shape: tuple[int, ...] = (3, 32, 32),
        classes: int = 10,
        width: int = 32,
        depth: int = 2,
        kernel: int = 3,
        dropout: float = 0.0,
        lean: bool = False,
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth, kernel=kernel)
        stride = 1 if min(shape[1:]) <= 40 else 2
        component_count = math.ceil(4 * shape[0] * (2 / 3 if lean else 1))
        self.stem = WhiteningStem(shape[0], component_count, stride)
        stage_count = max(2, round(math.log2(min(shape[1:]) / stride / 4)))  # the last feature map is about 4×4
        widths = [2 * component_count] + [width * min(2**stage, 4) for stage in range(stage_count)]
        self.stages = nn.Sequential()
        if lean:
            self.stages.append(Stage(widths[0], LEAN_FIRST_WIDTH, 1, 2, is_padded=False))
            widths[:2] = [LEAN_FIRST_WIDTH]
        self.stages.extend(Stage(*channel_counts, depth, kernel) for channel_counts in itertools.pairwise(widths))
        self.logit_scale = LEAN_LOGIT_SCALE if lean else 1.0
        self.dropout = Dropout(dropout)
        self.fc = nn.Linear(widths[-1], classes)

    def adapt(self, images: torch.Tensor) -> None:
        self.stem.fit_filters(images)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.stages(self.stem(images))
        return self.fc(self.dropout(nn.functional.max_pool2d(maps, maps.shape[2:]).flatten(1))) * self.logit_scale


MODEL = Model(
    QuickNet,
    space={
        **MUON_SPACE,
        "width": ByDevice(cpu=Choice([24, 32, 40], default=32), gpu=Choice([48, 64, 96], default=64)),
        "depth": Choice([2, 3], default=2),
        "kernel": Choice([2, 3], default=3),
        "batch_size": ByDevice(cpu=Choice([128, 256], default=256), gpu=Choice([256, 512, 1024], default=512)),
        "first_crop": ByDevice(cpu=0.625, gpu=1.0),
        "first_share": FIRST_SHARE,
        "dropout": DROPOUT,
        "augment": AUGMENT,
    },
    baseline={"label_smoothing": 0.1},
)

# On a CPU, this halves the training time on CIFAR-10 and loses less than one point of accuracy.
CIFAR_MODEL = replace(
    MODEL,
    space={
        **MODEL.space,
        "width": replace(MODEL.space["width"], cpu=Choice([32, 48], default=32)),
        "batch_size": replace(MODEL.space["batch_size"], cpu=Choice([128, 256], default=128)),
        "lean": ByDevice(cpu=True, gpu=False),
        "first_crop": ByDevice(cpu=0.5, gpu=1.0),
        "first_share": ByDevice(cpu=0.15, gpu=1.0),
        # Trials with SGD, less augmentation or a lower lr can rank first at the rungs, but finish with lower accuracy.
        "optimizer": ByDevice(cpu=Choice(["muon"]), gpu=MUON_SPACE["optimizer"]),
        "lr": [replace(MUON_SPACE["lr"][0], low=0.04, high=0.15), *MUON_SPACE["lr"][1:]],
        "weight_decay": [replace(MUON_SPACE["weight_decay"][0], low=0.025, high=0.2), *MUON_SPACE["weight_decay"][1:]],
        "augment": Choice(["flip+shift"]),
        "skip_easy": ByDevice(cpu=0.35, gpu=0.0),
        "rest_rate": ByDevice(cpu=0.5, gpu=1 / 6),
    },
    on_request={"optimizer": MUON_SPACE["optimizer"], "augment": AUGMENT},
)
