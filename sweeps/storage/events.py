"""The events of the journal. `codec` maps them to their stored names and keys."""

from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from sweeps.space.objective import Reduction
from sweeps.space.space import Params
from sweeps.storage.config import RunConfig, SweepConfig
from sweeps.storage.paired_comparison import ExampleOutcomes
from sweeps.tasks.task import Unit

Outcome = Literal[
    "paused",
    "complete",
    "diverged",
    "failed",
    "stopped",
    "pruned",  # by its own Optuna objective
    # After each of the following, the job runs again.
    "lost",  # a transient failure, which counts as a retry
    "crowded",  # out of memory on a shared GPU
    "restart",  # from the first epoch: the checkpoint is incomplete, or the result must be verified
    "cancelled",  # not caused by the trial
    "invalidated",  # may follow any other outcome, and discards the trial's history
]
# "stopping": a trial continues or stops at each rung. "serial": the same, with one trial at a time on each host.
SchedulingMode = Literal["pausing", "stopping", "serial"]


class Epoch(TypedDict):
    epoch: int
    metrics: dict[str, Any]
    seconds: float
    threads: int
    step: NotRequired[float]  # the highest that the trial has logged so far


class StepAxis(TypedDict):
    """Rung `n` is at the step `first_step + (n - 1) * interval`."""

    first_step: float
    interval: float


class Finalist(TypedDict):
    trial: int
    values: list[float | None]  # one for each new seed
    mean: float | None
    sd: float | None
    within_noise: bool | None  # of the best mean; None if the seed changed the results of neither


@dataclass(frozen=True, kw_only=True)
class SweepCreated:
    config: SweepConfig
    run_config: RunConfig


@dataclass(frozen=True, kw_only=True)
class SweepResumed:
    run_config: RunConfig
    config_changes: dict[str, Any] = field(default_factory=dict)  # by field of SweepConfig
    retried_trials: list[int] = field(default_factory=list)
    retired_trials: list[int] = field(default_factory=list)  # they lack a new parameter, so they cannot continue


@dataclass(frozen=True, kw_only=True)
class WorkersChanged:
    workers: list[str]
    notice: str | None
    share: str | None = None  # such as "4 of 8 cores", while other sweeps use the machine


@dataclass(frozen=True, kw_only=True)
class RungsLearned:
    rungs: list[int]


@dataclass(frozen=True, kw_only=True)
class AxisChanged:
    axis: StepAxis | None  # None if the rungs count reports


@dataclass(frozen=True, kw_only=True)
class WindowChanged:
    window: int


@dataclass(frozen=True, kw_only=True)
class UnitDetected:
    unit: Unit


@dataclass(frozen=True, kw_only=True)
class ModeChanged:
    mode: SchedulingMode
    reason: str


@dataclass(frozen=True, kw_only=True)
class TrialQueued:
    """A configuration that the user requested. It trains in full, and adds one to the trial budget."""

    id: str
    params: Params
    seed: int | None = None  # by default it derives from the trial's number
    source_trial: int | None = None  # the trial of another sweep that this one repeats
    repeat: int = 0  # the value of `trial.repeat`


@dataclass(frozen=True, kw_only=True)
class JobStarted:
    """`params` and the fields after it are set only in a trial's first job."""

    trial: int
    start: int
    stop: int
    worker: str
    params: Params | None = None
    is_baseline: bool | None = None
    request_id: str | None = None
    first_trial: int | None = None  # this trial is the next repeat of that one's configuration
    sampler_state: dict[str, Any] | None = None  # the system attributes that an Optuna sampler has set


@dataclass(frozen=True, kw_only=True)
class TrialDescribed:
    """An Optuna objective has asked for further parameters, or has set user attributes."""

    trial: int
    params: Params = field(default_factory=dict)
    user_attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SpaceLearned:
    space: dict[str, Any]  # see codec.encode_space


@dataclass(frozen=True, kw_only=True)
class TrialProgressed:
    trial: int
    epochs: list[Epoch]
    has_checkpoint: bool  # saved after the trial's latest epoch
    outcome: Outcome | None
    has_weights: bool = False
    weights_ambiguity: str | None = None
    no_checkpoint_reason: str | None = None
    model_input: dict[str, Any] | None = None
    results: dict[str, Any] = field(default_factory=dict)
    example_outcomes: tuple[int, ExampleOutcomes] | None = None  # with the epoch that they belong to
    summary: Reduction | None = None  # which the trial has declared, or which its kept weights imply
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class BestTrialExported:
    trial: int
    epoch: int
    test_scores: dict[str, float] | None
    notes: list[str] = field(default_factory=list)
    test_intervals: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ConfirmationStarted:
    trials: list[int]  # empty if the confirmation was abandoned
    seed_count: int
    seed_params: Params = field(default_factory=dict)  # they replace the trials' values, and contain ${seed}


@dataclass(frozen=True, kw_only=True)
class ConfirmationFinished:
    finalists: list[Finalist]  # the best mean first


@dataclass(frozen=True, kw_only=True)
class SweepFinished:
    reason: str
    importance: dict[str, float] | None = None  # stored, since it is too slow to compute for each `sweep show`
    has_importance: bool = True  # False in a journal of format 1


@dataclass(frozen=True, kw_only=True)
class SweepStopped:
    state: Literal["interrupted", "failed"]
    error: str | None = None


Event = (
    SweepCreated
    | SweepResumed
    | WorkersChanged
    | RungsLearned
    | AxisChanged
    | WindowChanged
    | UnitDetected
    | ModeChanged
    | TrialQueued
    | JobStarted
    | TrialDescribed
    | SpaceLearned
    | TrialProgressed
    | BestTrialExported
    | ConfirmationStarted
    | ConfirmationFinished
    | SweepFinished
    | SweepStopped
)
