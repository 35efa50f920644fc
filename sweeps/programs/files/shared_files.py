"""Files in shared directories: published to the project once they are complete, and withdrawn if they are outputs.

A trial creates them privately like any other file. Those that exist at its first report are inputs, such as a
download, unless a trial changes them afterwards.
"""

import collections
import contextlib
import filecmp
import heapq
import itertools
import os
import shutil
import time
from typing import Any

from sweeps.programs.files.layout import ProjectLayout, is_within, iterate_lineage
from sweeps.programs.files.store import Store
from sweeps.programs.files.workspace import Workspace, read_version
from sweeps.system.files import link_or_copy

MAX_WATCHED_FILES = 1000  # of one publication, the shallowest first. Each is checked at every report.


class SharedFiles:
    """One attempt's view. Create it, and call its methods, while holding `store.lock`.

    It keeps three records. `published` has each file's publisher, time and version; `withdrawn` has the same for
    those that proved to be outputs; and `checked` has the time of each trial's last report since then.
    """

    def __init__(self, trial_number: int, layout: ProjectLayout, workspace: Workspace, store: Store) -> None:
        self._trial_number, self._layout, self._workspace, self._store = trial_number, layout, workspace, store
        self._known_withdrawals = set(store.read_record("withdrawn"))
        self._own_paths: set[str] = set()

    def is_own_publication(self, path: str) -> bool:
        """Whether this attempt has published `path`, whose private file may then be a hard link to the project's."""
        return path in self._own_paths

    def publish_new_files(self) -> None:
        """Nothing is published after a withdrawal: the program evidently keeps outputs in shared directories."""
        if self._store.read_record("withdrawn") or not (top_paths := self._find_new_files()):
            return
        versions = {path: read_version(self._workspace.root + path) for path in top_paths}
        watched_paths = heapq.nsmallest(MAX_WATCHED_FILES, top_paths, key=lambda path: path.count("/"))
        origin = {"trial": self._trial_number, "time_ns": time.time_ns()}
        # Recorded first, so that a killed trial leaves no file that would pass for the user's.
        self._store.update_record(
            "published", {x: origin | {"version": versions[x], "top_path": top_paths[x]} for x in watched_paths}
        )
        groups = collections.defaultdict(list)
        for path, top_path in top_paths.items():
            groups[top_path].append(path)
        for top_path, paths in groups.items():
            with contextlib.suppress(OSError):  # In a read-only project, each trial keeps its own.
                self._publish_tree(top_path, paths)
                self._workspace.versions |= {path: versions[path] for path in paths}
                self._own_paths.update(paths)
        self._store.refresh_snapshot(paths[0] for paths in groups.values())

    def _find_new_files(self) -> dict[str, str]:
        """Map each new file in a shared path to the outermost part of that path which the project lacks."""
        top_paths, workspace = {}, self._workspace
        for path in workspace.iterate_changed_files():
            root, private_path = self._layout.find_shared_root(path), workspace.root + path
            if not root or path in workspace.versions or os.path.islink(private_path):
                continue
            lineage = itertools.takewhile(lambda each: not os.path.lexists(each), iterate_lineage(path))
            missing_paths = [each for each in lineage if is_within(each, root)]
            has_parent = self._layout.is_listed(root) or os.path.isdir(os.path.dirname(root))
            if missing_paths and has_parent and os.path.isfile(private_path):
                top_paths[path] = missing_paths[-1]
        return top_paths

    def _publish_tree(self, top_path: str, paths: list[str]) -> None:
        temporary_directory = f"{os.path.dirname(top_path)}/.labsweep-{os.getpid()}"
        try:
            for path in paths:
                link_or_copy(self._workspace.root + path, f"{temporary_directory}/new{path.removeprefix(top_path)}")
            os.rename(f"{temporary_directory}/new", top_path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def withdraw_changed_files(self) -> tuple[list[str], set[int]]:
        """Remove from the project the published files that this trial has changed.

        Returns:
            The paths that any trial has withdrawn since the last call, and the trials that may have read them.
        """
        if not (published := self._store.read_record("published")):
            return [], set()
        self._store.update_record("checked", {str(self._trial_number): time.time_ns()})
        withdrawn, readers = self._store.read_record("withdrawn"), set()
        if outputs := {path: record for path, record in published.items() if self._is_output(path, record)}:
            check_times = self._store.read_record("checked")
            for path, record in outputs.items():
                later_trials = {int(number) for number, time_ns in check_times.items() if time_ns >= record["time_ns"]}
                readers |= later_trials - {record["trial"]}
                self._remove_published_file(path, record["top_path"])
            self._store.write_record("withdrawn", withdrawn := withdrawn | outputs)
            self._store.refresh_snapshot(outputs)
        paths = sorted(withdrawn.keys() - self._known_withdrawals)
        self._known_withdrawals.update(paths)
        for path in paths:
            self._workspace.versions.pop(path, None)
            if not self.is_own_publication(path):
                readers.add(self._trial_number)
        return paths, readers

    def _is_output(self, path: str, record: dict[str, Any]) -> bool:
        workspace, private_path = self._workspace, self._workspace.root + path
        is_visible = path in workspace.versions or os.path.lexists(private_path)
        if not is_visible or not workspace.is_changed(path) or not os.path.isfile(path):
            return False
        is_same_inode = os.path.isfile(private_path) and os.path.samefile(path, private_path)
        if is_same_inode:  # It is seen through a link, or the publisher wrote to a descriptor that was still open.
            return self.is_own_publication(path) and os.path.getsize(path) > 0
        if read_version(path) != tuple(record["version"]):  # The user has replaced it.
            return False
        if os.path.isfile(private_path) and filecmp.cmp(path, private_path, shallow=False):
            workspace.versions[path] = read_version(private_path)  # a lock file, or an archive unpacked again
            return False
        return True

    @staticmethod
    def _remove_published_file(path: str, top_path: str) -> None:
        """Also remove the directories that become empty, since a program may test for them instead."""
        os.unlink(path)
        with contextlib.suppress(OSError):
            for directory in iterate_lineage(os.path.dirname(path)):
                if is_within(directory, top_path):
                    os.rmdir(directory)
