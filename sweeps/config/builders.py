"""Construction of the configurations that a sweep's journal stores."""

import datetime
import importlib.metadata
import itertools
import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps.config.constraint_checks import get_task_constraints
from sweeps.config.options import OPTION_SPECS, Options
from sweeps.config.resolution import ResolvedOptions
from sweeps.config.sweep_file import read_sweep_file
from sweeps.errors import InputError
from sweeps.space.space import Space
from sweeps.space.values import to_canonical_json
from sweeps.storage.codec import encode_parameter, encode_space
from sweeps.storage.config import RunConfig, SweepConfig, make_stored_path, resolve_stored_path
from sweeps.tasks.loader import FoundTask
from sweeps.tasks.sources import compute_source_digests
from sweeps.tasks.task import UNKNOWN_LENGTH

DEFAULT_KEEP = 3
RECORDED_PACKAGES = ("labsweep", "torch", "torchvision", "numpy", "optuna", "ray")


def encode_ranges(space: Space) -> dict[str, Any]:
    """Encode `space` without its defaults, since a changed default does not affect a resumed sweep."""
    return encode_space(space.replace_defaults(dict.fromkeys(space.variants)))


def encode_defining_options(options: Options) -> dict[str, str]:
    """Encode the options that `--resume` compares. The keys and the values are a stored format."""
    values = {name: getattr(options, name) for name, spec in OPTION_SPECS.items() if spec.is_defining}
    values["set"] = sorted(f"{name}={value}" for name, value in options.set.items())
    values["require"] = sorted(map(str, options.require))
    values["where"] = sorted(options.where)
    if options.space:  # not encoded as a Space, since a `when` may name a parent that only the task declares
        parameters = read_sweep_file(options.space).parameters
        values["space"] = {name: [encode_parameter(parameter)] for name, parameter in parameters.items()}
    return {name: to_canonical_json(value) for name, value in values.items()}


def _generate_identity() -> dict[str, Any]:
    return {"id": secrets.token_hex(4), "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")}


def build_sweep_config(
    resolved: ResolvedOptions, declared_task: FoundTask, sweep_directory: Path, **fields: Any
) -> SweepConfig:
    """Build the configuration of a new sweep.

    Args:
        declared_task: The task before resolution. A resumed sweep compares it with the task's code at that time.
        fields: The remaining fields of `SweepConfig`, such as those that describe the data.
    """
    found_task, options, sweep_file = resolved.found_task, resolved.options, resolved.sweep_file
    task = found_task.task
    return SweepConfig(
        **_generate_identity(),
        name=sweep_file.name or sweep_directory.name,
        versions={
            name: distribution.version
            for name in RECORDED_PACKAGES
            for distribution in itertools.islice(importlib.metadata.distributions(name=name), 1)
        },
        task=found_task.name,
        entry_point=found_task.entry_point,
        task_file=make_stored_path(found_task.file, sweep_directory) if found_task.file else None,
        task_attribute=found_task.attribute,
        model=options.model,
        source_digests=compute_source_digests(found_task.sources),
        working_directory=make_stored_path(found_task.working_directory or Path.cwd(), sweep_directory),
        task_space={} if declared_task.task.accepts_any_space() else encode_ranges(task.build_space(resolved.profile)),
        task_objective=[declared_task.task.objective.metric, declared_task.task.objective.goal],
        metric=task.objective.metric,
        goal=task.objective.goal,
        other_goals=dict(task.objective.other_goals),
        summary=task.objective.summary,
        step=task.objective.step,
        repeat_count=options.repeats or 1,
        requirements=list(map(str, options.require)),
        space=encode_space(resolved.space),
        constraints=resolved.constraints,
        task_constraints=get_task_constraints(task),
        method="bayes" if sweep_file.method == "grid" and not resolved.grid else sweep_file.method,
        grid=resolved.grid,
        fixed_names=list(resolved.space.variants) if task.learns_space else None,
        has_grid_baseline=any(parameter.default is not None for parameter in sweep_file.parameters.values()),
        seed=secrets.randbelow(2**31) if options.seed is None else options.seed,
        profile=resolved.profile,
        data_path=make_stored_path(options.data, sweep_directory) if options.data else None,
        **vars(resolved.schedule),
        **fields,
    )


def build_repeat_config(config: SweepConfig, source_directory: Path, output_directory: Path) -> SweepConfig:
    """Derive the configuration of a sweep that repeats trials of `config` without early stopping."""
    paths: dict[str, Any] = {
        name: make_stored_path(resolve_stored_path(stored_path, source_directory), output_directory)
        for name in ("task_file", "working_directory", "data_path")
        if (stored_path := getattr(config, name))
    }
    return replace(
        config,
        **_generate_identity(),
        **paths,
        rungs=[config.epochs],
        first_rung=UNKNOWN_LENGTH,
        repeat_count=1,
        warm_start_configs=[],
    )


def build_run_config(options: Options) -> RunConfig:
    """Build the run configuration from the options alone, so that the executor can start before the task loads."""
    gpu_count = options.gpus_per_trial or options.ranks or 1
    if options.ranks and gpu_count != options.ranks:
        raise InputError("--ranks gives each rank one GPU, so leave --gpus-per-trial out.")
    if gpu_count > 1 and (options.trials_per_gpu or 1) > 1:
        raise InputError("Trials with several GPUs do not share them, so leave --trials-per-gpu out.")
    return update_run_config(RunConfig(trials=None, deadline=options.time, keep=DEFAULT_KEEP, wandb="auto"), options)


def update_run_config(run_config: RunConfig, options: Options) -> RunConfig:
    """Override each field of `run_config` with the option of the same name, if that is given."""
    if options.executor == "local" and options.address not in (None, "local"):
        raise InputError("--executor local trains on this machine, and --address on a cluster. Keep one.")
    executor = options.executor or ("ray" if options.address else run_config.executor)
    address = options.address or os.environ.get("RAY_ADDRESS", run_config.address)
    changes = {name: value for name in vars(run_config) if (value := getattr(options, name, None)) is not None}
    if not isinstance(changes.get("sampler", ""), str):
        changes["sampler"] = type(options.sampler).__name__
    changes |= {"executor": executor, "address": None if executor == "local" or address in ("", "local") else address}
    return replace(run_config, **changes)
