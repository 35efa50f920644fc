"""`sweep confirm`: trains the best trials again with new seeds."""

import os
import random
import shutil
import time
from typing import Any

from sweeps import console
from sweeps.commands.loaded_task import reload_task
from sweeps.commands.repeats import disable_new_trials, open_repeat_sweep
from sweeps.commands.seed_variation import check_seed_has_effect, find_seed_params
from sweeps.commands.session import StartCallback, resume_session
from sweeps.commands.task_lookup import TaskLike
from sweeps.config.builders import update_run_config
from sweeps.config.options import Options
from sweeps.config.validation import validate_options
from sweeps.errors import InputError, TrialsFailedError
from sweeps.redaction import redact_output_and_errors
from sweeps.reporting.summary import Summary, summarize_sweep
from sweeps.search.confirmation import has_identical_runs, rank_finalists
from sweeps.space.values import to_canonical_json
from sweeps.storage.events import ConfirmationFinished, ConfirmationStarted, TrialQueued
from sweeps.storage.sweep_directory import SweepDirectory, format_command, format_path
from sweeps.storage.writer import Writer
from sweeps.system.signals import handle_interrupts


@redact_output_and_errors()
def confirm(
    folder: str | os.PathLike[str],
    *,
    top: int = 3,
    seeds: int = 3,
    task: TaskLike | None = None,
    on_start: StartCallback = None,
    **options: Any,
) -> Summary:
    """Train the best trials and the baseline with new seeds, export the one with the best mean, and return the summary.

    Args:
        folder: The directory of a finished sweep.
        top: The number of best trials to train again.
        seeds: The number of new seeds for each.
        task: The task, if its file has moved or it was defined in a notebook.
        on_start: Called with the sweep directory once the input is validated.
        **options: The options of `sweep confirm`, as in `gpus=2`.

    Raises:
        InputError: If an option is invalid, or the task evidently ignores the trial's seed.
    """
    start_time = time.monotonic()
    validated = validate_options({**options, "top": top, "seeds": seeds}, "confirm")
    sweep = SweepDirectory(folder)
    if not sweep.config.metric:
        raise InputError(f"{format_path(sweep.path)} has no metric, so it has no best trials to confirm.")
    if sweep.config.repeat_count > 1:
        raise InputError(
            f"{format_path(sweep.path)} has compared its best trials over {sweep.config.repeat_count} repeats, so "
            f"there is nothing to confirm. `{format_command('show', sweep.path)}` gives their means and spreads."
        )
    if sweep.state != "finished" and not sweep.pending_confirmation:
        remedy = (
            "Wait for its end"
            if sweep.state == "running"
            else f"Finish it with `{format_command('resume', sweep.path)}`"
        )
        raise InputError(f"{format_path(sweep.path)} has no finalists yet, as it is {sweep.state}. {remedy}.")
    ranking = sweep.rank_trials()
    if ranking[0].is_retired:
        raise InputError(
            f"The best trial, {ranking[0].number}, lacks a parameter that was added later, so it cannot be trained "
            f"again. Queue it with a value for it: `{format_command('add', sweep.path, '--set', 'NAME=VALUE')}`."
        )
    found = reload_task(sweep, task, is_quiet=True)
    seed_params = find_seed_params((t.unexpanded_params for t in ranking), found.task.build_space(sweep.config.profile))
    check_seed_has_effect(found, ranking[0].unexpanded_params | seed_params)
    seed_counts = {finalist["trial"]: len(finalist["values"]) for finalist in sweep.study.finalists}  # of earlier calls
    finalists = []
    configs: set[str] = set()  # trials that differ only in their seed are one finalist
    for trial in (trial for trial in ranking if not trial.is_retired):
        config = to_canonical_json(trial.unexpanded_params | seed_params)
        is_top = len(configs) < validated.top and config not in configs
        if is_top or trial.is_baseline or trial.number in seed_counts:
            finalists.append(trial.number)
            configs.add(config)
    with handle_interrupts(), Writer.reopen(sweep, start_time) as writer:
        if not sweep.pending_confirmation and has_identical_runs(sweep.study.finalists):
            shutil.rmtree(sweep.confirmation_directory, ignore_errors=True)  # the task may use the seed by now
        seed_count = max([validated.seeds, *seed_counts.values()])
        writer.record_event(ConfirmationStarted(trials=finalists, seed_count=seed_count, seed_params=seed_params))
        complete_confirmation(writer, validated, task, on_start)
        return summarize_sweep(sweep)


def complete_confirmation(writer: Writer, options: Options, task: TaskLike | None, on_start: StartCallback) -> None:
    """Train the runs that the pending confirmation lacks, record the finalists, and export the best."""
    sweep, pending = writer.sweep, writer.sweep.pending_confirmation
    assert pending
    requests = {
        f"{number}-{repeat}": TrialQueued(
            id=f"{number}-{repeat}",
            params=sweep.study.trials[number].unexpanded_params | pending.seed_params,
            seed=random.Random(f"{sweep.config.seed}:confirm:{repeat}").getrandbits(32),
            source_trial=number,
        )
        for repeat in range(pending.seed_count)
        for number in pending.trials
    }
    run_config, name = update_run_config(sweep.run_config, options), f"{sweep.config.name}-confirm"
    with open_repeat_sweep(sweep, sweep.confirmation_directory, run_config, name=name, is_confirmation=True) as repeats:
        study = repeats.study
        for request in requests.values():
            if request.id not in study.request_ids:
                repeats.record_event(request)
        failed = [t.number for t in study.trials if t.state == "failed" and t.request and t.request.id in requests]
        try:
            if study.queue or study.active or failed:
                callback = on_start and (lambda _: on_start(sweep.path))
                resume_session(
                    repeats,
                    disable_new_trials(run_config, repeats.sweep),
                    task,
                    options,
                    callback,
                    retried_trials=failed,
                )
        except TrialsFailedError as error:
            writer.record_event(ConfirmationStarted(trials=[], seed_count=0))  # the sweep itself remains finished
            message = str(error).rpartition("\n")[0]  # without the resume command
            error.args = (f"{message}\nAfter fixing that, run `{format_command('confirm', sweep.path)}` again.",)
            raise
        scores = {trial.request.id: trial.value for trial in study.rank_trials() if trial.request}
    values = {
        number: [scores.get(f"{number}-{repeat}") for repeat in range(pending.seed_count)] for number in pending.trials
    }
    writer.record_event(ConfirmationFinished(finalists=rank_finalists(values, sweep.config.goal)))

    best = sweep.rank_trials()[0]
    retried = [best.number] if best.state != "complete" or sweep.has_deleted_outputs(best) else []
    if retried:
        console.log_info(f"Trial {best.number} has the best mean. It is now trained to its end, to be exported.")
    run_config = disable_new_trials(run_config, sweep)
    resume_session(writer, run_config, task, options, None, retried_trials=retried, is_quiet=not retried)
