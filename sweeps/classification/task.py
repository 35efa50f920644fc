"""`sweeps.classifier`: a task that trains the user's network with the built-in loop."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import safetensors.torch
import torch
from torch import nn

from sweeps.classification import format_v1
from sweeps.classification.batch_loader import clear_device_cache, sample_inputs
from sweeps.classification.data import Data
from sweeps.classification.evaluation import ClassifierExporter
from sweeps.classification.initial_weights import add_initial_weights, read_weights
from sweeps.classification.loop import train_classifier
from sweeps.classification.model import Model
from sweeps.classification.predictor import Scaling
from sweeps.classification.recipe import SETTING_NAMES, Recipe
from sweeps.config.options import Options
from sweeps.errors import InputError, suggest_name
from sweeps.space.objective import Goal, Objective
from sweeps.space.parameters import Choice, Parameter
from sweeps.space.space import Params, Space
from sweeps.tasks.task import Adaptation, ByDevice, Profile, Task

GOALS: dict[str, Goal] = {
    "val_accuracy": "maximize",
    "val_balanced_accuracy": "maximize",
    "val_loss": "minimize",
    "train_accuracy": "maximize",
    "train_loss": "minimize",
}
BALANCED_METRIC = "val_balanced_accuracy"
PRETRAINED_IMAGE_SIZES = {"cpu": 128, "gpu": 224}

ModelProvider = Callable[[str], Mapping[str, Model]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Classifier(Task):
    unit = "epoch"

    models: Mapping[str, Model]
    more_models: ModelProvider | None = None
    selected_model_name: str | None = None

    def get_model(self, name: str) -> Model:
        return _find_model(self.models, self.more_models, name)

    def list_model_names(self) -> list[str]:
        return list(self.models)

    def select_model(self, name: str | None) -> Self:
        if name is None or name in self.models:
            return replace(self, selected_model_name=name)
        return replace(self, models={name: self.get_model(name)})

    def get_goal(self, metric: str) -> Goal:
        if metric not in GOALS:
            raise InputError(f"This task does not report '{metric}'. {suggest_name(metric, GOALS)}")
        return GOALS[metric]

    def check_metric_name(self, name: str) -> None:
        if name not in (metric_names := [*GOALS, "size_mb", "predict_ms"]):
            raise InputError(f"This task does not report '{name}'. {suggest_name(name, metric_names)}")

    def accepts_any_space(self) -> bool:
        return False

    def add_optional_parameters(self, names: Collection[str]) -> Self:
        return replace(self, models={key: model.add_optional_parameters(names) for key, model in self.models.items()})

    def build_space(self, profile: Profile) -> Space:
        shared = {}
        if any("first_share" in model.space for model in self.models.values()):
            # Trials are comparable at a rung only if all models have trained on the same fraction of the data.
            primary_model = self.models[self.selected_model_name or next(iter(self.models))]
            shared["first_share"] = primary_model.space.get("first_share", Recipe.first_share)
        spaces = {
            name: replace(model, space={**model.space, **shared}).build_space(profile)
            for name, model in self.models.items()
        }
        # A baseline is trained in full, which is wasteful unless some parameter has a default.
        default_model = next(iter(spaces)) if any(space.has_baseline for space in spaces.values()) else None
        merged: dict[str, list[Parameter]] = {"model": [Choice(list(spaces), default=default_model)]}
        for model_name, space in spaces.items():
            for name, variants in space.variants.items():
                merged.setdefault(name, []).extend(
                    replace(variant, when={"model": model_name, **variant.conditions}) for variant in variants
                )
        return Space(merged)

    def list_spaces(self, profile: Profile) -> Iterator[tuple[str, Space | None]]:
        yield from ((f"--model {name}", model.build_space(profile)) for name, model in self.models.items())
        if self.more_models:
            yield "--model also takes torchvision's classifiers, such as resnet18, and timm's, as timm/NAME.", None

    def prepare_options(self, options: Options, profile: Profile) -> Options:
        if max(options.ranks or 1, options.gpus_per_trial or 1) > 1:
            raise InputError("The built-in loop trains on one device. Remove --ranks and --gpus-per-trial.")
        if options.init and options.pretrained:
            raise InputError("--init and --pretrained both set the initial weights. Remove one of them.")
        if options.pretrained and not (options.model and self.get_model(options.model).pretrained):
            raise InputError("--pretrained needs a model of torchvision or timm, such as --model resnet18.")
        if options.init:
            read_weights(options.init)  # rejects an invalid file before the data is loaded
        if options.pretrained and self.accepts_data_argument("image_size") and not options.image_size:
            return replace(options, image_size=PRETRAINED_IMAGE_SIZES[profile])
        return options

    def load_data(self, **arguments: Any) -> Data:
        data = super().load_data(**arguments)
        return format_v1.convert_data(data if isinstance(data, Data) else Data.of(data))

    def adapt_to_data(self, data: Data, space: Space, options: Options, chosen_metric: str | None) -> Adaptation:
        """Optimize balanced accuracy for imbalanced classes, unless the user has chosen a metric or set `balance`."""
        objective, notes = self.objective, list(data.notes)
        imbalance = data.describe_imbalance()
        should_balance = chosen_metric == BALANCED_METRIC if chosen_metric else bool(imbalance)
        if should_balance and "balance" not in space.variants:
            space = Space({**space.variants, "balance": True})
        if not chosen_metric and space.get_baseline().get("balance"):
            objective = replace(objective, metric=BALANCED_METRIC, goal="maximize")
            if imbalance:
                notes.append(
                    f"The classes are imbalanced, with {imbalance}, so trials are trained for and ranked by balanced "
                    "accuracy. For plain accuracy, add --set balance=false."
                )
        adaptation = Adaptation(space=space, objective=objective, notes=notes)
        return add_initial_weights(adaptation, self.get_model, options, data.info)

    def attach_initial_weights(self, data: Data, initial_weights: bytes | None, unseen_holdout: bool) -> Data:
        data = data.split_val_from_test() if unseen_holdout else data
        return replace(data, initial_weights=safetensors.torch.load(initial_weights)) if initial_weights else data

    def merge_validation_data(self, data: Data, final_epoch: int) -> Data:
        return replace(data, train=data.train.merge_with(data.val), final_epoch=final_epoch)

    def get_trial_data(self, data: Data) -> Data:
        return replace(data, test=None, load_format_v1=None)  # that function also references the test split

    def check_params(self, params: Params, data: Data) -> None:
        if Recipe.from_params(params).augment != "none" and len(data.info.shape) != 3:
            raise InputError(f"augment={params['augment']} needs images, but an input has shape {data.info.shape}.")
        with torch.no_grad():
            output = self.get_model(params["model"]).build_predictor(params, data.info).eval()(sample_inputs(data, 2))
        if output.ndim != 2 or output.shape[1] != len(data.info.classes):
            raise InputError(
                f"The network's output for one input has shape {tuple(output.shape[1:])}, but the data has "
                f"{len(data.info.classes)} classes. Return one logit per class."
            )

    def clear_caches(self) -> None:
        clear_device_cache()

    def create_exporter(self) -> ClassifierExporter:
        return ClassifierExporter(self.get_model)


def _find_model(models: Mapping[str, Model], more_models: ModelProvider | None, name: str) -> Model:
    available = models if name in models or not more_models else {**models, **more_models(name)}
    if name not in available:
        raise InputError(f"There is no model '{name}' in this task. {suggest_name(name, available)}")
    return available[name]


def classifier(
    network: Callable[..., nn.Module] | Mapping[str, Model],
    *,
    data: Any,
    space: Mapping[str, Any] | None = None,
    baseline: Mapping[str, Any] | None = None,
    scaling: Scaling = "standard",
    epochs: int | ByDevice = 12,
    min_epochs: int = 1,
    eta: int | ByDevice = 3,
    description: str = "",
    more_models: ModelProvider | None = None,
) -> Classifier:
    """Create a task that trains a network with the built-in loop.

    Args:
        network: A class or function that builds the network (see `Model.build`), or several `Model`s by name.
        data: A `sweeps.Data`, a pair (inputs, labels), a Dataset, or a function that returns one of these.
        space: Ranges of the network's arguments and of training settings. They override those of every `Model`.
        baseline: Parameter values of a known good configuration, which is trained first and in full.
        scaling: The normalization of images (see `Model.scaling`), if `network` is a class or function.
        epochs: The number of epochs of a complete trial.
        min_epochs: The epoch of the first rung.
        eta: The reduction factor: about 1 / `eta` of the trials at a rung are promoted.
        description: The text that `sweep tasks` prints.
        more_models: Called with a `--model` name that is not in `network`. Returns further `Model`s by name.
    """
    if not isinstance(network, Mapping):
        network = {getattr(network, "__name__", "network").lower(): Model(network, scaling=scaling)}
    models = {
        name: replace(model, space={**model.space, **(space or {})}, baseline={**model.baseline, **(baseline or {})})
        for name, model in network.items()
    }
    for name, model in models.items():
        try:
            inspect.signature(model.build).bind_partial(**dict.fromkeys(model.architecture_params))
        except TypeError as error:
            raise InputError(
                f"The space of '{name}' does not fit its network, which {error}. "
                f"The training settings are: {', '.join(SETTING_NAMES)}."
            ) from None
    return Classifier(
        name=next(iter(models)),
        function=partial(train_classifier, partial(_find_model, models, more_models)),
        declared_space={},
        objective=Objective("val_accuracy", "maximize"),
        epochs=epochs,
        min_epochs=min_epochs,
        eta=eta,
        data=data,
        description=description,
        model_argument="model",
        reuse_process=True,
        models=models,
        more_models=more_models,
    )
