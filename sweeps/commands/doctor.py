"""`sweep doctor`: checks this machine concurrently, and gives the remedy for each failure."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sweeps.errors import SweepError, make_missing_extra_error
from sweeps.executors.ray.executor import RayTuneExecutor
from sweeps.executors.resources import Resources, count_usable_cores
from sweeps.storage.config import RunConfig
from sweeps.system.gpus import get_device_order_variables, list_visible_gpus
from sweeps.system.memory import measure_host_memory

TIMEOUT_SECONDS = 50
EXTRAS = {
    "onnx": ("ONNX export", "onnx onnxscript onnxruntime"),
    "dashboard": ("The dashboard", "optuna_dashboard"),
    "lightning": ("The Lightning callback", "lightning"),
    "transformers": ("The Trainer's callback", "transformers accelerate"),
    "timm": ("--model timm/NAME", "timm"),
}
CheckResult = tuple[bool | None, str]


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool | None  # None for an optional component that is not installed
    detail: str


def _check_machine() -> CheckResult:
    memory = measure_host_memory()
    return (
        True,
        f"{count_usable_cores()} cores, {memory.free_bytes / 1e9:.1f} of {memory.total_bytes / 1e9:.1f} GB free",
    )


def _check_in_subprocess(module: str, *arguments: str, remedy: str, **variables: str) -> CheckResult:
    """A faulty driver or library may hang or crash the process."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    try:
        result = subprocess.run(
            command, env=os.environ | variables, capture_output=True, encoding="utf-8", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"No response in {TIMEOUT_SECONDS} s. {remedy}"
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2] or f"Exit status {result.returncode}"
        return False, f"{last_line.rstrip('.')}. {remedy}"
    ok, detail = json.loads(result.stdout.splitlines()[-1])
    return ok, detail


def _check_training(gpu_id: str | None) -> CheckResult:
    remedy = "Check the GPU with nvidia-smi, or leave it out of CUDA_VISIBLE_DEVICES." if gpu_id else "Reinstall torch."
    variables = {"CUDA_VISIBLE_DEVICES": gpu_id or "", **get_device_order_variables()}
    return _check_in_subprocess(
        "sweeps.commands.training_check", "cuda" if gpu_id else "cpu", remedy=remedy, **variables
    )


def _check_ray() -> CheckResult:
    remedy = "Reinstall ray[tune], or sweep without it by adding --executor local."
    with RayTuneExecutor(RunConfig(trials=1, deadline=None, keep=1, gpus=0)) as executor:
        executor.start_workers(Resources(worker_count=1))
        try:
            while not executor.has_workers:
                if executor.now > TIMEOUT_SECONDS:
                    return False, f"No worker started in {TIMEOUT_SECONDS} s. {remedy}"
                executor.poll_messages(lambda *_: None, 1)
        except SweepError as error:
            return False, f"{str(error).rstrip('.')}. {remedy}"
        return True, f"a Tune worker started in {executor.now:.0f} s, on loopback"


def _check_wandb() -> CheckResult:
    return _check_in_subprocess("sweeps.integrations.wandb.settings", remedy="Fix that, or add --wandb off.")


def _check_cache(directory: Path) -> CheckResult:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return False, f"Cannot write {directory}: {error.strerror}. Name another directory in LABSWEEP_CACHE."
    return True, f"{directory}, {shutil.disk_usage(directory).free / 1e9:.0f} GB free"


def _check_extra(name: str) -> CheckResult:
    purpose, modules = EXTRAS[name]
    is_installed = all(map(importlib.util.find_spec, modules.split()))
    return (True, "installed") if is_installed else (None, str(make_missing_extra_error(name, purpose)))


def _list_gpu_checks() -> dict[str, Callable[[], CheckResult]]:
    try:
        return {f"gpu{gpu_id}": functools.partial(_check_training, gpu_id) for gpu_id in sorted(list_visible_gpus())}
    except SweepError as error:
        message = str(error)
        return {"gpus": lambda: (False, message)}


def run_checks(cache_directory: Path) -> Iterator[Check]:
    """Yield the result of each check, in a fixed order."""
    checks: dict[str, Callable[[], CheckResult]] = {
        "machine": _check_machine,
        "cpu": functools.partial(_check_training, None),
        **_list_gpu_checks(),
        "ray": _check_ray,
        "wandb": _check_wandb,
        "cache": functools.partial(_check_cache, cache_directory),
        **{name: functools.partial(_check_extra, name) for name in EXTRAS},
    }
    with ThreadPoolExecutor(len(checks)) as pool:
        for name, result in zip(checks, pool.map(lambda check: check(), checks.values()), strict=True):
            yield Check(name, *result)
