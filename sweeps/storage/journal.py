"""The journal file: one JSON record on each line, append-only, and locked by the driver that writes it."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeps.errors import InputError
from sweeps.redaction import redact_fields
from sweeps.system.files import try_lock

Record = dict[str, Any]
LOCK_TIMEOUT_SECONDS = 2.0  # `has_writer` holds the lock briefly


class JournalReader:
    """Reads a journal incrementally. `offset` is the end of the last complete record that was read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.line_number = 0

    def read_new_records(self) -> Iterator[Record]:
        """Yield the records after `offset`. An incomplete or corrupt last line is ignored."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict) or not {"event", "t"} <= record.keys():
                    if not file.read(1):
                        return
                    raise InputError(
                        f"Line {self.line_number + 1} of {self.path} is damaged. Restore the file from a backup, or "
                        "delete that line and all later ones to resume from there."
                    )
                self.offset += len(line)
                self.line_number += 1
                yield redact_fields(record)  # format 2 and earlier may hold secrets


class JournalWriter:
    """Holds an exclusive `flock` on the journal, which the kernel releases if this process dies."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not try_lock(self._descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                self.close()
                raise InputError(
                    f"Another process is running the sweep in {path.parent}. "
                    "Watch it with `sweep show --follow`, or end it with `sweep stop`."
                )
            time.sleep(0.05)

    def append_record(self, record: Record, clock: float, offset: int) -> None:
        """Write and sync `record` at `offset`, replacing any incomplete line that a crash left there."""
        record = redact_fields({"event": record["event"], "t": round(clock, 3), **record})
        line = memoryview(json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n")
        if os.fstat(self._descriptor).st_size != offset:
            os.ftruncate(self._descriptor, offset)
        while line:
            line = line[os.write(self._descriptor, line) :]
        os.fsync(self._descriptor)

    def close(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked child would otherwise keep the lock
        os.close(self._descriptor)


def has_writer(path: Path) -> bool:
    """Return whether a process holds the write lock of the journal at `path`."""
    with path.open("rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)
