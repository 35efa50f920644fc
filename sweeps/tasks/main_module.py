"""Recreates, in another process, the classes and functions that a script or notebook defined in `__main__`.

cloudpickle sends them by value, but `multiprocessing` pickles them by name, so they must be bound in `__main__`.
"""

import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle


class DefinitionPickler(cloudpickle.Pickler):
    """Pickles an object together with the definitions from `__main__` that it references."""

    def dump_with_definitions(self, obj: Any) -> None:
        """Write the pair `(obj, definitions)`. The dictionary is filled while `obj` is being pickled."""
        self._definitions: dict[str, Any] = {}
        self.dump((obj, self._definitions))

    def reducer_override(self, obj: Any) -> Any:
        is_from_main = issubclass(type(obj), type | types.FunctionType) and obj.__module__ == "__main__"
        if is_from_main and vars(sys.modules["__main__"]).get(name := obj.__qualname__) is obj:
            self._definitions[name] = obj
        return super().reducer_override(obj)


def replace_main_module() -> types.ModuleType:
    """Install an empty `__main__`, also under the name that spawned workers use for it."""
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module = types.ModuleType("__main__")
    return module


def bind_definitions(definitions: Mapping[str, Any]) -> None:
    for name, definition in definitions.items():
        vars(sys.modules["__main__"]).setdefault(name, definition)


class CurrentDefinitions:
    """Unpickles as a pickle of the definitions that were bound when it was pickled: a task's data adds some late."""

    def __reduce__(self) -> tuple[Any, ...]:
        definitions = {name: obj for name, obj in vars(sys.modules["__main__"]).items() if not name.startswith("__")}
        return bytes, (cloudpickle.dumps(definitions),)


def restore_main_module(pickled_task: bytes, pickled_definitions: Any) -> None:
    """Prepare `__main__` in a new interpreter. Loading the task imports its libraries, once for a whole forkserver."""
    pickle.loads(pickled_task)
    replace_main_module()
    bind_definitions(pickle.loads(pickled_definitions))
