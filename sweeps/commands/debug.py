"""`sweep debug`: runs one trial in this process, through the sweep's tuner, without Ray or W&B."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

from sweeps import console
from sweeps.commands.finalization import delete_sweep_if_rejected, finalize_sweep, record_stop_on_error
from sweeps.commands.loaded_task import (
    LoadedTask,
    configure_task_workers,
    load_task_data,
    reload_task,
    reload_task_data,
)
from sweeps.commands.step_options import get_step_options
from sweeps.commands.task_lookup import TaskLike, find_task
from sweeps.config.builders import build_run_config, build_sweep_config
from sweeps.config.options import Options, expand_path
from sweeps.config.resolution import resolve_options
from sweeps.config.search_setup import create_scheduler
from sweeps.config.sweep_file import load_sweep_file
from sweeps.config.validation import validate_options
from sweeps.errors import InputError, SweepError
from sweeps.executors.resources import Capacity, check_resource_request, count_usable_cores, get_usable_gpus
from sweeps.redaction import redact_output_and_errors
from sweeps.reporting.formatting import format_metrics, format_params
from sweeps.reporting.summary import Best, Summary, summarize_best_trial, summarize_sweep, summarize_trial
from sweeps.space.space import Params
from sweeps.storage.config import RunConfig, SweepConfig
from sweeps.storage.events import Epoch
from sweeps.storage.output_directory import check_unused, create_run_directory
from sweeps.storage.recorder import Recorder
from sweeps.storage.state import Study
from sweeps.storage.sweep_directory import SweepDirectory, contains_sweep, format_path
from sweeps.storage.writer import Writer
from sweeps.system.gpus import get_device_order_variables
from sweeps.system.openmp import get_wait_variables
from sweeps.system.processes import set_socket_directory
from sweeps.system.scratch import get_socket_directory
from sweeps.tasks.loader import list_registered_tasks
from sweeps.tasks.task import UNKNOWN_LENGTH
from sweeps.trial.rendezvous import run_as_single_rank


@redact_output_and_errors()
def debug(what: TaskLike, *, trial: int | None = None, **options: Any) -> Summary:
    """Train one trial in this process, as `sweep debug` does, and return its summary. The task's exceptions propagate.

    Args:
        what: A task, whose baseline is trained with the changes in `set=`; or a sweep directory.
        trial: The number of the trial to repeat, if `what` is a sweep directory.
        **options: The command's options, as in `set={"lr": 0.1}, epochs=2`.
    """
    with mock.patch.dict(os.environ, get_device_order_variables() | get_wait_variables(os.environ)):
        # A task's name takes precedence, since a sweep directory may also be named `cifar`.
        is_task = callable(what) or what in list_registered_tasks() or not contains_sweep(expand_path(what))
        if is_task and trial is None:
            return _train_baseline(what, validate_options(options, "debug"))
        if callable(what):
            raise InputError("trial= repeats a trial of a sweep. Pass that sweep's directory.")
        return _repeat_trial(SweepDirectory(what), trial, validate_options(options, "debug_trial"))


def _get_free_gpu_bytes(index: int) -> int:
    import torch

    with contextlib.suppress(Exception):  # a MIG slice does not report its memory
        return int(torch.cuda.get_device_properties(index).total_memory - torch.cuda.device_memory_used(index))
    return 0


def _run_inline(
    recorder: Recorder,
    get_config: Callable[[], SweepConfig],
    loaded: LoadedTask,
    params: Params,
    *,
    has_gpu: bool,
    rank_count: int,
    **executor_options: Any,
) -> None:
    """`get_config` returns the current configuration, whose unit may be detected while the trial runs."""
    import torch  # the task's file may set variables that torch reads

    from sweeps.executors.inline import InlineExecutor
    from sweeps.executors.tuner import Tuner

    def print_epoch(epoch: Epoch) -> None:
        config = get_config()
        step = epoch["epoch"] if config.learns_length else f"{epoch['epoch']}/{config.epochs}"
        console.log_info(f"{config.unit} {step}  {format_metrics(epoch['metrics'])}  ({epoch['seconds']:.1f} s)")

    task, config, device = loaded.found.task, get_config(), torch.device("cuda" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(max(range(torch.cuda.device_count()), key=_get_free_gpu_bytes))
    console.log_info(f"Trial {executor_options.get('trial', 0)} on {device.type}: {format_params(params)}")
    if rank_count > 1:
        console.log_info(
            f"It runs as the only rank, and not as {rank_count}, so its numbers will differ from a sweep's."
        )
    executor = InlineExecutor(task, task.get_trial_data(loaded.data), device, on_epoch=print_epoch, **executor_options)
    without_rungs = replace(config, rungs=[config.epochs], first_rung=UNKNOWN_LENGTH)
    scheduler = create_scheduler(recorder.study, without_rungs, RunConfig(trials=1, deadline=None, keep=1))
    scheduler.baseline = params
    set_socket_directory(get_socket_directory())
    try:
        with (
            contextlib.chdir(loaded.working_directory),
            run_as_single_rank(rank_count),
            configure_task_workers(loaded.found),
        ):
            Tuner(recorder, scheduler, executor, **get_step_options(config)).run_trials()
    finally:
        task.clear_caches()


def _train_baseline(target: TaskLike, options: Options) -> Summary:
    """The result is a sweep of one trial, which can be shown, exported, compared and resumed."""
    start_time = time.monotonic()
    if options.epochs == 0 and not options.init:
        raise InputError("--epochs 0 scores saved weights. Name them with --init.")
    if options.out:
        check_unused(options.out)
    run_config = replace(build_run_config(options), trials=1, address=None, wandb="off")
    sweep_file, found = load_sweep_file(target, options), find_task(target)
    single_rank = replace(run_config, ranks=1)
    gpu_ids, core_count = get_usable_gpus(single_rank), count_usable_cores()
    check_resource_request(single_rank, Capacity(core_count, len(gpu_ids)))
    options = replace(options, seed=options.seed or 0)
    resolved = resolve_options(found, options, sweep_file, "gpu" if gpu_ids else "cpu", single_trial=True)
    resolved, loaded, fields, initial_weights = load_task_data(resolved, raises_original=True)
    params = resolved.space.get_baseline()
    if options.epochs == 0:
        return _score_initial_weights(loaded, params)
    directory = options.out or create_run_directory(f"{found.name}-debug")
    config = build_sweep_config(resolved, found, directory, **fields)
    writer = Writer.create(directory, config, run_config, initial_weights, start_time)
    with writer, delete_sweep_if_rejected(writer), record_stop_on_error(writer):
        _run_inline(
            writer,
            lambda: writer.sweep.config,
            loaded,
            params,
            has_gpu=bool(gpu_ids),
            rank_count=run_config.ranks,
            thread_count=options.cpus or core_count,
            staging_directory=writer.staging_directory,
        )
        finalize_sweep(writer, loaded, "trials")
        return summarize_sweep(writer.sweep)


def _score_initial_weights(loaded: LoadedTask, params: Params) -> Summary:
    task = loaded.found.task
    validation, test = task.create_exporter().score_initial_weights(params, loaded.data)
    metric = task.objective.metric.replace("train_", "val_")  # there is no training score
    best = Best(trial=0, epoch=0, value=validation[metric.removeprefix("val_")], params=params, test=test)
    return Summary(
        dir=None,
        task=loaded.found.name,
        state="finished",
        metric=metric,
        goal=task.objective.goal,
        best=best,
        trials=[],
    )


def _repeat_trial(sweep: SweepDirectory, number: int | None, options: Options) -> Summary:
    """Train a trial again and compare its metrics. This changes no file and does not use the test split."""
    if number is None:
        raise InputError(f"{format_path(sweep.path)} is a sweep. Name the trial to repeat with --trial N.")
    config, original = sweep.config, sweep.get_trial(number)
    loaded = reload_task_data(sweep, reload_task(sweep), options.data)
    gpus = 0 if options.gpus is None and config.profile == "cpu" else options.gpus
    thread_counts = tuple(epoch["threads"] for epoch in original.history) or (1,)
    study = Study(config.objective, config.epochs, unit=config.unit)
    _run_inline(
        Recorder(study, time.monotonic),
        lambda: config,
        loaded,
        original.params,
        has_gpu=bool(get_usable_gpus(RunConfig(trials=1, deadline=None, keep=1, gpus=gpus))),
        rank_count=sweep.run_config.ranks,
        thread_count=thread_counts[-1],
        staging_directory=None,
        trial=number,
        seed=original.get_seed(config.seed),
        repeat=original.repeat,
        past_thread_counts=thread_counts,
    )
    repeated = replace(study.trials[0], number=number, is_baseline=original.is_baseline)
    matches = [old["metrics"] == new["metrics"] for old, new in zip(original.history, repeated.history, strict=False)]
    if not all(matches):
        console.log_info(f"It differs from the sweep's from {config.unit} {matches.index(False) + 1}.")
    elif matches:
        console.log_info(f"The first {len(matches)} {config.unit}s match the sweep's, digit for digit.")
    if repeated.state == "diverged":
        raise SweepError(f"Trial {number} diverged: {repeated.error}")
    has_same_best = (
        all(matches) and repeated.best and original.best and repeated.best["epoch"] == original.best["epoch"]
    )
    export_event = sweep.export_event if has_same_best and sweep.is_exported(original) else None
    return replace(
        summarize_sweep(sweep),
        state="finished",
        epochs_run=study.epochs_run,
        reason=None,
        ranking=[],
        leads=[],
        confirmed=[],
        pareto=[],
        repeat_count=1,
        epochs_saved=0,
        seconds=repeated.seconds,
        best=summarize_best_trial(repeated, export_event) if repeated.best else None,
        trials=[summarize_trial(repeated, study, "finished")],
    )
