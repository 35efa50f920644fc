"""Finds the libraries that a script imports at its top level, and imports them once for all trials."""

import ast
import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

_ENVIRONMENT_CHANGE = re.compile(r"environ\[.*\] =|environ\.(setdefault|update)|putenv|load_dotenv")


@dataclass
class ScriptImports:
    """
    Attributes:
        libraries: the modules, each with the names that are imported from it.
        environment: the constant environment variables that the script sets.
        can_preload: False if the script computes an environment variable before it imports torch or NumPy.
    """

    libraries: list[tuple[str, list[str]]] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    can_preload: bool = True

    def has_library(self, name: str) -> bool:
        """Importing torch also imports NumPy."""
        return any(module.partition(".")[0] in (name, "torch") for module, _ in self.libraries)

    def import_libraries(self) -> None:
        original_environment = dict(os.environ)
        os.environ |= self.environment
        for module, names in self.libraries:
            with contextlib.suppress(Exception):  # The script's own import will report the error.
                spec = importlib.util.find_spec(module.partition(".")[0])
                # The user's own package may read the arguments while it is imported.
                if spec and re.search("(site|dist)-packages", str(spec.origin or spec.submodule_search_locations)):
                    importlib.__import__(module, fromlist=names)
                    for name in names:
                        getattr(sys.modules[module], name, None)  # triggers a lazy import
        os.environ.clear()
        os.environ |= original_environment


def find_script_imports(script: str, sources: Mapping[str, bytes], search_directory: str) -> ScriptImports:
    """Follow the top-level imports of `script` through the project's own modules.

    Args:
        script: a key of `sources`.
        sources: the project's files, by relative path.
        search_directory: the relative path of the first entry of `sys.path`.
    """
    imports, visited_files, has_computed_variable = ScriptImports(), set(), False

    def visit_file(name: str) -> None:
        visited_files.add(name)
        try:
            statements = ast.parse(sources[name]).body
        except (SyntaxError, ValueError):  # Running the script will report the error.
            return
        for statement in statements:
            visit_statement(statement, PurePosixPath(name).parent)

    def visit_statement(statement: ast.stmt, package: PurePosixPath) -> None:
        nonlocal has_computed_variable
        match statement:
            case ast.Import(names=names):
                for alias in names:
                    visit_import(PurePosixPath(search_directory), alias.name, [])
            case ast.ImportFrom(module=module, names=names, level=level):
                base = [PurePosixPath(search_directory), package, *package.parents][min(level, len(package.parts) + 1)]
                visit_import(base, module or "", [alias.name for alias in names], is_relative=level > 0)
            case ast.Try(body=body):
                for inner_statement in body:
                    visit_statement(inner_statement, package)
            case ast.Assign([ast.Subscript(target, ast.Constant(str(key)))], ast.Constant(str(value))) if ast.unparse(
                target
            ).endswith("environ"):
                imports.environment[key] = value
            case ast.FunctionDef() | ast.ClassDef():
                pass
            case _:
                has_computed_variable |= bool(_ENVIRONMENT_CHANGE.search(ast.unparse(statement)))

    def visit_import(base: PurePosixPath, module: str, names: list[str], is_relative: bool = False) -> None:
        parts = module.split(".") if module else []
        stems = [base.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
        stems += [base.joinpath(*parts, name) for name in names]
        own_files = [name for stem in stems for name in (f"{stem}/__init__.py", f"{stem}.py") if name in sources]
        for name in own_files:
            if name not in visited_files:
                visit_file(name)
        if own_files or is_relative:
            return
        if not has_computed_variable:
            imports.libraries.append((module, names))
        elif parts[0] in ("torch", "numpy") and not imports.has_library(parts[0]):
            imports.can_preload = False

    visit_file(script)
    return imports
