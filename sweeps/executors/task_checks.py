"""Stops a sweep whose results show a mistake in the task or in --require."""

from sweeps.errors import InputError, TrialsFailedError, is_misspelled, suggest_name
from sweeps.search.failure_detection import FailureDetector
from sweeps.storage.state import Study, TrialRecord


def check_required_metrics(study: Study, trial: TrialRecord) -> None:
    """Raise InputError if --require or `metrics` names a metric that no trial reports.

    A metric may be reported after the epoch loop, so this waits for a complete trial unless the name is a typo.
    A complete trial with an error was ended by --trial-time, so its code after the loop has not run.
    """
    settings = {name: "`metrics`" for name, _ in study.objective.other_goals}
    settings |= {each.name: "--require" for each in study.objective.requirements}
    for name in (name for name in settings if name not in trial.all_metrics):
        # An objective may be reported after the loop and resemble another, as `value_1` does `value_0`.
        other_names = trial.all_metrics.keys() - (study.objective.goals if name in study.objective.goals else ())
        is_certain = (trial.state == "complete" and not trial.error) or is_misspelled(name, other_names)
        if is_certain and not any(name in other.all_metrics for other in study.trials):
            raise InputError(
                f"{settings[name]} names '{name}', which no trial reports. {suggest_name(name, trial.all_metrics)} "
                "Report it, or start a new sweep that learns from this one with --from."
            )


def check_common_failure(failure_detector: FailureDetector) -> None:
    """Raise TrialsFailedError if trials fail regardless of their parameters."""
    if streak := failure_detector.suspected_streak:
        raise TrialsFailedError(
            f"{len(streak.trials)} trials failed with the same error, regardless of their parameters, so the sweep "
            f"stopped. Their progress is saved. The first error:\n{streak.traceback.strip()}"
        )
