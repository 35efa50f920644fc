"""`Trainer(callbacks=[sweeps.LightningCallback(trial)])`, for the packages `lightning` and `pytorch_lightning`."""

import functools
import importlib
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sweeps.errors import make_missing_extra_error
from sweeps.tasks.context import FrameworkState
from sweeps.tasks.sources import is_library
from sweeps.tasks.trial import Trial
from sweeps.trial.checkpoint import StateAccessors
from sweeps.trial.digests import Digester
from sweeps.trial.libraries import is_trusted_library

try:
    # Each package accepts only subclasses of its own Callback.
    _packages = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    _BASES = [importlib.import_module(name).Callback for name in _packages or ["lightning.pytorch"]]
except ImportError:
    raise make_missing_extra_error("lightning", "The Lightning callback") from None


class LightningCallback(*_BASES):  # type: ignore[misc]
    """Reports the logged metrics after each validation, or each epoch without validation, and keeps the best weights.

    Pass `ckpt_path=trial.checkpoint` to `fit`, so that a trial can resume in a new process.

    Args:
        trial: The argument of the task's function.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._is_resumed = self._has_started = self._is_report_due = False
        self._initial_digests: dict[str, object] = {}
        self._loader_count = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._trial.keep(pl_module)
            self._is_resumed = self._has_started = False

    def state_dict(self) -> dict[str, Any]:
        return {"loader_count": self._loader_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loader_count = state_dict.get("loader_count", 0)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._is_resumed = str(trainer.ckpt_path) == self._trial.checkpoint

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Wrap the fit loop, since a callback's epoch-end hook precedes the module's and the plateau schedulers."""
        self._initial_digests = self._compute_digests(trainer)
        fit_loop, loop_class = trainer.fit_loop, type(trainer.fit_loop)

        def start_epoch() -> None:
            if not self._has_started:
                self._has_started = True
                self._begin_training(trainer)
            loop_class.on_advance_start(fit_loop)

        def end_epoch() -> None:
            loop_class.on_advance_end(fit_loop)
            self._report_epoch(trainer)

        fit_loop.on_advance_start, fit_loop.on_advance_end = start_epoch, end_epoch

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for name in ("on_advance_start", "on_advance_end"):
            vars(trainer.fit_loop).pop(name, None)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and not batch_idx and not dataloader_idx:
            self._trial.context.capture_weights(pl_module)  # averaged weights are in the module only during validation

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._is_report_due = trainer.is_last_batch  # defer to the epoch's end, where a checkpoint is possible
            if not self._is_report_due:
                self._trial.report(**_get_scalar_metrics(trainer))

    def _compute_digests(self, trainer: Any) -> dict[str, object]:
        """Digest what the start hooks could change. A resumed trial runs them again, on the restored weights."""
        if self._is_resumed:  # the restore would count as a change
            return {}
        internal_ids = dict.fromkeys(map(id, _get_internal_objects(trainer)), "internal")
        digest = Digester(internal_ids, lambda module_name: not is_library(module_name))
        objects = {"model": trainer.lightning_module, **_get_user_callbacks(trainer)}
        objects["optimizer"] = [optimizer.param_groups for optimizer in trainer.optimizers]
        return {name: digest(value) for name, value in objects.items()}

    def _begin_training(self, trainer: Any) -> None:
        context, fit_loop = self._trial.context, trainer.fit_loop
        loader_count = len(_get_loaders(trainer))
        for name, digest in self._compute_digests(trainer).items():
            if digest != self._initial_digests.get(name):
                context.disable_checkpoints(f"a hook changes {name} as fit starts. Do that in `setup` or `__init__`")
        if trainer.reload_dataloaders_every_n_epochs:
            context.disable_checkpoints("Lightning does not restore the data loaders that it reloads")
        if self._is_resumed:
            if loader_count != self._loader_count:
                context.restart_trial("its validation data loaders do not exist yet, so they cannot be restored")
            # Start a whole epoch with a new iterator, as an uninterrupted run does.
            for each_loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
                each_loop.on_iteration_done()
        self._loader_count = loader_count
        saved_objects = {"model": trainer.lightning_module, **_get_user_callbacks(trainer)}
        saved_objects |= {f"optimizers[{index}]": value for index, value in enumerate(trainer.optimizers)}
        for index, config in enumerate(trainer.lr_scheduler_configs):
            saved_objects[f"lr_schedulers[{index}]"] = config.scheduler
        if trainer.datamodule is not None:
            saved_objects["datamodule"] = trainer.datamodule
        # Hooks and schedulers read these, and Lightning's checkpoint omits them.
        logged_metrics = StateAccessors(
            lambda: dict(trainer.callback_metrics), lambda metrics: trainer.callback_metrics.update(metrics)
        )
        state = FrameworkState(
            saved_objects=saved_objects,
            extra_objects={"callback_metrics": logged_metrics},
            internal_objects=_get_internal_objects(trainer),
            get_other_objects=lambda: _get_loaders(trainer) | _get_trainer_settings(trainer),
            is_resumed=self._is_resumed,
            is_bounded=trainer.max_epochs not in (None, -1) or trainer.max_steps != -1,
        )
        context.begin_framework_loop(state)

    def _report_epoch(self, trainer: Any) -> None:
        if self._is_report_due or not trainer.enable_validation:
            self._is_report_due = False
            is_last = trainer.should_stop or trainer.current_epoch == trainer.max_epochs
            is_last |= trainer.global_step >= trainer.max_steps >= 0
            save = functools.partial(trainer.save_checkpoint, weights_only=False)
            self._trial.context.report_metrics(_get_scalar_metrics(trainer), None if is_last else save)


def _get_user_callbacks(trainer: Any) -> dict[str, Any]:
    return {
        f"callbacks[{index}]": callback
        for index, callback in enumerate(trainer.callbacks)
        if not is_trusted_library(type(callback).__module__)
    }


def _get_internal_objects(trainer: Any) -> list[Any]:
    callbacks = [callback for callback in trainer.callbacks if is_trusted_library(type(callback).__module__)]
    return [trainer, trainer.strategy, trainer.profiler, *trainer.loggers, *callbacks]


def _get_loaders(trainer: Any) -> dict[str, Any]:
    return {
        f"{name}[{index}]": loader
        for name in ("train_dataloader", "val_dataloaders")
        for index, loader in enumerate(tree_leaves(getattr(trainer, name)))
        if loader is not None
    }


def _get_trainer_settings(trainer: Any) -> dict[str, Any]:
    return {
        f"trainer.{name}": value
        for name, value in vars(trainer).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    }


def _get_scalar_metrics(trainer: Any) -> dict[str, Any]:
    return {name: value for name, value in trainer.callback_metrics.items() if torch.as_tensor(value).numel() == 1}
