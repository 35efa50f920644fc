"""Undocumented behaviour of other libraries that labsweep relies on. docs/architecture.md lists each case."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from support import make_faulty_task, run_cli, run_cli_json, write_task
from torch.distributed import distributed_c10d

from sweeps.trial.distributed import COLLECTIVE_TIMEOUT
from sweeps.trial.weights import combine_models


def test_a_compiled_model_is_exported_under_its_own_names():
    compiled = torch.compile(torch.nn.Linear(1, 1), backend="eager")
    assert list(combine_models({"model": compiled}, None).state_dict()) == ["weight", "bias"]


def test_process_groups_take_their_default_timeouts_from_module_variables(monkeypatch):
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        monkeypatch.setattr(distributed_c10d, name, COLLECTIVE_TIMEOUT)
    assert [distributed_c10d._get_default_timeout(backend) for backend in ("gloo", "nccl")] == [COLLECTIVE_TIMEOUT] * 2


def test_ray_still_names_a_jobs_working_directory_as_expected():
    private = Path(importlib.util.find_spec("ray").origin).with_name("_private")
    assert '"working_dir_files"' in (private / "runtime_env/working_dir.py").read_text()
    assert '"runtime_resources"' in (private / "ray_constants.py").read_text()


@pytest.mark.slow
def test_the_embedded_ray_rejects_a_wrong_token_and_keeps_the_drivers_priority(tmp_path):
    trial_code = """
        import psutil, subprocess, sys
        assert os.nice(0) == int(os.environ["DRIVER_NICENESS"])
        raylet = next(process for process in psutil.Process().parents() if process.name() == "raylet")
        address = next(word for word in raylet.cmdline() if word.startswith("--gcs-address=")).partition("=")[2]
        command = [sys.executable, "-c", f"import ray; ray.init(address={address!r})"]
        other = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
        result = subprocess.run(command, env=other, capture_output=True, text=True)
        assert result.returncode and "token" in result.stderr.lower(), result.stderr
    """
    env = {"RAY_AUTH_MODE": "disabled", "DRIVER_NICENESS": os.nice(0)}
    task = write_task(tmp_path, make_faulty_task(trial_code))
    summary = run_cli_json(task, "--trials", 1, "--epochs", 1, "--wandb", "off", env=env)
    assert summary["trials"][0]["state"] == "complete"


def test_wandbs_own_package_named_sweeps_gives_a_clear_error(tmp_path):
    write_task(tmp_path, "import numpy; numpy.float_", "other/sweeps/__init__.py")
    write_task(tmp_path, "Name: sweeps\nVersion: 0.2.0", "other/sweeps-0.2.0.dist-info/METADATA")
    error = run_cli("--help", status=2, env={"PYTHONPATH": tmp_path / "other"}).stderr
    assert "pip uninstall sweeps" in error and "Traceback" not in error
