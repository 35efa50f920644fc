"""Resolves a name, a file path or a `Task` object to a task that other processes can load too."""

import contextlib
import functools
import importlib
import importlib.metadata
import multiprocessing
import os
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeps.config.options import expand_path
from sweeps.errors import InputError, suggest_name
from sweeps.programs.site.labsweep_hooks.workers import reset_start_method
from sweeps.system.seeding import use_fixed_seeds
from sweeps.tasks.optuna_task import DEFAULT_ATTRIBUTE, OptunaTask, StudyStarted, is_objective_function, skip_own_study
from sweeps.tasks.sources import collect_source_files, find_import_root
from sweeps.tasks.task import Task
from sweeps.tasks.task_workers import WorkerSetup

ENTRY_POINT_GROUP = "labsweep.tasks"

_import_stack: list[Path] = []  # the task files that are being imported
_user_modules: dict[str, Path] = {}  # the user's modules that the latest task file imported


@dataclass(frozen=True, kw_only=True)
class FoundTask:
    """A task and its origin. Without `entry_point` and `file`, it exists only in this process, as in a notebook."""

    task: Task
    name: str
    entry_point: str | None = None
    file: Path | None = None
    attribute: str | None = None
    is_importable: bool = True  # False for the running script, which an import would run again
    sources: dict[str, bytes] = field(default_factory=dict)
    root: Path | None = None  # the keys of `sources` are relative to it
    working_directory: Path | None = None  # None for the current directory
    worker_setup: WorkerSetup = field(default_factory=WorkerSetup)


def list_registered_tasks() -> list[str]:
    """Return the names of the tasks that installed packages register."""
    return [entry_point.name for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]


def is_builtin_task(entry_point: str | None) -> bool:
    """Return whether labsweep itself registers a task of this name."""
    return entry_point in importlib.metadata.distribution("labsweep").entry_points.select(group=ENTRY_POINT_GROUP).names


def find_task(target: str | os.PathLike[str] | Callable[[Any], Any]) -> FoundTask:
    """Resolve `target`, which is a registered name, `path/to/file.py[:attribute]`, a task or an Optuna objective."""
    if _import_stack:
        raise InputError(
            f"{_import_stack[-1].name} starts a sweep when it is imported. "
            "Put that call under `if __name__ == '__main__':`."
        )
    if isinstance(target, Task):
        return _locate_task(target, target.function, target)
    if is_objective_function(target):
        return _locate_task(OptunaTask.from_function(target), target, target)
    if not isinstance(target, str | os.PathLike):
        raise InputError(f"Expected a task, but got {target!r}. Decorate your function with @sweeps.task(...).")
    name = os.fspath(target)
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
        return FoundTask(task=entry_point.load(), name=name, entry_point=name)
    file, attribute = (name, "") if name.endswith(".py") or ".py:" not in name else name.rsplit(":", 1)
    if not file.endswith(".py"):
        is_stem = Path(f"{name}.py").is_file()
        hint = f"Did you mean '{name}.py'?" if is_stem else suggest_name(name, list_registered_tasks())
        raise InputError(f"There is no task '{name}'. {hint} Specify a task of your own as path/to/file.py[:name].")
    return load_task_file(expand_path(file).resolve(), attribute or None)


def load_task_file(
    file: Path, attribute: str | None, root: Path | None = None, source: bytes | None = None
) -> FoundTask:
    """Import `file` and return its task.

    Args:
        file: An absolute path.
        attribute: The task's name in the module. It may be None if the module has only one task.
        root: The directory above the file's packages. By default it is detected.
        source: The code to run instead of the file's current contents.
    """
    if not file.is_file():
        siblings = [path.name for path in file.parent.glob("*.py")]
        raise InputError(f"There is no file {file}. {suggest_name(file.name, siblings) if siblings else ''}".strip())
    root = root or find_import_root(file)
    module, start_method = _import_file(file, root, source, attribute)
    tasks = {name: value for name, value in vars(module).items() if isinstance(value, Task)}
    if (attribute or not tasks) and is_objective_function(function := vars(module).get(attribute or DEFAULT_ATTRIBUTE)):
        tasks = {attribute or DEFAULT_ATTRIBUTE: OptunaTask.from_function(function)}
    if not tasks:
        raise InputError(
            f"{file.name} defines no task, and no function '{attribute or DEFAULT_ATTRIBUTE}' at its top level. Use "
            f"@sweeps.task(...) or sweeps.classifier(...) in it, or name an Optuna objective: {file.name}:NAME"
        )
    first_name = next(iter(tasks))
    if attribute is None and len(set(tasks.values())) > 1:
        raise InputError(f"{file.name} has several tasks: {', '.join(tasks)}. Name one: {file.name}:{first_name}")
    attribute = attribute or first_name
    if attribute not in tasks:
        raise InputError(f"{file.name} has no task '{attribute}'. {suggest_name(attribute, tasks)}")
    sources = collect_source_files(file, root, list(_user_modules.values()))
    import_task = functools.partial(_import_file, file, root, source or file.read_bytes(), attribute, module.__name__)
    return FoundTask(
        task=tasks[attribute],
        name=file.stem if len(tasks) == 1 else f"{file.stem}-{attribute}",
        file=file,
        attribute=attribute,
        sources=sources,
        root=root,
        worker_setup=WorkerSetup(start_method=start_method, import_task=import_task, root=root, sources=sources),
    )


