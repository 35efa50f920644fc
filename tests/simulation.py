"""Runs the real tuner and scheduler on the simulated executor, without processes or wall-clock time."""

import math

from sweeps import Float
from sweeps.executors.simulated import SimulatedExecutor
from sweeps.executors.tuner import Tuner
from sweeps.protocol.job import Failure, JobResult
from sweeps.search.rungs import compute_rung_epochs
from sweeps.search.sampler import Sampler
from sweeps.search.scheduler import Scheduler
from sweeps.space.objective import Objective
from sweeps.space.space import Space
from sweeps.storage.codec import encode_event
from sweeps.storage.config import RunConfig
from sweeps.storage.events import SweepResumed
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import Study

LINE_SPACE = {"x": Float(0, 1)}
OBJECTIVE = Objective("loss", "minimize")


def compute_quadratic_loss(params, epoch):
    return (params["x"] - 0.3) ** 2 + 1 / epoch


def make_failure(error="ValueError: no", cause=None):
    return JobResult("failed", failure=Failure(error, cause, traceback=f"Traceback\n{error}", signature=error))


class FaultyExecutor(SimulatedExecutor):
    """`fault(job, epoch, gpu_id)` may return a JobResult that replaces the epoch, or the epoch's seconds."""

    def __init__(self, loss=compute_quadratic_loss, gpu_ids=(None,), fault=lambda *_: None, seconds=lambda epoch: 1):
        super().__init__(lambda params, epoch: ({"loss": loss(params, epoch)}, seconds(epoch)), gpu_ids)
        self.fault = fault

    def train_epoch(self, worker, job, epoch):
        fault = self.fault(job, epoch, self.gpu_ids[worker])
        if isinstance(fault, JobResult):
            return fault, 0.1
        payload, seconds = super().train_epoch(worker, job, epoch)
        return payload, fault or seconds


class EventRecorder(Recorder):
    """Keeps each event in `events`, as its journal record."""

    def __init__(self, study, clock):
        super().__init__(study, clock)
        self.events, self.deleted_trials = [], set()

    def record_event(self, event):
        self.events.append(encode_event(event) | {"t": self.clock()})
        super().record_event(event)

    def retain_checkpoints(self, numbers):
        self.deleted_trials |= {trial.number for trial in self.study.trials} - set(numbers)
        super().retain_checkpoints(numbers)


class Simulation:
    def __init__(
        self,
        trials,
        space=LINE_SPACE,
        epochs=9,
        eta=3,
        seed=0,
        method="bayes",
        grid=(),
        target=None,
        objective=OBJECTIVE,
    ):
        self.space = space if isinstance(space, Space) else Space(space)
        self.rungs = compute_rung_epochs(1, eta, epochs)
        self.trials, self.target = trials, target
        self.sampling = {"method": method, "grid": list(grid), "seed": seed, "eta": eta}
        self.study = Study(objective, epochs)
        self.executor = None
        self.recorder = EventRecorder(self.study, lambda: self.executor.now)

    def make_scheduler(self, study):
        has_baseline = self.space.has_baseline and self.sampling["method"] != "grid"
        baseline = self.space.get_baseline() if has_baseline else None
        sampler = Sampler(self.space, **self.sampling)
        return Scheduler(study, sampler, rungs=self.rungs, trials=self.trials, baseline=baseline, target=self.target)

    def run_sweep(self, executor=None, seconds=math.inf, on_iteration=lambda: None, retried=(), **tuner_options):
        """Run the sweep, or resume it if it has run before."""
        self.executor = executor or FaultyExecutor()
        self.scheduler = self.make_scheduler(self.study)
        run_config = RunConfig(trials=self.trials, deadline=None, keep=1)
        self.recorder.record_event(SweepResumed(run_config=run_config, retried_trials=list(retried)))
        self.tuner = Tuner(self.recorder, self.scheduler, self.executor, deadline=seconds, **tuner_options)
        self.reason = self.tuner.run_trials(on_iteration)
        return self.study

    @property
    def jobs(self):
        return [event for event in self.recorder.events if event["event"] == "leg"]

    def get_trials_in_state(self, *states):
        return [trial.number for trial in self.study.trials if trial.state in states]
