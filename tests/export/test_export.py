import csv
import importlib.util
import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import LOCAL, LOCAL_OPTIONS, ROOT, run_cli, run_cli_json, write_task

import sweeps
from labsweep.data_modules import uci_digits
from sweeps import InputError, SweepError
from sweeps.classification.batch_loader import to_float_images
from sweeps.commands.export import export
from sweeps.export import formats
from sweeps.export.restore import RestoredModel
from sweeps.tasks.loader import find_task


@pytest.fixture
def sweep_directory(digits_sweep):
    return Path(shutil.copytree(digits_sweep["dir"], "sweep"))


def read_images(split):
    return to_float_images(torch.tensor(split.read_inputs())).contiguous()


def compute_accuracy(logits, split):
    return (np.asarray(logits).argmax(1) == split.labels).mean()


def test_every_format_reproduces_the_reported_score(sweep_directory, digits_sweep):
    data = uci_digits.load()
    best = digits_sweep["best"]
    for export_format in ("safetensors", "pth", "pt2", "onnx"):
        path = export(sweep_directory, to=f"{export_format}/net.{export_format}")
        assert {file.name for file in path.parent.iterdir()} == {f"net.{export_format}", "net.json"}
        model = sweeps.load(path).eval()
        with torch.no_grad():
            assert compute_accuracy(model(read_images(data.test)), data.test) == best["test"]["accuracy"]
            assert compute_accuracy(model(read_images(data.val)), data.val) == best["value"]
            assert model(read_images(data.test)[:1]).shape == (1, 10)
    metadata = json.loads(Path("onnx/net.json").read_text())
    assert metadata["format"] == 3
    assert (metadata["params"], metadata["classes"], metadata["seed"]) == (best["params"], list("0123456789"), 1)
    assert (metadata["input"]["shape"], metadata["scores"]["test"]) == ([1, 8, 8], best["test"])
    assert metadata["versions"]["torch"] in torch.__version__ and len(metadata["data_fingerprint"]) == 16
    assert onnxruntime.InferenceSession("onnx/net.onnx").get_inputs()[0].shape == ["batch", 1, 8, 8]


def test_no_export_contains_a_local_path(sweep_directory):
    files = [
        *sweep_directory.glob("best/*"),
        *(export(sweep_directory, format=export_format) for export_format in ("safetensors", "pth", "pt2", "onnx")),
    ]
    for file in files:
        contents = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents += map(archive.read, archive.namelist())
        for path in (ROOT, sys.prefix, Path.cwd(), "site-packages"):
            assert not any(str(path).encode() in content for content in contents), (file, path)


@pytest.mark.slow
def test_the_pt2_file_runs_without_labsweep(sweep_directory):
    program = (
        "import sys; sys.modules.update(sweeps=None, labsweep=None); import torch;"
        "print(tuple(torch.export.load('sweep/best/model.pt2').module()(torch.rand(3000, 1, 8, 8)).shape))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "(3000, 10)\n"


def test_a_retained_trial_is_exported_and_the_error_for_another_lists_the_retained_ones(sweep_directory, digits_sweep):
    second, *_, last = digits_sweep["ranking"][1:]
    data = uci_digits.load()
    path = run_cli("export", sweep_directory, "--trial", second, "--format", "pt2").stdout.strip()
    with torch.no_grad():
        logits = sweeps.load(path)(read_images(data.val))
    assert compute_accuracy(logits, data.val) == digits_sweep["trials"][second]["best_value"]
    with pytest.raises(InputError, match=f"were not kept; these were: {digits_sweep['ranking'][0]}, {second}"):
        export(sweep_directory, trial=last)


def test_an_export_never_overwrites_other_files(sweep_directory, digits_sweep):
    Path("cnn.pth").write_text("the user's file")
    with pytest.raises(InputError, match="exists and is not an export"):
        export(sweep_directory, to="cnn.pth")
    with pytest.raises(InputError, match="export of another model"):
        export(sweep_directory, trial=digits_sweep["ranking"][1], to=sweep_directory / "best")
    assert Path("cnn.pth").read_text() == "the user's file"


def test_the_error_for_a_missing_extra_has_the_install_command(sweep_directory, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"-m pip install 'onnx>=[\d.]+' 'onnxruntime>=[\d.]+' 'onnxscript>=[\d.]+'$"):
        export(sweep_directory, format="onnx")


def test_a_file_that_differs_from_its_checkpoint_is_deleted():
    class ExportDependent(torch.nn.Module):
        def forward(self, inputs):
            return inputs + torch.compiler.is_exporting()

    with pytest.raises(SweepError, match="differ from the checkpoint"):
        formats.write_program(RestoredModel(ExportDependent(), torch.ones(4, 2)), Path("out/model.pt2"), "pt2")
    assert list(Path("out").iterdir()) == []


def test_predict_reproduces_the_test_scores_of_an_image_sweep():
    rng = np.random.RandomState(0)
    for split, count in (("train", 20), ("test", 8)):
        for label, name in enumerate(["=cmd()", "<b>猫", "plain"]):
            Path("photos", split, name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.randint(0, 200, (rng.randint(20, 60), 40, 3)) + 8 * (np.arange(3) == label)
                Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{split}/{name}/{index}.png")
    summary = sweeps.run("images", data="photos", image_size=16, trials=2, epochs=3, out="out", **LOCAL_OPTIONS)
    assert summary.trials[0].params["augment"] == "flip+shift"

    rows = run_cli_json("predict", "out", "photos/test")["predictions"]
    labels = [Path(row["file"]).parent.name for row in rows]
    accuracy = np.mean([row["class"] == label for row, label in zip(rows, labels, strict=True)])
    assert accuracy == summary.best.test["accuracy"]
    loss = -np.mean([np.log(row["probabilities"][label]) for row, label in zip(rows, labels, strict=True)])
    assert loss == pytest.approx(summary.best.test["loss"], rel=1e-4)

    Path("broken.jpg").write_text("no")
    result = run_cli("predict", "out/best/model.pt2", rows[0]["file"], "broken.jpg", "--csv", status=2)
    (row,) = csv.DictReader(io.StringIO(result.stdout))
    assert float(row["probability"]) == pytest.approx(rows[0]["probability"], rel=1e-4)
    assert "Cannot read broken.jpg" in result.stderr


def test_the_best_trial_of_a_custom_loop_is_exported():
    summary = run_cli_json(ROOT / "examples/own_loop.py", "--trials", 6, "--out", "out", *LOCAL)
    assert summary["best"]["value"] < 65  # predicting the mean gives 80
    x, y = find_task(ROOT / "examples/own_loop.py").task.load_data()["val"]
    for model in (sweeps.load("out"), sweeps.load(export("out", format="onnx"))):
        assert 100 * (model(x) - y).square().mean().sqrt().item() == pytest.approx(summary["best"]["value"], rel=1e-5)
    weights = safetensors.torch.load_file("out/best/model.safetensors")
    assert set(weights) == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_a_network_that_cannot_be_traced_keeps_its_weights_and_score(tmp_path, capsys):
    source = """
        import sweeps, torch
        class Branching(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x if x.sum() > 0 else -x)
        task = sweeps.classifier(lambda: Branching(2, 2), data=(torch.rand(30, 2), torch.arange(30) % 2), epochs=1)
    """
    assert sweeps.debug(write_task(tmp_path, source), out="out").best.test
    assert "no model.pt2" in capsys.readouterr().err and Path("out/best/model.safetensors").exists()
