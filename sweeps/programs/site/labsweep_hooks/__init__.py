"""Runs inside a swept program, whose interpreter may differ from labsweep's. It needs only the standard library."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from . import seeding, workers
from .imports import call_when_imported

SEED_VARIABLE = "LABSWEEP_SEED"
FILES_VARIABLE = "LABSWEEP_FILES"  # JSON with the trial's workspace. `command.sh` does not set it.


def _start_post_mortem(*error: Any) -> None:
    import pdb

    sys.__excepthook__(*error)
    pdb.post_mortem(error[2])


def _seed_program(seed: int) -> None:
    """Seed each rank's first interpreter. Those that it starts itself must not repeat its numbers."""
    rank, seed_key = int(os.environ.get("RANK") or 0), os.urandom(16)
    if os.environ.get("LABSWEEP_SEEDED") != (launch := f"rank {os.environ.get('RANK')}"):
        os.environ["LABSWEEP_SEEDED"] = launch
        seed_key = f"{seed} {rank}".encode()
        seeding.seed_generators((seed + rank) % 2**32)
        seeding.ignore_draws_by_imports()

    def configure_workers(_: object) -> None:
        cleanup = contextlib.ExitStack()  # Never closed: the hooks stay until the program exits.
        workers.reset_start_method(cleanup)
        workers.install_worker_hooks(cleanup, lambda: seed_key)

    call_when_imported("multiprocessing", configure_workers)


def install_hooks() -> None:
    """Install the hooks that the environment variables ask for."""
    if FILES_VARIABLE in os.environ:
        from . import file_access, observers, relocation

        settings = json.loads(os.environ[FILES_VARIABLE])
        relocation.relocate_imports(settings["project_directory"], settings["workspace_root"])
        file_access.report_file_accesses(settings["address"], settings["start_time"], settings["workspace_root"])
        observers.install_observers()
    if SEED_VARIABLE in os.environ:
        _seed_program(int(os.environ[SEED_VARIABLE]))
    if os.environ.get("LABSWEEP_PDB"):
        sys.excepthook = _start_post_mortem
