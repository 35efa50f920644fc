"""Imports as much as is safe before a fork: the task's file, or else its libraries, or else nothing."""

import contextlib
import ctypes
import functools
import importlib
import os
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from sweeps.protocol.messages import TaskSource
from sweeps.storage.format_v1 import use_format
from sweeps.tasks.loader import find_task, load_task_file
from sweeps.tasks.main_module import CurrentDefinitions, bind_definitions, restore_main_module
from sweeps.tasks.sources import freeze_sources, is_library
from sweeps.tasks.task import Task
from sweeps.tasks.task_workers import WorkerSetup

FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # pyarrow's, which pandas imports
# Every trial needs these. Most import torch or NumPy, which must load after the task's file.
TRIAL_MODULES = (
    "sweeps.trial.loop",
    "sweeps.protocol.shared_data",
    "multiprocessing.forkserver",
    "torch.utils.serialization",
)


@dataclass(frozen=True, kw_only=True)
class Preload:
    task: bool = False
    libraries: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # set by the task; libraries may read it on import


def _load_task(source: TaskSource) -> tuple[Task, WorkerSetup]:
    file, root = Path(source.file or ""), Path(source.root or "")
    if source.registered:
        task, setup = (
            find_task(source.registered).task,
            WorkerSetup(import_task=functools.partial(find_task, source.registered)),
        )
    elif source.pickled:
        sys.path[:0] = [str(file.parent), str(root)] if file.suffix == ".py" else []
        (task, start_method), definitions = pickle.loads(source.pickled)
        bind_definitions(definitions)
        setup = WorkerSetup(
            start_method=start_method,
            import_task=functools.partial(restore_main_module, source.pickled, CurrentDefinitions()),
        )
    else:
        assert source.file and source.root
        with use_format(source.format):
            found = load_task_file(file, source.attribute, root, source.sources[file.relative_to(root).as_posix()])
        task, setup = found.task, found.worker_setup
    return task, replace(setup, root=root, sources=source.sources)


def _close_nvml() -> None:
    """torch opens NVML to count GPUs and never closes it. Its open device files would look like a CUDA context."""
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1", os.RTLD_NOLOAD)
        for _ in range(1000):  # NVML counts references
            if nvml.nvmlShutdown():
                break


def _list_open_files() -> set[str]:
    _close_nvml()
    return {os.path.realpath(path) for path in Path("/dev/fd").iterdir() if path.exists()} | {
        str(psutil.Process().num_fds())
    }


def _is_forkable() -> bool:
    """Threads and CUDA do not survive a fork, and a child process would be shared by all trials."""
    if not (child := os.fork()):  # OpenBLAS ends its threads at a fork, and starts them again when they are needed
        os._exit(0)
    os.waitpid(child, 0)
    threads = [path.read_text(encoding="utf-8").strip() for path in Path("/proc/self/task").glob("*/comm")]
    count = sum(name not in FORK_SAFE_THREADS for name in threads) if threads else threading.active_count()
    uses_cuda = any(name.startswith(("/dev/nvidia", "/dev/dxg", "/dev/kfd")) for name in _list_open_files())
    return count == 1 and not uses_cuda and not psutil.Process().children()


def preload_modules(source: TaskSource, plan: Preload) -> Callable[[], tuple[Task, WorkerSetup]] | Preload:
    """Return the function that loads the task or, if forking is now unsafe, the plan for a new fork server."""
    load = functools.cache(functools.partial(_load_task, source))
    freeze_sources(Path(source.root or ""), source.sources)
    if plan == Preload():
        return load
    modules, environment, files = set(sys.modules), dict(os.environ), _list_open_files()
    os.environ |= plan.environment
    for name in plan.libraries:
        with contextlib.suppress(Exception):  # the trial's own import reports the error
            importlib.import_module(name)
    if plan.task:
        task, _ = load()
        task.warm_up()
    imported = [name for name in sys.modules if name not in modules and name.isidentifier() and is_library(name)]
    changed = dict(os.environ.items() - environment.items())
    shares_files = plan.task and _list_open_files() != files  # all trials would share the file offset

    from sweeps.trial.threads import warm_up

    for name in TRIAL_MODULES:
        importlib.import_module(name)
    warm_up(imports_optimizers="torch" in imported)
    if shares_files or not _is_forkable():
        return Preload(libraries=imported, environment=changed) if plan.task else Preload()
    if not plan.task:
        os.environ.clear()
        os.environ |= environment
    return load
