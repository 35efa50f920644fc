"""Decides on each file access of a program, so that it modifies only its trial's own files."""

import os
import shutil
import tempfile
from collections.abc import Iterable

from sweeps.programs.files.external_files import ExternalFiles
from sweeps.programs.files.layout import ProjectLayout, is_within, iterate_lineage
from sweeps.programs.files.scanner import ENVIRONMENT_MARKERS
from sweeps.programs.files.shared_files import SharedFiles
from sweeps.programs.files.store import Store
from sweeps.programs.files.workspace import Workspace
from sweeps.programs.site.labsweep_hooks.file_access import Operation

SYSTEM_PREFIXES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/dev/shm/torch_", "/dev/shm/sem.")
CACHE_VARIABLE_SUFFIXES = ("_CACHE", "_CACHE_DIR", "_CACHE_HOME", "_CONFIG_DIR", "HF_HOME", "TORCH_HOME")
_FOLLOWS_LAST_LINK = (Operation.READ, Operation.OVERWRITE, Operation.UPDATE, Operation.APPEND)
_REMEDY = "Have the program use a relative path or ${trial_dir}, or list the path under `shared:` in the sweep file."


class IsolationError(Exception):
    """The results of `trials` are invalid. They run again, unless `is_fatal` means that this would not help."""

    def __init__(self, message: str, trials: Iterable[int], *, is_fatal: bool) -> None:
        super().__init__(message)
        self.trials, self.is_fatal = set(trials), is_fatal


def _get_library_prefixes(project_directory: str) -> tuple[str, ...]:
    """Where libraries keep caches and settings, which they manage themselves."""
    directories = [value for name, value in os.environ.items() if name.endswith(CACHE_VARIABLE_SUFFIXES) and value]
    prefixes = (
        f"{os.path.realpath(os.path.expanduser('~'))}/.",
        f"{os.path.realpath(tempfile.gettempdir())}/torchinductor_",
        *(f"{os.path.realpath(directory)}/" for directory in directories),
    )
    return tuple(prefix for prefix in prefixes if not f"{project_directory}/".startswith(prefix))


def _is_installed(path: str) -> bool:
    """Whether `path` is bytecode or belongs to a Python environment."""
    return "/__pycache__" in path or any(
        os.path.exists(f"{directory}/{marker}") for directory in iterate_lineage(path) for marker in ENVIRONMENT_MARKERS
    )


