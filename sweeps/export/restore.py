"""Restores a trial's model on the CPU with its best epoch's weights, and verifies it against its recorded outputs."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sweeps.errors import SweepError
from sweeps.export.setup_rerun import build_model_from_setup
from sweeps.storage.state import TrialRecord
from sweeps.storage.sweep_directory import SweepDirectory, format_command
from sweeps.tasks.task import Task
from sweeps.trial.model_snapshot import deserialize_module
from sweeps.trial.recorded_call import HALF_PRECISION, is_reproduced
from sweeps.trial.scored_model import ScoredModel
from sweeps.trial.weights import Weights

EXAMPLE_BATCH = 8
UNKNOWN_INPUT = "its input is not known, as the loop does not call one model with tensors"


Call = tuple[tuple[torch.Tensor, ...], dict[str, Any]]


@dataclass(frozen=True)
class RestoredModel:
    module: nn.Module
    example: torch.Tensor | None = None  # a batch of real inputs, for a model of one tensor
    expected: dict[str, Any] | None = None  # otherwise the `input` entry of model.json
    unverified_reason: str | None = None  # why the module is not known to reproduce the trial's score

    @property
    def inputs(self) -> list[dict[str, Any]]:
        return self.expected.get("inputs", [self.expected]) if self.expected else [{"shape": []}]

    def make_arguments(self, batch_size: int, *, largest: bool = True) -> Call:
        """Return arguments for the module, with the largest or the smallest sizes that occurred in training."""
        if self.example is not None:
            return (self.example[torch.arange(batch_size) % len(self.example)],), {}
        tensors = [(entry.get("name"), _make_example(entry, batch_size, largest)) for entry in self.inputs]
        constants = (self.expected or {}).get("constants", {})
        return tuple(x for name, x in tensors if not name), {name: x for name, x in tensors if name} | constants


def _make_example(entry: dict[str, Any], batch_size: int, largest: bool) -> torch.Tensor:
    """Half precision becomes float32, which every CPU supports. Each row has a 1, so that no mask is empty."""
    dtype, sizes = getattr(torch, entry["dtype"]), entry["sizes"][largest] if "sizes" in entry else entry["shape"]
    example = torch.rand(
        [batch_size, *sizes] if entry.get("batched", True) else sizes, generator=torch.Generator().manual_seed(0)
    )
    if dtype.is_floating_point:
        return example if dtype in HALF_PRECISION else example.to(dtype)
    example[..., 0] = dtype != torch.bool
    return example.round().to(dtype)


def _prepare_for_inference(module: nn.Module, weights: Weights) -> nn.Module:
    module.load_state_dict(weights)
    if any(weight.dtype in HALF_PRECISION for weight in module.parameters()):
        module.float()
    return module.eval()


def restore_model(sweep: SweepDirectory, trial: TrialRecord, task: Task, data: Any, weights: Weights) -> RestoredModel:
    """Restore the module from the trial's snapshot or, if that fails, from the task's set-up."""
    assert trial.best
    scored = ScoredModel.load(sweep.checkpoints.get_model_path(trial.number, trial.best["epoch"]))
    restored = None
    with contextlib.suppress(Exception):  # unpickling can raise anything, for example after a library upgrade
        restored = _prepare_for_inference(deserialize_module(scored.snapshot), weights) if scored.snapshot else None
    if built := task.create_exporter().build_model(trial.params, data, weights, EXAMPLE_BATCH, restored):
        return RestoredModel(*built)
    if trial.weights_ambiguity:
        raise SweepError("it is not known which model was scored")
    if not trial.model_input:
        raise SweepError(UNKNOWN_INPUT)
    if restored is not None:
        with contextlib.suppress(Exception):  # forward may need an attribute that could not be pickled
            if not scored.call or is_reproduced(scored.call, restored):
                return RestoredModel(restored, expected=trial.model_input)
            if scored.call["was_training"]:
                reason = "it was scored in training mode. Call model.eval() before you evaluate it"
                return RestoredModel(restored, expected=trial.model_input, unverified_reason=reason)
    module = _prepare_for_inference(build_model_from_setup(sweep, trial, task, data, weights), weights)
    if not scored.call:
        retrain = format_command("retrain", sweep.path, "--trial", trial.number)
        reason = f"no outputs were recorded to check it against. `{retrain}` gives a checked export"
        return RestoredModel(module, expected=trial.model_input, unverified_reason=reason)
    if not is_reproduced(scored.call, module):
        raise SweepError("the restored model does not reproduce the outputs that were recorded when it was scored")
    return RestoredModel(module, expected=trial.model_input)
