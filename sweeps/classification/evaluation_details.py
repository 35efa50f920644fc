"""The content of evaluation.json, from which the report draws its test-set charts without the data or torch."""

import base64
import io
from collections import Counter
from typing import Any

import numpy as np
import torch
from PIL import Image

from sweeps.classification.data import Data
from sweeps.classification.predictor import Predictor
from sweeps.classification.splits import IntArray, Split

IMAGE_COUNT = 40
POINT_COUNT = 1000
BOUNDARY_GRID_SIZE = 80


def collect_details(predictor: Predictor, data: Data, logits: torch.Tensor) -> dict[str, Any]:
    """Return the confusion matrix, with sample images or, for 2-D points, the decision regions."""
    assert data.test
    predictions = logits.argmax(1).numpy()
    counts = Counter(zip(data.test.labels.tolist(), predictions.tolist(), strict=True))
    details: dict[str, Any] = {
        "classes": data.info.classes,
        "confusion": [[label, prediction, count] for (label, prediction), count in sorted(counts.items())],
    }
    order = np.random.RandomState(0).permutation(len(data.test))
    if data.info.is_image:
        details["images"] = _sample_images(data.test, predictions, order)
    elif data.info.shape == (2,) and data.info.dtype == "float32":
        details["boundary"] = _compute_decision_regions(predictor, data.test.select_rows(order[:POINT_COUNT]))
    return details


def _sample_images(test: Split, predictions: IntArray, order: IntArray) -> list[dict[str, Any]]:
    """Oversample the errors, of which a uniform sample for an accurate model would have none."""
    is_error = predictions[order] != test.labels[order]
    errors = order[is_error][: max(IMAGE_COUNT // 4, int(is_error[:IMAGE_COUNT].sum()))]
    indices = np.concatenate([order[~is_error][: IMAGE_COUNT - len(errors)], errors])
    return [
        {"png": _encode_thumbnail(pixels), "true": int(test.labels[index]), "predicted": int(predictions[index])}
        for index, pixels in zip(indices, test.select_rows(indices).read_inputs(), strict=True)
    ]


def _encode_thumbnail(pixels: Any) -> str:
    image = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
    image.thumbnail((96, 96))
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


@torch.no_grad()
def _compute_decision_regions(predictor: Predictor, sample: Split) -> dict[str, Any]:
    points = sample.read_inputs()
    margins = 0.08 * np.ptp(points, axis=0) + 1e-6
    bounds = zip(points.min(0) - margins, points.max(0) + margins, strict=True)
    xs, ys = (torch.linspace(float(low), float(high), BOUNDARY_GRID_SIZE) for low, high in bounds)
    regions = predictor(torch.cartesian_prod(xs, ys)).argmax(1).view(len(xs), len(ys)).T
    arrays = {"x": xs, "y": ys, "regions": regions, "points": points, "labels": sample.labels}
    return {key: array.tolist() for key, array in arrays.items()}
