"""The contents from which a trial's working directory is created: copies of small files, and links to the rest."""

import contextlib
import itertools
import os
import stat
from typing import NamedTuple

from sweeps.errors import TrialUsageError
from sweeps.programs.files.layout import DEFAULT_SHARED_NAMES, ProjectLayout, is_within, iterate_lineage
from sweeps.programs.files.scanner import MAX_DIRECTORY_ENTRIES, MAX_LISTED_ENTRIES, Scanner, is_code

MAX_COPIED_FILE_BYTES = 1_000_000
MAX_COPIED_BYTES = 20_000_000  # of all files other than code
OPAQUE_NAMES = frozenset({".git", "node_modules", "wandb", "__pycache__"})


class FileCopy(NamedTuple):
    content: bytes
    mode: int
    mtime_ns: int


# By absolute path, each directory before its entries. None is a directory, and a string is the target of a link:
# relative for a link within the project, and otherwise absolute.
Snapshot = dict[str, FileCopy | str | None]


def read_small_file(path: str, max_bytes: int = MAX_COPIED_FILE_BYTES) -> FileCopy | None:
    """Return None unless `path` is a readable regular file of at most `max_bytes`."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:
            with open(path, "rb", buffering=0) as file:
                return FileCopy(file.read(), stat.S_IMODE(status.st_mode), status.st_mtime_ns)
    return None


def resolve_link(path: str) -> str:
    """Equals `os.path.realpath` if the parent directory is resolved, and is quicker."""
    return os.path.realpath(path) if os.path.islink(path) else path


def capture_project(layout: ProjectLayout) -> Snapshot:
    """Capture the project, and links to the other entries of its ancestors, so that `../data` resolves."""
    snapshot: Snapshot = {}
    for directory in reversed(list(iterate_lineage(layout.root))):
        parent, names = os.path.dirname(directory), set(DEFAULT_SHARED_NAMES)
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            names.update(entry.name for entry in itertools.islice(entries, MAX_DIRECTORY_ENTRIES))
        paths = (os.path.join(parent, name) for name in names)
        snapshot |= {path: resolve_link(path) for path in paths if os.path.lexists(path)} | {directory: None}
    contents = capture_tree(layout.root, layout)
    if contents[layout.root] is not None:
        raise TrialUsageError(
            f"Cannot copy {layout.root} for each trial: it is unreadable or has over {MAX_LISTED_ENTRIES} entries. "
            "Move the data set into a subdirectory."
        )
    return snapshot | contents


def capture_tree(path: str, layout: ProjectLayout) -> Snapshot:
    """Capture the file or directory `path`. Outside the project it becomes a link."""
    scanner = Scanner(
        is_opaque=lambda entry: entry.name in OPAQUE_NAMES, required_directories=layout.script_directories
    )
    is_scanned = is_within(path, layout.root) and not os.path.islink(path)
    if not (tree := scanner.scan_directory(path) if is_scanned else None):
        return {path: os.path.realpath(path)}
    snapshot: Snapshot = dict.fromkeys(tree.directories)
    available_bytes = MAX_COPIED_BYTES
    for entry in sorted(tree.leaves, key=lambda entry: entry.path.count("/")):
        if entry.name == "__pycache__" or entry.path == layout.sweep_directory:
            continue
        if entry.is_symlink():
            target = os.path.realpath(entry.path)
            is_internal = is_within(target, layout.root)
            snapshot[entry.path] = os.path.relpath(target, os.path.dirname(entry.path)) if is_internal else target
        elif is_code(entry):
            snapshot[entry.path] = read_small_file(entry.path) or entry.path
        elif layout.is_listed(entry.path):
            snapshot[entry.path] = entry.path
        else:
            copy = read_small_file(entry.path, min(MAX_COPIED_FILE_BYTES, available_bytes))
            available_bytes -= len(copy.content) if copy else 0
            snapshot[entry.path] = copy or entry.path
    return snapshot


def refresh_tree(snapshot: Snapshot, path: str, layout: ProjectLayout) -> Snapshot:
    """Return `snapshot` with the present contents of `path`. Below a link they are visible already."""
    ancestors = list(iterate_lineage(os.path.dirname(path)))
    if any(snapshot.get(ancestor) is not None for ancestor in ancestors):
        return snapshot
    snapshot = {name: content for name, content in snapshot.items() if not is_within(name, path)}
    if not os.path.lexists(path):
        return snapshot
    return snapshot | dict.fromkeys(reversed(ancestors)) | capture_tree(path, layout)
