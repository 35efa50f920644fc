"""Reads the variables of the task's running functions."""

import inspect
import types
from typing import Any

from sweeps.tasks.sources import is_library
from sweeps.trial.digests import is_logging_module, iter_named_globals


def get_user_frames(frame: types.FrameType | None, entry_code: types.CodeType) -> list[types.FrameType]:
    """Return `frame` and its callers below `entry_code`, except those of this package and of logging libraries."""
    frames = []
    while frame and frame.f_code is not entry_code:
        module_name = frame.f_globals.get("__name__", "")
        if not (is_logging_module(module_name) and is_library(module_name)):
            frames.append(frame)
        frame = frame.f_back
    return frames


def get_variables(frames: list[types.FrameType]) -> dict[str, Any]:
    """Return the locals of `frames` and the globals that they name. A duplicate name gets the prefix `^`."""
    variables: dict[str, Any] = {}
    for frame in frames:
        local_variables = frame.f_locals
        for name, value in {**dict(iter_named_globals(frame.f_code, frame.f_globals)), **local_variables}.items():
            while name in variables:
                name = f"^{name}"
            variables[name] = value
        if type(local_variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            local_variables.clear()  # before Python 3.13 this is a copy, which would keep the last batch in memory
    return variables
