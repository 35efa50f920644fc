"""`sweep TASK`: starts a sweep."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps.commands.finalization import delete_sweep_if_rejected
from sweeps.commands.loaded_task import load_task_data
from sweeps.commands.resume import resume
from sweeps.commands.session import EXECUTORS, StartCallback, pack_task_data, run_session, send_task_source
from sweeps.commands.task_lookup import TaskLike, find_task
from sweeps.config.builders import build_run_config, build_sweep_config, encode_defining_options
from sweeps.config.options import Options, format_flag, get_option_names
from sweeps.config.resolution import resolve_options
from sweeps.config.search_setup import load_warm_start_configs, open_earlier_search
from sweeps.config.sweep_file import load_sweep_file
from sweeps.config.validation import validate_options
from sweeps.errors import InputError
from sweeps.executors.resources import allocate_resources, check_resource_request, count_requested_gpus
from sweeps.redaction import redact_output_and_errors
from sweeps.reporting.summary import Summary, summarize_sweep
from sweeps.storage.config import FORMAT_VERSION
from sweeps.storage.format_v1 import use_format
from sweeps.storage.output_directory import check_unused, create_run_directory
from sweeps.storage.sweep_directory import SweepDirectory, contains_sweep, format_command, format_path
from sweeps.storage.writer import Writer
from sweeps.system.signals import handle_interrupts


@redact_output_and_errors()
def run(task: TaskLike, *, on_start: StartCallback = None, **options: Any) -> Summary:
    """Run a sweep, as `sweep TASK` does, and return its summary.

    Args:
        task: A `Task`, an Optuna objective, a registered name, `path/to/file.py[:name]`, or the path of a sweep file.
        on_start: Called with the sweep directory once the input is validated.
        **options: The command's options, as in `trials=40, set={"lr": 0.1}`.

    Raises:
        InputError: If an option, a file or the task is invalid.
        SweepError: If the sweep fails.
    """
    start_time = time.monotonic()
    validated = validate_options(options)
    if validated.resume and not validated.out:
        raise InputError("--resume needs the sweep's directory. Add --out DIR.")
    if validated.resume and validated.out and contains_sweep(validated.out):
        return _resume_same_command(task, SweepDirectory(validated.out), validated, on_start)
    sweep_file, run_config = load_sweep_file(task, validated), build_run_config(validated)
    if validated.out:
        check_unused(validated.out)
    earlier_searches = list(map(open_earlier_search, validated.learn_from))
    with handle_interrupts(), EXECUTORS[run_config.executor](run_config) as executor:
        found = find_task(task)
        check_resource_request(run_config, capacity := executor.get_capacity())
        resolved = resolve_options(
            found, validated, sweep_file, "gpu" if count_requested_gpus(run_config, capacity) else "cpu"
        )
        known_space = None if found.task.learns_space else resolved.space
        warm_start_configs = [load_warm_start_configs(*earlier, known_space) for earlier in earlier_searches]
        run_config = replace(
            run_config,
            trials=resolved.trial_count,
            target=sweep_file.target,
            project=resolved.options.project,
            entity=resolved.options.entity,
        )
        executor.start_workers(allocate_resources(run_config, capacity))
        send_task_source(executor, resolved.found_task, FORMAT_VERSION, found.working_directory or Path.cwd())
        resolved, loaded, fields, initial_weights = load_task_data(resolved)
        data = pack_task_data(loaded, executor)
        directory = validated.out or create_run_directory(found.name)
        fields |= {"warm_start_configs": warm_start_configs, "defining_options": encode_defining_options(validated)}
        config = build_sweep_config(resolved, found, directory, **fields)
        with (
            Writer.create(directory, config, run_config, initial_weights, start_time) as writer,
            delete_sweep_if_rejected(writer),
        ):
            run_session(writer, executor, loaded, data, on_start, validated.sampler)
            return summarize_sweep(writer.sweep)


def _resume_same_command(task: TaskLike, sweep: SweepDirectory, options: Options, on_start: StartCallback) -> Summary:
    """Resume `sweep` if the command equals the one that started it. Its --time is not granted again."""
    config, encoded = sweep.config, encode_defining_options(options)
    with use_format(config.format):
        task_name = find_task(task).name
    changed = [name for name, value in (config.defining_options or {}).items() if encoded.get(name, value) != value]
    if changed or task_name != config.task:
        difference = f"another {format_flag(changed[0])}" if task_name == config.task else f"the task '{config.task}'"
        raise InputError(
            f"{format_path(sweep.path)} holds a sweep with {difference}. Give another --out, or resume that sweep with "
            f"`{format_command('resume', sweep.path)}`, which also takes new ranges with --space."
        )
    names = set(get_option_names("resume")) - {"trials", "time", "retry_failed", "space", "require"}
    if options.trials and options.trials > (sweep.run_config.trials or math.inf):
        names.add("trials")
    return resume(sweep.path, task=task, on_start=on_start, **{name: getattr(options, name) for name in names})
