"""Reports file accesses to the trial's process, through an audit hook. No call is replaced or redirected.

The kernel reports writes where it can. This adds reads of files that are new, and `shutil.rmtree`.
"""

from __future__ import annotations

import enum
import errno
import os
import socket
import sys
from typing import Any

PERMITTED, DENIED, WRITES_OBSERVED = b"+", b"-", b"="  # The last also permits, and makes reports of writes unnecessary.


class Operation(enum.Enum):
    READ = "read"
    CREATE = "create"  # fails if the path exists
    OVERWRITE = "overwrite"
    UPDATE = "update"  # keeps the content
    APPEND = "append"
    REMOVE = "remove"  # also for the source of a rename
    REPLACE = "replace"  # for the destination of a rename
    REMOVE_TREE = "remove_tree"


# The operation on each of an audit event's leading arguments, and the index of its first directory descriptor.
_EVENTS = {
    "open": ((None,), None),
    "os.mkdir": ((Operation.CREATE,), 2),
    "os.remove": ((Operation.REMOVE,), 1),
    "os.rmdir": ((Operation.REMOVE,), 1),
    "os.rename": ((Operation.REMOVE, Operation.REPLACE), 2),
    "os.truncate": ((Operation.UPDATE,), None),
    "shutil.rmtree": ((Operation.REMOVE_TREE,), 1),
}


def classify_open(flags: int) -> Operation:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Operation.CREATE
    if flags & os.O_TRUNC:
        return Operation.OVERWRITE
    if flags & os.O_APPEND:
        return Operation.APPEND
    return Operation.UPDATE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Operation.READ


def report_file_accesses(address: str, start_time: float, workspace_root: str) -> None:
    """Install the audit hook.

    Args:
        address: the socket of the trial's process.
        start_time: when the sweep started. No trial can have written an older file.
        workspace_root: the directory with the trial's own files, which it may read freely.
    """
    reports_writes = True

    def is_reported(path: str, operation: Operation) -> bool:
        if operation is not Operation.READ:
            return reports_writes or operation is Operation.REMOVE_TREE
        is_new = not path.startswith(("/proc/", "/sys/")) and os.stat(path).st_mtime >= start_time
        return is_new and not os.path.realpath(path).startswith(workspace_root + "/")

    def request_access(path: str, operation: Operation) -> bytes:
        try:
            if is_reported(path, operation):
                with socket.socket(socket.AF_UNIX) as connection:
                    connection.connect(address)
                    connection.send(os.fsencode(f"{operation.value} {os.path.join(os.getcwd(), path)}"))
                    return connection.recv(1)
        except (OSError, ValueError):  # The call itself will fail, or this process has outlived its trial.
            pass
        return PERMITTED

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal reports_writes
        if event not in _EVENTS:
            return
        operations, descriptor_index = _EVENTS[event]
        if descriptor_index and any(value not in (None, -1) for value in arguments[descriptor_index:]):
            return
        for path, operation in zip(arguments, operations):  # noqa: B905
            if not isinstance(path, int):
                response = request_access(os.fsdecode(path), operation or classify_open(arguments[2]))
                reports_writes &= response != WRITES_OBSERVED
                if response == DENIED:
                    raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    sys.addaudithook(handle_event)
