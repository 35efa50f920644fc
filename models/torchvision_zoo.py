"""torchvision's classifiers by name. The package is slow to import, so it is imported on first use."""

import contextlib
import socket
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import nn

from labsweep.models.spaces import AUGMENT
from sweeps import Choice, Float, InputError, Model

SPACE = {
    "lr": [
        Float(3e-5, 3e-3, log=True, when={"optimizer": "adamw"}, default=5e-4),
        Float(1e-3, 0.1, log=True, when={"optimizer": "sgd"}, default=0.01),
    ],
    "batch_size": Choice([16, 32, 64], default=32),
    "augment": AUGMENT,
}


def _build_network(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    import torchvision

    if shape[0] != 3:
        raise InputError(f"{name} needs RGB images, but the data has {shape[0]} channel.")
    options: dict[str, object] = {}
    if name.startswith(("googlenet", "inception")):  # their auxiliary heads would make the output a tuple
        options = {"aux_logits": False, "init_weights": True, "transform_input": True}
    return torchvision.models.get_model(name, num_classes=classes, **options)


def _load_weights(name: str) -> Mapping[str, torch.Tensor]:
    import torchvision

    weights = torchvision.models.get_model_weights(name)["DEFAULT"]
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)  # torch.hub sets no timeout
    try:
        with contextlib.redirect_stdout(sys.stderr):
            # get_model renames the keys of some older weight files.
            return torchvision.models.get_model(name, weights=weights).state_dict()
    except OSError as error:
        directory = Path(torch.hub.get_dir()) / "checkpoints"
        raise InputError(f"Cannot download {name}'s weights ({error}). Save {weights.url} in {directory}.") from None
    finally:
        socket.setdefaulttimeout(previous_timeout)


def list_torchvision_models() -> dict[str, Model]:
    import torchvision

    return {
        name: Model(partial(_build_network, name), SPACE, scaling="imagenet", pretrained=partial(_load_weights, name))
        for name in torchvision.models.list_models(torchvision.models)
    }
