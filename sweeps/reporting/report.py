"""Writes report.html, a single file that needs no network."""

import functools
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from sweeps.reporting import charts, explanations, formatting, trial_charts
from sweeps.reporting.importance import compute_importances, get_common_rung_losses, get_min_trial_count
from sweeps.reporting.logs import read_trial_log
from sweeps.reporting.recommendations import recommend_next_steps, recommend_wider_ranges, write_wider_file
from sweeps.reporting.summary import Summary, TrialSummary, summarize_sweep
from sweeps.space.objective import get_goal_sign
from sweeps.storage.codec import decode_space
from sweeps.storage.events import SweepStopped
from sweeps.storage.sweep_directory import SweepDirectory, SweepState
from sweeps.system.files import read_file_within, write_atomically

MAX_PARAMETER_PLOTS = 24
MAX_METRIC_COLUMNS = 12
MAX_TRACEBACK_BYTES = 8000
MAX_EVALUATION_BYTES = 100_000_000


def _build_figures(
    sweep: SweepDirectory, summary: Summary, importances: dict[str, float], evaluation: dict[str, Any]
) -> dict[str, charts.Figure]:
    """Return the figures by the id of their HTML element."""
    space = decode_space(sweep.config.space)
    figures = {}
    if any(trial.history for trial in summary.trials):
        figures["curves"] = charts.plot_learning_curves(summary)
    if summary.best:
        figures["progress"] = charts.plot_optimization_history(summary, sweep.best_value_history)
        for index, figure in enumerate(charts.plot_trial_metrics(summary.trials[summary.best.trial], summary.unit)):
            figures[f"metric-{index}"] = figure
    if importances:
        figures["importance"] = charts.plot_importances(dict.fromkeys(summary.searched, 0.0) | importances)
    names = sorted(summary.searched, key=lambda name: -importances.get(name, 0))
    if len(summary.ranking) > 1 and names:
        figures["parallel"] = trial_charts.plot_parallel_coordinates(summary, names, space)
    if len(summary.trials) > 1 and summary.metric:
        sign = get_goal_sign(summary.goal)
        scores = {number: sign * loss for number, loss in get_common_rung_losses(sweep).items() if math.isfinite(loss)}
        for index, name in enumerate(names[:MAX_PARAMETER_PLOTS]):
            figure = trial_charts.plot_parameter_slice(summary, name, space, scores)
            figures[f"parameter-{index}"] = figure
        for index, figure in enumerate(_plot_trade_offs(sweep, summary)):
            figures[f"cost-{index}"] = figure
    for index, name in enumerate(sweep.config.other_goals if summary.pareto else ()):
        figures[f"pareto-{index}"] = trial_charts.plot_pareto_front(summary, name)
    if evaluation:
        figures["confusion"] = charts.plot_confusion_matrix(evaluation["classes"], evaluation["confusion"])
    if "boundary" in evaluation:
        figures["boundary"] = charts.plot_decision_boundary(evaluation["classes"], evaluation["boundary"])
    return figures


def _plot_trade_offs(sweep: SweepDirectory, summary: Summary) -> Iterator[charts.Figure]:
    requirements = sweep.config.objective.requirements
    durations = {t.number: [epoch["seconds"] for epoch in t.history] for t in sweep.study.trials if t.best}
    costs: dict[int, Any]
    if any(len(seconds) > 1 for seconds in durations.values()):  # the first epoch includes the trial's start-up
        costs = {
            number: statistics.median(seconds[1:]) if seconds[1:] else None for number, seconds in durations.items()
        }
        yield trial_charts.plot_trade_off(summary, f"seconds per {summary.unit}, after the first", costs)
    elif durations:
        yield trial_charts.plot_trade_off(summary, "seconds", {number: each[0] for number, each in durations.items()})
    for name in dict.fromkeys(requirement.name for requirement in requirements):
        costs = {trial.number: trial.metrics[name] for trial in summary.trials if trial.metrics.get(name) is not None}
        bounds = [requirement.bound for requirement in requirements if requirement.name == name]
        yield trial_charts.plot_trade_off(summary, name, costs, bounds)


