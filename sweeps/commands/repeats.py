"""Sweeps that repeat trials of another sweep and search nothing, for `sweep confirm` and `sweep retrain`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps.config.builders import build_repeat_config
from sweeps.programs.files.store import copy_output_record
from sweeps.storage.config import RunConfig
from sweeps.storage.sweep_directory import SweepDirectory, contains_sweep
from sweeps.storage.writer import Writer


def open_repeat_sweep(source: SweepDirectory, directory: Path, run_config: RunConfig, **changes: Any) -> Writer:
    """Open the sweep in `directory`, or create it from the configuration of `source` with `changes`."""
    start_time = time.monotonic()
    if contains_sweep(directory):
        return Writer.reopen(SweepDirectory(directory), start_time)
    config = replace(build_repeat_config(source.config, source.path, directory), **changes)
    initial_weights = source.initial_weights_path.read_bytes() if config.initial_weights_name else None
    writer = Writer.create(directory, config, replace(run_config, trials=0, selection=[]), initial_weights, start_time)
    copy_output_record(source.path, directory)
    return writer


def disable_new_trials(run_config: RunConfig, sweep: SweepDirectory) -> RunConfig:
    """Return a run configuration whose budget covers only the started and queued trials."""
    trial_count = len(sweep.study.trials) + len(sweep.study.queue)
    return replace(run_config, trials=trial_count, deadline=None, target=None, selection=sweep.selection)
