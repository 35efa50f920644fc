"""Observes a trial's forward calls, to find the weights that a report scores and the model's inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from sweeps.trial.model_input import InputRecorder
from sweeps.trial.model_snapshot import serialize_module
from sweeps.trial.recorded_call import RecordedCall, record_inputs, sample_outputs
from sweeps.trial.scored_model import ScoredModel
from sweeps.trial.weights import combine_models, unwrap_model

KEEP_HINT = "Name the one that is scored with trial.keep(model), and report while it has the scored weights"


def find_modules(variables: Mapping[str, Any]) -> Iterator[nn.Module]:
    """Yield the modules among `variables`, and among their attributes, where weight averagers keep a copy."""
    for obj in variables.values():
        if issubclass(type(obj), nn.Module):
            yield obj
        elif not issubclass(type(obj), type) and isinstance(attributes := getattr(obj, "__dict__", None), dict):
            yield from (value for value in attributes.values() if issubclass(type(value), nn.Module))


def _get_shapes(module: nn.Module) -> list[Any]:
    return [None if nn.parameter.is_lazy(weight) else weight.shape for weight in module.parameters()]


def _get_weights_id(module: nn.Module) -> int:
    """The id is equal for a wrapper and its network, and changes when `functional_call` swaps the weights."""
    return id(next(module.parameters(), module))


def _sample_weights(weights: Mapping[str, Any]) -> torch.Tensor:
    samples = [
        tensor.detach()[(0,) * (tensor.ndim - 1)][:8]
        for tensor in weights.values()
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
        if tensor.is_floating_point() and tensor.ndim and tensor.numel()
    ]
    return torch.cat([sample.to(samples[0]) for sample in samples]) if samples else torch.zeros(1)


class _Forward(NamedTuple):
    """A module's first call since the last optimizer step or report. A training call has no weights and no sample."""

    module: nn.Module
    weights: dict[str, Any] | None = None
    sample: torch.Tensor | None = None


