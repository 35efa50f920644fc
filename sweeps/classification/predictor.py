"""The module that is scored and exported: a network with its input normalization and test-time flips."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import nn

from sweeps.classification.data import DataInfo

NamedScaling = Literal["standard", "symmetric", "unit", "imagenet"]
Scaling = NamedScaling | tuple[Sequence[float], Sequence[float]]  # a name, or the per-channel (mean, std)


def get_normalization(info: DataInfo, scaling: Scaling) -> tuple[list[float], list[float]]:
    """Return the per-channel mean and standard deviation, for images scaled to [0, 1]."""
    channels = info.shape[0]
    if not isinstance(scaling, str):
        return list(scaling[0]), list(scaling[1])
    if scaling == "imagenet" and channels == 3:
        return [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    if scaling == "symmetric":
        return [0.5] * channels, [0.5] * channels
    return ([0.0] * channels, [1.0] * channels) if scaling == "unit" else (info.mean, info.std)


def to_class_logits(output: torch.Tensor) -> torch.Tensor:
    """Expand a single logit z to (0, z), whose cross-entropy equals the binary cross-entropy of z."""
    return nn.functional.pad(output, (1, 0)) if output.shape[1] == 1 else output


class Predictor(nn.Module):
    """Maps (N, C, H, W) images in [0, 1], or other inputs without preprocessing, to logits."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, network: nn.Module, info: DataInfo, scaling: Scaling, *, uses_flips: bool) -> None:
        super().__init__()
        self.network = network
        self.uses_flips = uses_flips
        self.is_image = info.is_image
        self.needs_contiguous_input = True  # Trainer clears this if the network supports channels-last inputs
        mean, std = get_normalization(info, scaling) if info.is_image else ([0.0], [1.0])
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.is_image:
            inputs = (inputs - self.mean) / self.std
        if self.needs_contiguous_input:
            inputs = inputs.contiguous()
        output = self.network(inputs)
        if self.uses_flips:
            output = (output + self.network(inputs.flip(-1))) / 2
        return to_class_logits(output)
