"""Records one W&B run of a program as rows, which the W&B follower replays. docs/wandb.md lists their keys."""

import copy
import fnmatch
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeps.programs.history import HistoryRow, WandbHistory
from sweeps.programs.logged_files import stage_file

# What the client may put in `run.dir` of its own accord. These are kept only if the program saves them by name.
CLIENT_FILE_PATTERNS = (
    "wandb-*.json", "requirements.txt", "conda-environment.yaml", "output.log", "diff*.patch", "code/*", "media/*",
    "*.tfevents.*",
)  # fmt: skip


class RunRecorder:
    """Records the messages of `labsweep_hooks.tracking` that have one run id.

    Args:
        write_row: receives each row, and the names of the staged files that it refers to.
        staging_directory: where to stage files for the driver; None if nothing is stored.
        client_staging_directory: where the client keeps its copies of artifacts' files.
    """

    def __init__(
        self,
        write_row: Callable[[dict[str, Any], Sequence[str]], None],
        staging_directory: Path | None,
        client_staging_directory: Path,
    ) -> None:
        self._write_row, self._staging_directory = write_row, staging_directory
        self._client_staging_directory = client_staging_directory
        self._values: dict[str, dict[str, Any]] = {"config": {}, "summary": {}}
        self._last_step = -1
        self._logger_names: set[str] = set()
        self._file_versions: dict[str, tuple[int, int] | None] = {}  # by path in `run.dir`
        self._deleted_copies: dict[Path, str] = {}  # the digest of each
        self._staged_digests: set[str] = set()
        self._files_directory: Path | None = None
        self.history = WandbHistory()

    def record_fields(self, **fields: Any) -> None:
        self._write_row(fields, ())

    def record_attributes(self, message: Mapping[str, Any]) -> None:
        config = {name: value for name, value in message["config"].items() if name != "_wandb"}
        self._values["config"] |= copy.deepcopy(config)
        attributes = {name: value for name, value in message["attributes"].items() if value}
        self.record_fields(attributes=attributes, tags=message["tags"], config=config)

    def record_changes(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Record a "config" or "summary" message. Returns the new value of each top-level key that it changes."""
        values = self._values[message["type"]]
        changed_names: dict[str, None] = {}
        for (*parents, name), value in message["updates"]:
            _get_nested_dict(values, parents)[name] = value
            changed_names[(*parents, name)[0]] = None
        for *parents, name in message["removed_keys"]:
            _get_nested_dict(values, parents).pop(name, None)
            changed_names[(*parents, name)[0]] = None
        changed_names.pop("_wandb", None)
        changes = {name: copy.deepcopy(values[name]) for name in changed_names if name in values}
        if changes:
            self.record_fields(**{message["type"]: changes})
        if removed_names := [name for name in changed_names if name not in values]:
            self.record_fields(**{f"removed_{message['type']}": removed_names})
        return changes

    def record_row(self, row: HistoryRow) -> None:
        """Steps only increase, also when the program starts the same run again or has other sources."""
        self._last_step = max(row.step, self._last_step + 1)
        self.record_fields(log=row.values, step=self._last_step)

    def record_logger_row(self, row: HistoryRow) -> None:
        """Record a TensorBoard or CSV row as W&B's own sync does, with its step under `global_step`."""
        for name in [name for name in row.values if name not in self._logger_names]:
            self._logger_names.add(name)
            self.record_fields(define_metric={"name": name, "step_metric": "global_step"})
        self.record_row(HistoryRow(0, row.values | {"global_step": row.step}))

    def record_output_value(self, name: str, value: float) -> None:
        """Add a printed metric to the row of the current step."""
        if self.history.pending_values:
            self.history.pending_values[name] = value
        else:
            self.record_fields(log={name: value}, step=max(self._last_step, 0))

    def set_files_directory(self, directory: Path) -> None:
        if directory != self._files_directory:
            self.record_final_files()
            self._files_directory = directory
            self.record_saved_files([path for path, version in self._file_versions.items() if not version])

    def record_saved_files(self, paths: Iterable[str]) -> None:
        """Record the first version of each file now, in case it is temporary. Its last follows at the run's end."""
        for path in paths:
            if not self._file_versions.setdefault(path, None):
                self._record_file(path)

    def record_final_files(self) -> None:
        """Record each new or changed file in `run.dir`, which W&B uploads when a run finishes."""
        for parent, _, names in os.walk(self._files_directory) if self._files_directory else ():
            for name in names:
                path = os.path.relpath(Path(parent, name), self._files_directory)
                if path in self._file_versions or not any(fnmatch.fnmatch(path, glob) for glob in CLIENT_FILE_PATTERNS):
                    self._record_file(path)

    def _record_file(self, path: str) -> None:
        if not self._files_directory or not (source := self._files_directory / path).is_file():
            return
        version = (status := source.stat()).st_size, status.st_mtime_ns
        if version != self._file_versions.get(path) and self._staging_directory:
            self._file_versions[path] = version
            staged_names: list[str] = []
            self._write_row({"file": path, "sha256": self._stage_file(source, staged_names)}, staged_names)

    def record_artifact(self, artifact: Mapping[str, Any]) -> None:
        entries: list[dict[str, Any]] = []
        staged_names: list[str] = []
        for entry in artifact["entries"]:
            if not entry.get("local_path"):  # a reference
                entries.append({name: entry.get(name) for name in ("path", "ref", "digest", "size", "extra")})
            elif self._staging_directory:
                entries.append({"path": entry["path"], "sha256": self._stage_artifact_file(entry, staged_names)})
        self._write_row({"artifact": {**artifact, "entries": entries}}, staged_names)

    def _stage_artifact_file(self, entry: Mapping[str, Any], staged_names: list[str]) -> str:
        """Delete the client's own copy, as it would after an upload. The same artifact may be logged again."""
        if (source := Path(entry["local_path"])) in self._deleted_copies:
            return self._deleted_copies[source]
        digest = self._stage_file(source, staged_names)
        if source.is_relative_to(self._client_staging_directory):
            source.unlink()
            self._deleted_copies[source] = digest
        return digest

    def _stage_file(self, source: Path, staged_names: list[str]) -> str:
        """Return the file's digest, and append its staged name to `staged_names` unless it was staged before."""
        assert self._staging_directory
        digest, staged_name = stage_file(source, self._staging_directory)
        if digest in self._staged_digests:
            (self._staging_directory / staged_name).unlink()
        else:
            self._staged_digests.add(digest)
            staged_names.append(staged_name)
        return digest


def _get_nested_dict(values: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return functools.reduce(lambda parent, key: parent.setdefault(key, {}), keys, values)
