"""Finds the task that a command names: a sweep file's program, or a Python task."""

import os
from collections.abc import Callable
from typing import Any

from sweeps.config.options import expand_path
from sweeps.config.sweep_file import is_sweep_file, read_sweep_file
from sweeps.tasks import loader
from sweeps.tasks.loader import FoundTask
from sweeps.tasks.task import Task

TaskLike = str | os.PathLike[str] | Task | Callable[[Any], Any]


def find_task(target: TaskLike) -> FoundTask:
    """Return the task for a registered name, a Python file, a sweep file, a `Task` or an Optuna objective."""
    if callable(target) or not is_sweep_file(target):
        return loader.find_task(target)
    from sweeps.programs.task import create_program

    path = expand_path(target)
    task, root = create_program(read_sweep_file(path))
    return FoundTask(
        task=task,
        name=task.name,
        file=path,
        is_importable=False,
        sources=task.sources,
        root=root,
        working_directory=root,
    )
