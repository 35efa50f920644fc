"""The exporter of a classifier: it rebuilds a trained model from its weights, describes its input and tests it."""

import math
from collections.abc import Callable
from typing import Any

import torch

from sweeps.classification.batch_loader import BatchLoader, compute_logits, sample_inputs
from sweeps.classification.chance_baseline import describe_chance_performance
from sweeps.classification.data import Data, DataInfo
from sweeps.classification.evaluation_details import collect_details
from sweeps.classification.metrics import compute_confidence_intervals, compute_scores
from sweeps.classification.model import Model
from sweeps.classification.predictor import Predictor, get_normalization
from sweeps.classification.recipe import Recipe
from sweeps.classification.splits import Split
from sweeps.space.space import Params
from sweeps.system.seeding import use_fixed_seeds
from sweeps.tasks.exporter import Exporter, TestResults
from sweeps.trial.weights import Weights


def predict_split(predictor: Predictor, split: Split, info: DataInfo) -> torch.Tensor:
    """Return the logits for all of `split`, computed on the CPU."""
    return compute_logits(predictor, BatchLoader(split, info, torch.device("cpu")))


class ClassifierExporter(Exporter):
    def __init__(self, get_model: Callable[[str], Model]) -> None:
        self._get_model = get_model

    def _restore_predictor(self, params: Params, info: DataInfo, weights: Weights) -> Predictor:
        model = self._get_model(params["model"])
        with use_fixed_seeds():
            predictor = model.build_predictor(params, info)
        predictor.network.load_state_dict(weights)
        return predictor.eval()

    def build_model(
        self, params: Params, data: Data, weights: Weights, batch_size: int, restored: Any = None
    ) -> tuple[Predictor, torch.Tensor]:
        predictor = self._restore_predictor(params, data.info, weights)
        if restored is not None:
            predictor.network = restored
        return predictor, sample_inputs(data, batch_size).contiguous()

    def load_model(self, metadata: dict[str, Any], weights: Weights) -> Predictor:
        input_spec = metadata["input"]
        info = DataInfo(
            shape=tuple(input_spec["shape"]),
            dtype=input_spec["dtype"],
            classes=metadata["classes"],
            is_image=input_spec["image"],
            mean=input_spec.get("mean", []),
            std=input_spec.get("std", []),
        )
        return self._restore_predictor(metadata["params"], info, weights)

    def describe_input(self, params: Params, data: Data) -> dict[str, Any]:
        info = data.info
        input_spec = {"shape": list(info.shape), "dtype": info.dtype, "image": info.is_image}
        if info.is_image:
            mean, std = get_normalization(info, self._get_model(params["model"]).scaling)
            input_spec |= {
                "layout": "NCHW",
                "range": [0, 1],
                "pixel_range": data.pixel_range,
                "resize": "bilinear with antialiasing, whole image, no crop",
                # model.pt2 and ONNX files apply the next three themselves. They are for users of the bare weights.
                "mean": mean,
                "std": std,
                "test_time_flips": Recipe.from_params(params).uses_flips,
            }
        if data.transform_steps is not None:
            input_spec["transform"] = data.transform_steps
        return {"classes": info.classes, "input": input_spec}

    def evaluate_model(self, module: Predictor, params: Params, data: Data) -> TestResults:
        assert data.test
        logits, labels = predict_split(module, data.test, data.info), torch.tensor(data.test.labels)
        scores = {name: value for name, value in compute_scores(logits, labels).items() if math.isfinite(value)}
        note = describe_chance_performance(scores, data, is_balanced=Recipe.from_params(params).balance)
        details = collect_details(module, data, logits)
        return TestResults(scores, [note] if note else [], details, compute_confidence_intervals(logits, labels))

    def score_initial_weights(self, params: Params, data: Data) -> tuple[dict[str, float], dict[str, float]]:
        assert data.initial_weights and data.test
        predictor = self._restore_predictor(params, data.info, data.initial_weights)
        predictor.uses_flips = False  # the weights may have been trained without flips
        val_scores, test_scores = (
            compute_scores(predict_split(predictor, split, data.info), torch.tensor(split.labels))
            for split in (data.val, data.test)
        )
        return val_scores, test_scores
