"""Sweep directories that release 0.4.0 wrote, with the summaries that it printed. Never regenerate the fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import sweeps
from sweeps.commands.export import export
from sweeps.reporting.report import write_report
from sweeps.storage.sweep_directory import SweepDirectory

FIXTURES = Path(__file__).with_name("format-2")
NAMES = [f"{kind}-{ending}" for kind in ("builtin", "loop", "program") for ending in ("finished", "killed")]


@pytest.fixture(autouse=True)
def copy_project():
    shutil.copytree(FIXTURES, "project")


def read_stored_summary(name):
    return json.loads((FIXTURES / f"{name}.json").read_bytes())


def assert_contains(actual, expected):
    """A later release may add keys to the summary, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", NAMES)
def test_summary_equals_the_stored_one_and_the_report_is_written(name):
    summary = json.loads(json.dumps(sweeps.show(f"project/{name}").to_dict()))
    assert_contains(summary, read_stored_summary(name) | {"dir": summary["dir"]})
    assert "Learning curves" in write_report(SweepDirectory(f"project/{name}")).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if "finished" in name else []) for name in NAMES]
)
def test_resume_keeps_every_recorded_epoch(name, capsys):
    stored = read_stored_summary(name)
    summary = sweeps.resume(f"project/{name}", trials=7, executor="local")
    assert (summary.state, len(summary.trials)) == ("finished", 7)
    assert {trial.state for trial in summary.trials} <= {"complete", "pruned"}
    for old, new in zip(stored["trials"], summary.trials, strict=False):
        assert new.params == old["params"]
        if "builtin" not in name:  # its arithmetic depends on the CPU's support for bfloat16
            assert new.history[: len(old["history"])] == [pytest.approx(row, rel=1e-4) for row in old["history"]]
    assert "has changed" not in capsys.readouterr().err


@pytest.mark.parametrize("export_format", ["pt2", "onnx"])
def test_export_of_an_own_loop_reproduces_its_score(export_format):
    model = sweeps.load(export("project/loop-finished", format=export_format))
    inputs = torch.arange(24.0).view(8, 3) / 24
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().item()
    assert loss == pytest.approx(read_stored_summary("loop-finished")["best"]["value"], rel=1e-4)


def test_export_of_a_built_in_task_loads_and_its_other_kept_trial_exports():
    images = torch.rand(3, 1, 8, 8)
    assert sweeps.load("project/builtin-finished")(images).shape == (3, 10)
    assert sweeps.load(export("project/builtin-finished", trial=2, format="pt2"))(images).shape == (3, 10)
