"""Collects a trial's metrics into epochs, for the next report to the driver."""

import math
import time
from collections.abc import Callable
from typing import NoReturn

import torch

from sweeps.errors import TrialUsageError, is_misspelled, suggest_name
from sweeps.protocol.job import EpochReport, Failure, JobStatus
from sweeps.space.objective import Objective, Reduction
from sweeps.storage.events import Epoch
from sweeps.storage.paired_comparison import ExampleOutcomes
from sweeps.tasks.task import Unit
from sweeps.trial.best_weights import BestWeights
from sweeps.trial.checkpoint_policy import CheckpointPolicy
from sweeps.trial.metrics import make_missing_metric_error, replace_non_finite

EndJob = Callable[[JobStatus, Failure | None], NoReturn]


class EpochRecorder:
    """Scores each epoch for `best_weights`, times it for `policy`, and calls `end_job` if a metric diverges."""

    def __init__(
        self, objective: Objective, unit: Unit, best_weights: BestWeights, policy: CheckpointPolicy, end_job: EndJob
    ) -> None:
        self.objective, self.unit, self.end_job = objective, unit, end_job
        self._best_weights, self._policy = best_weights, policy
        self.report = EpochReport()  # not sent yet
        self.finished_epoch = 0
        self.open_epoch: int | None = None
        self.start_time = time.monotonic()  # of the current epoch, advanced by any time that is not training
        self.epoch_metrics: dict[str, float] = {}
        self.latest_metrics: dict[str, float] = {}  # of all reports
        self.outcomes: ExampleOutcomes | None = None
        self._step: float | None = None
        self._has_summary = False

    def record_step(self, step: float | None) -> None:
        """Keep the highest step, since a script may count again from 0, as for each fold."""
        if step is not None and math.isfinite(step):
            self._step = step if self._step is None else max(step, self._step)

    def record_summary(self, summary: Reduction | None) -> None:
        if summary and not self._has_summary:
            self.report.summary, self._has_summary = summary, True

    def _has_value(self, metrics: dict[str, float]) -> bool:
        return math.isfinite(metrics.get(self.objective.metric, math.nan))

    def record_metrics(self, values: dict[str, float]) -> None:
        """Add `values` to the open epoch."""
        assert self.open_epoch
        has_score = self._best_weights.best_score is not None or self._has_value(self.epoch_metrics)
        is_before_training = self.unit == "report" and self.open_epoch == 1
        if not is_before_training and (name := self.objective.find_diverged_metric(values, has_score=has_score)):
            self.end_job("diverged", Failure(f"{name} was {values[name]} at {self.unit} {self.open_epoch}"))
        self.epoch_metrics |= values
        if self._has_value(values):
            start_time = time.monotonic()
            self._best_weights.record_score(self.objective.compute_epoch_key(self.epoch_metrics, self.open_epoch))
            self.start_time += time.monotonic() - start_time

    def close_epoch(self) -> None:
        assert self.open_epoch
        epoch = self.finished_epoch = self.open_epoch
        metrics, self.epoch_metrics = self.epoch_metrics, {}
        self.open_epoch = None
        if self._has_value(metrics):
            is_best = self._best_weights.end_epoch(epoch, self.objective.compute_epoch_key(metrics, epoch), self.report)
            if self._best_weights.has_unsaved_weights:  # the score must be that of the exported weights
                self.record_summary("best")
            if is_best and self.outcomes:
                self.report.example_outcomes = epoch, self.outcomes
        elif (
            self.objective.metric not in self.latest_metrics
            and not self._best_weights.best_score
            and is_misspelled(self.objective.metric, metrics)
        ):
            raise make_missing_metric_error(f"Epoch {epoch} ended", self.objective.metric, self.latest_metrics)
        seconds = time.monotonic() - self.start_time
        self._policy.unsaved_seconds += seconds
        self.start_time += seconds
        values = replace_non_finite(metrics)
        record = Epoch(epoch=epoch, metrics=values, seconds=round(seconds, 5), threads=torch.get_num_threads())
        if name := self.objective.step:  # `trial.report` renames a value that is called "epoch"
            self.record_step(self.latest_metrics.get("own_epoch" if name == "epoch" else name))
        if name or self._step is not None:
            record["step"] = self._step or 0
        self.report.epochs.append(record)

    def record_as_epoch(self, values: dict[str, float]) -> None:
        self.open_epoch = self.finished_epoch + 1
        self.record_metrics(values)
        self.close_epoch()

    def exit_loop(self) -> None:
        """Close the open epoch if it has the sweep's metric, and otherwise discard it."""
        if self.open_epoch and self.objective.metric in self.epoch_metrics:
            self.close_epoch()
        self.open_epoch = None
        self._best_weights.remove_hooks()

    def complete_trial(self) -> None:
        """Call when the task's function returns. Raise TrialUsageError if no epoch had the sweep's metric."""
        self.exit_loop()
        metric, step = self.objective.metric, self.objective.step
        if not metric:
            self.record_as_epoch({})  # the whole run, so that its duration is recorded
        elif self._best_weights.best_score is None:
            if not math.isfinite(self.latest_metrics.get(metric, 0)):
                self.end_job("diverged", Failure(f"{metric} was {self.latest_metrics[metric]} at every {self.unit}"))
            self.report.epochs.clear()
            raise make_missing_metric_error("The task returned", metric, self.latest_metrics)
        elif step and self._step is None:
            raise TrialUsageError(
                f"The trial ended without reporting '{step}', which is the step of '{metric}'. "
                f"{suggest_name(step, self.latest_metrics)} Report it, or correct or remove the metric's `step`."
            )

    def pop_report(self) -> EpochReport:
        report, self.report = self.report, EpochReport()
        report.unit = self.unit
        report.results = replace_non_finite(report.results)
        return report
