"""A session: one driver's run of a sweep, from starting the workers to exporting the best trial."""

import contextlib
import io
import math
import pickle
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from sweeps import console
from sweeps.commands.finalization import finalize_sweep, record_stop_on_error
from sweeps.commands.loaded_task import (
    LoadedTask,
    check_boundary_configs,
    get_working_directory,
    reload_task,
    reload_task_data,
)
from sweeps.commands.step_options import get_step_options
from sweeps.commands.task_lookup import TaskLike
from sweeps.config.options import Options
from sweeps.config.search_setup import create_scheduler
from sweeps.config.space_update import compute_space_changes
from sweeps.errors import AllocationExpired, InputError, Interrupted, SweepError
from sweeps.executors.connected import ConnectedExecutor
from sweeps.executors.local import LocalExecutor
from sweeps.executors.ray.executor import RayTuneExecutor
from sweeps.executors.resources import Resources, allocate_resources, check_resource_request
from sweeps.integrations.tracker import UPLOAD_TIMEOUT_SECONDS, Tracker
from sweeps.programs.site.labsweep_hooks.workers import get_selected_start_method
from sweeps.protocol.messages import SharedData, SweepData, TaskSource
from sweeps.reporting.formatting import pluralize_count
from sweeps.reporting.live import open_live_view
from sweeps.storage.codec import decode_space
from sweeps.storage.config import RunConfig, make_stored_path
from sweeps.storage.events import SweepResumed
from sweeps.storage.request_queue import take_trial_stop_requests
from sweeps.storage.sweep_directory import SweepDirectory, format_path
from sweeps.storage.writer import Writer
from sweeps.system import slurm
from sweeps.system.signals import check_interrupted, defer_interrupts
from sweeps.tasks.loader import FoundTask

# Modules that need torch, NumPy or Optuna are imported inside functions. Ray starts in the meantime, and the task's
# file may set environment variables that they read.

EXECUTORS: dict[str, type[LocalExecutor | RayTuneExecutor]] = {"ray": RayTuneExecutor, "local": LocalExecutor}
StartCallback = Callable[[Path], object] | None


def resume_session(
    writer: Writer,
    run_config: RunConfig,
    task: TaskLike | None,
    options: Options,
    on_start: StartCallback,
    *,
    retried_trials: Sequence[int] = (),
    is_quiet: bool = False,
) -> None:
    """Reload an existing sweep's task and run a session. Each of `retried_trials` is retried or trained to its end."""
    sweep, trials = writer.sweep, writer.study.trials
    with EXECUTORS[run_config.executor](run_config) as executor:
        found = reload_task(sweep, task)
        changes = compute_space_changes(sweep.config, found.task, options.space)
        check_resource_request(run_config, capacity := executor.get_capacity())
        executor.start_workers(allocate_resources(run_config, capacity))
        send_task_source(executor, found, sweep.config.format, get_working_directory(sweep))
        loaded = reload_task_data(sweep, found, options.data)
        moved_paths = {"data_path": options.data, "task_file": task is not None and found.file}
        changes |= {name: make_stored_path(path, sweep.path) for name, path in moved_paths.items() if path}
        retired_trials = []
        if "space" in changes:
            space = decode_space(changes["space"])
            names = [name for name, variants in changes["space"].items() if variants != sweep.config.space.get(name)]
            check_boundary_configs(loaded.found.task, space, names, loaded.data)
            if not found.task.accepts_new_parameters():
                retired_trials = [t.number for t in trials if None in space.get_missing_params(t.params).values()]
        failed_trials = [trial.number for trial in trials if trial.state == "failed" and options.retry_failed]
        data = pack_task_data(loaded, executor)
        event = SweepResumed(
            run_config=run_config,
            config_changes=changes,
            retried_trials=[*failed_trials, *retried_trials],
            retired_trials=retired_trials,
        )
        writer.record_event(event)
        run_session(writer, executor, loaded, data, on_start, options.sampler, is_quiet=is_quiet)


def send_task_source(
    executor: ConnectedExecutor, found: FoundTask, format_version: int, working_directory: Path
) -> None:
    """Send every worker what it needs to load the task."""
    pickled = None
    if not found.is_importable:
        from sweeps.tasks.main_module import DefinitionPickler

        try:
            pickler = DefinitionPickler(buffer := io.BytesIO())
            pickler.dump_with_definitions((replace(found.task, data=None), get_selected_start_method()))
            pickled = buffer.getvalue()
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The task cannot be sent to the workers ({error}). Move it into a file of its own and pass "
                "that file's path, so that workers import it with its globals."
            ) from None
    source = TaskSource(
        registered=found.entry_point,
        file=str(found.file) if found.file else None,
        root=str(found.root) if found.root else None,
        attribute=found.attribute,
        pickled=pickled,
        sources=found.sources,
        format=format_version,
        workdir=str(working_directory),
        python_path=[str(Path(entry).absolute()) for entry in sys.path],
        environment=executor.get_trial_environment(),
    )
    executor.broadcast_message(source)


def pack_task_data(loaded: LoadedTask, executor: ConnectedExecutor) -> SharedData:
    """Write the data that trials may see to a file that workers can map."""
    from sweeps.protocol.shared_data import pack_data

    return pack_data(loaded.found.task.get_trial_data(loaded.data), executor.scratch_directory / "data")


