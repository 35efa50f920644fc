"""The next steps after a sweep: wider ranges to search, and commands to run."""

import importlib.util
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeps.config.options import format_flag
from sweeps.config.yaml_io import dump_yaml
from sweeps.reporting.formatting import format_value, pluralize_count
from sweeps.reporting.summary import Summary
from sweeps.space.objective import get_goal_sign
from sweeps.space.parameters import Choice, Parameter, Range
from sweeps.space.space import Space
from sweeps.space.values import is_number
from sweeps.storage.codec import decode_space
from sweeps.storage.events import SweepFinished
from sweeps.storage.sweep_directory import SweepDirectory, format_command, format_path
from sweeps.system.files import write_atomically

WIDER_FILE_NAME = "wider.yaml"
EDGE_FRACTION = 0.1  # a value within this fraction of a range from a bound is at the edge
MIN_IMPORTANCE = 0.05
MIN_TREND_Z_SCORE = 2


@dataclass(frozen=True)
class Recommendation:
    text: str
    command: str | None = None


def _find_edge(parameter: Parameter | None, value: Any) -> int:
    """Return -1 if `value` is at the lower edge of `parameter`, 1 if it is at the upper edge, and otherwise 0."""
    match parameter:
        case Range(low=low, high=high, log=log, prior=None) if low < high and is_number(value):
            scale = math.log if log else float
            position = (scale(max(value, low)) - scale(low)) / (scale(high) - scale(low))
            return (position >= 1 - EDGE_FRACTION) - (position <= EDGE_FRACTION)
        case Choice(values=choices, is_numeric=True) if len(choices) > 2:
            return (value == max(choices)) - (value == min(choices))
    return 0


def _find_important_edges(summary: Summary, space: Space, importances: dict[str, float]) -> dict[str, Parameter]:
    """Return the active variant of each important parameter whose best value is at the edge of its range."""
    params = summary.best.params if summary.best else {}
    names = [name for name in params if importances.get(name, 0) >= MIN_IMPORTANCE]
    variants = {name: space.get_active_variant(name, params) for name in names}
    return {name: variant for name, variant in variants.items() if variant and _find_edge(variant, params[name])}


def _is_explained_by_divergence(summary: Summary, space: Space, name: str, variant: Parameter) -> bool:
    """Return whether trials diverged, and the first-rung scores of the others do not improve toward the best value.

    Importance counts a diverged trial as the worst, so a parameter can be important and have no effect on the score.
    """
    assert summary.best
    trials = [trial for trial in summary.trials if space.get_active_variant(name, trial.params) is variant]
    if not any(trial.state == "diverged" for trial in trials):
        return False
    values, scores = [], []
    for trial in trials:
        row = next((row for row in trial.history if row["epoch"] >= summary.common_rung), None)
        if row and trial.state != "diverged" and is_number(trial.params.get(name)):
            values.append(trial.params[name])
            scores.append(row[summary.metric])
    if len(set(values)) < 2 or len(set(scores)) < 2:
        return True
    sign = -get_goal_sign(summary.goal) * _find_edge(variant, summary.best.params[name])
    correlation = statistics.correlation(values, scores, method="ranked")
    return sign * correlation * math.sqrt(len(values) - 1) < MIN_TREND_Z_SCORE


def recommend_wider_ranges(summary: Summary, space: Space, importances: dict[str, float]) -> dict[str, Parameter]:
    """Return a wider range for each important parameter whose best value is at the edge of its range."""
    ranges = {}
    for name, variant in _find_important_edges(summary, space, importances).items():
        assert summary.best
        widened = _widen_parameter(variant, summary.best.params[name])
        if widened and not _is_explained_by_divergence(summary, space, name, variant):
            ranges[name] = widened
    return ranges


