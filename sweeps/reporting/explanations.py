"""Sentences that interpret a summary, shared by the terminal output and the report."""

from sweeps.reporting.formatting import format_score, pluralize_count
from sweeps.reporting.summary import Best, Lead, Summary, TrialSummary
from sweeps.search.confirmation import has_identical_runs
from sweeps.space.objective import get_goal_sign

CONFIRMATION_HEADINGS = ["trial", "mean", "sd", "new seeds", ""]
NOISE_SOURCES = {
    "seeds": " over the new seeds",
    "repeats": " over the same repeats",
    "examples": " on the validation examples",
}


def compute_gain_over_first_trial(summary: Summary) -> float | None:
    """Return the best trial's improvement on trial 0, or None unless they are two complete trials."""
    if not summary.best or len(summary.trials) < 2 or summary.best.trial == 0:
        return None
    first_trial, best_trial = summary.trials[0], summary.trials[summary.best.trial]
    if first_trial.best_value is None or not first_trial.state == best_trial.state == "complete":
        return None
    if len(first_trial.repeat_values) != len(best_trial.repeat_values):
        return None
    return (first_trial.best_value - summary.best.value) * get_goal_sign(summary.goal) + 0.0  # never -0.0


def is_baseline_best(summary: Summary) -> bool:
    """Return whether the baseline is the best trial of a finished sweep with several trials."""
    if summary.state != "finished" or len(summary.trials) < 2 or not summary.best:
        return False
    return summary.trials[summary.best.trial].baseline


def _count_time_limited_trials(summary: Summary) -> int:
    return sum(trial.state == "complete" and bool(trial.error) for trial in summary.trials)


def format_saved_epochs(summary: Summary) -> str:
    """Return, for example, "60 of 90 epochs (67%)"."""
    saved_count = summary.epochs_saved
    has_fixed_length = summary.unit == "epoch" and not _count_time_limited_trials(summary)
    total = len(summary.trials) * summary.rungs[-1] if has_fixed_length else summary.epochs_run + saved_count
    return f"{saved_count:,} of {pluralize_count(total, summary.unit)} ({saved_count / max(1, total):.0%})"


def format_test_interval(best: Best, metric: str) -> str:
    return "{} to {}".format(*map(format_score, best.test_intervals[metric])) if metric in best.test_intervals else ""


def _describe_lead(summary: Summary, lead: Lead) -> str:
    trial = summary.trials[lead.trial]
    label = f"trial {lead.trial}"
    if trial.state != "complete" and all(finalist["trial"] != lead.trial for finalist in summary.confirmed):
        label += f", trained to {summary.unit} {trial.length}"
    significance = "one seed cannot tell whether that is noise"
    if lead.judged_by:
        significance = "within noise" if lead.within_noise else "more than noise"
        significance += NOISE_SOURCES[lead.judged_by]
    return f"Lead over the {lead.over} ({label}): {format_score(lead.lead)}; {significance}."


def describe_repeats(trial: TrialSummary) -> list[str]:
    """Return phrases on the trial's repeats, to follow its state."""
    if trial.first_trial is not None:
        return [f"repeat {trial.repeat} of trial {trial.first_trial}"]
    counts = {"repeat": len(trial.repeat_values), "invalid result": trial.repeat_values.count(None)}
    phrases = [pluralize_count(count, noun) for noun, count in counts.items() if count]
    return phrases if trial.sd is None else [*phrases, f"sd {format_score(trial.sd)}"]


def _describe_best_mean(summary: Summary, trial: TrialSummary) -> list[str]:
    values = [value for value in trial.repeat_values if value is not None]
    lines = [
        f"{pluralize_count(summary.config_count, 'configuration')} had {pluralize_count(len(summary.trials), 'trial')}."
        f" The best one's score is the mean of {len(values)} of {summary.repeat_count} repeats: "
        f"{' '.join(map(format_score, values))}; sd {format_score(trial.sd)}. The export is that of repeat 0."
    ]
    if trial.sd == 0:
        lines.append("Its repeats gave the same result. Check that the code uses trial.repeat, ${repeat} or ${seed}.")
    return lines


