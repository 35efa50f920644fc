"""Prints results to standard output as text."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich.table import Table

from sweeps.console import escape_control_characters, stdout
from sweeps.reporting import explanations
from sweeps.reporting.formatting import (
    format_duration,
    format_metrics,
    format_params,
    format_score,
    format_value,
    pluralize_count,
)
from sweeps.reporting.listing import format_best_scores
from sweeps.reporting.logs import collapse_progress_bars
from sweeps.reporting.recommendations import recommend_next_steps
from sweeps.reporting.summary import Best, Summary, TrialSummary
from sweeps.space.objective import Requirement, get_goal_sign
from sweeps.space.parameters import Constant
from sweeps.space.space import Space, describe_conditions
from sweeps.storage.events import SweepFinished
from sweeps.storage.sweep_directory import SweepDirectory, format_command, format_path

MAX_RANKED_ROWS = 8
MAX_INFEASIBLE_ROWS = 3
MAX_EXTRA_METRICS = 1  # in addition to the objective's metric and the required ones
MAX_UNRANKED_ROWS = 50
MAX_UNRANKED_METRICS = 3
MAX_FAILURE_LINES = 10


def print_line(text: str = "", style: str | None = None) -> None:
    """Print `text` with secrets redacted and control characters escaped."""
    stdout.print(escape_control_characters(text), style=style, soft_wrap=True)


def build_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, wrap: bool = True) -> Table:
    """Build a table in which only the last column can wrap, so that no number or path is split."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(headings, 1):
        can_wrap = wrap and index == len(headings)
        table.add_column(
            escape_control_characters(heading), no_wrap=not can_wrap, overflow="fold" if wrap else "ellipsis"
        )
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    return table


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = build_table(headings, rows)
    if stdout.is_terminal:
        stdout.print(table)
        return
    for segments in stdout.render_lines(table, stdout.options.update(width=10_000), pad=False):
        print_line("".join(segment.text for segment in segments).rstrip())


def _print_leaderboard(summary: Summary) -> None:
    sign = get_goal_sign(summary.goal)
    infeasible_trials = [trial for trial in summary.trials if trial.unmet]
    infeasible_trials.sort(key=lambda trial: sign * (trial.best_value or 0))
    trials = [
        summary.trials[number]
        for number in summary.ranking[: max(MAX_RANKED_ROWS, min(len(summary.pareto), MAX_UNRANKED_ROWS))]
    ]
    trials += infeasible_trials[:MAX_INFEASIBLE_ROWS]
    required_names = [Requirement.from_string(text).name for text in summary.requirements + summary.selection]
    required_names = list(dict.fromkeys([*list(summary.goals)[1:], *required_names]))
    reported_names = sorted(trials[0].metrics, key=lambda name: name.startswith("train"))
    metric_names = list(dict.fromkeys([summary.metric, *required_names, *reported_names]))
    metric_names = metric_names[: 1 + len(required_names) + MAX_EXTRA_METRICS]
    rows = []
    for trial in trials:
        flags = {"(baseline)": trial.baseline, "(added)": trial.added, "(infeasible)": trial.unmet}
        flags["(front)"] = trial.number in summary.pareto
        state = " ".join([trial.state, *(label for label, is_set in flags.items() if is_set)])
        state = ", ".join([state, *explanations.describe_repeats(trial)])
        scores = (format_score(trial.metrics.get(name)) for name in metric_names)
        params = format_params(trial.params, summary.searched)
        rows.append([trial.number, *scores, f"{trial.best_epoch}/{trial.length}", state, params])
    _print_table(["trial", *metric_names, summary.unit, "state", "parameters"], rows)
    print_line()


def _print_unranked_trials(summary: Summary) -> None:
    """Print the last values that each trial logged, for a sweep without a metric."""
    trials = summary.trials[:MAX_UNRANKED_ROWS]
    names = list(dict.fromkeys(name for trial in trials for name in trial.results))[:MAX_UNRANKED_METRICS]
    rows = []
    for trial in trials:
        scores = (format_score(trial.results.get(name)) for name in names)
        rows.append([trial.number, *scores, trial.state, format_params(trial.params, summary.searched)])
    _print_table(["trial", *names, "state", "parameters"], rows)
    print_line("\nThe sweep file has no metric, so no trial is the best.")
    if summary.dir and summary.state == "finished":
        print_line(f"Each trial's files: {format_path(Path(summary.dir, 'checkpoints/TRIAL/files'))}")
        print_line(f"Report: {format_path(Path(summary.dir, 'report.html'))}")


def _print_best_trial(summary: Summary, best: Best) -> None:
    label = "Best trial:" if summary.state == "finished" else "Best trial so far:"
    if not summary.ranking:  # `sweep debug --trial` reproduces a trial without ranking it
        label = "Trial"
    prefix = f"{label} {best.trial} at {summary.unit} {best.epoch}, " if summary.trials else ""
    print_line(f"{prefix}{summary.metric} {format_score(best.value)}", "bold green")
    if best.test:
        print_line(f"Test: {format_metrics(best.test)}", "bold green")
    if best.test_intervals:
        intervals = (f"{name} {explanations.format_test_interval(best, name)}" for name in best.test_intervals)
        print_line(f"95% intervals: {'  '.join(intervals)}")


def _print_next_steps(sweep: SweepDirectory, summary: Summary) -> None:
    print_line("\nNext steps", "bold")
    importances = sweep.end_event.importance if isinstance(sweep.end_event, SweepFinished) else None
    for step in recommend_next_steps(sweep, summary, importances):
        print_line(f"  {step.text}: {step.command}" if step.command else f"  {step.text}.")


