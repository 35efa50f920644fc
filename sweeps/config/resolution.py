"""Merging the options, the sweep file and the task. Input that can be refused without the data is refused here."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from sweeps import console
from sweeps.config.constraint_checks import check_constraints, get_task_constraints
from sweeps.config.options import Options, format_flag
from sweeps.config.schedule import Schedule, build_schedule, check_epoch_limit
from sweeps.config.space_overrides import apply_sweep_file, extract_epochs, get_grid_names
from sweeps.config.sweep_file import SweepFile, add_error_location
from sweeps.config.validation import validate_epoch_count
from sweeps.errors import InputError
from sweeps.space.distributions import parse_keyword
from sweeps.space.objective import Goal, Objective
from sweeps.space.parameters import Choice
from sweeps.space.space import Params, Space, make_inactive_error
from sweeps.tasks.loader import FoundTask
from sweeps.tasks.task import UNKNOWN_LENGTH, Profile, Task

DEFAULT_TRIAL_COUNT = 20
MAX_GRID_POINTS = 100_000


@dataclass(frozen=True, kw_only=True)
class ResolvedOptions:
    """Everything about a new sweep that depends on neither its data nor its directory."""

    found_task: FoundTask
    options: Options
    sweep_file: SweepFile
    profile: Profile
    space: Space
    constraints: list[str]
    schedule: Schedule
    grid: list[str]
    trial_count: int | None  # None if only `--time` limits the sweep


def resolve_options(
    found_task: FoundTask, options: Options, sweep_file: SweepFile, profile: Profile, *, single_trial: bool = False
) -> ResolvedOptions:
    """Merge the settings of a new sweep. `options` takes precedence over `sweep_file`, and that over the task.

    Args:
        single_trial: Resolve for `sweep debug`, which trains only the baseline configuration.
    """
    pins = _collect_pins(options)
    model = _get_model_name(pins, sweep_file)
    declared_task, sweep_file = _adopt_file_parameters(found_task.task, sweep_file)
    task = declared_task.select_model(model)
    sweep_file = _order_goals(sweep_file, task.objective.metric)
    sweep_file = _apply_goal(options.goal, sweep_file, task, is_required=task.learns_space and not single_trial)
    objective, objective_messages = _resolve_objective(task, sweep_file)
    if (options.repeats or 1) > 1 and (objective.other_goals or not objective.metric):
        raise InputError(
            "--repeats ranks configurations by the mean of exactly one metric. Give the sweep one `metric`, or "
            "replace --repeats with a parameter for the seed or fold."
        )
    if options.sampler == "cmaes" and objective.other_goals:
        raise InputError("--sampler cmaes takes only one objective. Use nsga2, tpe or the default sampler.")
    task = replace(task, objective=objective)
    for name in (*dict(objective.other_goals), *(requirement.name for requirement in options.require)):
        task.check_metric_name(name)

    space, full_space = _build_spaces(task, declared_task, {*pins, *sweep_file.parameters}, profile)
    sweep_file = extract_epochs(sweep_file, full_space)
    _check_option_pins(pins, full_space)
    if "model" in pins:
        space, sweep_file = _pin_model(pins["model"], space, sweep_file)
    space, range_messages = apply_sweep_file(sweep_file, space, full_space)
    space = _apply_pins(pins, space, full_space, baseline_only=single_trial and not options.init)
    constraints = list(dict.fromkeys([*get_task_constraints(task), *sweep_file.constraints, *options.where]))
    if constraints and task.learns_space and not sweep_file.parameters:
        raise InputError("--where needs ranges before the objective runs. List its parameters in a --space file.")
    if not single_trial:
        check_constraints(constraints, space, full_space.variants)
        space = space.with_constraints(constraints, full_space.variants)

    _check_data_options(task, found_task.name, options)
    schedule = build_schedule(task, space, options, sweep_file, profile, single_trial=single_trial)
    if schedule.unit == "epoch":
        check_epoch_limit(schedule.rungs[-1], space, found_task.name)
    grid = get_grid_names(sweep_file, space) if sweep_file.method == "grid" and not single_trial else []
    file_defaults = {name: value for name, value in sweep_file.options.items() if getattr(options, name) is None}
    options = replace(options, model=model, **file_defaults)
    resolved = ResolvedOptions(
        found_task=replace(found_task, task=task),
        options=options,
        sweep_file=sweep_file,
        profile=profile,
        space=space,
        constraints=constraints,
        schedule=schedule,
        grid=grid,
        trial_count=1 if single_trial else _count_trials(options, sweep_file, space, grid),
    )
    for message in (*sweep_file.notes, *objective_messages, *range_messages, *_describe_fallbacks(resolved)):
        console.log_info(message)
    return resolved


def _collect_pins(options: Options) -> Params:
    pins = dict(options.set)
    if options.model is not None and pins.setdefault("model", options.model) != options.model:
        raise InputError(f"--model {options.model} contradicts --set model={pins['model']}. Keep one.")
    return pins


def _get_model_name(pins: Params, sweep_file: SweepFile) -> str | None:
    """Return the model that is pinned, or that is the only value of the file's `model` parameter."""
    model = pins.get("model")
    if "model" not in pins and "model" in sweep_file.parameters:
        values = list(itertools.islice(sweep_file.parameters["model"].get_values() or (), 2))
        model = values[0] if len(values) == 1 else None
    return model and str(model)


