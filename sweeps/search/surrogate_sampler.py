"""The default sampler: a Gaussian process ranks random candidates and one from Optuna's TPE."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from sweeps.search.axes import Axis
from sweeps.search.candidates import Candidates
from sweeps.search.ranking import WORST_SCORE, compute_normal_scores, compute_rank_correlation, compute_utilities
from sweeps.search.rungs import Bracket
from sweeps.search.study_view import StudyView
from sweeps.search.surrogate import Points, Surrogate, Vector
from sweeps.search.tpe import create_tpe_trial
from sweeps.space.parameters import Parameter
from sweeps.space.space import Params
from sweeps.storage.state import Study, TrialRecord

STARTUP_TRIAL_COUNT = 4
CANDIDATE_COUNT = 30  # at a rank reliability of 1. At 0 there is one candidate, so the search is random.
# While the baseline ranks well, a candidate copies each value of the best trial with this probability. Changing many
# values of a good configuration at once nearly always makes it worse.
COPY_PROBABILITY = 0.6
# The surrogate models only the best trials of each rung and the most recent ones, which bounds its cost.
MODELED_BEST_COUNT, MODELED_RECENT_COUNT = 8, 48


class SurrogateSampler(BaseSampler):
    """Selects a whole configuration in `before_trial`. It models each rung, so the study must be a `StudyView`."""

    def __init__(self, candidates: Candidates, eta: float, warm_start_configs: Sequence[Sequence[Params]]) -> None:
        self._candidates, self.axes, self.eta = candidates, candidates.axes, eta
        self._positions: dict[int, tuple[Params, dict[Axis, float]]] = {}
        self._warm_start_models = list(map(self._fit_warm_start_model, warm_start_configs))
        self._selected: dict[str, Any] = {}

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        assert isinstance(study, StudyView)
        bracket, candidates = study.bracket, self._candidates
        ordered = itertools.chain(self._rank_candidates(bracket, study.rng), candidates.iter_random(study.rng))
        params = next((params for params in ordered if candidates.is_untried(bracket.study, params)), {})
        self._selected = study.encoding.encode_params(params) or {}

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._selected[param_name]

    def _rank_candidates(self, bracket: Bracket, rng: random.Random) -> list[Params]:
        study, modeled = bracket.study, self._select_modeled_trials(bracket)
        standings = sorted(
            (standing, trial.number) for trial in modeled if (standing := bracket.get_standing(trial, self.eta))
        )
        if len(standings) < STARTUP_TRIAL_COUNT:
            return []
        ranked = [study.trials[number] for _, number in standings]
        top_trials = ranked[: math.ceil(len(ranked) / self.eta)]
        is_refining = any(trial.is_baseline and study.is_eligible(trial) for trial in top_trials)

        def get_source(name: str, variant: Parameter) -> Params | None:
            can_copy = is_refining and self.axes.space.get_active_variant(name, ranked[0].params) is variant
            return ranked[0].params if can_copy and rng.random() < COPY_PROBABILITY else None

        points, targets = self._make_points(ranked), compute_normal_scores([standing for standing, _ in standings])
        weights = [max(0, compute_rank_correlation(list(model(points)), targets)) for model in self._warm_start_models]
        reliability = max([*bracket.rank_reliability, *weights]) if bracket.rungs and not is_refining else 1
        candidates = [self._candidates.sample_uniform(rng, get_source) for _ in range(CANDIDATE_COUNT)]
        if (count := round(CANDIDATE_COUNT**reliability)) == CANDIDATE_COUNT:
            running = [self._get_positions(trial) for trial in modeled if not trial.score and trial.state == "running"]
            sample_tpe = create_tpe_trial(list(map(self._get_positions, ranked)), running, rng.getrandbits(32))
            candidates[0] = self._candidates.sample_params(sample_tpe, get_source)
        candidates = self._filter_infeasible(candidates, study, ranked)[:count]
        if len(candidates) == 1:
            return candidates
        query_points = self.axes.make_points(list(map(self.axes.get_positions, candidates)))
        acquisition = self._compute_acquisition(bracket, ranked, modeled, query_points)
        for weight, model in zip(weights, self._warm_start_models, strict=True):
            acquisition += weight * model(query_points)
        return [candidates[index] for index in np.argsort(-acquisition, kind="stable")]

    def _filter_infeasible(self, candidates: list[Params], study: Study, ranked: list[TrialRecord]) -> list[Params]:
        """Remove the candidates that are likely to fail, diverge or violate a requirement."""
        labels = np.array([not study.is_eligible(t) or bool(t.score and t.score.violation) for t in ranked], float)
        if not labels.std():
            return candidates
        points, targets = self._make_points(ranked), (labels - labels.mean()) / labels.std()
        query_points = self.axes.make_points(list(map(self.axes.get_positions, candidates)))
        means = Surrogate.fit(points, targets).predict_mean(points, targets, query_points)
        risks = means * labels.std() + labels.mean()
        return [params for params, risk in zip(candidates, risks, strict=True) if risk <= max(0.5, risks.min())]

    def _compute_acquisition(
        self, bracket: Bracket, ranked: list[TrialRecord], modeled: list[TrialRecord], query_points: Points
    ) -> Vector:
        """Return the sum of the predicted utilities at each rung, plus the predictive standard deviation."""
        study, predictions, surrogate = bracket.study, [], None
        for previous_epoch, epoch in itertools.pairwise([0, *bracket.epochs]):
            scores = {
                trial.number: bracket.get_score(trial, epoch) if study.is_eligible(trial) else WORST_SCORE
                for trial in ranked
                if study.has_reached(trial, epoch if study.is_eligible(trial) else previous_epoch)
            }
            if len(observed := {number: score for number, score in scores.items() if score}) < 2:
                break
            points = self._make_points([study.trials[number] for number in observed])
            targets = np.array(compute_utilities(list(observed.values())))
            surrogate = surrogate or Surrogate.fit(points, targets)  # the first rung has the most trials
            predictions.append(surrogate.predict_mean(points, targets, query_points))
        if not surrogate:
            return np.zeros(len(query_points.positions))
        predictions[0] *= bracket.rank_reliability[0] if bracket.rungs else 1
        return np.sum(predictions, 0) + surrogate.predict_deviation(self._make_points(modeled), query_points)

    def _fit_warm_start_model(self, ranked: Sequence[Params]) -> Callable[[Points], Vector]:
        points = self.axes.make_points(list(map(self.axes.get_positions, ranked)))
        targets = np.array(compute_normal_scores(range(len(ranked))))
        surrogate = Surrogate.fit(points, targets)
        return lambda query_points: surrogate.predict_mean(points, targets, query_points)

    @staticmethod
    def _select_modeled_trials(bracket: Bracket) -> list[TrialRecord]:
        study = bracket.study
        numbers = {trial.number for trial in study.trials[:1] + study.config_trials[-MODELED_RECENT_COUNT:]}
        for entries in [bracket.complete, *(rung.entries for rung in bracket.rungs)]:
            numbers.update(number for _, number in entries[:MODELED_BEST_COUNT])
        return [study.trials[number] for number in sorted(numbers)]

    def _get_positions(self, trial: TrialRecord) -> dict[Axis, float]:
        if trial.number not in self._positions or self._positions[trial.number][0] is not trial.params:
            self._positions[trial.number] = trial.params, self.axes.get_positions(trial.params)
        return self._positions[trial.number][1]

    def _make_points(self, trials: Sequence[TrialRecord]) -> Points:
        return self.axes.make_points(list(map(self._get_positions, trials)))
