"""Passes each message of a program's hooks to the recorder of its run, and to the selector of the metric."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from sweeps.programs.event_files import read_scalars
from sweeps.programs.history import HistoryRow, TensorBoardHistory, WandbHistory
from sweeps.programs.metric_sources import MetricReport, MetricSelector, get_metric_names
from sweeps.programs.run_recorder import RunRecorder
from sweeps.programs.wandb_environment import WandbEnvironment
from sweeps.space.objective import Objective


class MessageRouter:
    """The trial's own run has the id WANDB_RUN_ID, or is the first to start in the sweep. Others are further runs.

    Args:
        objective: that of the sweep. Its metric is empty if it has none.
        has_pattern: whether the metric comes from the program's output.
        environment: what the program's client was given.
        staging_directory: where to stage logged files for the driver; None if nothing is stored.
        write_row: receives each row for W&B, and the names of the staged files that it refers to.
        send_report: receives each report, and may block or raise at a rung.
        warn: receives a warning for the user.
    """

    def __init__(
        self,
        *,
        objective: Objective,
        has_pattern: bool,
        environment: WandbEnvironment,
        staging_directory: Path | None,
        write_row: Callable[[dict[str, Any], Sequence[str]], None],
        send_report: Callable[[MetricReport], None],
        warn: Callable[[str], None],
    ) -> None:
        self._metric, self._environment, self._staging_directory = objective.metric, environment, staging_directory
        self._write_row, self._warn, self._has_rows = write_row, warn, False
        self._trial_run = self._create_recorder({})
        self._runs = {environment.run_id: self._trial_run}
        self._further_runs: list[RunRecorder] = []
        self._tensorboard = TensorBoardHistory(get_metric_names(objective.metric))
        self.selector = MetricSelector(objective, has_pattern, send_report, self._trial_run.record_logger_row)

    def _create_recorder(self, extra_fields: dict[str, Any]) -> RunRecorder:
        def write_row(row: dict[str, Any], staged_names: Sequence[str]) -> None:
            # The marker tells a reader that the program has started again.
            marker = {} if self._has_rows else {"first": secrets.token_hex(4)}
            self._has_rows = True
            self._write_row(row | extra_fields | marker, staged_names)

        return RunRecorder(write_row, self._staging_directory, self._environment.staging_directory)

    def _get_recorder(self, message: dict[str, Any]) -> RunRecorder:
        if (run_id := message["run_id"]) not in self._runs:
            if message.get("sweep_id") == self._environment.sweep_id and not self.selector.has_wandb_run:
                self._runs[run_id] = self._trial_run
            else:
                self._runs[run_id] = self._create_recorder({"run": len(self._further_runs) + 1})
                self._further_runs.append(self._runs[run_id])
        return self._runs[run_id]

    def handle_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "tensorboard":
            self._add_scalars(message["directory"], message["step"], message["values"])
        elif message["type"] == "csv":
            self.selector.add_logger_row("csv", HistoryRow(message["step"], message["values"]))
        else:
            self._handle_run_message(self._get_recorder(message), message)

    def _handle_run_message(self, run: RunRecorder, message: dict[str, Any]) -> None:
        selector, is_trial_run = self.selector, run is self._trial_run
        match message["type"]:
            case "start":
                self._commit_rows(run, run.history.commit_row())
                run.history = WandbHistory()
                run.record_attributes(message)
                selector.has_wandb_run |= is_trial_run
            case "ready":
                run.set_files_directory(Path(message["directory"]))
                selector.syncs_tensorboard |= is_trial_run and message["sync_tensorboard"]
            case "run":
                run.record_attributes(message)
            case "log":
                self._add_values(run, message["values"], message["step"], message["commit"])
            case "config":
                run.record_changes(message)
            case "summary":
                if (changes := run.record_changes(message)) and is_trial_run:
                    selector.add_summary(changes)
            case "define_metric":
                run.record_fields(define_metric=message["definition"])
                if is_trial_run:
                    selector.define_metric(message["definition"])
            case "files":
                run.record_saved_files(message["paths"])
            case "artifact":
                run.record_artifact(message["artifact"])
            case "use_artifact":
                run.record_fields(use_artifact=message["name"])
            case "link_artifact":
                self._warn(
                    f"The program links the artifact {message['name']} to {message['target_path']}. "
                    "A sweep uploads the artifact without the link; link the best trial's on its W&B page."
                )
            case "finish":
                run.record_final_files()
                run.record_fields(exit_code=message["exit_code"])
                self._commit_rows(run, run.history.commit_row())

    def _add_values(self, run: RunRecorder, values: dict[str, Any], step: int | None, commit: bool | None) -> None:
        if run is not self._trial_run:
            self.selector.has_metric_in_further_run |= self.selector.has_metric(values)
        elif step is None or step >= run.history.step:
            self.selector.observe_uncommitted_values(values)
        elif self.selector.has_metric(values):
            self._warn(
                f"The program logged '{self._metric}' at step {step}, after step {run.history.step}. W&B ignores such "
                "a value, and so does the sweep. Log with increasing steps, or without `step`."
            )
        self._commit_rows(run, run.history.add_values(values, step, commit))

    def _commit_rows(self, run: RunRecorder, rows: Iterable[HistoryRow]) -> None:
        for row in rows:
            run.record_row(row)
            if run is self._trial_run:
                self.selector.add_wandb_row(row)

    def _add_scalars(self, directory: str, step: int, scalars: dict[str, float]) -> None:
        for row in self._tensorboard.add_scalars(directory, step, scalars):
            self.selector.add_logger_row("tensorboard", row)
        if (name := self._tensorboard.ambiguous_name) and self.selector.source == "tensorboard":
            self._tensorboard.ambiguous_name = None
            self._warn(
                f"Several TensorBoard directories have the tag '{self._metric}', and only the first counts. "
                f"To choose another, put its directory in metric.name, as in '{name}'."
            )

    def add_output_value(self, value: float) -> None:
        """`value` is a match of `metric.pattern`."""
        if self._has_rows:
            self._trial_run.record_output_value(self._metric, value)
        self.selector.add_output_value(value)

    def report_remaining_rows(self) -> None:
        """Call when the program has exited."""
        self._commit_rows(self._trial_run, self._trial_run.history.commit_row())
        for row in self._tensorboard.commit_rows():
            self.selector.add_logger_row("tensorboard", row)
        self.selector.flush_buffered_rows()

    def report_event_files(self, paths: Iterable[Path]) -> None:
        """Report the scalars of TensorBoard event files, for a program that has exited without a report."""
        for path in paths:
            for step, scalars in read_scalars(path):
                self._add_scalars(str(path.parent), step, scalars)
        self.report_remaining_rows()

    def close_runs(self) -> None:
        """Record the uncommitted rows and the final files of runs that the program has not finished."""
        for run in (self._trial_run, *self._further_runs):
            for row in run.history.commit_row():
                run.record_row(row)
            run.record_final_files()
