"""A job, and what its trial process reports: any number of `EpochReport`s, then one `JobResult`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from sweeps.space.objective import Reduction, Score
from sweeps.space.parameters import Parameter
from sweeps.space.space import Params
from sweeps.storage.curve import get_progress
from sweeps.storage.events import Epoch, StepAxis
from sweeps.storage.paired_comparison import ExampleOutcomes
from sweeps.tasks.task import Unit
from sweeps.tasks.tracking import TrackingConfig

# "restart": the trial cannot resume exactly from its checkpoint. "cancelled": it obeyed a `CancelProcess`.
JobStatus = Literal["paused", "complete", "diverged", "pruned", "restart", "cancelled", "failed"]
FailureCause = Literal["usage", "disk", "transient", "gpu_memory", "gpu", "torch_build", "crash", "timeout"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A request to train one trial from epoch `start_epoch + 1` through `stop_epoch`."""

    trial: int
    params: Params
    tentative_names: frozenset[str] = frozenset()  # see TrialContext.tentative_names
    seed: int
    repeat: int = 0
    start_epoch: int = 0
    stop_epoch: int
    last_epoch: int
    axis: StepAxis | None = None  # if set, `stop_epoch` is a position on it
    save_epoch: int | None = None  # after which it reports and may save a checkpoint, even if no report is due
    process_id: int = 0  # assigned by the driver; not a pid
    has_process: bool = False  # that process exists, and is either paused at `start_epoch` or idle
    checkpoint_path: str | None = None  # to load, unless the process is paused at `start_epoch`
    best_score: Score | None = None  # weights are saved only for a better score
    output_directory: str | None = None
    is_remote: bool = False  # the driver cannot access `output_directory`
    node_directory: str | None = None  # if `is_remote`: common to this session's trials on the node
    is_capped: bool = False  # the trial ends at `last_epoch` even if it counts reports and would make more
    reports_start: bool = False  # an empty report precedes the task's function, and starts the --trial-time clock
    report_limit: int | None = None  # see SweepConfig.report_limit
    unit: Unit | None = "epoch"  # of its steps; None if that is not yet known
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    rank_count: int = 1
    thread_count: int = 1  # per rank
    # By epoch. A repeated epoch needs the same count, since it changes the rounding of parallel sums.
    past_thread_counts: tuple[int, ...] = ()

    def should_pause(self, epoch: Epoch) -> bool:
        """Return whether the trial has reached this job's rung after `epoch`. The last job has none."""
        return self.stop_epoch < self.last_epoch and self.stop_epoch <= get_progress(epoch, self.axis)


@dataclass(frozen=True, kw_only=True)
class SavedWeights:
    """The files of a trial's best epoch, named relative to the staging directory."""

    epoch: int
    file_name: str
    model_file_name: str  # of the ScoredModel
    ambiguity: str | None = None  # why these may not be the weights that were scored


@dataclass(frozen=True, kw_only=True)
class Invalidation:
    """Trials may have read another trial's files, so their reports are discarded and they run again."""

    reason: str
    includes_sender: bool
    other_trials: list[int]
    is_fatal: bool  # running them again would not help, so the sweep stops


@dataclass(kw_only=True)
class EpochReport:
    """A trial's progress since its previous report. The trial loop fills it in; once sent, it is read-only."""

    epochs: list[Epoch] = field(default_factory=list)
    unit: Unit | None = None  # of `epochs`
    results: dict[str, Any] = field(default_factory=dict)  # metrics reported outside the epoch loop
    summary: Reduction | None = None  # which the trial declares, or which its kept weights imply
    params: dict[str, tuple[Any, Parameter]] = field(default_factory=dict)  # newly asked for: the value and its range
    user_attrs: dict[str, Any] = field(default_factory=dict)
    weights: SavedWeights | None = None
    checkpoint_name: str | None = None  # relative to the staging directory
    no_checkpoint_reason: str | None = None
    model_input: dict[str, Any] | None = None
    example_outcomes: tuple[int, ExampleOutcomes] | None = None  # the best epoch, and its outcomes
    warning: str | None = None  # only the first of a sweep is printed
    invalidation: Invalidation | None = None
    logged_rows: list[dict[str, Any]] = field(default_factory=list)  # from a program, for W&B
    logged_file_names: list[str] = field(default_factory=list)  # of the staged files that those rows refer to

    @property
    def file_names(self) -> list[str]:
        names = [self.weights.file_name, self.weights.model_file_name] if self.weights else []
        names += self.logged_file_names
        return [self.checkpoint_name, *names] if self.checkpoint_name else names


@dataclass(frozen=True)
class Failure:
    error: str
    cause: FailureCause | None = None  # None for an ordinary exception in the task's code
    traceback: str | None = None
    signature: str = ""  # equal for the same exception type at the same source location


@dataclass(frozen=True)
class JobResult:
    """How a job ended. The retry policy derives the journal's outcome from it."""

    status: JobStatus
    report: EpochReport = field(default_factory=EpochReport)
    failure: Failure | None = None  # set if `status` is "failed", "diverged" or "pruned"
    # "paused": blocked at its rung. "idle": able to run a job of any trial.
    process_state: Literal["paused", "idle", "exited"] = "exited"
    locked_paths: frozenset[str] = frozenset()  # on which a paused trial holds an exclusive lock
    can_save: bool = True  # False if a paused trial would lose its progress with its process


def make_crash_result(error: str) -> JobResult:
    """Return the result for a process that exited without sending one."""
    return JobResult("failed", failure=Failure(error, "crash"))
