"""The environment of a program's W&B client: the variables of W&B's agent, and settings that keep the client local."""

import configparser
import contextlib
import multiprocessing.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sweeps.tasks.tracking import DEFAULT_PROJECT, TrackingConfig, resolve_mode

# The client collects nothing that the sweep does not upload, and prints nothing that could match `metric.pattern`.
CLIENT_VARIABLES = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_DISABLE_CODE": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "WANDB__SAVE_REQUIREMENTS": "false",
}


def format_sweep_config(config: Mapping[str, Any]) -> str:
    """Return the file that WANDB_SWEEP_PARAM_PATH names. It is not JSON, whose 1e-05 W&B would read as text."""
    return str(yaml.safe_dump({"wandb_version": 1} | {name: {"value": value} for name, value in config.items()}))


def read_user_settings(project_directory: Path) -> dict[str, str]:
    """Return the mode, project, entity and base_url that a plain run in `project_directory` would use, where set.

    This does not import the client, which would cost each trial a second.
    """
    user_directory = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    parser = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):  # the client also ignores a malformed file
        parser.read([user_directory / "settings", project_directory / "wandb/settings"], encoding="utf-8")
    settings = {
        name: os.environ.get(f"WANDB_{name.upper()}") or parser.get("default", name, fallback="")
        for name in ("mode", "project", "entity", "base_url")
    }
    return {name: value for name, value in settings.items() if value}


class WandbEnvironment:
    """The variables for one trial's program, and the settings for `labsweep_hooks.offline_client`.

    Args:
        tracking: the sweep's id and W&B options.
        trial_number: the trial's number in the sweep.
        config: the parameters, which the client locks in `wandb.config`.
        project_directory: where the user's `wandb/settings` may be.
        client_directory: an existing temporary directory, for all that the client writes.
    """

    def __init__(
        self,
        tracking: TrackingConfig,
        trial_number: int,
        config: Mapping[str, Any],
        project_directory: Path,
        client_directory: Path,
    ) -> None:
        user_settings = read_user_settings(project_directory)
        (config_path := client_directory / "config.yaml").write_text(format_sweep_config(config), encoding="utf-8")
        self.sweep_id, self.run_id = tracking.sweep_id, f"{tracking.sweep_id}-{trial_number}"
        self.staging_directory = client_directory / "data"  # for the client's copies of artifacts' files
        # A worker's trials share the cache, so that `use_artifact` downloads each file once.
        cache_directory = os.environ.get("WANDB_CACHE_DIR") or f"{multiprocessing.util.get_temp_dir()}/wandb-cache"
        client_variables = CLIENT_VARIABLES | {
            "WANDB_DIR": str(client_directory),
            "WANDB_DATA_DIR": str(self.staging_directory),
            "WANDB_CACHE_DIR": cache_directory,
        }
        agent_variables = {
            "WANDB_SWEEP_ID": self.sweep_id,
            "WANDB_RUN_ID": self.run_id,
            "WANDB_SWEEP_PARAM_PATH": str(config_path),
            "WANDB_PROJECT": tracking.project or user_settings.get("project", DEFAULT_PROJECT),
            "WANDB_ENTITY": tracking.entity or user_settings.get("entity"),
            "WANDB_BASE_URL": user_settings.get("base_url"),
        }
        self.variables = client_variables | {name: value for name, value in agent_variables.items() if value}
        if "WANDB_SERVICE" in os.environ:  # that of the process that started the sweep
            self.variables["WANDB_SERVICE"] = ""
        mode = resolve_mode(tracking.mode, user_settings.get("mode"))
        self.hook_settings = {
            "variables": client_variables,
            "mode": "online" if mode == "auto" else mode,
            "run_name": f"trial-{trial_number}",
        }
