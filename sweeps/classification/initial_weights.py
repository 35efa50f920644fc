"""The weights of --init and --pretrained: reading them, and finding the architecture that they fit."""

import contextlib
import inspect
import json
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sweeps.classification.data import DataInfo
from sweeps.classification.model import Model
from sweeps.config.options import Options
from sweeps.errors import InputError
from sweeps.space.space import Params, Space
from sweeps.tasks.task import Adaptation
from sweeps.trial.weights import COMPILED_ATTRIBUTE, Weights


def add_initial_weights(
    adaptation: Adaptation, get_model: Callable[[str], Model], options: Options, info: DataInfo
) -> Adaptation:
    """Return `adaptation` with the weights that `options` name, if any, and with a space that fits them."""
    if options.pretrained:
        params = adaptation.space.get_baseline()
        weights = _load_pretrained_weights(get_model(params["model"]), params, info)
        adaptation = replace(adaptation, initial_weights_name="pretrained")
    elif options.init:
        weights, exported_params = read_weights(options.init)
        space, head_keys = _pin_architecture(adaptation.space, get_model, info, weights, exported_params, options.set)
        adaptation = replace(adaptation, space=space, initial_weights_name=options.init.name)
        if head_keys:
            finding = f"The --init weights have {len(weights[head_keys[0]])} classes"
            if options.epochs == 0:
                raise InputError(f"{finding}, and the data {len(info.classes)}. Remove --epochs 0 to train them.")
            adaptation = replace(adaptation, notes=[*adaptation.notes, f"{finding}, so their last layer is replaced."])
            weights = {key: tensor for key, tensor in weights.items() if key not in head_keys}
        elif options.epochs != 0:  # weights for the same classes may have been trained on the validation split
            adaptation = replace(adaptation, unseen_holdout=True)
    else:
        return adaptation
    serialized = safetensors.torch.save({key: tensor.clone().contiguous() for key, tensor in weights.items()})
    return replace(adaptation, initial_weights=serialized)


def _load_pretrained_weights(model: Model, params: Params, info: DataInfo) -> Weights:
    """Omit the layers whose shape depends on the number of classes."""
    assert model.pretrained
    shapes = {key: tensor.shape for key, tensor in model.build_predictor(params, info).network.state_dict().items()}
    return {key: tensor for key, tensor in model.pretrained().items() if shapes.get(key) == tensor.shape}


def read_weights(path: Path) -> tuple[Weights, Params]:
    """Return the weights in a file or sweep directory and, for a labsweep export, the parameters of their network."""
    file = next((x for x in (path / "best/model.safetensors", path / "model.safetensors") if x.is_file()), path)
    if not file.is_file():
        raise InputError(f"--init {path} does not exist. Pass a .pth or .safetensors file, or a sweep directory.")
    try:
        if file.suffix == ".safetensors":
            content: Any = safetensors.torch.load_file(file)
        else:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except OSError:
        raise
    except Exception:  # unpickling corrupt bytes can raise any exception
        content = None
    for key in ("state_dict", "model_state_dict", "model"):  # the usual keys in a training script's checkpoint
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    items = content.items() if isinstance(content, Mapping) else ()
    if not items or not all(isinstance(key, str) and torch.is_tensor(value) for key, value in items):
        raise InputError(
            f"{file} is corrupt, or is not plain weights. A pickled model is never loaded, because that executes code. "
            "Save the weights with torch.save(model.state_dict(), path)."
        )
    weights = {key.removeprefix("module.").removeprefix(f"{COMPILED_ATTRIBUTE}."): value for key, value in items}
    return weights, _read_exported_params(file.with_suffix(".json"))


def _read_exported_params(metadata_path: Path) -> Params:
    """Return {} unless the file is model metadata; it may be the user's own JSON, such as a list of class names."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(metadata_path.read_bytes()):
            case {"data_fingerprint": _, "params": dict(params)}:
                return params
    return {}


def _find_replaceable_head(weights: Weights, expected: Weights, info: DataInfo) -> list[str]:
    """Return the keys of the last layer if it differs only in the number of classes."""
    layer = next(reversed(expected), "").rpartition(".")[0]
    keys = [key for key in expected if key.rpartition(".")[0] == layer and key in weights and expected[key].ndim]
    for key in keys:
        actual, target = weights[key].shape, expected[key].shape
        if actual == target or actual[1:] != target[1:] or target[0] not in (1, len(info.classes)):
            return []
    return keys


def _list_mismatches(weights: Weights, expected: Weights, ignored_keys: list[str]) -> list[str]:
    def format_shape(tensors: Weights, key: str) -> str:
        return str(list(tensors[key].shape)) if key in tensors else "no such layer"

    return [
        f"{key}: the file has {format_shape(weights, key)}, the network {format_shape(expected, key)}"
        for key in sorted(expected | weights, key=lambda key: not (key in expected and key in weights))
        if format_shape(weights, key) != format_shape(expected, key) and key not in ignored_keys
    ]


def _pin_architecture(
    space: Space,
    get_model: Callable[[str], Model],
    info: DataInfo,
    weights: Weights,
    exported_params: Params,
    user_pinned_names: Container[str],
) -> tuple[Space, list[str]]:
    """Return `space` pinned to the model and sizes that `weights` fit, and the keys of a head to replace."""
    failures = []
    for model_name in space.variants["model"][0].get_values() or ():
        model, pinned = get_model(model_name), space.pin_values({"model": model_name})
        names = [name for name in model.architecture_params if name != "dropout" and name in pinned.variants]
        if exported_params.get("model") == model_name:  # the export's sizes apply even outside the search ranges
            arguments = inspect.signature(model.build).parameters.values()
            sizes = {arg.name: arg.default for arg in arguments if arg.default is not arg.empty} | exported_params
            for name in names:  # one at a time, since pinning one parameter can deactivate another
                if name in sizes and name in pinned.variants and name not in user_pinned_names:
                    pinned = pinned.pin_values({name: sizes[name]})
        params = pinned.get_baseline()
        expected = model.build_predictor(params, info).network.state_dict()
        head_keys = _find_replaceable_head(weights, expected, info)
        if not (mismatches := _list_mismatches(weights, expected, head_keys)):
            return pinned.pin_values({name: params[name] for name in names if name in params}), head_keys
        failures.append((len(mismatches), model_name, mismatches[0]))
    mismatch_count, model_name, first_mismatch = min(failures)
    raise InputError(
        f"The --init weights do not fit {model_name} in {mismatch_count} tensors. The first is {first_mismatch}. "
        "Specify their network with --model, and its sizes with --set."
    )
