"""A sweep's results. The dataclass fields are the Python API and the keys of `--json`."""

import functools
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from sweeps.config.validation import validate_option
from sweeps.redaction import redact_output_and_errors
from sweeps.search.confirmation import is_paired_difference_noise
from sweeps.search.rungs import MIN_SCORE_PAIRS, Bracket
from sweeps.space.objective import get_goal_sign
from sweeps.space.space import Params
from sweeps.storage.codec import decode_space
from sweeps.storage.events import BestTrialExported, Finalist
from sweeps.storage.paired_comparison import is_significantly_different
from sweeps.storage.request_queue import list_requests
from sweeps.storage.state import DISQUALIFIED, Study, TrialRecord
from sweeps.storage.sweep_directory import SweepDirectory, SweepState

if TYPE_CHECKING:
    import pandas


class _Subscriptable:
    """Allows `summary["best"]["value"]`, as on the parsed JSON."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@dataclass(frozen=True, kw_only=True)
class Best(_Subscriptable):
    """The best trial, at its best epoch."""

    trial: int
    epoch: int
    value: float
    params: Params
    test: dict[str, float] | None
    test_intervals: dict[str, list[float]] = field(default_factory=dict)  # 95% confidence intervals


@dataclass(frozen=True, kw_only=True)
class Lead(_Subscriptable):
    """The margin by which the best trial is better than the runner-up or the baseline."""

    over: Literal["runner-up", "baseline"]
    trial: int
    lead: float
    judged_by: Literal["examples", "seeds", "repeats"] | None = (
        None  # the source of the noise estimate, if there is one
    )
    within_noise: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TrialSummary(_Subscriptable):
    """One trial's parameters and results."""

    number: int
    state: str
    baseline: bool
    params: Params
    best_value: float | None
    best_epoch: int | None
    seconds: float
    error: str | None
    results: dict[str, Any]  # metrics reported outside the epoch loop
    metrics: dict[str, Any]  # all reported metrics, as of the best epoch
    user_attrs: dict[str, Any]  # of an Optuna objective
    unmet: list[str]  # the requirements that it violates
    added: bool  # whether `sweep add` queued it
    repeats: int | None  # the trial of another sweep that it retrains
    history: list[dict[str, Any]] = field(repr=False)  # the epochs that reported the objective's metric
    repeat: int = 0  # the index of its seed or fold
    first_trial: int | None = None  # in a later repeat, the first trial of its configuration
    # In a first trial, the score of each finished repeat, or None if it has none. `best_value` is their mean.
    repeat_values: list[float | None] = field(default_factory=list)
    sd: float | None = None  # the standard deviation of `repeat_values`

    @property
    def length(self) -> int:
        """The last epoch in `history`, or 0."""
        return self.history[-1]["epoch"] if self.history else 0


@dataclass(frozen=True, kw_only=True)
class Summary(_Subscriptable):
    """A sweep's results. `best` is None if no trial has a valid result."""

    dir: str | None
    task: str
    state: SweepState
    metric: str
    goal: str
    score_rule: str = ""  # how each curve is reduced to its trial's score
    best: Best | None
    trials: list[TrialSummary] = field(repr=False)
    ranking: list[int] = field(default_factory=list, repr=False)  # the numbers of the eligible trials, best first
    goals: dict[str, str] = field(default_factory=dict)  # by metric, for each objective
    pareto: list[int] = field(default_factory=list)  # the trials on the Pareto front, ordered by `metric`
    selection: list[str] = field(default_factory=list)  # requirements that were given after the search
    searched: list[str] = field(default_factory=list, repr=False)  # the names of the searched parameters
    repeat_count: int = 1
    rungs: list[int] = field(default_factory=list)
    common_rung: int = 1  # the highest before which no trial was pruned
    unit: str = "epoch"  # or "report"
    epochs_run: int = 0
    epochs_saved: int = 0  # compared with training every trial to the last epoch
    early_stopping_caveat: str | None = None  # why it cannot be trusted on this task; no saving is then claimed
    seconds: float = 0.0
    seed: int | None = None
    reason: str | None = None  # why it finished: "trials", "time", "space" or "target"
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    queued: int = 0  # configurations from `sweep add` that have not started
    leads: list[Lead] = field(default_factory=list)
    confirmed: list[Finalist] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about the data and the best trial's test scores

    @property
    def config_count(self) -> int:
        """The number of trials, without the later repeats of a configuration."""
        return sum(trial.first_trial is None for trial in self.trials)

    def to_dict(self) -> dict[str, Any]:
        """Return the dictionary that `--json` prints."""
        return vars(self) | {
            "best": self.best and vars(self.best),
            "leads": list(map(vars, self.leads)),
            "trials": list(map(vars, self.trials)),
        }

    def rows(self) -> list[dict[str, Any]]:
        """Return a flat row for each trial, as `--csv` prints it."""
        rows = []
        for trial in self.trials:
            row = {
                "number": trial.number,
                "state": trial.state,
                self.metric or "best_value": trial.best_value,
                "best_epoch": trial.best_epoch,
                "epochs": trial.length,
                "seconds": trial.seconds,
                "error": trial.error,
            }
            if self.repeat_count > 1:
                row |= {"repeat": trial.repeat, "first_trial": trial.first_trial}
                row |= {"repeat_count": len(trial.repeat_values), "sd": trial.sd}
            if len(self.goals) > 1:
                row["pareto"] = trial.number in self.pareto
            if self.requirements:
                row["unmet"] = ", ".join(trial.unmet)
            row |= {f"params.{name}" if name in row else name: value for name, value in trial.params.items()}
            metrics = {name: value for name, value in (trial.user_attrs | trial.metrics).items() if name != self.metric}
            rows.append(row | {f"metrics.{name}" if name in row else name: value for name, value in metrics.items()})
        return rows

    def dataframe(self) -> "pandas.DataFrame":
        """Return `rows()` as a pandas data frame."""
        import pandas

        return pandas.DataFrame(self.rows())


