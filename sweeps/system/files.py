"""Atomic writes, hard links, file versions and file locks."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}{PARTIAL_SUFFIX}{path.suffix}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replace_atomically(path) as partial:
        partial.write_bytes(content)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Replace `destination` with a hard link to `source` or, on another file system, with a copy."""
    Path(destination).parent.mkdir(parents=True, exist_ok=True)
    Path(destination).unlink(missing_ok=True)
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def read_file_within(directory: Path, path: Path, max_bytes: int) -> bytes:
    """Return the last `max_bytes` of a regular file, or b"" if it is unreadable or behind a symlink in `directory`."""
    with ExitStack() as cleanup, suppress(OSError):
        cleanup.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        for name in path.relative_to(directory).parts:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            cleanup.callback(os.close, descriptor)
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return os.pread(descriptor, min(max_bytes, status.st_size), max(0, status.st_size - max_bytes))
    return b""


def get_file_version(path: str) -> tuple[int, int] | None:
    """Return the file's size and modification time, which identify it across machines, or None if it is missing."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def try_lock(descriptor: int, operation: int) -> bool:
    """Apply `flock` without blocking, and return whether the lock was acquired."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
