"""Runs the files in examples/, except own_loop.py, which the export tests run."""

import os
import re
import subprocess
import sys

import pytest
from support import LOCAL, ROOT, run_cli, run_cli_json

import sweeps


@pytest.mark.slow
def test_own_network():
    summary = run_cli_json(ROOT / "examples/own_network.py", "--trials", 4, *LOCAL)
    assert summary["best"]["test"]["accuracy"] > 0.93


@pytest.mark.slow
def test_from_python():
    result = subprocess.run([sys.executable, ROOT / "examples/from_python.py"], capture_output=True, text=True)
    steps = list(map(float, re.findall(r"best step ([\d.]+)", result.stdout)))
    assert len(steps) == 2 and 0 < steps[0] <= 1 and 0 < steps[1] < 0.1, result.stderr


@pytest.mark.slow
def test_a_task_from_a_notebook_resumes_when_it_is_passed_again():
    home, was_ray_imported, offset = os.environ["HOME"], "ray" in sys.modules, 0.25

    @sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=1, data=lambda: [offset])
    def notebook_task(trial):
        trial.report(loss=trial.params["x"] + trial.data[0])

    sweeps.debug(notebook_task, out="out")
    with pytest.raises(sweeps.InputError, match="defined in a notebook"):
        sweeps.resume("out", trials=3)
    frame = sweeps.resume("out", task=notebook_task, trials=3, wandb="off").dataframe()
    assert (frame["loss"] - frame["x"]).tolist() == pytest.approx([offset] * 3)
    assert os.environ["HOME"] == home and ("ray" in sys.modules) == was_ray_imported


def test_space_file():
    summary = run_cli_json("digits", "--model", "cnn", "--space", ROOT / "examples/space.yaml", "--epochs", 3, *LOCAL)
    assert (summary["metric"], summary["goal"]) == ("val_loss", "minimize")
    assert (len(summary["trials"]), summary["rungs"]) == (12, [2, 3])
    for params in (trial["params"] for trial in summary["trials"]):
        assert params["batch_size"] % 16 == 0 and ("momentum" in params) == (params["optimizer"] == "sgd")


@pytest.mark.slow
def test_all_prints_a_row_for_each_model(lab_data):
    assert "has no 'fashion'" in run_cli("all", "--data", lab_data / "cifar", status=2).stderr
    text = run_cli("all", "--data", lab_data, "--trials", 1, "--epochs", 1, *LOCAL, timeout=300).stdout
    assert re.findall(r"^(\S+) +finished +1 ", text, re.MULTILINE) == [
        "digits-cnn", "digits-softmax", "logistic-logistic", "fashion-cnn", "fashion-softmax",
        "cifar-quicknet", "cifar-lenet", "cifar-convnet",
    ]  # fmt: skip
