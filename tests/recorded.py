"""Writes a sweep directory of any size with the real tuner and writer, using a formula instead of training."""

import contextlib
import dataclasses
import io
import json
import math
import time

import sweeps
from sweeps.config.builders import build_run_config, build_sweep_config
from sweeps.config.options import Options
from sweeps.config.resolution import resolve_options
from sweeps.config.search_setup import create_scheduler
from sweeps.config.sweep_file import SweepFile
from sweeps.errors import TrialsFailedError
from sweeps.executors.simulated import SimulatedExecutor
from sweeps.executors.tuner import Tuner
from sweeps.protocol.job import Failure, JobResult
from sweeps.reporting.importance import compute_importances
from sweeps.storage.events import SweepFinished, SweepStopped
from sweeps.storage.writer import Writer
from sweeps.tasks.loader import FoundTask

UNSAFE_TEXT = "</script><img src=x onerror=document.title='hacked'>"
SPACE = {
    "lr": sweeps.Float(1e-4, 1e-2, log=True),
    "noise": sweeps.Float(0, 1),
    "kind": sweeps.Choice(["=SUM(1)", UNSAFE_TEXT, "[bold]\x1b[2J"]),
    "extra": sweeps.Int(1, 3, when={"kind": "=SUM(1)"}),
}


class FormulaExecutor(SimulatedExecutor):
    def __init__(self, loss, fails):
        super().__init__(lambda params, epoch: ({"loss": loss(params, epoch)}, 1))
        self.loss, self.fails = loss, fails

    def train_epoch(self, worker, job, epoch):
        if math.isnan(self.loss(job.params, epoch)):
            return JobResult("diverged", failure=Failure("loss was nan")), 1
        if not self.fails(job.trial):
            return super().train_epoch(worker, job, epoch)
        report, seconds = self.make_report(job, epoch)
        return JobResult("failed", report, Failure(UNSAFE_TEXT, signature="unsafe")), seconds


def compute_monotonic_loss(params, epoch):
    return 1 / epoch - math.log10(params["lr"])


def record_sweep(directory, trials, space=SPACE, loss=compute_monotonic_loss, seed=0, fails=lambda trial: trial == 3):
    """By default the best `lr` is above its range, and no other parameter affects the loss."""
    task = sweeps.task(space=space, metric="loss", goal="minimize", epochs=9)(lambda trial: trial.epochs())
    found_task, options = FoundTask(task=task, name="formula"), Options(trials=trials, seed=seed)
    resolved = resolve_options(found_task, options, SweepFile(), "cpu")
    data_fields = {"image_size": None, "fingerprint": None, "unseen_holdout": False, "initial_weights_name": None}
    config = build_sweep_config(resolved, found_task, directory, **data_fields)
    config = dataclasses.replace(config, name=UNSAFE_TEXT, unit="epoch", detects_unit=False, learns_length=False)
    config = dataclasses.replace(config, task_file={"absolute": "", "relative": "task.py"})  # not a notebook's task
    run_config = build_run_config(options)
    with Writer.create(directory, config, run_config, None, time.monotonic()) as writer:
        config = dataclasses.replace(config, method="bayes" if trials < 100 else "random")
        tuner = Tuner(writer, create_scheduler(writer.study, config, run_config), FormulaExecutor(loss, fails))
        with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(TrialsFailedError):
            reason = tuner.run_trials()
            writer.record_event(SweepFinished(reason=reason, importance=compute_importances(writer.sweep)))
        if not writer.sweep.end_event:
            writer.record_event(SweepStopped(state="failed"))
    return directory


def truncate_journal(directory, is_last_event):
    """Delete the events after the first for which `is_last_event` is true."""
    lines = (directory / "journal.jsonl").read_text().splitlines(keepends=True)
    last_index = next(index for index, line in enumerate(lines) if is_last_event(json.loads(line)))
    (directory / "journal.jsonl").write_text("".join(lines[: last_index + 1]))
