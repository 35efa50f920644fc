"""The hooks through which a kind of task takes part in exporting and testing a trial."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeps.errors import InputError
from sweeps.space.space import Params


@dataclass(frozen=True)
class TestResults:
    scores: dict[str, float]
    notes: list[str]
    details: dict[str, Any]  # for the HTML report
    intervals: dict[str, list[float]] = field(default_factory=dict)  # 95% confidence intervals of `scores`


class Exporter:
    """The defaults, which apply to a task with the user's own training function."""

    def build_model(
        self, params: Params, data: Any, weights: dict[str, Any], batch_size: int, restored: Any = None
    ) -> tuple[Any, Any] | None:
        """Return the module to export and a batch of its inputs, or None to use `restored` and its recorded inputs."""
        return None

    def load_model(self, metadata: dict[str, Any], weights: dict[str, Any]) -> Any:
        """Build the trained module from the contents of model.json, without the data."""
        raise InputError("This export has only weights. Build your network, and pass them to its load_state_dict.")

    def describe_input(self, params: Params, data: Any) -> dict[str, Any]:
        """Return the entries of model.json that describe the model's input."""
        return {}

    def write_extra_files(
        self, params: Params, output_directory: Path, *, seed: int, repeat: int, thread_count: int
    ) -> dict[str, Any]:
        """Add files to the best trial's export, and return more entries for model.json."""
        return {}

    def describe_output_files(self, trial_directory: Path) -> list[str]:
        """Return notes for the summary on the best trial's files, which are in `trial_directory`."""
        return []

    def evaluate_model(self, module: Any, params: Params, data: Any) -> TestResults | None:
        """Score the best trial's module on the test split, if there is one."""
        return None

    def score_initial_weights(self, params: Params, data: Any) -> tuple[dict[str, float], dict[str, float]]:
        """Return the validation scores and the test scores of the weights from `--init`."""
        raise InputError("This task cannot score saved weights.")
