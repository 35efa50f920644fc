"""The life cycle of one attempt's files: create the workspace, observe the program, and collect its outputs."""

import contextlib
import multiprocessing.util
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from sweeps.programs.files.fill_lock import FillLock
from sweeps.programs.files.layout import DEFAULT_SHARED_NAMES, ProjectLayout, is_within
from sweeps.programs.files.observer import AccessObserver
from sweeps.programs.files.policy import AccessPolicy, IsolationError
from sweeps.programs.files.shared_files import SharedFiles
from sweeps.programs.files.snapshot import FileCopy, Snapshot
from sweeps.programs.files.store import Store
from sweeps.programs.files.workspace import Workspace
from sweeps.programs.site.labsweep_hooks.file_access import Operation


@dataclass(frozen=True, kw_only=True)
class IsolationConfig:
    """
    Attributes:
        sources: the source files as they were when the session started, by relative path.
        session_directory: common to the trials on this node, until the driver exits.
        record_directory: likewise, but it lasts as long as the sweep.
        output_directory: receives the files that the trial has changed.
        start_time: when the session started.
    """

    trial_number: int
    layout: ProjectLayout
    sources: Mapping[str, bytes]
    session_directory: Path
    record_directory: Path
    output_directory: Path
    start_time: float


def _restore_sources(snapshot: Snapshot, config: IsolationConfig) -> Snapshot:
    """Undo the edits between the start of the session and this node's snapshot."""
    for name, content in config.sources.items():
        path = f"{config.layout.root}/{name}"
        if isinstance(copy := snapshot.get(path), FileCopy) and copy.content != content:
            snapshot[path] = copy._replace(content=content)
    return snapshot


class TrialFiles:
    """A workspace and the observer of its program. `open_trial_files` creates one.

    Attributes:
        hook_settings: for `labsweep_hooks`, as JSON values.
    """

    def __init__(self, config: IsolationConfig, fill_lock: FillLock, cleanup: contextlib.ExitStack) -> None:
        self._config, self._fill_lock, self._creation_time = config, fill_lock, time.time()
        self._store = store = Store(config.layout, config.session_directory, config.record_directory)
        workspace_root = config.session_directory.resolve() / f"trial-{config.trial_number}"
        self.workspace = workspace = Workspace(str(workspace_root), config.layout.root)
        with store.lock:
            snapshot = store.load_snapshot()
            self._shared_files = SharedFiles(config.trial_number, config.layout, workspace, store)
        cleanup.callback(workspace.remove_tree)
        workspace.create_tree(_restore_sources(snapshot, config))
        for path, is_recursive in store.read_record("private").items():
            workspace.make_private(path, is_recursive=is_recursive)
        start_time = min(config.start_time, store.read_record("sweep").get("start_time", config.start_time))
        temporary_directory = multiprocessing.util.get_temp_dir()  # short enough for a socket's path
        self._policy = AccessPolicy(
            config.trial_number,
            config.layout,
            workspace,
            store,
            self._shared_files,
            start_time=start_time,
            own_directories=[str(config.output_directory), temporary_directory],
        )
        address = f"{cleanup.enter_context(tempfile.TemporaryDirectory(dir=temporary_directory))}/files"
        self._observer = cleanup.enter_context(contextlib.closing(AccessObserver(address, self._is_permitted)))
        self.prepare_child = self._observer.prepare_child
        self.hook_settings = {
            "address": address,
            "start_time": start_time,
            "workspace_root": workspace.root,
            "project_directory": config.layout.root,
        }
        self._mutex = threading.Lock()  # between the observer's thread and the main one
        self._program: psutil.Process | None = None
        self._error: Exception | None = None

    def start_observer(self, pid: int) -> None:
        """Call this once the process `pid` has been forked, in which `prepare_child` has been or will be called."""
        self._program = psutil.Process(pid)
        self._observer.start()

    def _is_permitted(self, path: str, operation: Operation) -> bool:
        with self._mutex:
            try:
                if self._error:
                    return operation is Operation.READ
                if operation is not Operation.READ and not DEFAULT_SHARED_NAMES.isdisjoint(path.split("/")):
                    self._fill_lock.record_write()
                self._policy.check_access(path, operation)
            except (FileNotFoundError, NotADirectoryError):  # Another of its processes has removed the path.
                pass
            except Exception as error:
                self._error = error
                with contextlib.suppress(psutil.Error):
                    if self._program:
                        self._program.kill()
                return False
        return True

    def check_isolation(self, *, has_succeeded: bool) -> IsolationError | None:
        """Call this before each report of the metric, and after the program has exited.

        Args:
            has_succeeded: False after a failure, whose files may be incomplete.

        Returns:
            The reason why trials must run again, if there is one. They need not include this trial.
        """
        with self._mutex, self._store.lock:
            if isinstance(self._error, IsolationError):
                return self._error
            if self._error:
                raise self._error
            paths, readers = self._shared_files.withdraw_changed_files()
            if has_succeeded and not self._policy.has_reported and self._config.trial_number not in readers:
                self._policy.has_reported = True
                self._shared_files.publish_new_files()
                self._fill_lock.release(is_filled=True)
        if readers:
            names = ", ".join(os.path.relpath(path, self._config.layout.root) for path in paths[:3])
            message = (
                f"A trial changed {names} after it was shared, so each trial now gets its own, and those that may "
                "have read it run again. For one file that all trials write, list it under `shared:`."
            )
            return IsolationError(message, readers, is_fatal=False)
        return None if self._observer.has_listener else self._find_unobserved_write()

    def _find_unobserved_write(self) -> IsolationError | None:
        """Without the kernel's notifications, native code can write through a link."""
        layout = self._config.layout
        for target, path in self.workspace.link_paths.items():
            is_input = is_within(path, layout.root) and not layout.is_listed(path) and Path(target).is_file()
            if is_input and Path(target).stat().st_mtime > self._creation_time:
                message = (
                    f"{target} changed during the sweep, and all trials read it through a link. Move it out of the "
                    "project if it is an output, or else list it under `shared:` in the sweep file."
                )
                return IsolationError(message, [self._config.trial_number], is_fatal=True)
        return None

    def collect_outputs(self) -> None:
        with self._mutex:
            paths = self.workspace.collect_outputs(str(self._config.output_directory))
        if paths:
            with self._store.lock:
                self._store.record_outputs(paths)


@contextlib.contextmanager
def open_trial_files(config: IsolationConfig, fill_lock: FillLock) -> Iterator[TrialFiles]:
    """Create a trial's workspace. On exit, collect its outputs, remove it, and release `fill_lock`."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(fill_lock.release, is_filled=False)
        files = TrialFiles(config, fill_lock, cleanup)
        cleanup.callback(files.collect_outputs)
        yield files
