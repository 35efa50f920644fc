"""Keeps the program's W&B client offline, so that no server can delay training, and `--wandb` decides what is sent.

The few calls that an offline run refuses, but a run under W&B's agent accepts, are completed here.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

from .connection import TrialEnded
from .ranks import get_rank
from .tracking import RecordObserver


def configure_client(wandb: Any, settings: dict[str, Any], observer: RecordObserver) -> None:
    """`settings` is `WandbEnvironment.hook_settings`."""
    importlib.import_module("wandb.sdk.interface.interface_sock")
    observer.install(wandb)
    _wrap_init(wandb, settings, observer)
    _wrap_exit(wandb.sdk.wandb_run.Run)
    _wrap_artifact_methods(wandb, settings, observer)
    wandb.login = lambda *_, **__: True  # the sweep's own process logs in


def _wrap_init(wandb: Any, settings: dict[str, Any], observer: RecordObserver) -> None:
    import inspect
    import multiprocessing

    original = wandb.init

    def start_run(options: dict[str, Any]) -> Any:
        try:
            return original(**options)
        except Exception as error:
            if "is in use" not in str(error):
                raise
        # WANDB_RUN_ID gives every run the same id, so a second concurrent run needs one of its own.
        client_settings = wandb.setup().settings
        run_id, client_settings.run_id = client_settings.run_id, None
        try:
            return original(**options)
        finally:
            client_settings.run_id = run_id

    @functools.wraps(original)
    def init(*arguments: Any, **keywords: Any) -> Any:
        options = dict(inspect.signature(original).bind(*arguments, **keywords).arguments)
        is_secondary = wandb.run is not None or get_rank() or multiprocessing.parent_process()
        if is_secondary and (options.get("mode") or os.environ.get("WANDB_MODE")) == "disabled":
            return original(**options)
        os.environ.update(settings["variables"])  # a program may clear W&B's variables before it starts a further run
        syncs_tensorboard = bool(options.get("sync_tensorboard") or options.get("tensorboard"))
        if syncs_tensorboard and not importlib.util.find_spec("tensorboard"):  # tensorboardX is enough for the monitor
            options |= {"sync_tensorboard": None, "tensorboard": None}
        if not options.get("name") and os.environ.get("WANDB_RUN_ID") and "WANDB_NAME" not in os.environ:
            options["name"] = settings["run_name"]  # online, the server would generate one
        run = start_run(options | {"mode": "offline", "dir": settings["variables"]["WANDB_DIR"], "save_code": False})
        syncs_tensorboard |= bool(wandb.patched["tensorboard"])
        observer.send_message(run.id, {"type": "ready", "directory": run.dir, "sync_tensorboard": syncs_tensorboard})
        return run

    wandb.init = init


def _wrap_exit(run_class: Any) -> None:
    original = run_class.__exit__

    def exit_context(run: Any, error_type: Any, error: Any, traceback: Any) -> Any:
        """The client would print a traceback for each pruned trial."""
        return run.finish() if isinstance(error, TrialEnded) else original(run, error_type, error, traceback)

    run_class.__exit__ = exit_context


def _wrap_artifact_methods(wandb: Any, settings: dict[str, Any], observer: RecordObserver) -> None:
    run_class, original_wait = wandb.sdk.wandb_run.Run, wandb.Artifact.wait

    def log_draft(run: Any, artifact: Any, aliases: Any) -> Any:
        return artifact if artifact._final else run.log_artifact(artifact, aliases=aliases)

    def use_artifact(run: Any, artifact_or_name: Any, type: str | None = None, aliases: Any = None, **_: Any) -> Any:
        artifact = artifact_or_name
        if isinstance(artifact, str):
            artifact = fetch_artifact(artifact, type)
        elif artifact.is_draft():
            return log_draft(run, artifact, [aliases] if isinstance(aliases, str) else aliases)
        observer.send_message(run.id, {"type": "use_artifact", "name": artifact.source_qualified_name})
        return artifact

    def fetch_artifact(name: str, artifact_type: str | None) -> Any:
        problem = f"this sweep's W&B mode is {settings['mode']}"
        if settings["mode"] == "online":
            try:
                api = wandb.Api()
            except wandb.errors.UsageError:
                problem = "you are not logged in"
            else:
                return api.artifact(name, artifact_type)
        raise wandb.Error(
            f"use_artifact({name!r}) needs a W&B server, but {problem}. "
            "Run `wandb login` or set WANDB_API_KEY, and sweep with --wandb online."
        )

    def use_model(run: Any, name: str) -> str:
        paths = list((directory := Path(run.use_artifact(name).download())).iterdir())
        return str(paths[0] if len(paths) == 1 else directory)

    def link_artifact(run: Any, artifact: Any, target_path: str, aliases: Any = None) -> Any:
        observer.send_message(run.id, {"type": "link_artifact", "name": artifact.name, "target_path": target_path})
        return log_draft(run, artifact, None)

    def link_model(run: Any, path: Any, registered_model_name: str, name: Any = None, aliases: Any = None) -> Any:
        return run.link_artifact(run.log_artifact(path, name, "model"), registered_model_name, aliases)

    def wait(artifact: Any, timeout: int | None = None) -> Any:
        """An artifact that an offline run has logged is uploaded later, from the sweep's directory."""
        is_logged_offline = artifact.is_draft() and artifact._final and not artifact._is_draft_save_started()
        return artifact if is_logged_offline else original_wait(artifact, timeout)

    for method in (use_artifact, use_model, link_artifact, link_model):
        setattr(run_class, method.__name__, method)
    wandb.Artifact.wait = wait
