"""Chooses one source of the metric for a trial, since a program often logs the same values to several."""

import fnmatch
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sweeps.errors import suggest_name
from sweeps.programs.history import HistoryRow, flatten_numbers
from sweeps.space.objective import Objective, Reduction

Source = Literal["wandb", "summary", "tensorboard", "csv", "output"]
SUMMARY_SUFFIX = re.compile(r"\.(min|max|last|best|mean|first)$")  # what W&B's `define_metric` adds to a name
MAX_LISTED_NAMES = 40


def get_metric_names(metric: str) -> tuple[str, ...]:
    """Return the names under which `metric` may be logged: its own, and that without a suffix such as `.max`."""
    return metric, SUMMARY_SUFFIX.sub("", metric)


@dataclass(frozen=True, kw_only=True)
class MetricReport:
    """The numbers of one history row, summary update or output line.

    Attributes:
        values: the numbers by name. It includes the metric only if this counts as a report of it.
        step: the program's progress, if it logs any.
        summary: what the suffix of the metric's name, or else `define_metric(summary=...)`, asks for.
    """

    values: dict[str, float]
    step: float | None
    summary: Reduction | None


class MetricSelector:
    """Passes on reports. The first source that gives the metric remains its only source.

    While the trial has a W&B run that does not sync TensorBoard, that run takes precedence: TensorBoard and CSV rows
    are buffered, and count only if the program exits without logging the metric to W&B.

    Args:
        objective: that of the sweep. Its metric is empty if it has none.
        has_pattern: whether `metric.pattern` is the only source.
        send_report: receives each report, and may block or raise at a rung.
        record_row: receives each TensorBoard or CSV row that belongs in the history of the trial's run.
    """

    def __init__(
        self,
        objective: Objective,
        has_pattern: bool,
        send_report: Callable[[MetricReport], None],
        record_row: Callable[[HistoryRow], None],
    ) -> None:
        self._objective = objective
        self._metric, self._metric_names = objective.metric, get_metric_names(objective.metric)
        self._send_report, self._record_row = send_report, record_row
        self._buffered_rows: dict[Source, list[HistoryRow]] = {}
        self._latest_numbers: dict[str, float] = {}
        self._definition: dict[str, Any] = {}
        self.source: Source | None = "output" if has_pattern else None
        self.has_reported = self.has_wandb_run = self.syncs_tensorboard = False
        self.has_metric_in_further_run = False
        self.assigned_value: float | None = None  # in `run.summary`
        self._first_summary: Mapping[str, Any] | None = None  # held back, since it may be only an initial value

    def define_metric(self, definition: Mapping[str, Any]) -> None:
        """`definition` has the arguments of `run.define_metric`."""
        fields = {name: value for name, value in definition.items() if value is not None}
        if definition["name"] in self._metric_names:
            self._definition |= fields
        elif any(fnmatch.fnmatchcase(name, definition["name"]) for name in self._metric_names):
            self._definition = fields | self._definition  # an exact name takes precedence over a pattern

    def has_metric(self, values: Mapping[str, Any]) -> bool:
        return any(name in self._metric_names for name, _ in flatten_numbers(values))

    def observe_uncommitted_values(self, values: Mapping[str, Any]) -> None:
        """W&B becomes the source as soon as the metric is logged, although its row may be committed later."""
        if self.source is None and self.has_metric(values):
            self._select_source("wandb")

    def add_output_value(self, value: float) -> None:
        self._report_values("output", {self._metric: value}, None)

    def add_summary(self, values: Mapping[str, Any]) -> None:
        if self.source != "output":
            self.assigned_value = dict(flatten_numbers(values)).get(self._metric, self.assigned_value)
        if self.source is None and self.has_metric(values):
            if self._first_summary is None and not self.has_reported:
                self._first_summary = values
                return
            self._report_first_summary()
        self._report_values("summary", values, None)

    def _report_first_summary(self) -> None:
        if values := self._first_summary:
            self._first_summary = None
            self._report_values("summary", values, None)

    def _select_source(self, source: Source) -> None:
        """Discard what other sources have given, including an initial value in `run.summary`."""
        self.source, self._buffered_rows, self._first_summary, self.assigned_value = source, {}, None, None

    def add_wandb_row(self, row: HistoryRow) -> None:
        self._report_values("wandb", row.values, row.step)

    def add_logger_row(self, source: Source, row: HistoryRow) -> None:
        """`source` is "tensorboard" or "csv"."""
        self._latest_numbers |= row.values
        if source == self.source or (source == "tensorboard" and self.syncs_tensorboard):
            self._record_row(row)
            self._report_values(source, row.values, row.step)
        elif self.source is None:
            self._buffered_rows.setdefault(source, []).append(row)
            if not self.has_wandb_run and self.has_metric(row.values):
                self._select_buffered_source(source)

    def flush_buffered_rows(self) -> None:
        """Call when the program has exited."""
        for source, rows in list(self._buffered_rows.items()):
            if self.source is None and (not self._metric or any(self.has_metric(row.values) for row in rows)):
                assigned_value = self.assigned_value  # it may follow these rows
                self._select_buffered_source(source)
                self.assigned_value = assigned_value
        self._report_first_summary()

    def _select_buffered_source(self, source: Source) -> None:
        rows = self._buffered_rows[source]
        self._select_source(source)
        for row in rows:
            self.add_logger_row(source, row)

    def _report_values(self, source: Source, logged_values: Mapping[str, Any], step: int | None) -> None:
        numbers = dict(flatten_numbers(logged_values))
        self._latest_numbers |= numbers
        has_suffix = self._metric not in numbers
        value = numbers.pop(self._metric, numbers.get(self._metric_names[1]))
        values = {name: number for name, number in numbers.items() if math.isfinite(number)}  # only the metric diverges
        if value is not None and self.source is None and source != "summary":
            self._select_source(source)
        if value is not None and self.source in (source, None):
            values[self._metric], self.has_reported = value, True
        if self._metric not in values:
            self._send_report(MetricReport(values=values, step=None, summary=None))
            return
        kinds = self._metric.rpartition(".")[2] if has_suffix else self._definition.get("summary", "")
        summary = self._choose_summary(kinds.split(","))
        self._send_report(MetricReport(values=values, step=self._find_step(source, step), summary=summary))

    def _choose_summary(self, kinds: list[str]) -> Reduction | None:
        """Of several of W&B's summaries, prefer the one that agrees with the goal."""
        best, worst = ("min", "max") if self._objective.goal == "minimize" else ("max", "min")
        reductions: dict[str, Reduction] = {
            best: "best", "best": "best", "last": "last", "copy": "last", "mean": "mean",
            worst: "worst", "first": "first",
        }  # fmt: skip
        return next((reduction for kind, reduction in reductions.items() if kind in kinds), None)

    def _find_step(self, source: Source, row_step: int | None) -> float | None:
        """`row_step` is W&B's own step, which by default only counts rows, or that of a TensorBoard or CSV row."""
        row_step_names = ["_step"] if source == "wandb" else ["_step", "step", "global_step"]
        numbers = self._latest_numbers | ({} if row_step is None else dict.fromkeys(row_step_names, row_step))
        if self._objective.step:
            return numbers.get(self._objective.step)
        names = (self._definition.get("step_metric"), "global_step", "_step")
        return next((numbers[name] for name in names if name in numbers), None)

    def describe_missing_metric(self) -> str:
        """Return the error message for a program that has exited without a report."""
        if self.has_metric_in_further_run:
            return (
                f"The program logged '{self._metric}' only to further W&B runs, such as those of folds. "
                "Log it to the trial's own run, the one with the id WANDB_RUN_ID."
            )
        if not self._latest_numbers:
            return (
                f"The program ended without logging '{self._metric}', or any number, to W&B, TensorBoard or "
                "Lightning's CSV logger. Log it with wandb.log, or give metric.pattern to read it from the output. "
                "A command that sets PYTHONPATH must keep what is in it."
            )
        names = ", ".join(list(self._latest_numbers)[:MAX_LISTED_NAMES])
        hint = suggest_name(self._metric, self._latest_numbers).partition("Choose")[0].strip()
        sentences = [f"The program ended without logging '{self._metric}'.", f"It logged {names}.", hint]
        return " ".join(filter(None, [*sentences, "Correct the sweep file's metric.name."]))
