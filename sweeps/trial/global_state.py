"""The module and class attributes that a running function can name, in the user's code or in a library."""

import contextlib
import io
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from sweeps.tasks.sources import is_library
from sweeps.trial.libraries import is_trusted_library

Namespace = Mapping[str, Any]


def find_named_attributes(frame: types.FrameType, *, with_globals: bool) -> Iterator[tuple[str, Namespace, str]]:
    """Yield the owner's name, its namespace and the attribute's name, also for attributes that do not exist yet."""
    code = frame.f_code
    names = [name for name in code.co_names if not name.startswith("__")]
    local_values = dict(frame.f_locals)
    pending: list[Any] = [*local_values.values(), *(frame.f_globals.get(name) for name in names)]
    if code.co_argcount:
        pending.append(type(local_values.get(code.co_varnames[0])))  # the class of `self`
    if with_globals:
        yield from ((frame.f_globals.get("__name__", ""), frame.f_globals, name) for name in names)
    visited_ids = set()
    while pending:
        owner = pending.pop()
        is_class = issubclass(type(owner), type) and not is_trusted_library(str(owner.__module__))
        if id(owner) in visited_ids or not (is_class or issubclass(type(owner), types.ModuleType)):
            continue
        visited_ids.add(id(owner))
        namespace = vars(owner)
        yield from ((owner.__name__, namespace, name) for name in names)
        pending += [namespace.get(name) for name in names]
        if is_class:
            pending += owner.__bases__


def get_attribute_state(namespace: Namespace, name: str) -> Any:
    """Return what to digest for the attribute. It is None for code and streams, which imports add at any time."""
    value = namespace.get(name)
    if type(value) is types.FunctionType and is_library(module_name := value.__module__ or ""):
        if is_trusted_library(module_name):
            return None
        closure = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                closure.append(cell.cell_contents)
        return closure, value.__defaults__, value.__kwdefaults__, vars(value)
    if value is sys.modules or issubclass(type(value), types.ModuleType | type | io.IOBase):
        return None
    return value
