"""Runs a trial's function, sends its epochs to the driver, and pauses it at each rung."""

import contextlib
import functools
import inspect
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, override

import torch

from sweeps.errors import TrialExit, TrialUsageError
from sweeps.protocol.job import EpochReport, Failure, Invalidation, Job, JobResult, JobStatus
from sweeps.space.objective import Reduction
from sweeps.space.parameters import Parameter
from sweeps.storage.paired_comparison import ExampleOutcomes
from sweeps.tasks.context import FrameworkState, SaveFunction, TrialContext
from sweeps.tasks.task import Task
from sweeps.tasks.trial import Parameters, Trial
from sweeps.trial.best_weights import BestWeights
from sweeps.trial.checkpoint import Checkpoint, extract_framework_archive, write_framework_archive
from sweeps.trial.checkpoint_policy import CheckpointPolicy, describe_unsaved_state
from sweeps.trial.epoch_recorder import EpochRecorder
from sweeps.trial.frames import get_user_frames, get_variables
from sweeps.trial.host import Followers, TrialHost
from sweeps.trial.libraries import is_trusted_library
from sweeps.trial.metrics import convert_metric
from sweeps.trial.model_observer import ModelObserver
from sweeps.trial.recovery import Recovery
from sweeps.trial.report_counter import ReportCounter
from sweeps.trial.rng_state import seed_everything
from sweeps.trial.state_check import StateCheck
from sweeps.trial.threads import set_thread_count
from sweeps.trial.weights import select_models


def create_trial(job: Job, data: Any, device: torch.device, context: TrialContext) -> Trial:
    params = Parameters(job.params)
    return Trial(
        number=job.trial,
        params=params,
        device=device,
        data=data,
        last_epoch=job.last_epoch,
        context=context,
        repeat=job.repeat,
    )


