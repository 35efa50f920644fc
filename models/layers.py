"""Layers that several networks share."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import conv2d, linear, max_pool2d, pad

from sweeps import InputError

# An unpadded convolution with an output of at most this width is faster as one matrix multiplication.
MAX_MATMUL_WIDTH = 4


class Dropout(nn.Module):
    """A faster nn.Dropout for CPUs. It draws one random byte per unit, so `rate` is rounded to 1/256."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        if not 0 <= rate < 1:
            raise InputError(f"dropout must be at least 0 and below 1, but is {rate}.")
        self._drop_threshold = min(round(256 * rate), 255)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not (self.training and self._drop_threshold):
            return inputs
        words = torch.empty(-(-inputs.numel() // 8), dtype=torch.int64, device=inputs.device)
        draws = words.random_(-(2**63), None).view(torch.int8)[: inputs.numel()].view(inputs.shape)
        mask = draws.to(inputs.dtype).ge_(self._drop_threshold - 128)
        return inputs * mask.mul_(256 / (256 - self._drop_threshold))


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise InputError(f"{name} must be at least 1, but is {size}.")


def _apply_convolution(convolution: Any, inputs: torch.Tensor) -> torch.Tensor:
    """For bf16 on a CPU, zero-pad the output channels to a multiple of 8, since the kernels vectorize only those."""
    if inputs.dtype != torch.bfloat16 or inputs.is_cuda:
        return convolution(inputs)
    in_padding = inputs.shape[1] - convolution.in_channels
    out_padding = -convolution.out_channels % 8
    weight = pad(convolution.weight.permute(0, 2, 3, 1), (0, in_padding, 0, 0, 0, 0, 0, out_padding))  # (out, H, W, in)
    bias = pad(convolution.bias, (0, out_padding))
    if not any(convolution.padding) and inputs.shape[3] - weight.shape[2] < MAX_MATMUL_WIDTH:
        return _compute_as_matmul(inputs, weight, bias)
    if not any(convolution.padding) and len(weight) == 8:
        return _compute_column_pairs(inputs, weight, bias)
    return conv2d(inputs, weight.permute(0, 3, 1, 2), bias, padding=convolution.padding)


def _compute_as_matmul(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    patches, kernel = inputs.permute(0, 2, 3, 1), weight.shape[1]
    for axis in (2, 1):
        patches = torch.cat([patches.narrow(axis, i, patches.shape[axis] - kernel + 1) for i in range(kernel)], 3)
    return linear(patches, weight.flatten(1), bias).permute(0, 3, 1, 2)


def _compute_column_pairs(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Two columns of 8 channels fill a vector register. An odd last column is dropped, as pooling would drop it."""
    paired_weight = torch.cat([pad(weight, (0, 0, shift, 1 - shift)) for shift in (0, 1)]).permute(0, 3, 1, 2)
    maps = conv2d(inputs, paired_weight, bias.repeat(2), stride=(1, 2)).permute(0, 2, 3, 1)
    return maps.reshape(*maps.shape[:2], -1, len(weight)).permute(0, 3, 1, 2)


class PlainCnn(nn.Module):
    """conv1, conv2, ..., each with ReLU and 2×2 max-pooling, then fc1, fc2, ..., named as in the lab's weights."""

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        convolutions: list[tuple[int, int]],  # (channels, kernel size)
        hidden: list[int],
        dropout: float,
    ) -> None:
        super().__init__()
        channels, height, width = shape
        for number, (out_channels, kernel) in enumerate(convolutions, 1):
            # The lab's convolutions are unpadded. Pad only if the feature map would otherwise be empty.
            padding = kernel // 2 + 1 if min(height, width) <= kernel else 0
            self.add_module(f"conv{number}", nn.Conv2d(channels, out_channels, kernel, padding=padding))
            channels = out_channels
            height, width = ((side + 2 * padding - kernel + 1) // 2 for side in (height, width))
        sizes = [channels * height * width, *hidden, classes]
        for number in range(1, len(sizes)):
            self.add_module(f"fc{number}", nn.Linear(sizes[number - 1], sizes[number]))
        self.dropout = Dropout(dropout)
        self._depth = len(convolutions)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        *layers, output_layer, dropout = self.children()
        for convolution in layers[: self._depth]:
            # ReLU commutes with max-pooling, and after it has a quarter of the elements.
            inputs = max_pool2d(_apply_convolution(convolution, inputs), 2).relu()
        inputs = inputs.permute(0, 2, 3, 1)[..., : convolution.out_channels].permute(0, 3, 1, 2).flatten(1)
        for layer in layers[self._depth :]:
            inputs = dropout(layer(inputs).relu())
        return output_layer(inputs)
