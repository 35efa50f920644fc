"""Parses W&B sweep files, extended with `when`, `default`, `where`, `shared`, `metrics` and `metric.pattern`."""

import contextlib
import itertools
import operator
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeps.config.options import IntegerRange, Options, expand_path
from sweeps.config.validation import validate_epoch_count, validate_option, validate_value
from sweeps.config.yaml_io import read_yaml
from sweeps.errors import InputError, suggest_name
from sweeps.space.distributions import ARGUMENT_KEYS, parse_keyword, read_number, read_parameter
from sweeps.space.objective import USER_SUMMARIES, Goal, Reduction, parse_goals
from sweeps.space.parameters import Parameter
from sweeps.space.space import Method
from sweeps.space.values import is_same_value, normalize_value, parse_literal

KEYS = (
    "program", "command", "parameters", "method", "metric", "early_terminate", "run_cap", "name", "project", "entity",
    "description", "shared", "where", "metrics",
)  # fmt: skip
# Only W&B's service and its agents use these keys.
SERVICE_KEYS = ("controller", "job", "image_uri", "docker_image_uri", "scheduler", "launch", "apiVersion", "kind")
SERVICE_METRIC_KEYS = ("impute", "impute_while_running")
MAX_ETA = 1_000


@dataclass(frozen=True, kw_only=True)
class SweepFile:
    """The contents of a sweep file. The defaults describe a sweep that has none."""

    path: Path | None = None
    parameters: dict[str, Parameter] = field(default_factory=dict)  # by dotted name
    key_paths: dict[str, list[str]] = field(default_factory=dict)  # the nested keys that form each dotted name
    program: str | None = None
    command: list[str] | None = None
    shared: tuple[str, ...] = ()  # paths that a program's trials have in common
    constraints: tuple[str, ...] = ()
    method: Method = "bayes"
    metric: str | None = None
    metric_pattern: str | None = None
    goal: Goal | None = None
    other_goals: tuple[tuple[str, Goal], ...] = ()  # the entries of `metrics` after the first
    summary: Reduction | None = None
    step: str | None = None
    target: float | None = None
    name: str | None = None
    rungs: list[int] | None = None  # derived from `max_iter` and `s`
    options: dict[str, Any] = field(default_factory=dict)  # defaults for fields of `Options`
    notes: list[str] = field(default_factory=list)  # printed once the options are resolved


