"""Checks whether a checkpoint would hold all of a trial's state.

Resuming runs the task's set-up again and then loads the checkpoint. That is exact only if every other object that the
loop can reach is as the set-up left it, so their digests are compared with those from the start of the loop. Variables
that the loop creates need no check: if one carries state, a resumed trial raises NameError on reading it.
"""

import dis
import gc
import inspect
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sweeps.tasks.context import FrameworkState
from sweeps.tasks.sources import is_library
from sweeps.tasks.trial import Trial
from sweeps.trial.checkpoint import has_state_dict, iter_nested_objects
from sweeps.trial.digests import Digester
from sweeps.trial.frames import get_variables
from sweeps.trial.global_state import Namespace, find_named_attributes, get_attribute_state
from sweeps.trial.libraries import get_global_settings, get_package_name
from sweeps.trial.rng_state import get_global_generator_objects

# With these names, a loop can test whether it has assigned a variable yet.
_INTROSPECTION_NAMES = {"locals", "globals", "vars", "dir", "NameError", "UnboundLocalError"}


class StateCheck:
    def __init__(
        self,
        saved_objects: Mapping[str, Any],
        frames: list[types.FrameType],
        epoch_iterator: Any,
        trial: Trial,
        framework: FrameworkState | None = None,
    ) -> None:
        """`frames` are the user's, from the one that iterates over `epoch_iterator` out to the task's function."""
        self._saved_objects, self._frames, self._trial, self._framework = saved_objects, frames, trial, framework
        self._task_package = get_package_name(frames[-1].f_globals.get("__name__", "")) if frames else None
        self._uses_introspection = any(_INTROSPECTION_NAMES & set(frame.f_code.co_names) for frame in frames)
        self._iterator_wrappers = sorted(set(_find_wrappers(epoch_iterator))) if epoch_iterator else []
        self._initial_names = set(get_variables(frames))
        self._initial_digests, self._initial_digester = self._compute_digests()
        self._attributes: dict[tuple[int, str], tuple[str, Namespace, object]] = {}
        for frame in frames:
            self.watch_function(frame, with_globals=False)

    def watch_function(self, frame: types.FrameType, *, with_globals: bool = True) -> None:
        """Add the module and class attributes that the function names, as they are before it first runs."""
        for owner_name, namespace, name in find_named_attributes(frame, with_globals=with_globals):
            if (key := (id(namespace), name)) not in self._attributes:
                digest = _compute_attribute_digest(self._initial_digester, namespace, name)
                self._attributes[key] = f"{owner_name}.{name}", namespace, digest

    def find_unsaved_state(self) -> list[str]:
        """Return the names of the objects that have changed and are not in the checkpoint."""
        digests, digester = self._compute_digests()
        changed_names = [name for name, digest in digests.items() if digest != self._initial_digests.get(name)]
        for (_, name), (label, namespace, digest) in list(self._attributes.items()):
            if digest != _compute_attribute_digest(digester, namespace, name):
                changed_names.append(label)
        return self._iterator_wrappers + list(dict.fromkeys(name.lstrip("^") for name in changed_names))

    def find_loop_variables(self) -> set[str]:
        """Return the names that the user's frames may assign, and that were unset at the start of the loop."""
        names: set[str] = set()
        for frame in self._frames:
            names.update(frame.f_code.co_varnames, frame.f_code.co_cellvars)
            names.update(op.argval for op in dis.get_instructions(frame.f_code) if op.opname == "STORE_GLOBAL")
        return names - self._initial_names

    def _is_user_module(self, module_name: str) -> bool:
        return not is_library(module_name) or get_package_name(module_name) == self._task_package

    def _compute_digests(self) -> tuple[dict[str, object], Digester]:
        variables = get_variables(self._frames).items()
        roots = {name: value for name, value in variables if name in self._initial_names or self._uses_introspection}
        roots |= {"trial.params": self._trial.params, "trial.data": self._trial.data}
        roots["torch's settings"] = get_global_settings()
        roots["the working directory"] = str(Path.cwd())
        placeholders: dict[int, Any] = dict.fromkeys(map(id, get_global_generator_objects()), "generator")
        if self._framework:
            roots |= self._framework.get_other_objects()
            placeholders |= dict.fromkeys(map(id, self._framework.internal_objects), "internal")
        for name, obj in iter_nested_objects(self._saved_objects):
            placeholders[id(obj)] = name
            if isinstance(obj, nn.Module):
                placeholders |= {id(layer): name for layer in obj.modules()}
                for key, tensor in obj.state_dict(keep_vars=True).items():
                    if torch.is_tensor(tensor):
                        placeholders[id(tensor)] = name, key, _describe_tensor(tensor)
                roots[f"^{name}"] = [obj]  # covers its layers, and their attributes other than tensors
            elif has_state_dict(obj):
                roots |= {f"{name}.{key}": value for key, value in _find_unsaved_attributes(obj).items()}
        digester = Digester(placeholders, self._is_user_module)
        return {name: digester(value) for name, value in roots.items()}, digester


def _find_wrappers(iterator: Any) -> Iterator[str]:
    """Name the iterators around `iterator`, such as `enumerate`, whose state is in no variable."""
    for referrer in gc.get_referrers(iterator):
        if inspect.isgenerator(referrer):
            if referrer.gi_code is not _find_wrappers.__code__:
                yield from _find_wrappers(referrer)
        elif isinstance(referrer, Iterator) and type(referrer).__module__ in ("builtins", "itertools"):
            yield f"{type(referrer).__name__}()"
        elif type(referrer) is tuple:  # zip and map keep their inputs in a tuple
            yield from (f"{cls.__name__}()" for cls in map(type, gc.get_referrers(referrer)) if cls in (zip, map))


def _describe_tensor(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    return None if nn.parameter.is_lazy(tensor) else (*tensor.shape, str(tensor.dtype), str(tensor.device))


def _compute_attribute_digest(digester: Digester, namespace: Namespace, name: str) -> object:
    state = get_attribute_state(namespace, name)
    return None if state is None else digester(state)


def _find_unsaved_attributes(obj: Any) -> dict[str, Any]:
    """Return the attributes that `obj.state_dict()` contains neither by name nor by identity."""
    attributes = dict(getattr(obj, "__dict__", {}))
    state = obj.state_dict()
    for key, value in state.items() if isinstance(state, Mapping) else [("", state)]:
        matching_names = [name for name in attributes if name.strip("_") == str(key).strip("_")]
        for name in matching_names or [name for name in attributes if attributes[name] is value][:1]:
            del attributes[name]
    if isinstance(obj, torch.optim.Optimizer):
        attributes["param_groups"] = [group["params"] for group in obj.param_groups]
    attributes.pop("_opt_called", None)  # set by torch's schedulers
    is_torch_class = type(obj).__module__.startswith("torch.")
    return {name: value for name, value in attributes.items() if not (is_torch_class and name.startswith("_"))}
