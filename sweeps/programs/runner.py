"""Runs a program for one trial: in its own working directory, with the hooks, and under the monitor."""

import json
import multiprocessing.util
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from sweeps.errors import ProgramError
from sweeps.programs import site
from sweeps.programs.command import build_nested_config
from sweeps.programs.definition import ProgramDefinition
from sweeps.programs.files.fill_lock import FillLock
from sweeps.programs.files.isolation import IsolationConfig, TrialFiles, open_trial_files
from sweeps.programs.files.layout import ProjectLayout
from sweeps.programs.files.scanner import CODE_SUFFIXES
from sweeps.programs.files.store import RECORD_DIRECTORY_NAME
from sweeps.programs.launch import ForkedProcess, ProcessConfig, execute_command, parse_script, write_python_wrappers
from sweeps.programs.monitor import ProgramProcess, open_monitor
from sweeps.programs.site.labsweep_hooks import FILES_VARIABLE, SEED_VARIABLE
from sweeps.tasks.trial import Trial
from sweeps.trial.rendezvous import reserve_port


def run_program(program: ProgramDefinition, trial: Trial, *, can_fork: bool) -> None:
    """Run `program` in a copy of the current directory. `can_fork` means that its libraries have been imported."""
    config = _create_isolation_config(program, trial)
    fill_lock = FillLock(config.session_directory)
    if program.may_fill_shared_paths:
        fill_lock.acquire(send_heartbeat=trial.report)
    with open_trial_files(config, fill_lock) as files:

        def check_files(*, has_succeeded: bool = True) -> None:
            if error := files.check_isolation(has_succeeded=has_succeeded):
                trial.context.invalidate_trials(error.trials, str(error), is_fatal=error.is_fatal)

        try:
            _run_monitored(program, trial, files, check_files, can_fork)
        except Exception as error:
            check_files(has_succeeded=False)  # Another trial's file may have caused the failure.
            if isinstance(error, ProgramError):  # With the project's paths, the errors of different trials are equal.
                error.output = error.output.replace(files.workspace.root, "")
                error.args = (str(error).replace(files.workspace.root, ""),)
            raise
        check_files()


def _create_isolation_config(program: ProgramDefinition, trial: Trial) -> IsolationConfig:
    if not (directories := trial.context.get_common_directories()):  # `sweep debug --trial` writes to no sweep
        directory = Path(multiprocessing.util.get_temp_dir(), f"session-{program.start_time}")
        directory.mkdir(exist_ok=True)
        directories = directory, directory
    session_directory, sweep_directory = (directory.resolve() for directory in directories)
    return IsolationConfig(
        trial_number=trial.number,
        layout=ProjectLayout(
            root=str(Path.cwd()),
            shared=program.shared,
            command_paths=program.command_paths,
            sweep_directory=str(sweep_directory),
        ),
        sources=program.sources,
        session_directory=session_directory,
        record_directory=sweep_directory / RECORD_DIRECTORY_NAME,
        output_directory=trial.folder,
        start_time=program.start_time,
    )


def _run_monitored(
    program: ProgramDefinition, trial: Trial, files: TrialFiles, on_report: Callable[[], None], can_fork: bool
) -> None:
    config, workspace = build_nested_config(dict(trial.params), program.groups), files.workspace
    with (
        tempfile.TemporaryDirectory(dir=multiprocessing.util.get_temp_dir()) as temporary_directory,
        reserve_port() as port_variables,
        open_monitor(
            trial,
            objective=program.objective,
            pattern=program.pattern,
            config=config,
            project_directory=Path(workspace.project_directory),
            working_directory=Path(workspace.working_directory),
            on_report=on_report,
        ) as monitor,
    ):
        (json_path := Path(temporary_directory, "config.json")).write_text(json.dumps(config), encoding="utf-8")
        write_python_wrappers(Path(temporary_directory), shlex.quote(site.__path__[0]), shlex.quote(sys.executable))
        environment = _build_environment(trial, files, temporary_directory) | port_variables | monitor.environment
        arguments = [
            workspace.map_copied_path(argument) if argument.endswith(CODE_SUFFIXES) else argument
            for argument in program.build_arguments(
                dict(trial.params),
                json_file=str(json_path),
                trial_dir=str(trial.folder),
                seed=trial.context.seed,
                repeat=trial.repeat,
            )
        ]

        def start_program(output_descriptor: int) -> ProgramProcess:
            process_config = ProcessConfig(
                environment=environment,
                working_directory=workspace.working_directory,
                output_descriptor=output_descriptor,
                prepare_child=files.prepare_child,
            )
            script = parse_script(arguments) if can_fork else None
            process = ForkedProcess(script, process_config) if script else execute_command(arguments, process_config)
            files.start_observer(process.pid)
            return process

        monitor.run(start_program)


def _build_environment(trial: Trial, files: TrialFiles, wrapper_directory: str) -> dict[str, str]:
    defaults = {"PYTHONHASHSEED": "0"}
    if Path(".venv/pyvenv.cfg").exists():  # `uv run` would install the trial's copy into the user's environment.
        defaults["UV_NO_SYNC"] = "1"
    return {
        **defaults,
        **os.environ,
        SEED_VARIABLE: str(trial.context.seed),
        FILES_VARIABLE: json.dumps(files.hook_settings),
        "LABSWEEP_TRIAL_DIR": str(trial.folder),
        "PWD": files.workspace.working_directory,
        "PATH": os.pathsep.join([wrapper_directory, str(Path(sys.executable).parent), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(filter(None, [*site.__path__, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(trial.context.thread_count),
    }
