"""`--detach` and `sweep stop`."""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from sweeps.errors import SweepError
from sweeps.storage.sweep_directory import SweepDirectory, format_path

STOP_TIMEOUT_SECONDS = 120


def detach_process(announce: Callable[[Path], None]) -> Callable[[Path], None]:
    """Fork, and return in the child a function to call with the sweep directory once the input is validated.

    Until that call the child writes to the terminal. The parent then passes the directory to `announce`, and exits.
    """
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(child, number))
        with os.fdopen(reader, "rb") as pipe:
            directory = pipe.read()
        if not directory:
            raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        announce(Path(os.fsdecode(directory)))
        raise SystemExit(0)
    os.close(reader)
    os.setsid()

    def release_parent(directory: Path) -> None:
        sys.stdout.flush()
        with SweepDirectory(directory).open_raw_log("driver.log") as log, Path(os.devnull).open("rb") as null_file:
            for descriptor, replacement in enumerate((null_file, log, log)):
                os.dup2(replacement.fileno(), descriptor)
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(os.fsencode(directory))

    return release_parent


def stop_sweep(sweep: SweepDirectory) -> bool:
    """Stop a running sweep, and return whether it was running. A file, unlike a signal, reaches any node."""
    if sweep.state != "running":
        return False
    sweep.stop_request_path.touch()
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while sweep.has_driver:
        if time.monotonic() > deadline:
            raise SweepError(
                f"Timed out after {STOP_TIMEOUT_SECONDS} s waiting for the driver of {format_path(sweep.path)} "
                "to exit. The stop request remains."
            )
        time.sleep(0.1)
    sweep.stop_request_path.unlink(missing_ok=True)
    return True
