"""The task that a W&B sweep file with `program` or `command` describes."""

import itertools
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeps.config.options import Options
from sweeps.config.sweep_file import SweepFile
from sweeps.errors import InputError, suggest_name
from sweeps.programs.command import (
    DEFAULT_COMMAND,
    ENVIRONMENT_VARIABLE,
    build_nested_config,
    find_command_secrets,
)
from sweeps.programs.command_script import mark_variable, write_command_script
from sweeps.programs.definition import ProgramDefinition
from sweeps.programs.files.fill_lock import may_fill_shared_paths
from sweeps.programs.launch import PYTHON_COMMANDS, parse_script
from sweeps.programs.preloading import find_script_imports
from sweeps.programs.project import read_project_sources
from sweeps.programs.runner import run_program
from sweeps.redaction import register_secrets
from sweeps.space.objective import Objective
from sweeps.space.space import Params
from sweeps.tasks.exporter import Exporter
from sweeps.tasks.task import UNKNOWN_LENGTH, Profile
from sweeps.tasks.trial import Trial

MAX_LISTED_FILES = 6


@dataclass(frozen=True, kw_only=True, eq=False)
class Program(ProgramDefinition):
    """A task whose function runs a command."""

    function: Callable[[Trial], object] = field(init=False)
    unit = "report"
    has_imported_libraries = False  # in this process

    def __post_init__(self) -> None:
        object.__setattr__(self, "function", self.run_trial)

    def accepts_new_parameters(self) -> bool:
        return True

    def warm_up(self) -> None:
        if self.imports:
            self.imports.import_libraries()
            Program.has_imported_libraries = True

    def run_trial(self, trial: Trial) -> None:
        register_secrets(find_command_secrets(self.command, os.environ))
        run_program(self, trial, can_fork=self.has_imported_libraries)

    def prepare_options(self, options: Options, profile: Profile) -> Options:
        if (options.ranks or 1) > 1:
            raise InputError(
                "--ranks is for Python tasks. Put torchrun in the sweep file's `command`, and use --gpus-per-trial."
            )
        if options.init or options.pretrained:
            raise InputError("--init and --pretrained need the built-in loop. Give your program an option of its own.")
        return options

    def create_exporter(self) -> Exporter:
        return ProgramExporter(self)


class ProgramExporter(Exporter):
    def __init__(self, program: Program) -> None:
        self._program = program

    def write_extra_files(
        self, params: Params, output_directory: Path, *, seed: int, repeat: int, thread_count: int
    ) -> dict[str, Any]:
        variable_names = [name for word in self._program.command for name in ENVIRONMENT_VARIABLE.findall(word)]
        arguments = self._program.build_arguments(
            params,
            interpreter="python",
            environment={name: mark_variable(name) for name in variable_names},
            json_file=f"{mark_variable('here')}/config.json",
            trial_dir=mark_variable("{TRIAL_DIR:-.}"),
            seed=seed,
            repeat=repeat,
        )
        config = build_nested_config(params, self._program.groups)
        command_line = write_command_script(output_directory, arguments, config, seed=seed, thread_count=thread_count)
        return {"command": command_line}

    def describe_output_files(self, trial_directory: Path) -> list[str]:
        relative_paths = (path.relative_to(trial_directory) for path in trial_directory.rglob("*"))
        project_files = filter(Path.is_file, relative_paths)  # The current directory is the project's.
        if not (names := list(map(str, itertools.islice(project_files, MAX_LISTED_FILES)))):
            return []
        return [
            f"best/files has new versions of files that are also in the project, such as {', '.join(sorted(names))}. "
            "Each trial starts with the project's, so remove any checkpoint that the program should not resume from."
        ]


def create_program(sweep_file: SweepFile) -> tuple[Program, Path]:
    """Return the task and its project directory: the current one, as for W&B's agent, or else the file's own."""
    assert sweep_file.path
    file_name = sweep_file.path.name
    if not sweep_file.program and not sweep_file.command:
        raise InputError(f"{file_name} names no `program` or `command`. Add one, or pass it to a task with --space.")
    metric = sweep_file.metric or ("metric" if sweep_file.metric_pattern else "")
    if not metric and (sweep_file.method == "bayes" or sweep_file.goal or "eta" in sweep_file.options):
        raise InputError(
            f"{file_name} has no metric. Add `metric:` with the `name` that the program logs, and a `goal`. "
            "Only `method: grid` and `method: random` run without one, and without `early_terminate`."
        )
    if not sweep_file.parameters:
        raise InputError(f"{file_name} has no `parameters` to search. Add some.")
    command = sweep_file.command or list(DEFAULT_COMMAND)
    register_secrets(find_command_secrets(command, os.environ))
    command_paths = tuple(str(Path(word)) for word in [sweep_file.program, *command] if word and "\0" not in word)
    candidates = (Path.cwd(), sweep_file.path.parent)
    root = next((each for each in candidates if any(_contains_file(each, path) for path in command_paths)), Path.cwd())
    sources = read_project_sources(root, command_paths)
    task = Program(
        name=Path(sweep_file.program).stem if sweep_file.program else sweep_file.path.stem,
        declared_space=sweep_file.parameters,
        objective=Objective(metric, sweep_file.goal or "minimize"),
        epochs=UNKNOWN_LENGTH,
        constraints=sweep_file.constraints,
        command=command,
        program=sweep_file.program,
        pattern=sweep_file.metric_pattern,
        shared=sweep_file.shared,
        command_paths=command_paths,
        groups=sweep_file.key_paths,
        sources=sources,
        may_fill_shared_paths=bool(sweep_file.shared) or may_fill_shared_paths(sources),
    )
    task.build_space("cpu")  # checks the conditions
    arguments = task.build_arguments({}, json_file="", trial_dir="", seed=0)
    _check_executable(arguments, root, file_name)
    if script := parse_script(arguments):
        entry_path = f"{script.target.replace('.', '/')}.py" if script.is_module else str(Path(script.target))
        if not script.is_module and not (root / entry_path).is_file():
            python_files = [name for name in sources if name.endswith(".py")]
            hint = suggest_name(entry_path, python_files) if python_files else ""
            raise InputError(f"{file_name}: there is no {entry_path} in {root}. {hint}".strip())
        if entry_path in sources:
            imports = find_script_imports(
                entry_path, sources, "." if script.is_module else str(Path(entry_path).parent)
            )
            task = replace(task, imports=imports if imports.can_preload else None)
    return task, root


def _check_executable(arguments: list[str], root: Path, file_name: str) -> None:
    if not arguments:
        raise InputError(f"{file_name}: the command is empty. Name what to run.")
    executable, search_path = arguments[0], os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (
        executable in PYTHON_COMMANDS
        or shutil.which(executable, path=search_path)
        or os.access(root / executable, os.X_OK)
    ):
        raise InputError(f"{file_name}: cannot run {executable}. Install it, make it executable, or correct `command`.")


def _contains_file(directory: Path, name: str) -> bool:
    return os.path.isfile(directory / name) and not Path(name).is_absolute()  # noqa: PTH113 (tolerates a long name)