def _get_public_state(trial: TrialRecord, sweep_state: SweepState) -> str:
    if trial.state == sweep_state == "running":
        return "running"
    if trial.state == "paused" and sweep_state == "finished" and trial.history and not trial.score:
        return "diverged"  # its metric was never finite
    if trial.state in ("running", "pending", "paused"):  # it can be promoted until the sweep finishes
        return "pruned" if sweep_state == "finished" else "paused"
    return "pruned" if trial.state == "stopped" else trial.state


def summarize_trial(trial: TrialRecord, study: Study, sweep_state: SweepState) -> TrialSummary:
    """Summarize `trial`. `sweep_state` determines whether an unfinished trial is running, paused or pruned."""
    metric, all_metrics = study.objective.metric, trial.all_metrics
    source_trial = trial.request.source_trial if trial.request else None
    unmet = study.get_unmet_requirements(trial) if trial.best and trial.state not in DISQUALIFIED else []
    losses = study.get_repeat_losses(trial) if study.repeat_count > 1 and trial.first_trial is None else []
    valid_losses = list(filter(math.isfinite, losses))
    return TrialSummary(
        number=trial.number,
        state=_get_public_state(trial, sweep_state),
        baseline=trial.is_baseline,
        params=trial.params,
        best_value=trial.value,
        best_epoch=trial.best["epoch"] if trial.best else None,
        seconds=round(trial.seconds, 3),
        error=trial.error,
        results=trial.results,
        user_attrs=trial.user_attrs,
        metrics=all_metrics | ({metric: trial.value} if trial.best else {}),
        unmet=[str(requirement) for requirement in unmet if requirement.name in all_metrics],
        added=trial.request is not None and source_trial is None,
        repeats=source_trial,
        repeat=trial.repeat,
        first_trial=trial.first_trial,
        repeat_values=[study.objective.sign * loss + 0.0 if math.isfinite(loss) else None for loss in losses],
        sd=statistics.stdev(valid_losses) if len(valid_losses) > 1 else None,
        history=[
            {"epoch": epoch["epoch"], **epoch["metrics"]}
            for epoch in trial.history
            if epoch["metrics"].get(metric) is not None
        ],
    )


def summarize_best_trial(trial: TrialRecord, export_event: BestTrialExported | None) -> Best:
    """Summarize the best epoch of `trial`, with the test scores of `export_event`."""
    assert trial.best and trial.value is not None
    return Best(
        trial=trial.number,
        epoch=trial.best["epoch"],
        value=trial.value,
        params=trial.params,
        test=export_event.test_scores if export_event else None,
        test_intervals=export_event.test_intervals if export_event else {},
    )


def _compute_lead(study: Study, best: TrialRecord, other: TrialRecord) -> Lead:
    """Compare the means over new seeds or common repeats if both trials have them, and otherwise the scores."""
    assert best.score and other.score
    make_lead = functools.partial(Lead, over="baseline" if other.is_baseline else "runner-up", trial=other.number)
    finalists = {finalist["trial"]: finalist for finalist in study.finalists}
    best_runs, other_runs = finalists.get(best.number), finalists.get(other.number)
    if best_runs and other_runs and best_runs["mean"] is not None and other_runs["mean"] is not None:
        margin = get_goal_sign(study.objective.goal) * (other_runs["mean"] - best_runs["mean"]) + 0.0  # never -0.0
        if best_runs["sd"] == other_runs["sd"] == 0:
            return make_lead(lead=margin)
        return make_lead(lead=margin, judged_by="seeds", within_noise=other_runs["within_noise"])
    pairs = zip(study.get_repeat_losses(best), study.get_repeat_losses(other), strict=False)
    if len(pairs_with_results := [pair for pair in pairs if math.inf not in pair]) > 1:
        margins = [second - first for first, second in pairs_with_results]
        if len(set(pairs_with_results)) == 1:  # the repeats have no effect, so they do not measure the noise
            return make_lead(lead=margins[0])
        is_noise = is_paired_difference_noise(margins)
        return make_lead(lead=statistics.fmean(margins), judged_by="repeats", within_noise=is_noise)
    margin = other.score.value - best.score.value
    if best.example_outcomes and other.example_outcomes:
        is_significant = is_significantly_different(best.example_outcomes, other.example_outcomes)
        return make_lead(lead=margin, judged_by="examples", within_noise=not is_significant)
    return make_lead(lead=margin)


