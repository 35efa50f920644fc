"""The optimizers that a Recipe can name."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sweeps.classification.recipe import Recipe


class FilterMuon(Optimizer):
    """Muon (Jordan et al., 2024) for convolution filters; torch.optim.Muon takes only matrices."""

    def __init__(self, filters: list[nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(filters, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.8})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            gradients = [weight.grad for weight in weights]
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
            directions = torch._foreach_lerp(gradients, velocities, group["momentum"])
            batches = defaultdict(list)
            for direction in directions:  # kernel launches dominate on a GPU, and padding on a CPU
                batches[direction.shape[:1] if direction.is_cuda else direction.shape].append(direction)
            for batch in batches.values():
                _orthogonalize_filters(batch, self._dtype)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, directions, alpha=group["lr"])


def _orthogonalize_filters(filters: list[torch.Tensor], dtype: torch.dtype) -> None:
    """Apply three Newton-Schulz iterations in place, which move every singular value towards 1.

    The filters must have equal output channel counts. They form one batch, padded with zeros that have no effect.
    """
    views = [weight.permute(0, 2, 3, 1) for weight in filters]  # (out, H, W, in), the channels-last memory order
    widths = [math.prod(view.shape[1:]) for view in views]
    batch = filters[0].new_zeros(len(filters), len(filters[0]), max(widths), dtype=dtype)

    def split_batch(batch: torch.Tensor) -> list[torch.Tensor]:
        strides = [(batch.stride(1), view.shape[2] * view.shape[3], view.shape[3], 1) for view in views]
        return [batch.as_strided(view.shape, strides[i], i * batch.stride(0)) for i, view in enumerate(views)]

    torch._foreach_copy_(split_batch(batch), views)
    batch /= torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True) + 1e-7
    for _ in range(3):
        gram = torch.bmm(batch, batch.mT)
        batch = torch.baddbmm(batch, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), batch, beta=3.4445)
    torch._foreach_copy_(views, split_batch(batch))


def make_optimizers(network: nn.Module, recipe: Recipe, dtype: torch.dtype) -> dict[str, Optimizer]:
    """Return the optimizers for `network` by their checkpoint keys."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    lr, decay = recipe.lr, recipe.weight_decay
    if recipe.optimizer == "sgd":
        return {"sgd": torch.optim.SGD(weights, lr, momentum=recipe.momentum, weight_decay=decay, fused=True)}
    optimizers: dict[str, Optimizer] = {}
    if recipe.optimizer == "muon":
        if filters := [weight for weight in weights if weight.ndim == 4]:
            optimizers["muon"] = FilterMuon(filters, lr, decay, dtype)
        weights = [weight for weight in weights if weight.ndim != 4]
        lr *= recipe.rest_rate
    if weights:
        optimizers["adamw"] = torch.optim.AdamW(weights, lr, weight_decay=decay, fused=True)
    return optimizers
