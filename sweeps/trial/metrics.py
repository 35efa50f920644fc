"""Validates the values that a trial reports."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from sweeps.errors import TrialUsageError, suggest_name


def convert_metric(name: str, value: Any) -> float:
    if name == "epoch":
        raise TrialUsageError("trial.report cannot take 'epoch', which the sweep records itself. Remove it.")
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise TrialUsageError(f"trial.report takes single numbers, but '{name}' is a {type(value).__name__}.") from None


def replace_non_finite(metrics: Mapping[str, float | None]) -> dict[str, float | None]:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}


def make_missing_metric_error(event: str, metric: str, reported_names: Collection[str]) -> TrialUsageError:
    hint = f" It reported {', '.join(reported_names)}. {suggest_name(metric, reported_names)}" if reported_names else ""
    return TrialUsageError(
        f"{event} without the sweep's metric '{metric}'.{hint} Call trial.report({metric}=...), inside "
        "the loop if it uses trial.epochs, or change the metric's name."
    )
