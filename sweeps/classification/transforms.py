"""An ImageFolder's transform as JSON data, so that `sweep predict` can preprocess images without the user's code."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

TransformStep = dict[str, Any]
# The deterministic transforms that are supported, with their constructor arguments.
TRANSFORM_ARGUMENTS = {
    "Resize": ("size", "interpolation", "max_size", "antialias"),
    "CenterCrop": ("size",),
    "Grayscale": ("num_output_channels",),
    "Normalize": ("mean", "std"),
    "Pad": ("padding", "fill", "padding_mode"),
    "ToTensor": (),
    "PILToTensor": (),
    "ToImage": (),
    "ToDtype": ("dtype", "scale"),
    "ConvertImageDtype": ("dtype",),
}
AUGMENTATIONS = ("Random", "ColorJitter", "GaussianBlur", "AutoAugment", "RandAugment", "TrivialAugment", "AugMix")


def _to_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    value = getattr(value, "value", value)  # InterpolationMode is an enum
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, int | float | str | None) else str(value)


def _to_steps(transform: Any) -> list[TransformStep] | None:
    name, module = type(transform).__name__, type(transform).__module__
    if not module.startswith("torchvision."):
        return None
    step = {"name": name, "v2": ".v2." in module}
    if name == "Compose":
        children = list(map(_to_steps, transform.transforms))
        return None if None in children else [child for steps in children for child in steps or []]
    if name in TRANSFORM_ARGUMENTS:
        return [step | {"arguments": {key: _to_json(getattr(transform, key)) for key in TRANSFORM_ARGUMENTS[name]}}]
    if name in ("RandomResizedCrop", "RandomCrop"):  # replaced by their deterministic counterparts
        resize = step | {"name": "Resize", "arguments": {"size": max(transform.size)}}
        crop = step | {"name": "CenterCrop", "arguments": {"size": list(transform.size)}}
        return [resize, crop] if name == "RandomResizedCrop" else [crop]
    return [] if name.startswith(AUGMENTATIONS) else None


def serialize_transform(dataset: Any) -> list[TransformStep] | None:
    """Return the steps of an ImageFolder or its Subset, or None for another dataset or an unsupported transform."""
    while type(dataset).__name__ == "Subset":
        dataset = dataset.dataset
    if type(dataset).__name__ != "ImageFolder" or getattr(dataset.loader, "__name__", "") != "default_loader":
        return None
    return _to_steps(dataset.transform) if dataset.transform else []


def read_transformed_image(path: str, steps: list[TransformStep]) -> NDArray[Any]:
    import torchvision  # slow to import
    from torchvision.transforms import v2

    image = torchvision.datasets.folder.pil_loader(path)
    for step in steps:
        if step["name"] not in TRANSFORM_ARGUMENTS:
            raise ValueError(f"model.json names an unknown transform, {step['name']}")
        arguments = dict(step["arguments"])
        if "interpolation" in arguments:
            arguments["interpolation"] = v2.InterpolationMode(arguments["interpolation"])
        if "dtype" in arguments:
            arguments["dtype"] = getattr(torch, arguments["dtype"].removeprefix("torch."))
        image = getattr(v2 if step["v2"] else torchvision.transforms, step["name"])(**arguments)(image)
    return np.asarray(image)