def _adopt_file_parameters(task: Task, sweep_file: SweepFile) -> tuple[Task, SweepFile]:
    """Give a task that declares no space the file's parameters. A constant `epochs` also sets the sweep's length."""
    if not task.accepts_any_space():
        return task, sweep_file
    parameter = sweep_file.parameters.get("epochs")
    if isinstance(parameter, Choice) and len(parameter.values) == 1 and task.unit != "report":
        epochs = validate_epoch_count(parameter.values[0], f"{sweep_file.path}: epochs")
        sweep_file = replace(sweep_file, options={"epochs": epochs} | sweep_file.options)
    return replace(task, declared_space=dict(sweep_file.parameters)), sweep_file


def _order_goals(sweep_file: SweepFile, task_metric: str) -> SweepFile:
    """Move the task's own metric to the start of `metrics`, since the first must be reported in each epoch."""
    others = dict(sweep_file.other_goals)
    if not (sweep_file.metric and sweep_file.goal and (goal := others.pop(task_metric, None))):
        return sweep_file
    other_goals = ((sweep_file.metric, sweep_file.goal), *others.items())
    return replace(sweep_file, metric=task_metric, goal=goal, other_goals=other_goals)


def _apply_goal(texts: tuple[str, ...], sweep_file: SweepFile, task: Task, *, is_required: bool) -> SweepFile:
    """`texts` are the values of --goal, each of which may list several goals with commas."""
    with add_error_location("--goal"):
        goals = [parse_keyword(word.strip(), get_args(Goal)) for text in texts for word in text.split(",")]
    if len(goals) > 1:
        if not task.learns_space or sweep_file.metric:
            raise InputError(
                "Several goals are for the tuple that an Optuna objective returns, and replace a sweep file's metric. "
                "Remove --goal, and list the objectives under `metrics`."
            )
        other_goals = tuple((f"value_{index}", goal) for index, goal in enumerate(goals[1:], 1))
        return replace(sweep_file, metric="value_0", goal=goals[0], other_goals=other_goals)
    goal = goals[0] if goals else None
    declared_goal = sweep_file.goal or task.get_goal(sweep_file.metric or task.objective.metric)
    if goal and declared_goal not in (None, goal):
        raise InputError(f"--goal is {goal}, but the task or its sweep file says {declared_goal}. Remove --goal.")
    if is_required and not (goal or declared_goal):
        raise InputError(
            f"To sweep '{task.name}' as an Optuna objective, add --goal minimize or --goal maximize. "
            "If it is meant as a task, decorate it with @sweeps.task(...)."
        )
    return replace(sweep_file, goal=goal or sweep_file.goal)


def _resolve_objective(task: Task, sweep_file: SweepFile) -> tuple[Objective, list[str]]:
    if not (metric := sweep_file.metric or task.objective.metric):
        return task.objective, []
    with add_error_location(f"{sweep_file.path}: metric"):
        goal = task.get_goal(metric)
        if goal and sweep_file.goal not in (None, goal):
            raise InputError(
                f"the goal is {sweep_file.goal}, but the task's is to {goal} {metric}. Correct or remove it."
            )
    objective = task.objective if metric == task.objective.metric else Objective(metric, "minimize")
    objective = replace(
        objective,
        goal=goal or sweep_file.goal or "minimize",
        summary=sweep_file.summary or objective.summary,
        step=sweep_file.step or objective.step,
        other_goals=sweep_file.other_goals if sweep_file.metric else objective.other_goals,
    )
    if goal or sweep_file.goal:
        return objective, []
    message = f"'{metric}' has no goal, so it is minimized, as in W&B. Otherwise add `goal: maximize`."
    return objective, [message]


