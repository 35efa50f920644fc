"""A network class together with its search space."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

import torch
from torch import nn

from sweeps.classification.data import DataInfo
from sweeps.classification.predictor import NamedScaling, Predictor, Scaling
from sweeps.classification.recipe import OPTIONAL_SETTINGS, RECIPE_SPACE, SETTING_NAMES, Recipe
from sweeps.errors import InputError, suggest_name
from sweeps.space.space import Params, Space
from sweeps.tasks.task import Profile, resolve_by_device, select_accepted_arguments


@dataclass(frozen=True)
class Model:
    """A network and its search space, for `sweeps.classifier`.

    Args:
        build: A class or function that returns the network. It is called with the parameters of `space` by name, and
            with `shape` (of one input) and `classes` (their number) if it has those arguments. If the network has a
            method `adapt(inputs)`, that is called with a sample of normalized inputs before training.
        space: The search space. An entry named like a training setting, such as `lr`, replaces its default range.
        baseline: Parameter values of a known good configuration.
        scaling: The normalization of images: "standard" (by the training data's statistics), "symmetric" (to
            [-1, 1]), "unit" (to [0, 1]), "imagenet", or the per-channel (mean, std).
        pretrained: A function that returns the state dict for `--pretrained`.
        on_request: Wider ranges, each of which applies if the user sets that parameter or lists it in a sweep file.
    """

    build: Callable[..., nn.Module]
    space: Mapping[str, Any] = field(default_factory=dict)
    baseline: Mapping[str, Any] = field(default_factory=dict)
    scaling: Scaling = "standard"
    pretrained: Callable[[], Mapping[str, torch.Tensor]] | None = None
    on_request: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.build, nn.Module) or not callable(self.build):
            raise InputError("Each trial builds its own network. Pass the class, or a function that returns one.")
        if isinstance(self.scaling, str) and self.scaling not in (names := get_args(NamedScaling)):
            raise InputError(f"scaling cannot be {self.scaling!r}. {suggest_name(self.scaling, names)}")

    @property
    def architecture_params(self) -> list[str]:
        return [name for name in self.space if name not in SETTING_NAMES]

    def add_optional_parameters(self, names: Container[str]) -> Self:
        """Return a copy whose space has those of `names` that are optional settings or in `on_request`."""
        defaults = {name: getattr(Recipe, name) for name in OPTIONAL_SETTINGS if name not in self.space}
        enabled = {name: entry for name, entry in {**defaults, **self.on_request}.items() if name in names}
        return replace(self, space={**self.space, **enabled})

    def build_space(self, profile: Profile) -> Space:
        """Return the space of both the network's parameters and the training settings."""
        overrides = {name: resolve_by_device(profile, entry) for name, entry in self.space.items()}
        return Space(RECIPE_SPACE | overrides).replace_defaults(self.baseline).drop_unreachable()

    def build_predictor(self, params: Params, info: DataInfo) -> Predictor:
        arguments = select_accepted_arguments(self.build, {"shape": info.shape, "classes": len(info.classes)})
        network = self.build(**arguments, **{name: params[name] for name in self.architecture_params if name in params})
        return Predictor(network, info, self.scaling, uses_flips=Recipe.from_params(params).uses_flips)
