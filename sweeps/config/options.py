"""The option table. The command-line flags, the Python keywords and their validation all derive from `Options`."""
# ruff: noqa: RUF009 (`_define_option` returns a dataclass field)

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from sweeps.space.objective import Requirement

WandbMode = Literal["auto", "online", "offline", "off"]
ExecutorName = Literal["ray", "local"]
# The values of --sampler other than "auto", and their classes in `optuna.samplers`.
SAMPLER_CLASS_NAMES = {
    "tpe": "TPESampler",
    "gp": "GPSampler",
    "cmaes": "CmaEsSampler",
    "nsga2": "NSGAIISampler",
    "random": "RandomSampler",
}
SAMPLER_NAMES = ("auto", *SAMPLER_CLASS_NAMES)


@dataclass(frozen=True)
class IntegerRange:
    low: int
    high: int


# A tuple lists the allowed strings.
ValueType = (
    IntegerRange
    | tuple[str, ...]
    | Literal["string", "flag", "duration", "path", "paths", "strings", "requirements", "pins"]
)


@dataclass(frozen=True)
class OptionSpec:
    """The declaration of one option.

    Args:
        value_type: Determines the click parameter type and the validation schema.
        commands: The commands that accept the option.
        help: The `--help` text, unless `command_help` has one for the command.
        flag: The command-line spelling, if it is not derived from the field's name.
        is_defining: `--resume` refuses a sweep that was started with another value.
    """

    value_type: ValueType
    commands: tuple[str, ...]
    help: str
    metavar: str | None = None
    flag: str | None = None
    command_help: Mapping[str, str] = field(default_factory=dict)
    is_defining: bool = False


def _define_option(*args: Any, default: Any = None, **kwargs: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"spec": OptionSpec(*args, **kwargs)})