def _build_spaces(task: Task, declared_task: Task, names: set[str], profile: Profile) -> tuple[Space, Space]:
    """Return the space of the selected model, and the space against which the user's `names` are checked."""
    space = task.add_optional_parameters(names).build_space(profile)
    full_space = declared_task.add_optional_parameters(names).build_space(profile)
    # A model that the task does not list, such as one from torchvision, can have parameters of its own.
    return space, space if space.variants.keys() - full_space.variants.keys() else full_space


def _check_option_pins(pins: Params, full_space: Space) -> None:
    for name in ("epochs", "seed"):
        if name in pins and name not in full_space.variants:
            raise InputError(f"'{name}' is not a parameter. Use {format_flag(name)} {pins[name]}.")


def _pin_model(model: Any, space: Space, sweep_file: SweepFile) -> tuple[Space, SweepFile]:
    parameters = {name: parameter for name, parameter in sweep_file.parameters.items() if name != "model"}
    return space.pin_values({"model": model}), replace(sweep_file, parameters=parameters)


def _apply_pins(pins: Params, space: Space, full_space: Space, *, baseline_only: bool) -> Space:
    """Pin `pins` in `space`. With `baseline_only`, each of them must be active in the baseline configuration."""
    if baseline_only and "model" in space.variants:
        space = space.pin_values({"model": pins.get("model", space.get_baseline().get("model"))})
    for name in pins:
        if name in full_space.variants and name not in space.variants:
            raise make_inactive_error(name, full_space.variants[name])
    space = space.pin_values(pins)
    for name in pins:
        if baseline_only and name not in space.get_baseline():
            raise make_inactive_error(name, space.variants[name])
    return space


def _check_data_options(task: Task, task_name: str, options: Options) -> None:
    for name, argument in (("data", "path"), ("image_size", "image_size")):
        if getattr(options, name) is not None and not task.accepts_data_argument(argument):
            raise InputError(
                f"The task '{task_name}' takes no {format_flag(name)}: its data function has no `{argument}`."
            )
    if task.requires_data_path and not options.data:
        raise InputError(f"The task '{task_name}' needs its data. Add --data PATH.")
    if options.data and not options.data.exists():
        raise InputError(f"--data {options.data} does not exist.")


def _count_trials(options: Options, sweep_file: SweepFile, space: Space, grid: list[str]) -> int | None:
    if options.trials or not grid:
        return options.trials or (None if options.time else DEFAULT_TRIAL_COUNT)
    points = Space({name: space.variants[name] for name in grid}).iter_grid(lambda parameter: None)
    is_feasible = list(map(space.is_feasible, itertools.islice(points, MAX_GRID_POINTS + 1)))
    if len(is_feasible) > MAX_GRID_POINTS:
        raise InputError(
            f"{sweep_file.path}: the grid has over {MAX_GRID_POINTS:,} points. Shrink it, or add --trials."
        )
    return sum(is_feasible)


def _describe_fallbacks(resolved: ResolvedOptions) -> Iterator[str]:
    """Yield a message for each consequence of the settings that the user may not expect."""
    sweep_file, schedule = resolved.sweep_file, resolved.schedule
    epochs = schedule.rungs[-1]
    if "eta" in sweep_file.options and len(schedule.rungs) == 1 and UNKNOWN_LENGTH not in (epochs, schedule.first_rung):
        yield (
            f"{sweep_file.path}: early_terminate yields no rung below the last epoch, {epochs}, so every trial trains "
            "in full. Give a `min_iter` below that."
        )
    if resolved.space.has_baseline and not resolved.space.is_feasible(resolved.space.get_baseline()):
        yield "The default configuration violates a constraint, so the sweep has no baseline."
    if resolved.grid and (names := [name for name in resolved.space.get_searched_names() if name not in resolved.grid]):
        yield f"Not in the grid, so sampled from the task's ranges: {', '.join(names)}. --set pins them."
