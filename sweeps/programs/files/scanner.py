"""Lists a project's files without walking its data sets."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from sweeps.storage.sweep_directory import JOURNAL_NAME

CODE_SUFFIXES = (".py", ".sh", ".bash")
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# A directory is a data set if it has more entries than this, not counting source files. A tree without source files
# is one if its directories add up to that; a data set inside it counts as a quarter.
MAX_DIRECTORY_ENTRIES = 1000
MAX_DATA_ENTRIES = 2000  # of all trees without source files
MAX_LISTED_ENTRIES = 200_000  # bounds the time of one scan


def is_code(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(CODE_SUFFIXES)


def list_directory(
    path: str, max_entries: int, is_source: Callable[[os.DirEntry[str]], bool] = is_code
) -> list[os.DirEntry[str]] | None:
    """Return the entries of `path`, or None if it is unreadable or has over `max_entries` besides source files."""
    entries = []
    try:
        with os.scandir(path) as iterator:
            for entry in iterator:
                entries.append(entry)
                max_entries -= not is_source(entry)
                if max_entries < 0:
                    return None
    except OSError:
        return None
    return sorted(entries, key=lambda entry: entry.name)


@dataclass
class Tree:
    directories: list[str] = field(default_factory=list)  # those that were listed, each before its subdirectories
    leaves: list[os.DirEntry[str]] = field(default_factory=list)  # files, links, and directories that were not listed
    has_source: bool = False
    entry_count: int = 0


@dataclass(kw_only=True)
class Scanner:
    """One scan.

    Attributes:
        is_source: whether a file is source. A directory with source files is listed, unless it is a data set.
        is_opaque: whether a directory is a leaf regardless of its contents.
        required_directories: paths that are listed regardless of their contents.
    """

    is_source: Callable[[os.DirEntry[str]], bool] = is_code
    is_opaque: Callable[[os.DirEntry[str]], bool] = lambda entry: False
    required_directories: Collection[str] = ()
    _listed_entry_count: int = 0
    _data_entry_count: int = 0

    def scan_directory(self, path: str) -> Tree | None:
        """Return None for a data set, a Python environment or a sweep directory."""
        is_required = path in self.required_directories
        if self._listed_entry_count > MAX_LISTED_ENTRIES and not is_required:
            return None
        entries = list_directory(path, MAX_LISTED_ENTRIES if is_required else MAX_DIRECTORY_ENTRIES, self.is_source)
        self._listed_entry_count += MAX_DIRECTORY_ENTRIES if entries is None else len(entries)
        if entries is None or (
            not is_required and any(e.name in (*ENVIRONMENT_MARKERS, JOURNAL_NAME) for e in entries)
        ):
            return None
        tree = Tree([path], [], is_required or any(map(self.is_source, entries)), len(entries))
        subtrees = []
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False) or self.is_opaque(entry):
                tree.leaves.append(entry)
                continue
            subtrees.append((entry, subtree := self.scan_directory(entry.path)))
            tree.has_source |= bool(subtree and subtree.has_source)
            tree.entry_count += subtree.entry_count if subtree else MAX_DIRECTORY_ENTRIES // 4
            if not tree.has_source and tree.entry_count > MAX_DIRECTORY_ENTRIES:
                return None
        for entry, subtree in subtrees:
            if subtree and (subtree.has_source or not tree.has_source or self._reserve_data_entries(subtree)):
                tree.directories += subtree.directories
                tree.leaves += subtree.leaves
            else:
                tree.leaves.append(entry)
        return tree

    def _reserve_data_entries(self, tree: Tree) -> bool:
        total_count = self._data_entry_count + len(tree.leaves) + len(tree.directories)
        if total_count <= MAX_DATA_ENTRIES:
            self._data_entry_count = total_count
        return total_count <= MAX_DATA_ENTRIES
