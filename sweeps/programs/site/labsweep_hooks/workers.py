"""Controls how `multiprocessing` starts a trial's worker processes, such as those of a DataLoader or a Pool.

The default start method becomes fork, so a worker has the trial's code and libraries without importing them. Code that
selects spawn or forkserver gets that method, and an initializer restores the trial's code in each new interpreter.

Each function registers its undo steps with `cleanup`. `multiprocessing` is imported late, as a program may not need it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .seeding import seed_generators

OMP_PAUSE_SOFT = 1
INTERPRETER_COMMANDS = ("multiprocessing.spawn", "multiprocessing.forkserver")
PRELUDE = """\
import pickle, sys
with open({descriptor}, "rb") as file:
    sys.path[:] = pickle.load(file)
    steps = pickle.load(file)
for step in steps:
    step()
"""

_worker_seed: int | None = None  # Set in a worker process, so that its own workers get distinct seeds.


def get_selected_start_method() -> str | None:
    """Return this process's start method, or None for the default, which the first lock or queue selects implicitly."""
    import multiprocessing

    start_method = multiprocessing.get_start_method(allow_none=True)
    return None if start_method == multiprocessing.get_all_start_methods()[0] else start_method


def reset_start_method(cleanup: contextlib.ExitStack, start_method: str | None = None) -> None:
    """Select `start_method`. With None, `set_start_method` is still allowed, and fork replaces a forkserver default."""
    import multiprocessing

    context: Any = multiprocessing.context._default_context
    cleanup.callback(vars(context).update, dict(vars(context)))
    if context._default_context.get_start_method() == "forkserver":
        context._default_context = multiprocessing.get_context("fork")
    multiprocessing.set_start_method(start_method, force=True)


def install_worker_hooks(
    cleanup: contextlib.ExitStack,
    get_seed_key: Callable[[], bytes],
    initializer: Callable[[], object] | None = None,
    *,
    imports_main: bool = True,
) -> None:
    """Give each worker a repeatable seed of its own, and prepare the workers that start in a new interpreter.

    Args:
        cleanup: Receives the undo steps.
        get_seed_key: Returns the bytes from which the next worker's seed is derived.
        initializer: A picklable function, called in each new interpreter before `multiprocessing` takes control.
        imports_main: Whether a new interpreter imports this process's main module, as it does by default.
    """
    from multiprocessing import process, spawn, util

    hooks = _WorkerHooks(get_seed_key, initializer, imports_main)
    _wrap_function(cleanup, process.BaseProcess, "start", hooks.start_process)
    _wrap_function(cleanup, spawn, "get_preparation_data", hooks.get_preparation_data)
    _wrap_function(cleanup, util, "spawnv_passfds", hooks.start_interpreter)
    util.register_after_fork(hooks, _WorkerHooks.seed_forked_worker)  # The registry holds `hooks` weakly.
    _isolate_forkserver(cleanup)


def seed_worker(seed: int) -> None:
    global _worker_seed
    _worker_seed = seed
    seed_generators(seed)


class _SeedOnUnpickle:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return seed_worker, (self._seed,)


class _WorkerHooks:
    def __init__(
        self, get_seed_key: Callable[[], bytes], initializer: Callable[[], object] | None, imports_main: bool
    ) -> None:
        import threading

        self._get_seed_key, self._initializer, self._imports_main = get_seed_key, initializer, imports_main
        self._seed_key, self._worker_count = b"", 0
        self._starting = threading.local()  # Has `seed` while the thread is starting a worker.

    def start_process(self, start: Callable[..., None], process: Any) -> None:
        import hashlib

        seed_key = self._get_seed_key()
        # The count restarts with each new key, so a trial that resumes from a checkpoint derives the same seeds.
        self._worker_count = self._worker_count + 1 if seed_key == self._seed_key else 1
        self._seed_key = seed_key
        digest = hashlib.sha256(seed_key + f"{_worker_seed} {self._worker_count}".encode()).digest()
        self._starting.seed = int.from_bytes(digest[:4], "big")
        _stop_openmp_threads()
        try:
            start(process)
        finally:
            del self._starting.seed

    def seed_forked_worker(self) -> None:
        if hasattr(self._starting, "seed"):
            seed_worker(self._starting.seed)

    def get_preparation_data(self, get_data: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        data = get_data(name)
        if not self._imports_main:
            data = {key: value for key, value in data.items() if not key.startswith("init_main_from_")}
        if hasattr(self._starting, "seed"):
            data["labsweep_seed"] = _SeedOnUnpickle(self._starting.seed)
        return data

    def start_interpreter(self, start: Callable[..., int], path: Any, arguments: list[Any], descriptors: Any) -> int:
        """Prepend PRELUDE to the `-c` command of a spawned worker or a forkserver."""
        import pickle
        import tempfile

        command_index = arguments.index("-c") + 1 if "-c" in arguments else None
        if command_index is None or not any(name in arguments[command_index] for name in INTERPRETER_COMMANDS):
            return start(path, arguments, descriptors)
        steps: list[Callable[[], object]] = [functools.partial(seed_worker, getattr(self._starting, "seed", 0))]
        if self._initializer:
            steps.append(self._initializer)
        with tempfile.TemporaryFile() as file:
            pickle.dump(sys.path, file)
            pickle.dump(steps, file)
            file.seek(0)
            arguments, prelude = list(arguments), PRELUDE.format(descriptor=file.fileno())
            arguments[command_index] = f"exec({prelude!r}, {{}}); {arguments[command_index]}"
            return start(path, arguments, [*descriptors, file.fileno()])


def _wrap_function(cleanup: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route `owner.name` through `wrapper`. A forked program's wrapper replaces the one inherited from its trial."""
    current_function = getattr(owner, name)
    original_function = getattr(current_function, "_labsweep_original", current_function)

    def call_wrapper(*arguments: Any) -> Any:
        return wrapper(original_function, *arguments)

    call_wrapper._labsweep_original = original_function  # type: ignore[attr-defined]
    cleanup.callback(setattr, owner, name, current_function)
    setattr(owner, name, call_wrapper)


def _isolate_forkserver(cleanup: contextlib.ExitStack) -> None:
    """Give the trial its own forkserver, if it starts one: that process holds the trial's code."""
    import signal
    from multiprocessing import forkserver

    server: Any = forkserver._forkserver

    def stop_server() -> None:
        if server._forkserver_pid:
            with contextlib.suppress(OSError):  # The kill is needed because it would wait for persistent workers.
                os.kill(server._forkserver_pid, signal.SIGKILL)
                server._stop()

    cleanup.callback(vars(server).update, dict(vars(server)))
    cleanup.callback(stop_server)
    vars(server).update(vars(forkserver.ForkServer()), _preload_modules=server._preload_modules)


def _stop_openmp_threads() -> None:
    """Stop GNU OpenMP's thread pool, for which a forked child would wait forever. The next parallel region restarts it.

    Wheels bundle their own copies of the library under different file names.
    """
    if sys.platform != "linux":
        return
    import ctypes

    mappings = Path("/proc/self/maps").read_bytes().splitlines()
    for library_path in {mapping.split(maxsplit=5)[-1] for mapping in mappings if b"/libgomp" in mapping}:
        with contextlib.suppress(OSError, AttributeError):  # The file was deleted, or predates OpenMP 5.
            ctypes.CDLL(os.fsdecode(library_path), os.RTLD_NOLOAD).omp_pause_resource_all(OMP_PAUSE_SOFT)
