"""The length of a sweep's trials, and the rungs at which they are compared."""

import re
from dataclasses import dataclass

from sweeps.config.options import Options
from sweeps.config.sweep_file import SweepFile
from sweeps.config.validation import validate_epoch_count, validate_option
from sweeps.errors import EpochLimitError, InputError
from sweeps.search.rungs import compute_rung_epochs
from sweeps.space.parameters import Choice, merge_variants
from sweeps.space.space import Space
from sweeps.space.values import is_number
from sweeps.tasks.task import UNKNOWN_LENGTH, Profile, Task, Unit, resolve_by_device


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The fields of `SweepConfig` that control early stopping, which are documented there."""

    rungs: list[int]
    eta: float
    first_rung: int | None
    unit: Unit
    detects_unit: bool
    learns_length: bool
    is_capped: bool
    report_limit: int | None


def build_schedule(
    task: Task, space: Space, options: Options, sweep_file: SweepFile, profile: Profile, *, single_trial: bool
) -> Schedule:
    """Take each setting from `options`, or else from `sweep_file`, or else from `task`."""
    task_epochs = resolve_by_device(profile, task.epochs)
    epochs = sweep_file.options.get("epochs") if options.epochs is None else options.epochs
    if epochs is None:
        epochs = validate_epoch_count(task_epochs, "The task's epochs")
    if epochs == 0 and not single_trial:
        raise InputError(
            "--epochs must be 1 or more. To score saved weights, use `sweep debug --init FILE --epochs 0`."
        )
    if options.min_epochs and options.min_epochs > epochs and "min_epochs" not in sweep_file.options:
        raise InputError(
            f"--min-epochs {options.min_epochs} is beyond the last epoch, {epochs}. Lower it, or raise --epochs."
        )
    eta = options.eta or sweep_file.options.get("eta")
    eta = eta or validate_option("eta", resolve_by_device(profile, task.eta), "The task's eta")
    requested_min_epochs = options.min_epochs or sweep_file.options.get("min_epochs")
    min_epochs = requested_min_epochs or validate_epoch_count(task.min_epochs, "The task's min_epochs")

    stops_early = options.early_stop and not single_trial
    if not stops_early or epochs == UNKNOWN_LENGTH:
        rungs = [epochs]
    elif sweep_file.rungs is not None and not (options.min_epochs or options.eta):
        rungs = [*(rung for rung in sweep_file.rungs if rung < epochs), epochs]
    else:
        rungs = compute_rung_epochs(min_epochs, eta, epochs)
    first_rung = min_epochs if requested_min_epochs or min_epochs > 1 else None
    counts_reports = task.unit != "epoch"
    return Schedule(
        rungs=rungs,
        eta=eta,
        first_rung=first_rung if stops_early else UNKNOWN_LENGTH,
        unit="report" if counts_reports else "epoch",
        detects_unit=task.unit is None,
        learns_length=counts_reports and not options.epochs,
        is_capped=bool(options.epochs),
        report_limit=_get_report_limit(task_epochs, epochs, space) if counts_reports else None,
    )


def _get_report_limit(task_epochs: int, sweep_epochs: int, space: Space) -> int | None:
    """Return the most reports that a trial may make. A parameter that sets the trial's length lifts the limit."""
    if task_epochs == UNKNOWN_LENGTH or any(map(is_epoch_parameter, space.variants)):
        return None
    return max(task_epochs, sweep_epochs)


def is_epoch_parameter(name: str) -> bool:
    """Return whether `name` suggests a trial's total number of epochs, as `max_epochs` does."""
    return bool(re.fullmatch(r"(.*[._-])?epochs", name)) and not re.search("warm|freez|decay|patience|min|stop", name)


def check_epoch_limit(epochs: int, space: Space, task_name: str) -> None:
    """For a task that calls `trial.epochs`, check that `epochs` is known and that no searched length exceeds it."""
    if epochs == UNKNOWN_LENGTH:
        raise EpochLimitError(
            f"The task '{task_name}' calls trial.epochs, so it needs their number. Give it epochs=N, or --epochs N."
        )
    for name in filter(is_epoch_parameter, space.get_searched_names()):
        merged = merge_variants(space.variants[name])
        maximum = max(filter(is_number, merged.values), default=0) if isinstance(merged, Choice) else merged.high
        if maximum > epochs:
            raise EpochLimitError(
                f"{name} is searched up to {maximum}, but trials end at epoch {epochs}. Add --epochs {maximum}."
            )
