"""Applies the `multiprocessing` hooks to the worker processes that a Python task starts."""

import contextlib
import json
import os
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sweeps.programs.site.labsweep_hooks.workers import install_worker_hooks, reset_start_method
from sweeps.tasks.sources import freeze_sources


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """How a worker that starts by spawn or forkserver obtains the task's code.

    Attributes:
        start_method: The method that the user's code selected before the trial started, if any.
        import_task: A picklable function. With None, the worker imports the main module, as it does by default.
        root: The directory to which the keys of `sources` are relative.
        sources: The task's source files as they were when it was loaded.
    """

    start_method: str | None = None
    import_task: Callable[[], object] | None = None
    root: Path = Path()
    sources: Mapping[str, bytes] = field(default_factory=dict)

    def initialize_interpreter(self) -> None:
        freeze_sources(self.root, self.sources)
        if self.import_task:
            self.import_task()


@contextlib.contextmanager
def configure_workers(setup: WorkerSetup) -> Iterator[None]:
    """Configure `multiprocessing` for a trial, and restore its previous state on exit."""
    with contextlib.ExitStack() as cleanup:
        reset_start_method(cleanup, setup.start_method)
        install_worker_hooks(cleanup, _get_seed_key, setup.initialize_interpreter, imports_main=not setup.import_task)
        yield


def _get_seed_key() -> bytes:
    """Return the global generators' states, which checkpoints restore. Drawing a seed would advance them."""
    import numpy as np
    import torch

    states = [random.getstate(), np.random.get_state(legacy=False), os.environ.get("RANK")]
    return json.dumps(states, default=np.ndarray.tolist).encode() + torch.get_rng_state().numpy().tobytes()
