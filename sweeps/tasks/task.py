"""A task: a training function with its search space, objective and data."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from sweeps.config.options import Options
from sweeps.errors import InputError
from sweeps.space.macros import INTEGER_MACROS, expand_macros
from sweeps.space.objective import USER_SUMMARIES, Goal, Objective, Reduction, parse_goals
from sweeps.space.space import Params, Space
from sweeps.tasks.context import TrialContext
from sweeps.tasks.exporter import Exporter
from sweeps.tasks.trial import Parameters, Trial

Profile = Literal["cpu", "gpu"]
Unit = Literal["epoch", "report"]  # what a trial's steps, and so the rungs, count
UNKNOWN_LENGTH = 1_000_000  # the placeholder for `epochs` until a complete trial gives the number of reports


@dataclass(frozen=True, kw_only=True)
class ByDevice:
    """A value of `epochs`, `eta` or a parameter that depends on whether the sweep has GPUs."""

    cpu: Any
    gpu: Any


def resolve_by_device(profile: Profile, value: Any) -> Any:
    """Return the entry for `profile` if `value` is a `ByDevice`, and otherwise `value`."""
    return getattr(value, profile) if isinstance(value, ByDevice) else value


def select_accepted_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `arguments` that the signature of `function` names."""
    return {name: value for name, value in arguments.items() if name in inspect.signature(function).parameters}


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """The settings that a task derives from its data and the options when a sweep is created."""

    space: Space
    objective: Objective
    notes: list[str] = field(default_factory=list)
    initial_weights: bytes | None = None  # the contents of a safetensors file
    initial_weights_name: str | None = None
    unseen_holdout: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A task with the user's own training function. The built-in loop and programs are subclasses."""

    unit: ClassVar[Unit | None] = None  # None: "report", unless a trial calls `trial.epochs`
    learns_space: ClassVar[bool] = False  # the trials define their parameters as they run

    name: str
    function: Callable[[Trial], object]
    declared_space: Mapping[str, Any]
    objective: Objective
    epochs: int | ByDevice
    min_epochs: int = 1
    eta: int | ByDevice = 3
    baseline: Mapping[str, Any] = field(default_factory=dict)
    constraints: str | Sequence[str] = ()
    data: Any = None
    description: str = ""
    model_argument: str | None = None  # the argument of `trial.epochs` to export; by default, every module
    reuse_process: bool = False

    def __call__(self, trial: Any = None, /, **params: Any) -> object:
        """Call the training function outside a sweep.

        Args:
            trial: The object to pass to it. By default, a trial that trains the baseline and records nothing.
            params: Values that replace the baseline's, if `trial` is omitted.
        """
        import torch

        if trial is None:
            profile: Profile = "gpu" if torch.cuda.is_available() else "cpu"
            last_epoch = resolve_by_device(profile, self.epochs)
            trial = Trial(
                number=0,
                params=Parameters(
                    expand_macros(self.build_space(profile).get_baseline() | params, dict.fromkeys(INTEGER_MACROS, 0))
                ),
                device=torch.device("cuda" if profile == "gpu" else "cpu"),
                data=self.get_trial_data(self.load_data()),
                last_epoch=last_epoch,
                context=TrialContext(last_epoch),
            )
        return self.function(trial)

    def build_space(self, profile: Profile) -> Space:
        """Return the search space for `profile`, with the baseline as its defaults."""
        space = Space({name: resolve_by_device(profile, entry) for name, entry in self.declared_space.items()})
        space.check_conditions()
        return space.replace_defaults(self.baseline)

    def list_spaces(self, profile: Profile) -> Iterator[tuple[str, Space | None]]:
        """Yield each heading that `sweep tasks` prints, with its space."""
        yield "", self.build_space(profile)

    def accepts_any_space(self) -> bool:
        """Return whether a sweep file defines the whole space."""
        return not self.declared_space

    def accepts_new_parameters(self) -> bool:
        """Return whether the task accepts undeclared parameters, and can also train without them."""
        return self.accepts_any_space()

    def add_optional_parameters(self, names: Collection[str]) -> "Task":
        """Return a task whose space includes those of `names` that it supports but does not search by default."""
        return self

    def list_model_names(self) -> list[str]:
        return []

    def select_model(self, name: str | None) -> "Task":
        """Return a task that can train the model `name`."""
        return self

    def get_goal(self, metric: str) -> Goal | None:
        """Return the direction in which `metric` improves, if the task defines it."""
        return self.objective.goal if metric == self.objective.metric else None

    def check_metric_name(self, name: str) -> None:
        """Raise InputError if the task is known never to report the metric `name`."""

    def check_params(self, params: Params, data: Any) -> None:
        """Raise InputError if no trial could train with `params`."""

    def prepare_options(self, options: Options, profile: Profile) -> Options:
        """Validate `options` and add the task's defaults. Called before the data is loaded."""
        if options.init or options.pretrained:
            raise InputError("--init and --pretrained need the built-in loop. Load the weights in your task instead.")
        return options

    def accepts_data_argument(self, name: str) -> bool:
        return callable(self.data) and name in inspect.signature(self.data).parameters

    @property
    def requires_data_path(self) -> bool:
        if not self.accepts_data_argument("path"):
            return False
        return inspect.signature(self.data).parameters["path"].default is inspect.Parameter.empty

    def load_data(self, **arguments: Any) -> Any:
        """Call the data function. The driver does so once for each sweep."""
        return self.data(**arguments) if callable(self.data) else self.data

    def adapt_to_data(self, data: Any, space: Space, options: Options, chosen_metric: str | None) -> Adaptation:
        """Return the settings that depend on `data`. `chosen_metric` is the sweep file's metric, if it has one."""
        return Adaptation(space=space, objective=self.objective)

    def attach_initial_weights(self, data: Any, initial_weights: bytes | None, unseen_holdout: bool) -> Any:
        """Return `data` with these two fields of the `Adaptation` applied."""
        return data

    def merge_validation_data(self, data: Any, final_epoch: int) -> Any:
        """Return `data` for a trial that also trains on the validation split, and so exports `final_epoch`."""
        raise InputError("--all-data needs the built-in loop. Select the training data in your task instead.")

    def get_trial_data(self, data: Any) -> Any:
        """Return the part of `data` that trials may access."""
        return data

    def create_exporter(self) -> Exporter:
        """Return the hooks that export a trial of this task."""
        return Exporter()

    def warm_up(self) -> None:
        """Do slow initialization once in each fork server, instead of in each trial."""

    def clear_caches(self) -> None:
        """Free whatever training has cached in this process."""


