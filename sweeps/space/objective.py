"""The objective, which orders epochs and trials."""

import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

from sweeps.errors import InputError

Goal = Literal["minimize", "maximize"]
# How a curve is reduced to a score. Only a program's `define_metric` or suffix can select "worst" or "first".
Reduction = Literal["best", "last", "mean", "worst", "first"]
USER_SUMMARIES: tuple[Reduction, ...] = ("best", "last", "mean")
TIE_BREAKER = "val_loss"
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def get_goal_sign(goal: str) -> int:
    """Return the factor that turns a metric with this goal into one to minimize."""
    return 1 if goal == "minimize" else -1


def parse_goals(metrics: Any) -> list[tuple[str, Goal]]:
    """Return the name and the goal of each entry of `metrics`, the setting of a task or a sweep file."""
    example = "[{name: accuracy, goal: maximize}, {name: size_mb, goal: minimize}]"
    if not isinstance(metrics, list | tuple) or not metrics or not all(isinstance(each, Mapping) for each in metrics):
        raise InputError(f"expected a list such as {example}, but found {metrics!r:.60}.")
    goals: dict[str, Any] = {}
    for entry in metrics:
        name, goal = entry.get("name"), str(entry.get("goal")).lower().replace("ise", "ize")
        if entry.keys() != {"name", "goal"} or not (name and isinstance(name, str)) or goal not in get_args(Goal):
            raise InputError(f"each entry takes only a name and a goal, as in {example}, but found {entry!r:.100}.")
        if name in goals:
            raise InputError(f"'{name}' is listed twice. Remove one entry.")
        goals[name] = goal
    return list(goals.items())


class Score(NamedTuple):
    """A sort key; lower is better."""

    violation: float  # summed over the requirements; 0 if all are met
    value: float
    tie_breaker: float


@dataclass(frozen=True)
class Requirement:
    """A constraint on a reported metric, such as `size_mb<5`."""

    name: str
    comparison: str
    bound: float

    @classmethod
    def from_string(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([^<>=]*[^<>=\s])\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*", text)
        if not match:
            raise InputError(
                f"--require takes a name, one of < <= > >= and a number, but got '{text}'. "
                "Put it in quotes, as in --require 'size_mb<5'."
            )
        return cls(match[1], match[2], float(match[3]))

    def compute_violation(self, value: float | None) -> float:
        """Return 0 if `value` meets the bound, or else its relative distance from it. None stands for non-finite."""
        if value is None:
            return math.inf
        if COMPARISONS[self.comparison](value, self.bound):
            return 0.0
        return math.nextafter(abs(value - self.bound) / (abs(self.bound) or 1), math.inf)

    def __str__(self) -> str:
        return f"{self.name}{self.comparison}{self.bound:.15g}"


@dataclass(frozen=True)
class Objective:
    """The metric to optimize, its direction, the constraints on the best trial, and how a curve is scored."""

    metric: str  # empty for a program's sweep that only runs its trials, and ranks none
    goal: Goal
    requirements: tuple[Requirement, ...] = ()
    summary: Reduction | None = None  # None: the best mean of `window` consecutive values
    step: str | None = None  # the name of the reported value that measures progress
    window: int = 1
    # Further objectives, each with its goal. Their values are those of the epoch that `metric` selects.
    other_goals: tuple[tuple[str, Goal], ...] = ()

    @property
    def goals(self) -> dict[str, Goal]:
        return {self.metric: self.goal, **dict(self.other_goals)}

    @property
    def sign(self) -> int:
        return get_goal_sign(self.goal)

    def compute_epoch_key(self, metrics: Mapping[str, Any], epoch: int) -> Score:
        """Return a key that is lowest for the epoch that represents its trial, and whose weights are kept."""
        violation = sum(
            rule.compute_violation(metrics[rule.name]) for rule in self.requirements if rule.name in metrics
        )
        loss = metrics.get(TIE_BREAKER)
        value = self.sign * metrics[self.metric]
        value = {"worst": -value, "first": epoch, "last": -epoch, "mean": -epoch}.get(self.summary or "", value)
        return Score(violation, value, math.inf if loss is None else loss)

    def find_diverged_metric(self, metrics: Mapping[str, float], *, has_score: bool) -> str | None:
        """Return the name of a non-finite loss or metric. A network of NaNs still has a finite accuracy.

        The objective's metric may be undefined until the trial `has_score`, as a correlation is before training.
        """
        names = (name for name in metrics if (has_score if name == self.metric else "loss" in name.lower()))
        return next((name for name in names if not math.isfinite(metrics[name])), None)
