"""Acts on a module when it is imported, without importing it sooner than the program does."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


class _WrappingFinder:
    """Runs the code of the selected modules inside the context that `create_context` returns for the module."""

    def __init__(
        self,
        matches_name: Callable[[str], bool],
        create_context: Callable[[Any], AbstractContextManager[object]],
        required_path_part: str = "",
    ) -> None:
        self._matches_name, self._create_context, self._path_part = matches_name, create_context, required_path_part
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> Any:
        if self._is_searching or not self._matches_name(name):
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader and self._path_part in (spec.origin or ""):
            execute_module = spec.loader.exec_module

            def execute_in_context(module: Any) -> None:
                spec.loader.exec_module = execute_module
                with self._create_context(module):
                    execute_module(module)

            spec.loader.exec_module = execute_in_context
        return spec

    def uninstall(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)


def call_when_imported(name: str, action: Callable[[Any], object]) -> Callable[[], None]:
    """Call `action` with the module `name` after its import, or now if it has been imported.

    Returns:
        A function that cancels the call.
    """

    @contextlib.contextmanager
    def call_afterwards(module: Any) -> Any:
        yield
        action(module)

    finder = _WrappingFinder(name.__eq__, call_afterwards)
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)
    return finder.uninstall


def wrap_library_imports(create_context: Callable[[], AbstractContextManager[object]]) -> None:
    """Run each outermost import of an installed package's module inside a context."""
    active_imports = []

    @contextlib.contextmanager
    def track_import(module: Any) -> Any:
        active_imports.append(module)
        try:
            with create_context():
                yield
        finally:
            active_imports.remove(module)

    sys.meta_path.insert(0, _WrappingFinder(lambda name: not active_imports, track_import, "-packages/"))
