"""Writes each export format. A file is loaded and compared with the model before it is renamed to its final path."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves

from sweeps.errors import SweepError, make_missing_extra_error
from sweeps.export.restore import EXAMPLE_BATCH, RestoredModel
from sweeps.system.files import replace_atomically
from sweeps.trial.weights import Weights, write_weights_file


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise make_missing_extra_error("onnx", "ONNX export")


@contextlib.contextmanager
def _suppress_torch_output() -> Iterator[None]:
    """Discard the warnings, logs and output of torch's exporters, which concern their internals."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(discarded := io.StringIO()),
            contextlib.redirect_stdout(discarded),
        ):
            yield
    finally:
        logging.disable(previous)


def write_weights(weights: Weights, path: Path, export_format: str) -> None:
    with replace_atomically(path) as partial:
        if export_format == "safetensors":
            write_weights_file(weights, partial)
            loaded = safetensors.torch.load_file(partial)
        else:
            with partial.open("wb") as file:
                torch.save(weights, file)
            loaded = torch.load(partial, weights_only=True)
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0, equal_nan=True)


def _compare_outputs(run: Callable[..., Any], model: RestoredModel) -> None:
    for arguments, keywords in (model.make_arguments(1, largest=False), model.make_arguments(37)):
        with torch.no_grad():
            expected = [output for output in tree_leaves(model.module(*arguments, **keywords)) if output is not None]
            actual = [
                torch.as_tensor(output) for output in tree_leaves(run(*arguments, **keywords)) if output is not None
            ]
        scale = max(1.0, *(float(output.abs().max()) for output in expected))
        try:
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)
        except AssertionError as error:
            raise SweepError(
                f"the file's outputs differ from the checkpoint's ({str(error).split(chr(10))[0]})"
            ) from None


def _remove_stack_traces(program: torch.export.ExportedProgram) -> None:
    """Each node's stack trace has absolute paths of this machine."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)


def _save_program(program: torch.export.ExportedProgram, path: Path) -> None:
    buffer = io.BytesIO()  # torch's own file writer reports a full disk by aborting the process
    torch.export.save(program, buffer)
    path.write_bytes(buffer.getbuffer())


def write_program(model: RestoredModel, path: Path, export_format: str) -> None:
    """Write `model` with a dynamic batch size. `export_format` is "pt2" or "onnx"."""
    with _suppress_torch_output(), replace_atomically(path) as partial:
        arguments, keywords = model.make_arguments(EXAMPLE_BATCH)
        tensors, shapes = (
            [x for x in (*arguments, *keywords.values()) if torch.is_tensor(x)],
            torch.export.ShapesCollection(),
        )
        for tensor, entry in zip(tensors, model.inputs, strict=True):
            sizes = [None, *entry["shape"]] if entry.get("batched", True) else entry["shape"]
            shapes[tensor] = {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(sizes) if size is None}
        program = torch.export.export(model.module, arguments, keywords, dynamic_shapes=shapes)
        _remove_stack_traces(program)
        if export_format == "pt2":
            program.example_inputs = None  # they are rows of the user's data
            _save_program(program, partial)
            _compare_outputs(load_program(partial), model)
            return
        import onnxruntime

        names = [entry.get("name") or f"input{number or ''}" for number, entry in enumerate(model.inputs)]
        converted = torch.onnx.export(program, arguments, kwargs=keywords, input_names=names, verbose=False)
        assert converted
        if model.inputs[0].get("batched", True):
            converted.rename_axes({converted.model.graph.inputs[0].shape[0]: "batch"})  # type: ignore[index,dict-item,unused-ignore]
        for node in converted.model.graph.all_nodes():
            node.metadata_props.clear()  # the conversion adds stack traces too
        converted.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        _compare_outputs(lambda *arguments, **keywords: run_onnx(session, names, arguments, keywords), model)


def run_onnx(
    session: Any, names: list[str], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> list[torch.Tensor]:
    inputs = dict(zip(names, arguments, strict=False)) | keywords
    feed = {each.name: inputs[each.name].contiguous().numpy() for each in session.get_inputs()}
    return list(map(torch.from_numpy, session.run(None, feed)))


def load_program(path: Path) -> torch.nn.Module:
    with _suppress_torch_output(), path.open("rb") as file:
        return torch.export.load(file).module()
