"""The training settings that the built-in loop reads, and their default search ranges."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args, get_origin

from sweeps.errors import InputError, suggest_name
from sweeps.space.parameters import Choice, Float, is_number

MAX_WARMUP_FRACTION = 0.1
MIN_WARMUP_STEPS = 20
RAMP_END_FRACTION = 0.7  # of the epochs; `first_crop` and `first_share` have grown to 1 by then
FIRST_SKIPPING_EPOCH = 3

RECIPE_SPACE: dict[str, Any] = {
    "optimizer": Choice(["adamw", "sgd"], default="adamw"),
    "lr": [
        Float(3e-4, 3e-2, log=True, when={"optimizer": "adamw"}, default=3e-3),
        Float(3e-3, 0.3, log=True, when={"optimizer": "sgd"}, default=0.03),
    ],
    "momentum": Float(0.5, 0.95, when={"optimizer": "sgd"}, default=0.9),
    "weight_decay": [
        Float(1e-3, 0.3, log=True, when={"optimizer": "adamw"}, default=0.05),
        Float(1e-5, 3e-3, log=True, when={"optimizer": "sgd"}, default=5e-4),
    ],
    "schedule": Choice(["anneal", "step", "constant"], default="anneal"),
    "batch_size": Choice([64, 128, 256], default=128),
    "label_smoothing": Float(0.0, 0.2, default=0.05),
    "augment": "none",
    "clip": 0.0,
    "average": True,
}
OPTIONAL_SETTINGS = ("first_share", "skip_easy", "balance")  # added to any model's space when the user sets them


@dataclass(frozen=True, kw_only=True)
class Recipe:
    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: float = 3e-3
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: Literal["anneal", "step", "constant"] = "anneal"
    batch_size: int = 128
    label_smoothing: float = 0.0
    augment: Literal["none", "shift", "flip", "flip+shift"] = "none"
    clip: float = 0.0  # maximum gradient norm of each tensor; 0 disables clipping
    average: bool = True  # score and save a moving average of the weights
    first_crop: float = 1.0  # fraction of the image side in epoch 1, for networks that take any size
    first_share: float = 1.0  # fraction of the training set in epoch 1
    skip_easy: float = 0.0  # fraction of the training set that later epochs skip, among the lowest losses
    balance: bool = False  # optimize balanced accuracy
    rest_rate: float = 1 / 6  # with Muon, the fraction of `lr` that AdamW uses for weights other than filters

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Self:
        return cls(**{name: params[name] for name in SETTING_NAMES if name in params})

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, choices = getattr(self, setting.name), get_args(setting.type)
            if get_origin(setting.type) is Literal and value not in choices:
                raise InputError(f"{setting.name} cannot be {value!r}. {suggest_name(str(value), choices)}")
            if setting.type is float and not (is_number(value) and value >= 0):
                raise InputError(f"{setting.name} must be a non-negative number, but is {value!r}.")
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise InputError(f"batch_size must be a positive integer, but is {self.batch_size!r}.")
        for name in ("momentum", "label_smoothing", "skip_easy"):
            if getattr(self, name) >= 1:
                raise InputError(f"{name} must be below 1, but is {getattr(self, name)}.")
        if not 0 < self.first_share <= 1:
            raise InputError(f"first_share must be above 0 and at most 1, but is {self.first_share}.")

    @property
    def uses_flips(self) -> bool:
        return "flip" in self.augment

    @property
    def uses_shifts(self) -> bool:
        return "shift" in self.augment

    def compute_crop_size(self, length: int, epoch: int, epoch_count: int) -> int:
        """Small crops reduce the cost of the early epochs, which every trial runs."""
        fraction = _interpolate_fraction(self.first_crop, epoch, epoch_count)
        return length if fraction >= 1 or length < 24 else min(length, max(8, 4 * round(length * fraction / 4)))

    def should_flip_validation(self, epoch: int, epoch_count: int) -> bool:
        """False in the shortened early epochs, where the second pass would take about as long as training."""
        return self.uses_flips and _interpolate_fraction(self.first_share, epoch, epoch_count) == 1

    def get_skipped_fraction(self, epoch: int) -> float:
        return self.skip_easy if epoch >= FIRST_SKIPPING_EPOCH else 0.0

    def count_steps(self, example_count: int, epoch: int, epoch_count: int) -> int:
        """A final batch of one example is dropped, because batch norm cannot train on it."""
        full_batch_count, remainder = divmod(example_count, self.batch_size)
        fraction = _interpolate_fraction(self.first_share, epoch, epoch_count)
        return math.ceil((full_batch_count + (remainder > 1)) * min(fraction, 1 - self.get_skipped_fraction(epoch)))

    def compute_lr_factor(self, step: int, step_count: int, first_epoch_steps: int) -> float:
        """Return the multiplier of `lr` at the zero-based `step` of the trial's `step_count` steps."""
        if self.schedule == "step":
            return 0.1 ** ((step >= step_count * 0.5) + (step >= step_count * 0.75))
        if self.schedule == "anneal":
            # The warm-up ends before the first rung, where it would penalize the trial.
            warmup_steps = min(MAX_WARMUP_FRACTION * step_count, max(MIN_WARMUP_STEPS, first_epoch_steps / 2))
            return min(1.0, (step + 1) / warmup_steps, (step_count - step) / (step_count - warmup_steps))
        return 1.0


def _interpolate_fraction(initial: float, epoch: int, epoch_count: int) -> float:
    """Grow linearly from `initial` at epoch 1 to 1 at RAMP_END_FRACTION of the epochs."""
    progress = (epoch - 1) / (RAMP_END_FRACTION * epoch_count)
    return initial + (1 - initial) * progress if progress < 1 and epoch < epoch_count else 1.0


SETTING_NAMES = tuple(setting.name for setting in fields(Recipe))