class TrialLoop(TrialContext):
    """The context of a trial in a sweep, on rank 0. It serves successive jobs of that trial."""

    def __init__(
        self,
        task: Task,
        job: Job,
        host: TrialHost,
        *,
        data: Any,
        device: torch.device,
        followers: Followers | None = None,
    ) -> None:
        super().__init__(job.last_epoch)
        self._task, self._job, self._host = task, job, host
        self._objective = task.objective
        self._followers = followers or Followers()
        self._trial = create_trial(job, data, device, self)
        self.seed, self.checkpoint_path, self.thread_count = job.seed, job.checkpoint_path, job.thread_count
        self.staging_directory, self.tracking = host.staging_directory, job.tracking
        self.tentative_names = job.tentative_names
        self._applied_thread_count = 0
        self._create_pause_context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._cleanup = contextlib.ExitStack()

        self.status: JobStatus | None = None  # set when the job ends
        self._failure: Failure | None = None
        self._last_send_time = time.monotonic()
        self._iterator: weakref.ref[Any] | None = None  # weak, so that `break` closes the generator immediately

        self._kept_model: torch.nn.Module | None = None
        self._best_weights = BestWeights(host.staging_directory)
        self._policy = CheckpointPolicy(host.staging_directory)
        unit = task.unit or job.unit
        self._recorder = EpochRecorder(
            task.objective, unit or "report", self._best_weights, self._policy, self._end_job
        )
        self._counter = ReportCounter(job, self._recorder, is_unit_known=bool(unit))
        verifies = bool(host.staging_directory) and not task.reuse_process
        self._recovery = Recovery(job.output_directory, TrialLoop.train.__code__, verifies=verifies)
        self._extra_checkpoint_path: str | None = None  # of the state that a framework's checkpoint omits
        self._has_framework = self._are_checkpoints_disabled = False
        self._loop_variables: set[str] = set()  # assigned only by the loop, and so unset after a restore

    def train(self) -> None:
        """Call the task's function, and let its exceptions propagate. Call `finish` afterwards."""
        self._apply_thread_count()
        seed_everything(self.seed)
        if self.checkpoint_path and self._recorder.unit == "report":
            archive = extract_framework_archive(self.checkpoint_path)
            self.checkpoint_path, self._extra_checkpoint_path = self._cleanup.enter_context(archive)
        if self.checkpoint_path:
            self._recovery.monitor_setup()
        try:
            try:
                with torch.enable_grad():
                    self._task.function(self._trial)
            except SystemExit as error:
                if error.code:
                    raise RuntimeError(f"the task called sys.exit({error.code!r})") from error
            if not self.status:
                self._complete_trial()
        except TrialExit:
            self.status = self.status or "cancelled"
        except Exception as error:
            if not (reason := self._explain_resume_error(error)):
                raise
            self.status, self._failure = "restart", None
            self._recorder.report = EpochReport(no_checkpoint_reason=reason)
        finally:
            self._recovery.close()
            self._best_weights.set_observer(None)
            self._kept_model = self._policy.save_function = None  # release the function's objects
            self._cleanup.close()

    def finish(self, error_result: JobResult | None = None) -> JobResult:
        """Save the best weights and return the job's result, with the status of `error_result` if there is one."""
        if error_result:
            self.status, self._failure = error_result.status, error_result.failure
            if reason := error_result.report.no_checkpoint_reason:
                self._recorder.report.no_checkpoint_reason = reason
        assert self.status
        if self.status not in ("diverged", "restart"):
            self._best_weights.save_weights(self._recorder.report)
        return JobResult(self.status, self._recorder.pop_report(), self._failure)

    @override
    def iter_epochs(self, stateful_objects: dict[str, Any]) -> Iterator[int]:
        if self._iterator is not None:
            raise TrialUsageError("trial.epochs was called twice. Use one loop, and branch on the epoch's number.")
        iterator = self._generate_epochs(stateful_objects)
        self._iterator = weakref.ref(iterator)
        if self._recorder.unit == "report":
            self._counter.switch_to_epochs()
            if self._kept_model is not None and self._best_weights.best_score is not None:
                self.keep_model(self._kept_model)  # the observer must see the real first epoch
            self._best_weights.reset_best(None)
            self._send_report()  # with the new unit
        return iterator

    @override
    def report_metrics(self, metrics: dict[str, Any], save_checkpoint: SaveFunction | None = None) -> None:
        if self.status:  # called from a `finally` block, or after the task caught TrialExit
            raise TrialExit
        self._restart_if_inexact()
        if self._recorder.unit == "report" and "epoch" in metrics:
            metrics = {"own_epoch" if name == "epoch" else name: value for name, value in metrics.items()}
        values = {name: convert_metric(name, value) for name, value in metrics.items()}
        self._recorder.latest_metrics |= values
        has_metric = self._objective.metric in values
        if self._recorder.open_epoch is not None:
            self._recorder.record_metrics(values)
        elif self._recorder.unit == "epoch":
            self._recorder.report.results |= values
            if has_metric and not self._iterator:
                self._counter.defer_report(self._recorder.report.results)
        elif has_metric:
            self._set_framework_save_function(save_checkpoint)
            self._counter.count_report(values)
            if not self._counter.is_unit_undecided:
                self._pause_or_send()
            self._begin_epoch()
        else:
            self._recorder.epoch_metrics |= values
            if self._is_send_due():
                self._send_report()  # as a heartbeat

    @override
    def describe_next_report(self, *, step: float | None, summary: Reduction | None = None) -> None:
        self._recorder.record_step(step)
        self._recorder.record_summary(summary)

    @override
    def record_final_value(self, value: float) -> None:
        self._recorder.report.results[self._objective.metric] = value

    @override
    def describe_trial(
        self, params: Mapping[str, tuple[Any, Parameter]], user_attrs: Mapping[str, Any], *, is_urgent: bool = False
    ) -> None:
        self._recorder.report.params |= params
        self._recorder.report.user_attrs |= user_attrs
        if is_urgent:
            self._send_report()

    @override
    def prune_trial(self, reason: str) -> NoReturn:
        self._end_job("pruned", Failure(reason))

    @override
    def keep_model(self, model: Any, *, observes_calls: bool = True) -> None:
        if not isinstance(model, torch.nn.Module):
            type_name = type(model).__name__
            raise TrialUsageError(f"trial.keep takes a torch module, not a {type_name}. Save others in trial.folder.")
        self._kept_model = model
        observes_calls = observes_calls and not self._recorder.finished_epoch
        self._best_weights.set_observer(ModelObserver({"model": model}, dict, observes_calls=observes_calls))

    @override
    def capture_weights(self, model: Any) -> None:
        self._best_weights.capture_weights(model)

    @override
    def record_outcomes(self, outcomes_by_metric: Mapping[str, ExampleOutcomes]) -> None:
        self._recorder.outcomes = outcomes_by_metric.get(self._objective.metric)

    @override
    def get_output_directory(self) -> Path:
        if not self._output_directory:
            path = Path(self._job.output_directory or self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            if not self.checkpoint_path and self._job.rank_count == 1:  # remove the files of an earlier attempt
                shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True, exist_ok=True)
            self._output_directory = path
        return self._output_directory

    @override
    def begin_framework_loop(self, state: FrameworkState) -> None:
        if self._recorder.unit == "epoch":
            return
        self._counter.begin_framework_loop(is_bounded=state.is_bounded)
        if self._has_framework:
            if state.is_resumed:
                self.restart_trial("it passes trial.checkpoint to more than one training run")
            self.disable_checkpoints("it has more than one training run")
            return
        self._has_framework = True
        if self.checkpoint_path and not state.is_resumed:  # its output files are those of the checkpoint's epoch
            self.restart_trial("it does not pass trial.checkpoint to the framework")
        if not self._host.staging_directory or self._job.rank_count > 1:
            return
        frames = get_user_frames(inspect.currentframe(), TrialLoop.train.__code__)
        frames = [frame for frame in frames if not is_trusted_library(frame.f_globals.get("__name__", ""))]
        trial = self._trial
        variables = get_variables(frames) | dict(state.get_other_objects())
        checkpoint = Checkpoint(state.extra_objects, variables, trial.state, trial.device, state.saved_objects)
        self._load_checkpoint(checkpoint, self._extra_checkpoint_path)
        if self._recovery.verifies:
            self._recovery.begin_loop(StateCheck(checkpoint.saved_objects, frames, None, trial, state))
            self._restart_if_inexact()

    @override
    def is_save_due(self) -> bool:
        if self._are_checkpoints_disabled or (self._recorder.unit == "report" and self._job.rank_count > 1):
            return False  # a framework's checkpoint needs a call on every rank
        return self._policy.is_save_due(time.monotonic() - self._recorder.start_time)

    @override
    def disable_checkpoints(self, reason: str) -> None:
        if not self._are_checkpoints_disabled and not self._task.reuse_process:
            self._are_checkpoints_disabled = True
            self._recorder.report.no_checkpoint_reason = reason

    @override
    def restart_trial(self, reason: str) -> NoReturn:
        self._recorder.report = EpochReport(no_checkpoint_reason=reason)
        self._end_job("restart")

    @override
    def get_common_directories(self) -> tuple[Path, Path] | None:
        if self._job.node_directory:
            return Path(self._job.node_directory), Path(self._job.node_directory)
        staging_directory = self._host.staging_directory
        return (staging_directory, staging_directory.parent) if staging_directory else None

    @override
    def invalidate_trials(self, numbers: Collection[int], reason: str, *, is_fatal: bool) -> None:
        includes_sender, other_trials = self._job.trial in numbers, sorted(set(numbers) - {self._job.trial})
        self._recorder.report.invalidation = Invalidation(
            reason=reason, includes_sender=includes_sender, other_trials=other_trials, is_fatal=is_fatal
        )
        if is_fatal or includes_sender:
            self._end_job("cancelled")
        self._send_report()

    @override
    def set_pause_context(self, create_context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._create_pause_context = create_context

    @override
    def log_warning(self, text: str) -> None:
        self._recorder.report.warning = text

    @override
    def log_row(self, row: dict[str, Any], staged_names: Sequence[str]) -> None:
        self._recorder.report.logged_rows.append(row)
        self._recorder.report.logged_file_names += staged_names

    # Epochs.

    def _generate_epochs(self, stateful_objects: dict[str, Any]) -> Iterator[int]:
        self._begin_loop(stateful_objects)
        while self._recorder.finished_epoch < self._job.last_epoch:
            self._begin_epoch()
            self._recorder.open_epoch = self._recorder.finished_epoch + 1
            try:
                yield self._recorder.open_epoch
            except GeneratorExit:  # `break`: later reports do not belong to this epoch
                self._followers.exit_loop()
                self._recorder.exit_loop()
                raise
            self._recorder.close_epoch()
            self._restart_if_inexact()
            if self._recorder.finished_epoch < self._job.last_epoch:
                self._pause_or_send()
            else:  # save no checkpoint, so that no job starts with nothing left to train
                self._recorder.exit_loop()
                self._send_report()

    def _begin_loop(self, stateful_objects: dict[str, Any]) -> None:
        """Restore any checkpoint, and start checking for state that the next one would lack."""
        start_time = time.monotonic()
        frames = get_user_frames(inspect.currentframe(), TrialLoop.train.__code__)
        checkpoint = Checkpoint(stateful_objects, get_variables(frames), self._trial.state, self._trial.device)
        self._policy.save_function = self._followers.wrap_save_function(self._recovery.save_checkpoint)
        self._recorder.epoch_metrics = {}
        self._load_checkpoint(checkpoint, self.checkpoint_path)
        if self._host.staging_directory:
            self._policy.estimate_save_time(checkpoint.count_bytes())
            if self._kept_model is None:
                name = self._task.model_argument
                read_variables = dict if name else functools.partial(get_variables, frames)
                observer = ModelObserver(select_models(stateful_objects, name), read_variables, observes_calls=not name)
                self._best_weights.set_observer(observer)
        if self._recovery.verifies:
            check = StateCheck(checkpoint.saved_objects, frames, self._iterator and self._iterator(), self._trial)
            if self.checkpoint_path:
                self._loop_variables = check.find_loop_variables()
            self._recovery.begin_loop(check)
            self._restart_if_inexact()
        self._recorder.start_time += time.monotonic() - start_time

    def _begin_epoch(self) -> None:
        self.thread_count = self._host.begin_epoch() or self.thread_count
        self._apply_thread_count()
        self._followers.start_step(self._recorder.unit)

    def _apply_thread_count(self) -> None:
        """Set the next epoch's thread count only if it has changed, so that a task may set its own."""
        past_counts = self._job.past_thread_counts
        is_repeat = self._recorder.finished_epoch < len(past_counts)
        thread_count = past_counts[self._recorder.finished_epoch] if is_repeat else self.thread_count
        if thread_count != self._applied_thread_count:
            set_thread_count(thread_count)
            self._applied_thread_count = thread_count

    def _complete_trial(self) -> None:
        """Called when the function returns: after its loop, after `break`, or without a loop."""
        self._restart_if_inexact()
        if self._iterator is None:
            self._counter.count_deferred_reports()
            self._recorder.report.results |= self._recorder.epoch_metrics
        self._recorder.complete_trial()
        self.status = "complete"

    # Communication with the driver.

    def _pause_or_send(self) -> None:
        """Pause at the first epoch from `stop_epoch` on that has the metric. Otherwise send a report if one is due."""
        epoch = self._recorder.report.epochs[-1]
        if self.can_pause and self._objective.metric in epoch["metrics"] and self._job.should_pause(epoch):
            self._pause_job()
        elif self._is_send_due() or self._recorder.finished_epoch == self._job.save_epoch:
            if self.is_save_due() and not self._policy.has_staged_checkpoint():
                self._save_checkpoint()
            self._send_report()
        self._recorder.start_time = time.monotonic()

    def _pause_job(self) -> None:
        if self._task.reuse_process and self._policy.save_function:
            self._save_checkpoint()
            self._end_job("paused")
        if self.is_save_due():
            self._save_checkpoint()
        if self._trial.device.type == "cuda":
            self._host.send_report(EpochReport())  # measures a program's peak, before it releases its cached memory
        can_save = bool(self._policy.save_function)
        result = JobResult("paused", self._recorder.pop_report(), process_state="paused", can_save=can_save)
        with self._create_pause_context():
            reply = self._host.wait_for_job(result)
        if not isinstance(reply, Job):
            if reply and self._policy.unsaved_seconds:
                self._save_checkpoint()
            self._best_weights.reset_best(self._best_weights.best_score)  # so that `finish` saves nothing
            self._end_job("cancelled")
        self._job, self.thread_count = reply, reply.thread_count
        self._last_send_time = time.monotonic()

    def _is_send_due(self) -> bool:
        return time.monotonic() - self._last_send_time >= self._host.report_interval_seconds

    def _send_report(self) -> None:
        self._host.send_report(EpochReport() if self._counter.is_unit_undecided else self._recorder.pop_report())
        self._last_send_time = time.monotonic()

    def _end_job(self, status: JobStatus, failure: Failure | None = None) -> NoReturn:
        self.status, self._failure = status, failure
        self._recorder.open_epoch = None
        self._followers.stop_ranks()  # before unwinding, since this rank's `finally` blocks may wait for them
        raise TrialExit

    # Checkpoints.

    def _set_framework_save_function(self, save_framework_state: SaveFunction | None) -> None:
        self._policy.save_function = None
        is_enabled = self._has_framework and not self._are_checkpoints_disabled and self._job.rank_count == 1
        if save_framework_state and is_enabled:
            self._policy.save_function = functools.partial(
                write_framework_archive, save_framework_state, self._recovery.save_checkpoint
            )

    def _save_checkpoint(self) -> None:
        self._policy.save_checkpoint(self._recorder.report, self._best_weights.save_weights, self._find_unsaved_state)

    def _find_unsaved_state(self) -> list[str]:
        names = self._recovery.find_unsaved_state()
        if self._recovery.verifies and self._output_directory and self._job.is_remote and not self._has_framework:
            names.append("trial.folder, on another machine")
        return names

    def _load_checkpoint(self, checkpoint: Checkpoint, path: str | None) -> None:
        self._recovery.load_checkpoint(checkpoint, path)
        self._restart_if_inexact()
        if path:
            self._recorder.finished_epoch = self._job.start_epoch
            self._best_weights.reset_best(self._job.best_score)

    def _restart_if_inexact(self) -> None:
        if reason := self._recovery.get_restart_reason():
            self.restart_trial(reason)

    def _explain_resume_error(self, error: Exception) -> str | None:
        """Return a reason to restart, if `error` may be the result of resuming from a checkpoint."""
        unset_names = [name for name in self._loop_variables if f"'{name}'" in str(error)]
        if isinstance(error, NameError) and unset_names:
            return describe_unsaved_state(unset_names)
        if isinstance(error, FileNotFoundError | FileExistsError) and self.checkpoint_path:
            return describe_unsaved_state([str(error.filename)])
        return self._recovery.get_restart_reason()