def _widen_parameter(parameter: Parameter, best_value: Any) -> Parameter | None:
    edge = _find_edge(parameter, best_value)
    match parameter:
        case Range(low=low, high=high, log=log) if edge:
            scale, unscale = (math.log, math.exp) if log else (float, float)
            span = scale(high) - scale(low)
            if edge > 0:
                candidate = unscale(scale(max(high, best_value)) + span / 2)
                high = _clamp_bound(high, candidate, parameter.is_integer, may_be_fraction=not log)
            elif not parameter.step:
                low = _clamp_bound(low, unscale(scale(low) - span / 2), parameter.is_integer, may_be_fraction=not log)
            return replace(parameter, low=low, high=high) if (low, high) != (parameter.low, parameter.high) else None
        case Choice(values=choices, probabilities=None) if edge:
            values = sorted(choices)
            bound, neighbor = (values[-1], values[-2]) if edge > 0 else values[:2]
            candidate = bound * bound / neighbor if values[0] > 0 else 2 * bound - neighbor
            may_be_fraction = values[-1] < 10 * values[1]
            new_value = _clamp_bound(bound, candidate, isinstance(bound, int), may_be_fraction=may_be_fraction)
            return replace(parameter, values=sorted([*values, new_value])) if new_value != bound else None
    return None


def _clamp_bound(bound: float, candidate: float, is_integer: bool, *, may_be_fraction: bool) -> Any:
    """Round `candidate`, and keep it from crossing 0, or 1 for a fraction such as dropout or momentum."""
    if bound >= 0 and candidate <= 0:
        candidate = bound / 2
    if is_integer:
        return math.ceil(candidate)
    if may_be_fraction and bound <= 1 <= candidate:
        candidate = (bound + 1) / 2
    return bound if candidate == bound else float(f"{candidate:.3g}")


def _to_sweep_file_entry(parameter: Parameter) -> dict[str, Any]:
    conditions = {"when": parameter.conditions} if parameter.when else {}
    if isinstance(parameter, Choice):
        return {"values": list(parameter.values), **conditions}
    assert isinstance(parameter, Range)
    bounds = {"min": parameter.low, "max": parameter.high}
    distribution = "log_uniform_values" if parameter.log else "uniform"
    if parameter.step or (parameter.is_integer and parameter.log):
        return {"distribution": f"q_{distribution}", **bounds, "q": parameter.step or 1, **conditions}
    return {"distribution": "int_uniform" if parameter.is_integer else distribution, **bounds, **conditions}


def write_wider_file(sweep_directory: Path, ranges: dict[str, Parameter]) -> None:
    """Write `ranges`, if there are any, as a file for `sweep resume --space`."""
    if ranges:
        document = {"parameters": {name: _to_sweep_file_entry(parameter) for name, parameter in ranges.items()}}
        write_atomically(sweep_directory / WIDER_FILE_NAME, dump_yaml(document).encode())


def _make_step(sweep: SweepDirectory, text: str, command: str, **options: Any) -> Recommendation:
    """An option that is True is a flag. A task from a notebook has no file, so only Python can pass it again."""
    options = {name: format_path(value) if isinstance(value, Path) else value for name, value in options.items()}
    if not (sweep.config.entry_point or sweep.config.task_file):
        if command in ("resume", "confirm", "retrain"):
            keywords = "".join(f", {name}={value!r}" for name, value in options.items())
            return Recommendation(text, f"sweeps.{command}({format_path(sweep.path)!r}, task=task{keywords})")
        command = "show" if command == "debug" else command
    words = [word for name, value in options.items() for word in (format_flag(name), value) if word is not True]
    return Recommendation(text, format_command(command, sweep.path, *words))


