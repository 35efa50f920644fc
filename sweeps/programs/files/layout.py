"""Which paths belong to a project, and which of them its trials share."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

DEFAULT_SHARED_NAMES = frozenset({"data", "dataset", "datasets", "cache"})


def is_within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or below it. Both must be normalized."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def iterate_lineage(path: str) -> Iterator[str]:
    """Yield the absolute `path` and then its ancestors, without the root directory."""
    while path not in ("", "/"):
        yield path
        path = path.rpartition("/")[0]


@dataclass(frozen=True, kw_only=True)
class ProjectLayout:
    """
    Attributes:
        root: the project's directory, with symbolic links resolved.
        shared: the sweep file's `shared` list, whose paths are absolute or relative to `root`.
        command_paths: the words of the command, any of which may be the relative path of a script.
        sweep_directory: the running sweep's directory, which trials do not see in the project.
    """

    root: str
    shared: tuple[str, ...] = ()
    command_paths: tuple[str, ...] = ()
    sweep_directory: str | None = None

    @functools.cached_property
    def listed_paths(self) -> frozenset[str]:
        return frozenset(os.path.normpath(os.path.join(self.root, os.path.expanduser(path))) for path in self.shared)

    @functools.cached_property
    def script_directories(self) -> frozenset[str]:
        """The root, and each directory between it and a file that the command names."""
        paths = (os.path.normpath(os.path.join(self.root, path)) for path in self.command_paths)
        scripts = (
            path for path in paths if os.path.isfile(path) and (path.endswith(".py") or os.access(path, os.X_OK))
        )
        return frozenset({self.root, *(each for path in scripts for each in iterate_lineage(os.path.dirname(path)))})

    def is_listed(self, path: str) -> bool:
        """Whether `path` is in the `shared` list or below one of its directories."""
        return bool(self.shared) and not self.listed_paths.isdisjoint(iterate_lineage(path))

    def find_shared_root(self, path: str) -> str | None:
        """Return the outermost shared path that contains the file `path`, if there is one."""
        for candidate in reversed(list(iterate_lineage(path))):
            has_shared_name = candidate != path and os.path.basename(candidate) in DEFAULT_SHARED_NAMES
            if candidate in self.listed_paths or (has_shared_name and not is_within(self.root, candidate)):
                return candidate
        return None
