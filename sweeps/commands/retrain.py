"""`sweep retrain`: trains one trial again, as a new sweep."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sweeps import console
from sweeps.commands.add import apply_param_changes
from sweeps.commands.loaded_task import reload_task
from sweeps.commands.repeats import disable_new_trials, open_repeat_sweep
from sweeps.commands.seed_variation import is_seed_parameter
from sweeps.commands.session import StartCallback, resume_session
from sweeps.commands.task_lookup import TaskLike
from sweeps.config.builders import update_run_config
from sweeps.config.schedule import is_epoch_parameter
from sweeps.config.sweep_file import is_sweep_file
from sweeps.config.validation import validate_epoch_count, validate_options
from sweeps.errors import InputError
from sweeps.programs.definition import ProgramDefinition
from sweeps.programs.script_analysis import find_argument_names
from sweeps.redaction import redact_output_and_errors
from sweeps.reporting.formatting import pluralize_count
from sweeps.reporting.summary import Summary, summarize_sweep
from sweeps.space.space import Params
from sweeps.space.values import parse_literal
from sweeps.storage.codec import decode_space
from sweeps.storage.config import SweepConfig
from sweeps.storage.events import TrialQueued
from sweeps.storage.output_directory import check_unused, create_run_directory
from sweeps.storage.sweep_directory import SweepDirectory, format_path
from sweeps.system.signals import handle_interrupts
from sweeps.tasks.loader import FoundTask
from sweeps.tasks.task import UNKNOWN_LENGTH

# Stricter than `is_epoch_parameter`, since a script has many arguments such as `update_epochs` or `save_epochs`.
_EPOCH_ARGUMENT = re.compile(r"(\w+\.)*(epochs|((n|nb|num|max|total|train|training)[_-]?)+epochs?)", re.IGNORECASE)


@redact_output_and_errors()
def retrain(
    folder: str | os.PathLike[str],
    *,
    trial: int | None = None,
    all_data: bool = False,
    task: TaskLike | None = None,
    on_start: StartCallback = None,
    **options: Any,
) -> Summary:
    """Train one trial again, as `sweep retrain` does, and return the summary of the new one-trial sweep.

    Args:
        folder: The directory of the original sweep.
        trial: The trial's number. The default is the best trial.
        all_data: Whether to train on the validation split too. It needs the built-in loop.
        task: The task, if its file has moved or it was defined in a notebook.
        on_start: Called with the new sweep directory once the input is validated.
        **options: The command's options, as in `epochs=40, seed=1`.
    """
    validated, sweep = validate_options(options, "retrain"), SweepDirectory(folder)
    config = sweep.config
    if trial is None and not sweep.rank_trials():
        raise InputError(f"{format_path(sweep.path)} has no best trial. Name the trial to train again with --trial N.")
    original = sweep.rank_trials()[0] if trial is None else sweep.get_trial(trial)
    params = original.unexpanded_params
    if validated.seed is not None:
        params = params | dict.fromkeys(filter(is_seed_parameter, params), validated.seed)
    if validated.set:
        params = _apply_changes(config, params, validated.set)
    changes: dict[str, Any] = {}
    if validated.epochs is not None:
        params, changes = _override_epochs(sweep, task, params, validate_epoch_count(validated.epochs, "--epochs"))
    changes["seed"] = config.seed if validated.seed is None else validated.seed
    if sweep.study.get_unmet_requirements(original):  # the user has selected this trial explicitly
        changes["requirements"] = []
    if all_data:
        best_epoch = original.best["epoch"] if original.best and original.state == "complete" else config.epochs
        changes["all_data_epochs"] = validated.epochs or best_epoch
        changes["notes"] = [
            *config.notes,
            f"It trained on the validation data too, so {config.metric} is biased. Use the test score.",
        ]
    if validated.out:
        check_unused(validated.out)
    run_config = update_run_config(sweep.run_config, validated)
    if validated.epochs:  # the sweep's limit would end the longer run
        run_config = replace(run_config, trial_time=validated.trial_time)
    directory = validated.out or create_run_directory(f"{config.task}-retrain")
    with handle_interrupts(), open_repeat_sweep(sweep, directory, run_config, name=directory.name, **changes) as writer:
        seed = original.get_seed(config.seed) if validated.seed is None else None
        writer.record_event(
            TrialQueued(id="retrain", params=params, seed=seed, source_trial=original.number, repeat=original.repeat)
        )
        try:
            resume_session(writer, disable_new_trials(run_config, writer.sweep), task, validated, on_start)
        except InputError:
            if not writer.study.trials:
                writer.delete_directory()
            raise
        return summarize_sweep(writer.sweep)


def _apply_changes(config: SweepConfig, params: Params, changes: Mapping[str, Any]) -> Params:
    """A program also takes names and values that its sweep file does not list."""
    if not _is_program(config):
        return apply_param_changes(config, params, changes)
    space, unchecked = decode_space(config.space), {}
    for name, value in changes.items():
        try:
            space.pin_values({name: value})
        except InputError:
            unchecked[name] = parse_literal(value)
            console.log_info(f"{name}={value} is outside the sweep's space, and is passed to the program unchecked.")
    checked = {name: value for name, value in changes.items() if name not in unchecked}
    return (apply_param_changes(config, params, checked) if checked else params) | unchecked


def _is_program(config: SweepConfig) -> bool:
    return bool(config.task_file and is_sweep_file(config.task_file["relative"]))


def _find_epoch_argument(found: FoundTask) -> str | None:
    """Return the name under which the program takes its number of epochs, if there is exactly one."""
    program = found.task
    assert isinstance(program, ProgramDefinition)
    names = list(filter(_EPOCH_ARGUMENT.fullmatch, find_argument_names(program.parse_scripts(found.root))))
    if len(names) != 1:
        return None
    later_words = " ".join(program.command).rpartition("${args")[2]  # these would take precedence
    return None if re.search(rf"[ +-]{re.escape(names[0])}[ =]", later_words) else names[0]


def _override_epochs(
    sweep: SweepDirectory, task: TaskLike | None, params: Params, epochs: int
) -> tuple[Params, dict[str, Any]]:
    """Return the parameters and the changes to the sweep's configuration that make a trial train for `epochs`."""
    config = sweep.config
    names = list(filter(_EPOCH_ARGUMENT.fullmatch if _is_program(config) else is_epoch_parameter, params))
    if not names and _is_program(config):
        length = max((len(trial.history) for trial in sweep.study.trials if trial.state == "complete"), default=epochs)
        if name := _find_epoch_argument(reload_task(sweep, task, is_quiet=True)):
            console.log_info(f"The program decides how long it trains, so it is given {name}={epochs}.")
            names = [name]
        elif epochs > length and not (config.is_capped and length >= config.epochs):
            raise InputError(
                f"--epochs {epochs} cannot make '{config.task}' train longer: it ends after "
                f"{pluralize_count(length, 'report')}, and no argument for its epochs was found that the command can "
                "pass. Replace --epochs with --set NAME=VALUE, for the argument that sets its length."
            )
    params = params | dict.fromkeys(names, epochs)
    if names and config.unit == "report":  # the task may report several times in an epoch, so reports are not capped
        return params, {
            "rungs": [UNKNOWN_LENGTH],
            "is_capped": False,
            "learns_length": True,
        } if config.is_capped else {}
    return params, {"rungs": [epochs], "is_capped": True, "learns_length": False}
