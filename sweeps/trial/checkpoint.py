"""A trial's checkpoint: the arguments of `trial.epochs`, `trial.state` and the random generators.

The keys of the file, and the suffixes in the names of its parts, are a stored format.
"""

import contextlib
import random
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler

from sweeps.errors import TrialUsageError
from sweeps.tasks.context import SaveFunction
from sweeps.trial.rng_state import GeneratorState, get_global_generators

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
FRAMEWORK_MEMBER, EXTRA_MEMBER = "framework.ckpt", "extra.pt"
# The types that a checkpoint may contain in addition to torch's defaults. None of them runs code when loaded.
_PLAIN_TYPES: list[Any] = [
    np.ndarray,
    np.dtype,
    np.float64(0).__reduce__()[0],
    np.zeros(1).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]


def has_state_dict(obj: Any) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict") and not isinstance(obj, type)


def iter_nested_objects(objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object, and the stateful attributes in its `state_dict`, such as a SequentialLR's schedulers."""
    for name, obj in objects.items():
        yield name, obj
        if has_state_dict(obj) and not isinstance(obj, nn.Module) and isinstance(state := obj.state_dict(), Mapping):
            for attribute, value in getattr(obj, "__dict__", {}).items():
                for index, child in enumerate(value if isinstance(value, list) else [value]):
                    if attribute in state and has_state_dict(child):
                        yield from iter_nested_objects({f"{name}.{attribute}.{index}": child})


class StateAccessors(NamedTuple):
    """Adapts a getter and a setter to the `state_dict` protocol."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


class _MutableValue:
    """Restores a tensor, array, list, dictionary or set in place."""

    def __init__(self, value: Any) -> None:
        self.value = value.detach() if isinstance(value, torch.Tensor) else value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self.value, dict | set):
            self.value.clear()
            self.value.update(state)
        else:
            self.value[slice(None) if isinstance(self.value, list) else ...] = state


class _Modes:
    """Saves the `training` and `requires_grad` flags, which a module's `state_dict` omits."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def state_dict(self) -> list[list[bool]]:
        training_flags = [layer.training for layer in self.module.modules()]
        return [training_flags, [parameter.requires_grad for parameter in self.module.parameters()]]

    def load_state_dict(self, state: list[list[bool]]) -> None:
        for layer, training in zip(self.module.modules(), state[0], strict=True):
            layer.training = training
        for parameter, requires_grad in zip(self.module.parameters(), state[1], strict=True):
            parameter.requires_grad_(requires_grad)


class _Gradients:
    """Saves gradients, which a loop may accumulate across the end of an epoch."""

    def __init__(self, owner: nn.Module | torch.Tensor) -> None:
        self.owner = owner

    def _list_tensors(self) -> list[torch.Tensor]:
        if isinstance(self.owner, nn.Module):
            return list(self.owner.parameters())
        return [self.owner] if self.owner.is_leaf else []

    def state_dict(self) -> list[torch.Tensor | None]:
        return [tensor.grad for tensor in self._list_tensors()]

    def load_state_dict(self, state: list[torch.Tensor | None]) -> None:
        for tensor, gradient in zip(self._list_tensors(), state, strict=True):
            tensor.grad = None if gradient is None else gradient.to(tensor.device)


def _access_epoch(sampler: DistributedSampler[Any]) -> StateAccessors:
    return StateAccessors(lambda: sampler.epoch, sampler.set_epoch)


class Checkpoint:
    def __init__(
        self,
        objects: Mapping[str, Any],
        variables: Mapping[str, Any],
        trial_state: dict[str, Any],
        device: torch.device,
        saved_by_framework: Mapping[str, Any] | None = None,
    ) -> None:
        """Save `objects`, `trial_state`, and the generators and samplers among the loop's `variables`.

        Of the objects in `saved_by_framework`, only what their `state_dict` omits is saved.
        """
        self._trial_state, self._device = trial_state, device
        self.file_manifest: dict[str, Any] | None = None  # see FileState.create_manifest
        stateful_objects = {**objects, **(saved_by_framework or {})}
        self.saved_objects = {**stateful_objects, "trial.state": trial_state}
        self._parts = {name: self._wrap_object(name, obj) for name, obj in objects.items()}
        self._extras: dict[str, Any] = {}  # absent from older checkpoints, or from those of another device
        for name, obj in iter_nested_objects(stateful_objects):
            if isinstance(obj, nn.Module):
                self._extras[f"{name}:modes"] = _Modes(obj)
            if isinstance(obj, nn.Module | torch.Tensor):
                self._extras[f"{name}:gradients"] = _Gradients(obj)
        for name, obj in variables.items():
            is_loader = issubclass(type(obj), DataLoader)
            sampler = getattr(obj.batch_sampler, "sampler", obj.sampler) if is_loader else obj
            if issubclass(type(sampler), DistributedSampler):
                self.saved_objects[f"{name}:sampler"] = sampler
                self._extras[f"{name}:sampler"] = _access_epoch(sampler)
            generator = (obj.generator or getattr(obj.sampler, "generator", None)) if is_loader else obj
            if issubclass(type(generator), GENERATOR_TYPES) and not isinstance(generator, random.SystemRandom):
                self.saved_objects[f"{name}:local"] = generator
                self._extras[f"{name}:local"] = GeneratorState(generator)

    @staticmethod
    def _wrap_object(name: str, obj: Any) -> Any:
        if isinstance(obj, GENERATOR_TYPES):
            return GeneratorState(obj)
        if has_state_dict(obj):
            return obj
        if isinstance(obj, DistributedSampler):
            return _access_epoch(obj)
        if isinstance(obj, torch.Tensor | np.ndarray | list | dict | set):
            return _MutableValue(obj)
        raise TrialUsageError(
            f"trial.epochs cannot save '{name}': a {type(obj).__name__} has no state_dict and load_state_dict. "
            "Keep plain values in trial.state."
        )

    def _get_all_parts(self) -> dict[str, Any]:
        generators = {f"{name}:global": state for name, state in get_global_generators(self._device).items()}
        return self._parts | self._extras | generators

    def _collect_contents(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._get_all_parts().items()}
        return {"parts": parts, "plain": self._trial_state}

    def count_bytes(self) -> int:
        tensors = filter(torch.is_tensor, tree_leaves(self._collect_contents()))
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not nn.parameter.is_lazy(tensor))

    def save_state(self, path: Path) -> None:
        """Write the checkpoint and mark it complete. The caller has checked that it holds all of the trial's state."""
        with path.open("wb") as file:  # given a path, torch would report a full disk as some other error
            torch.save({**self._collect_contents(), "complete": True, "files": self.file_manifest}, file)
        with torch.serialization.safe_globals(_PLAIN_TYPES):
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise TypeError(f"{', '.join(sorted(unsafe))} is not a tensor, array, number, text or plain container")

    def restore_state(self, path: str) -> dict[str, Any] | None:
        """Return the `file_manifest` that was saved. Checkpoints of formats 1 and 2 have none."""
        with torch.serialization.safe_globals(_PLAIN_TYPES):
            saved = torch.load(path, map_location=None if self._device.type == "cuda" else "cpu", weights_only=True)
        for name, part in self._get_all_parts().items():
            if name in saved["parts"] or name in self._parts:
                part.load_state_dict(saved["parts"][name])
        _MutableValue(self._trial_state).load_state_dict(saved["plain"])
        return saved.get("files")


def write_framework_archive(save_framework_state: SaveFunction, save_extra_state: SaveFunction, path: Path) -> None:
    """Write a framework's own checkpoint, which may be a directory, and a `Checkpoint` of the rest as one file."""
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as directory,
        tarfile.open(path, "w", dereference=True) as archive,
    ):
        for name, save in ((FRAMEWORK_MEMBER, save_framework_state), (EXTRA_MEMBER, save_extra_state)):
            save(Path(directory, name))
            archive.add(Path(directory, name), name)


@contextlib.contextmanager
def extract_framework_archive(path: str) -> Iterator[tuple[str, str] | tuple[None, None]]:
    """Yield the paths of its two members, or None twice for a file of an earlier release, which lacks the second."""
    with tempfile.TemporaryDirectory() as directory:
        with contextlib.suppress(tarfile.ReadError), tarfile.open(path) as archive:
            if EXTRA_MEMBER in archive.getnames():
                archive.extractall(directory, filter="data")
        extra_path = Path(directory, EXTRA_MEMBER)
        yield (str(Path(directory, FRAMEWORK_MEMBER)), str(extra_path)) if extra_path.is_file() else (None, None)
