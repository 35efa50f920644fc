"""Writes best/: the best trial's weights, program and metadata, and its only evaluation on the test split."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeps import console
from sweeps.errors import SweepError
from sweeps.export.metadata import build_metadata, write_json
from sweeps.programs.logged_files import export_logged_files
from sweeps.storage.state import TrialRecord
from sweeps.storage.sweep_directory import LOGGED_FILES, SweepDirectory
from sweeps.system.files import PARTIAL_SUFFIX, replace_atomically
from sweeps.tasks.exporter import TestResults
from sweeps.tasks.task import Task


def summarize_error(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).partition("\n")[0].rstrip(".")[:300]


def export_best_trial(sweep: SweepDirectory, trial: TrialRecord, task: Task, data: Any) -> TestResults:
    """Replace best/ with the export of `trial`. The results have scores only if the task has a test split."""
    exporter = task.create_exporter()
    staging_directory, previous_directory = (sweep.path / f".{name}{PARTIAL_SUFFIX}" for name in ("best", "retired"))
    for directory in (staging_directory, previous_directory):
        shutil.rmtree(directory, ignore_errors=True)
    results, notes = None, []
    files = sweep.checkpoints.get_files_directory(trial.number)
    staging_directory.mkdir()
    if files.is_dir() and any(files.iterdir()):
        shutil.copytree(files, staging_directory / "files", symlinks=True)
        if trial.best and trial.best["epoch"] < len(trial.history) and not trial.has_weights:
            notes.append(
                f"best/files is as the best trial left it, after {sweep.config.unit} {len(trial.history)}; "
                f"its best was {trial.best['epoch']}."
            )
        notes += exporter.describe_output_files(files)
    export_logged_files(sweep.get_logged_rows_path(trial.number), sweep.path / LOGGED_FILES, staging_directory)
    if trial.weights_ambiguity:
        notes.append(f"best/ claims no score for its weights, since {trial.weights_ambiguity}.")
    unverified_reason = None
    if checkpoint := sweep.checkpoints.find_best_weights(trial):
        results, unverified_reason = _write_model(sweep, trial, task, data, checkpoint, staging_directory)
    elif trial.has_weights:
        raise SweepError(f"The checkpoint of the best trial, {trial.number}, was deleted. Restore checkpoints/.")
    seed, thread_count = trial.get_seed(sweep.config.seed), trial.history[0]["threads"]
    metadata = (
        build_metadata(sweep, trial)
        | exporter.describe_input(trial.params, data)
        | exporter.write_extra_files(
            trial.params, staging_directory, seed=seed, repeat=trial.repeat, thread_count=thread_count
        )
    )
    metadata["scores"]["test"] = results.scores if results else None
    if unverified_reason:
        metadata["scores"]["validation"] = None
        notes.append(f"best/model.json claims no score for model.pt2, since {unverified_reason}.")
    write_json(metadata, staging_directory / "model.json")
    if sweep.best_directory.exists():
        sweep.best_directory.rename(previous_directory)
    staging_directory.rename(sweep.best_directory)
    return replace(results, notes=results.notes + notes) if results else TestResults({}, notes, {})


def _write_model(
    sweep: SweepDirectory, trial: TrialRecord, task: Task, data: Any, checkpoint: Path, staging_directory: Path
) -> tuple[TestResults | None, str | None]:
    """Return the test results, and the reason if model.pt2 is not known to reproduce the score."""
    import safetensors.torch  # the driver of a program's sweep never imports torch

    from sweeps.export.formats import write_program
    from sweeps.export.restore import restore_model

    with replace_atomically(staging_directory / "model.safetensors") as partial:
        shutil.copyfile(checkpoint, partial)
    model = unverified_reason = None
    try:
        model = restore_model(sweep, trial, task, data, safetensors.torch.load_file(checkpoint))
        write_program(model, staging_directory / "model.pt2", "pt2")
        unverified_reason = model.unverified_reason
    except Exception as error:  # a network that torch.export cannot trace still has its weights and score
        if isinstance(error, OSError) and error.errno:
            raise
        console.log_warning(f"best/ has the weights but no model.pt2: {summarize_error(error)}.")
    if results := task.create_exporter().evaluate_model(model.module, trial.params, data) if model else None:
        write_json(results.details, staging_directory / "evaluation.json", indent=None)
    return results, unverified_reason
