"""Loads a task's data for a new sweep, and reloads and verifies the task and data of an existing one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeps import console
from sweeps.commands.task_lookup import TaskLike, find_task
from sweeps.config.resolution import ResolvedOptions
from sweeps.config.sweep_file import is_sweep_file
from sweeps.errors import InputError, SweepError
from sweeps.programs.site.labsweep_hooks.workers import get_selected_start_method
from sweeps.protocol.messages import get_package_version
from sweeps.space.parameters import Range
from sweeps.space.space import Params, Space
from sweeps.storage.config import resolve_stored_path
from sweeps.storage.format_v1 import use_format
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.system.seeding import use_fixed_seeds
from sweeps.tasks.fingerprint import compute_fingerprint
from sweeps.tasks.loader import FoundTask, format_user_error, is_builtin_task, load_task_file
from sweeps.tasks.sources import compute_source_digests
from sweeps.tasks.task import Task
from sweeps.tasks.task_workers import configure_workers


@dataclass(frozen=True, kw_only=True)
class LoadedTask:
    found: FoundTask
    data: Any
    working_directory: Path


@contextlib.contextmanager
def run_user_code(action: str, *, raises_original: bool = False) -> Iterator[None]:
    """Run the task's code with fixed seeds. Its exceptions become an InputError, unless `raises_original`."""
    try:
        with use_fixed_seeds():
            yield
    except Exception as error:
        if raises_original or isinstance(error, SweepError):
            raise
        raise InputError(f"{action} failed. {format_user_error(error)}") from error


def configure_task_workers(found: FoundTask) -> contextlib.AbstractContextManager[None]:
    """Configure `multiprocessing` in the driver as in a trial of this task."""
    start_method = found.worker_setup.start_method or get_selected_start_method()
    return configure_workers(replace(found.worker_setup, start_method=start_method))


def _load_data(found: FoundTask, path: Path | None, image_size: int | None, *, raises_original: bool = False) -> Any:
    arguments = {name: value for name, value in {"path": path, "image_size": image_size}.items() if value}
    with run_user_code("Loading the data", raises_original=raises_original), configure_task_workers(found):
        return found.task.load_data(**arguments)


def _iter_boundary_configs(space: Space, names: list[str]) -> Iterator[Params]:
    """Yield the baseline, then the baseline with each of `names` at its lowest and highest values."""
    yield (baseline := space.get_baseline())
    for name in names:
        for variant in space.variants.get(name, []):
            if isinstance(variant, Range):
                values = [] if variant.prior else [variant.low, variant.high]  # a prior's bounds are never sampled
            else:
                values = list(variant.get_values() or ())
            parents = {parent: choices[0] for parent, choices in variant.conditions.items()}
            for value in values[:3] + values[3:][-3:]:
                if (params := space.replace_defaults({**parents, name: value}).get_baseline()) != baseline:
                    yield params


def check_boundary_configs(
    task: Task, space: Space, names: list[str], data: Any, *, raises_original: bool = False
) -> None:
    """Raise InputError if the task rejects the lowest or highest value of a parameter in `names`."""
    with run_user_code("Building the network", raises_original=raises_original):
        for params in _iter_boundary_configs(space, names):
            task.check_params(params, data)


