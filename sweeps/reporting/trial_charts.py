"""The report's figures that compare trials: scatter plots and parallel coordinates."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sweeps.reporting import charts
from sweeps.reporting.charts import FULL_HEIGHT, GROUP_COLORS, Figure, escape_label, make_figure, make_trace
from sweeps.reporting.formatting import format_score, format_value
from sweeps.reporting.summary import Summary, TrialSummary
from sweeps.space.parameters import Choice, Range, merge_variants
from sweeps.space.space import Space
from sweeps.space.values import is_number

MAX_PARALLEL_LINES = 300
MAX_PARALLEL_AXES = 16
INACTIVE_HEIGHT = -0.1  # on a parallel axis, for a parameter that is not active in a trial
SYMBOLS = {"best": "star", "baseline": "diamond", "failed": "x", "diverged": "triangle-up", "infeasible": "circle-open"}

ScatterPoint = tuple[TrialSummary, Any, float | None]  # the trial, x and the score


def _plot_scatter(summary: Summary, points: Sequence[ScatterPoint], x_title: str, height: int, **layout: Any) -> Figure:
    """Points without a score are drawn on a second y axis, above the plot, and those without x to its right."""
    grouped_points = defaultdict(list)
    for trial, x, score in points:
        axis_names = "x2" if x is None else "x", "y2" if score is None else "y"
        point = 0 if x is None else x, 0 if score is None else score, trial.number
        grouped_points[charts.get_trial_group(trial, summary), *axis_names].append(point)
    traces = []
    for group, color in GROUP_COLORS.items():
        size = 13 if group == "best" else 4 if len(points) > 300 else 8
        style = {"mode": "markers", "marker": {"color": color, "size": size, "symbol": SYMBOLS.get(group, "circle")}}
        is_in_legend = False
        for x_name, y_name, text in (("x", "y", "%{x}, %{y:.4g}"), ("x", "y2", "%{x}"), ("x2", "y", "%{y:.4g}")):
            if trace_points := grouped_points[group, x_name, y_name]:
                hover = f"trial %{{customdata}}: {text}<extra>{group}</extra>"
                legend = {"name": group, "legendgroup": group, "showlegend": not is_in_legend}
                traces.append(
                    make_trace(trace_points, xaxis=x_name, yaxis=y_name, hovertemplate=hover, **legend | style)
                )
                is_in_legend = True
    scores = [score for _, _, score in points if score is not None]
    yaxis = charts.make_metric_axis(scores, summary)
    if len(scores) < len(points):
        yaxis["domain"] = [0, 0.88]
        layout["yaxis2"] = {"domain": [0.92, 1], "tickvals": [0], "ticktext": ["no score"], "zeroline": False}
    if any(x is None for _, x, _ in points):
        layout["xaxis"] = layout["xaxis"] | {"domain": [0, 0.85]}
        layout["xaxis2"] = {"domain": [0.9, 1], "tickvals": [0], "ticktext": ["unknown"], "zeroline": False}
    return make_figure(traces, x_title, summary.metric, height, yaxis=yaxis, **layout)


def _format_category(value: Any) -> str:
    return escape_label(f"{value:g}" if isinstance(value, float) else format_value(value))


def plot_parameter_slice(summary: Summary, name: str, space: Space, scores: dict[int, float]) -> Figure:
    """Plot `scores`, by trial number, against the parameter `name`. The best trial's range is shaded."""
    trials = [
        trial
        for trial in summary.trials
        if name in trial.params and (trial.number in scores or trial.state in ("failed", "diverged"))
    ]
    parameter = merge_variants(space.variants[name])
    variant = space.get_active_variant(name, summary.best.params if summary.best else {})
    spans: list[tuple[float, float]] = []
    values = [trial.params[name] for trial in trials]
    xaxis: dict[str, Any]
    if isinstance(parameter, Range) and all(map(is_number, values)):
        xaxis = charts.LOG_AXIS if parameter.log and min(values, default=1) > 0 else {}
        if isinstance(variant, Choice | Range):
            bounds = variant.values if isinstance(variant, Choice) else [variant.low, variant.high]
            spans = [(min(bounds), max(bounds))] if all(map(is_number, bounds)) else []
    else:
        choices = parameter.values if isinstance(parameter, Choice) else []
        categories = [*choices, *values]
        if all(map(is_number, categories)):
            categories.sort()
        labels = list(dict.fromkeys(map(_format_category, categories)))
        active_labels = set(map(_format_category, variant.values if isinstance(variant, Choice) else []))
        for index in (index for index, label in enumerate(labels) if label in active_labels):
            start = spans.pop()[0] if spans and spans[-1][1] == index - 0.5 else index - 0.5
            spans.append((start, index + 0.5))
        values = list(map(_format_category, values))
        limits = [-0.5, len(labels) - 0.5]
        xaxis = {"type": "category", "categoryorder": "array", "categoryarray": labels, "range": limits}
    style = {"layer": "below", "fillcolor": "#eaf1fb", "line": {"width": 0}}
    shapes = [{"type": "rect", "x0": low, "x1": high, **FULL_HEIGHT, **style} for low, high in spans]
    points = [(trial, x, scores.get(trial.number)) for trial, x in zip(trials, values, strict=True)]
    return _plot_scatter(summary, points, name, 280, xaxis=xaxis, shapes=shapes, showlegend=False)