@contextlib.contextmanager
def add_error_location(location: object) -> Iterator[None]:
    """Prefix the message of an InputError with `location`, which is a path or a key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def is_sweep_file(target: object) -> bool:
    """Return whether the TASK argument `target` names a YAML file."""
    return isinstance(target, str | os.PathLike) and os.fspath(target).lower().endswith((".yaml", ".yml"))


def load_sweep_file(target: Any, options: Options) -> SweepFile:
    """Read the sweep file that the TASK argument `target` or `--space` names. If both do, merge their parameters."""
    if is_sweep_file(target):
        sweep_file = read_sweep_file(expand_path(target))
        overrides = read_sweep_file(options.space) if options.space else SweepFile()
        parameters = sweep_file.parameters | overrides.parameters
        return replace(sweep_file, parameters=parameters, constraints=sweep_file.constraints + overrides.constraints)
    if not options.space:
        return SweepFile()
    sweep_file = read_sweep_file(options.space)
    if sweep_file.program or sweep_file.command:
        message = f"{options.space.name}: ignoring its program and command. To run those: sweep {options.space.name}"
        return replace(sweep_file, notes=[*sweep_file.notes, message])
    return sweep_file


def read_sweep_file(path: Path) -> SweepFile:
    """Parse and validate a sweep file. The message of an InputError starts with the path and the key."""
    with add_error_location(path):
        document = _check_mapping(read_yaml(path), KEYS + SERVICE_KEYS)
        settings = {key: value for key, value in document.items() if value is not None}
        if {"metric", "metrics"} <= settings.keys():
            raise InputError("it has both `metric` and `metrics`. List every objective under `metrics`.")
        sweep_file = SweepFile(path=path)
        for key, value in settings.items():
            with add_error_location(key):
                sweep_file = _apply_setting(sweep_file, key, value)
        entries = list(_read_parameters(settings.get("parameters", {}), [], {}))
    ignored_keys = ", ".join(_find_service_keys(settings))
    return replace(
        sweep_file,
        parameters={".".join(keys): parameter for keys, parameter in entries},
        key_paths={".".join(keys): keys for keys, _ in entries},
        notes=[f"{path.name}: ignoring {ignored_keys}, which only W&B's service would use."] if ignored_keys else [],
    )


def _check_mapping(value: Any, allowed_keys: Collection[str] | None = None) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        actual = "nothing" if value is None else f"{value!r:.60}"
        raise InputError(f"expected lines of `key: value`, but found {actual}.")
    for key in value:
        if allowed_keys is not None and key not in allowed_keys:
            raise InputError(f"{str(key)!r} is not a known key. {suggest_name(str(key), allowed_keys)}")
    return value


def _find_service_keys(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if key in SERVICE_KEYS:
            yield key
        elif key == "metric":
            yield from (f"metric.{name}" for name in SERVICE_METRIC_KEYS if name in value)
        elif (key, value) == ("method", "custom"):
            yield "method: custom"


def _apply_setting(sweep_file: SweepFile, key: str, value: Any) -> SweepFile:
    options = sweep_file.options
    match key:
        case "program":
            return replace(sweep_file, program=str(value))
        case "name":
            return replace(sweep_file, name=str(value))
        case "command":
            if not isinstance(value, list) or any(isinstance(argument, list | dict) for argument in value):
                raise InputError("give it as a list, with one argument on each line after a dash.")
            return replace(sweep_file, command=list(map(str, value)))
        case "shared":
            if not isinstance(value, list) or not all(isinstance(path, str) and path for path in value):
                raise InputError(f"expected a list of paths, as in [features, results.csv], but found {value!r:.60}.")
            return replace(sweep_file, shared=tuple(value))
        case "where":
            return replace(sweep_file, constraints=validate_option("where", value, "the value"))
        case "method" if value != "custom":
            return replace(sweep_file, method=parse_keyword(value, ("bayes", "random", "grid")))
        case "metric":
            return replace(sweep_file, **_read_metric(value))
        case "metrics":
            (metric, goal), *other_goals = parse_goals(value)
            return replace(sweep_file, metric=metric, goal=goal, other_goals=tuple(other_goals))
        case "run_cap":
            options = options | {"trials": validate_option("trials", parse_literal(value), "the value")}
        case "project" | "entity":
            options = options | {key: str(value)}
        case "early_terminate":
            schedule_options, rungs = _read_early_terminate(value)
            return replace(sweep_file, options=options | schedule_options, rungs=rungs)
    return replace(sweep_file, options=options)


def _read_metric(value: Any) -> dict[str, Any]:
    metric = _check_mapping(value, ("name", "goal", "target", "pattern", "summary", "step", *SERVICE_METRIC_KEYS))
    goal, summary = metric.get("goal"), metric.get("summary")
    return {
        "summary": parse_keyword(summary, USER_SUMMARIES) if summary else None,
        "step": str(metric["step"]) if metric.get("step") else None,
        "target": read_number(metric, "target") if "target" in metric else None,
        "metric": str(metric["name"]) if metric.get("name") else None,
        "metric_pattern": _check_pattern(str(metric["pattern"])) if metric.get("pattern") else None,
        "goal": parse_keyword(str(goal).replace("ise", "ize"), ("minimize", "maximize")) if goal else None,
    }


def _check_pattern(pattern: str) -> str:
    try:
        group_count = re.compile(pattern).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"the pattern is not a valid regular expression ({error}). Correct it.") from None
    if not group_count:
        raise InputError(r"the pattern has no group. Put parentheses around the number, as in 'loss: (\S+)'.")
    return pattern


def _read_early_terminate(value: Any) -> tuple[dict[str, Any], list[int] | None]:
    """Return the options that the section sets, and the rungs if it places them by `max_iter` and `s`."""
    section = _check_mapping(value, ("type", "min_iter", "max_iter", "s", "eta", "strict"))
    parse_keyword(section.get("type", "hyperband"), ("hyperband",))
    eta = read_number({"eta": 3, **section}, "eta")
    if not 1 < eta <= MAX_ETA:
        raise InputError(f"eta must be above 1 and at most {MAX_ETA:,}, but got {eta:g}.")
    options = {"eta": eta}
    for key, name in (("max_iter", "epochs"), ("min_iter", "min_epochs")):
        if key in section:
            options[name] = validate_epoch_count(parse_literal(section[key]), key)
    if "max_iter" not in section or "s" not in section or "min_iter" in section:
        return options, None
    rung_count = validate_value(int(read_number(section, "s")), IntegerRange(0, 1_000), "s")
    _, *epochs = itertools.accumulate([eta] * rung_count, operator.truediv, initial=options["epochs"])
    return options, sorted(set(map(int, epochs)) - {0})


def _read_default(entry: Mapping[str, Any], parameter: Parameter) -> Any:
    if "default" not in entry:
        return None
    with add_error_location("default"):
        default = parameter.coerce_value(entry["default"])
        if not is_same_value(parameter.get_nearest_value(default), default):
            raise InputError(f"the parameter cannot take {default!r:.60}. Give one of its values: {parameter!s:.200}.")
    return default


def _read_parameters(
    entries: Any, parent_keys: list[str], parent_when: dict[str, Any]
) -> Iterator[tuple[list[str], Parameter]]:
    """Yield the key path and the parameter of each leaf of a possibly nested `parameters` section."""
    with add_error_location(".".join(["parameters", *parent_keys])):
        _check_mapping(entries)
    for key, entry in entries.items():
        keys = [*parent_keys, str(key)]
        with add_error_location(".".join(["parameters", *keys])):
            if not isinstance(entry, Mapping):
                raise InputError("give it `value`, `values`, or `min` and `max`, on the lines below its name.")
            leaf_keys = () if "parameters" in entry else ("distribution", "default", *ARGUMENT_KEYS)
            _check_mapping(entry, ("parameters", "when", *leaf_keys))
            conditions = _check_mapping(entry.get("when", {}))
            when = parent_when | normalize_value({str(parent): values for parent, values in conditions.items()})
            if leaf_keys:
                parameter = read_parameter(entry)
                yield keys, replace(parameter, when=when, default=_read_default(entry, parameter))
        if not leaf_keys:
            yield from _read_parameters(entry["parameters"], keys, when)