def run_session(
    writer: Writer,
    executor: ConnectedExecutor,
    loaded: LoadedTask,
    data: SharedData,
    on_start: StartCallback,
    sampler: object,
    *,
    is_quiet: bool = False,
) -> None:
    """Run trials on the started `executor` until the sweep is over, then finalize it."""
    sweep = writer.sweep
    staging_directory = str(writer.staging_directory)
    executor.broadcast_message(
        SweepData(data=data, objective=sweep.config.objective, staging_directory=staging_directory)
    )
    with record_stop_on_error(writer), Tracker(sweep) as tracker:
        if not is_quiet:
            console.log_info(f"Sweep {format_path(sweep.path)}: {_describe_sweep(sweep, executor.resources)}")
        if on_start:
            on_start(sweep.path)
        deadline = math.inf if sweep.run_config.deadline is None else sweep.run_config.deadline
        try:
            reason = _run_tuner(writer, executor, tracker, deadline, sampler)
        finally:
            executor.close()
            for path in executor.scratch_directory.glob("*.log"):
                with contextlib.suppress(OSError), path.open("rb") as source, sweep.open_log(path.name) as target:
                    shutil.copyfileobj(source, target)

        def finish_uploads() -> None:
            tracker.finish_uploads(min(UPLOAD_TIMEOUT_SECONDS, deadline - writer.clock() - 1), is_finished=True)

        finalize_sweep(writer, loaded, reason, finish_uploads)


def _run_tuner(writer: Writer, executor: ConnectedExecutor, tracker: Tracker, deadline: float, sampler: object) -> str:
    from sweeps.executors.sharing import ShareController
    from sweeps.executors.tuner import Tuner

    sweep, run_config = writer.sweep, writer.sweep.run_config
    scheduler = create_scheduler(sweep.study, sweep.config, run_config, sampler)
    tuner = Tuner(
        writer,
        scheduler,
        executor,
        deadline=deadline - _estimate_finalization_seconds(deadline - writer.clock()),
        trial_timeout_seconds=run_config.trial_timeout,
        trial_time_seconds=run_config.trial_time,
        packs_by_memory=run_config.trials_per_gpu is None,
        is_cluster=executor.is_cluster,
        **get_step_options(sweep.config),
    )
    share_controller = executor.lease_file and ShareController(
        executor.lease_file, executor, tuner.pool, writer, gpu_uuids=executor.gpu_uuids, name=sweep.path.name
    )
    allocated_seconds, initial_saved_epochs = slurm.get_remaining_seconds(), _count_saved_epochs(sweep)
    margin = slurm.compute_save_margin(allocated_seconds)
    allocation_deadline = time.monotonic() + allocated_seconds - margin

    def poll_requests() -> None:
        check_interrupted()
        if time.monotonic() > allocation_deadline:
            tuner.interrupt_grace_seconds = margin / 2
            raise AllocationExpired
        if sweep.stop_request_path.exists():
            raise Interrupted
        scheduler.trial_budget += writer.import_requests()
        for number in tracker.poll_stop_requests():
            tuner.stop_trial(number, "Stopped from its W&B page.")
        for number in take_trial_stop_requests(sweep.path):
            tuner.stop_trial(number, "Stopped from its `sweep serve` page.")
        if share_controller:
            share_controller.update_share()
        refresh_view(writer.clock())

    try:
        with defer_interrupts(), open_live_view(sweep) as refresh_view:
            return tuner.run_trials(poll_requests)
    except AllocationExpired:
        if _count_saved_epochs(sweep) <= initial_saved_epochs:  # a batch script would requeue it indefinitely
            raise SweepError("No trial saved any work within the Slurm job's time limit. Give it more time.") from None
        raise


def _count_saved_epochs(sweep: SweepDirectory) -> int:
    """Count the epochs that a resume would not repeat, plus one for each trial that has ended."""
    active = sweep.study.active
    return sum(t.checkpoint_epoch if t.number in active else t.current_epoch + 1 for t in sweep.study.trials)


def _estimate_finalization_seconds(remaining_seconds: float) -> float:
    """Return the time to reserve for saving the trials, the export and the report."""
    return 0 if math.isinf(remaining_seconds) else min(max(12.0, 0.02 * remaining_seconds), remaining_seconds / 4)


def _describe_sweep(sweep: SweepDirectory, resources: Resources) -> str:
    config, trial_count = sweep.config, sweep.run_config.trials
    parts = [pluralize_count(trial_count, "trial") if trial_count else "as many trials as fit"]
    if config.has_known_length:
        is_estimate = config.learns_length and not config.detects_unit
        length = pluralize_count(config.epochs, "epoch" if config.detects_unit else config.unit)
        parts.append(f"{'about' if is_estimate else 'up to'} {length} each")
        if len(config.rungs) > 1:
            parts.append(f"rungs at {', '.join(map(str, config.rungs[:-1]))}")
    hardware = (resources.gpu_count, "GPU") if resources.gpu_count else (resources.worker_count, "CPU worker")
    return f"{', '.join(parts)}, on {pluralize_count(*hardware)}; seed {config.seed}."