def plot_trade_off(summary: Summary, name: str, costs: dict[int, Any], bounds: Sequence[float] = ()) -> Figure:
    """Plot each trial's best value against `costs`, by trial number, with a vertical line at each of `bounds`."""
    points = [(summary.trials[number], cost, summary.trials[number].best_value) for number, cost in costs.items()]
    known_costs = [cost for cost in costs.values() if cost is not None]
    xaxis = {"type": "log"} if charts.needs_log_scale([*known_costs, *bounds]) else {"rangemode": "tozero"}
    line = {"color": GROUP_COLORS["failed"], "dash": "dot"}
    shapes = [{"type": "line", "x0": bound, "x1": bound, **FULL_HEIGHT, "line": line} for bound in bounds]
    return _plot_scatter(summary, points, name, 340, xaxis=xaxis, shapes=shapes, showlegend=True)


def plot_pareto_front(summary: Summary, name: str) -> Figure:
    """Plot the first objective against the objective `name`, and circle the trials of the Pareto front."""
    values = {trial.number: trial.metrics[name] for trial in summary.trials if trial.metrics.get(name) is not None}
    figure = plot_trade_off(summary, name, values)
    points = sorted((values[number], summary.trials[number].best_value, number) for number in summary.pareto)
    mode = "lines+markers" if len(summary.goals) == 2 else "markers"  # a projection of a front is no curve
    marker = {"color": charts.BEST_COLOR, "size": 14, "symbol": "circle-open"}
    figure["data"].append(make_trace(points, mode=mode, name="front", marker=marker, hoverinfo="skip"))
    return figure


def _scale_parallel_axis(values: list[Any], is_log: bool) -> tuple[list[float], list[tuple[float, str]]]:
    """Return each value's height from 0 to 1, and the `(height, label)` ticks. None means an inactive parameter."""
    active_values = [value for value in values if value is not None]
    is_numeric = all(map(is_number, active_values))
    if is_numeric and len(set(active_values)) > 6:
        scale, unscale = (math.log, math.exp) if is_log and min(active_values) > 0 else (float, float)
        low = scale(min(active_values))
        span = scale(max(active_values)) - low
        heights = [INACTIVE_HEIGHT if value is None else (scale(value) - low) / span for value in values]
        ticks = [(height, format_value(unscale(low + height * span))) for height in (0, 0.5, 1)]
    else:
        labels = dict.fromkeys(map(format_value, sorted(active_values, key=None if is_numeric else format_value)))
        height_of = {label: index / (len(labels) - 1) if len(labels) > 1 else 0.5 for index, label in enumerate(labels)}
        heights = [INACTIVE_HEIGHT if value is None else height_of[format_value(value)] for value in values]
        ticks = [(height, label[:14]) for label, height in height_of.items()][:: 1 + len(labels) // 16]
    return heights, [*ticks, (INACTIVE_HEIGHT, "n/a")] if None in values else ticks


def plot_parallel_coordinates(summary: Summary, names: list[str], space: Space) -> Figure:
    """Plot a line for each trial. Plotly's parcoords is not used: it needs WebGL and cannot show a missing value."""
    trials = [summary.trials[number] for number in summary.ranking]
    if len(trials) > MAX_PARALLEL_LINES:
        trials = trials[:100] + trials[100 :: math.ceil((len(trials) - 100) / (MAX_PARALLEL_LINES - 100))]
    names = [name for name in names if any(name in trial.params for trial in trials)][:MAX_PARALLEL_AXES]
    axes = []
    for name in names:
        values = ["null" if trial.params.get(name, 0) is None else trial.params.get(name) for trial in trials]
        axes.append(_scale_parallel_axis(values, getattr(merge_variants(space.variants[name]), "log", False)))
    scores = [trial.best_value or 0.0 for trial in trials]
    axes.append(_scale_parallel_axis(scores, is_log=bool(charts.make_metric_axis(scores, summary))))
    traces = []
    for rank, trial in reversed(list(enumerate(trials))):
        if rank == 0 or trial.baseline:
            color, opacity = GROUP_COLORS["baseline" if rank else "best"], 1.0
        elif rank < max(2, len(trials) // 5):
            color, opacity = charts.ACCENT_COLOR, 0.6
        else:
            color, opacity = charts.MUTED_COLOR, 0.3
        points = [(x, heights[rank], trial.number) for x, (heights, _) in enumerate(axes)]
        style = {"marker": {"size": 4}, "line": {"color": color, "width": 1.2 if rank else 3.5}, "opacity": opacity}
        hover = f"trial {trial.number}: {format_score(trial.best_value)}<extra></extra>"
        traces.append(make_trace(points, mode="lines+markers", hovertemplate=hover, **style))
    tick_style = {"showarrow": False, "bgcolor": "rgba(255,255,255,0.85)", "font": {"size": 10}}
    annotations = [
        {"x": x, "y": y, "text": escape_label(text), **tick_style}
        for x, (_, ticks) in enumerate(axes)
        for y, text in ticks
    ]
    xaxis = {
        "tickvals": list(range(len(axes))),
        "ticktext": list(map(escape_label, [*names, summary.metric])),
        "gridcolor": charts.GRID_COLOR,
        "range": [-0.4, len(axes) - 0.6],
    }
    yaxis = {"visible": False}
    return make_figure(traces, "", "", 420, showlegend=False, annotations=annotations, xaxis=xaxis, yaxis=yaxis)
