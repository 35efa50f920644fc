"""Writes `command.sh`, which repeats a trial outside the sweep, and the files that it needs."""

import json
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeps.programs import site
from sweeps.programs.launch import write_python_wrappers
from sweeps.programs.site.labsweep_hooks import SEED_VARIABLE
from sweeps.programs.wandb_environment import format_sweep_config

# They need only the standard library, so the script also runs where labsweep is not installed.
SEEDING_MODULES = ("__init__.py", "imports.py", "seeding.py", "workers.py")
TEMPLATE = """\
#!/bin/sh
# Repeats the best trial, with its seed. Run it in the project's directory. PYTHON selects another interpreter.
here=$(cd "$(dirname "$0")" && pwd)
LABSWEEP_PYTHON=$(command -v "${{PYTHON:-}}" || command -v {interpreter} || command -v python3)
export LABSWEEP_PYTHON LABSWEEP_HOOKS="$here/hooks" LABSWEEP_TRIAL_DIR="${{TRIAL_DIR:-.}}"
export PATH="$LABSWEEP_HOOKS:$(dirname "$LABSWEEP_PYTHON"):$PATH"
export PYTHONPATH="$LABSWEEP_HOOKS${{PYTHONPATH:+:$PYTHONPATH}}"
export {seed_variable}={seed} PYTHONHASHSEED="${{PYTHONHASHSEED:-0}}" OMP_NUM_THREADS={thread_count}
export WANDB_SWEEP_PARAM_PATH="$here/config.yaml" WANDB_MODE="${{WANDB_MODE:-offline}}"
# For a script that checks whether it is in a sweep. W&B's service would reject the sweep's id.
[ "$WANDB_MODE" = online ] || export WANDB_SWEEP_ID=repeat WANDB_RUN_ID="${{WANDB_RUN_ID:-repeat-$$}}"
exec {command_line}
"""


def mark_variable(name: str) -> str:
    """Return a placeholder for the shell variable `name`. It is delimited by NUL, which no argument can contain."""
    return f"\0{name}\0"


def _format_argument(argument: str) -> str:
    pieces = [f'"${x}"' if index % 2 else x and shlex.quote(x) for index, x in enumerate(argument.split("\0"))]
    return "".join(pieces) or "''"


def write_command_script(
    directory: Path, arguments: list[str], config: Mapping[str, Any], *, seed: int, thread_count: int
) -> str:
    """Write the script into `directory`, and return its command line.

    Args:
        arguments: the expanded command, which may contain results of `mark_variable`.
        config: the trial's nested parameters.
        seed: the trial's seed.
        thread_count: the number of threads with which it started.
    """
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (directory / "config.yaml").write_text(format_sweep_config(config), encoding="utf-8")
    (directory / "hooks/labsweep_hooks").mkdir(parents=True)
    for name in ("sitecustomize.py", *(f"labsweep_hooks/{module}" for module in SEEDING_MODULES)):
        shutil.copyfile(Path(site.__path__[0], name), directory / "hooks" / name)
    write_python_wrappers(directory / "hooks", '"$LABSWEEP_HOOKS"', '"$LABSWEEP_PYTHON"')
    command_line = " ".join(map(_format_argument, arguments))
    script = TEMPLATE.format(
        interpreter=shlex.quote(sys.executable),
        seed_variable=SEED_VARIABLE,
        seed=seed,
        thread_count=thread_count,
        command_line=command_line,
    )
    (directory / "command.sh").write_text(script, encoding="utf-8", errors="surrogateescape")
    (directory / "command.sh").chmod(0o755)
    return command_line
