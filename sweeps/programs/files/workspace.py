"""A trial's private directory tree, in which the project's absolute path is repeated below a root directory."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from typing import NamedTuple

from sweeps.programs.files.layout import is_within, iterate_lineage
from sweeps.programs.files.scanner import MAX_DIRECTORY_ENTRIES, list_directory
from sweeps.programs.files.snapshot import FileCopy, Snapshot, read_small_file, resolve_link

MAX_EXPANDED_ENTRIES = 50_000  # links that one trial may create in order to write inside linked directories
PARENT_DIRECTORY_NAME = "_parent"  # replaces `..` in the paths of collected files


class FileVersion(NamedTuple):
    size: int
    mtime_ns: int


def read_version(path: str) -> FileVersion | None:
    """Return None for a symbolic link."""
    status = os.lstat(path)
    return None if stat.S_ISLNK(status.st_mode) else FileVersion(status.st_size, status.st_mtime_ns)


class Workspace:
    """The parameter `path` is always an original path. The trial's own is `self.root + path`, its private path.

    Attributes:
        versions: each file and link as it was created, by original path.
        link_paths: the original path of each link that leads out of the workspace, by its target.
    """

    def __init__(self, root: str, project_directory: str) -> None:
        self.root, self.project_directory = root, project_directory
        self.working_directory = root + project_directory
        self.versions: dict[str, FileVersion | None] = {}
        self.link_paths: dict[str, str] = {}
        self._link_targets: set[str] = set()
        self._available_entries = MAX_EXPANDED_ENTRIES

    def create_tree(self, snapshot: Snapshot) -> None:
        self.remove_tree()  # A killed process may have left it.
        os.makedirs(self.root, mode=0o700)
        self._write_entries(snapshot)
        # Git rejects a HEAD that is a link, and rewrites its index even in `git diff`.
        for directory in iterate_lineage(self.project_directory):
            if self.is_link(git_directory := f"{self.root}{directory}/.git"):
                self.replace_link(git_directory)
                break

    def remove_tree(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _write_entries(self, snapshot: Snapshot) -> None:
        for path, content in snapshot.items():
            private_path = self.root + path
            if content is None:
                os.makedirs(private_path, exist_ok=True)
            elif isinstance(content, FileCopy):
                with open(private_path, "xb") as file:
                    file.write(content.content)
                    os.fchmod(file.fileno(), content.mode)
                os.utime(private_path, ns=(content.mtime_ns, content.mtime_ns))
                self.versions[path] = FileVersion(len(content.content), content.mtime_ns)
            else:
                os.symlink(content, private_path)
                self.versions[path] = None
                if os.path.isabs(content):
                    self._link_targets.add(content)
                    self.link_paths[content] = path

    def add_link(self, path: str) -> None:
        """Make the private path a link to `path`, in place of any file."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.root + path)
        self._write_entries({path: path})

    def map_copied_path(self, path: str) -> str:
        """Return the private path for an absolute path of a file that was copied, and otherwise `path`."""
        is_copied = os.path.isabs(path) and self.versions.get(os.path.realpath(path))
        return self.root + os.path.realpath(path) if is_copied else path

    def get_original_path(self, private_path: str) -> str | None:
        """Return None for a path outside the workspace."""
        return private_path.removeprefix(self.root) if private_path.startswith(self.root + "/") else None

    def is_link(self, private_path: str) -> bool:
        """Whether `private_path` is one of our links out of the workspace, even if the program has renamed it."""
        return os.path.islink(private_path) and os.readlink(private_path) in self._link_targets

    def find_link(self, private_path: str, *, includes_last: bool) -> str | None:
        """Return the first of our links that the unresolved `private_path` passes through."""
        current, names = "/", [name for name in private_path.split("/") if name]
        for name in names if includes_last else names[:-1]:
            current = os.path.join(current, name)
            if self.get_original_path(current) and self.is_link(current):
                return current
            current = os.path.realpath(current)
        return None

    def replace_link(self, link: str, *, copies_content: bool = True) -> bool:
        """Replace a link by a copy of its file, or by a directory with one more level of copies and links.

        Args:
            link: the link's private path.
            copies_content: False if the file is about to be truncated, or if a directory's files stay links.

        Returns:
            False if the directory has too many entries.
        """
        target, path = os.readlink(link), link.removeprefix(self.root)
        if os.path.isdir(target):
            if (entries := list_directory(target, self._available_entries)) is None:
                return False
            self._available_entries -= len(entries)
            copies_files = copies_content and len(entries) <= MAX_DIRECTORY_ENTRIES
            contents: Snapshot = {path: None}
            for entry in entries:
                copy = read_small_file(entry.path) if copies_files else None
                contents[f"{path}/{entry.name}"] = copy or resolve_link(entry.path)
            self.versions.pop(path, None)
            os.unlink(link)
            self._write_entries(contents)
        elif os.path.isfile(target):
            self.copy_file(target, link, copies_content=copies_content)
        else:
            os.unlink(link)
        return True

    def copy_file(self, source: str, private_path: str, *, copies_content: bool = True) -> None:
        """Atomically replace `private_path` by a new inode with the metadata and content of `source`."""
        temporary_path = f"{self.root}/.copy"
        shutil.copyfile(source if copies_content else os.devnull, temporary_path)
        shutil.copystat(source, temporary_path)
        self.versions[private_path.removeprefix(self.root)] = read_version(os.path.realpath(source))
        os.replace(temporary_path, private_path)

    def make_private(self, path: str, *, is_recursive: bool) -> None:
        """Replace the links that lead to `path`, and with `is_recursive` also the links to directories below it."""
        links = []
        while (link := self.find_link(self.root + path, includes_last=True)) and link not in links:
            links.append(link)
            self.link_paths.pop(os.readlink(link), None)
            self.replace_link(link)
        for directory, subdirectories, _ in os.walk(self.root + path) if is_recursive else ():
            for link in filter(self.is_link, (f"{directory}/{name}" for name in subdirectories)):
                self.link_paths.pop(os.readlink(link), None)
                self.replace_link(link, copies_content=False)

    def is_changed(self, path: str) -> bool:
        """Whether the program has created, modified or removed the file `path`."""
        try:
            return path not in self.versions or read_version(self.root + path) != self.versions[path]
        except OSError:
            return True

    def iterate_changed_files(self) -> Iterator[str]:
        """Yield the original path of each file and link that the program has created or modified."""
        pending = [self.root]
        while pending:
            with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        if self.is_changed(path := entry.path.removeprefix(self.root)):
                            yield path
                    elif entry.name not in ("__pycache__", ".git"):
                        pending.append(entry.path)

    def collect_outputs(self, output_directory: str) -> list[str]:
        """Move the changed files to `output_directory`, and return their paths. Links to other files are dropped."""

        def get_destination(path: str) -> str:
            names = os.path.relpath(path, self.project_directory).split("/")
            return os.path.join(output_directory, *(PARENT_DIRECTORY_NAME if x == ".." else x for x in names))

        paths = list(self.iterate_changed_files())
        targets = {path: os.path.realpath(self.root + path) for path in paths if os.path.islink(self.root + path)}
        for path in paths:
            destination = get_destination(path)
            is_kept = is_within(targets[path], self.root) if path in targets else os.path.isfile(self.root + path)
            if is_kept and not os.path.lexists(destination):
                os.makedirs(os.path.dirname(destination), exist_ok=True)
                if path in targets:
                    target = get_destination(targets[path].removeprefix(self.root))
                    os.symlink(os.path.relpath(target, os.path.dirname(destination)), destination)
                elif os.stat(self.root + path).st_nlink > 1:
                    shutil.copy2(self.root + path, destination)
                else:
                    shutil.move(self.root + path, destination)
        return paths
