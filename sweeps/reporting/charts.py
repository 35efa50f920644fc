"""The report's Plotly figures. They are plain dictionaries, since building Plotly's objects takes seconds."""

import html
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sweeps.reporting.summary import Summary, TrialSummary
from sweeps.space.objective import get_goal_sign

Figure = dict[str, Any]

GRID_COLOR = "#7a8594"
GROUP_COLORS = {  # in drawing order
    "pruned": "#a3adba",
    "paused": "#a3adba",
    "running": "#8e5cc2",
    "complete": "#1a66c2",
    "diverged": "#e08a00",
    "failed": "#c5221f",
    "infeasible": "#8d6e3f",
    "baseline": "#1c2430",
    "best": "#0b8043",
}
BEST_COLOR, ACCENT_COLOR, MUTED_COLOR = GROUP_COLORS["best"], GROUP_COLORS["complete"], GROUP_COLORS["pruned"]
CLASS_COLORS = ["#1a66c2", "#e08a00", "#0b8043", "#c5221f", "#8e5cc2", "#00a0a8", "#8d6e3f", "#d6569f"]
MAX_CONFUSION_CLASSES = 40
LOG_AXIS = {"type": "log", "exponentformat": "e"}
FULL_HEIGHT = {"y0": 0, "y1": 1, "yref": "paper"}


def escape_label(value: object) -> str:
    """Escape HTML tags, which Plotly interprets in labels."""
    return html.escape(str(value), quote=False)


def make_figure(traces: list[Any], x_title: str, y_title: str, height: int, **layout: Any) -> Figure:
    """Return a figure in the report's style. `layout` adds to Plotly's layout, or overrides it."""
    for key, title in (("xaxis", x_title), ("yaxis", y_title)):
        style = {"gridcolor": "#eef1f5", "zeroline": False, "automargin": True}
        layout[key] = {"title": {"text": escape_label(title), "standoff": 8}, **style, **layout.get(key, {})}
    defaults = {
        "height": height,
        "margin": {"l": 50, "r": 16, "t": 30, "b": 44},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "hovermode": "closest",
    }
    return {"data": traces, "layout": defaults | layout}


def needs_log_scale(values: Sequence[float]) -> bool:
    """Return whether `values` are positive and span more than a factor of 20."""
    return bool(values) and min(values) > 0 and max(values) > 20 * min(values)


def make_metric_axis(values: Sequence[float], summary: Summary) -> dict[str, Any]:
    """Return a log axis if an outlying loss would otherwise flatten the other values."""
    return dict(LOG_AXIS) if summary.goal == "minimize" and needs_log_scale(values) else {}


def _make_epoch_axis(last_epoch: int) -> dict[str, Any]:
    return {"dtick": 1} if last_epoch <= 20 else {}


def _make_vertical_line(x: float, text: str, color: str) -> dict[str, Any]:
    alignment = {"textposition": "start", "yanchor": "bottom", "xanchor": "right", "textangle": 0}
    label = {"text": text, "font": {"size": 11, "color": color}, **alignment}
    line = {"color": color, "dash": "dot", "width": 1}
    return {"type": "line", "x0": x, "x1": x, **FULL_HEIGHT, "layer": "below", "line": line, "label": label}


def get_trial_group(trial: TrialSummary, summary: Summary) -> str:
    """Return the trial's key in GROUP_COLORS."""
    if summary.best and trial.number == summary.best.trial:
        return "best"
    return "baseline" if trial.baseline else "infeasible" if trial.unmet else trial.state


def make_trace(points: Sequence[tuple[Any, Any, int]], **attributes: Any) -> dict[str, Any]:
    """Return a trace of `(x, y, trial number)` points. A click on a point selects its trial."""
    x, y, trial_numbers = zip(*points, strict=True)
    return {"x": x, "y": y, "customdata": trial_numbers, **attributes}


def plot_learning_curves(summary: Summary) -> Figure:
    """Plot the objective's metric by epoch for every trial."""
    traces = []
    for group, color in GROUP_COLORS.items():
        trials = [trial for trial in summary.trials if trial.history and get_trial_group(trial, summary) == group]
        if not trials:
            continue
        # One trace for the group, with a gap after each trial: thousands of traces would block the page.
        points: list[tuple[Any, Any, int]] = []
        for trial in trials:
            points += [(row["epoch"], row[summary.metric], trial.number) for row in trial.history]
            points.append((None, None, trial.number))
        end_points = [(trial.length, trial.history[-1][summary.metric], trial.number) for trial in trials]
        is_dense = len(trials) > 200
        style = {
            "legendgroup": group,
            "opacity": 0.4 if is_dense else 1,
            "hovertemplate": "trial %{customdata}, " + summary.unit + " %{x}: %{y:.4g}<extra></extra>",
        }
        line = {"color": color, "width": {"best": 3, "baseline": 2}.get(group, 1.2)}
        marker = {"color": color, "size": 4 if is_dense else 7}
        traces.append(make_trace(points, mode="lines", showlegend=False, line=line, **style))
        traces.append(make_trace(end_points, mode="markers", name=f"{group} ({len(trials)})", marker=marker, **style))
    xaxis = _make_epoch_axis(summary.rungs[-1])
    yaxis = make_metric_axis([row[summary.metric] for trial in summary.trials for row in trial.history], summary)
    rung_lines = [_make_vertical_line(rung, "rung", GRID_COLOR) for rung in summary.rungs[:-1]]
    return make_figure(traces, summary.unit, summary.metric, 420, shapes=rung_lines, xaxis=xaxis, yaxis=yaxis)


