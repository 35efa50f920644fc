"""The files through which other processes pass requests to the driver, the only writer of the journal."""

import contextlib
import json
import secrets
import time
from pathlib import Path

from sweeps.space.space import Params
from sweeps.storage.events import TrialQueued
from sweeps.system.files import write_atomically


def write_request(sweep_directory: Path, params: Params) -> None:
    name = f"{time.time_ns()}-{secrets.token_hex(4)}.json"
    write_atomically(sweep_directory / "queue" / name, json.dumps(params).encode())


def list_requests(sweep_directory: Path) -> list[Path]:
    return sorted((sweep_directory / "queue").glob("[0-9]*.json"))


def read_request(path: Path) -> TrialQueued:
    return TrialQueued(id=path.stem, params=json.loads(path.read_bytes()))


def create_request_file(path: Path) -> None:
    """Create an empty file unless `path` exists. A symlink there is not followed."""
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)


def get_trial_stop_path(sweep_directory: Path, number: int) -> Path:
    return sweep_directory / f"stop-requested-{number}"


def take_trial_stop_requests(sweep_directory: Path) -> list[int]:
    """Delete the requests to stop a trial, and return their trial numbers."""
    suffixes = (path.name.rpartition("-")[2] for path in sweep_directory.glob("stop-requested-*"))
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    for number in numbers:
        get_trial_stop_path(sweep_directory, number).unlink(missing_ok=True)
    return numbers
