"""Reads the configurations of an Optuna study, for `--from`."""

from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from sweeps.errors import InputError, suggest_name
from sweeps.search.scheduler import WARM_START_COUNT
from sweeps.space.objective import get_goal_sign
from sweeps.space.space import Params
from sweeps.space.values import to_json_value
from sweeps.system.optuna_output import suppress_optuna_output


def _open_storage(location: str) -> optuna.storages.BaseStorage:
    if "://" not in location.removeprefix("sqlite:///"):
        path = location.removeprefix("sqlite:///").partition("?")[0]
        with Path(path).open("rb") as file:  # also since SQLite would create a missing file
            if not file.read(6).startswith(b"SQLite"):
                return optuna.storages.JournalStorage(JournalFileBackend(path))
        location = f"sqlite:///{path}"
    return optuna.storages.RDBStorage(location, skip_table_creation=True)


def read_ranked_configs(source: str) -> list[Params]:
    """Return the best configurations, then a sample of the rest. `source` is a URL or a file, and may end in #STUDY."""
    location, _, name = (source, "", "") if Path(source).is_file() else source.partition("#")
    try:
        with suppress_optuna_output():
            storage = _open_storage(location)
            names = optuna.get_all_study_names(storage)
            is_found = name in names if name else len(names) == 1
            study = optuna.load_study(study_name=name or None, storage=storage) if is_found else None
            trials = study.get_trials(deepcopy=False) if study else []
    except Exception as error:  # each backend and database driver has its own types
        first_line = str(error).partition("\n")[0]
        raise InputError(f"not a sweep directory or a readable Optuna storage ({first_line}).") from None
    if not study:
        hint = suggest_name(name, names) if name else f"Append one of these after a #: {', '.join(names)}."
        raise InputError(f"specify one of the storage's studies. {hint}" if names else "the storage has no study.")
    if len(study.directions) > 1:
        raise InputError("the study has several objectives, so its trials have no single ranking.")
    sign = get_goal_sign(study.direction.name.lower())

    def get_rank_key(trial: FrozenTrial) -> tuple[bool, float, float]:
        is_infeasible = any(value > 0 for value in trial.constraints.values())
        steps = -(trial.last_step or 0) if trial.state == TrialState.PRUNED else -float("inf")
        return is_infeasible, steps, sign * (trial.value or 0)

    scored = [trial for trial in trials if trial.value is not None]  # a pruned trial has its last reported value
    ranked = [to_json_value(trial.params) for trial in sorted(scored, key=get_rank_key)]
    return ranked[:WARM_START_COUNT] + ranked[WARM_START_COUNT :: max(1, len(ranked) // WARM_START_COUNT)]
