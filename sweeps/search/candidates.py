"""Builds the configurations from which a sampler selects, and identifies those that may still start."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from sweeps.search.axes import Axes, Axis
from sweeps.space.parameters import Parameter
from sweeps.space.space import Params, Space
from sweeps.space.values import to_canonical_json
from sweeps.storage.state import Study

RANDOM_ATTEMPT_COUNT = 30  # before the space is enumerated
# With constraints: the draws for one candidate, and the candidates before the space is enumerated.
MAX_DRAW_COUNT, CONSTRAINED_ATTEMPT_COUNT = 100, 1_000
# May return a configuration from which to copy the value of a parameter.
GetSource = Callable[[str, Parameter], Params | None]


class Candidates:
    """The configurations of `space`. The parameters in `grid` are enumerated instead of sampled."""

    def __init__(self, space: Space, grid: list[str]) -> None:
        self.space, self.axes = space, Axes(space)
        self._grid = space.select_parameters(grid)
        self._grid_points = self._grid.iter_grid(sample_continuous=lambda parameter: parameter.get_nearest_value(None))
        self._grid_point: Params | None = next(self._grid_points, None)
        self._tried_grid_points: set[str] = set()
        self._indexed_trial_count = 0

    def advance_grid(self, study: Study) -> bool:
        """Move to the first untried, feasible point of the grid. Return False if there is none."""
        while self._grid_point and not (self.is_untried(study, self._grid_point) and self._is_grid_point_feasible()):
            self._grid_point = next(self._grid_points, None)
        return self._grid_point is not None

    def _is_grid_point_feasible(self) -> bool:
        """A constraint may also read parameters that are sampled."""
        rng = random.Random(0)
        samples = (self.sample_uniform(rng) for _ in range(RANDOM_ATTEMPT_COUNT))
        return not self.space.constraints or any(map(self.space.is_feasible, samples))

    def is_untried(self, study: Study, params: Params) -> bool:
        """Return whether `params` may start. An infeasible configuration counts as tried."""
        if not self.space.is_feasible(params):
            return False
        if not self._grid.variants:
            return to_canonical_json(params) not in study.tried_configs

        def get_grid_key(params: Params) -> str:
            return to_canonical_json({name: value for name, value in params.items() if name in self._grid.variants})

        new_trials = study.trials[self._indexed_trial_count :]
        for trial in new_trials:  # an Optuna objective may omit or convert a proposed value
            self._tried_grid_points.update(map(get_grid_key, (trial.unexpanded_params, trial.proposed_params)))
        self._indexed_trial_count = len(study.trials)
        return get_grid_key(params) not in self._tried_grid_points

    def sample_params(self, sample_axis: Callable[[Axis], Any], get_source: GetSource = lambda *_: None) -> Params:
        """Take each value from the current grid point, or else from its source, or else from `sample_axis`."""

        def sample_value(name: str, variant: Parameter) -> Any:
            if self._grid_point and name in self._grid_point:
                return self._grid_point[name]
            if (source := get_source(name, variant)) and name in source:
                return variant.get_nearest_value(source[name])
            return sample_axis(self.axes.get_axis(variant))

        return self.space.sample_params(sample_value)

    def sample_uniform(self, rng: random.Random, get_source: GetSource = lambda *_: None) -> Params:
        """Draw until the configuration is feasible, at most MAX_DRAW_COUNT times."""
        for _ in range(MAX_DRAW_COUNT):
            params = self.sample_params(lambda axis: axis.get_value(rng.random()), get_source)
            if self.space.is_feasible(params):
                break
        return params

    def iter_random(self, rng: random.Random) -> Iterator[Params]:
        """Yield random configurations, and then every point of a discrete space."""
        for _ in range(CONSTRAINED_ATTEMPT_COUNT if self.space.constraints else RANDOM_ATTEMPT_COUNT):
            yield self.sample_uniform(rng)
        yield from self.space.iter_grid(lambda variant: self.axes.get_axis(variant).get_value(rng.random()))
