"""Suggests configurations: those of earlier sweeps first, then those of an Optuna sampler, and none twice."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from optuna import samplers

from sweeps.config.options import SAMPLER_CLASS_NAMES
from sweeps.errors import SweepError
from sweeps.search.candidates import Candidates
from sweeps.search.encoding import Encoding
from sweeps.search.rungs import Bracket
from sweeps.search.study_view import StudyView, ViewStorage
from sweeps.search.surrogate_sampler import CANDIDATE_COUNT, STARTUP_TRIAL_COUNT, SurrogateSampler
from sweeps.space.space import Method, Params, Space
from sweeps.storage.state import Study
from sweeps.system.optuna_output import suppress_optuna_output

ATTEMPT_COUNT = 5  # a sampler that suggests this many tried configurations is replaced by a random one, for one trial


class Sampler:
    """Unless `algorithm` is an instance, a suggestion depends only on the seed and the study.

    Args:
        space: The search space.
        method: The search method of the sweep file.
        grid: The parameters that are enumerated instead of sampled.
        seed: The sweep's seed.
        eta: The reduction factor between rungs.
        warm_start_configs: For each earlier sweep, its configurations, best first.
        algorithm: "auto", another value of --sampler, or an Optuna sampler.
        fixed_names: If the trials extend `space` as they run, the names that they leave unchanged. Otherwise None.
    """

    def __init__(
        self,
        space: Space,
        *,
        method: Method,
        grid: list[str],
        seed: int,
        eta: float,
        warm_start_configs: Sequence[Sequence[Params]] = (),
        algorithm: str | samplers.BaseSampler = "auto",
        fixed_names: list[str] | None = None,
    ) -> None:
        self.method, self.seed, self.eta = method, seed, eta
        self._grid, self._warm_start_configs, self._algorithm = grid, warm_start_configs, algorithm
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*warm_start_configs))
        initial_count = max(STARTUP_TRIAL_COUNT, len(warm_start_configs))
        self._initial_configs = [params for params in interleaved if params is not None][:initial_count]
        self.fixed_names = fixed_names
        self._storage: ViewStorage | None = None
        self._last_suggestion: tuple[Params, dict[str, Any] | None] = {}, None
        self.set_space(space)

    def set_space(self, space: Space) -> None:
        self._candidates = Candidates(space, self._grid)
        self.space, self.axes = space, self._candidates.axes
        with suppress_optuna_output():
            self._encoding = Encoding(self.axes)
        self._default_sampler = SurrogateSampler(self._candidates, self.eta, self._warm_start_configs)

    def suggest_params(self, bracket: Bracket) -> Params | None:
        """Return an untried configuration, or None if the space is exhausted."""
        study, candidates = bracket.study, self._candidates
        if not candidates.advance_grid(study):
            return None
        rng = random.Random(f"{self.seed}/{len(study.trials)}")
        params = next(
            (each for each in self._iter_candidates(bracket, rng) if candidates.is_untried(study, each)), None
        )
        if params is None and self.fixed_names is not None and len(study.active) == len(study.trials):
            return candidates.sample_uniform(rng)  # no job has ended, so the trial draws the values that are unknown
        return params

    def get_state(self, params: Params) -> dict[str, Any] | None:
        """Return what the sampler stored when it suggested `params`, such as a generation. A resume needs it."""
        return self._last_suggestion[1] if params is self._last_suggestion[0] else None

    def suggest_distant_params(self, study: Study, others: list[Params]) -> Params | None:
        """Return the one of CANDIDATE_COUNT random, untried configurations that is farthest from `others`."""
        rng = random.Random(f"{self.seed}/{len(study.trials)}")
        candidates = [
            self.space.sample_params(lambda _, variant: self.axes.get_axis(variant).get_value(rng.random()))
            for _ in range(CANDIDATE_COUNT)
        ]
        untried = (params for params in candidates if self._candidates.is_untried(study, params))
        return max(untried, key=lambda params: self.compute_distance(params, others), default=None)

    def compute_distance(self, params: Params, others: list[Params]) -> float:
        """Return the norm of each value's distance to its nearest value in `others`, with ranges scaled to 1."""
        other_positions = list(map(self.axes.get_positions, others))
        distances = (
            min(axis.compute_distance(position, other.get(axis)) for other in other_positions)
            for axis, position in self.axes.get_positions(params).items()
        )
        return math.hypot(*distances)

    def _iter_candidates(self, bracket: Bracket, rng: random.Random) -> Iterator[Params]:
        index = len(bracket.study.config_trials) - sum(trial.is_baseline for trial in bracket.study.trials[:1])
        if index < len(self._initial_configs):
            source = self._initial_configs[index]
            yield ({} if self.fixed_names is None else source) | self._candidates.sample_uniform(rng, lambda *_: source)
        if (self.method != "random" or self._algorithm != "auto") and self.axes.searched:
            with suppress_optuna_output():
                params = self._ask_sampler(bracket, rng)
            if params is not None:
                yield params
            elif isinstance(self._algorithm, samplers.GridSampler):  # a random point would be outside its grid
                return
        yield from self._candidates.iter_random(rng)

    def _ask_sampler(self, bracket: Bracket, rng: random.Random) -> Params | None:
        """Return the sampler's first untried suggestion. The rejected ones count as running, which repels a model."""
        study, sampler = bracket.study, self._get_sampler(rng)
        if self._storage is None:
            self._storage = ViewStorage(*study.objective.goals.values())
            if sampler is self._algorithm and any(trial.history for trial in study.trials):
                sampler.reseed_rng()  # after a resume, a seeded instance would repeat its first suggestions
        view, first_number = StudyView(self._storage, sampler, self._encoding, bracket, rng), len(study.trials)
        attempt_count = ATTEMPT_COUNT + first_number * isinstance(sampler, samplers.GridSampler)
        numbers = range(first_number, first_number + (1 if sampler is self._default_sampler else attempt_count))
        try:
            if type(sampler) not in (SurrogateSampler, samplers.RandomSampler):  # these read no trials
                view.update_trials(self.eta)
            for number in numbers:
                self._last_suggestion = params, _ = view.ask_params(number, self._candidates)
                if self._candidates.is_untried(study, params):
                    return params
            return None
        except Exception as error:
            if sampler is self._default_sampler:
                raise
            raise SweepError(f"{sampler} failed: {type(error).__name__}: {error}") from error
        finally:
            for number in numbers:
                self._storage.trials.pop(number, None)

    def _get_sampler(self, rng: random.Random) -> samplers.BaseSampler:
        if not isinstance(self._algorithm, str):
            return self._algorithm
        if self._algorithm == "auto":
            return self._default_sampler
        sampler_class: Callable[..., samplers.BaseSampler] = getattr(samplers, SAMPLER_CLASS_NAMES[self._algorithm])
        return sampler_class(seed=rng.getrandbits(32))
