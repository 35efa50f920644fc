"""One evaluation call of the scored model. An exported model must reproduce its outputs."""

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_INPUT_BYTES = 4 * 2**20  # of a larger batch, only the first rows are recorded
OUTPUT_SAMPLE_SIZE = 4096
HALF_PRECISION = (torch.bfloat16, torch.float16)
# Maximum relative error against float32 on a CPU, by how the recorded call was computed.
HALF_TOLERANCE, GPU_TOLERANCE, CPU_TOLERANCE = 5e-2, 1e-2, 1e-3


class RecordedCall(TypedDict):
    """Stored with `torch.save`, so its keys never change."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    row_count: int | None  # the number of recorded rows, if the batch was truncated
    outputs: list[torch.Tensor]  # a sample of each floating-point output
    tolerance: float
    was_training: bool  # the module was not in evaluation mode


def record_inputs(module: nn.Module, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> RecordedCall:
    """Copy the inputs of a call whose arguments are batched tensors and constants. The caller adds `outputs`."""
    tensors = [value for value in (*arguments, *keywords.values()) if torch.is_tensor(value)]
    byte_count, row_count = sum(tensor.nbytes for tensor in tensors), None
    if byte_count > MAX_INPUT_BYTES and len(set(map(len, tensors))) == 1:
        row_count = max(2, len(tensors[0]) * MAX_INPUT_BYTES // byte_count)
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach()[:row_count].clone(), (arguments, dict(keywords))
    )
    weight = next(module.parameters(), tensors[0])
    is_half = torch.is_autocast_enabled(weight.device.type) or weight.dtype in HALF_PRECISION
    tolerance = HALF_TOLERANCE if is_half else CPU_TOLERANCE if weight.is_cpu else GPU_TOLERANCE
    return RecordedCall(
        arguments=arguments,
        keywords=dict(keywords),
        row_count=row_count,
        outputs=[],
        tolerance=tolerance,
        was_training=module.training,
    )


def sample_outputs(outputs: Any, row_count: int | None) -> list[torch.Tensor]:
    """Return up to OUTPUT_SAMPLE_SIZE values from the first `row_count` rows of each floating-point output."""
    tensors = (leaf.detach() for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.is_floating_point())
    flattened = (tensor[:row_count].flatten() for tensor in tensors if tensor.ndim and tensor.layout == torch.strided)
    return [values[:: 1 + len(values) // OUTPUT_SAMPLE_SIZE].clone() for values in flattened]


def is_reproduced(call: RecordedCall, module: nn.Module) -> bool:
    """Return whether `module`, on the CPU, gives the recorded outputs for the recorded inputs."""
    arguments, keywords = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.float() if tensor.dtype in HALF_PRECISION else tensor.clone(),
        (call["arguments"], call["keywords"]),
    )
    with torch.no_grad():
        outputs = sample_outputs(module(*arguments, **keywords), call["row_count"])
    if [values.shape for values in outputs] != [values.shape for values in call["outputs"]]:
        return False
    pairs = (
        [values.double().nan_to_num(0, 0, 0) for values in pair] for pair in zip(outputs, call["outputs"], strict=True)
    )
    return all((actual - expected).norm() <= call["tolerance"] * expected.norm() + 1e-6 for actual, expected in pairs)
