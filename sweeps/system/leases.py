"""Lease files, through which the sweeps on one machine announce the cores and GPUs that they can use.

A lease is live while its process holds a POSIX write lock on it. Unlike `flock`, that lock needs write access, so no
other account can keep a lease alive, and a forked child does not inherit it. Other accounts' files are untrusted.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import pwd
import re
import stat
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeps import console

DIRECTORY_VARIABLE = "LABSWEEP_LEASE_DIR"
FILE_PREFIX = "labsweep-lease-"
MAX_LEASE_BYTES = 2**16
MAX_LEASES_PER_ACCOUNT = 64  # of another account
MAX_NAME_LENGTH = 60
HEARTBEAT_TIMEOUT_SECONDS = 60  # after which a suspended sweep loses its share

# By device and inode. Closing any other descriptor of such a file would release this process's lock.
_locked_descriptors: dict[tuple[int, int], int] = {}


@dataclass(frozen=True)
class Claim:
    """A request for up to `group_count` groups, each of `group_size` consecutive elements of `ids`."""

    ids: tuple[str, ...] = ()
    group_size: int = 1
    group_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Lease:
    uid: int = field(default_factory=os.geteuid)  # read from the file's owner, never from its content
    pid: int = field(default_factory=os.getpid)
    start_time_ns: int = field(default_factory=time.time_ns)
    name: str = ""
    cores: Claim = Claim()
    gpus: Claim = Claim()
    held_ids: tuple[str, ...] = ()  # its share, and what its jobs still occupy of an earlier share


def get_account_name(uid: int) -> str:
    """Return the account's name, or `uid` if it has no name on this machine."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def get_lease_directory() -> Path:
    """Root owns both defaults, and they are sticky, so no account can delete or replace another's lease."""
    return Path(os.environ.get(DIRECTORY_VARIABLE) or ("/dev/shm" if Path("/dev/shm").is_dir() else "/tmp")).absolute()


def list_core_ids(usable_count: int) -> tuple[str, ...]:
    """Return an id for each usable core. Under a quota, they equal only the ids in the same cgroup and Slurm job."""
    affinity = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(usable_count))
    if usable_count >= len(affinity):
        return tuple(map(str, affinity))
    scope = hashlib.sha256(os.environ.get("SLURM_JOB_ID", "").encode())
    with contextlib.suppress(OSError):
        scope.update(Path("/proc/self/cgroup").read_bytes())
    return tuple(f"{scope.hexdigest()[:8]}:{index}" for index in range(usable_count))


def _parse_ids(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(element, str) for element in value):
        raise ValueError("ids must be a list of strings")
    return tuple(dict.fromkeys(value))


def _parse_integer(value: Any, minimum: int = 0) -> int:
    if not isinstance(value, int) or not minimum <= value < 2**63:
        raise ValueError(f"expected a 64-bit integer of at least {minimum}")
    return value


def _parse_claim(record: Any) -> Claim:
    return Claim(
        _parse_ids(record["ids"]), _parse_integer(record["group_size"], 1), _parse_integer(record["group_count"])
    )


def _parse_lease(content: bytes, uid: int) -> Lease:
    record = json.loads(content)
    return Lease(
        uid=uid,
        pid=_parse_integer(record["pid"]),
        start_time_ns=_parse_integer(record["start_time_ns"]),
        name=re.sub(r"[^\w.+=-]", "_", record["name"][:MAX_NAME_LENGTH]),
        cores=_parse_claim(record["cores"]),
        gpus=_parse_claim(record["gpus"]),
        held_ids=_parse_ids(record["held_ids"]),
    )


def _is_write_locked(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False


def _read_lease(path: Path, status: os.stat_result) -> Lease | None:
    """Return the lease at `path` if it is live. Delete it if it is this account's and its process has exited."""
    with contextlib.ExitStack() as cleanup:
        if (descriptor := _locked_descriptors.get((status.st_dev, status.st_ino))) is None:
            cleanup.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
            if not os.path.samestat(status, os.fstat(descriptor)):
                return None
            if not _is_write_locked(descriptor):
                if status.st_uid == os.geteuid():
                    path.unlink()
                return None
        if time.time() - status.st_mtime > HEARTBEAT_TIMEOUT_SECONDS:
            return None
        return _parse_lease(os.pread(descriptor, MAX_LEASE_BYTES, 0), status.st_uid)


def read_leases(directory: Path, excluded_path: Path | None = None) -> list[Lease]:
    """Return the live leases in `directory`. A file that is unreadable or malformed is ignored."""
    leases: list[Lease] = []
    lease_counts: Counter[int] = Counter()
    for path in sorted(set(directory.glob(f"{FILE_PREFIX}*")) - {excluded_path}):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            status = path.lstat()
            is_within_limit = status.st_uid == os.geteuid() or lease_counts[status.st_uid] < MAX_LEASES_PER_ACCOUNT
            if stat.S_ISREG(status.st_mode) and is_within_limit and (lease := _read_lease(path, status)):
                leases.append(lease)
                lease_counts[lease.uid] += 1
    return leases


class LeaseFile:
    """This sweep's lease. If the file cannot be written, the sweep warns once and continues."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._directory = get_lease_directory()
        self._path: Path | None = None
        self._descriptor: int | None = None
        self._cleanup = contextlib.ExitStack()
        self._has_warned = False
        self.update_lease()

    def _create_file(self) -> int:
        """Lock the file before it gets its name, since a reader deletes an unlocked lease."""
        self.close()
        self._directory.mkdir(parents=True, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(prefix=f".{FILE_PREFIX}", dir=self._directory)
        self._path = self._directory / Path(temporary_path).name.removeprefix(".")
        self._cleanup.callback(os.close, descriptor)
        self._cleanup.callback(Path(temporary_path).unlink, missing_ok=True)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.fchmod(descriptor, 0o644)
        status = os.fstat(descriptor)
        _locked_descriptors[status.st_dev, status.st_ino] = descriptor
        self._cleanup.callback(_locked_descriptors.pop, (status.st_dev, status.st_ino))
        Path(temporary_path).rename(self._path)
        self._cleanup.callback(self._path.unlink, missing_ok=True)
        return descriptor

    def update_lease(self, **changes: Any) -> None:
        """Write the lease with `changes`. Each write is also its heartbeat."""
        self.lease = replace(self.lease, **changes)
        try:
            if self._descriptor is None or not os.fstat(self._descriptor).st_nlink:  # systemd deletes it at logout
                self._descriptor = self._create_file()
            content = json.dumps(self.lease, default=vars).encode()
            os.pwrite(self._descriptor, content.ljust(os.fstat(self._descriptor).st_size), 0)
        except OSError as error:
            if not self._has_warned:
                console.log_warning(
                    f"Other sweeps will not leave this one a share: cannot write to {self._directory} "
                    f"({error.strerror}). Set {DIRECTORY_VARIABLE} to a writable directory."
                )
            self._has_warned = True

    def read_other_leases(self) -> list[Lease]:
        return read_leases(self._directory, self._path)

    def close(self) -> None:
        self._descriptor = None
        with contextlib.suppress(OSError):
            self._cleanup.close()
