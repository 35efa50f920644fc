import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from support import LOCAL_OPTIONS

import sweeps
from labsweep.data_modules import cifar10
from labsweep.models.lenet import LeNet
from labsweep.models.quicknet import QuickNet
from sweeps import InputError
from sweeps.commands.loaded_task import reload_task, reload_task_data
from sweeps.storage.sweep_directory import SweepDirectory


@pytest.fixture
def photos(tmp_path):
    rng = np.random.RandomState(0)
    for split in ("train", "test"):
        for name in cifar10.CLASSES:
            (directory := tmp_path / "photos" / split / name).mkdir(parents=True)
            for index in range(4):
                Image.fromarray(rng.randint(0, 256, (32, 32, 3), np.uint8)).save(directory / f"{index}.png")
    return tmp_path / "photos"


def test_init_infers_the_model_and_scores_it_without_training(photos):
    torch.save((network := LeNet()).state_dict(), "cnn.pth")
    best = sweeps.debug("cifar", data=photos, init="cnn.pth", epochs=0).best
    test = cifar10.load(photos).test
    logits = network(torch.tensor(test.read_inputs()).permute(0, 3, 1, 2) / 127.5 - 1)
    assert best.params["model"] == "lenet"
    assert best.test["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.tensor(test.labels)).item()
    )


def test_init_validates_and_tests_on_halves_of_the_test_split(photos):
    torch.save({"state_dict": (weights := LeNet().state_dict()), "epoch": 3}, "cnn.pth")
    options = {"data": photos, "init": "cnn.pth", "epochs": 1, "set": {"lr": 1e-9}, **LOCAL_OPTIONS}
    summary = sweeps.run("cifar", trials=4, out="out", **options)
    assert {(t.params["model"], t.params["width"], t.params["kernel"], t.state) for t in summary.trials} == {
        ("lenet", 6, 5, "complete")
    }
    torch.testing.assert_close(safetensors.torch.load_file("out/best/model.safetensors"), dict(weights))
    Path("cnn.pth").unlink()  # the sweep has its own copy
    data = reload_task_data(SweepDirectory("out"), reload_task(SweepDirectory("out"))).data
    assert sorted([*data.val.rows, *data.test.rows]) == sorted(cifar10.load(photos).test.rows)

    shutil.rmtree(photos / "test")
    with pytest.raises(InputError, match="never seen in test/"):
        sweeps.debug("cifar", data=photos, init="out")


def test_size_missing_from_metadata_takes_the_constructor_default(photos):
    safetensors.torch.save_file(QuickNet(width=8).state_dict(), "model.safetensors")
    metadata = {"data_fingerprint": "", "params": {"model": "quicknet", "width": 8}}
    Path("model.json").write_text(json.dumps(metadata))
    params = sweeps.debug("cifar", data=photos, init="model.safetensors", epochs=0).best.params
    assert (params["width"], params["lean"]) == (8, False)
    with pytest.raises(InputError, match="do not fit"):
        sweeps.debug("cifar", data=photos, init="model.safetensors", epochs=0, set={"width": 16})


def test_parameter_inactive_in_the_export_is_not_pinned():
    def build_network(kind="plain", hidden=4):
        return torch.nn.Linear(2, 2)

    space = {"kind": sweeps.Choice(["plain", "deep"]), "hidden": sweeps.Choice([2, 4], when={"kind": "deep"})}
    task = sweeps.classifier(build_network, data=(torch.rand(60, 2), torch.arange(60) % 2), space=space, epochs=1)
    sweeps.debug(task, out="out")
    Path("metric.yaml").write_text("metric: {name: train_loss}")
    summary = sweeps.debug(task, init="out", epochs=0, space="metric.yaml")
    assert (summary.metric, "hidden" in summary.best.params) == ("val_loss", False)


def test_cifar_export_initializes_the_images_task(photos):
    sweeps.debug("cifar", data=photos, epochs=1, set={"augment": "none"}, out="out")
    assert sweeps.debug("images", data=photos, init="out", epochs=0).best.params["lean"]


def test_mismatch_error_names_the_layer_and_both_shapes(photos):
    torch.save(LeNet(hidden2=50).state_dict(), "cnn.pth")
    with pytest.raises(InputError, match=r"fc2.weight: the file has \[50, 120\], the network \[84, 120\]"):
        sweeps.debug("cifar", data=photos, init="cnn.pth", epochs=0)
    assert sweeps.debug("cifar", data=photos, init="cnn.pth", epochs=0, model="lenet", set={"hidden2": 50}).best.test


@pytest.mark.parametrize("save", [lambda: torch.save(LeNet(), "cnn.pth"), lambda: Path("cnn.pth").write_text("hello")])
def test_pickled_model_or_invalid_file_is_rejected(photos, save):
    save()
    with pytest.raises(InputError, match="not plain weights"):
        sweeps.debug("cifar", data=photos, init="cnn.pth", epochs=0)


@pytest.mark.slow
def test_torchvision_model_loads_pretrained_weights(photos, tmp_path, monkeypatch):
    name = "shufflenet_v2_x0_5"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache_directory := tmp_path / "hub/checkpoints").mkdir(parents=True)
    fake_weights = torchvision.models.get_model(name).state_dict()  # cached, so that nothing is downloaded
    torch.save(fake_weights, cache_directory / Path(torchvision.models.get_model_weights(name).DEFAULT.url).name)
    options = {"data": photos, "model": name, "image_size": 32, "epochs": 1, "set": {"lr": 1e-9}}
    sweeps.debug("images", pretrained=True, out="out", **options)
    model = sweeps.load("out")
    torch.testing.assert_close(model.model.network.conv1[0].weight, fake_weights["conv1.0.weight"])
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)
    assert model.card["input"]["mean"] == [0.485, 0.456, 0.406]
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        sweeps.debug("images", data=photos, model="resnet-18")
