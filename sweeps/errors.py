"""Exceptions that the command line prints as one message, without a traceback."""

import contextlib
import difflib
import errno
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from sweeps.tracebacks import find_root_cause


class SweepError(Exception):
    """The sweep cannot continue. `sweep_directory` is set if it had been created."""

    exit_status = 1
    sweep_directory: Path | None = None


class InputError(SweepError):
    """An option, a file or the task's code is invalid. The message gives the remedy."""

    exit_status = 2


class TrialUsageError(InputError):
    """The task's code uses the Trial API incorrectly."""


class EpochLimitError(InputError):
    """A task calls `trial.epochs`, and its `epochs` is missing or less than a searched number of epochs."""


class ProgramError(SweepError):
    """A swept program exited with a nonzero status."""

    def __init__(self, status: int, output: str) -> None:
        cause = find_root_cause(status, output)
        self.status, self.output = cause.exit_status, cause.output
        ending = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        super().__init__(f"The program {ending}: {cause.summary}")


class TrialsFailedError(SweepError):
    """The trials failed. They can be retried after the cause is fixed."""


class InsufficientResourcesError(InputError):
    """An option requests more GPUs or cores than exist. `valid_option` is a flag and a value that would work."""

    def __init__(self, option: str, requested_count: int, available_count: int, location: str) -> None:
        resource = {"gpus": "GPU", "cpus": "CPU core"}[option] + ("" if requested_count == 1 else "s")
        super().__init__(
            f"--{option} {requested_count} asks for {requested_count} {resource}, but {location} has "
            f"{available_count}. Use --{option} {available_count}."
        )
        self.valid_option = (f"--{option}", str(available_count))


class CheckpointWriteError(OSError):
    """A checkpoint could not be written. This does not count as a failure of the trial."""


@contextlib.contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """If the block fails, delete `path`. Raise CheckpointWriteError for an error of the file system."""
    try:
        yield
    except Exception as error:
        path.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps the OSError of a full disk
        if isinstance(cause, OSError) and not isinstance(cause, ConnectionError):
            raise CheckpointWriteError(cause.errno or errno.EIO, cause.strerror, str(path.parent)) from error
        raise


class TrialExit(BaseException):
    """Unwinds the training function. It is not an Exception, so that `except Exception` does not catch it."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the sweep. The message gives the command that resumes it."""

    exit_status = 130
    sweep_directory: Path | None = None


class AllocationExpired(Interrupted):
    """The Slurm job is about to reach its time limit."""

    exit_status = 75  # EX_TEMPFAIL, so that a batch script can distinguish it from a cancellation


def is_misspelled(name: str, reported_names: Iterable[str]) -> bool:
    """Return whether one of `reported_names` is so similar to `name` that one of them must be a typo."""
    return bool(difflib.get_close_matches(name, list(reported_names), cutoff=0.85))


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name closest to `name`, or lists them if none is close."""
    names = list(dict.fromkeys(valid_names))
    names_by_lower_case = {valid_name.lower(): valid_name for valid_name in names}
    if matches := difflib.get_close_matches(name.lower(), names_by_lower_case, n=1):
        return f"Did you mean '{names_by_lower_case[matches[0]]}'?"
    return f"Choose from: {', '.join(names[:40])}." if names else "There are none to choose from."


def make_missing_extra_error(extra: str, purpose: str) -> InputError:
    """Return an error whose pip command names the extra's packages, so that it needs no checkout of labsweep."""
    import importlib.metadata  # slow, and `--help` imports this module

    requirements = (line.partition(";") for line in importlib.metadata.requires("labsweep") or [])
    packages = [package for package, _, marker in requirements if f'"{extra}"' in marker]
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return InputError(f"{purpose} needs labsweep[{extra}]. To add it, run: {command}")
