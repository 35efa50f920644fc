"""Terminal handling for `sweep debug`: redaction of the trial's output, tracebacks and the debugger."""

import contextlib
import os
import pdb
import subprocess
import sys
import termios
import traceback
import tty
from bdb import BdbQuit
from collections.abc import Iterator

from sweeps.errors import SweepError
from sweeps.redaction import get_redactor

FILTER_EXIT_TIMEOUT_SECONDS = 2  # a process that the trial has left running keeps the filter's input open


@contextlib.contextmanager
def _filter_descriptors(descriptors: list[int]) -> Iterator[None]:
    """Route `descriptors`, which share one file, through a filter process. Unlike a thread, it survives a crash."""
    original = os.dup(descriptors[0])
    read_end, write_end = os.openpty() if os.isatty(original) else os.pipe()
    if os.isatty(original):
        tty.setraw(write_end)
        termios.tcsetwinsize(write_end, termios.tcgetwinsize(original))
    command = [sys.executable, "-P", "-m", "sweeps.redaction"]
    process = subprocess.Popen(command, stdin=read_end, stdout=original, stderr=original, start_new_session=True)
    for descriptor in descriptors:
        os.dup2(write_end, descriptor)
    os.close(read_end)
    os.close(write_end)
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        for descriptor in descriptors:
            os.dup2(original, descriptor)
        os.close(original)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(FILTER_EXIT_TIMEOUT_SECONDS)


@contextlib.contextmanager
def redact_file_descriptors() -> Iterator[None]:
    """Redact what the trial's subprocesses and native code print, which bypasses `sys.stdout` and `sys.stderr`."""
    with contextlib.ExitStack() as cleanup:
        if get_redactor().has_secrets:
            for descriptors in [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]]:
                cleanup.enter_context(_filter_descriptors(descriptors))
        yield


@contextlib.contextmanager
def print_full_tracebacks(post_mortem: bool) -> Iterator[None]:
    """Print the traceback of an exception in the task's code and, if `post_mortem`, open pdb on it."""
    if post_mortem:
        os.environ["LABSWEEP_PDB"] = "1"  # a swept program opens the debugger in its own process
    try:
        yield
    except BdbQuit:
        raise SystemExit(1) from None
    except Exception as error:
        # A SweepError needs no traceback, unless it wraps an exception from the task and `post_mortem` is set.
        cause = error.__cause__ if isinstance(error, SweepError) else error
        if cause is None or (isinstance(error, SweepError) and not post_mortem):
            raise
        traceback.print_exception(cause)
        if post_mortem:
            pdb.post_mortem(cause.__traceback__)
        raise SystemExit(getattr(error, "exit_status", 1)) from None