def _serialize_trial(trial: TrialSummary, summary: Summary) -> dict[str, Any]:
    """Return the data that report.js needs to compare `trial` with the best trial."""
    states = [trial.state, "baseline"] if trial.baseline else [trial.state]
    states += explanations.describe_repeats(trial)
    states += ["front"] if trial.number in summary.pareto else []
    params = {name: value if isinstance(value, str) else json.dumps(value) for name, value in trial.params.items()}
    return {
        "params": params,
        "score": trial.best_value,
        "curve": [[row["epoch"], row[summary.metric]] for row in trial.history],
        "state": ", ".join(states + [f"violates {requirement}" for requirement in trial.unmet]),
        "error": trial.error,
    }


def _describe_failure(sweep: SweepDirectory, summary: Summary) -> str:
    """Return the error that aborted the sweep. If it has no traceback, add the end of a failed trial's log."""
    error = (sweep.end_event.error or "") if isinstance(sweep.end_event, SweepStopped) else ""
    failed_trial = next((trial for trial in summary.trials if trial.state == "failed"), None)
    if failed_trial and "Traceback" not in error:
        log = read_trial_log(sweep, failed_trial.number, MAX_TRACEBACK_BYTES)
        error += f"\n\nThe end of trial {failed_trial.number}'s log:\n{log or failed_trial.error}"
    return error.strip()


def _read_evaluation(sweep: SweepDirectory) -> dict[str, Any]:
    return json.loads(
        read_file_within(sweep.path, sweep.best_directory / "evaluation.json", MAX_EVALUATION_BYTES) or "{}"
    )


@functools.cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("sweeps.reporting", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.globals |= {"explanations": explanations, "formatting": formatting, "charts": charts}
    return environment


def render_template(template_name: str, **context: Any) -> bytes:
    """Render one of this package's templates as UTF-8."""
    return _create_environment().get_template(template_name).render(context).encode(errors="backslashreplace")


def build_report_context(
    sweep: SweepDirectory, summary: Summary, importances: dict[str, float] | None
) -> dict[str, Any]:
    """Return the variables of report.html.j2. `importances` is None if there are too few trials."""
    evaluation = _read_evaluation(sweep) if summary.best and summary.best.test else {}
    trial_order = dict.fromkeys([*summary.ranking, *range(len(summary.trials))])
    required_names = [requirement.name for requirement in sweep.config.objective.requirements]
    metric_names = dict.fromkeys(
        [*summary.goals, *required_names, *(name for trial in summary.trials for name in trial.metrics)]
    )
    return {
        "name": sweep.config.name,
        "summary": summary,
        "trial_budget": sweep.run_config.trials,
        "failure": _describe_failure(sweep, summary) if summary.state == "failed" else "",
        "sorted_trials": [summary.trials[number] for number in trial_order],
        "extra_metrics": [name for name in metric_names if name != summary.metric][:MAX_METRIC_COLUMNS],
        "figures": _build_figures(sweep, summary, importances or {}, evaluation),
        "importances": importances,
        "min_trial_count": get_min_trial_count(summary.searched),
        "serialized_trials": [_serialize_trial(trial, summary) for trial in summary.trials],
        "evaluation": evaluation,
        "next_steps": recommend_next_steps(sweep, summary, importances),
        "working_directory": Path.cwd(),
        "max_parallel_lines": trial_charts.MAX_PARALLEL_LINES,
    }


def write_report(
    sweep: SweepDirectory, state: SweepState | None = None, importances: dict[str, float] | None = None
) -> Path:
    """Write report.html, and wider.yaml if a range should be widened. Return the report's path.

    Args:
        state: Overrides the sweep's current state, for a driver that is about to exit.
        importances: The result of `compute_importances`, if the caller already has it.
    """
    summary = summarize_sweep(sweep, state)
    if importances is None:
        importances = compute_importances(sweep)
    write_wider_file(sweep.path, recommend_wider_ranges(summary, decode_space(sweep.config.space), importances or {}))
    context = build_report_context(sweep, summary, importances)
    path = sweep.path / "report.html"
    write_atomically(path, render_template("report.html.j2", **context, plotly=get_plotlyjs()))
    return path
