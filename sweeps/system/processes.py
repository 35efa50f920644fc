"""Ends this process and its descendants. No other process is ever signaled."""

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import multiprocessing.util
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

PR_SET_CHILD_SUBREAPER = 36


def enable_subreaper() -> None:
    """On Linux, become the parent of orphaned descendants, so that `kill_descendants` finds them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_socket_directory(directory: Path) -> None:
    """Set multiprocessing's temporary directory, once. DataLoader workers hang if a socket's path is too long."""
    previous, tempfile.tempdir = tempfile.tempdir, str(directory)
    multiprocessing.util.get_temp_dir()
    tempfile.tempdir = previous


def _kill_repeatedly(list_processes: Callable[[], list[psutil.Process]]) -> None:
    """Kill the listed processes until none is alive, since one may be starting another."""
    for _ in range(100):
        has_killed, processes = False, []
        with contextlib.suppress(psutil.Error):
            processes = list_processes()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    has_killed = True
        if not has_killed:
            return


def kill_descendants(ancestor: psutil.Process) -> None:
    _kill_repeatedly(lambda: ancestor.children(recursive=True))


def kill_session(session_id: int) -> None:
    """Kill the processes of a session that we created. The kernel does not reuse its id while it has a member."""

    def list_members() -> list[psutil.Process]:
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == session_id:
                    members.append(psutil.Process(pid))
        return members

    _kill_repeatedly(list_members)


def exit_with_descendants() -> NoReturn:
    """Kill and reap all descendants, then exit."""
    kill_descendants(psutil.Process())
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def wait_or_kill(process: psutil.Popen, timeout_seconds: float) -> None:
    """Wait for a process that was asked to exit. After `timeout_seconds`, kill it and its descendants."""
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(timeout=timeout_seconds)
        return
    with contextlib.suppress(psutil.Error):
        kill_descendants(process)
        process.kill()
    process.wait()


def list_descendants() -> list[psutil.Process]:
    """Return all descendants. If there is no child, `waitid` raises, which avoids scanning the process table."""
    with contextlib.suppress(ChildProcessError):
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return psutil.Process().children(recursive=True)
    return []


def clear_exit_handlers() -> None:
    """In a forked child, discard the exit handlers of the parent, whose resources other children share."""
    atexit._clear()
    # It joins this process's own workers and unlinks their semaphores, and skips what another process registered.
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def terminate_joinable_workers() -> None:
    """Terminate the non-daemon workers, which the exit handlers would join. An interrupted task never stops them."""
    for worker in multiprocessing.active_children():
        if not worker.daemon:
            worker.terminate()


def run_exit_handlers() -> None:
    """Run the interpreter's exit steps, except unloading modules, which takes half a second with torch."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    logging.shutdown()
    gc.collect()
    files = [obj for obj in gc.get_objects() if issubclass(type(obj), io.TextIOWrapper | io.BufferedIOBase)]
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            file.flush()
    kill_children()


def kill_children() -> None:
    if list_descendants():
        kill_descendants(psutil.Process())
