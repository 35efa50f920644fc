"""`sweep export`: writes the model or the parameters of a retained trial."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch

from sweeps import console
from sweeps.commands.loaded_task import configure_task_workers, reload_task, reload_task_data
from sweeps.config.options import expand_path
from sweeps.config.validation import validate_option
from sweeps.config.yaml_io import dump_yaml
from sweeps.errors import InputError, SweepError
from sweeps.export.best_trial import summarize_error
from sweeps.export.formats import load_program, require_onnx, write_program, write_weights
from sweeps.export.metadata import build_metadata, write_json
from sweeps.export.restore import RestoredModel, restore_model
from sweeps.storage.state import TrialRecord
from sweeps.storage.sweep_directory import SweepDirectory, format_command, format_path
from sweeps.system.files import write_atomically

FORMATS = ("safetensors", "pth", "pt2", "onnx", "yaml")
PARAMETERS_HEADING = "# The parameters of trial "


def _names_directory(to: str | os.PathLike[str]) -> bool:
    path = expand_path(to)
    return path.is_dir() or not path.suffix or os.fspath(to).endswith("/")


def _resolve_destination(
    sweep: SweepDirectory, trial: TrialRecord, to: str | os.PathLike[str] | None, default_name: str
) -> Path:
    if not to:
        return sweep.path / "exports" / f"trial-{trial.number}" / default_name
    return expand_path(to) / default_name if _names_directory(to) else expand_path(to)


def _get_output_path(
    sweep: SweepDirectory, trial: TrialRecord, export_format: str, to: str | os.PathLike[str] | None
) -> Path:
    path = _resolve_destination(sweep, trial, to, f"model.{export_format}")
    if not to:
        return path
    if path.suffix[1:] in (*FORMATS, "json") and path.suffix != f".{export_format}":
        raise InputError(f"--to {path.name} has the suffix of another format than {export_format}. Change one of them.")
    # Only a file with a metadata file beside it is an earlier export, which may be overwritten.
    metadata_path = path.with_suffix(".json")
    is_export = metadata_path.is_file() and b'"data_fingerprint"' in metadata_path.read_bytes()
    if existing := next((other for other in (path, metadata_path) if other.exists() and not is_export), None):
        raise InputError(
            f"{format_path(existing)} exists and is not an export of labsweep. Move it, or give another --to."
        )
    expected = build_metadata(sweep, trial)
    stored = json.loads(metadata_path.read_bytes()) if is_export else expected
    if any(stored.get(key) != expected[key] for key in ("trial", "seed", "params", "data_fingerprint")):
        raise InputError(
            f"{format_path(metadata_path)} belongs to the export of another model. Remove that, or give another --to."
        )
    return path


def _find_weights(sweep: SweepDirectory, number: int | None) -> tuple[TrialRecord, Path]:
    checkpoints, ranking = sweep.checkpoints, sweep.rank_trials()
    if number is None and not ranking:
        raise InputError(f"{format_path(sweep.path)} has no trial with a valid result to export.")
    trial = ranking[0] if number is None else sweep.get_trial(number)
    weights = checkpoints.find_best_weights(trial)
    if sweep.is_exported(trial) and (sweep.best_directory / "model.safetensors").is_file():
        weights = sweep.best_directory / "model.safetensors"
    if not trial.has_weights and trial.best:
        raise InputError(
            "This task gives no model to trial.epochs or trial.keep, so it has no weights to export. "
            "The files that the best trial saved are in best/files."
        )
    if not weights:
        kept = ", ".join(str(other.number) for other in ranking if checkpoints.find_best_weights(other))
        raise InputError(
            f"The weights of trial {trial.number} were not kept; these were: {kept or 'none'}. "
            f"`{format_command('retrain', sweep.path, '--trial', trial.number)}` trains it again; see also --keep."
        )
    return trial, weights


def _export_parameters(sweep: SweepDirectory, number: int | None, to: str | os.PathLike[str] | None) -> Path:
    """Write a space file in which every parameter has one value."""
    if number is None and not sweep.rank_trials():
        raise InputError(f"{format_path(sweep.path)} has no best trial. Name a trial with --trial N.")
    trial = sweep.rank_trials()[0] if number is None else sweep.get_trial(number)
    path = _resolve_destination(sweep, trial, to, "params.yaml")
    if path.suffix not in (".yaml", ".yml"):
        raise InputError(f"--to {path.name} has the suffix of another format than yaml. Change one of them.")
    if path.exists() and not path.read_bytes().startswith(PARAMETERS_HEADING.encode()):
        raise InputError(f"{format_path(path)} exists and is not an export of labsweep. Move it, or give another --to.")
    content = {"parameters": {name: {"value": value} for name, value in trial.params.items()}}
    write_atomically(path, f"{PARAMETERS_HEADING}{trial.number}.\n{dump_yaml(content)}".encode())
    return path


def export(
    folder: str | os.PathLike[str],
    *,
    trial: int | None = None,
    format: str | None = None,
    to: str | os.PathLike[str] | None = None,
    task: Any = None,
    data: str | os.PathLike[str] | None = None,
    require: str | Sequence[str] = (),
) -> Path:
    """Write one trial's model, with its metadata beside it as JSON, and return the model's path.

    Args:
        folder: The sweep directory.
        trial: The trial's number. The default is the best trial.
        format: One of FORMATS. The default follows the suffix of `to`, or is safetensors.
        to: A file or directory. The default is in the sweep's exports/.
        task: The task, if its file has moved.
        data: The path of the data, if it has moved.
        require: Bounds such as "size_mb<5". The best trial that meets them is exported.
    """
    suffix = Path(to).suffix[1:] if to and not _names_directory(to) else ""
    export_format = format or {"pt": "pth", "yml": "yaml"}.get(suffix, suffix if suffix in FORMATS else "safetensors")
    if export_format not in FORMATS:
        raise InputError(f"There is no format '{export_format}'. Choose from: {', '.join(FORMATS)}.")
    if export_format == "onnx":
        require_onnx()
    if require and trial is not None:
        raise InputError("--trial and --require both select the trial. Keep one.")
    sweep = SweepDirectory(folder)
    sweep.select_trials(validate_option("require", require, "--require"))
    if export_format == "yaml":
        return _export_parameters(sweep, trial, to)
    record, checkpoint = _find_weights(sweep, trial)
    path, weights = _get_output_path(sweep, record, export_format, to), safetensors.torch.load_file(checkpoint)
    program, needs_model = sweep.best_directory / "model.pt2", export_format in ("pt2", "onnx")
    model = None
    try:
        # best/ is self-contained, so the best trial can be exported without the task and its data.
        if (
            sweep.is_exported(record)
            and sweep.best_directory.is_dir()
            and (program.is_file() or not needs_model)
            and not task
        ):
            metadata = json.loads((sweep.best_directory / "model.json").read_bytes())
            model = RestoredModel(load_program(program), expected=metadata["input"]) if needs_model else None
        else:
            metadata = build_metadata(sweep, record)
            if needs_model or task or sweep.config.entry_point or sweep.config.task_file:
                loaded = reload_task_data(sweep, reload_task(sweep, task), expand_path(data) if data else None)
                metadata |= loaded.found.task.create_exporter().describe_input(record.params, loaded.data)
                with contextlib.chdir(loaded.working_directory), configure_task_workers(loaded.found):
                    model = (
                        restore_model(sweep, record, loaded.found.task, loaded.data, weights) if needs_model else None
                    )
        if model:
            write_program(model, path, export_format)
            if model.unverified_reason:
                metadata["scores"]["validation"] = None
                console.log_warning(
                    f"{path.stem}.json claims no score for {path.name}, since {model.unverified_reason}."
                )
        else:
            write_weights(weights, path, export_format)
    except (InputError, OSError):
        raise
    except Exception as error:
        remedy = "--format safetensors or pth gives its weights."
        raise SweepError(
            f"Cannot export trial {record.number} as {export_format}: {summarize_error(error)}. {remedy}"
        ) from error
    write_json(metadata, path.with_suffix(".json"))
    return path
