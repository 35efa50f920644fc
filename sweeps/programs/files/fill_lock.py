"""Lets the first trial on a node run alone until its first report, so that it fills the shared paths once."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import filelock

from sweeps.programs.files.layout import DEFAULT_SHARED_NAMES

# Other trials start after this long if the first has written to no shared path. One that starts too early only
# repeats the download, in its own directory.
IDLE_TIMEOUT_SECONDS = 60
_NAMES = "|".join(DEFAULT_SHARED_NAMES)
_SHARED_PATH = re.compile(rf"""(?mi)["'/]({_NAMES})["'/]|[\s=]({_NAMES})/|[:=] ?({_NAMES})$|download""".encode())


def may_fill_shared_paths(sources: Mapping[str, bytes]) -> bool:
    """Whether any of the source files mentions a download, or a default shared directory as part of a path."""
    return any(map(_SHARED_PATH.search, sources.values()))


class FillLock:
    """
    Args:
        directory: common to the trials on this node, for one session.
    """

    def __init__(self, directory: Path) -> None:
        self._lock = filelock.FileLock(directory / "fill.lock", thread_local=False)
        self._started, self._writing, self._filled = (directory / f"fill-{x}" for x in ("started", "writing", "done"))

    def acquire(self, send_heartbeat: Callable[[], None]) -> None:
        """Return as the first trial, or once other trials may start. `send_heartbeat` is called while waiting."""
        while not self._filled.exists() and not self._is_idle():
            with contextlib.suppress(filelock.Timeout):
                self._lock.acquire(timeout=0.2, poll_interval=0.01)
                if self._filled.exists():
                    self._lock.release()
                else:
                    self._started.touch()
                return
            send_heartbeat()

    def _is_idle(self) -> bool:
        is_only_started = self._started.exists() and not self._writing.exists()
        return is_only_started and time.time() - self._started.stat().st_mtime > IDLE_TIMEOUT_SECONDS

    def record_write(self) -> None:
        if self._lock.is_locked:
            self._writing.touch()

    def release(self, *, is_filled: bool) -> None:
        """Unless `is_filled`, the next trial becomes the first."""
        if self._lock.is_locked:
            if is_filled:
                self._filled.touch()
            self._lock.release()
