"""Builds a trial's model by running the task's set-up again, for a trial that has no usable snapshot.

The set-up runs in a temporary working directory, and neither Python code nor `torch.save` may modify an existing file
outside it.
"""

import contextlib
import functools
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn

from sweeps.errors import SweepError
from sweeps.storage.state import TrialRecord
from sweeps.storage.sweep_directory import SweepDirectory
from sweeps.system.seeding import use_fixed_seeds
from sweeps.tasks.context import TrialContext
from sweeps.tasks.task import Task
from sweeps.tasks.trial import Parameters, Trial
from sweeps.trial.frames import get_user_frames, get_variables
from sweeps.trial.model_observer import find_modules
from sweeps.trial.rendezvous import run_as_single_rank
from sweeps.trial.rng_state import seed_everything
from sweeps.trial.weights import Weights, combine_models, select_models, unwrap_model

# Audit events that modify existing files, each with the number of leading arguments that are paths.
_MODIFYING_EVENTS = {"open": 1, "os.remove": 1, "os.truncate": 1, "os.rename": 2, "shutil.rmtree": 1}
_writable_directory: ContextVar[Path | None] = ContextVar("writable_directory", default=None)


class _ModelsBuilt(BaseException):
    """Unwinds the task's function. `args` holds the candidate modules."""


class _SetupContext(TrialContext):
    def iter_epochs(self, stateful_objects: dict[str, Any]) -> NoReturn:
        frames = get_user_frames(inspect.currentframe(), _run_setup.__code__)
        others = [part for module in find_modules(get_variables(frames)) for part in (module, *module.children())]
        raise _ModelsBuilt(
            combine_models(stateful_objects, None), *select_models(stateful_objects, None).values(), *others
        )

    def keep_model(self, model: Any, *, observes_calls: bool = True) -> NoReturn:
        raise _ModelsBuilt(model)


def _reject_modification(event: str, arguments: tuple[Any, ...]) -> None:
    if not (writable_directory := _writable_directory.get()) or event not in _MODIFYING_EVENTS:
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    for argument in arguments[: _MODIFYING_EVENTS[event]]:
        if not isinstance(argument, int):
            path = Path(os.fsdecode(argument)).resolve()
            is_output = (path.is_file() or path.is_dir()) and path.suffix != ".lock"
            if is_output and not path.is_relative_to(writable_directory):
                raise PermissionError(f"it would modify {path}")


def _save_if_permitted(save: Callable[..., None], obj: Any, f: Any, *arguments: Any, **keywords: Any) -> None:
    if isinstance(f, str | os.PathLike):  # torch opens the file in C++, without an audit event
        _reject_modification("os.truncate", (f,))
    save(obj, f, *arguments, **keywords)


@contextlib.contextmanager
def _isolate_setup(scratch_directory: Path) -> Iterator[None]:
    """Keep the set-up from changing this process or existing files, and from starting a W&B run."""
    _install_audit_hook()
    with contextlib.ExitStack() as stack, use_fixed_seeds(), contextlib.chdir(scratch_directory / "cwd"):
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(mock.patch.dict(os.environ, WANDB_MODE="disabled"))
        stack.enter_context(mock.patch.object(tempfile, "tempdir", str(scratch_directory)))
        if wandb := sys.modules.get("wandb"):  # the task may pass a mode of its own
            init = wandb.init
            stack.enter_context(mock.patch.object(wandb, "init", lambda *a, **k: init(*a, **k | {"mode": "disabled"})))
        stack.enter_context(mock.patch.object(torch, "save", functools.partial(_save_if_permitted, torch.save)))
        stack.callback(_writable_directory.reset, _writable_directory.set(scratch_directory))
        yield


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_reject_modification)


def _run_setup(sweep: SweepDirectory, trial: TrialRecord, task: Task, data: Any, scratch_directory: Path) -> list[Any]:
    epochs = sweep.config.epochs
    context = _SetupContext(epochs, Path(tempfile.mkdtemp(dir=scratch_directory)))
    params, device = Parameters(trial.params), torch.device("cpu")
    try:
        with _isolate_setup(scratch_directory), run_as_single_rank(sweep.run_config.ranks):
            seed_everything(trial.get_seed(sweep.config.seed))
            task.function(
                Trial(
                    number=trial.number,
                    params=params,
                    device=device,
                    data=data,
                    last_epoch=epochs,
                    context=context,
                    repeat=trial.repeat,
                )
            )
    except _ModelsBuilt as built:
        return [unwrap_model(module) for module in built.args if module is not None]
    return []


def _copy_input(filename: Any, working_directory: Path) -> bool:
    """Copy a relative path that the set-up missed from the real working directory. Return False if there is none."""
    source = Path(os.path.normpath(os.fsdecode(filename or "")))
    target = working_directory / source
    if source.is_absolute() or ".." in source.parts or target.exists() or not source.exists():
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    return True


def build_model_from_setup(
    sweep: SweepDirectory, trial: TrialRecord, task: Task, data: Any, weights: Weights
) -> nn.Module:
    """Run the task's function up to `trial.epochs` or `trial.keep`, and return the module that `weights` fits."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch_directory = Path(temporary).resolve()
        (scratch_directory / "cwd").mkdir()
        while True:
            try:
                modules = _run_setup(sweep, trial, task, data, scratch_directory)
                break
            except (FileNotFoundError, PermissionError) as error:
                if not _copy_input(error.filename, scratch_directory / "cwd"):
                    raise SweepError(f"running the task's set-up again failed ({error})") from error
    for module in modules:
        if module.state_dict().keys() == weights.keys():
            return module.cpu()
    raise SweepError("the task builds no model with these layers before its loop")