def task(
    *,
    space: Mapping[str, Any] | None = None,
    metric: str | None = None,
    goal: Goal | None = None,
    metrics: Sequence[Mapping[str, str]] | None = None,
    summary: Reduction | None = None,
    step: str | None = None,
    epochs: int | ByDevice = UNKNOWN_LENGTH,
    min_epochs: int = 1,
    eta: int | ByDevice = 3,
    baseline: Mapping[str, Any] | None = None,
    where: str | Sequence[str] = (),
    data: Any = None,
    reuse_process: bool = False,
) -> Callable[[Callable[[Trial], object]], Task]:
    """Return a decorator that turns a training function into a task.

    Args:
        space: The parameters to search. If omitted, `--space` defines the whole space.
        metric: The name, as passed to `trial.report`, of the metric to optimize.
        goal: "minimize" or "maximize".
        metrics: Several objectives instead, each as `{"name": ..., "goal": ...}`. The first takes the role of `metric`.
        summary: A trial's score: its "best", "last" or "mean" value of `metric`. By default it is the best, after
            smoothing if the curves are noisy and no weights are kept.
        step: The name of a reported value that measures progress. By default, trials are compared at equal epochs.
        epochs: The number of epochs; required if the function calls `trial.epochs`. Otherwise it limits the reports
            of `metric`, unless Lightning or the Trainer has a limit of its own.
        min_epochs: The first rung.
        eta: The reduction factor: the ratio between successive rungs.
        baseline: A known good configuration. It is the first trial, and is never pruned.
        where: Expressions such as "a + b <= 1". Only configurations that satisfy them are started.
        data: A function that is called once for the sweep, with `path` if it accepts one and `--data` is given.
            Its result is `trial.data`.
        reuse_process: Train successive trials in one process. Use it only if `trial.epochs` receives all of the
            loop's state, and no trial modifies its data or its process.
    """
    other_goals: list[tuple[str, Goal]] = []
    if metrics is not None and not (metric or goal):
        try:
            (metric, goal), *other_goals = parse_goals(metrics)
        except InputError as error:
            raise InputError(f"metrics: {error}") from None
    elif metrics is not None or metric is None:
        raise InputError("A task takes either `metric` and `goal`, or `metrics`.")
    if goal not in ("minimize", "maximize"):
        raise InputError(f"goal must be 'minimize' or 'maximize', but is {goal!r}.")
    if summary not in (None, *USER_SUMMARIES):
        raise InputError(f"summary must be 'best', 'last' or 'mean', but is {summary!r}.")
    if not isinstance(space, Mapping | None):
        raise InputError(f"space must be a dictionary of parameters, but is {space!r}.")

    def create_task(function: Callable[[Trial], object]) -> Task:
        return Task(
            name=function.__name__,
            function=function,
            declared_space=space or {},
            objective=Objective(metric, goal, summary=summary, step=step, other_goals=tuple(other_goals)),
            epochs=epochs,
            min_epochs=min_epochs,
            eta=eta,
            baseline=baseline or {},
            constraints=where,
            data=data,
            reuse_process=reuse_process,
            description=(inspect.getdoc(function) or "").partition("\n")[0],
        )

    return create_task
