import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import needs_model
from torch import nn
from trial_harness import get_epoch_metrics, train_in_jobs

import sweeps
from labsweep.models.lenet import LeNet
from sweeps.classification.predict import predict_images


@pytest.fixture
def photos():
    rng = np.random.RandomState(0)
    for label, name in enumerate(("red", "green")):
        Path("photos", name).mkdir(parents=True)
        for number in range(15):
            pixels = rng.randint(0, 128, (40, 48, 3), np.uint8)
            pixels[..., label] += 100
            Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    return "photos"


def test_init_replaces_head_with_different_class_count(photos):
    torch.save(weights := LeNet(classes=10).state_dict(), "ten.pth")
    summary = sweeps.debug("cifar", data=photos, init="ten.pth", epochs=1, set={"lr": 1e-9}, out="out")
    trained = safetensors.torch.load_file("out/best/model.safetensors")
    first_key, last_key = next(iter(weights)), list(weights)[-1]
    assert "last layer is replaced" in " ".join(summary.notes) and trained[last_key].shape == (2,)
    torch.testing.assert_close(trained[first_key], weights[first_key])
    with pytest.raises(sweeps.InputError, match="10 classes, and the data 2"):
        sweeps.debug("cifar", data=photos, init="ten.pth", epochs=0)


@pytest.mark.slow
@needs_model("timm/resnet18.a1_in1k")
def test_timm_backbone_loads_pretrained_weights(photos):
    import timm

    options = {"data": photos, "pretrained": True, "image_size": 32, "epochs": 1, "set": {"lr": 1e-9}}
    sweeps.debug("images", model="timm/resnet18.a1_in1k", out="out", **options)
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    torch.testing.assert_close(sweeps.load("out").model.network.conv1.weight, expected, check_stride=False)
    with pytest.raises(sweeps.InputError, match="Did you mean 'resnet18"):
        sweeps.debug("images", model="timm/resnet18x", **options)


@pytest.mark.parametrize("style", ["plain", "random", "v2", "bytes"])
def test_predict_applies_the_training_transform(photos, style):
    from torchvision import datasets, transforms
    from torchvision.transforms import v2

    if style == "v2":
        steps = [v2.ToImage(), v2.Resize(12), v2.CenterCrop(8), v2.ToDtype(torch.float32, scale=True)]
    elif style == "bytes":
        steps = [transforms.Resize((8, 8))]
    else:
        normalize = transforms.Normalize([0.5] * 3, [0.2] * 3)
        steps = [transforms.Resize(12), transforms.CenterCrop(8), transforms.ToTensor(), normalize]
    augmentations = [transforms.RandomHorizontalFlip()] if style == "random" else []
    dataset = datasets.ImageFolder(photos, transforms.Compose(augmentations + steps))
    task = sweeps.classifier(lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), data=dataset, epochs=1)
    sweeps.debug(task, out="out")
    image = transforms.Compose(steps)(Image.open("photos/red/0.png"))
    expected = sweeps.load("out")((transforms.ToTensor()(image) if style == "bytes" else image)[None]).softmax(1)[0]
    (row,) = predict_images(sweeps.load("out"), ["photos/red/0.png"])
    assert row["probabilities"] == pytest.approx({"green": expected[0].item(), "red": expected[1].item()})


class NoisyDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        Path(f"read-by-{os.getpid()}").touch()
        return torch.rand(4) + index % 2, index % 2


def test_dataset_with_random_transforms_uses_workers_and_resumes_exactly():
    task = sweeps.classifier(lambda: nn.Linear(4, 2), data=NoisyDataset(), epochs=3)
    data, params = task.load_data(), task.build_space("cpu").get_baseline()
    resumed, uninterrupted = (train_in_jobs(task, params, stops, data) for stops in ([1, 3], [3]))
    assert get_epoch_metrics(resumed) == get_epoch_metrics(uninterrupted)
    assert len(list(Path().glob("read-by-*"))) > 3
