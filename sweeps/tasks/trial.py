"""The object that a training function receives."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps.space.space import expand_dotted_names
from sweeps.tasks.context import TrialContext

if TYPE_CHECKING:
    import torch


class Parameters(dict[str, Any]):
    """Iterates over dotted names such as `a.b`. Looking up the prefix `a` returns a nested dictionary."""

    def __init__(self, params: Mapping[str, Any] | Any = ()) -> None:
        super().__init__(copy.deepcopy(dict(params)))

    def __missing__(self, name: str) -> Any:
        return expand_dotted_names(dict(self.items()))[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in expand_dotted_names(dict(self.items()))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


@dataclass(kw_only=True, eq=False, repr=False)
class Trial:
    """One configuration in training.

    Attributes:
        number: The trial's number in its sweep, from 0.
        params: Its hyperparameters. A parameter whose `when` condition is false is absent.
        device: The device to train on.
        data: The result of the task's `data` function.
        last_epoch: The epoch at which a trial is complete. Use it as the length of a learning-rate schedule.
        context: The lower-level interface for integrations with training frameworks.
        repeat: The index of its seed or fold under `--repeats`, from 0.
        state: A dictionary of plain values that is saved in each checkpoint.
    """

    number: int
    params: dict[str, Any]
    device: "torch.device"
    data: Any
    last_epoch: int
    context: TrialContext
    repeat: int = 0
    state: dict[str, Any] = field(default_factory=dict)

    def epochs(self, **stateful_objects: Any) -> Iterator[int]:
        """Iterate over the epochs to train, from 1. At a rung, the iterator blocks until the trial is promoted.

        Args:
            stateful_objects: The model, the optimizer and every other object that changes between epochs. They are
                checkpointed with the random generators, and the weights of the model's best epoch are exported.
        """
        return self.context.iter_epochs({name: obj for name, obj in stateful_objects.items() if obj is not None})

    def report(self, /, **metrics: Any) -> None:
        """Record metrics for the model's current weights.

        Without `trial.epochs`, each report of the sweep's metric is a step at which the trial may pause or end.

        Args:
            metrics: Numbers, or tensors with one element.
        """
        self.context.report_metrics(metrics)

    def keep(self, model: "torch.nn.Module") -> None:
        """Select the module to export.

        Args:
            model: The module that the reported metrics score.
        """
        self.context.keep_model(model)

    @property
    def folder(self) -> Path:
        """The directory for this trial's output files. The best trial's is exported as `best/files`."""
        return self.context.get_output_directory()

    @property
    def checkpoint(self) -> str | None:
        """The value for Lightning's `ckpt_path` or the Trainer's `resume_from_checkpoint`; None in a new trial."""
        return self.context.checkpoint_path
