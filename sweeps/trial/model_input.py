"""Records the arguments of a model's calls, in the format of the `input` entry of model.json.

A single tensor is `{"shape", "dtype"}`, without the batch dimension. A size that varied is null, and `sizes` then has
the smallest and largest shape. Any other call is `{"inputs": [...], "constants": {...}}`, where a keyword input has
its `name`.
"""

from collections.abc import Mapping
from typing import Any

import torch

Shapes = list[tuple[int, ...]]


def _is_dense_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested and value.ndim > 0


class InputRecorder:
    def __init__(self) -> None:
        self._shape_ranges: dict[Any, tuple[Shapes, Shapes]] = {}  # the minimum and maximum, by call signature
        self._signature: Any = None
        self._is_evaluation_signature = False

    def record_call(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any], is_training: bool) -> bool:
        """Record the call if its arguments are tensors and constants, and return whether they are."""
        constants = {name: value for name, value in keywords.items() if isinstance(value, int | float | str | None)}
        inputs: list[tuple[str | None, Any]] = [(None, value) for value in arguments]
        inputs += [(name, value) for name, value in keywords.items() if name not in constants]
        if not inputs or not all(_is_dense_tensor(value) for _, value in inputs):
            return False
        batch_size = len(inputs[0][1])
        input_types = tuple((name, tensor.dtype, tensor.ndim, len(tensor) == batch_size) for name, tensor in inputs)
        signature = input_types, tuple(constants.items())
        shapes = [tuple(map(int, tensor.shape)) for _, tensor in inputs]
        min_shapes, max_shapes = self._shape_ranges.get(signature, (shapes, shapes))
        self._shape_ranges[signature] = (
            [tuple(map(min, *pair)) for pair in zip(min_shapes, shapes, strict=True)],
            [tuple(map(max, *pair)) for pair in zip(max_shapes, shapes, strict=True)],
        )
        if not (is_training and self._is_evaluation_signature):  # an exported model is called as in evaluation
            self._signature, self._is_evaluation_signature = signature, not is_training
        return True

    def describe_input(self) -> dict[str, Any] | None:
        if self._signature is None:
            return None
        input_types, constants = self._signature
        inputs = []
        for (name, dtype, _, is_batched), *shapes in zip(
            input_types, *self._shape_ranges[self._signature], strict=True
        ):
            min_shape, max_shape = (list(shape[1:] if is_batched else shape) for shape in shapes)
            entry: dict[str, Any] = {
                "shape": [low if low == high else None for low, high in zip(min_shape, max_shape, strict=True)],
                "dtype": str(dtype).removeprefix("torch."),
            }
            if min_shape != max_shape:
                entry["sizes"] = [min_shape, max_shape]
            if name:
                entry["name"] = name
            if not is_batched:
                entry["batched"] = False
            inputs.append(entry)
        is_single_tensor = len(inputs) == 1 and not constants and "name" not in inputs[0]
        return inputs[0] if is_single_tensor else {"inputs": inputs, "constants": dict(constants)}
