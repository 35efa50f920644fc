"""W&B's mode and settings. The client reads them from its files and environment variables; our options override."""

import contextlib
import json
import os
from pathlib import Path

import wandb

from sweeps.tasks.tracking import resolve_mode


def load_settings(*directories: Path) -> wandb.Settings:
    """Return the settings that a script would get in the first of `directories` that has a wandb/settings file."""
    for directory in filter(Path.is_dir, directories):
        with contextlib.chdir(directory):
            settings = wandb.setup().settings.model_copy()
            wandb.teardown()
            if Path(settings.settings_workspace).is_file():
                break
    return settings


def describe_mode() -> str:
    """Describe the mode of a sweep started in the current directory, and its source, without any request."""
    settings = load_settings(Path.cwd())
    if (mode := resolve_mode("auto", settings.mode)) != "auto":
        paths = (Path(path) for path in (settings.settings_workspace, settings.settings_system) if path)
        sources = (path for path in paths if path.is_file() and "mode" in path.read_text(encoding="utf-8"))
        source = "WANDB_MODE" if os.environ.get("WANDB_MODE") else next(sources, "W&B's settings")
        return f"{mode}, from {source}"
    if wandb.login(prompt=False, verify=False):
        source = "WANDB_API_KEY" if os.environ.get("WANDB_API_KEY") else "`wandb login`"
        return f"online at {settings.base_url}, with the key from {source}"
    return "offline, as you are not logged in; run `wandb login` to log online"


if __name__ == "__main__":
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    print(json.dumps([True, describe_mode()]))
