"""Detection of a classifier that performs at chance level, and diagnosis of the likely cause."""

import math
from collections.abc import Mapping

import numpy as np

from sweeps.classification.batch_loader import sample_inputs
from sweeps.classification.data import Data

MIN_STANDARD_ERRORS = 2  # a smaller margin over the chance level is not significant
MIN_CLASS_SIZE = 30


def describe_chance_performance(test_scores: Mapping[str, float], data: Data, *, is_balanced: bool) -> str | None:
    """Return a note if both accuracies are at chance level. With `is_balanced`, only balanced accuracy is tested."""
    assert data.test
    counts = np.unique(data.test.drop_duplicates().labels, return_counts=True)[1]
    if len(counts) < 2:
        return None
    majority_rate = int(np.bincount(data.test.labels).max()) / len(data.test)
    uniform_rate = 1 / len(counts)
    # A model that rarely predicts a minority class has few opportunities to be right about one by chance.
    rate = min(uniform_rate, (1 - test_scores["accuracy"]) + (1 - majority_rate))
    baselines = {"balanced_accuracy": (uniform_rate, rate * (1 - rate) * np.mean(1 / counts) / len(counts))}
    if not is_balanced:
        baselines["accuracy"] = majority_rate, majority_rate * (1 - majority_rate) / counts.sum()
    for metric, (chance, variance) in baselines.items():
        # On a tiny test set even a near-perfect score is not significant, so the threshold is capped.
        if test_scores[metric] > min(chance + MIN_STANDARD_ERRORS * math.sqrt(variance), 1 - (1 - chance) / 4):
            return None
    metric = "balanced_accuracy" if is_balanced else "accuracy"
    chance = baselines[metric][0]
    qualifier = ", and the difference is not significant" if test_scores[metric] > chance else ""
    return (
        f"The best trial does no better than predicting the majority class: its test {metric.replace('_', ' ')} is "
        f"{test_scores[metric]:.2f}, the chance level is {chance:.2f}{qualifier}. "
        f"The likely cause: {_describe_likely_cause(data, is_balanced)}"
    )


def _describe_likely_cause(data: Data, is_balanced: bool) -> str:
    sample = sample_inputs(data, 512)
    if data.info.is_image and float(sample.std(dim=0).max()) < 0.01:
        return "the images are almost blank or identical. Inspect them in the report."
    if not data.info.is_image and sample.is_floating_point():
        max_rms = float(sample.double().square().mean(dim=0).sqrt().max())
        if not 0.01 < max_rms < 30:
            return f"unscaled inputs, as large as {max_rms:.3g}. Standardize each feature to mean 0 and variance 1."
    if not is_balanced and (imbalance := data.describe_imbalance()):
        return f"imbalanced classes, with {imbalance}. Optimize balanced accuracy with --set balance=true."
    min_count = np.unique(data.train.drop_duplicates().labels, return_counts=True)[1].min()
    if min_count < MIN_CLASS_SIZE:
        return f"too little data, with only {min_count} distinct training examples of the smallest class. Add more."
    return "the inputs do not predict the labels, or training is too short. Check the labels, or increase --epochs."
