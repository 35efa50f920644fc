"""Ends a session: the sweep either finishes with an exported best trial, or stops and can be resumed."""

import contextlib
import errno
import shutil
import traceback
from collections.abc import Callable, Iterator

from sweeps import console
from sweeps.commands.loaded_task import LoadedTask, configure_task_workers
from sweeps.errors import AllocationExpired, EpochLimitError, Interrupted, SweepError, TrialsFailedError
from sweeps.reporting.formatting import format_score
from sweeps.storage.events import BestTrialExported, SweepFinished, SweepStopped
from sweeps.storage.state import DISQUALIFIED, Study, TrialRecord
from sweeps.storage.sweep_directory import format_command, format_path
from sweeps.storage.writer import Writer
from sweeps.system.files import PARTIAL_SUFFIX
from sweeps.system.signals import check_interrupted


def finalize_sweep(writer: Writer, loaded: LoadedTask, reason: str, publish: Callable[[], None] = lambda: None) -> None:
    """Export the best trial and write the report.

    Each step is idempotent and `SweepFinished` is recorded last, so a resume completes an interrupted call.
    """
    from sweeps.export.best_trial import export_best_trial  # the task's file may set variables that torch reads
    from sweeps.reporting.importance import compute_importances
    from sweeps.reporting.optuna_study import write_optuna_study
    from sweeps.reporting.report import write_report

    sweep, study = writer.sweep, writer.sweep.study
    if sweep.config.is_confirmation and any(trial.state != "failed" for trial in study.trials):
        writer.retain_checkpoints(set())  # only the scores are needed
        publish()
        writer.record_event(SweepFinished(reason=reason))
        return
    if not study.objective.metric and any(trial.state == "complete" for trial in study.trials):
        write_report(sweep, "finished")
        publish()
        writer.record_event(SweepFinished(reason=reason))
        return
    if not (ranking := sweep.rank_trials()):
        raise _make_no_result_error(study)
    best_trial = ranking[0]
    if any(trial.has_weights for trial in ranking):  # a trial killed at the deadline may lack its best epoch's weights
        exportable = (
            trial
            for trial in ranking
            if trial.state == "complete" or sweep.is_exported(trial) or sweep.checkpoints.find_best_weights(trial)
        )
        best_trial = next(exportable, best_trial)
    assert best_trial.best
    if not sweep.is_exported(best_trial) or not sweep.best_directory.is_dir():
        with contextlib.chdir(loaded.working_directory), configure_task_workers(loaded.found):
            results = export_best_trial(sweep, best_trial, loaded.found.task, loaded.data)
        event = BestTrialExported(
            trial=best_trial.number,
            epoch=best_trial.best["epoch"],
            test_scores=results.scores or None,
            notes=results.notes,
            test_intervals=results.intervals,
        )
        writer.record_event(event)
    unfinished = (t for t in study.trials if t.state in ("failed", "stopped") or t.number in study.active)
    retained = (best_trial, *study.rank_trials()[: sweep.run_config.keep], *unfinished)
    writer.retain_checkpoints(
        {*(trial.number for trial in retained), *study.get_contending_trials(sweep.run_config.keep)}
    )
    write_optuna_study(sweep)
    write_report(sweep, "finished", importances := compute_importances(sweep))
    for path in sweep.path.glob(f".*{PARTIAL_SUFFIX}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    publish()
    writer.record_event(SweepFinished(reason=reason, importance=importances))


def _make_no_result_error(study: Study) -> SweepError:
    def compute_violation(trial: TrialRecord) -> float:
        unmet = study.get_unmet_requirements(trial)
        return sum(requirement.compute_violation(trial.all_metrics.get(requirement.name)) for requirement in unmet)

    if scored := [trial for trial in study.trials if trial.score and trial.state not in DISQUALIFIED]:
        closest = min(scored, key=compute_violation)
        names = [requirement.name for requirement in study.get_unmet_requirements(closest)]
        values = ", ".join(f"{name} {format_score(closest.all_metrics.get(name))}" for name in names)
        return SweepError(
            f"No trial meets {' and '.join(map(str, study.objective.requirements))}, so nothing was exported. "
            f"The closest is trial {closest.number}, with {values}. Resume with more --trials, or with other ranges."
        )
    states = [trial.state for trial in study.trials]
    counts = ", ".join(
        f"{states.count(state)} {state}" for state in ("failed", "diverged", "stopped", "pruned") if state in states
    )
    first_error = next((f" Trial {trial.number}: {trial.error}" for trial in study.trials if trial.error), "")
    cause = f"{counts}.{first_error}" if counts else "the time ran out before the first epoch ended. Allow more --time."
    error_type = TrialsFailedError if "failed" in states else SweepError
    return error_type(f"No trial gave a valid result, so nothing was exported: {cause}")


@contextlib.contextmanager
def delete_sweep_if_rejected(writer: Writer) -> Iterator[None]:
    """Delete a new sweep whose first trial shows `epochs` to be invalid, so that the fixed command can reuse --out."""
    try:
        yield
    except EpochLimitError:
        is_detached = (writer.sweep.path / "logs" / "driver.log").exists()  # the error is written to that log
        if not writer.study.epochs_run and not is_detached:
            writer.delete_directory()
        raise


@contextlib.contextmanager
def _translate_errors(writer: Writer) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        path = error.filename or format_path(writer.sweep.path)
        raise SweepError(f"Cannot write {path}: {error.strerror}. Free disk space there.") from error
    except Exception:
        check_interrupted()
        raise


def _record_stop(writer: Writer, error: BaseException) -> None:
    """Record why the sweep stopped, and write its report. A failure here must not hide `error`."""
    sweep, event = writer.sweep, SweepStopped(state="interrupted")
    if isinstance(error, Exception):
        text = str(error) if isinstance(error, SweepError) else "".join(traceback.format_exception(error))
        event = SweepStopped(state="failed", error=text)
    try:
        sweep.reload()  # the interruption may have left an event partly applied
        if sweep.end_event:
            return
        writer.record_event(event)
        if not sweep.config.is_confirmation:
            from sweeps.reporting.report import write_report

            write_report(sweep, event.state)
    except Exception as report_error:
        if isinstance(report_error, OSError) and report_error.strerror and report_error.strerror in str(error):
            return  # `error` reports the same cause, such as a full disk
        console.log_warning(f"Failed to write the report of {format_path(sweep.path)}: {report_error}")


@contextlib.contextmanager
def record_stop_on_error(writer: Writer) -> Iterator[None]:
    """On an error or an interruption, record it, write the report, and add the resume command to the message."""
    sweep = writer.sweep
    directory = sweep.path.parent if sweep.config.is_confirmation else sweep.path
    try:
        with _translate_errors(writer):
            yield
    except EpochLimitError:  # a resume cannot change `epochs`
        raise
    except (KeyboardInterrupt, SweepError) as error:
        _record_stop(writer, error)
        advice = f"\nTo resume: {format_command('resume', directory)}"
        is_budget_spent = not sweep.study.active and len(sweep.study.config_trials) == sweep.run_config.trials
        failure: Interrupted | SweepError
        if isinstance(error, SweepError):
            if isinstance(error, TrialsFailedError):
                advice = f"\nAfter fixing that, resume with: {format_command('resume', directory, '--retry-failed')}"
            elif is_budget_spent and not sweep.study.rank_trials():
                advice = ""
            failure = error
            failure.args = (f"{error}{advice}",)
        elif isinstance(error, AllocationExpired):
            failure = AllocationExpired(
                f"Stopped before the Slurm job's time limit; the finished epochs are saved.{advice}"
            )
        else:
            failure = Interrupted(f"Interrupted; the finished epochs are saved.{advice}")
        failure.sweep_directory = directory
        raise failure from error.__cause__
    except Exception as error:
        _record_stop(writer, error)
        raise
