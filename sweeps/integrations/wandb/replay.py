"""Replays the rows that a program has logged into a W&B run."""

import collections
import datetime
import fnmatch
import statistics
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk.artifacts._internal_artifact import InternalArtifact
from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

from sweeps.errors import SweepError
from sweeps.integrations.wandb.legacy_media import decode_legacy_media
from sweeps.programs.logged_files import get_stored_file, join_logged_path
from sweeps.system.files import link_or_copy

AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}


class RunReplay:
    """Sends rows to `run`, except the steps that the server already has.

    Args:
        run: an open run, which may have been resumed.
        store_directory: the sweep's logged files, relative to the current directory, so that the sweep can be moved.
        scratch_directory: for temporary files.
    """

    def __init__(self, run: wandb.Run, store_directory: Path, scratch_directory: Path) -> None:
        self._run, self._store_directory, self._scratch_directory = run, store_directory, scratch_directory
        self._assigned_values: dict[str, Any] = {}  # of the summary, until the same key is logged
        self._summary_kinds: dict[str, str] = {}  # by name or glob
        self._series: dict[str, list[float]] = collections.defaultdict(list)
        self._artifacts: list[wandb.Artifact] = []
        self._has_uncommitted_step = False
        self._errors: list[Exception] = []
        self._next_step = run.step if run.resumed else 0  # the server knows its steps, whichever machine sent them

    def replay_row(self, row: dict[str, Any], *, is_uploaded: bool = False) -> None:
        """`is_uploaded` means that the server already has the file or the artifact of this row."""
        run = self._run
        if "config" in row:
            run.config.update(row["config"], allow_val_change=True)
        if tags := set(row.get("tags", ())) - set(run.tags or ()):
            run.tags = sorted({*(run.tags or ()), *tags})
        if (notes := row.get("attributes", {}).get("notes")) and notes != run.notes:
            run.notes = notes
        if definition := row.get("define_metric"):
            run.define_metric(**definition)
            if definition.get("summary"):
                self._summary_kinds[definition["name"]] = definition["summary"]
        if "summary" in row:
            self._assigned_values |= (values := decode_legacy_media(row["summary"], self._scratch_directory))
            run.summary.update(values)
        for name in row.get("removed_summary", ()):
            self._assigned_values.pop(name, None)
            del run.summary[name]
        if "log" in row:
            self._log_values(row["log"], row["step"])
        if not is_uploaded:
            self._upload_files(row)

    def _log_values(self, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            self._assigned_values.pop(name, None)
            if self._run.resumed and isinstance(value, int | float) and self._get_summary_kinds(name):
                self._series[name].append(value)
        if step >= self._next_step:
            self._run.log(decode_legacy_media(values, self._scratch_directory), step=step)
            self._next_step, self._has_uncommitted_step = step, True

    def _get_summary_kinds(self, name: str) -> list[str]:
        matches = (kinds for glob, kinds in self._summary_kinds.items() if fnmatch.fnmatchcase(name, glob))
        kinds = self._summary_kinds.get(name) or next(matches, "")
        return [kind for kind in kinds.split(",") if kind in AGGREGATES]

    def _upload_files(self, row: dict[str, Any]) -> None:
        try:
            if "file" in row:
                self._save_file(row["file"], row["sha256"])
            if "artifact" in row:
                self._log_artifact(row["artifact"])
        except (wandb.Error, SweepError, ValueError) as error:
            self._errors.append(error)
        if "use_artifact" in row and not self._run.offline:
            try:
                self._run.use_artifact(row["use_artifact"])
            except Exception:  # only lineage is lost, as when the sweep is uploaded to another server
                traceback.print_exc()

    def _save_file(self, name: str, digest: str) -> None:
        if stored_path := get_stored_file(self._store_directory, digest):
            link_or_copy(stored_path, path := join_logged_path(Path(self._run.dir), name))
            self._run.save(path, base_path=self._run.dir, policy="now", glob=False)

    def _log_artifact(self, logged: dict[str, Any]) -> None:
        # The public class refuses the types that the client itself uses for tables and for `log_code`.
        artifact = InternalArtifact(logged["name"], logged["type"], logged["description"] or None, logged["metadata"])
        # A table's history entry refers to its artifact by these ids.
        artifact._client_id, artifact._sequence_client_id = logged["client_id"], logged["sequence_client_id"]
        if logged["ttl_seconds"] > 0:
            artifact.ttl = datetime.timedelta(seconds=logged["ttl_seconds"])
        for entry in logged["entries"]:
            if "sha256" not in entry:
                fields = {name: entry[name] for name in ("path", "digest", "ref", "size")}
                artifact.manifest.add_entry(ArtifactManifestEntry(**fields, extra=entry["extra"] or {}))
            elif stored_path := get_stored_file(self._store_directory, entry["sha256"]):
                artifact.add_file(str(stored_path), entry["path"], policy="immutable", skip_cache=True)
            else:
                return  # its files have been deleted
        self._artifacts.append(self._run.log_artifact(artifact, aliases=logged["aliases"], tags=logged["tags"] or None))

    def commit_summary(self) -> None:
        """Commit the last step, which would overwrite the summary, and then send that. Call before the run finishes."""
        if self._has_uncommitted_step:
            self._run.log({}, step=self._next_step, commit=True)
        # The client would aggregate only the steps that were logged since the run was resumed.
        aggregates = {
            name: {kind: AGGREGATES[kind](values) for kind in self._get_summary_kinds(name)}
            for name, values in self._series.items()
        }
        self._run.summary.update(aggregates | self._assigned_values)

    def finish_run(self, exit_code: int, timeout_seconds: int) -> None:
        """Wait up to `timeout_seconds` for each artifact, finish the run, and then raise the first upload error."""
        for artifact in self._artifacts if not self._run.offline else ():
            try:
                artifact.wait(timeout_seconds)  # a failed upload is otherwise silent
            except (wandb.Error, ValueError) as error:
                self._errors.append(error)
        self._run.finish(exit_code=exit_code)
        if self._errors:
            raise self._errors[0]
