"""`sweep predict`: classes and probabilities for image files."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sweeps.classification.batch_loader import to_float_images
from sweeps.classification.datasets import to_stored_layout
from sweeps.classification.images import DECODE_ERRORS, describe_decode_error, iter_image_paths, read_image
from sweeps.classification.transforms import read_transformed_image
from sweeps.config.options import expand_path
from sweeps.errors import InputError
from sweeps.executors.resources import count_usable_cores
from sweeps.export.loading import LoadedModel

BATCH_SIZE = 128


def list_images(arguments: Sequence[str]) -> list[str]:
    """Expand file and directory names to the paths of their images."""
    image_paths: list[str] = []
    for argument in arguments:
        path = expand_path(argument) if argument.startswith("~") else Path(argument)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not (matches := list(iter_image_paths(path)) if path.is_dir() else [str(path)]):
            raise InputError(f"There are no images in {path}.")
        image_paths += matches
    return image_paths


def _read_input(path: str, input_spec: dict[str, Any]) -> Any:
    """Return the image in the layout of the training data, or else a string that describes the error."""
    try:
        if input_spec.get("transform") is None:
            return read_image(path, tuple(input_spec["shape"]), input_spec.get("pixel_range"))
        image = to_stored_layout(read_transformed_image(path, input_spec["transform"]))
    except DECODE_ERRORS as error:
        return describe_decode_error(error)
    shape = [image.shape[2], *image.shape[:2]] if input_spec["image"] else list(image.shape)
    if shape != input_spec["shape"]:
        return f"its shape after the transform is {shape}, but the model expects {input_spec['shape']}"
    return image


@torch.no_grad()
def predict_images(model: LoadedModel, paths: list[str]) -> Iterator[dict[str, Any]]:
    """Yield one row per path. The row of an unreadable file has "error" instead of "class"."""
    input_spec = model.card["input"] or {}
    if input_spec.get("transform") is None and not (input_spec.get("image") and input_spec["shape"][0] in (1, 3)):
        raise InputError(
            "This model was not trained on image files, or it used a transform that is not part of torchvision. "
            "Call it from Python: sweeps.load(path)(inputs)."
        )
    to_float = to_float_images if input_spec["image"] else torch.Tensor.float
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        for batch in itertools.batched(paths, BATCH_SIZE):
            images = list(pool.map(lambda path: _read_input(path, input_spec), batch))
            readable = [image for image in images if not isinstance(image, str)]
            rows = iter(model(to_float(torch.from_numpy(np.stack(readable)))).softmax(1).tolist() if readable else [])
            for path, image in zip(batch, images, strict=True):
                if isinstance(image, str):
                    yield {"file": path, "error": image}
                    continue
                probabilities = dict(zip(model.classes, next(rows), strict=True))
                name = max(probabilities, key=probabilities.__getitem__)
                yield {"file": path, "class": name, "probability": probabilities[name], "probabilities": probabilities}
