"""Imports the project's modules from the trial's copy, even where an editable installation points to the original."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _RelocatingFinder:
    def __init__(self, project_directory: str, workspace_root: str) -> None:
        self._prefix, self._workspace_root = project_directory + "/", workspace_root

    def relocate_path(self, path: str) -> str:
        """Return the trial's copy of `path`. What it only links to, such as an environment, stays where it is."""
        if not os.path.isabs(path) or not ((resolved := os.path.realpath(path)) + "/").startswith(self._prefix):
            return path
        copy = self._workspace_root + resolved
        return copy if os.path.exists(copy) and os.path.realpath(copy) == copy else path

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if path is not None:  # A submodule follows its package.
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.has_location and spec.origin and (origin := self.relocate_path(spec.origin)) != spec.origin:
            return importlib.util.spec_from_file_location(name, origin)
        return spec


def relocate_imports(project_directory: str, workspace_root: str) -> None:
    """Install the redirection of `sys.path` and of other finders, such as the one of setuptools."""
    finder = _RelocatingFinder(project_directory, workspace_root)
    sys.path[:] = map(finder.relocate_path, sys.path)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), finder)
