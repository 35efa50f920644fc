"""A task's source files: its own file, and the modules that it imports from its project."""

import ast
import functools
import hashlib
import importlib.machinery
import io
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_BUILTIN_PACKAGES = {"sweeps", *sys.stdlib_module_names}


def _iter_imported_names(path: Path, source: bytes, root: Path) -> Iterator[list[str]]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # importing the file reports it
        return
    package = list(path.relative_to(root).parent.parts)
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


@functools.lru_cache(maxsize=1024)  # a program's scripts often import the same files
def _list_imported_names(path: Path, source: bytes, root: Path) -> list[list[str]]:
    return list(_iter_imported_names(path, source, root))


def find_import_root(file: Path) -> Path:
    """Return the directory above the packages of `file`. Below the current directory, they need no `__init__.py`."""
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    if root == file.parent != Path.cwd() and root.is_relative_to(Path.cwd()):
        parts = root.relative_to(Path.cwd()).parts
        imports_package = re.search(
            rf"^\s*(from \.|(from|import) {re.escape(parts[0])}\b)".encode(), file.read_bytes(), re.MULTILINE
        )
        return Path.cwd() if imports_package and all(map(str.isidentifier, parts)) else root
    return root


def collect_source_files(task_file: Path, root: Path, imported_paths: list[Path]) -> dict[str, bytes]:
    """Return the contents of each file by its path relative to `root`. Imports inside functions are included."""
    sources: dict[str, bytes] = {}
    packages = (parent for parent in task_file.parents if parent.is_relative_to(root) and parent != root)
    pending = [task_file, *(package / "__init__.py" for package in packages), *imported_paths]
    while pending:
        path = pending.pop()
        name = path.relative_to(root).as_posix()
        if name in sources or not path.is_file():
            continue
        sources[name] = path.read_bytes()
        for parts in _list_imported_names(path, sources[name], root):
            for base, length in itertools.product({root, task_file.parent}, range(1, len(parts) + 1)):
                module = base.joinpath(*parts[:length])
                pending += [module.with_name(f"{module.name}.py"), module / "__init__.py"]
    return dict(sorted(sources.items()))


def freeze_sources(root: Path, sources: Mapping[str, bytes]) -> None:
    """Make this process import the contents in `sources`, even if the files under `root` are edited later."""
    texts = {str(root / name): text for name, text in sources.items()}
    loader = importlib.machinery.SourceFileLoader
    original_get_code = loader.get_code

    def get_code(self: Any, name: str) -> Any:
        return self.source_to_code(texts[self.path], self.path) if self.path in texts else original_get_code(self, name)

    loader.get_code = get_code  # type: ignore[method-assign,assignment]
    # A spawned worker runs the main script through runpy, which bypasses the loader.
    open_code = io.open_code
    io.open_code = lambda path: io.BytesIO(texts[path]) if path in texts else open_code(path)


def compute_source_digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the digests that the journal stores to detect edits."""
    return {name: hashlib.sha256(content).hexdigest()[:16] for name, content in files.items()}


def is_library(module_name: str) -> bool:
    """Return whether an imported module is installed or built in, as opposed to the user's own file."""
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if module_name.partition(".")[0] in _BUILTIN_PACKAGES:
        return True
    return module_name != "__main__" and (not file or "site-packages" in file or "dist-packages" in file)
