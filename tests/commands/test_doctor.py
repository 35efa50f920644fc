import os

import pytest
from support import run_cli_json, write_task


@pytest.mark.slow
def test_doctor_runs_every_check_and_names_remedies(tmp_path):
    write_task(tmp_path, "[default]\nmode = offline\n", "wandb/settings")
    checks = {check.pop("name"): check for check in run_cli_json("doctor")["checks"]}
    extras = ["onnx", "dashboard", "lightning", "transformers", "timm"]
    assert list(checks) == ["machine", "cpu", "ray", "wandb", "cache", *extras]
    assert all(check["ok"] for check in checks.values())
    assert checks["wandb"]["detail"] == f"offline, from {tmp_path}/wandb/settings"

    write_task(tmp_path, "raise ImportError('No module named ray')", "hidden/ray.py")
    env = {"PYTHONPATH": tmp_path / "hidden", "LABSWEEP_CACHE": f"{os.devnull}/cache", "WANDB_MODE": "disabled"}
    checks = {check["name"]: check for check in run_cli_json("doctor", env=env, status=1)["checks"]}
    assert [name for name, check in checks.items() if not check["ok"]] == ["ray", "cache"]
    assert "--executor local" in checks["ray"]["detail"] and "LABSWEEP_CACHE" in checks["cache"]["detail"]
    assert checks["wandb"]["detail"] == "off, from WANDB_MODE"
