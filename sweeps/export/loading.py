"""Loads an export as a module."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from sweeps.config.options import expand_path
from sweeps.errors import InputError
from sweeps.export.formats import load_program, require_onnx, run_onnx
from sweeps.export.metadata import Metadata
from sweeps.redaction import redact_output_and_errors
from sweeps.storage.config import FORMAT_VERSION
from sweeps.storage.sweep_directory import format_path
from sweeps.tasks.loader import find_task, list_registered_tasks


class LoadedModel(nn.Module):
    """An exported model, ready for inference. `card` is its model.json, `classes` its class names."""

    def __init__(self, model: Any, metadata: Metadata) -> None:
        super().__init__()
        self.model, self.card, self.classes = model, metadata, metadata["classes"]
        self.training = False

    def train(self, mode: bool = True) -> "LoadedModel":
        """An exported program is always in evaluation mode, and raises if its mode is set."""
        if mode:
            raise InputError(
                "An exported model is for inference. To continue training, start from its weights with --init."
            )
        return self

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.model(*inputs, **(self.card["input"] or {}).get("constants", {}) | keywords)


def _load_onnx(file: Path) -> Any:
    require_onnx()
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(*arguments: Any, **keywords: Any) -> Any:
        outputs = run_onnx(session, [each.name for each in session.get_inputs()], arguments, keywords)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run


def _load_weights(file: Path, metadata: Metadata) -> nn.Module:
    is_safetensors = file.suffix == ".safetensors"
    weights = safetensors.torch.load_file(file) if is_safetensors else torch.load(file, weights_only=True)
    return find_task(metadata["registered"]).task.create_exporter().load_model(metadata, weights)


@redact_output_and_errors()
def load(path: str | os.PathLike[str]) -> LoadedModel:
    """Load an exported model for inference.

    Args:
        path: A sweep directory, its best/, or a file from `sweep export` with its .json beside it.
    """
    path = expand_path(path)
    directory = path / "best" if (path / "best").is_dir() else path
    metadata_path = directory / "model.json" if path.is_dir() else path.with_suffix(".json")
    if not path.exists() or not metadata_path.is_file():
        missing = metadata_path if path.exists() else path
        raise InputError(
            f"{format_path(missing)} does not exist. Give a finished sweep's directory, or a file from `sweep export`."
        )
    try:
        metadata = json.loads(metadata_path.read_bytes())
        if metadata["format"] > FORMAT_VERSION:
            raise InputError(f"{format_path(metadata_path)} is from a later labsweep. Upgrade this one.")
        # A later torch may not load a .pt2 file, so weights are preferred if their network can be built.
        is_buildable = metadata["registered"] in list_registered_tasks() and metadata["classes"]
        suffixes = [".safetensors", ".pth", ".pt", ".pt2", ".onnx"] if is_buildable else [".pt2", ".onnx"]
        choices = ([path] if path.suffix in suffixes else []) + [
            metadata_path.with_suffix(suffix) for suffix in suffixes
        ]
        file = next((choice for choice in choices if choice.is_file()), None)
        if file is None:
            raise InputError(
                f"{format_path(path)} has no .pt2 or .onnx file, and bare weights need your network's code. "
                "Load them into it with load_state_dict, or run `sweep export --format pt2`."
            )
        if file.suffix in (".pt2", ".onnx"):
            return LoadedModel(load_program(file) if file.suffix == ".pt2" else _load_onnx(file), metadata)
        return LoadedModel(_load_weights(file, metadata), metadata)
    except (InputError, OSError):
        raise
    except Exception as error:  # each format's reader has exceptions of its own
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot load {format_path(path)} ({type(error).__name__}: {reason}). Export it again."
        ) from error
