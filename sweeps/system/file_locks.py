"""Lists the file locks that processes hold, on Linux."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

import psutil

_EXCLUSIVE_LOCK = re.compile(rb"^lock:.* WRITE (-?\d+) ", re.MULTILINE)


def find_locked_paths(pids: Collection[int]) -> frozenset[str]:
    """Return the files on which `pids` hold an exclusive `flock` or `fcntl` lock, other than inherited ones."""
    paths = set()
    for pid in pids:
        with contextlib.suppress(OSError):  # the process has exited, or there is no /proc
            for info_path in Path(f"/proc/{pid}/fdinfo").iterdir():
                with contextlib.suppress(OSError):
                    owners = map(int, _EXCLUSIVE_LOCK.findall(info_path.read_bytes()))
                    # A lock outlives the process that took it, as with `flock 9` in a shell script.
                    if any(owner in pids or owner <= 0 or not psutil.pid_exists(owner) for owner in owners):
                        paths.add(str(Path(f"/proc/{pid}/fd", info_path.name).readlink()))
    return frozenset(paths)