def plot_trial_metrics(trial: TrialSummary, unit: str) -> list[Figure]:
    """Plot up to six of a trial's metrics by epoch. The train_ and val_ variants of a metric share a figure."""
    traces_by_metric = defaultdict(list)
    for name in dict.fromkeys(name for row in trial.history for name in row if name != "epoch"):
        trace = {
            "x": [row["epoch"] for row in trial.history],
            "y": [row.get(name) for row in trial.history],
            "name": escape_label(name),
            "mode": "lines+markers" if len(trial.history) < 60 else "lines",
            "line": {"color": MUTED_COLOR if name.startswith("train_") else ACCENT_COLOR},
        }
        traces_by_metric[name.removeprefix("train_").removeprefix("val_")].append(trace)
    shapes = [_make_vertical_line(trial.best_epoch or 0, "best", BEST_COLOR)]
    return [
        make_figure(traces, unit, metric, 300, showlegend=True, xaxis=_make_epoch_axis(trial.length), shapes=shapes)
        for metric, traces in list(traces_by_metric.items())[:6]
    ]


def plot_optimization_history(summary: Summary, best_value_history: list[tuple[float, int, float]]) -> Figure:
    """Plot the best value so far against time. `best_value_history` has `(clock, trial number, value)` entries."""
    sign, eligible_trials = get_goal_sign(summary.goal), set(summary.ranking)
    unit = "seconds" if summary.seconds < 300 else "minutes" if summary.seconds < 18_000 else "hours"
    unit_seconds = {"seconds": 1, "minutes": 60, "hours": 3600}[unit]
    points: list[tuple[float, float, int]] = []
    for clock, number, value in best_value_history:
        if number in eligible_trials and (not points or sign * value < sign * points[-1][1]):
            points.append((clock / unit_seconds, value, number))
    marker = {"size": [6] * len(points) + [0]}  # the last point only extends the line to the end of the sweep
    points.append((max(summary.seconds / unit_seconds, points[-1][0]), *points[-1][1:]))
    line = {"shape": "hv", "color": BEST_COLOR}
    hover = "trial %{customdata}: %{y:.4g}<extra></extra>"
    trace = make_trace(points, mode="lines+markers", marker=marker, line=line, hovertemplate=hover)
    yaxis = make_metric_axis(trace["y"], summary)
    return make_figure([trace], unit, summary.metric, 320, xaxis={"rangemode": "tozero"}, yaxis=yaxis)


def plot_importances(importances: dict[str, float]) -> Figure:
    """Plot a bar for each of the 20 most important parameters."""
    names = sorted(importances, key=importances.__getitem__)[-20:]
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": list(map(escape_label, names)),
        "x": [importances[name] for name in names],
        "marker": {"color": ACCENT_COLOR},
    }
    xaxis, yaxis = {"tickformat": ".0%"}, {"type": "category", "dtick": 1}
    return make_figure([trace], "fraction of the explained variance", "", 320, xaxis=xaxis, yaxis=yaxis)


def plot_confusion_matrix(classes: list[str], entries: list[list[int]]) -> Figure:
    """Plot `[true label, predicted label, count]` entries, for the MAX_CONFUSION_CLASSES with the most errors."""
    counts = {(true, predicted): count for true, predicted, count in entries}
    error_counts: Counter[int] = Counter()
    for true, predicted, count in entries:
        if true != predicted:
            error_counts.update({true: count, predicted: count})
    labels = sorted(sorted(range(len(classes)), key=lambda label: -error_counts[label])[:MAX_CONFUSION_CLASSES])
    trace = {
        "type": "heatmap",
        "z": [[counts.get((true, predicted), 0) for predicted in labels] for true in labels],
        "colorscale": [[0, "#ffffff"], [0.03, "#dbe8f8"], [1, ACCENT_COLOR]],
        "showscale": False,
        "texttemplate": "%{z}" if len(labels) <= 20 else "",
        "hovertemplate": "true %{y}, predicted %{x}: %{z}<extra></extra>",
    }
    class_names = [escape_label(classes[label][:24]) for label in labels]
    axis = {"tickvals": list(range(len(labels))), "ticktext": class_names, "showgrid": False}
    return make_figure([trace], "predicted", "true", 460, xaxis=axis, yaxis=axis | {"autorange": "reversed"})


def plot_decision_boundary(classes: list[str], boundary: dict[str, Any]) -> Figure:
    """Plot the predicted regions and the test points in `boundary`, an entry of best/evaluation.json."""
    colors = [CLASS_COLORS[label % len(CLASS_COLORS)] for label in range(len(classes))]
    max_label = len(classes) - 1
    grid = {"x": boundary["x"], "y": boundary["y"], "z": boundary["regions"], "zmin": 0, "zmax": max_label}
    colorscale = [[label / max_label, color] for label, color in enumerate(colors)]
    style = {"colorscale": colorscale, "opacity": 0.18, "showscale": False, "hoverinfo": "skip"}
    traces = [{"type": "heatmap", **grid, **style}]
    points_by_label = defaultdict(list)
    for point, label in zip(boundary["points"], boundary["labels"], strict=True):
        points_by_label[label].append(point)
    for label, points in sorted(points_by_label.items()):
        x, y = zip(*points, strict=True)
        marker = {"color": colors[label], "size": 6}
        traces.append({"x": x, "y": y, "mode": "markers", "name": escape_label(classes[label]), "marker": marker})
    return make_figure(traces, "first input", "second input", 460)
