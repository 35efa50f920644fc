"""Temporary directories. One that a killed process leaves is deleted when the next is created."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Self

from sweeps.system.files import try_lock

PREFIX = "lsw-"


class ScratchDirectory:
    """Exists while any process holds its shared lock. Processes that pass the same `name` share one directory."""

    def __init__(self, name: str | None = None, parent: Path | None = None) -> None:
        self._parent = parent or Path(tempfile.gettempdir())
        self.path = self._parent / f"{PREFIX}{name or secrets.token_hex(4)}"
        _delete_unlocked(self._parent)
        while True:
            self.path.mkdir(mode=0o700, exist_ok=True)
            # Another process may delete it before we lock it.
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
                self._descriptor = os.open(self.path, os.O_RDONLY)
                cleanup.callback(os.close, self._descriptor)
                fcntl.flock(self._descriptor, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                    cleanup.pop_all()
                    break

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)
        _delete_unlocked(self._parent)


def get_socket_directory() -> Path:
    """Return a temporary directory with a short path: a socket path has about 100 bytes, and Ray uses most of them."""
    return Path("/tmp" if len(os.fsencode(default := tempfile.gettempdir())) > 13 else default)


def _delete_unlocked(parent: Path) -> None:
    for path in parent.glob(PREFIX + "[0-9a-f]" * 8):
        with contextlib.suppress(OSError):  # another user's, or already deleted
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.getuid() and try_lock(descriptor, fcntl.LOCK_EX):
                    shutil.rmtree(path)
            finally:
                os.close(descriptor)
