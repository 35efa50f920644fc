"""Observes the system calls by which a program modifies files, before the kernel carries them out.

A seccomp filter suspends each such call until its listener responds. The filter is inherited by every descendant, so
it sees shells and native libraries alike. Reads are not affected. This prevents accidents and is no security boundary.
"""

import ctypes
import errno
import fcntl
import os
import re
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from sweeps.programs.site.labsweep_hooks.file_access import Operation, classify_open


class _Operand(NamedTuple):
    """The indices of a call's arguments. `operation` is None where the flags after the path determine it."""

    directory_index: int | None
    path_index: int
    operation: Operation | None


# Each call's number on x86-64 and on AArch64, and its operands.
_SYSTEM_CALLS: dict[str, tuple[int, int | None, list[_Operand]]] = {
    "open": (2, None, [_Operand(None, 0, None)]),
    "openat": (257, 56, [_Operand(0, 1, None)]),
    "openat2": (437, 437, [_Operand(0, 1, None)]),
    "creat": (85, None, [_Operand(None, 0, Operation.OVERWRITE)]),
    "truncate": (76, 45, [_Operand(None, 0, Operation.UPDATE)]),
    "mkdir": (83, None, [_Operand(None, 0, Operation.CREATE)]),
    "mkdirat": (258, 34, [_Operand(0, 1, Operation.CREATE)]),
    "link": (86, None, [_Operand(None, 1, Operation.CREATE)]),
    "linkat": (265, 37, [_Operand(2, 3, Operation.CREATE)]),
    "symlink": (88, None, [_Operand(None, 1, Operation.CREATE)]),
    "symlinkat": (266, 36, [_Operand(1, 2, Operation.CREATE)]),
    "unlink": (87, None, [_Operand(None, 0, Operation.REMOVE)]),
    "rmdir": (84, None, [_Operand(None, 0, Operation.REMOVE)]),
    "unlinkat": (263, 35, [_Operand(0, 1, Operation.REMOVE)]),
    "rename": (82, None, [_Operand(None, 0, Operation.REMOVE), _Operand(None, 1, Operation.REPLACE)]),
    "renameat": (264, 38, [_Operand(0, 1, Operation.REMOVE), _Operand(2, 3, Operation.REPLACE)]),
    "renameat2": (316, 276, [_Operand(0, 1, Operation.REMOVE), _Operand(2, 3, Operation.REPLACE)]),
}
_IS_X86 = os.uname().machine == "x86_64"
_CALLS_BY_NUMBER = {
    number: (name, operands)
    for name, (x86_number, arm_number, operands) in _SYSTEM_CALLS.items()
    if (number := x86_number if _IS_X86 else arm_number)
}
_AUDIT_ARCH, _SYS_SECCOMP = (0xC000003E, 317) if _IS_X86 else (0xC00000B7, 277)
_KERNEL_VERSION = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))

# From linux/bpf_common.h, linux/seccomp.h, linux/prctl.h and linux/fcntl.h.
_BPF_LOAD, _BPF_JUMP_IF_EQUAL, _BPF_JUMP_IF_SET, _BPF_RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_RET_ALLOW, _RET_USER_NOTIF = 0x7FFF0000, 0x7FC00000
_SET_MODE_FILTER, _FLAG_SPEC_ALLOW, _FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE_RECV = 1, 4, 8, 32
_IOCTL_NOTIF_RECV, _IOCTL_NOTIF_SEND, _NOTIF_FLAG_CONTINUE = 0xC0502100, 0xC0182101, 1
_PR_SET_NO_NEW_PRIVS, _AT_FDCWD, _PATH_MAX = 38, -100, 4096
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


def _compile_filter() -> bytes:
    allow, notify = (_BPF_RETURN, 0, 0, _RET_ALLOW), (_BPF_RETURN, 0, 0, _RET_USER_NOTIF)
    program = [(_BPF_LOAD, 0, 0, _ARCH_OFFSET), (_BPF_JUMP_IF_EQUAL, 1, 0, _AUDIT_ARCH), allow]
    program.append((_BPF_LOAD, 0, 0, _NUMBER_OFFSET))
    for number, (name, operands) in _CALLS_BY_NUMBER.items():
        branch = [notify]
        if name in ("open", "openat"):
            load_flags = (_BPF_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * (operands[0].path_index + 1))
            write_flags = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
            branch = [load_flags, (_BPF_JUMP_IF_SET, 0, 1, write_flags), notify, allow]
        program += [(_BPF_JUMP_IF_EQUAL, 0, len(branch), number), *branch]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])


def install_write_filter() -> int | None:
    """Install the filter in this process, which must have one thread.

    Returns:
        The listener's file descriptor, or None where the system does not support or permit the filter.
    """
    if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64") or _KERNEL_VERSION < (5, 5):
        return None
    libc, instructions = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(code := _compile_filter())
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(instructions))
    flags = _FLAG_NEW_LISTENER | _FLAG_SPEC_ALLOW | (_FLAG_WAIT_KILLABLE_RECV if _KERNEL_VERSION >= (5, 19) else 0)
    arguments = (*map(ctypes.c_long, (_SYS_SECCOMP, _SET_MODE_FILTER, flags)), program)
    listener = libc.syscall(*arguments)
    if listener < 0 and ctypes.get_errno() == errno.EACCES:  # required without CAP_SYS_ADMIN
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
        listener = libc.syscall(*arguments)
    return int(listener) if listener >= 0 else None


def _decode_call(pid: int, number: int, arguments: list[int]) -> list[tuple[str, Operation]]:
    name, operands = _CALLS_BY_NUMBER[number]
    accesses = []
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for directory_index, path_index, operation in operands:
            path = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, arguments[path_index]).partition(b"\0")[0])
            if not path.startswith("/"):
                descriptor = _AT_FDCWD if directory_index is None else ctypes.c_int(arguments[directory_index]).value
                base = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
                path = f"{os.readlink(f'/proc/{pid}/{base}')}/{path}"
            flags = arguments[path_index + 1]
            if name == "openat2":  # Its argument points to a structure that begins with the flags.
                flags = int.from_bytes(os.pread(memory.fileno(), 8, flags), sys.byteorder)
            accesses.append((path, operation or classify_open(flags)))
    return accesses


def handle_notification(listener: int, is_permitted: Callable[[str, Operation], bool]) -> bool:
    """Receive one suspended call, and let it continue if `is_permitted` returns True for each of its paths.

    Returns:
        Whether the call's arguments could be read.
    """
    try:
        notification = fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, bytes(_NOTIFICATION.size))
    except (FileNotFoundError, InterruptedError):  # A signal has interrupted the caller.
        return False
    identifier, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
    try:
        accesses = _decode_call(pid, number, arguments)
    except (OSError, OverflowError):  # The caller has exited, or the kernel will reject its arguments too.
        accesses = []
    error, flags = (0, _NOTIF_FLAG_CONTINUE) if all(is_permitted(*each) for each in accesses) else (-errno.EROFS, 0)
    try:
        fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, _RESPONSE.pack(identifier, 0, error, flags))
    except FileNotFoundError:
        return False
    return bool(accesses)
