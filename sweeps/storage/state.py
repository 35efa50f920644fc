"""The state of every trial, derived from the journal's events."""

import bisect
import math
import random
import statistics
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sweeps.space.macros import INTEGER_MACROS, REPEAT_MACRO, SEED_MACRO, expand_macros
from sweeps.space.objective import Objective, Requirement, Score, get_goal_sign
from sweeps.space.pareto import Point, rank_points
from sweeps.space.space import Params, Space
from sweeps.space.values import to_canonical_json
from sweeps.storage import events
from sweeps.storage.cost_model import CostModel
from sweeps.storage.curve import Curve, get_progress, limit_window
from sweeps.storage.events import Epoch, Finalist, Outcome, SchedulingMode, StepAxis, TrialQueued
from sweeps.storage.paired_comparison import ExampleOutcomes
from sweeps.tasks.task import Unit

# A "pending" trial's job ended early, and runs again as soon as a worker is free.
State = Literal["running", "pending", "paused", "complete", "diverged", "failed", "stopped", "pruned"]
DISQUALIFIED = ("diverged", "failed", "pruned")
MAX_RETAINED_FRONT_SIZE = 32  # the number of trials on the Pareto front whose weights and files are retained


@dataclass
class TrialRecord:
    """Everything that the journal records about one trial."""

    number: int
    params: Params
    is_baseline: bool
    curve: Curve = field(compare=False)  # derived from `history`
    start_time: float = 0.0  # on the sweep's clock
    state: State = "running"
    history: list[Epoch] = field(default_factory=list)
    current_epoch: int = 0  # less than len(history) while the trial repeats epochs
    checkpoint_epoch: int = 0
    stop_epoch: int = 0  # of its latest job
    max_epoch: int = 0  # the highest current_epoch so far
    best: Epoch | None = None
    score: Score | None = None
    value: float | None = None  # the score, with the metric's own sign; with `further_trials`, their common mean
    seconds: float = 0.0
    epochs_trained: int = 0  # including repeated epochs
    revision: int = 0  # the number of times that a repeated epoch has changed the history
    retry_count: int = 0  # since max_epoch last increased
    has_resumed: bool = False  # its latest job started after its first epoch
    needs_whole_gpu: bool = False
    has_weights: bool = False
    weights_ambiguity: str | None = None  # why the saved weights may not be the scored ones
    no_checkpoint_reason: str | None = None
    model_input: dict[str, Any] | None = None
    worker: str = ""
    error: str | None = None
    results: dict[str, Any] = field(default_factory=dict)  # metrics reported outside the epoch loop
    latest_metrics: dict[str, Any] = field(default_factory=dict)
    example_outcomes: ExampleOutcomes | None = None  # of the best epoch
    request: TrialQueued | None = None
    is_retired: bool = False
    sampler_state: dict[str, Any] | None = None
    # Of an Optuna objective. Once it has asked for a value, `params` holds only `used_params`.
    proposed_params: Params = field(default_factory=dict)
    used_params: Params = field(default_factory=dict)
    user_attrs: dict[str, Any] = field(default_factory=dict)
    unexpanded_params: Params = field(default_factory=dict)  # `params`, with its macros
    repeat: int = 0  # the index of its seed or fold
    has_common_seed: bool = False  # its seed depends on `repeat` instead of `number`
    first_trial: int | None = None  # in a later repeat, the number of its configuration's first trial
    further_trials: list[int] = field(default_factory=list)  # in a first trial, the numbers of its later repeats

    @property
    def all_metrics(self) -> dict[str, Any]:
        """Every reported metric, with the best epoch's value where that epoch has one."""
        return self.results | self.latest_metrics | (self.best["metrics"] if self.best else {})

    @property
    def trains_in_full(self) -> bool:
        return self.is_baseline or self.request is not None

    def get_seed(self, sweep_seed: int) -> int:
        if self.request and self.request.seed is not None:
            return self.request.seed
        key = f"repeat:{self.repeat}" if self.has_common_seed else self.number
        return random.Random(f"{sweep_seed}:{key}").getrandbits(32)