_SWEEP = ("run", "all")
_ONE_MODEL = ("run", "debug")
_EXISTING_SWEEP = ("resume", "confirm", "retrain")
_EXECUTION = (*_SWEEP, *_EXISTING_SWEEP)
_COUNT = IntegerRange(1, 1_000_000)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Options:
    """Validated options. None defers to the sweep file, then to the task, then to the default."""

    trials: int | None = _define_option(
        _COUNT, (*_SWEEP, "resume"), "Configurations to try. By default 20, or as many as fit in --time.",
        command_help={"resume": "A new total, including the trials that have started."})
    time: float | None = _define_option(
        "duration", (*_SWEEP, "resume"), "Finish within this time, with the best trial fully trained.", "30m")
    trial_time: float | None = _define_option(
        "duration", _EXECUTION, "The most training time for one trial, without its pauses.", "20m")
    epochs: int | None = _define_option(
        IntegerRange(0, 1_000_000), (*_SWEEP, "debug", "retrain"), "The maximum number of epochs of a trial.",
        command_help={"retrain": "By default, as many as in the sweep."}, is_defining=True)
    model: str | None = _define_option(
        "string", _ONE_MODEL, "One of the task's models. By default they are searched too.", "NAME", is_defining=True)
    data: Path | None = _define_option(
        "path", (*_EXECUTION, "debug", "debug_trial", "export"), "A local copy of the data: a directory or an archive.",
        "PATH", command_help=dict.fromkeys((*_EXISTING_SWEEP, "export"), "The path of the data, if it has moved."))
    image_size: int | None = _define_option(
        IntegerRange(8, 1_024), _ONE_MODEL, "Resize images to this side length.", is_defining=True)
    init: Path | None = _define_option(
        "path", _ONE_MODEL, "Start from a .pth or .safetensors file, or an earlier sweep.", "WEIGHTS")
    pretrained: bool = _define_option(
        "flag", _ONE_MODEL, "Start a torchvision model from ImageNet weights.", default=False, is_defining=True)
    space: Path | None = _define_option(
        "path", (*_ONE_MODEL, "resume"), "Ranges and settings, as W&B sweep YAML.", "FILE",
        command_help={"resume": "Wider, narrower or new ranges, as W&B sweep YAML."}, is_defining=True)
    set: Mapping[str, Any] = _define_option(
        "pins", (*_ONE_MODEL, "retrain", "add"), "Pin a parameter.", "NAME=VALUE", default={}, is_defining=True)
    goal: tuple[str, ...] = _define_option(
        "strings", _ONE_MODEL, "The direction of an Optuna objective, or of each value that it returns.",
        "minimize|maximize", default=(), is_defining=True)
    require: tuple[Requirement, ...] = _define_option(
        "requirements", (*_SWEEP, "resume", "show", "export"),
        "The best trial must meet this bound on a reported metric.", "'size_mb<5'", default=(), is_defining=True)
    where: tuple[str, ...] = _define_option(
        "strings", ("run",), "Start only the configurations that satisfy this.", "'a + b <= 1'",
        default=(), is_defining=True)
    learn_from: tuple[Path | str, ...] = _define_option(  # a string is a URL
        "paths", ("run",), "Warm-start the search from an earlier sweep, or from an Optuna storage's file or URL.",
        "DIR", flag="--from", default=())
    sampler: Any = _define_option(  # from Python, also an instance of optuna.samplers.BaseSampler
        SAMPLER_NAMES, (*_SWEEP, "resume"), "What suggests new configurations. By default auto.",
        command_help={"resume": "By default, the sweep's own."})
    seed: int | None = _define_option(
        IntegerRange(0, 2**63 - 1), (*_SWEEP, "debug", "retrain"),
        "Seeds the trials and, with one worker, makes the whole sweep reproducible.",
        command_help={"retrain": "By default, the trial's own."}, is_defining=True)
    repeats: int | None = _define_option(
        IntegerRange(1, 1_000), _SWEEP, "Score a configuration by its mean over up to N seeds or folds.",
        is_defining=True)
    min_epochs: int | None = _define_option(
        _COUNT, _SWEEP, "The first rung: every trial trains this many epochs.", is_defining=True)
    eta: float | None = _define_option(
        IntegerRange(2, 1_000), _SWEEP, "The ratio between rungs; one trial in N is promoted.", is_defining=True)
    early_stop: bool = _define_option(
        "flag", _SWEEP, "Without it, every trial trains in full.", flag="--early-stop/--no-early-stop",
        default=True, is_defining=True)
    top: int = _define_option(
        IntegerRange(1, 100), ("confirm",), "The number of best trials to confirm. By default 3.", default=3)
    seeds: int = _define_option(
        IntegerRange(1, 100), ("confirm",), "The number of new seeds for each. By default 3.", default=3)
    gpus: int | None = _define_option(
        IntegerRange(0, 100_000), (*_EXECUTION, "debug", "debug_trial"), "By default, every visible GPU.")
    cpus: int | None = _define_option(
        _COUNT, (*_EXECUTION, "debug"), "By default, every core that this process may use.")
    trials_per_gpu: int | None = _define_option(
        IntegerRange(1, 64), _EXECUTION, "By default, as many as memory, cores and throughput allow.")
    gpus_per_trial: int | None = _define_option(
        IntegerRange(1, 1_024), ("run",), "GPUs on one node for each trial, for a program with its own launcher.")
    ranks: int | None = _define_option(
        IntegerRange(1, 1_024), _ONE_MODEL, "Run a Python task as N processes, as torchrun would, with one GPU each.",
        is_defining=True)
    executor: ExecutorName | None = _define_option(
        get_args(ExecutorName), _EXECUTION, "By default ray. local runs on one machine, without Ray.")
    retry_failed: bool = _define_option(
        "flag", ("resume",), "Retry the failed trials, each from its last checkpoint.", default=False)
    address: str | None = _define_option(
        "string", _EXECUTION, "Run on this Ray cluster. By default, RAY_ADDRESS if it is set.", "HOST:PORT")
    trial_timeout: float | None = _define_option(
        "duration", _EXECUTION, "The maximum time between two reports of a trial.", "10m")
    out: Path | None = _define_option(
        "path", (*_SWEEP, "debug", "retrain"), "The output directory. By default, a new one under ./runs.", "DIR")
    resume: bool = _define_option(
        "flag", ("run",), "If --out already contains this sweep, resume it.", default=False)
    keep: int | None = _define_option(
        _COUNT, (*_SWEEP, "resume"), "The number of best trials whose weights are kept. By default 3.")
    wandb: WandbMode | None = _define_option(
        get_args(WandbMode), _EXECUTION, "By default auto: online if you are logged in, else offline.")
    project: str | None = _define_option("string", (*_EXECUTION, "sync"), "The W&B project.", "NAME")
    entity: str | None = _define_option("string", (*_EXECUTION, "sync"), "The W&B user or team.", "NAME")
# fmt: on


OPTION_SPECS: dict[str, OptionSpec] = {option.name: option.metadata["spec"] for option in fields(Options)}


def get_option_names(command: str) -> list[str]:
    """Return the options that `command` accepts. "debug_trial" stands for `sweep debug --trial`."""
    return [name for name, spec in OPTION_SPECS.items() if command in spec.commands]


def format_flag(name: str) -> str:
    """Convert a Python keyword such as `min_epochs` to `--min-epochs`."""
    return "--" + name.replace("_", "-")


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Make `path` absolute and expand `~`. Unlike Path.expanduser, this accepts a file named `~draft`."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
