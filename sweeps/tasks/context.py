"""The interface between a trial and the process that runs it."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.space.objective import Reduction
from sweeps.space.parameters import Parameter
from sweeps.tasks.tracking import TrackingConfig

SaveFunction = Callable[[Path], object]


@dataclass(frozen=True, kw_only=True)
class FrameworkState:
    """Describes the state of a training loop that a framework runs.

    Attributes:
        saved_objects: The objects whose `state_dict` is in the framework's checkpoint.
        extra_objects: Objects with a `state_dict` that the framework's checkpoint omits. They are saved beside it.
        internal_objects: The framework's own objects, which it restores or rebuilds.
        get_other_objects: Returns the other objects that training uses. Their generators are saved, and the rest of
            their state must not change.
        is_resumed: Whether the framework has loaded `trial.checkpoint`.
        is_bounded: Whether the framework has a limit on its epochs or steps.
    """

    saved_objects: Mapping[str, Any]
    extra_objects: Mapping[str, Any]
    internal_objects: Sequence[Any]
    get_other_objects: Callable[[], Mapping[str, Any]]
    is_resumed: bool
    is_bounded: bool = True


class TrialContext:
    """`trial.context`: the operations behind `Trial`, and those that integrations with training frameworks need.

    This base class serves a task that is called outside a sweep. It counts epochs and records nothing.
    """

    checkpoint_path: str | None = None
    seed = 0
    thread_count = 1
    staging_directory: Path | None = None  # for files that the driver is to store
    tracking = TrackingConfig()
    can_pause = True  # while it is False, a report passes any rung
    tentative_names: frozenset[str] = frozenset()  # of parameters whose values were proposed for an estimated range

    def __init__(self, last_epoch: int, output_directory: Path | None = None) -> None:
        self._last_epoch = last_epoch
        self._output_directory = output_directory

    def iter_epochs(self, stateful_objects: dict[str, Any]) -> Iterator[int]:
        """Implement `Trial.epochs`."""
        return iter(range(1, self._last_epoch + 1))

    def get_output_directory(self) -> Path:
        """Implement `Trial.folder`."""
        self._output_directory = self._output_directory or Path(tempfile.mkdtemp(prefix="trial-"))
        return self._output_directory

    def report_metrics(self, metrics: dict[str, Any], save_checkpoint: SaveFunction | None = None) -> None:
        """Implement `Trial.report`. `save_checkpoint` writes a framework checkpoint that resumes after this report."""

    def describe_next_report(self, *, step: float | None, summary: Reduction | None = None) -> None:
        """Give the training step of the next report, and how the task's own code asks for its curve to be scored."""

    def record_final_value(self, value: float) -> None:
        """Replace the score of the curve with `value` once the trial completes, unless `summary` is set."""

    def describe_trial(
        self, params: Mapping[str, tuple[Any, Parameter]], user_attrs: Mapping[str, Any], *, is_urgent: bool = False
    ) -> None:
        """Record the value and range of parameters that the trial has asked for. `is_urgent` sends them at once."""

    def prune_trial(self, reason: str) -> None:
        """End this trial, and exclude it from the ranking."""

    def keep_model(self, model: Any, *, observes_calls: bool = True) -> None:
        """Implement `Trial.keep`. With `observes_calls`, a forward hook records the model's inputs."""

    def capture_weights(self, model: Any) -> None:
        """Attribute the next report to the current weights of `model`, even if they change before it."""

    def record_outcomes(self, outcomes_by_metric: Mapping[str, Any]) -> None:
        """Record which validation examples this epoch predicted correctly. Those of the best epoch are stored."""

    def begin_framework_loop(self, state: FrameworkState) -> None:
        """Call before a framework's first epoch, after it has loaded any checkpoint."""

    def is_save_due(self) -> bool:
        """Return whether a report made now could lead to a checkpoint."""
        return False

    def disable_checkpoints(self, reason: str) -> None:
        """Save no more checkpoints. `reason` completes the sentence "The trial trains again, since"."""

    def restart_trial(self, reason: str) -> None:
        """End this job and discard the trial's checkpoint, so that the trial trains again from its seed."""

    def get_common_directories(self) -> tuple[Path, Path] | None:
        """Return the directories that all trials on this node share: one for the session, and one for the sweep."""
        return None

    def invalidate_trials(self, numbers: Collection[int], reason: str, *, is_fatal: bool) -> None:
        """Have these trials run again from the start. This trial ends if it is among them, or if `is_fatal`."""

    def set_pause_context(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        """Enter `create_context()` for as long as the trial is paused at a rung."""

    def log_warning(self, text: str) -> None:
        """Send a warning to the driver, which prints only the first of a sweep."""

    def log_row(self, row: dict[str, Any], staged_names: Sequence[str]) -> None:
        """Send `row` to the trial's W&B run, without recording it in the journal.

        `staged_names` are the files in `staging_directory` that it refers to.
        """
