"""timm's networks, as `timm/NAME`. The package is optional and slow to import, so it is imported on first use."""

import contextlib
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from labsweep.models.torchvision_zoo import SPACE
from sweeps import InputError, Model
from sweeps.errors import make_missing_extra_error, suggest_name

PREFIX = "timm/"


def _import_timm() -> Any:
    try:
        import timm
    except ImportError:
        raise make_missing_extra_error("timm", f"--model {PREFIX}NAME") from None
    return timm


def _build_network(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    if shape[0] != 3:
        raise InputError(f"{PREFIX}{name} needs RGB images, but the data has {shape[0]} channel.")
    config = _import_timm().models.get_pretrained_cfg(name)
    if config.fixed_input_size and tuple(shape) != tuple(config.input_size):
        raise InputError(f"{PREFIX}{name} has a fixed input size. Add --image-size {config.input_size[-1]}.")
    return _import_timm().create_model(name, num_classes=classes)


def _load_weights(name: str) -> Mapping[str, torch.Tensor]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            network = _import_timm().create_model(name, pretrained=True)
    except Exception as error:  # huggingface_hub raises its own exception types
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot get the weights of {PREFIX}{name} ({reason}). Check the name and the connection."
        ) from None
    return network.state_dict()


def create_timm_model(model_name: str) -> Model:
    timm, name = _import_timm(), model_name.removeprefix(PREFIX)
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise InputError(f"timm has no model '{name}'. {suggest_name(architecture, timm.list_models())}")
    if "." in name and name not in (tagged_names := timm.list_pretrained(f"{architecture}.*")):
        raise InputError(f"timm has no weights '{name}'. {suggest_name(name, tagged_names)}")
    config = timm.models.get_pretrained_cfg(name)
    build, pretrained = partial(_build_network, name), partial(_load_weights, name)
    return Model(build, SPACE, scaling=(config.mean, config.std), pretrained=pretrained)
