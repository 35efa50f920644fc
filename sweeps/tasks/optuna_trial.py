"""The `optuna.Trial` that an objective receives in a sweep. Its study holds only this trial."""

import copy
import math
import os
import random
import re
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sweeps.errors import InputError, TrialUsageError
from sweeps.space.objective import Objective
from sweeps.space.parameters import Choice, Float, Int, Parameter, Range
from sweeps.space.values import is_number, is_same_value, normalize_value, parse_literal, to_json_value
from sweeps.system.optuna_output import suppress_optuna_output
from sweeps.tasks.trial import Trial


def label_choices(choices: Sequence[Any]) -> list[Any]:
    """Return a distinct JSON value for each choice, which is the same in every process."""
    labels: list[Any] = []
    for index, choice in enumerate(choices):
        try:
            labels.append(normalize_value(choice))
        except InputError:
            label = getattr(choice, "__name__", None) or re.sub(r" at 0x\w+", "", repr(choice))
            labels.append(f"{label} #{index}" if label in labels else label)
    return labels


def _convert_distribution(distribution: BaseDistribution) -> Parameter:
    if isinstance(distribution, CategoricalDistribution):
        return Choice(label_choices(distribution.choices))
    if isinstance(distribution, IntDistribution):
        step = distribution.step if distribution.step > 1 else None
        return Int(distribution.low, distribution.high, log=distribution.log, step=step)
    assert isinstance(distribution, FloatDistribution)
    return Float(distribution.low, distribution.high, log=distribution.log, step=distribution.step)


class OptunaTrial(optuna.Trial):
    """Takes its values from `trial.params`, and passes its reports and attributes to `trial.context`."""

    def __init__(self, trial: Trial, objective: Objective) -> None:
        with suppress_optuna_output():
            study = optuna.create_study(direction=objective.goal, sampler=optuna.samplers.RandomSampler())
        super().__init__(study, study.ask()._trial_id)
        self._cached_frozen_trial.number = trial.number
        self._given, self._context, self._metric = trial.params, trial.context, objective.metric
        self._unsent_value: float | None = None  # of the latest report, until `should_prune` or the next report
        self._has_drawn = False
        self.repeat = trial.repeat
        warning = "study.stop() has no effect in a sweep. Use `sweep stop`, or `metric.target` in a sweep file."
        study.stop = lambda: self._context.log_warning(warning)  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as the one in a Lightning checkpoint, is a FrozenTrial, with no connection to the sweep."""
        return copy.copy, (self._cached_frozen_trial,)

    def run_objective(self, function: Callable[[optuna.Trial], Any]) -> None:
        context = self._context
        # With `n_jobs=-1`, joblib would start an interpreter for every core of the machine, in each trial.
        environment = {"LOKY_MAX_CPU_COUNT": str(context.thread_count)} | os.environ
        try:
            with mock.patch.dict(os.environ, environment):
                returned = function(self)
        except optuna.TrialPruned as error:
            self._send_value(can_pause=False)
            return context.prune_trial(f"the objective raised {error!r}")
        self._send_value(can_pause=False)
        results = self._convert_returned(returned)
        score = results.pop(self._metric)
        has_curve = any(map(math.isfinite, self._cached_frozen_trial.intermediate_values.values()))
        if not has_curve or not math.isfinite(score):
            self._unsent_value = score  # as the trial's only finite step, or as its divergence
            self._send_value(can_pause=False)
        context.report_metrics(results)
        context.record_final_value(score)
        if violated := [name for name, value in self.constraints.items() if value > 0]:
            context.prune_trial(f"it violates the constraint {violated[0]!r}")
        if unused := sorted(self._given.keys() - self.params.keys() - context.tentative_names):
            context.log_warning(f"Trial {self.number} did not ask for {', '.join(unused)}, so its value had no effect.")

    def report(self, value: float, step: int) -> None:
        values = self._cached_frozen_trial.intermediate_values
        previous_count = len(values)
        super().report(value, step)
        if len(values) > previous_count:  # Optuna ignores a repeated step
            self._send_value(can_pause=False)
            self._unsent_value = float(value)

    def should_prune(self) -> bool:
        """Block at a rung until the trial is promoted. A pruned trial never returns from here."""
        self._send_value(can_pause=True)
        return False

    def set_user_attr(self, key: str, value: Any) -> None:
        super().set_user_attr(key, value)
        self._context.describe_trial({}, {str(key): to_json_value(value)})
        if is_number(value) and key != self._metric:
            self._context.report_metrics({str(key): value})

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        if name not in self._cached_frozen_trial.params:
            parameter = _convert_distribution(distribution)
            value = self._fixed_params[name] = self._select_value(name, distribution, parameter)
            if isinstance(distribution, CategoricalDistribution):
                self._fixed_params[name], value = (
                    distribution.choices[value],
                    label_choices(distribution.choices)[value],
                )
            # Until the driver has a drawn value, a crash would lose it.
            self._context.describe_trial({name: (value, parameter)}, {}, is_urgent=self._has_drawn)
        return super()._suggest(name, distribution)

    def _select_value(self, name: str, distribution: BaseDistribution, parameter: Parameter) -> Any:
        """Return the value of a range, or the index of a choice."""
        value: Any = self._given.get(name)
        is_tentative = name in self._context.tentative_names
        if name in self._given.keys():  # noqa: SIM118 (`in` would also find the prefix of a dotted name)
            if isinstance(distribution, CategoricalDistribution):
                labels = label_choices(distribution.choices)
                for index, label in enumerate([*labels, *map(parse_literal, labels)]):  # --set parses its text
                    if is_same_value(label, value):
                        return index % len(labels)
            elif isinstance(parameter, Range) and is_number(value):
                if not is_tentative:
                    return parameter.coerce_value(value)
                if parameter.low <= value <= parameter.high:
                    return parameter.get_nearest_value(value)
            if not is_tentative:
                raise ValueError(f"{name} is set to {value!r}, but the objective asks for {parameter}.")
        self._has_drawn = True
        rng = random.Random(f"{self._context.seed}/{self.number}/{name}")  # with --repeats, trials share seeds
        if isinstance(distribution, CategoricalDistribution):
            return rng.randrange(len(distribution.choices))
        sampler = optuna.samplers.RandomSampler(seed=rng.getrandbits(32))
        value = sampler.sample_independent(self.study, self._cached_frozen_trial, name, distribution)
        return parameter.get_nearest_value(value)

    def _send_value(self, *, can_pause: bool) -> None:
        if (value := self._unsent_value) is not None:
            self._unsent_value, self._context.can_pause = None, can_pause
            self._context.report_metrics({self._metric: value})

    def _convert_returned(self, returned: Any) -> dict[str, float]:
        try:
            values = list(map(float, returned if isinstance(returned, list | tuple) else [returned]))
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"The objective must return a number, but returned {returned!r:.60}.") from None
        results = {self._metric if len(values) == 1 else f"value_{index}": value for index, value in enumerate(values)}
        if self._metric not in results:
            raise TrialUsageError(
                f"The objective returned {len(values)} values, which are named value_0, value_1, and so on. "
                "Give a goal for each, as in --goal minimize,maximize."
            )
        return results