def print_summary(summary: Summary, sweep: SweepDirectory | None = None) -> None:
    """Print a sweep's results. Passing `sweep` avoids reading the journal again."""
    trial_count, is_finished = len(summary.trials), summary.state == "finished"
    if trial_count > 1 or not is_finished:
        state_counts = Counter(trial.state for trial in summary.trials)
        states = ", ".join(f"{count} {state}" for state, count in state_counts.items()) or "none yet"
        heading = f"{summary.task}: {summary.state}, {format_duration(summary.seconds)}"
        print_line(f"{heading}; {pluralize_count(trial_count, 'trial')}: {states}", "bold")
    if trial_count > 1 and (summary.ranking or any(trial.unmet for trial in summary.trials)):
        _print_leaderboard(summary)
    if not summary.metric:
        _print_unranked_trials(summary)
    if summary.confirmed:
        _print_table(explanations.CONFIRMATION_HEADINGS, explanations.build_confirmation_rows(summary))
        print_line()
    for trial in [trial for trial in summary.trials if trial.state == "failed"][:MAX_FAILURE_LINES]:
        print_line(f"Trial {trial.number} failed: {trial.error}", "red")
    if summary.best:
        _print_best_trial(summary, summary.best)
    for sentence in explanations.describe_significance(summary) + explanations.describe_caveats(summary):
        print_line(sentence)
    if is_finished and len(summary.rungs) > 1 and trial_count > 1 and not summary.early_stopping_caveat:
        print_line(f"Early stopping (ASHA) saved {explanations.format_saved_epochs(summary)}.")
    if summary.dir and (summary.ranking or not is_finished):
        is_best_exported = not sweep or sweep.selection == sweep.run_config.selection
        for label, path in (("Model", Path(summary.dir, "best")), ("Report", Path(summary.dir, "report.html"))):
            if is_finished and path.exists() and (label != "Model" or is_best_exported):
                print_line(f"{label}: {format_path(path)}")
        if is_best_exported:
            _print_next_steps(sweep or SweepDirectory(summary.dir), summary)
        else:
            options = (word for text in summary.selection for word in ("--require", text))
            print_line(f"To export it: {format_command('export', Path(summary.dir), *options)}")


def print_trial(sweep: SweepDirectory, trial: TrialSummary, log: str) -> None:
    """Print one trial's parameters, history and log."""
    state = ", ".join([trial.state, *explanations.describe_repeats(trial)])
    print_line(f"Trial {trial.number}: {state}" + (f" ({trial.error})" if trial.error else ""), "bold")
    if trial.unmet:
        print_line(f"It is excluded from the ranking for violating {' and '.join(trial.unmet)}.")
    print_line(" ".join(f"{name}={value}" for name, value in trial.params.items()))
    if trial.history:
        metric_names = list(dict.fromkeys(name for row in trial.history for name in row if name != "epoch"))
        rows = []
        for row in trial.history:
            scores = (format_score(row.get(name)) for name in metric_names)
            rows.append([row["epoch"], *scores, "best" if row["epoch"] == trial.best_epoch else ""])
        _print_table([sweep.config.unit, *metric_names, ""], rows)
    if trial.results:
        print_line(format_metrics(trial.results))
    print_line(f"To reproduce it: {format_command('debug', sweep.path, '--trial', trial.number)}")
    log_path = format_path(sweep.get_log_path(trial.number))
    print_line(f"\nIts log, {log_path}:" if log else "The trial's log is empty.", "bold")
    print_line(collapse_progress_bars(log))


def print_sweeps(rows: Mapping[str, Mapping[str, str]], heading: str = "sweep") -> None:
    """Print the results of `build_sweep_row`. The keys of `rows` are the first column, under `heading`."""
    _print_table([heading, *next(iter(rows.values()))], ([label, *row.values()] for label, row in rows.items()))


def _build_comparison_column(summary: Summary) -> dict[str, object]:
    best = summary.best
    return {
        "task": summary.task,
        "state": summary.state,
        "metric": f"{summary.goal} {summary.metric}",
        **dict(zip(["best", "test accuracy", "balanced test accuracy"], format_best_scores(summary), strict=True)),
        "best trial": f"trial {best.trial}, {summary.unit} {best.epoch}" if best else "-",
        "trials": len(summary.trials),
        "epochs run": summary.epochs_run,
        "time": format_duration(summary.seconds),
        **{f"  {name}": format_value(value) for name, value in (best.params if best else {}).items()},
    }


def print_comparison(sweeps: Sequence[SweepDirectory], summaries: Sequence[Summary]) -> None:
    """Print a column for each sweep, with its results and its best parameters."""
    columns = list(map(_build_comparison_column, summaries))
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = ([label, *(column.get(label, "-") for column in columns)] for label in labels)
    _print_table(["", *(format_path(sweep.path) for sweep in sweeps)], rows)
    if len({(sweep.config.fingerprint, sweep.config.unseen_holdout, sweep.config.metric) for sweep in sweeps}) > 1:
        print_line("These sweeps differ in their data or their metric, so their scores are not comparable.", "yellow")


def print_space(title: str, space: Space) -> None:
    """Print a row for each variant of each parameter."""
    if title:
        print_line(title, "bold")
    rows = []
    for name, variants in space.variants.items():
        for variant in variants:
            domain = f"{variant} (fixed)" if isinstance(variant, Constant) else str(variant)
            default = format_value(variant.get_nearest_value(variant.default))
            rows.append([f"  {name}", domain, default, describe_conditions([variant])])
    _print_table(["  parameter", "range", "default", "when"], rows)