def _count_saved_epochs(sweep: SweepDirectory) -> int:
    """Epochs that were retrained for lack of a checkpoint reduce the count."""
    config, study, trials = sweep.config, sweep.study, sweep.study.trials
    lengths = [round(study.get_progress(trial)) for trial in trials if trial.state == "complete"]
    has_variable_length = config.learns_length or sweep.run_config.trial_time
    full_length = sum(lengths) // len(lengths) if has_variable_length and lengths else config.epochs
    paused_lengths = (round(study.get_progress(trial)) for trial in trials if trial.state == "paused")
    skipped_count = sum(max(0, full_length - length) for length in paused_lengths)
    retrained_count = sum(trial.epochs_trained - len(trial.history) for trial in trials)
    return max(0, skipped_count - retrained_count)


def _describe_score_rule(study: Study) -> str:
    objective, unit = study.objective, study.unit
    if study.has_final_values:
        return f"the final {objective.metric} that it assigns or returns"
    if objective.window > 1:
        return (
            f"its best mean {objective.metric} over {objective.window} consecutive {unit}s, since the curves are noisy"
        )
    if objective.summary == "mean":
        return f"its mean {objective.metric} over all {unit}s"
    return f"the {objective.metric} of its {objective.summary or 'best'} {unit}"


def _find_early_stopping_caveat(sweep: SweepDirectory) -> str | None:
    rungs, unit = Bracket(sweep.study, sweep.config.rungs).rungs, sweep.config.unit
    if rungs and all(not rung.is_separating and len(rung.scores) >= MIN_SCORE_PAIRS for rung in rungs):
        return "at every rung, the trials tie or differ by no more than their noise"
    if rung := next((rung for rung in rungs if rung.paused and rung.is_reversed), None):
        return f"among the promoted trials, those that led at {unit} {rung.epoch} fell behind later"
    return None


def summarize_sweep(sweep: SweepDirectory, state: SweepState | None = None) -> Summary:
    """Summarize `sweep`. `state` overrides its current state, for a driver that is about to exit."""
    state = state or sweep.state
    config, study = sweep.config, sweep.study
    ranking = sweep.rank_trials()
    export_event = sweep.export_event if ranking and sweep.is_exported(ranking[0]) else None
    rivals = [trial for trial in ranking[1:] if study.scores_best_value or study.has_final_score(trial)]
    compared_trials = rivals[:1] + [trial for trial in rivals[1:] if trial.is_baseline]
    caveat = _find_early_stopping_caveat(sweep) if state == "finished" else None
    return Summary(
        dir=str(sweep.path),
        task=config.task,
        state=state,
        metric=config.metric,
        goal=config.goal,
        score_rule=_describe_score_rule(study) if config.metric else "",
        best=summarize_best_trial(ranking[0], export_event) if ranking else None,
        trials=[summarize_trial(trial, study, state) for trial in study.trials],
        ranking=[trial.number for trial in ranking],
        goals=dict(config.objective.goals) if config.metric else {},
        pareto=sorted(
            study.find_pareto_front(), key=lambda number: study.get_point(study.trials[number], study.epochs)
        ),
        selection=sweep.selection,
        repeat_count=config.repeat_count,
        searched=decode_space(config.space).get_searched_names(),
        rungs=config.rungs if config.has_known_length else [max([1, *(len(trial.history) for trial in study.trials)])],
        common_rung=sweep.common_rung,
        unit=config.unit,
        epochs_run=study.epochs_run,
        epochs_saved=0 if caveat else _count_saved_epochs(sweep),
        early_stopping_caveat=caveat,
        seconds=sweep.clock,
        seed=config.seed,
        reason=sweep.finish_reason,
        requirements=config.requirements,
        constraints=config.constraints,
        queued=len(study.queue) + len(list_requests(sweep.path)),
        leads=[_compute_lead(study, ranking[0], trial) for trial in compared_trials if not config.other_goals],
        confirmed=study.finalists,
        notes=config.notes + (export_event.notes if export_event else []),
    )


@redact_output_and_errors()
def show(folder: str | os.PathLike[str], *, require: str | Sequence[str] = ()) -> Summary:
    """Return the summary of a sweep, whether or not it has finished.

    Args:
        folder: The sweep directory.
        require: Bounds such as "size_mb<5". Only the trials that meet them are ranked.
    """
    sweep = SweepDirectory(folder)
    sweep.select_trials(validate_option("require", require, "--require"))
    return summarize_sweep(sweep)
