"""The files that programs log to W&B. A sweep stores each distinct content once, named by its SHA-256 digest."""

import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from sweeps.errors import SweepError, convert_write_errors
from sweeps.redaction import StreamRedactor, get_redactor

CHUNK_SIZE = 2**20


def stage_file(source: Path, staging_directory: Path) -> tuple[str, str]:
    """Copy `source` for the driver to store, with the secrets in a text file redacted.

    Returns:
        The digest of the copy, and its name in `staging_directory`, which is `DIGEST.SUFFIX`.
    """
    copy_path, content_hash = staging_directory / secrets.token_hex(8), hashlib.sha256()
    with (
        source.open("rb", buffering=CHUNK_SIZE) as source_file,
        convert_write_errors(copy_path),
        copy_path.open("wb") as copy_file,
    ):
        for chunk in _read_redacted_chunks(source_file):
            content_hash.update(chunk)
            copy_file.write(chunk)
    digest = content_hash.hexdigest()
    return digest, copy_path.rename(staging_directory / f"{digest}.{copy_path.name}").name


def _read_redacted_chunks(file: Any) -> Iterator[bytes]:
    """A binary file is unchanged, since a replacement of another length would corrupt it."""
    is_binary, redactor = b"\0" in file.peek(), get_redactor()
    stream_redactor = StreamRedactor(lambda: redactor)
    while chunk := file.read(CHUNK_SIZE):
        yield chunk if is_binary else stream_redactor.redact_chunk(chunk)
    yield stream_redactor.flush()


def get_stored_file(store_directory: Path, digest: str) -> Path | None:
    """Return the path of the stored file with this digest, or None if it has been deleted."""
    path = store_directory / digest
    return path if re.fullmatch("[0-9a-f]{64}", digest) and path.is_file() and not path.is_symlink() else None


def join_logged_path(directory: Path, logged_path: str) -> Path:
    """Return `directory / logged_path`. A path that would leave `directory` is an error."""
    if (path := PurePosixPath(logged_path)).is_absolute() or ".." in path.parts or not path.parts:
        raise SweepError(f"The logged file {logged_path!r} is not a relative path inside its run or artifact.")
    return directory / path


def iter_file_rows(rows_path: Path) -> Iterator[dict[str, Any]]:
    """Yield the complete rows that may refer to a stored file. `rows_path` need not exist."""
    if rows_path.exists():
        with rows_path.open("rb") as file:
            yield from (json.loads(line) for line in file if b'"sha256"' in line and line.endswith(b"\n"))


def export_logged_files(rows_path: Path, store_directory: Path, output_directory: Path) -> None:
    """Copy the files of a trial's own run into `output_directory`, which becomes best/.

    Saved files join those in `files/`. The latest version of each artifact goes to `artifacts/NAME/`, and an earlier
    version with the alias `best` to `artifacts/NAME-best/`.

    Args:
        rows_path: the trial's logged rows, which need not exist.
        store_directory: the sweep's stored files.
        output_directory: an existing directory.
    """
    digests: dict[Path, str] = {}
    artifacts: dict[str, dict[str, Any]] = {}
    for row in iter_file_rows(rows_path):
        if "run" in row:
            continue
        if "file" in row and not row["file"].startswith("media/"):
            digests[join_logged_path(output_directory / "files", row["file"])] = row["sha256"]
        elif (artifact := row.get("artifact")) and artifact["type"] != "run_table":
            previous = artifacts.get(name := artifact["name"])
            if "best" in artifact["aliases"]:
                artifacts.pop(f"{name}-best", None)
            elif previous and "best" in previous["aliases"]:
                artifacts[f"{name}-best"] = previous
            artifacts[name] = artifact
    for name, artifact in artifacts.items():
        for entry in (entry for entry in artifact["entries"] if "sha256" in entry):
            digests[join_logged_path(output_directory / "artifacts", f"{name}/{entry['path']}")] = entry["sha256"]
    for path, digest in digests.items():
        if not path.exists(follow_symlinks=False) and (stored_path := get_stored_file(store_directory, digest)):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(stored_path, path)
