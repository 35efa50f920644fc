"""model.json: the metadata of an exported model. Its keys are a stored format."""

import json
from pathlib import Path
from typing import Any

from sweeps.storage.config import FORMAT_VERSION
from sweeps.storage.state import TrialRecord
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.system.files import write_atomically

Metadata = dict[str, Any]


def build_metadata(sweep: SweepDirectory, trial: TrialRecord) -> Metadata:
    """Return the entries that derive from the journal."""
    config = sweep.config
    assert trial.best
    return {
        "format": FORMAT_VERSION,
        "task": config.task,
        "registered": config.entry_point,
        "trial": trial.number,
        "epoch": trial.best["epoch"],
        "params": trial.params,
        "metric": config.metric,
        "goal": config.goal,
        "scores": {
            "validation": None if trial.weights_ambiguity else trial.best["metrics"],
            "test": sweep.get_test_scores(trial),
        },
        "classes": None,
        "input": trial.model_input,
        "data_fingerprint": config.fingerprint,
        "seed": config.seed,
        "versions": config.versions,
    }


def write_json(content: Any, path: Path, indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(content, indent=indent, allow_nan=False) + "\n").encode())