class ModelObserver:
    """A forward pre-hook. It tracks weights in the first epoch, and later only if there are several sets of them."""

    def __init__(
        self, models: Mapping[str, nn.Module], read_variables: Callable[[], Mapping[str, Any]], *, observes_calls: bool
    ) -> None:
        """`models` are those that the task has named. `read_variables` returns the loop's current variables."""
        self._models, self._read_variables = dict(models), read_variables
        variables = read_variables()
        self._variable_names = {
            key: next((name for name in variables if variables[name] is model), None) for key, model in models.items()
        }
        self._hooks: list[Any] = []
        self._forwards: dict[int, _Forward] = {}  # by `_get_weights_id`
        self._has_several_weight_sets = False
        self._is_tracking = self._is_serializable = True
        self._calls: dict[nn.Module, RecordedCall | None] = {}  # each module's first evaluation since it last trained
        self._last_scored: tuple[nn.Module | None, RecordedCall | None] = None, None
        self._input_recorder = InputRecorder()
        self._input_description: dict[str, Any] | None = None
        self.ambiguity: str | None = None  # why the last result of `find_scored_weights` may be wrong
        self.is_overridden = False  # an integration captures the weights itself, so `ambiguity` does not apply
        shapes = next(map(_get_shapes, models.values()), [])
        has_one_architecture = bool(shapes) and all(_get_shapes(model) == shapes for model in models.values())
        self._observes_calls = observes_calls and has_one_architecture
        self._install_hooks(variables)

    def _find_replicas(self, variables: Mapping[str, Any]) -> list[nn.Module]:
        """Return the named models, and the modules among `variables` that have the same parameter shapes."""
        if not self._observes_calls:
            return []
        shapes = next(map(_get_shapes, self._models.values()))
        return [model for model in (*self._models.values(), *find_modules(variables)) if _get_shapes(model) == shapes]

    def _install_hooks(self, variables: Mapping[str, Any]) -> None:
        self.remove_hooks()
        self._is_tracking = True
        if not (replicas := self._find_replicas(variables)):
            return
        self._has_several_weight_sets |= len(set(map(_get_weights_id, replicas))) > 1
        modules = list(replicas)
        for replica in replicas:  # a wrapper's network may be called directly
            if self._has_several_weight_sets:
                modules += [child for child in replica.children() if _get_shapes(child) == _get_shapes(replica)]
            if isinstance(replica, nn.parallel.DistributedDataParallel):
                modules.append(replica.module)
        modules_by_id = {id(module): module for module in modules if not isinstance(module, torch.jit.ScriptModule)}
        self._hooks = [module.register_forward_pre_hook(self, with_kwargs=True) for module in modules_by_id.values()]
        self._hooks.append(register_optimizer_step_post_hook(self._on_optimizer_step))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def __call__(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: Mapping[str, Any] | None = None
    ) -> None:
        if torch.compiler.is_compiling() or not self._hooks:  # any side effect would break the graph
            return
        is_training = torch.is_grad_enabled() and module.training
        if is_training:
            self._calls.clear()
        elif unwrap_model(module) not in self._calls and not torch._C._are_functorch_transforms_active():
            self._record_call(module, arguments, keywords or {})
        if not self._is_tracking:
            return
        weights_id = _get_weights_id(module)
        if is_training:
            previous = self._forwards.get(weights_id)
            self._forwards = {weights_id: previous if previous and previous.weights is None else _Forward(module)}
        elif weights_id not in self._forwards:  # otherwise this is a wrapper's network, or a later batch
            with contextlib.suppress(RuntimeError):  # raised under vmap
                weights = unwrap_model(module).state_dict()
                self._forwards[weights_id] = _Forward(module, weights, _sample_weights(weights))
        self._input_recorder.record_call(arguments, keywords or {}, is_training)

    def _record_call(self, module: nn.Module, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        def record_outputs(call: RecordedCall, _module: nn.Module, _arguments: object, outputs: Any) -> None:
            handle.remove()
            if outputs is not None:  # None if forward raised
                call["outputs"] = sample_outputs(outputs, call["row_count"])
                self._calls[unwrap_model(module)] = call

        self._calls[unwrap_model(module)] = None
        if InputRecorder().record_call(arguments, keywords, is_training=False):
            hook = functools.partial(record_outputs, record_inputs(module, arguments, keywords))
            handle = module.register_forward_hook(hook, always_call=True)

    def _on_optimizer_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._forwards, self._calls = {}, {}

    def __deepcopy__(self, _: object) -> "ModelObserver":
        """Share this observer with copies of the model."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as a no-op hook that needs only the standard library."""
        return getattr, (contextlib.nullcontext(), "__exit__")

    def find_scored_weights(self) -> Mapping[str, Any] | None:
        """Return the weights that the current report scores. Fall back to the named models', and set `ambiguity`."""
        forwards, self._forwards = list(self._forwards.values()), {}
        variables = self._read_variables()
        for key, name in self._variable_names.items():  # the loop may have replaced a model
            if name and isinstance(variables.get(name), nn.Module):
                self._models[key] = variables[name]
        named_model = combine_models(self._models, None)
        module = unwrap_model(forwards[0].module) if len(forwards) == 1 else named_model
        self._last_scored = module, self._calls.get(module)  # type: ignore[arg-type]
        self._calls = {}
        if not self._has_several_weight_sets and len(set(map(_get_weights_id, self._find_replicas(variables)))) > 1:
            self._install_hooks(variables)  # the loop has made a copy
        self.ambiguity = None
        if len(forwards) == 1:
            module, weights, sample = forwards[0]
            if weights is None or sample is None:
                return unwrap_model(module).state_dict()
            if torch.allclose(sample, _sample_weights(weights), rtol=0, atol=0, equal_nan=True):
                if named_model is not None:
                    named_sample = _sample_weights(named_model.state_dict()).to(sample)
                    self._has_several_weight_sets |= not torch.equal(sample, named_sample)
                return weights
            self.ambiguity = f"the weights changed between their evaluation and the report. {KEEP_HINT}"
        elif forwards:
            self.ambiguity = f"{len(forwards)} sets of weights were evaluated before one report. {KEEP_HINT}"
        elif self._has_several_weight_sets:
            self.ambiguity = f"no model was seen to be evaluated between the last step and the report. {KEEP_HINT}"
        self._has_several_weight_sets |= bool(self.ambiguity)
        return None if named_model is None else named_model.state_dict()

    def capture_model(self, module: nn.Module | None = None) -> ScoredModel:
        """Serialize `module`, or by default the module whose weights `find_scored_weights` last returned."""
        module, call = self._last_scored if module is None else (module, self._calls.get(module))
        snapshot = None
        if module is not None and self._is_serializable:
            snapshot = serialize_module(module, hook=self)
            self._is_serializable = snapshot is not None  # a failure would recur, and can be slow
        return ScoredModel(snapshot, call)

    def end_epoch(self) -> dict[str, Any] | None:
        """Return the description of the model's input, if it has changed."""
        self._is_tracking = self._has_several_weight_sets
        previous_description, self._input_description = self._input_description, self._input_recorder.describe_input()
        return self._input_description if self._input_description != previous_description else None
