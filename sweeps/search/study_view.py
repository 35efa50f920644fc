"""Presents a sweep to an Optuna sampler as a study.

Optuna's finished trials are immutable, but a promotion changes a result. So the study has a storage of its own, whose
trials are rewritten from the journal's state before each suggestion.
"""

import copy
import math
import operator
import random
from collections.abc import Container, Iterable
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from sweeps.search.axes import Axis
from sweeps.search.candidates import Candidates
from sweeps.search.encoding import Encoding
from sweeps.search.rungs import Bracket
from sweeps.space.objective import get_goal_sign
from sweeps.space.pareto import Point
from sweeps.space.space import Params
from sweeps.space.values import to_json_value
from sweeps.storage.state import Study

STUDY_NAME = "sweep"


def compute_losses(standings: Iterable[tuple[tuple[float, ...], int]]) -> dict[int, float]:
    """Return, by trial number, finite values that increase with the standings.

    Each is the trial's score, shifted as far as needed to keep it behind the trials of higher rungs. Failed and
    diverged trials come last, since Optuna's samplers would ignore them as failures, and return to their region.
    """
    ordered = sorted(standings)
    scores = [standing[2] for standing, _ in ordered if math.isfinite(standing[0])]
    margin = (max(scores, default=0) / 2 - min(scores, default=0) / 2) / max(1, len(scores)) or 1
    losses: dict[int, float] = {}
    shift, previous_loss, previous_level = 0.0, -math.inf, ordered[0][0][:2] if ordered else ()
    for standing, number in ordered[: len(scores)]:
        if standing[:2] != previous_level:  # the rung, and the violation of the requirements
            shift = max(0, previous_loss + margin - standing[2])
        losses[number] = previous_loss = standing[2] + shift
        previous_level = standing[:2]
    worst_loss = max(losses.values(), default=0) + margin
    return losses | {number: worst_loss for _, number in ordered[len(scores) :]}


def compute_points(study: Study, numbers: Iterable[int]) -> dict[int, Point]:
    """Return finite losses for each objective. An ineligible trial, or a missing value, is worse than all others."""
    points = {number: study.get_point(study.trials[number], study.epochs) for number in numbers}
    valid = {number: point for number, point in points.items() if study.is_eligible(study.trials[number])}
    columns = (
        [*filter(math.isfinite, (point[axis] for point in valid.values()))] or [0]
        for axis in range(len(study.objective.goals))
    )
    worst = tuple(max(column) + (max(column) - min(column) or 1) for column in columns)
    return {number: tuple(map(min, valid.get(number, worst), worst)) for number in points}


class ViewStorage(InMemoryStorage):
    """Holds one study, whose trials can be changed in any state. A trial's id is its number."""

    def __init__(self, *goals: str) -> None:
        super().__init__()
        self.study_id = self.create_new_study([StudyDirection[goal.upper()] for goal in goals], STUDY_NAME)
        self.trials: dict[int, FrozenTrial] = {}  # in the order of their numbers

    def put_trial(self, number: int) -> FrozenTrial:
        self.trials[number] = trial = optuna.trial.create_trial(state=TrialState.RUNNING)
        trial.number = trial._trial_id = number
        return trial

    def get_trial(self, trial_id: int) -> FrozenTrial:
        return self.trials[trial_id]

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        trials = [trial for trial in self.trials.values() if states is None or trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return BaseStorage.get_best_trial(self, study_id)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self.trials[trial_id].system_attrs[key] = value

    def set_trial_param(
        self, trial_id: int, param_name: str, param_value_internal: float, distribution: BaseDistribution
    ) -> None:
        """Do nothing: the caller writes the value to the object that `get_trial` returned."""


class StudyView(optuna.Study):
    """The study for one suggestion. The default sampler reads `bracket` and `rng` instead of the trials."""

    def __init__(
        self, storage: ViewStorage, sampler: BaseSampler, encoding: Encoding, bracket: Bracket, rng: random.Random
    ) -> None:
        super().__init__(STUDY_NAME, storage, sampler)
        self.storage, self.encoding, self.bracket, self.rng = storage, encoding, bracket, rng

    def stop(self) -> None:
        """Do nothing. A sampler calls this when it has no untried point left, which the sweep detects itself."""

    def update_trials(self, eta: float) -> None:
        """Rewrite the storage's trials. Every trial with a result is complete, whether it is paused, pruned or not."""
        study, trials = self.bracket.study, self.storage.trials
        standings = ((self.bracket.get_standing(record, eta), record.number) for record in study.trials)
        scalar_losses = compute_losses((standing, number) for standing, number in standings if standing)
        losses: dict[int, Point] = {number: (loss,) for number, loss in scalar_losses.items()}
        if study.objective.other_goals:
            losses = compute_points(study, losses)
        signs = list(map(get_goal_sign, study.objective.goals.values()))
        newly_complete = []
        for record in study.trials:
            trial = trials.get(record.number) or self._restore_trial(record.number, record.sampler_state)
            was_complete, loss = trial.state == TrialState.COMPLETE, losses.get(record.number)
            params = self.encoding.encode_trial(record)
            trial.params = params or {}
            trial.distributions = {name: self.encoding.distributions[name] for name in trial.params}
            if params is not None and loss is not None:
                trial.state, trial.values = TrialState.COMPLETE, list(map(operator.mul, signs, loss))
                newly_complete += [] if was_complete else [trial]
            else:
                is_running = params is not None and record.number in study.active
                trial.state, trial.values = TrialState.RUNNING if is_running else TrialState.FAIL, None
        for trial in newly_complete:
            self.sampler.after_trial(self, trial, trial.state, trial.values)

    def ask_params(self, number: int, candidates: Candidates) -> tuple[Params, dict[str, Any] | None]:
        """Return the sampler's values for trial `number`, and the system attributes that it set, as JSON values."""
        previous_attrs = dict(self.storage.get_study_system_attrs(self.storage.study_id))
        frozen_trial = self.storage.put_trial(number)
        self._thread_local.cached_all_trials = None
        trial, encoding = optuna.Trial(self, number), self.encoding

        def sample_axis(axis: Axis) -> Any:
            if (name := encoding.names.get(axis)) is None:
                return axis.parameter.get_nearest_value(None)
            return encoding.decode_value(axis, trial._suggest(name, encoding.distributions[name]))

        params = candidates.sample_params(sample_axis)
        attrs = self.storage.get_study_system_attrs(self.storage.study_id)
        changed_attrs = {key: value for key, value in attrs.items() if previous_attrs.get(key) != value}
        if not frozen_trial.system_attrs and not changed_attrs:
            return params, None
        return params, to_json_value({"trial": frozen_trial.system_attrs, "study": changed_attrs})

    def _restore_trial(self, number: int, sampler_state: dict[str, Any] | None) -> FrozenTrial:
        trial = self.storage.put_trial(number)
        if sampler_state:
            trial.system_attrs = dict(sampler_state["trial"])
            for key, value in sampler_state["study"].items():
                self.storage.set_study_system_attr(self.storage.study_id, key, value)
        return trial