class Study:
    """All trials of a sweep, derived from its events."""

    def __init__(
        self, objective: Objective, epochs: int, seed: int = 0, unit: Unit = "epoch", repeat_count: int = 1
    ) -> None:
        self.objective = objective  # its `summary` and `window` follow the trials, unless the user has set `summary`
        self.epochs, self.seed, self.unit, self.repeat_count = epochs, seed, unit, repeat_count
        self.axis: StepAxis | None = None
        self.has_final_values = False  # some trial has replaced the score of its curve with a value of its own
        self.has_finished = False  # at least once
        self._accepts_final_values = objective.summary is None
        self.trials: list[TrialRecord] = []
        self.config_trials: list[TrialRecord] = []  # the first of each configuration; only these count as its budget
        self.active: dict[int, TrialRecord] = {}  # running or pending
        self.state_changes: list[int] = []  # the trial's number, for each change of state
        self.tried_configs: set[str] = set()
        self.queue: dict[str, TrialQueued] = {}  # by id, until they start
        self.request_ids: set[str] = set()
        self.finalists: list[Finalist] = []
        self.epochs_run = 0
        self.max_trial_seconds = math.inf  # bounds the estimates
        self.mode: SchedulingMode = "pausing"
        self._cost_model = CostModel()

    @property
    def scores_best_value(self) -> bool:
        """Whether a score is the best single value, so that further training can only improve it."""
        return self.objective.summary in (None, "best") and self.objective.window == 1 and not self.has_final_values

    def apply_event(self, event: events.Event, clock: float = 0.0) -> None:
        match event:
            case events.JobStarted():
                self._start_job(event, clock)
            case events.TrialProgressed():
                self._record_progress(event)
            case events.TrialDescribed():
                self._describe_trial(self.trials[event.trial], event)
            case TrialQueued():
                self.queue[event.id] = event
                self.request_ids.add(event.id)
            case events.ConfirmationFinished():
                self.finalists = event.finalists
            case events.RungsLearned():
                self.epochs = event.rungs[-1]
            case events.AxisChanged():
                self.axis = event.axis
                for trial in self.trials:
                    self._requeue_if_short_of_rung(trial)
            case events.WindowChanged():
                self._set_objective(replace(self.objective, window=event.window))
            case events.UnitDetected():
                self.unit = event.unit
            case events.ModeChanged():
                self.mode = event.mode
            case events.SweepResumed():
                self._resume_trials(event)
            case events.SweepFinished() | events.SweepStopped():
                self.has_finished |= isinstance(event, events.SweepFinished)
                self._requeue_active_trials()

    def fill_missing_params(self, space: Space) -> None:
        """Give trials that predate a parameter of `space` its default value."""

        def fill_params(params: Params) -> Params:
            defaults = space.get_missing_params(params)
            return params | {name: value for name, value in defaults.items() if value is not None}

        for trial in self.trials:
            self._set_params(trial, fill_params(trial.unexpanded_params))
        self.queue = {key: replace(request, params=fill_params(request.params)) for key, request in self.queue.items()}

    def get_best_epoch(self, trial: TrialRecord, last_epoch: int) -> tuple[Epoch | None, Score | None]:
        """Return the trial's best epoch up to `last_epoch`, and the key by which it was selected."""
        best = trial.curve.get_best(last_epoch)
        return (best.epoch, best.key) if best else (None, None)

    def get_progress(self, trial: TrialRecord, epoch_count: int | None = None) -> float:
        """Return the trial's progress in the unit of the rungs, after `epoch_count` epochs or by default after all."""
        epoch_count = len(trial.history) if epoch_count is None else epoch_count
        if not 0 < epoch_count <= len(trial.history):
            return epoch_count
        return get_progress(trial.history[epoch_count - 1], self.axis)

    def count_epochs(self, trial: TrialRecord, rung: int) -> int:
        """Return the number of the trial's first epoch that reaches `rung` and has the metric. It may not exist yet."""
        history, count = trial.history, rung
        if self.axis:
            count = bisect.bisect_left(history, float(rung), key=lambda epoch: get_progress(epoch, self.axis)) + 1
        while count < len(history) and self.objective.metric not in history[count - 1]["metrics"]:
            count += 1
        return count

    def get_rung_score(self, trial: TrialRecord, rung: int) -> Score | None:
        """Return the trial's score at `rung`, or its latest if it has not reached it."""
        if rung >= self.epochs:
            return trial.score
        best = trial.curve.get_best(self.count_epochs(trial, rung))
        return best.score if best else None

    def get_point(self, trial: TrialRecord, rung: int) -> Point:
        """Return the trial's value of each objective at `rung`, negated to minimize, or infinity if it has none."""
        score, metrics = self.get_rung_score(trial, rung), trial.all_metrics
        if rung < self.epochs and (best := trial.curve.get_best(self.count_epochs(trial, rung))):
            metrics |= best.epoch["metrics"]
        others = (
            math.inf if metrics.get(name) is None else get_goal_sign(goal) * metrics[name]
            for name, goal in self.objective.other_goals
        )
        return (score.value if score else math.inf, *others)

    def find_pareto_front(self) -> list[int]:
        """Return the complete trials that no other dominates, the least crowded first. One objective has no front."""
        if not self.objective.other_goals:
            return []
        complete = (trial for trial in self.trials if trial.state == "complete" and self.is_eligible(trial))
        points = {trial.number: self.get_point(trial, self.epochs) for trial in complete}
        ranks = rank_points({number: point for number, point in points.items() if math.inf not in point})
        return sorted((number for number in ranks if ranks[number][0] == 0), key=ranks.__getitem__)

    def get_repeat_losses(self, trial: TrialRecord) -> list[float]:
        """Return the score of each repeat, up to the first unfinished one. One without a valid result has infinity."""
        losses = []
        for each in (trial, *(self.trials[number] for number in trial.further_trials)):
            if each.state in ("running", "pending", "paused") or trial.state != "complete":
                break
            is_valid = each.state == "complete" and self.is_eligible(each)
            losses.append(each.score.value if each.score and is_valid else math.inf)
        return losses

    def get_contending_trials(self, keep: int) -> list[int]:
        """Return the trials whose weights are retained for the Pareto front, or since their mean may be the best."""
        if self.repeat_count > 1:
            return [
                trial.number
                for rank, trial in enumerate(self.rank_trials())
                if rank < keep or 0 < sum(map(math.isfinite, self.get_repeat_losses(trial))) < self.repeat_count
            ]
        # A trial that --trial-time has ended may have the best score and still rank below the others.
        leaders = self.rank_trials()[:keep] if self.has_final_values and self.max_trial_seconds < math.inf else []
        return [trial.number for trial in leaders] + self.find_pareto_front()[:MAX_RETAINED_FRONT_SIZE]

    def has_final_score(self, trial: TrialRecord) -> bool:
        """Return whether the trial is complete, unless --trial-time ended it before a final value that others have."""
        return trial.state == "complete" and not (trial.error and self.has_final_values)

    def has_reached(self, trial: TrialRecord, rung: int) -> bool:
        return self.get_progress(trial) >= rung or trial.state == "complete"

    def get_unmet_requirements(self, trial: TrialRecord) -> list[Requirement]:
        """Return the requirements that the trial violates, or whose metric it has not reported."""
        metrics = trial.all_metrics if self.objective.requirements else {}
        return [each for each in self.objective.requirements if each.compute_violation(metrics.get(each.name))]

    def is_eligible(self, trial: TrialRecord) -> bool:
        """Return whether the trial can still be the best. A per-epoch metric may yet meet its requirement."""
        return trial.state not in DISQUALIFIED and not any(
            trial.state == "complete" or each.name in trial.results for each in self.get_unmet_requirements(trial)
        )

    def rank_trials(self) -> list[TrialRecord]:
        """Return the valid trials, ordered by their scores.

        Unless `scores_best_value`, incomplete trials follow the complete ones, the furthest first.
        With several objectives, the Pareto front comes first. With repeats, the most repeats do, then the best mean.
        Confirmed finalists are adjacent, in the order of their means, at the rank of the best of them.
        """
        ranking = [
            trial
            for trial in self.config_trials
            if trial.score and trial.state not in DISQUALIFIED and not self.get_unmet_requirements(trial)
        ]
        ranking.sort(key=lambda trial: (trial.score, trial.state != "complete", trial.number))
        if not self.scores_best_value:
            ranking.sort(key=lambda trial: -math.inf if self.has_final_score(trial) else -int(self.get_progress(trial)))
        if self.repeat_count > 1:
            ranking.sort(key=self._get_repeat_key)
        if front := set(self.find_pareto_front()):
            ranking.sort(key=lambda trial: (trial.number not in front, trial.state != "complete"))
        order = {finalist["trial"]: index for index, finalist in enumerate(self.finalists)}
        first = next((index for index, trial in enumerate(ranking) if trial.number in order), len(ranking))
        return ranking[:first] + sorted(ranking[first:], key=lambda trial: order.get(trial.number, len(order)))

    def estimate_seconds(self, trial: TrialRecord, start: int, stop: int) -> float:
        """Return the expected duration of epochs `start + 1` through `stop`, or 0 before the trial's first epoch."""
        if not trial.history:
            return 0.0
        elapsed_seconds = sum(epoch["seconds"] for epoch in trial.history)
        estimate_cost = self._cost_model.estimate_cost
        scale = elapsed_seconds / estimate_cost(0, len(trial.history))
        return min(scale * estimate_cost(start, stop), max(0, self.max_trial_seconds - scale * estimate_cost(0, start)))

    def _get_repeat_key(self, trial: TrialRecord) -> tuple[float, ...]:
        losses = self.get_repeat_losses(trial)
        valid_losses = list(filter(math.isfinite, losses))
        return not losses, math.inf in losses, -len(valid_losses), math.fsum(valid_losses)

    def _set_params(self, trial: TrialRecord, params: Params) -> None:
        macros = {SEED_MACRO: trial.get_seed(self.seed), REPEAT_MACRO: trial.repeat}
        trial.unexpanded_params, trial.params = params, expand_macros(params, macros)
        self.tried_configs.add(to_canonical_json(params))

    def _set_state(self, trial: TrialRecord, state: State) -> None:
        trial.state = state
        self.state_changes.append(trial.number)
        if state in ("running", "pending"):
            self.active[trial.number] = trial
        else:
            self.active.pop(trial.number, None)

    def _requeue_active_trials(self) -> None:
        for trial in list(self.active.values()):
            self._set_state(trial, "pending")

    def _resume_trials(self, event: events.SweepResumed) -> None:
        self._requeue_active_trials()
        for trial in (self.trials[number] for number in event.retried_trials):
            if trial.state in ("paused", "complete"):
                trial.stop_epoch = self.epochs
            trial.retry_count, trial.error = 0, None
            self._set_state(trial, "pending")
        for trial in (self.trials[number] for number in event.retired_trials):
            trial.is_retired = True
            if trial.state in ("pending", "paused"):
                self._set_state(trial, "stopped")

    def _start_job(self, event: events.JobStarted, clock: float) -> None:
        if event.trial == len(self.trials) and event.params is not None:
            request = self.queue.pop(event.request_id) if event.request_id else None
            curve, is_baseline = Curve(self.objective), bool(event.is_baseline)
            trial = TrialRecord(event.trial, event.params, is_baseline, curve, clock, request=request)
            self.trials.append(trial)
            trial.has_common_seed, trial.first_trial = self.repeat_count > 1, event.first_trial
            if event.first_trial is None:
                self.config_trials.append(trial)
                trial.repeat = request.repeat if request else 0
            else:
                self.trials[event.first_trial].further_trials.append(trial.number)
                trial.repeat = len(self.trials[event.first_trial].further_trials)
            self._set_params(trial, event.params)
            trial.proposed_params, trial.sampler_state = trial.params, event.sampler_state
        trial = self.trials[event.trial]
        trial.current_epoch, trial.stop_epoch, trial.worker = event.start, event.stop, event.worker
        trial.has_resumed = event.start > 0
        trial.checkpoint_epoch = min(trial.checkpoint_epoch, event.start)
        self._set_state(trial, "running")

    def _describe_trial(self, trial: TrialRecord, event: events.TrialDescribed) -> None:
        trial.user_attrs = trial.user_attrs | event.user_attrs
        if event.params:
            trial.used_params = trial.used_params | event.params
            macros = {name: value for name, value in trial.unexpanded_params.items() if value in INTEGER_MACROS}
            self._set_params(trial, trial.used_params | macros)  # a later repeat expands them to other values

    def _record_progress(self, event: events.TrialProgressed) -> None:
        trial = self.trials[event.trial]
        if event.summary and not self.objective.summary:
            self._set_objective(replace(self.objective, summary=event.summary, window=1))
        for epoch in event.epochs:
            self._record_epoch(trial, epoch)
        if event.example_outcomes and trial.best and event.example_outcomes[0] == trial.best["epoch"]:
            trial.example_outcomes = event.example_outcomes[1]
        if event.has_checkpoint:
            trial.checkpoint_epoch, trial.no_checkpoint_reason = trial.current_epoch, None
        if event.has_weights:
            trial.has_weights, trial.weights_ambiguity = True, event.weights_ambiguity
        trial.no_checkpoint_reason = event.no_checkpoint_reason or trial.no_checkpoint_reason
        trial.model_input = event.model_input or trial.model_input
        trial.results = trial.results | event.results
        if event.outcome:
            self._end_job(trial, event.outcome, event.error)
            self._update_score(trial)

    def _set_objective(self, objective: Objective) -> None:
        self.objective = objective
        for trial in self.trials:
            trial.curve = Curve(objective, trial.history)
            self._update_score(trial)
            self.state_changes.append(trial.number)

    def _update_score(self, trial: TrialRecord) -> None:
        curve = trial.curve
        if trial.state == "complete" and (window := limit_window(self.objective.window, curve)) < self.objective.window:
            curve = Curve(replace(self.objective, window=window), trial.history)
        best = curve.get_best()
        epoch, score = (best.epoch, best.score) if best else (None, None)
        if score and (final_value := self._get_final_value(trial)) is not None:
            score, self.has_final_values = score._replace(value=self.objective.sign * final_value), True
        if epoch is not trial.best:
            trial.example_outcomes = None
        trial.best, trial.score = epoch, score
        trial.value = self.objective.sign * score.value + 0.0 if score else None  # never -0.0
        first = trial if trial.first_trial is None else self.trials[trial.first_trial]
        if first.further_trials and (losses := list(filter(math.isfinite, self.get_repeat_losses(first)))):
            first.value = self.objective.sign * statistics.fmean(losses) + 0.0

    def _get_final_value(self, trial: TrialRecord) -> float | None:
        """Return an assigned `run.summary` or a returned value. An epoch loop's results are not of its kept weights."""
        is_accepted = self._accepts_final_values and self.unit == "report" and trial.state == "complete"
        return trial.results.get(self.objective.metric) if is_accepted else None

    def _requeue_if_short_of_rung(self, trial: TrialRecord) -> None:
        """The job of such a trial measured its progress on another axis."""
        if trial.state == "paused" and self.get_progress(trial, trial.current_epoch) < trial.stop_epoch:
            self._set_state(trial, "pending")

    def _record_epoch(self, trial: TrialRecord, epoch: Epoch) -> None:
        number = trial.current_epoch = epoch["epoch"]
        metrics = epoch["metrics"]
        trial.seconds += epoch["seconds"]
        trial.epochs_trained += 1
        if number > trial.max_epoch:
            trial.max_epoch, trial.retry_count = number, 0
        if number <= len(trial.history):
            if to_canonical_json(metrics) == to_canonical_json(trial.history[number - 1]["metrics"]):
                return
            self._truncate_history(trial, number - 1)  # the history must describe the trial's current weights
        trial.history.append(epoch)
        trial.latest_metrics |= metrics
        self.epochs_run += 1
        if number > 1:
            self._cost_model.record_epoch(number, trial.history[-2]["seconds"], epoch["seconds"])
        trial.curve.append_epoch(epoch)
        self._update_score(trial)

    def _truncate_history(self, trial: TrialRecord, length: int) -> None:
        self.epochs_run -= len(trial.history) - length
        del trial.history[length:]
        trial.curve = Curve(self.objective, trial.history)
        self._update_score(trial)
        trial.revision += 1
        trial.example_outcomes = None

    def _discard_results(self, trial: TrialRecord) -> None:
        self._truncate_history(trial, 0)
        trial.current_epoch = trial.checkpoint_epoch = 0
        trial.results, trial.latest_metrics, trial.error = {}, {}, None
        if trial.state == "complete":
            trial.stop_epoch = self.epochs

    def _end_job(self, trial: TrialRecord, outcome: Outcome, error: str | None) -> None:
        if outcome in ("paused", "complete", "diverged", "failed", "stopped", "pruned"):
            if outcome == "complete" and trial.current_epoch < len(trial.history):
                self._truncate_history(trial, trial.current_epoch)
            trial.error = error
            self._set_state(trial, outcome)
            if trial.history and "step" in trial.history[-1]:
                self._requeue_if_short_of_rung(trial)
            return
        if outcome == "lost":
            trial.retry_count += 1
        elif outcome == "crowded":
            trial.needs_whole_gpu = True
        elif outcome == "restart":
            trial.checkpoint_epoch = 0
        elif outcome == "invalidated":
            self._discard_results(trial)
        self._set_state(trial, "pending")
