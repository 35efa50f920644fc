"""One row for each sweep, for `sweep list` and `sweep serve`."""

from sweeps.reporting.formatting import format_duration, format_score, pluralize_count
from sweeps.reporting.summary import Summary
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.system.leases import get_account_name


def get_owner(sweep: SweepDirectory) -> str:
    """Return the name of the account that owns the journal."""
    return get_account_name(sweep.reader.path.stat().st_uid)


def describe_resources(sweep: SweepDirectory, summary: Summary) -> str:
    """Describe the workers of a running sweep, whose labels are `NAME [HOST] [gpuID]`."""
    if summary.state != "running":
        return "-"
    if sweep.pending_confirmation:  # whose workers are in another journal
        return "confirming"
    if sweep.share and sweep.workers:
        return f"{sweep.share}, {pluralize_count(len(sweep.workers), 'worker')}"
    locations = {label.partition(" ")[2] for label in sweep.workers}
    gpu_count = sum(location.rpartition(" ")[2].startswith("gpu") for location in locations)
    if gpu_count:
        return f"{pluralize_count(gpu_count, 'GPU')}, {pluralize_count(len(sweep.workers), 'worker')}"
    return pluralize_count(len(sweep.workers), "CPU worker") if sweep.workers else "waiting"


def format_best_scores(summary: Summary) -> list[str]:
    """Return the best trial's objective value, test accuracy and balanced test accuracy."""
    test_scores = (summary.best and summary.best.test) or {}
    best_value = summary.best.value if summary.best else None
    return list(map(format_score, [best_value, test_scores.get("accuracy"), test_scores.get("balanced_accuracy")]))


def build_sweep_row(summary: Summary, sweep: SweepDirectory | None = None) -> dict[str, str]:
    """Return the text of each column. The trial budget, the owner and the resources need `sweep`."""
    trial_count, trial_budget = summary.config_count, sweep and sweep.run_config.trials
    row = {
        "state": summary.state,
        "trials": f"{trial_count}/{trial_budget}" if trial_count < (trial_budget or 0) else str(trial_count),
        "epochs": str(summary.epochs_run),
        "time": format_duration(summary.seconds),
        "metric": summary.metric,
        **dict(zip(["best", "test", "balanced"], format_best_scores(summary), strict=True)),
    }
    return row | {"owner": get_owner(sweep), "resources": describe_resources(sweep, summary)} if sweep else row