def _import_file(
    file: Path, root: Path, source: bytes | None, attribute: str | None, module_name: str | None = None
) -> tuple[types.ModuleType, str | None]:
    """Run `file` as `python file.py` would, but not as `__main__`. The user's modules are imported again too.

    Returns the module and the `multiprocessing` start method that it selected. This process keeps its own.
    """
    for name in _user_modules:
        sys.modules.pop(name, None)
    _user_modules.clear()
    importlib.invalidate_caches()
    sys.path[:] = dict.fromkeys([str(file.parent), str(root), *sys.path])
    is_stem_unusable = file.stem in sys.modules or file.stem in sys.stdlib_module_names or "." in file.stem
    module = types.ModuleType(module_name or ("_sweep_task" if is_stem_unusable else file.stem))
    module.__file__ = str(file)
    module.__package__ = ".".join(file.parent.relative_to(root).parts)
    previous_names = set(sys.modules)
    # Register both names, since the stem may be usable in a worker and not in the driver.
    sys.modules[module.__name__] = sys.modules["_sweep_task"] = module
    _import_stack.append(file)
    original_argv, sys.argv = sys.argv, [str(file)]
    try:
        with use_fixed_seeds(), contextlib.ExitStack() as cleanup:
            reset_start_method(cleanup)
            if any(b"optuna" in text for text in (source or b"", *collect_source_files(file, root, []).values())):
                cleanup.enter_context(skip_own_study(lambda: (attribute or DEFAULT_ATTRIBUTE) in vars(module)))
            with contextlib.suppress(StudyStarted):
                exec(compile(source or file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
            return module, multiprocessing.get_start_method(allow_none=True)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {file.name}. {format_user_error(error, root)}") from error
    finally:
        _import_stack.pop()
        sys.argv = original_argv
        for name in set(sys.modules) - previous_names:
            path = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "/")
            if _is_user_module(name, path, [root, file.parent]):
                _user_modules[name] = path


def _is_user_module(name: str, path: Path, search_directories: list[Path]) -> bool:
    """The top-level package must be directly in a search directory, which excludes a virtual environment there."""
    package_name = name.partition(".")[0]
    if path.suffix != ".py" or package_name == "sweeps":
        return False
    relative_paths = [path.relative_to(directory) for directory in search_directories if path.is_relative_to(directory)]
    return any(relative_path.parts[0].removesuffix(".py") == package_name for relative_path in relative_paths)


def format_user_error(error: BaseException, source_root: Path | None = None) -> str:
    """Format `error` on one line, after its innermost location in the user's code under `source_root`."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    user_frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "site-packages" not in frame.filename
        and not Path(frame.filename).is_relative_to(Path(__file__).parents[1])
        and (source_root is None or Path(frame.filename).is_relative_to(source_root))
    ]
    location = f"{user_frames[-1].filename}, line {user_frames[-1].lineno}: " if user_frames else ""
    return location + (str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")


def _locate_task(task: Task, function: object, definition: object) -> FoundTask:
    """Find the file of `function` that binds `definition`, so that workers and `sweep resume` can import it."""
    for module_name in dict.fromkeys([getattr(function, "__module__", None), "__main__"]):
        module = sys.modules.get(module_name or "")
        path = getattr(module, "__file__", None)
        attribute = next((name for name, value in getattr(module, "__dict__", {}).items() if value is definition), None)
        if path and attribute and path.endswith(".py"):
            file = Path(path).resolve()
            root = find_import_root(file)
            return FoundTask(
                task=task,
                name=task.name,
                file=file,
                attribute=attribute,
                is_importable=module_name != "__main__",
                sources=collect_source_files(file, root, []),
                root=root,
            )
    return FoundTask(task=task, name=task.name, is_importable=False)
