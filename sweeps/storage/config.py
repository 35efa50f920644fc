"""The configuration of a sweep, which the first event of its journal records."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from sweeps.config.options import ExecutorName, WandbMode
from sweeps.space.objective import Goal, Objective, Reduction, Requirement
from sweeps.space.space import Method, Params
from sweeps.tasks.task import UNKNOWN_LENGTH, Profile, Unit

FORMAT_VERSION = 3


class StoredPath(TypedDict):
    """`absolute` stays valid if the sweep directory moves, and `relative` if the whole project moves."""

    absolute: str
    relative: str  # to the sweep directory


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """What defines a sweep."""

    format: int = FORMAT_VERSION
    id: str
    name: str
    created: str
    versions: dict[str, str]
    # The task, and the values from which a resume detects that it has changed.
    task: str
    entry_point: str | None
    task_file: StoredPath | None
    task_attribute: str | None
    model: str | None
    source_digests: dict[str, str]
    working_directory: StoredPath
    task_space: dict[str, Any]
    task_objective: list[str]
    # The search.
    metric: str
    goal: Goal
    summary: Reduction | None = "best"  # the only rule of formats 1 and 2
    step: str | None = None
    window: int = 1
    space: dict[str, Any]  # see codec.encode_space
    method: Method
    grid: list[str]
    rungs: list[int]
    eta: float
    seed: int
    profile: Profile
    # The data.
    data_path: StoredPath | None
    image_size: int | None
    fingerprint: str | None
    unseen_holdout: bool  # the validation and test splits are halves of the test set
    initial_weights_name: str | None
    unit: Unit = "epoch"  # of the rungs; "report" for a task that never calls `trial.epochs`
    detects_unit: bool = False  # `unit` becomes "epoch" if a trial calls `trial.epochs`
    learns_length: bool = False  # the rungs derive from the number of reports of complete trials
    has_grid_baseline: bool = False  # the sweep file has a `default`; a task's defaults give a grid no baseline
    first_rung: int | None = None  # of learned rungs, if the user has set it
    is_capped: bool = False  # --epochs limits the number of reports
    report_limit: int | None = None  # from the task's `epochs`; ignored for a framework that has its own limit
    notes: list[str] = field(default_factory=list)  # findings about the data
    constraints: list[str] = field(default_factory=list)
    task_constraints: list[str] = field(default_factory=list)  # those that the task or its sweep file declares
    requirements: list[str] = field(default_factory=list)
    other_goals: dict[str, Goal] = field(default_factory=dict)  # by metric: the objectives after the first
    repeat_count: int = 1  # the most seeds or folds for one configuration
    warm_start_configs: list[list[Params]] = field(default_factory=list)  # for each earlier sweep, best first
    # For an Optuna objective, whose trials extend `space`: the parameters that --set or --space defines.
    fixed_names: list[str] | None = None
    defining_options: dict[str, str] | None = None  # compared by --resume
    is_confirmation: bool = False  # the sweep holds the runs of `sweep confirm` for its parent directory
    all_data_epochs: int | None = None  # trials also train on the validation split, for this many epochs

    @property
    def objective(self) -> Objective:
        requirements = tuple(map(Requirement.from_string, self.requirements))
        other_goals = tuple(self.other_goals.items())
        return Objective(self.metric, self.goal, requirements, self.summary, self.step, self.window, other_goals)

    @property
    def awaits_space(self) -> bool:
        """Whether no parameter of an Optuna objective is known yet."""
        return self.fixed_names is not None and not self.space

    @property
    def has_known_length(self) -> bool:
        return self.epochs < UNKNOWN_LENGTH

    @property
    def epochs(self) -> int:
        return self.rungs[-1]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings that each resume may change."""

    trials: int | None
    deadline: float | None  # on the sweep's clock, which advances only while a driver runs
    keep: int
    target: float | None = None  # no trial starts once one has reached this value of the metric
    selection: list[str] = field(default_factory=list)  # requirements that select the best trial, after the search
    sampler: str = "auto"  # a value of --sampler, or the name of an instance's class
    executor: ExecutorName = "ray"
    gpus: int | None = None
    cpus: int | None = None
    trials_per_gpu: int | None = None
    gpus_per_trial: int | None = None
    ranks: int = 1
    address: str | None = None
    trial_timeout: float | None = None
    trial_time: float | None = None
    wandb: WandbMode = "off"
    project: str | None = None
    entity: str | None = None

    @property
    def gpus_for_each_trial(self) -> int:
        return self.gpus_per_trial or self.ranks


def make_stored_path(path: Path, sweep_directory: Path) -> StoredPath:
    """Return the form of `path` for the journal, which holds no absolute path of `sweep_directory` itself."""
    relative = os.path.relpath(path, sweep_directory)
    return {"absolute": "" if relative == "." else str(path), "relative": relative}


def resolve_stored_path(stored_path: StoredPath, sweep_directory: Path) -> Path:
    """Return the absolute form of `stored_path`, unless only its relative form exists."""
    absolute = Path(stored_path["absolute"])
    relative = Path(os.path.normpath(sweep_directory / stored_path["relative"]))
    return absolute if stored_path["absolute"] and (absolute.exists() or not relative.exists()) else relative