def describe_significance(summary: Summary) -> list[str]:
    """Return sentences on whether the best trial's lead is larger than the noise."""
    lines = ["No trial is better than the baseline."] if is_baseline_best(summary) else []
    if summary.repeat_count > 1 and summary.best and summary.trials[summary.best.trial].repeat_values:
        lines += _describe_best_mean(summary, summary.trials[summary.best.trial])
    if has_identical_runs(summary.confirmed):
        lines.append(
            "Every new seed gave the same result, so nothing is confirmed. If the code sets its own seed, pass it "
            "${seed} as a parameter's value or in `command`, and confirm again."
        )
    if summary.confirmed and summary.confirmed[0]["mean"] is None:
        lines.append("No finalist gave a valid result with every new seed, so the best trial is unreliable.")
    return lines + [_describe_lead(summary, lead) for lead in summary.leads]


def describe_caveats(summary: Summary) -> list[str]:
    """Return the score's rule, the summary's notes, and sentences on whatever limits the result."""
    lines = [f"A trial's score is {summary.score_rule}."] if summary.score_rule and summary.best else []
    lines += summary.notes
    if summary.early_stopping_caveat:
        lines.append(f"Early stopping cannot be trusted on this task: {summary.early_stopping_caveat}.")
    if summary.pareto:
        goals = ", ".join(f"{goal} {name}" for name, goal in summary.goals.items())
        lines.append(
            f"The Pareto front ({goals}) has {pluralize_count(len(summary.pareto), 'complete trial')}. To select "
            "another one, give --require to `sweep show`, `export` or `resume`."
        )
    if summary.selection:
        lines.append(f"Only the trials that meet {' and '.join(summary.selection)} are ranked.")
    if summary.reason == "space":
        lines.append(f"The search space is exhausted after {pluralize_count(summary.config_count, 'configuration')}.")
    if summary.reason == "target":
        lines.append("A trial reached the sweep file's metric.target, so no more were started.")
    if summary.constraints:
        lines.append(f"The search is constrained to: {'; '.join(summary.constraints)}.")
    if limited_count := _count_time_limited_trials(summary):
        lines.append(f"{pluralize_count(limited_count, 'trial')} ended at --trial-time, with the score until then.")
    if infeasible_count := sum(bool(trial.unmet) for trial in summary.trials):
        requirements = " or ".join(summary.requirements)
        lines.append(
            f"{pluralize_count(infeasible_count, 'trial')} excluded from the ranking for violating {requirements}."
        )
    if summary.ranking and summary.state == "finished":
        best_trial = summary.trials[summary.ranking[0]]
        if best_trial.state != "complete":
            lines.append(f"The best trial stopped at {summary.unit} {best_trial.length} of {summary.rungs[-1]}.")
    return lines


def build_confirmation_rows(summary: Summary) -> list[list[str]]:
    """Return a row for each finalist, with the columns of CONFIRMATION_HEADINGS."""
    rows = []
    for rank, finalist in enumerate(summary.confirmed):
        if finalist["mean"] is None:
            comparison = f"no valid result in {pluralize_count(finalist['values'].count(None), 'run')}"
        elif finalist["sd"] == summary.confirmed[0]["sd"] == 0:
            comparison = "the seed had no effect"
        elif finalist["within_noise"]:
            comparison = "within noise of the best"
        else:
            comparison = "worse" if rank else "best mean"
        number = finalist["trial"]
        label = f"{number} (baseline)" if summary.trials[number].baseline else str(number)
        values = " ".join(map(format_score, finalist["values"]))
        rows.append([label, format_score(finalist["mean"]), format_score(finalist["sd"]), values, comparison])
    return rows
