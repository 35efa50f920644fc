"""`sweep resume`: continues or extends a sweep."""

import os
import time
from dataclasses import replace
from typing import Any

from sweeps import console
from sweeps.commands.confirm import complete_confirmation
from sweeps.commands.session import StartCallback, resume_session
from sweeps.commands.task_lookup import TaskLike
from sweeps.config.builders import update_run_config
from sweeps.config.options import Options
from sweeps.config.search_setup import get_sampler_name
from sweeps.config.validation import validate_options
from sweeps.errors import InputError, Interrupted
from sweeps.redaction import redact_output_and_errors
from sweeps.reporting.summary import Summary, summarize_sweep
from sweeps.storage.config import RunConfig
from sweeps.storage.sweep_directory import SweepDirectory, format_command
from sweeps.storage.writer import Writer
from sweeps.system.signals import handle_interrupts


@redact_output_and_errors()
def resume(
    folder: str | os.PathLike[str], *, task: TaskLike | None = None, on_start: StartCallback = None, **options: Any
) -> Summary:
    """Resume or extend a sweep, as `sweep resume` does, and return its summary.

    Args:
        folder: The sweep directory.
        task: The task, if its file has moved or it was defined in a notebook.
        on_start: Called with the sweep directory once the input is validated.
        **options: The command's options, as in `trials=60`.

    Raises:
        InputError: If an option is invalid, or the task's metric or data have changed.
        SweepError: If the sweep fails.
    """
    start_time = time.monotonic()
    validated = validate_options(options, "resume")
    sweep = SweepDirectory(folder)
    if sweep.config.is_confirmation:
        sweep = SweepDirectory(sweep.path.parent)
    try:
        with handle_interrupts(), Writer.reopen(sweep, start_time) as writer:
            if was_confirming := bool(sweep.pending_confirmation):
                complete_confirmation(writer, replace(validated, space=None, trials=None), task, on_start)
                on_start = None
            writer.import_requests()
            sweep.select_trials(validated.require)
            if run_config := _get_next_run_config(sweep, validated):
                if validated.sampler is None and (name := get_sampler_name(run_config.sampler)) != run_config.sampler:
                    console.log_warning(
                        f"This sweep's sampler was an instance of {run_config.sampler}, so it continues with "
                        f"--sampler {name}. To use the instance, pass it again: sweeps.resume(folder, sampler=...)."
                    )
                best = sweep.study.rank_trials()[:1] if sweep.finish_reason and validated.trials else []
                stopped = [trial.number for trial in best if trial.state == "stopped" and not trial.is_retired]
                if validated.require and sweep.finish_reason:
                    selected = sweep.rank_trials()[0]
                    if selected.state != "complete" or sweep.has_deleted_outputs(selected):
                        stopped.append(selected.number)  # it trains to its end, to be exported
                resume_session(writer, run_config, task, validated, on_start, retried_trials=stopped)
            elif not was_confirming:
                console.log_info("This sweep has finished. To extend it, also with edited ranges, raise --trials.")
            return summarize_sweep(sweep)
    except Interrupted as interruption:
        interruption.args = interruption.args or (f"Interrupted.\nTo resume: {format_command('resume', sweep.path)}",)
        raise


def _get_next_run_config(sweep: SweepDirectory, options: Options) -> RunConfig | None:
    """Return None if the sweep has finished and `options` request no more work."""
    study, previous = sweep.study, sweep.run_config
    trial_count, is_finished = len(study.config_trials) + len(study.queue), sweep.finish_reason is not None
    if options.trials and options.trials < len(study.config_trials):
        count = len(study.config_trials)
        raise InputError(f"--trials is the sweep's total, and {count} have started. Give {count} or more.")
    is_extended = options.time or (options.trials or 0) > trial_count
    is_best_incomplete = options.trials and any(
        len(study.get_repeat_losses(trial)) < study.repeat_count for trial in study.rank_trials()[:1]
    )
    is_retried = options.retry_failed and any(trial.state == "failed" for trial in study.trials)
    if is_finished and options.space and not is_extended:
        raise InputError(
            f"This sweep has finished, so new ranges need new trials. Add --trials {trial_count + 20}, for example."
        )
    if is_finished and not (is_extended or is_best_incomplete or is_retried or study.queue or options.require):
        return None
    run_config = replace(update_run_config(previous, options), selection=sweep.selection)
    if options.time:
        is_spent = is_finished and previous.trials is not None and trial_count >= previous.trials and not options.trials
        run_config = replace(
            run_config, deadline=sweep.clock + options.time, trials=None if is_spent else run_config.trials
        )
    elif is_finished:
        run_config = replace(run_config, deadline=None, trials=max(options.trials or 0, trial_count))
    # A target that has been reached would end the extended sweep at once.
    return replace(run_config, target=None) if sweep.finish_reason == "target" else run_config
