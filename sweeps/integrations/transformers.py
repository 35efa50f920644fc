"""`Trainer(callbacks=[sweeps.TransformersCallback(trial)])`, for Hugging Face's Trainer."""

import dis
import functools
import inspect
import shutil
import traceback
from pathlib import Path
from typing import Any

from sweeps.errors import make_missing_extra_error
from sweeps.tasks.context import FrameworkState
from sweeps.tasks.trial import Trial
from sweeps.trial.checkpoint import StateAccessors
from sweeps.trial.libraries import is_trusted_library

try:
    from transformers import PretrainedConfig, Trainer, TrainerCallback
except ImportError:
    raise make_missing_extra_error("transformers", "The Trainer's callback") from None


# The attributes of a Trainer that hold the user's objects, and those that hold its own.
USER_ATTRIBUTES = ("train_dataset", "eval_dataset", "data_collator", "compute_metrics", "compute_loss_func")
INTERNAL_ATTRIBUTES = ("args", "state", "control", "accelerator", "optimizer", "processing_class")
LOSS_ATTRIBUTES = ("_tr_loss", "_globalstep_last_logged")


class TransformersCallback(TrainerCallback):
    """Reports each evaluation, and keeps the best weights. Sets the Trainer's `output_dir` to `trial.folder`.

    Pass `resume_from_checkpoint=trial.checkpoint` to `train`, so that a trial can resume in a new process.

    Args:
        trial: The argument of the task's function.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._is_training = False
        self._has_forced_save = False  # the Trainer would not have saved without this callback
        self._pending_metrics: dict[str, float] = {}
        self._first_step = 0

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.output_dir = str(self._trial.folder)  # trials that shared one would load each other's best model

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.on_init_end(args, state, control)  # `add_callback` comes after that event
        self._is_training = True
        self._first_step = state.global_step
        self._trial.context.keep_model(model, observes_calls=False)
        if hasattr(config := getattr(model, "config", None), "save_pretrained"):
            config.save_pretrained(self._trial.folder)  # type: ignore[union-attr]
        # Callbacks are not given the Trainer.
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe()))
        variables = next(caller for caller in callers if isinstance(caller.get("self"), Trainer))
        is_resumed = self._trial.checkpoint and variables.get("resume_from_checkpoint") == self._trial.checkpoint
        self._begin_training(variables["self"], bool(is_resumed))

    def _begin_training(self, trainer: Any, is_resumed: bool) -> None:
        context, state, callbacks = self._trial.context, trainer.state, trainer.callback_handler.callbacks
        if is_resumed and trainer.args.load_best_model_at_end and state.best_global_step:
            best_directory = Path(trainer.args.output_dir, f"checkpoint-{state.best_global_step}")
            if not best_directory.is_dir():
                context.restart_trial(f"the Trainer's best checkpoint, {best_directory}, no longer exists")
            state.best_model_checkpoint = str(best_directory)  # the sweep's directory may have moved
        user_callbacks = [callback for callback in callbacks if not _is_stateless(callback)]
        for callback in callbacks[: callbacks.index(self)]:
            if not is_trusted_library(type(callback).on_train_begin.__module__):
                name = type(callback).__name__
                context.disable_checkpoints(
                    f"{name}.on_train_begin runs unchecked. List TransformersCallback before it"
                )

        # A model's first forward pass and `save_pretrained` add descriptions to its config, such as `problem_type`.
        modules = trainer.model.named_modules(prefix="model")
        candidates = {f"{name}.config": vars(module).get("config") for name, module in modules}
        configs = {name: config for name, config in candidates.items() if isinstance(config, PretrainedConfig)}

        def get_other_objects() -> dict[str, Any]:
            names = [name for name in vars(trainer) if name in USER_ATTRIBUTES or name not in _get_trainer_attributes()]
            objects = {f"trainer.{name}": getattr(trainer, name) for name in names}
            objects |= {f"callbacks[{callbacks.index(callback)}]": callback for callback in user_callbacks}
            for owner_name, settings in (("args", trainer.args), *configs.items()):
                numbers = {name: value for name, value in vars(settings).items() if isinstance(value, int | float)}
                objects |= {f"{owner_name}.{name}": value for name, value in numbers.items()}
            return objects

        def get_running_loss() -> dict[str, Any]:
            """The loss that has accumulated since the last log entry, which the Trainer's checkpoint omits."""
            return {name: value for name, value in vars(trainer).items() if name in LOSS_ATTRIBUTES}

        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside Accelerate's wrapper
        internal_objects = [trainer, *configs.values(), *(getattr(trainer, name) for name in INTERNAL_ATTRIBUTES)]
        context.begin_framework_loop(
            FrameworkState(
                saved_objects={"model": trainer.model, "optimizer": optimizer, "lr_scheduler": trainer.lr_scheduler},
                extra_objects={"running_loss": StateAccessors(get_running_loss, vars(trainer).update)},
                internal_objects=[value for value in internal_objects if value is not None],
                get_other_objects=get_other_objects,
                is_resumed=is_resumed,
            )
        )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._is_training and "loss" in logs:
            self._trial.report(loss=logs["loss"])

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        # Timings would make every repeat of a trial differ.
        timing_suffixes = ("_runtime", "_per_second", "_time")
        metrics = {
            name: value for name, value in metrics.items() if name != "epoch" and not name.endswith(timing_suffixes)
        }
        metrics = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        if self._is_training and state.global_step == self._first_step > 0:
            return  # `eval_on_start` repeats the evaluation that preceded the checkpoint
        if not self._is_training or not state.global_step:  # before or after training
            prefix = "final" if state.global_step else "initial"
            self._trial.report(**{f"{prefix}_{name}": value for name, value in metrics.items()})
        elif state.global_step < state.max_steps and self._trial.context.is_save_due():
            self._has_forced_save |= not control.should_save
            self._pending_metrics |= metrics  # `on_save` reports them
            control.should_save = True
        else:
            self._trial.report(**metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metrics, self._pending_metrics = self._pending_metrics, {}
        directory = Path(args.output_dir, f"checkpoint-{state.global_step}")
        is_temporary = self._has_forced_save and state.best_model_checkpoint != str(directory)
        self._has_forced_save = False
        if metrics:
            try:
                self._trial.context.report_metrics(metrics, lambda path: path.symlink_to(directory.absolute()))
            finally:
                if is_temporary:
                    shutil.rmtree(directory, ignore_errors=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if metrics := self._pending_metrics:  # the Trainer did not call `on_save`
            self._pending_metrics = {}
            self._trial.report(**metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_step_begin(args, state, control)
        self._is_training = False


def _is_stateless(callback: Any) -> bool:
    """Return True for this callback and the library's loggers. Callbacks with a `state` method affect training."""
    return is_trusted_library(type(callback).__module__) and not hasattr(callback, "state")


@functools.cache
def _get_trainer_attributes() -> set[str]:
    """Return the names of the attributes that the methods of Trainer assign. Any others are the user's."""
    methods = (inspect.unwrap(method) for method in vars(Trainer).values() if inspect.isfunction(method))
    instructions = (instruction for method in methods for instruction in dis.get_instructions(method))
    return {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}
