"""Runs one trial's jobs in the test process, in place of the driver and the worker."""

import functools
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch

import sweeps
from sweeps.protocol.job import EpochReport, Failure, Job, JobStatus
from sweeps.storage.state import TrialRecord
from sweeps.tasks.task_workers import WorkerSetup, configure_workers
from sweeps.trial import checkpoint_policy
from sweeps.trial.loop import TrialLoop

SEED = TrialRecord(0, {}, is_baseline=False, curve=None).get_seed(7)


@dataclass
class Message:
    """A report, or the result of a job. The file names in `report` are absolute paths."""

    report: EpochReport
    status: JobStatus | None = None
    failure: Failure | None = None


class EvictingHost:
    """Makes a trial save a checkpoint and exit at each rung."""

    report_interval_seconds = math.inf

    def __init__(self):
        self.staging_directory = Path(tempfile.mkdtemp(dir=".")).absolute()
        self.messages = []

    def send_report(self, report, status=None, failure=None):
        if report.checkpoint_name:
            report.checkpoint_name = str(self.receive_checkpoint(self.staging_directory / report.checkpoint_name))
        if report.weights:
            report.weights = replace(report.weights, file_name=str(self.staging_directory / report.weights.file_name))
        self.messages.append(Message(report, status, failure))

    def receive_checkpoint(self, path):
        return path

    def begin_epoch(self):
        return None

    def wait_for_job(self, result):
        self.send_report(result.report, result.status)
        return True

    def run_job(self, task, data=None, *, start_epoch, **job_fields):
        """Run a job of trial 0, with the best score and the unit that the driver would send. Return its status."""
        history = get_history(self.messages)
        scores = [task.objective.compute_epoch_key(metrics, epoch) for epoch, metrics in history[:start_epoch]]
        if any(message.report.unit == "epoch" for message in self.messages):
            unit = "epoch"
        else:
            unit = task.unit or ("report" if history else None)
        best_score = min(scores, default=None)
        job = Job(trial=0, seed=SEED, start_epoch=start_epoch, best_score=best_score, unit=unit, **job_fields)
        loop = TrialLoop(task, job, self, data=data, device=torch.device("cpu"))
        with configure_workers(WorkerSetup()):
            loop.train()
        result = loop.finish()
        self.send_report(result.report, result.status, result.failure)
        return result.status


def train_in_jobs(task, params, stops, data=None, last_epoch=None):
    """Train one trial, evicting it at each epoch in `stops`. Return its messages."""
    host, stops = EvictingHost(), list(stops)
    start_epoch, checkpoint_path = 0, None
    while stops:
        message_count = len(host.messages)
        status = host.run_job(
            task,
            data,
            params=params,
            start_epoch=start_epoch,
            stop_epoch=stops[0],
            last_epoch=last_epoch or stops[-1],
            checkpoint_path=checkpoint_path,
        )
        if status == "restart":
            start_epoch, checkpoint_path = 0, None
        elif reports := get_checkpoint_reports(host.messages[message_count:]):
            start_epoch, checkpoint_path = stops.pop(0), reports[-1].checkpoint_name
        else:
            stops.pop(0)
    return host.messages


class SimulatedKill(BaseException):
    pass


class SavingHost(EvictingHost):
    """Makes a trial save after every epoch, and moves each checkpoint as the driver does."""

    report_interval_seconds = 0

    def receive_checkpoint(self, path):
        return path.rename(f"{path}.received")


def train_with_kill(function, *, kill_epoch, metric="loss", reuse_process=False):
    """Train `function(trial, maybe_kill)` for 6 epochs, and return its messages.

    The first `maybe_kill(kill_epoch)` ends the job without a save, so the trial's files are ahead of its checkpoint.
    """

    @sweeps.task(metric=metric, goal="minimize", epochs=6, reuse_process=reuse_process)
    def task(trial):
        function(trial, functools.partial(_raise_kill, kill_epoch))

    host = SavingHost()
    job_fields = {"params": {}, "stop_epoch": 6, "last_epoch": 6, "report_limit": 6}
    job_fields["output_directory"] = str(Path("trial-files").absolute())
    start_epoch, checkpoint_path = 0, None
    while True:
        try:
            with mock.patch.object(checkpoint_policy, "NEGLIGIBLE_SAVE_SECONDS", math.inf):
                status = host.run_job(task, start_epoch=start_epoch, checkpoint_path=checkpoint_path, **job_fields)
        except SimulatedKill:
            kill_epoch = None
            if reports := get_checkpoint_reports(host.messages):
                start_epoch, checkpoint_path = reports[-1].epochs[-1]["epoch"], reports[-1].checkpoint_name
            continue
        if status == "complete":
            return host.messages
        assert checkpoint_path, f"a job without a checkpoint ended with the status {status}"
        start_epoch, checkpoint_path = 0, None


def _raise_kill(kill_epoch, epoch):
    if epoch == kill_epoch:
        raise SimulatedKill


def get_epoch_metrics(messages):
    """Return (epoch, metrics) for every trained epoch, including repeated ones."""
    return [(epoch["epoch"], epoch["metrics"]) for message in messages for epoch in message.report.epochs]


def get_history(messages):
    """Return (epoch, metrics) for the last run of each epoch."""
    return sorted(dict(get_epoch_metrics(messages)).items())


def get_checkpoint_reports(messages):
    return [message.report for message in messages if message.report.checkpoint_name]


def get_no_checkpoint_reasons(messages):
    return [message.report.no_checkpoint_reason for message in messages if message.report.no_checkpoint_reason]


def get_pause_epochs(messages):
    return [message.report.epochs[-1]["epoch"] for message in messages if message.status == "paused"]


def read_last_weights(messages):
    saved_weights = [message.report.weights for message in messages if message.report.weights]
    return Path(saved_weights[-1].file_name).read_bytes()
