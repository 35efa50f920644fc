"""Classification metrics and their confidence intervals, and a model's size and latency."""

import math
import statistics
import time

import numpy as np
import torch
from torch import Tensor

from sweeps.classification.predictor import Predictor
from sweeps.storage.paired_comparison import NORMAL_95, ExampleOutcomes, pack_outcomes

TIMING_COUNT = 5


def _count_per_class(logits: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of correct predictions and of examples, for each class that occurs."""
    is_correct = (logits.argmax(1) == labels).cpu().numpy()
    totals, correct = (np.bincount(labels.cpu().numpy(), weights) for weights in (None, is_correct))
    return correct[totals > 0], totals[totals > 0]


def compute_scores(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the accuracy, the balanced accuracy (mean recall of the classes that occur) and the loss."""
    correct, totals = _count_per_class(logits, labels)
    return {
        "accuracy": int(correct.sum()) / len(labels),
        "balanced_accuracy": float(np.mean(correct / totals)),
        "loss": float(torch.nn.functional.cross_entropy(logits, labels)),
    }


def compute_outcomes(logits: Tensor, labels: Tensor) -> dict[str, ExampleOutcomes]:
    """Return the per-example correctness for each accuracy metric, for paired comparisons of trials."""
    is_correct = (logits.argmax(1) == labels)[labels.argsort(stable=True)].cpu().numpy()
    bits = np.packbits(is_correct, bitorder="little").tobytes()
    return {
        "val_accuracy": pack_outcomes(bits, [len(labels)]),
        "val_balanced_accuracy": pack_outcomes(bits, labels.unique(return_counts=True)[1].tolist()),
    }


def compute_confidence_intervals(logits: Tensor, labels: Tensor) -> dict[str, list[float]]:
    """Return 95% Agresti-Coull intervals. For balanced accuracy, the pseudo-count is divided among the classes."""
    correct, totals = _count_per_class(logits, labels)
    return {
        "accuracy": _compute_interval(correct.sum(keepdims=True), totals.sum(keepdims=True)),
        "balanced_accuracy": _compute_interval(correct, totals),
    }


def _compute_interval(correct: np.ndarray, totals: np.ndarray) -> list[float]:
    pseudo_count = NORMAL_95**2 / len(totals)
    rates = (correct + pseudo_count / 2) / (totals + pseudo_count)
    margin = NORMAL_95 * math.sqrt((rates * (1 - rates) / (totals + pseudo_count)).sum()) / len(totals)
    score, center = float((correct / totals).mean()), float(rates.mean())
    return [min(score, max(0.0, center - margin)), max(score, min(1.0, center + margin))]


@torch.no_grad()
def measure_size_and_latency(predictor: Predictor, single_input: Tensor) -> dict[str, float]:
    """Return the size of the weights in MB, and the median time to classify `single_input` in ms."""
    durations = []
    for _ in range(1 + TIMING_COUNT):  # the first call is a warm-up
        start_time = time.perf_counter()
        predictor.eval()(single_input).cpu()
        durations.append(time.perf_counter() - start_time)
    tensors = (value for value in predictor.network.state_dict().values() if isinstance(value, Tensor))
    size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return {"size_mb": size_bytes / 1e6, "predict_ms": round(1000 * statistics.median(durations[1:]), 3)}
