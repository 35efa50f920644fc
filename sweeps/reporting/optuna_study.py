"""Converts the journal to an Optuna study, for Optuna's own tools.

The study is always rebuilt, since a promotion changes a trial's result and Optuna's finished trials are immutable.
"""

import datetime
import json
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from sweeps.search.encoding import to_scalar
from sweeps.space.parameters import Choice, merge_variants
from sweeps.space.values import is_number
from sweeps.storage.codec import decode_space
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.system.files import write_atomically
from sweeps.system.optuna_output import suppress_optuna_output

STUDY_FILE_NAME = "optuna.log"
_OPTUNA_STATES = {"complete": TrialState.COMPLETE, "failed": TrialState.FAIL, "diverged": TrialState.FAIL}


class _InMemoryJournalBackend(BaseJournalBackend):
    """Avoids the lock and the fsync that Optuna's file backend needs for every line."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lines[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.lines += map(json.dumps, logs)


def _build_distributions(sweep: SweepDirectory) -> dict[str, BaseDistribution]:
    distributions: dict[str, BaseDistribution] = {}
    for name, variants in decode_space(sweep.config.space).variants.items():
        # Added trials, and trials from before a range was changed, may be out of range.
        values = [trial.params[name] for trial in sweep.study.trials if name in trial.params]
        parameter = merge_variants([*variants, Choice(values)] if values else variants)
        if isinstance(parameter, Choice):
            distributions[name] = CategoricalDistribution(list(dict.fromkeys(map(to_scalar, parameter.values))))
        else:
            distribution_class: Any = IntDistribution if parameter.is_integer else FloatDistribution
            distributions[name] = distribution_class(parameter.low, parameter.high, log=parameter.log)
    return distributions


def _iter_frozen_trials(sweep: SweepDirectory) -> Iterator[FrozenTrial]:
    metric, distributions = sweep.config.metric, _build_distributions(sweep)
    creation_time = datetime.datetime.fromisoformat(sweep.config.created).astimezone().replace(tzinfo=None)
    for trial in sweep.study.trials:
        params = {
            name: to_scalar(value)
            for name, value in trial.params.items()
            if name in distributions and (is_number(value) or isinstance(distributions[name], CategoricalDistribution))
        }
        state = _OPTUNA_STATES.get(trial.state, TrialState.PRUNED)
        values: list[Any] = [trial.value, *map(trial.all_metrics.get, sweep.config.other_goals)]
        lacks_repeats = len(sweep.study.get_repeat_losses(trial)) < sweep.config.repeat_count
        if state == TrialState.COMPLETE and (None in values or lacks_repeats):  # Optuna requires each value
            state = TrialState.PRUNED
        frozen_trial = optuna.trial.create_trial(
            state=state,
            values=None if state == TrialState.FAIL or None in values else values,
            params=params,
            user_attrs=trial.user_attrs,
            distributions={name: distributions[name] for name in params},
            intermediate_values={
                epoch["epoch"]: value for epoch in trial.history if (value := epoch["metrics"].get(metric)) is not None
            },
        )
        frozen_trial.datetime_start = creation_time + datetime.timedelta(seconds=trial.start_time)
        frozen_trial.datetime_complete = frozen_trial.datetime_start + datetime.timedelta(seconds=trial.seconds)
        yield frozen_trial


def build_optuna_study(sweep: SweepDirectory, storage: optuna.storages.BaseStorage) -> None:
    """Create a study with the sweep's trials in `storage`."""
    with suppress_optuna_output():
        directions = list(sweep.config.objective.goals.values())
        study = optuna.create_study(storage=storage, study_name=sweep.config.name, directions=directions)
        study.add_trials(_iter_frozen_trials(sweep))


def write_optuna_study(sweep: SweepDirectory) -> None:
    """Write the study to the sweep directory, in the format of Optuna's JournalStorage."""
    backend = _InMemoryJournalBackend()
    build_optuna_study(sweep, optuna.storages.JournalStorage(backend))
    write_atomically(sweep.path / STUDY_FILE_NAME, "".join(f"{line}\n" for line in backend.lines).encode())