class AccessPolicy:
    """One attempt's policy.

    Args:
        start_time: when the sweep started. An older file is the user's.
        own_directories: other directories that belong to this trial.
    """

    def __init__(
        self,
        trial_number: int,
        layout: ProjectLayout,
        workspace: Workspace,
        store: Store,
        shared_files: SharedFiles,
        *,
        start_time: float,
        own_directories: Iterable[str],
    ) -> None:
        self._trial_number, self._layout, self._workspace, self._store = trial_number, layout, workspace, store
        self._shared_files, self._external_files = shared_files, ExternalFiles(trial_number, store, start_time)
        self._start_time, self._library_prefixes = start_time, _get_library_prefixes(layout.root)
        self._own_directories = [os.path.realpath(directory) for directory in own_directories]
        self._listed_paths = {*layout.listed_paths, *map(os.path.realpath, layout.listed_paths)}
        self.has_reported = False

    def check_access(self, path: str, operation: Operation) -> None:
        """Prepare the workspace for an access that is about to happen.

        Args:
            path: absolute, with links unresolved.

        Raises:
            IsolationError: if the access must not happen.
        """
        if path.startswith(SYSTEM_PREFIXES):
            return
        workspace, follows_last_link = self._workspace, operation in _FOLLOWS_LAST_LINK
        path = path.rstrip("/")
        if operation is Operation.REMOVE_TREE:  # shutil.rmtree refuses a link, and descends by file descriptors
            while (link := workspace.find_link(path, includes_last=True)) and os.path.isdir(path):
                if not workspace.replace_link(link, copies_content=False):
                    break
            return
        target = _resolve_path(path, follows_last_link)
        if self._is_harmless(target, operation):
            return
        while operation is not Operation.READ and not workspace.get_original_path(target):
            link = workspace.find_link(path, includes_last=follows_last_link)
            if not link or self._is_common_file(target, operation) or _is_installed(target):
                break
            is_truncated = operation is Operation.OVERWRITE and os.path.isfile(link)
            if not workspace.replace_link(link, copies_content=not is_truncated):
                break
            target = _resolve_path(path, follows_last_link)
        if original_path := workspace.get_original_path(target):
            self._prepare_private_file(original_path, operation)
        elif not any(is_within(target, directory) for directory in self._own_directories):
            self._check_external_access(target, operation)

    @staticmethod
    def _is_harmless(target: str, operation: Operation) -> bool:
        """Whether the call will fail, or concerns a device, a pipe or a socket."""
        if not os.path.lexists(target):
            return operation in (Operation.READ, Operation.REMOVE) or not os.path.isdir(os.path.dirname(target))
        return operation is Operation.CREATE or (operation in _FOLLOWS_LAST_LINK and not os.path.isfile(target))

    def _is_common_file(self, path: str, operation: Operation) -> bool:
        """Whether the `shared` list makes all trials write one file: by naming it, or its directory for an append."""
        if operation is Operation.APPEND:
            return not self._listed_paths.isdisjoint(iterate_lineage(path))
        return operation in (Operation.OVERWRITE, Operation.UPDATE) and path in self._listed_paths

    def _prepare_private_file(self, path: str, operation: Operation) -> None:
        if operation not in (Operation.OVERWRITE, Operation.UPDATE, Operation.APPEND):
            return
        private_path = self._workspace.root + path
        if self._is_common_file(path, operation):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.isfile(private_path) and not os.path.exists(path):
                shutil.move(private_path, path)
            self._workspace.add_link(path)
            with self._store.lock:
                open(path, "ab").close()
                self._store.refresh_snapshot([path])
        elif self._shared_files.is_own_publication(path) and os.stat(private_path).st_nlink > 1:
            self._workspace.copy_file(private_path, private_path, copies_content=operation is not Operation.OVERWRITE)

    def _check_external_access(self, path: str, operation: Operation) -> None:
        if path.startswith(self._library_prefixes) or path.endswith(".lock"):
            return
        if not self._listed_paths.isdisjoint(iterate_lineage(path)) or _is_installed(path):
            return
        external_files, readers = self._external_files, set[int]()
        if operation is not Operation.READ:
            is_users_file = (
                operation is not Operation.APPEND
                and os.path.lexists(path)
                and os.lstat(path).st_mtime < self._start_time
                and not external_files.is_recorded(path)
            )
            self._check_resolved_link(path, operation, is_users_file)
            if is_users_file and is_within(path, self._layout.root):
                raise IsolationError(
                    f"Trial {self._trial_number} was stopped before it changed your file {path}, which it addresses "
                    f"by an absolute path or inside a data set that is too large to copy. {_REMEDY}",
                    [self._trial_number],
                    is_fatal=True,
                )
        if operation in (Operation.READ, Operation.UPDATE):
            readers |= external_files.record_read(path)
        if operation is Operation.REMOVE:
            external_files.record_removal(path)
        elif not readers and operation not in (Operation.READ, Operation.CREATE):
            readers |= external_files.record_write(path, has_reported=self.has_reported)
        if readers:
            raise IsolationError(
                f"Trials read each other's output through {path}, so their scores would be mixed. {_REMEDY}",
                readers,
                is_fatal=True,
            )

    def _check_resolved_link(self, path: str, operation: Operation, is_users_file: bool) -> None:
        """The program may have resolved a link itself, as SQLite does. The next attempt must not have that link."""
        link_paths, root = self._workspace.link_paths, self._layout.root
        if not (target := next(filter(link_paths.__contains__, iterate_lineage(path)), None)):
            return
        original_path = link_paths[target] + path.removeprefix(target)
        is_beside_project = is_within(original_path, os.path.dirname(root))
        is_input = is_users_file or bool(self._layout.find_shared_root(original_path))
        if not is_within(original_path, root) and not (is_beside_project and is_input):
            return
        is_recursive = operation is Operation.REMOVE
        if is_recursive:
            original_path = link_paths[target]
        elif not os.path.isfile(path):
            original_path = os.path.dirname(original_path)
        with self._store.lock:
            self._store.update_record("private", {original_path: is_recursive})
        raise IsolationError(
            f"The program writes to {os.path.relpath(original_path, root)}, so each trial now gets its own copy.",
            [self._trial_number],
            is_fatal=False,
        )


def _resolve_path(path: str, follows_last_link: bool) -> str:
    if follows_last_link:
        return os.path.realpath(path)
    return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))
