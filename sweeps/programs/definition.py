"""The part of a program's task that its runner reads."""

import ast
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeps.programs.command import (
    build_nested_config,
    expand_command,
)
from sweeps.programs.preloading import ScriptImports
from sweeps.programs.script_analysis import parse_sources
from sweeps.programs.shipping import find_program_files
from sweeps.space.space import Params
from sweeps.tasks.task import Task


@dataclass(frozen=True, kw_only=True, eq=False)
class ProgramDefinition(Task):
    """A command and its project.

    Attributes:
        command: the sweep file's, with macros. Likewise `program`, `pattern` and `shared`.
        command_paths: the command's words, as normalized paths.
        groups: the keys of each nested parameter.
        sources: the project's source files, by relative path.
        imports: None unless the command is a Python script that can be forked.
    """

    command: list[str]
    program: str | None
    pattern: str | None
    shared: tuple[str, ...]
    command_paths: tuple[str, ...]
    groups: dict[str, list[str]]
    sources: dict[str, bytes]
    may_fill_shared_paths: bool
    imports: ScriptImports | None = None
    start_time: float = field(default_factory=time.time)

    def build_arguments(self, params: Params, **macros: Any) -> list[str]:
        """Expand the command. `macros` are keyword arguments of `expand_command`."""
        macros = {"program": self.program, "interpreter": sys.executable, "environment": os.environ} | macros
        return expand_command(self.command, params, build_nested_config(params, self.groups), **macros)

    def parse_scripts(self, root: Path | None) -> list[ast.Module]:
        """Parse the Python files that the command runs, and those that they import from the project `root`."""
        names = find_program_files(root or Path.cwd(), self.sources, self.command_paths) & self.sources.keys()
        names_in_order = sorted(names, key=lambda name: (name in self.command_paths, name))  # imports run first
        return parse_sources(self.sources[name] for name in names_in_order if name.endswith(".py"))