def load_task_data(
    resolved: ResolvedOptions, *, raises_original: bool = False
) -> tuple[ResolvedOptions, LoadedTask, dict[str, Any], bytes | None]:
    """Load the data of a new sweep, and adapt the task to it.

    Returns:
        The adapted options, the task with its data, the SweepConfig fields that describe the data, and the initial
        weights, if any.
    """
    found, sweep_file = resolved.found_task, resolved.sweep_file
    task = found.task
    options = task.prepare_options(resolved.options, resolved.profile)
    data = _load_data(found, options.data, options.image_size, raises_original=raises_original)
    with run_user_code("Building the network", raises_original=raises_original):
        adapted = task.adapt_to_data(data, resolved.space, options, sweep_file.metric)
    names = [*options.set, *sweep_file.parameters]
    check_boundary_configs(task, adapted.space, names, data, raises_original=raises_original)
    for message in adapted.notes:
        console.log_info(message)
    fields = {name: getattr(adapted, name) for name in ("unseen_holdout", "initial_weights_name", "notes")}
    fields |= {"image_size": options.image_size, "fingerprint": compute_fingerprint(data)}
    found = replace(found, task=replace(task, objective=replace(adapted.objective, requirements=options.require)))
    data = task.attach_initial_weights(data, adapted.initial_weights, adapted.unseen_holdout)
    loaded = LoadedTask(found=found, data=data, working_directory=found.working_directory or Path.cwd())
    return replace(resolved, space=adapted.space, found_task=found), loaded, fields, adapted.initial_weights


def get_working_directory(sweep: SweepDirectory) -> Path:
    """Return the directory in which the sweep was started, or the current one if that no longer exists."""
    directory = resolve_stored_path(sweep.config.working_directory, sweep.path)
    return directory if directory.is_dir() else Path.cwd()


def reload_task(sweep: SweepDirectory, override: TaskLike | None = None, *, is_quiet: bool = False) -> FoundTask:
    """Load the task that the sweep recorded, or `override`, and warn if its code has changed, unless `is_quiet`."""
    config = sweep.config
    file = config.task_file and resolve_stored_path(config.task_file, sweep.path)
    if override is not None:
        with use_format(config.format):
            found = find_task(override)
    elif config.entry_point:
        found = find_task(config.entry_point)
    elif not file:
        raise InputError(
            f"The task '{config.task}' was defined in a notebook or inside a function, so it cannot be loaded. "
            "Pass it again: sweeps.resume(folder, task=...), or --task FILE.py."
        )
    elif not file.is_file():
        raise InputError(f"The task's file {file} does not exist. Restore it, or give its new path with --task.")
    else:
        with contextlib.chdir(get_working_directory(sweep)), use_format(config.format):
            found = find_task(file) if is_sweep_file(file) else load_task_file(file, config.task_attribute)
    found = replace(found, task=found.task.select_model(config.model))
    if is_quiet:
        return found
    digests = compute_source_digests(found.sources)
    if changed := [name for name, digest in config.source_digests.items() if digests.get(name, digest) != digest]:
        console.log_warning(f"The task's code has changed since this sweep started: {', '.join(changed)}.")
    if is_builtin_task(config.entry_point) and (version := config.versions["labsweep"]) != get_package_version():
        console.log_warning(f"This sweep started under labsweep {version}. The changelog lists changes to training.")
    return found


def reload_task_data(sweep: SweepDirectory, found: FoundTask, data_path: Path | None = None) -> LoadedTask:
    """Load the sweep's data, from `data_path` if it has moved. Raise InputError if its fingerprint has changed."""
    config, working_directory = sweep.config, get_working_directory(sweep)
    path = data_path or (resolve_stored_path(config.data_path, sweep.path) if config.data_path else None)
    if path and not path.exists():
        raise InputError(f"The sweep's data, {path}, does not exist. Restore it, or give its new path with --data.")
    with contextlib.chdir(working_directory), use_format(config.format):
        data = _load_data(found, path, config.image_size)
    if (fingerprint := compute_fingerprint(data)) != config.fingerprint:
        raise InputError(
            f"The data{f' in {path}' if path else ''} has changed since this sweep started: its fingerprint was "
            f"{config.fingerprint} and is now {fingerprint}. Restore it to resume, or start a new sweep."
        )
    initial_weights = sweep.initial_weights_path.read_bytes() if config.initial_weights_name else None
    data = found.task.attach_initial_weights(data, initial_weights, config.unseen_holdout)
    if config.all_data_epochs:
        data = found.task.merge_validation_data(data, config.all_data_epochs)
    found = replace(found, task=replace(found.task, objective=config.objective))
    return LoadedTask(found=found, data=data, working_directory=working_directory)
