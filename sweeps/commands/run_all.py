"""`sweep all`: a sweep for each lab model, in turn."""

from pathlib import Path
from typing import Any

from sweeps import console
from sweeps.commands.loaded_task import run_user_code
from sweeps.commands.resume import resume
from sweeps.commands.run import run
from sweeps.config.builders import build_run_config
from sweeps.config.options import get_option_names
from sweeps.config.validation import validate_options
from sweeps.errors import InputError, Interrupted, SweepError
from sweeps.executors.resources import Capacity, check_resource_request, count_usable_cores, get_usable_gpus
from sweeps.reporting.summary import Summary, show
from sweeps.storage.output_directory import check_unused, create_run_directory
from sweeps.storage.sweep_directory import contains_sweep, format_path
from sweeps.tasks.loader import find_task, list_registered_tasks


def _find_data(root: Path | None, name: str) -> Path | None:
    paths = sorted([*root.glob(name), *root.glob(f"{name}.*")]) if root else []
    if root and not paths:
        raise InputError(f"--data {root} has no '{name}'. It needs a copy of each task's data under that task's name.")
    return paths[0] if paths else None


def run_all_models(**options: Any) -> tuple[Path, dict[str, Summary]]:
    """Return the parent directory and the summary of each sweep. Sweeps that already exist in `out` are resumed."""
    validated = validate_options(options, "all")
    run_config = build_run_config(validated)
    if not run_config.address:
        check_resource_request(run_config, Capacity(count_usable_cores(), len(get_usable_gpus(run_config))))
    sweeps_by_label: dict[str, tuple[str, str, Path | None]] = {}
    for name in sorted(list_registered_tasks(), key=lambda name: (name not in ("logistic", "digits"), name == "cifar")):
        task = find_task(name).task
        if task.list_model_names() and not task.requires_data_path:
            data = _find_data(validated.data, name) if task.accepts_data_argument("path") else None
            sweeps_by_label |= {f"{name}-{model}": (name, model, data) for model in task.list_model_names()}
    if validated.out and not any(contains_sweep(validated.out / label) for label in sweeps_by_label):
        check_unused(validated.out)
    for name, data in {name: data for name, _, data in sweeps_by_label.values()}.items():
        with run_user_code(f"Loading the data of {name}"):  # fail now, and not hours later
            find_task(name).task.load_data(**({"path": data} if data else {}))
    root = validated.out or create_run_directory("all")
    summaries = {}
    for label, (name, model, data) in sweeps_by_label.items():
        try:
            if contains_sweep(root / label):
                resume_options = {
                    key: options.get(key)
                    for key in get_option_names("resume")
                    if key not in ("data", "time", "retry_failed")
                }
                summaries[label] = resume(root / label, **resume_options)
            else:
                options |= {"model": model, "data": data, "out": root / label}
                summaries[label] = run(name, **options)
        except Interrupted:
            raise Interrupted(f"Interrupted. To resume, run the same command with --out {format_path(root)}") from None
        except SweepError as error:
            if not error.sweep_directory:
                raise
            console.log_warning(f"{label}: {error}")
            summaries[label] = show(error.sweep_directory)
    return root, summaries
