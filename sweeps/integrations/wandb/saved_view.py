"""The saved view on the W&B server that compares a sweep's trials."""

import contextlib
import secrets
from typing import Any

from sweeps.integrations.wandb.logged_rows import DEFAULT_AXIS, find_axes
from sweeps.integrations.wandb.runs import SUPERSEDED, Destination, make_group_name
from sweeps.programs.metric_sources import get_metric_names
from sweeps.space.parameters import merge_variants
from sweeps.storage.codec import decode_space
from sweeps.storage.sweep_directory import SweepDirectory


def save_view(sweep: SweepDirectory, destination: Destination, url: str | None) -> str:
    """Update the view at `url`, or create one if it does not exist. Return the view's URL."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    config, trials = sweep.config, sweep.study.trials
    best_value_key = f"best_{config.metric}"
    space = decode_space(config.space)
    max_run_count = max(sweep.run_config.trials or 0, len(trials), 10)
    columns = [
        panels.ParallelCoordinatesPlotColumn(
            panels.Config(name), log=getattr(merge_variants(space.variants[name]), "log", False)
        )
        for name in space.get_searched_names()
    ]
    if config.metric:
        columns.append(panels.ParallelCoordinatesPlotColumn(panels.SummaryMetric(best_value_key)))
    metric_names = (name for trial in trials[:20] if trial.history for name in trial.history[0]["metrics"])
    # A program's history has its own steps and names, and no epochs.
    default_axis = DEFAULT_AXIS if config.unit == "report" else "epoch"
    axes = find_axes(sweep.get_logged_rows_path(trial.number) for trial in trials[:20])
    axes = axes or dict.fromkeys(filter(None, [config.metric, *metric_names]), default_axis)
    curve_panels: list[Any] = [
        panels.LinePlot(title=name, x=axes[name], y=[name], max_runs_to_show=max_run_count)
        for name in sorted(axes, key=lambda name: name not in get_metric_names(config.metric))
    ]
    parameter_panels: list[Any] = [
        panels.ParallelCoordinatesPlot(columns=columns),
        *([panels.ParameterImportancePlot(with_respect_to=best_value_key)] if config.metric else []),
        panels.RunComparer(diff_only=True),
    ]
    assert destination.entity
    # W&B rejects emoji in a view's name.
    name = "".join(character for character in config.name if character.isalnum() or character in " ._-")
    view = workspaces.Workspace(destination.entity, destination.project, name=name or config.id)
    # The library's own random id can end in "nw", which it drops from the view's URL. A hexadecimal id cannot.
    view._internal_name = f"nw-{secrets.token_hex(6)}-v"
    if url:
        with contextlib.suppress(ValueError):  # the view was deleted
            view = workspaces.Workspace.from_url(url)
    view.sections = [
        workspaces.Section(name="Learning curves", panels=curve_panels, is_open=True),
        workspaces.Section(name="Parameters", panels=parameter_panels, is_open=True),
    ]
    view.settings = workspaces.WorkspaceSettings(x_axis=default_axis, max_runs=max_run_count)
    view.runset_settings = workspaces.RunsetSettings(
        filters=[workspaces.Metric("Group") == make_group_name(sweep), workspaces.Tags().notin([SUPERSEDED])],
        order=[workspaces.Ordering(workspaces.Summary(best_value_key), ascending=config.goal == "minimize")],
    )
    return view.save().url
