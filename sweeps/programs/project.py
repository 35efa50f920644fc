"""Reads a project's source files: those that identify its code, and that are sent to cluster nodes."""

import os
from collections.abc import Sequence
from pathlib import Path

from sweeps.errors import InputError
from sweeps.programs.files.layout import ProjectLayout
from sweeps.programs.files.scanner import CODE_SUFFIXES, Scanner
from sweeps.programs.shipping import find_program_files, list_git_paths, may_hold_credential
from sweeps.redaction import get_redactor

SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin")
GENERATED_DIRECTORIES = {"node_modules", "__pycache__", "wandb", "outputs", "multirun", "lightning_logs", "mlruns"}
MAX_SOURCE_FILE_BYTES, MAX_SOURCE_BYTES = 1_000_000, 50_000_000


def read_project_sources(root: Path, command_paths: Sequence[str]) -> dict[str, bytes]:
    """Return the code and settings under `root`, by relative path.

    Hidden files, files that git ignores, environments, sweeps and data sets are omitted. So is a file that may hold a
    credential, unless the program runs or imports it.

    Args:
        command_paths: the command's words. A file that one of them names is included whatever its suffix.
    """

    def get_relative_path(entry: os.DirEntry[str]) -> str:
        return entry.path.removeprefix(str(root)).lstrip("/")

    def is_source(entry: os.DirEntry[str]) -> bool:
        is_json_config = entry.name.endswith(".json") and "conf" in get_relative_path(entry).lower()
        return is_json_config or entry.name.endswith(CODE_SUFFIXES + SETTINGS_SUFFIXES)

    scanner = Scanner(
        is_source=is_source,
        is_opaque=lambda entry: entry.name.startswith(".") or entry.name in GENERATED_DIRECTORIES,
        required_directories=ProjectLayout(root=str(root), command_paths=tuple(command_paths)).script_directories,
    )
    tree = scanner.scan_directory(str(root))
    entries = {
        name: entry
        for entry in (tree.leaves if tree else ())
        if (name := get_relative_path(entry)) in command_paths or is_source(entry)
        if not entry.name.startswith(".") and entry.is_file() and entry.stat().st_size <= MAX_SOURCE_FILE_BYTES
    }
    ignored_names = list_git_paths(root, ["check-ignore", "--stdin"], entries) - set(command_paths)
    names = sorted(entries.keys() - ignored_names)
    if sum(entries[name].stat().st_size for name in names) > MAX_SOURCE_BYTES:
        raise InputError(
            f"{root} holds over {MAX_SOURCE_BYTES // 10**6} MB of source. Start the sweep in the project's directory."
        )
    files = {name: Path(entries[name]).read_bytes() for name in names}
    required_names, tracked_names = find_program_files(root, files, command_paths), list_git_paths(root, ["ls-files"])
    redactor = get_redactor()
    return {
        name: content
        for name, content in files.items()
        if name in required_names or not may_hold_credential(name, content, redactor, is_tracked=name in tracked_names)
    }
