"""The output of `sweep tasks`."""

from collections.abc import Sequence

from sweeps.commands.task_lookup import find_task
from sweeps.reporting import terminal
from sweeps.system.gpus import list_visible_gpus
from sweeps.tasks.loader import list_registered_tasks
from sweeps.tasks.task import UNKNOWN_LENGTH, Profile, resolve_by_device


def print_tasks(names: Sequence[str]) -> None:
    """Print each task (by default, every registered one) with the space that this machine would search."""
    profile: Profile = "gpu" if list_visible_gpus() else "cpu"
    for name in names or list_registered_tasks():
        task = find_task(name).task
        terminal.print_line(f"{name}: {task.description}" if task.description else name, "bold green")
        epochs = resolve_by_device(profile, task.epochs)
        length = "" if task.unit == "report" or epochs == UNKNOWN_LENGTH else f" in up to {epochs} epochs"
        terminal.print_line(f"{task.objective.goal} {task.objective.metric}{length}")
        for heading, space in task.list_spaces(profile):
            if space:
                terminal.print_space(heading, space)
            else:
                terminal.print_line(heading)
        terminal.print_line()
