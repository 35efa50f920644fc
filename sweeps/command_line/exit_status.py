"""Conversion of errors and signals to one message and an exit status."""

import contextlib
import gc
import shlex
import sys
from collections.abc import Iterator

from sweeps.errors import InsufficientResourcesError, Interrupted, SweepError
from sweeps.system.signals import handle_interrupts

ARGUMENTS = sys.argv[1:]  # cli.main clears sys.argv


def _format_command_with(flag: str, value: str) -> str:
    """Return the user's command line with `flag` set to `value`."""
    arguments = []
    for argument in ARGUMENTS:
        arguments += argument.split("=", 1) if argument.startswith(f"{flag}=") else [argument]
    index = arguments.index(flag) if flag in arguments else len(arguments)
    return shlex.join(["sweep", *arguments[:index], flag, value, *arguments[index + 2 :]])


def _format_error(error: SweepError | OSError) -> str:
    if isinstance(error, OSError):
        reason = error.strerror or str(error)
        return f"{reason}: {error.filename}" if error.filename else reason
    if isinstance(error, InsufficientResourcesError):
        return f"{error}\nThis would work: {_format_command_with(*error.valid_option)}"
    return str(error)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a SweepError, an OSError or an interruption without a traceback, and exit with its status."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot encode
    with handle_interrupts():
        try:
            yield
        except (SweepError, Interrupted, OSError) as error:
            from sweeps import console

            if isinstance(error, Interrupted):
                console.log_info(str(error) or "Interrupted.")
            else:
                console.log_info(f"Error: {_format_error(error)}", "red")
            raise SystemExit(getattr(error, "exit_status", 1)) from None
        finally:
            gc.freeze()  # skips half a second of collecting torch's objects at exit