def recommend_next_steps(
    sweep: SweepDirectory, summary: Summary, importances: dict[str, float] | None
) -> list[Recommendation]:
    """Return the commands that fit the sweep's state. `importances` is None if there are too few trials."""
    if sweep.config.is_confirmation:
        return [Recommendation("Show the confirmation's result", format_command("show", sweep.path.parent))]
    steps = []

    def add_step(text: str, command: str, **options: Any) -> None:
        steps.append(_make_step(sweep, text, command, **options))

    trial_count = summary.config_count
    if failed_trials := [trial.number for trial in summary.trials if trial.state == "failed"]:
        add_step(f"Debug failed trial {failed_trials[0]}", "debug", trial=failed_trials[0])
        if summary.state != "running":
            add_step(f"Retry {pluralize_count(len(failed_trials), 'failed trial')}", "resume", retry_failed=True)
    if summary.state == "running":
        add_step("Follow the sweep", "show", follow=True)
        add_step("Stop the sweep", "stop")
        return steps
    if summary.state == "finished" and not summary.metric:
        return steps
    if summary.state != "finished" or not summary.best:
        is_budget_exhausted = summary.state == "failed" and trial_count == sweep.run_config.trials
        if not failed_trials or len(failed_trials) < trial_count:
            add_step("Resume the sweep", "resume", **{"trials": _extend_budget(summary)} if is_budget_exhausted else {})
        return steps
    if summary.queued:
        add_step(f"Train {pluralize_count(summary.queued, 'queued configuration')}", "resume")
    best_number = summary.best.trial
    can_train = not sweep.study.trials[best_number].is_retired
    if can_train and len(sweep.study.get_repeat_losses(sweep.get_trial(best_number))) < summary.repeat_count:
        add_step("Finish training the best trial", "resume", trials=trial_count)
    is_confirmed = summary.repeat_count > 1 or any(each["trial"] == best_number for each in summary.confirmed)
    if can_train and len(summary.ranking) > 1 and not is_confirmed:
        add_step("Confirm the best trial with new seeds", "confirm")
    add_step("Export its parameters", "export", format="yaml")
    if (sweep.best_directory / "model.safetensors").exists():
        has_onnx = (sweep.best_directory / "model.pt2").exists() and importlib.util.find_spec("onnxscript")
        add_step("Export its model", "export", format="onnx" if has_onnx else "pth")
    if can_train:
        add_step("Retrain it", "retrain")
    if trial_count > 1:
        steps += _recommend_search(sweep, summary, importances)
    return steps


def _extend_budget(summary: Summary) -> int:
    return summary.config_count + max(10, summary.config_count // 2)


def _recommend_search(
    sweep: SweepDirectory, summary: Summary, importances: dict[str, float] | None
) -> Iterator[Recommendation]:
    assert summary.best
    space, params, trial_budget = decode_space(sweep.config.space), summary.best.params, _extend_budget(summary)
    edges = _find_important_edges(summary, space, importances or {})
    ranges = recommend_wider_ranges(summary, space, importances or {})
    for name in (name for name in edges if name not in ranges):
        advice = "If the task accepts values beyond that bound, widen the range"
        if _is_explained_by_divergence(summary, space, name, edges[name]):
            advice = "It is not widened, since the trials that did not diverge show no trend toward that edge"
        yield Recommendation(f"{name} = {params[name]:.4g} is at the edge of its range ({edges[name]}). {advice}")
    if ranges:
        changes = (f"{name} = {format_value(params[name])}: try {wider}" for name, wider in ranges.items())
        text = f"The best trial is at the edge of an important range ({'; '.join(changes)})"
        if (path := sweep.path / WIDER_FILE_NAME).exists():
            yield _make_step(sweep, f"{text}. Search the wider ranges", "resume", space=path, trials=trial_budget)
        else:
            yield _make_step(sweep, f"{text}. Write the wider ranges to {WIDER_FILE_NAME}", "report")
    elif importances is None and isinstance(sweep.end_event, SweepFinished) and not sweep.end_event.has_importance:
        yield _make_step(sweep, "Assess the ranges", "report")
    else:
        verdict = "There are too few trials to assess the ranges" if importances is None else "No range needs widening"
        if summary.reason != "space":
            text = "Run more trials" if edges else f"{verdict}. Run more trials"
            yield _make_step(sweep, text, "resume", trials=trial_budget)
        elif not edges:
            yield Recommendation(verdict)
