"""Starts a program: a plain Python script by forking this process, with its libraries loaded, and any other by exec."""

import importlib.machinery
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from sweeps.errors import TrialUsageError
from sweeps.programs.site import labsweep_hooks
from sweeps.system.processes import run_exit_handlers
from sweeps.tasks.main_module import replace_main_module

PYTHON_COMMANDS = ("python", "python3", sys.executable)


@dataclass(frozen=True)
class Script:
    target: str  # a path, or a module's name
    is_module: bool
    arguments: list[str]


@dataclass(frozen=True, kw_only=True)
class ProcessConfig:
    """
    Attributes:
        output_descriptor: becomes the standard output and error.
        prepare_child: called in the new process, before the program starts.
    """

    environment: Mapping[str, str]
    working_directory: str
    output_descriptor: int
    prepare_child: Callable[[], None]


def parse_script(arguments: list[str]) -> Script | None:
    """Return the script of `python [-u] FILE ...` or `python [-u] -m MODULE ...`, and None for any other command."""
    if arguments[0] not in PYTHON_COMMANDS:
        return None
    match arguments[2:] if arguments[1:2] == ["-u"] else arguments[1:]:
        case ["-m", module, *rest]:
            return Script(module, True, rest)
        case [file, *rest] if file.endswith(".py"):
            return Script(file, False, rest)
    return None


def write_python_wrappers(directory: Path, hooks_directory: str, interpreter: str) -> None:
    """Write `python` and `python3`, which keep the hooks for a shell script that replaces PYTHONPATH.

    `hooks_directory` and `interpreter` are shell words, and so must be quoted.
    """
    script = f'#!/bin/sh\nPYTHONPATH={hooks_directory}${{PYTHONPATH:+:$PYTHONPATH}} exec {interpreter} "$@"\n'
    for path in (directory / "python", directory / "python3"):
        path.write_bytes(os.fsencode(script))
        path.chmod(0o755)


def execute_command(arguments: list[str], config: ProcessConfig) -> subprocess.Popen[bytes]:
    if sys.getfilesystemencoding() == "ascii":  # exec would refuse an accented argument; pass it as UTF-8
        arguments = [os.fsdecode(argument.encode(errors="surrogateescape")) for argument in arguments]
    executable = sys.executable if arguments[0] in PYTHON_COMMANDS else arguments[0]
    try:
        return subprocess.Popen(
            [executable, *arguments[1:]],
            env=config.environment,
            cwd=config.working_directory,
            stdout=config.output_descriptor,
            stderr=config.output_descriptor,
            preexec_fn=config.prepare_child,
        )
    except OSError as error:
        raise TrialUsageError(
            f"Cannot run {executable}: {error.strerror}. Correct the sweep file's `command`."
        ) from None


class ForkedProcess:
    """Runs a script in a fork of this process, with the part of Popen's interface that the monitor uses."""

    def __init__(self, script: Script, config: ProcessConfig) -> None:
        self.returncode: int | None = None
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            _run_and_exit(script, config)

    def poll(self) -> int | None:
        if self.returncode is None:
            pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(wait_status) if pid else None
        return self.returncode


def _run_and_exit(script: Script, config: ProcessConfig) -> NoReturn:
    exit_status: Any = 0
    try:
        try:
            os.dup2(config.output_descriptor, 1)
            os.dup2(config.output_descriptor, 2)
            os.environ.update(config.environment)
            os.chdir(config.working_directory)
            config.prepare_child()
            _run_as_main(script)
        except SystemExit as exit_request:
            exit_status = exit_request.code or 0
            if not isinstance(exit_status, int):
                print(exit_status, file=sys.stderr)
                exit_status = 1
        except BaseException as error:
            exit_status, frames = 1, error.__traceback__
            while frames and frames.tb_next and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        run_exit_handlers()
    finally:
        os._exit(exit_status)


def _run_as_main(script: Script) -> None:
    path = Path(script.target).absolute()
    sys.path.insert(0, str(Path.cwd() if script.is_module else path.resolve().parent))
    importlib.invalidate_caches()
    sys.argv[:] = [script.target, *script.arguments]
    main_module = replace_main_module()
    labsweep_hooks.install_hooks()
    if script.is_module:
        # As `python -m` does. `run_module` would use a temporary module, which `__mp_main__` does not refer to.
        runpy._run_module_as_main(script.target)  # type: ignore[attr-defined]
    else:
        main_module.__file__ = str(path)
        main_module.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", str(path))
        loader.exec_module(main_module)
